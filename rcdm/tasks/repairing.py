"""`rcdm.repair`, and sampling with a repair."""

from pathlib import Path
from typing import Any

from attrs import evolve

from rcdm.base.devices import Precision, out_of_memory
from rcdm.base.exceptions import BadInput
from rcdm.core.controller import GuidanceController
from rcdm.core.model import Model
from rcdm.registry import get_controller
from rcdm.repairs.fitting import fit_repair
from rcdm.repairs.repair import Repair
from rcdm.sampling import generation
from rcdm.sampling.injection import Errors
from rcdm.serving.controllers import Fitted
from rcdm.tasks.subjects import Calls, programs_of, summary_of


def loaded(repair: Repair | str | Path) -> Repair:
    return repair if isinstance(repair, Repair) else Repair.load(repair)


def repair(
    degraded: Any,
    healthy: Any = None,
    calls: Calls = None,
    *,
    steps: int | None = None,
    error: Errors = (),
    seed: int = 0,
    precision: Precision = "fp32",
) -> Repair:
    """Fit a repair for a Model or a pipeline. Neither network is changed.

    Given the `healthy` network it works inside the degraded one, and given a signature at the input and the output.
    `steps` are its gradient steps; by default their number follows the network's size.
    """
    if steps is not None and steps < 0:
        raise BadInput(f"steps must be at least 0, got {steps}")
    program, signature, original = programs_of(degraded, healthy, calls, error, seed, precision)
    if signature is None and original is None:
        raise BadInput("a repair needs the healthy network, or a signature that was recorded from it")
    with out_of_memory("the size of the samples"):
        program = program.beside(original) if original else program
        # The moments of a format 1 checkpoint can give a sample away, and a repair would carry them.
        data = summary_of(degraded)
        fitted = fit_repair(program, signature, original, data=data if data and data.generated else None, steps=steps)
    if not program.remark:
        return fitted
    note = "Attached to the pipeline, the repair puts the healthy one's scheduler in its place."
    return evolve(fitted, found=[*fitted.found, program.remark], note=note)


def with_repair(controller: GuidanceController | None, repair: Repair | str | Path) -> GuidanceController:
    return Fitted(fitted=loaded(repair), guidance=controller or get_controller("constant"))


def sample(model: Model, count: int, *, repair: Repair | str | Path | None = None, **run: Any) -> generation.Samples:
    """Make `count` samples, of one class if `label` is given, `batch_size` at a time, with a `repair` if one is given.

    The other arguments are those of `Generation`.
    """
    if not isinstance(model, Model):
        raise BadInput("sample takes a Model; call a pipeline itself, inside rcdm.pipelines.attach")
    if repair is not None:
        run["controller"] = with_repair(run.get("controller"), repair)
    return generation.sample(model, count, **run)
