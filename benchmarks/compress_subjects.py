"""The pipelines that benchmarks/compress.py compresses, their pictures, and how those are scored."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from attrs import frozen
from diffusers import DDIMPipeline, DiffusionPipeline
from measure import clock
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoModel

import rcdm
from rcdm.base.storage import replacing
from rcdm.calibration.budget import Budget
from rcdm.calibration.trajectories import effort_of
from rcdm.pipelines import program_of
from rcdm.sampling.recording import finish

UNET = "google/ddpm-cifar10-32"
FEATURES, FEATURE_PIXELS = "facebook/dinov2-small", 84
SCORING_SEED, TUNING_SEED = 1000, 2000
_BATCH = 8

Arguments = dict[str, Any]


@frozen(eq=False, slots=False)
class Subject:
    """`source` is a pipeline, and `folder` keeps its results. `prompts` is the folder of prompts.txt and unseen.txt.

    It is scored on `samples` pictures, and again with each of the `variants` of its `arguments`. A peer's settings are
    chosen on `tuning_samples` other pictures of `tuning_steps` steps. A peer learns from `rows` rows of the
    calibration's calls, in batches of `rows_a_call`, and takes gradients on the first `scored_calls` of those.
    """

    source: str
    folder: Path
    arguments: Arguments
    samples: int
    tuning_samples: int
    tuning_steps: int
    rows: int
    rows_a_call: int
    scored_calls: int
    prompts: Path | None = None
    variants: tuple[Arguments, ...] = ()

    @classmethod
    def unet(cls, folder: Path) -> "Subject":
        return cls(UNET, folder, {"num_inference_steps": 20}, 32, 4, 4, 160, 4, 6)

    @classmethod
    def flow(cls, trained: Path, folder: Path) -> "Subject":
        arguments = {"num_inference_steps": 12, "guidance_scale": 2.0}
        variants = {"num_inference_steps": 20}, {"guidance_scale": 4.0}
        return cls(str(trained / "pipeline"), folder, arguments, 40, 12, 12, 384, 8, 24, trained, variants)

    @functools.cached_property
    def pipeline(self) -> Any:
        pipeline = (DiffusionPipeline if self.prompts else DDIMPipeline).from_pretrained(self.source)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    @property
    def part(self) -> str:
        return "transformer" if self.prompts else "unet"

    @property
    def network(self) -> nn.Module:
        return getattr(self.pipeline, self.part)

    @property
    def calls(self) -> list[Arguments]:
        """What `rcdm.compress` is given."""
        return [self.arguments | ({"prompt": self._lines("prompts.txt")} if self.prompts else {})]

    def _lines(self, name: str) -> list[str]:
        assert self.prompts is not None
        return (self.prompts / name).read_text(encoding="utf-8").splitlines()

    def using(self, network: nn.Module) -> Any:
        pipeline = type(self.pipeline)(**self.pipeline.components | {self.part: network})
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    @torch.no_grad()
    def _draw(self, network: nn.Module, seeds: range, prompts: str, changes: Arguments) -> Tensor:
        """Pictures as uint8, by diffusers alone."""
        pipeline, pictures = self.using(network), []
        for first in range(0, len(seeds), _BATCH):
            places = range(len(seeds))[first : first + _BATCH]
            if self.prompts:
                texts = [self._lines(prompts)[place] for place in places]
                given, other = (x.to(network.dtype) for x in pipeline.encode_prompt(texts))
                request = {"prompt_embeds": given, "negative_prompt_embeds": other}
            else:
                request = {"batch_size": len(places)}
            generators = [torch.Generator().manual_seed(seeds[place]) for place in places]
            pictures.append(
                pipeline(**self.arguments | changes | request, generator=generators, output_type="np").images
            )
        return torch.cat([torch.from_numpy(x) for x in pictures]).movedim(-1, 1).mul(255).round().byte()

    def pictures(self, network: nn.Module, variant: Arguments | None = None, count: int | None = None) -> Tensor:
        return self._draw(
            network, range(SCORING_SEED, SCORING_SEED + self.samples)[:count], "unseen.txt", variant or {}
        )

    def _tuning_pictures(self, network: nn.Module) -> Tensor:
        seeds = range(TUNING_SEED, TUNING_SEED + self.tuning_samples)
        return self._draw(network, seeds, "prompts.txt", {"num_inference_steps": self.tuning_steps})

    def _healthy(self, name: str, draw: Callable[[nn.Module], Tensor]) -> dict[str, Tensor]:
        path = self.folder / f"{name}.safetensors"
        if not path.exists():
            network, started = self.network, clock()
            pictures = draw(network)
            path.parent.mkdir(parents=True, exist_ok=True)
            save_file({"pictures": pictures.contiguous(), "seconds": torch.tensor(clock() - started)}, path)
        return load_file(path)

    def healthy(self, variant: Arguments | None = None) -> Tensor:
        name = f"healthy {described(variant)}" if variant else "healthy"
        return self._healthy(name, functools.partial(self.pictures, variant=variant))["pictures"]

    @property
    def seconds_a_picture(self) -> float:
        return float(self._healthy("healthy", self.pictures)["seconds"]) / self.samples

    def merit(self, network: nn.Module) -> float:
        """The mean PSNR of the tuning pictures, which one stray picture moves less than it moves the pooled PSNR."""
        pairs = zip(
            self._healthy("tuning", self._tuning_pictures)["pictures"], self._tuning_pictures(network), strict=True
        )
        return sum(psnr(a, b) for a, b in pairs) / self.tuning_samples

    def scores(self, network: nn.Module, with_variants: bool, count: int | None = None) -> dict[str, float]:
        """On the first `count` pictures, or on all."""
        healthy, made = self.healthy()[:count], self.pictures(network, count=count)
        a, b = features(healthy), features(made)
        found = {
            "samples": len(made),
            "psnr": psnr(healthy, made),
            "frechet": rcdm.frechet_distance(a.mean(0), a.T.cov(), b.mean(0), b.T.cov()),
            "paired": float((a - b).norm(dim=1).mean()),
        }
        variants = self.variants if with_variants else ()
        return found | {described(x): psnr(self.healthy(x), self.pictures(network, x)) for x in variants}

    @functools.cached_property
    def calibration(self) -> list[tuple[tuple[Any, ...], Arguments]]:
        """The network's arguments, in a random share of the calls that rcdm's own calibration requests make."""
        path = self.folder / "calibration.pt"
        if not path.exists():
            program, calls = program_of(self.pipeline, self.calls), []
            with self.network.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
                for request in program.requests(effort_of(program, Budget()).samples):
                    finish(program, request)
            batches = [part for call in calls for part in _split(*call, self.rows_a_call)]
            order = torch.randperm(len(batches), generator=torch.Generator().manual_seed(0))
            with replacing(path) as file:
                torch.save([batches[place] for place in order[: self.rows // self.rows_a_call]], file)
        return torch.load(path, weights_only=True)


def _split(args: tuple[Any, ...], kwargs: Arguments, rows: int) -> list[tuple[tuple[Any, ...], Arguments]]:
    count = len(next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.ndim == 4))

    def part(x: Any, first: int) -> Any:
        return x[first : first + rows].clone() if isinstance(x, Tensor) and x.shape[:1] == (count,) else x

    return [
        (tuple(part(x, first) for x in args), {key: part(x, first) for key, x in kwargs.items()})
        for first in range(0, count, rows)
    ]


def described(arguments: Arguments) -> str:
    return ", ".join(f"{name}={value}" for name, value in arguments.items())


def psnr(a: Tensor, b: Tensor) -> float:
    return float(-10 * ((a.double() - b.double()) / 255).square().mean().clamp(min=1e-10).log10())


@functools.cache
def _feature_network() -> nn.Module:
    return AutoModel.from_pretrained(FEATURES)


@torch.no_grad()
def features(pictures: Tensor) -> Tensor:
    x = F.interpolate(pictures.expand(-1, 3, -1, -1) / 255, FEATURE_PIXELS, mode="bicubic")
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return _feature_network()((x - mean) / deviation).pooler_output.double()


def kept(path: Path, make: Callable[[], Any]) -> Any:
    """What the JSON file holds, which is made first if need be."""
    if not path.exists():
        text = json.dumps(make(), indent=1)
        with replacing(path) as file:
            file.write(text.encode())
    return json.loads(path.read_text())
