"""`rcdm sample` and `rcdm signature`."""

import io
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from rcdm.base import console
from rcdm.base.devices import out_of_memory, rows_in_a_pass
from rcdm.base.exceptions import BadInput, RunFailed
from rcdm.base.storage import require_writable, write_new
from rcdm.cli.sources import setting
from rcdm.core.drawing import png
from rcdm.core.space import Space
from rcdm.repairs.repair import Repair
from rcdm.runs.placing import Placing
from rcdm.runs.source import open_source
from rcdm.sampling.generation import Generation, Samples, batches
from rcdm.sampling.program import model_program
from rcdm.sampling.recording import record
from rcdm.sampling.usage import calls_of
from rcdm.tasks import repairing
from rcdm.tasks.networks import with_network


def sample(
    source: str,
    out: Path,
    label: str | None,
    count: int,
    prompts: Sequence[str] | Path | None,
    network: Path | None,
    repair: Path | None,
    settings: Sequence[str],
) -> None:
    out = out.expanduser()
    require_writable(out, folder=True)
    fitted = Repair.load(repair) if repair else None
    settings = [*settings, *setting("predictor.prompts", prompts), f"evaluate.samples={count}"]
    cell, model = open_source(source, settings, Placing())
    healthy, model = (model, with_network(model, network)) if network else (None, model)
    index, failed = None if label is None else model.space.label(label), 0
    controller = repairing.with_repair(cell.controller, fitted) if fitted else cell.controller
    precision = cell.evaluate.precision
    generation = Generation(model, cell.sampler, cell.error, controller, cell.seed, precision, healthy=healthy)
    batch_size = min(cell.evaluate.batch_size, rows_in_a_pass(math.prod(model.space.shape)))
    with console.progress("Sampling", count) as update:
        for indices in batches(count, batch_size):
            made = generation.batch(indices, index)
            for name, content in _files(made, indices, model.shown):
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


def signature(source: str, out: Path, probes: int | None, prompts: Path | None, settings: Sequence[str]) -> None:
    out = out.expanduser()
    if out.exists():
        raise BadInput(f"{out} exists, and may be the only record of a healthy network; choose another --out")
    require_writable(out)
    cell, model = open_source(source, [*settings, *setting("predictor.prompts", prompts), "error=none"], Placing())
    with out_of_memory("probes"):
        record(model_program(model, calls=calls_of(model, cell.sampler, cell.controller)), probes).save(out)
    console.out.print(f"Wrote {out}", soft_wrap=True)
