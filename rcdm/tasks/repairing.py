"""`rcdm.repair`, and sampling with a repair."""

from pathlib import Path
from typing import Any, Literal, get_args

import torch
from attrs import evolve

from rcdm.base.devices import Precision, full_precision, out_of_memory
from rcdm.base.exceptions import BadInput
from rcdm.calibration.budget import Budget
from rcdm.core.controller import GuidanceController
from rcdm.core.model import Model
from rcdm.registry import get_controller
from rcdm.repairs.fitting import fit
from rcdm.repairs.repair import Repair
from rcdm.sampling import generation
from rcdm.sampling.injection import Errors
from rcdm.serving.controllers import Fitted
from rcdm.tasks.estimating import arranged
from rcdm.tasks.subjects import Calls, programs_of, summary_of

RepairFormat = Literal["rcdm", "lora"]


def loaded(repair: Repair | str | Path) -> Repair:
    return repair if isinstance(repair, Repair) else Repair.load(repair)


@full_precision()
def repair(
    degraded: Any,
    healthy: Any = None,
    calls: Calls = None,
    *,
    network: str | Path | None = None,
    format: RepairFormat = "rcdm",
    bias: bool = True,
    samples: int | None = None,
    size: int | str | None = None,
    memory: int | str | None = None,
    steps: int | None = None,
    error: Errors = (),
    seed: int = 0,
    precision: Precision = "fp32",
) -> Any:
    """Fit a `Repair` for a Model or a pipeline, or with `format="lora"` a LoRA. Neither network is changed.

    Given the `healthy` network it works inside the degraded one, and given a signature at the input and the output.
    With `network`, a file, that is the degraded network, and the first argument is the healthy side.

    It learns from that many `samples`, takes that many gradient `steps` and at most that much `memory` on the device,
    and its file is at most of that `size`. By default these follow the network's size.
    """
    if format not in get_args(RepairFormat):
        raise BadInput(f"format must be 'rcdm' or 'lora', got {format!r}")
    budget = Budget.of(samples, size, memory, steps)
    program, signature, original = programs_of(degraded, healthy, calls, error, seed, precision, network)
    if format == "lora":
        from rcdm.pipelines import lora  # it imports diffusers, which is optional

        lora.check_lora(program, original)
    if signature is None and original is None:
        raise BadInput("a repair needs the healthy network, or a signature that was recorded from it")
    if original is None and (samples or size):
        raise BadInput("samples and size apply to a fit from the healthy network; a signature brings its own samples")
    # A fit asks in many shapes, and a compiled network would compile for each.
    with (
        out_of_memory("memory, or the size of the samples"),
        torch.compiler.set_stance("force_eager"),
        arranged("repair", (degraded, healthy), (program, signature, original), budget) as (program, original, budget),
    ):
        program = program.beside(original) if original else program
        # The moments of a format 1 checkpoint can give a sample away, and a repair would carry them.
        data = summary_of(degraded)
        fitted = fit(program, signature, original, budget, data=data if data and data.generated else None, bias=bias)
        if format == "lora":
            return lora.lora_of(fitted.repair, program, fitted.held_out, bias, budget.size)
    if not program.remark:
        return fitted.repair
    note = "Attached to the pipeline, the repair puts the healthy one's scheduler in its place."
    return evolve(fitted.repair, found=[*fitted.repair.found, program.remark], note=note)


def with_repair(controller: GuidanceController | None, repair: Repair | str | Path) -> GuidanceController:
    return Fitted(fitted=loaded(repair), guidance=controller or get_controller("constant"))


@full_precision()
def sample(model: Model, count: int, *, repair: Repair | str | Path | None = None, **run: Any) -> generation.Samples:
    """Make `count` samples, of one class if `label` is given, `batch_size` at a time, with a `repair` if one is given.

    The other arguments are those of `Generation`.
    """
    if not isinstance(model, Model):
        raise BadInput("sample takes a Model; call a pipeline itself, inside rcdm.pipelines.attach")
    if repair is not None:
        run["controller"] = with_repair(run.get("controller"), repair)
    return generation.sample(model, count, **run)
