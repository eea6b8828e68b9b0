"""`rcdm sample`, `rcdm signature` and `rcdm diagnose`: the commands that take one model."""

import io
import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from attrs import evolve

from rcdm import console, diagnosis, tables
from rcdm.exceptions import BadInput, RunFailed
from rcdm.model import Model
from rcdm.recipe import Cell, load_recipe
from rcdm.report.figures import png
from rcdm.runs.folder import read_results
from rcdm.runs.subject import Subject
from rcdm.sampling import Generation, Samples, batches, record_signature
from rcdm.space import Space
from rcdm.storage import write_new


def _recipe(source: str) -> Path | tables.Table:
    """Whatever names a model, as a recipe."""
    path = Path(source).expanduser()
    if path.suffix == ".toml" or (source in tables.shipped() and not path.exists()):
        return tables.find(source)
    if (path / "rcdm.json").exists():
        models = {
            json.dumps(
                {"checkpoint": str(path / cell["model"] / "model.safetensors")}
                if cell["model"]
                else cell["config"]["predictor"]
            )
            for cell in read_results(path)["cells"]
        }
        if len(models) > 1:
            raise BadInput(f"{path} holds {len(models)} models; name one of them: {', '.join(sorted(models))}")
        return {"predictor": json.loads(models.pop())}
    on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not path.parent.exists() and path.suffix != ".safetensors"
    return {"predictor": {"name": "diffusers", "model": source} if path.is_dir() or on_hub else {"checkpoint": source}}


def _opened(source: str, settings: Sequence[str]) -> tuple[Cell, Model]:
    (cell,) = load_recipe(_recipe(source), [*settings, "sweep=[]", "evaluate.metrics=[]"]).cells
    if cell.origin.train:
        raise BadInput(f"{source} trains a model: run it first, then give its run folder here")
    with tempfile.TemporaryDirectory() as scratch:
        return cell, Subject([cell], Path(scratch)).model_for(cell)


def sample(source: str, out: Path, label: str | None, count: int, settings: Sequence[str]) -> None:
    cell, model = _opened(source, [*settings, f"evaluate.samples={count}"])
    out, index, failed = out.expanduser(), None if label is None else model.space.label(label), 0
    generation = Generation(model, cell.sampler, cell.error, cell.controller, cell.seed, cell.evaluate.precision)
    with console.progress("Sampling", count) as update:
        for indices in batches(count, cell.evaluate.batch_size):
            made = generation.batch(indices, index)
            for name, content in _files(made, indices, model.space):
                write_new(out / f"seed{cell.seed}-{name}", content)
            failed += int(made.diverged.sum())
            update(indices.stop)
    if failed:
        raise RunFailed(f"{failed} of {count} samples diverged, and were not written")
    console.out.print(f"Wrote {count} samples to {out}", soft_wrap=True)


def _files(made: Samples, indices: range, space: Space) -> Iterator[tuple[str, bytes]]:
    if space.is_text:
        yield (
            f"{indices.start:05}.txt",
            "".join(f"{line}\n" for line in space.lines(made.samples[~made.diverged])).encode(),
        )
        return
    for row in np.flatnonzero(~made.diverged):
        # A class name is the user's text, and must not act as a path.
        name = re.sub(r"\W+", "_", space.classes[made.labels[row]])[:40] + "-" if space.classes else ""
        if space.is_image:
            yield f"{name}{indices[row]:05}.png", png(made.samples[row])
        else:
            np.save(buffer := io.BytesIO(), made.samples[row])
            yield f"{name}{indices[row]:05}.npy", buffer.getvalue()


def signature(source: str, out: Path, probes: int | None, settings: Sequence[str]) -> None:
    out = out.expanduser()
    if out.exists():
        raise BadInput(f"{out} exists, and may be the only record of a healthy network; choose another --out")
    _, model = _opened(source, [*settings, "controller=constant", "error=none"])
    record_signature(evolve(model, signature=None), probes).save(out)
    console.out.print(f"Wrote {out}", soft_wrap=True)


def diagnose(source: str, signature: str | None, plot: Path, settings: Sequence[str]) -> None:
    if plot.suffix.lower() != ".png":
        raise BadInput(f"--plot {plot}: the plot is a PNG, so its name must end in .png")
    given = [f"predictor.signature={json.dumps(signature, ensure_ascii=False)}"] if signature else []
    cell, model = _opened(source, [*settings, *given, "controller=auto"])
    found = diagnosis.diagnose(model, cell.error, cell.seed, cell.evaluate.precision)
    found.plot(plot)
    console.out.print(f"{found}\nPlot: {plot}", soft_wrap=True)
