"""`rcdm diagnose`."""

import itertools
import json
import math
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from attrs import evolve

from rcdm.base import console
from rcdm.base.exceptions import BadInput, RunFailed
from rcdm.base.storage import require_writable
from rcdm.calibration.budget import Budget
from rcdm.cli.estimating import previewed
from rcdm.cli.sources import with_reference
from rcdm.core.weights import wrapper_prefix
from rcdm.diagnosis.verdict import Diagnosis
from rcdm.repairs.repair import Repair
from rcdm.runs.placing import Placing
from rcdm.sampling.usage import calls_of
from rcdm.tasks import diagnosing


def diagnose(
    source: str,
    signature: str | None,
    healthy: str | None,
    prompts: Path | None,
    repair: Path | None,
    network: Path | None,
    samples: int | None,
    memory: str | None,
    dry_run: bool,
    plot: Path | None,
    as_json: bool,
    check: bool,
    min_psnr: float | None,
    settings: Sequence[str],
) -> bool:
    """Returns whether the network passed whatever it was asked to pass."""
    if plot and plot.suffix.lower() != ".png":
        raise BadInput(f"--plot {plot}: the plot is a PNG, so its name must end in .png")
    if plot:
        require_writable(plot.expanduser())
    if min_psnr is not None and not math.isfinite(min_psnr):
        raise BadInput(f"--min-psnr must be a finite number, got {min_psnr}")
    if dry_run and (as_json or check or min_psnr is not None):
        raise BadInput("--dry-run examines nothing, so it has no verdict for --json, --check or --min-psnr")
    budget = Budget.of(samples, memory=memory)
    fitted = Repair.load(repair) if repair else None
    opened = partial(with_reference, source, signature, healthy, prompts, settings, network)
    if previewed("diagnose", opened, dry_run, budget.memory, network=network, samples=samples):
        return True
    cell, model, original = opened(Placing(budget.memory))
    unchanged = not (network or repair) and diagnosing.is_undisturbed(cell.error, cell.evaluate.precision)
    itself = unchanged and (original is model or (not original and cell.origin.signature == "record"))
    if itself and (check or min_psnr is not None):
        raise BadInput(
            "both sides are the same model, and a gate that compares it with itself cannot fail. "
            "Name the other side with --healthy, --network or --set healthy.predictor.KEY=VALUE"
        )
    found = diagnosing.diagnose(
        model,
        cell.error,
        cell.seed,
        cell.evaluate.precision,
        healthy=original,
        calls=calls_of(model, cell.sampler, cell.controller),
        repair=fitted,
        samples=samples,
        memory=memory,
    )
    if (min_psnr is not None and found.psnr is None) or (check and found.blind and not found.faulty):
        raise BadInput("there are no healthy samples to check against; give --healthy, or a new --signature")
    # The user knows the layers by their names in the source, and has never seen rcdm's wrapper around it.
    prefix = wrapper_prefix(model.module)
    layers = {name.removeprefix(prefix): share for name, share in found.layers.items()}
    keep = tuple(name.removeprefix(prefix) for name in found.keep)
    found = evolve(found, layers=layers, keep=keep, against_itself=itself)
    if as_json:
        print(json.dumps(found.as_json()))
    else:
        console.out.print(str(found), soft_wrap=True)
    if (drawn := _drawn(found, plot or _new_plot())) and not as_json:
        console.out.print(f"Plot: {drawn}", soft_wrap=True)
    too_low = min_psnr is not None and found.psnr is not None and found.psnr < min_psnr
    if too_low:
        console.say(f"The PSNR is below --min-psnr {min_psnr:g}.")
    return not (too_low or (check and found.faulty))


def _new_plot() -> Path:
    names = (f"diagnosis{f'-{number}' * (number > 1)}.png" for number in itertools.count(1))
    return Path(next(name for name in names if not os.path.lexists(name)))


def _drawn(found: Diagnosis, plot: Path) -> Path | None:
    """The verdict and the exit status matter more than the picture."""
    try:
        found.plot(plot)
    except (RunFailed, OSError) as error:
        console.say(f"There is no plot: {error}")
        return None
    return plot
