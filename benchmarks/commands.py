"""Every command and its Python call, on small and large inputs.

A command's time includes starting Python and reading its inputs. A Python call's does not. A degraded network is the
healthy one with its weights rounded to 4 bits. Each task starts with nothing kept from another, unless its row says so.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import psutil
import torch
from attrs import frozen
from few_calls import no_kept_fits
from measure import Cost, Scale, measured, on_one_core
from PIL import Image

import rcdm
from rcdm.base.cluster import cluster
from rcdm.registry import get_dataset, get_metric, get_predictor, get_process
from rcdm.tasks.networks import format_for

LARGE_NETWORK = "google/ddpm-cifar10-32"
BUDGETS = {"sdnq": ("bits", 5), "gguf": ("bits", 7), "comfy": ("bits", 10), "onnx": ("min_psnr", 35)}
_FEW_SAMPLES = 8


@frozen
class Timing:
    HEADER: ClassVar[str] = "| Work | Input | Command | Python call |\n|---|---|---|---|"

    work: str
    size: str
    command: Cost | None
    call: Cost | None

    def __str__(self) -> str:
        return f"| {self.work} | {self.size} | {self.command or 'none'} | {self.call or 'none'} |"


def command(folder: Path, *words: object) -> Cost:
    """The cost of `rcdm WORDS`, run in `folder`."""
    started, peak, busy = time.perf_counter(), 0, psutil.Process().cpu_times()
    with tempfile.TemporaryFile("w+") as said:
        line = [sys.executable, "-m", "rcdm", *map(str, words)]
        process = psutil.Popen(line, cwd=folder, stdout=said, stderr=subprocess.STDOUT)
        while process.poll() is None:  # a child's ru_maxrss would start at this process's own size
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
        if process.returncode:
            said.seek(0)
            raise RuntimeError(f"rcdm {words} failed: {said.read()[-500:]}")
    now = psutil.Process().cpu_times()
    used = now.children_user + now.children_system - busy.children_user - busy.children_system
    # Only Linux reports a child's CPU time.
    return Cost(used if on_one_core() and used else time.perf_counter() - started, peak / 1e6)


def _timing(work: str, size: str, folder: Path, words: list[object], call: Callable[[], Any] | None) -> Timing:
    with no_kept_fits():
        by_command = command(folder, *words) if words else None
    with no_kept_fits():
        return Timing(work, size, by_command, measured(call)[0] if call else None)


@torch.no_grad()
def _round_weights(module: torch.nn.Module, levels: int = 7) -> None:
    for weight in module.parameters():
        if weight.ndim > 1 and weight.numel():
            step = weight.abs().amax(tuple(range(1, weight.ndim)), keepdim=True).clamp(min=1e-12) / levels
            weight.copy_((weight / step).round() * step)


def _degraded_copy(source: str, folder: Path) -> str:
    if source.startswith("builtin:"):
        model = rcdm.load(source)
        _round_weights(model.module)
        rcdm.save(model, folder / "degraded.safetensors")
        return str(folder / "degraded.safetensors")
    from diffusers import DiffusionPipeline

    pipeline = DiffusionPipeline.from_pretrained(source)
    _round_weights(pipeline.components.get("unet") or pipeline.transformer)
    pipeline.save_pretrained(folder / "degraded")
    return str(folder / "degraded")


def _open(source: str, prompts: Path | None) -> rcdm.Model:
    if source.startswith("builtin:") or source.endswith(".safetensors"):
        return rcdm.load(source).to(cluster().device)
    predictor = get_predictor("diffusers", model=source, **({"prompts": prompts} if prompts else {}))
    return predictor.load(get_process("gaussian")).to(cluster().device)


def on_a_network(
    source: str, name: str, counts: tuple[int, ...], prompts: Path | None = None, steps: int | None = None
) -> Iterator[Timing]:
    with tempfile.TemporaryDirectory() as scratch:
        folder, told = Path(scratch), ["--prompts", prompts] if prompts else []
        broken = _degraded_copy(source, folder)
        healthy, degraded = _open(source, prompts), _open(broken, prompts)
        for count in counts:
            words = ["sample", source, "--count", count, "--out", count, *told]
            yield _timing("`sample`", f"{name}, {count:,} samples", folder, words, partial(rcdm.sample, healthy, count))
        yield _timing("`signature`", name, folder, ["signature", source, *told], lambda: rcdm.record_signature(healthy))
        signature = rcdm.Signature.load(folder / "signature.safetensors")
        brief = [] if steps is None else ["--steps", steps]
        for option, given, reference in (
            ("--signature", "signature.safetensors", signature),
            ("--healthy", source, healthy),
        ):
            words = [broken, option, given, *told]
            diagnose = partial(rcdm.diagnose, degraded, healthy=reference)
            yield _timing(f"`diagnose {option}`", name, folder, ["diagnose", *words], diagnose)
            words = ["repair", *words, *brief, "--out", f"repair{option}.safetensors"]
            yield _timing(
                f"`repair {option}`", name, folder, words, partial(rcdm.repair, degraded, reference, steps=steps)
            )


def compressing(source: str, name: str, outs: tuple[str, ...]) -> Iterator[Timing]:
    """The first of `outs` is made from nothing, by the command. Every other row finds its calibration kept."""
    with tempfile.TemporaryDirectory() as scratch, no_kept_fits():
        folder, healthy = Path(scratch), _open(source, None)

        def by_command(*words: object) -> Cost:
            return command(folder, words[0], source, *words[1:])

        for out in outs:
            format = format_for(Path(out)).name
            key, value = BUDGETS[format]
            words = ["compress", f"--{key.replace('_', '-')}", value, "--out", out]
            if out == outs[0]:
                yield Timing(f"`compress` to `{format}`, from nothing", name, by_command(*words[:-1], "first"), None)
            call = partial(rcdm.compress, healthy, format=format, **{key: value})
            yield Timing(f"`compress` to `{format}`, calibrated", name, by_command(*words), measured(call)[0])
            words = ["sample", "--network", out, "--count", _FEW_SAMPLES, "--out", f"{out}-samples"]
            call = partial(_sample_from, healthy, folder / out)
            yield Timing(f"`sample --network`, `{format}`", name, by_command(*words), measured(call)[0])
            words, call = ["diagnose", "--network", out], partial(rcdm.diagnose, healthy, network=folder / out)
            yield Timing(f"`diagnose --network`, `{format}`", name, by_command(*words), measured(call)[0])


def _sample_from(healthy: rcdm.Model, network: Path) -> None:
    rcdm.sample(rcdm.with_network(healthy, network), _FEW_SAMPLES)


def _write_pictures(folder: Path, count: int) -> None:
    """Smooth random pictures of 32 pixels a side in ten classes, which compress about as photographs do."""
    random = np.random.default_rng(count)
    for index in range(count):
        (place := folder / str(index % 10)).mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8))
        coarse.resize((32, 32), Image.Resampling.BICUBIC).save(place / f"{index}.png", compress_level=1)


def _score(path: Path, cache: Path) -> dict[str, float]:
    data, metric = get_dataset("folder", path=path, labelled=False).load(cache), get_metric("pixels")
    scorer = metric.scorer(data.space, metric.reference(data, cluster()), cluster().device)
    parts = (slice(part.start, part.stop) for part in rcdm.batches(len(data), 250))
    return scorer.score(scorer.measure(rcdm.Batch(data.samples[p], data.labels[p], data.samples[p])) for p in parts)


def on_folders(scale: Scale) -> Iterator[Timing]:
    for count in (40,) if scale.name == "smoke" else (1000, 100_000):
        with tempfile.TemporaryDirectory() as scratch:
            folder, size = Path(scratch), f"{count:,} PNG files"
            _write_pictures(pictures := folder / "pictures", count)
            for work in ("Loading a folder", "Loading it again"):
                yield _timing(work, size, folder, [], partial(get_dataset("folder", path=pictures).load, folder / "a"))
            words = ["score", pictures, pictures, "--metric", "pixels"]
            yield _timing(
                "`score`, the folder against itself", size, folder, words, partial(_score, pictures, folder / "b")
            )


def on_runs(scale: Scale) -> Iterator[Timing]:
    """The exact denoiser costs next to nothing, so this is the time that rcdm itself takes."""
    for cells in (4,) if scale.name == "smoke" else (20, 2000):
        recipe = f"""
            predictor = "mixture"
            error = "fixed"
            sampler = {{ steps = 4 }}
            evaluate = {{ samples = 16, metrics = ["pixels", "psnr"] }}
            [[sweep]]
            "error.delta" = {[(index + 1) / 1000 for index in range(cells // 4)]}
            "controller.w" = [0, 1, 2, 4]
        """
        with tempfile.TemporaryDirectory() as scratch:
            folder, size = Path(scratch), f"{cells:,} cells"
            (folder / "recipe.toml").write_text(recipe, encoding="utf-8")
            words = ["run", "recipe.toml", "--out", "first"]
            yield _timing("`run`", size, folder, words, partial(rcdm.run, folder / "recipe.toml", folder / "second"))
            yield _timing(
                "`run` again", size, folder, words, partial(rcdm.run, folder / "recipe.toml", folder / "second")
            )
            yield _timing("`report`", size, folder, ["report", "first"], None)


def on_the_small_network(scale: Scale) -> Iterator[Timing]:
    if scale.name == "smoke":
        return on_a_network("builtin:mnist-unet", "`builtin:mnist-unet`", (2,), steps=1)
    return on_a_network("builtin:mnist-unet", "`builtin:mnist-unet`", (10, 1000))


def on_the_flow_pipeline(scale: Scale) -> Iterator[Timing]:
    if scale.flow:
        yield from on_a_network(
            str(scale.flow / "pipeline"), "the flow pipeline", (10, 200), scale.flow / "prompts.txt"
        )


def on_the_large_network(scale: Scale) -> Iterator[Timing]:
    if scale.name != "smoke":
        yield from on_a_network(LARGE_NETWORK, f"`{LARGE_NETWORK}`", (8,))


def compressing_small(scale: Scale) -> Iterator[Timing]:
    if scale.name != "smoke":
        outs = ("net", "net.gguf", "net.safetensors", "net.onnx")
        yield from compressing("builtin:cifar10-uvit", "`builtin:cifar10-uvit`", outs)


def compressing_large(scale: Scale) -> Iterator[Timing]:
    if scale.name != "smoke":
        yield from compressing(LARGE_NETWORK, f"`{LARGE_NETWORK}`", ("net",))


ROWS = {
    "commands-small": on_the_small_network,
    "commands-flow": on_the_flow_pipeline,
    "commands-large": on_the_large_network,
    "compress-small": compressing_small,
    "compress-large": compressing_large,
    "commands-folders": on_folders,
    "commands-runs": on_runs,
}
