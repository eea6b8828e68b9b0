"""Other people's networks and pipelines, through diffusers."""

import tomllib
from pathlib import Path
from typing import Any, Literal

import torch
from attrs import evolve, frozen

from rcdm import BadInput, GaussianProcess, Model, Pretrained, Process, Source, option
from rcdm.pipelines import Repository, model_of, read_prompts, unet_model
from rcdm.registry import get_metric


@frozen(kw_only=True)
class Diffusers(Pretrained):
    """A diffusers pipeline or UNet2DModel, with its own schedule and prediction type. Needs the `diffusers` extra."""

    model: Source = option(doc="A name on the Hugging Face hub, a folder or a single file. Pickles are never opened.")
    config: Source | None = option(
        None, "For a single file: the pipeline that gives its configuration and other parts."
    )
    revision: str | None = option(None, "A branch, tag or commit on the hub.")
    variant: str | None = option(None, "Such as 'fp16'. By default the full weights, or else those in half precision.")
    weights: Literal["fp32", "bf16", "fp16"] = option("fp32", "The precision to hold the weights in.")
    prompts: Path | tuple[str, ...] | None = option(None, "A file or a list of prompts; by default, neutral ones.")
    negative_prompt: str | None = option(None, "What the unconditional branch is given.")
    guidance_scale: float | None = option(None, "The pipeline's own guidance, where the controller brings none.")
    height: int | None = option(None, "Of a pipeline's pictures, in pixels.", least=1)
    width: int | None = option(None, "Of a pipeline's pictures, in pixels.", least=1)
    steps: int | None = option(None, "A pipeline's steps in signatures and repairs; by default at most 20.", least=1)
    arguments: tuple[str, ...] = option((), "Further arguments of the pipeline, such as ['num_frames=17'].")
    null_class: int | None = option(None, "A UNet2DModel's class that was trained as 'no class'.", least=0)
    latent: bool = option(False, "A UNet2DModel's samples are latents, to be kept as they are and never clipped.")

    def load(self, process: Process) -> Model:
        return self.load_from(self.repository(), process)

    @torch.inference_mode(False)
    def load_from(self, repository: Repository, process: Process) -> Model:
        if not isinstance(process, GaussianProcess):
            raise BadInput(f"a diffusers network brings its own Gaussian process, not {process.name!r}")
        call = self._call()
        prompts = read_prompts(self.prompts) if isinstance(self.prompts, Path) else self.prompts
        if repository.is_plain or self.latent:
            network, scheduler = repository.unet(), repository.scheduler()
            if call or prompts is not None:
                raise BadInput(f"{self.model} is a plain UNet2DModel, which takes no {next(iter(call), 'prompts')}")
            model = unet_model(network, scheduler, self.null_class, self.latent)
        elif self.null_class is not None:
            raise BadInput("null_class is for a plain UNet2DModel; a pipeline has its own unconditional branch")
        else:
            model = model_of(repository.pipeline(), prompts, call)
        assert isinstance(model.process, GaussianProcess)
        own = evolve(model.process, clip=model.process.clip and process.clip)
        return evolve(model, process=own, predictor=self, metrics=(get_metric("psnr"),) * model.shown.is_image)

    def repository(self) -> Repository:
        options: dict[str, Any] = {"revision": self.revision, "variant": self.variant, "precision": self.weights}
        if Path(self.model).is_file():
            return Repository.of_file(Path(self.model), self.config, **options)
        return Repository(self.model, **options)

    def _call(self) -> dict[str, Any]:
        names = ("negative_prompt", "guidance_scale", "height", "width")
        named = {name: getattr(self, name) for name in names} | {"num_inference_steps": self.steps}
        return {name: value for name, value in named.items() if value is not None} | dict(map(_pair, self.arguments))


def _pair(argument: str) -> tuple[str, Any]:
    """A value is read as TOML, and as plain text if it is not."""
    name, equals, text = (part.strip() for part in argument.partition("="))
    if not (equals and name.isidentifier()):
        raise BadInput(f"each of `arguments` is written name=value, and {argument!r} is not")
    try:
        return name, tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return name, text
