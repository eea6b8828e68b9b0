"""`--dry-run`, and the check of `--memory` that comes before any weights are loaded."""

from collections.abc import Callable
from functools import partial
from typing import Any

from rcdm.base import console
from rcdm.calibration.budget import in_units
from rcdm.core.model import Model
from rcdm.core.streaming import USUAL_CARD
from rcdm.estimates.phases import Task
from rcdm.runs.placing import Placing
from rcdm.runs.point import Cell
from rcdm.sampling.usage import calls_of
from rcdm.tasks.estimating import estimate


def previewed(
    task: Task,
    opened: Callable[[Placing], tuple[Cell, Model, Model | None]],
    dry_run: bool,
    memory: int | None,
    **options: Any,
) -> bool:
    """Whether the command is over, since this was a dry run. `opened` gives the subject and the healthy model."""
    if not (dry_run or memory):
        return False
    cell, model, healthy = opened(Placing(memory, dry=True))
    calls = calls_of(model, cell.sampler, cell.controller)
    estimated = partial(estimate, task, model, healthy or model.signature, calls, **options)
    needs = estimated(memory=memory)
    if dry_run:
        console.out.print(str(needs), soft_wrap=True)
    if dry_run and needs.device.type == "cpu" and model.pipeline:
        there = estimated(device="cuda")
        sizes = f"{in_units(there.device_memory)} of device memory, and at the least {in_units(there.least_memory)}"
        console.out.print(
            f"On a GPU of {in_units(USUAL_CARD)} it would take {sizes}. {there.placement}", soft_wrap=True
        )
    return dry_run
