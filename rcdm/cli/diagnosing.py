"""`rcdm diagnose`."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

from attrs import evolve

from rcdm.base import console
from rcdm.base.exceptions import BadInput
from rcdm.cli.sources import with_reference
from rcdm.core.weights import wrapper_prefix
from rcdm.repairs.repair import Repair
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
    plot = plot or Path("diagnosis.png")
    if plot.suffix.lower() != ".png":
        raise BadInput(f"--plot {plot}: the plot is a PNG, so its name must end in .png")
    if min_psnr is not None and not math.isfinite(min_psnr):
        raise BadInput(f"--min-psnr must be a finite number, got {min_psnr}")
    fitted = Repair.load(repair) if repair else None
    cell, model, original = with_reference(source, signature, healthy, prompts, settings)
    found = diagnosing.diagnose(model, cell.error, cell.seed, cell.evaluate.precision, healthy=original, repair=fitted)
    if (min_psnr is not None and found.psnr is None) or (check and found.blind and not found.faulty):
        raise BadInput("there are no healthy samples to check against; give --healthy, or a new --signature")
    # The user knows the layers by their names in the source, and has never seen rcdm's wrapper around it.
    prefix = wrapper_prefix(model.module)
    layers = {name.removeprefix(prefix): share for name, share in found.layers.items()}
    found = evolve(found, layers=layers, keep=tuple(name.removeprefix(prefix) for name in found.keep))
    found.plot(plot)
    if as_json:
        print(json.dumps(found.as_json()))
    else:
        console.out.print(f"{found}\nPlot: {plot}", soft_wrap=True)
    too_low = min_psnr is not None and found.psnr is not None and found.psnr < min_psnr
    if too_low:
        console.say(f"The PSNR is below --min-psnr {min_psnr:g}.")
    return not (too_low or (check and found.faulty))
