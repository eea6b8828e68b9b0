"""`rcdm.diagnose`."""

from functools import partial
from pathlib import Path
from typing import Any

from attrs import evolve

from rcdm.base.devices import Precision, full_precision, out_of_memory
from rcdm.calibration.budget import Budget
from rcdm.diagnosis.checkup import checkup
from rcdm.diagnosis.verdict import Diagnosis
from rcdm.repairs.repair import Repair
from rcdm.sampling.injection import Errors, stack_of
from rcdm.serving.service import repaired
from rcdm.tasks.estimating import arranged
from rcdm.tasks.repairing import loaded
from rcdm.tasks.subjects import Calls, programs_of, summary_of


@full_precision()
def diagnose(
    model: Any,
    error: Errors = (),
    seed: int = 0,
    precision: Precision = "fp32",
    *,
    healthy: Any = None,
    calls: Calls = None,
    repair: Repair | str | Path | None = None,
    network: str | Path | None = None,
    samples: int | None = None,
    memory: int | str | None = None,
) -> Diagnosis:
    """Examine a Model or a pipeline, under injected faults if any are given, and with a `repair` applied if one is.

    `healthy` is the healthy network, or its signature; by default, the signature that a Model carries. `calls` are the
    typical requests: a pipeline's keyword arguments, or a Model's `sampler`, `steps` and `w`. With a `network` file,
    that network is examined in the place of the model's own, which is then the healthy one by default. `samples` is
    the number of paired samples.
    """
    budget = Budget.of(samples, memory=memory)
    programs = programs_of(model, healthy, calls, error, seed, precision, network)
    with (
        out_of_memory("memory, or the size of the samples"),
        arranged("diagnose", (model, healthy), programs, budget) as (program, original, budget),
    ):
        examined = partial(checkup, signature=programs[1], healthy=original, data=summary_of(model), budget=budget)
        if repair is not None:
            fitted = loaded(repair)
            with repaired(program, fitted) as served:
                return examined(served, repaired=True, own_scheduler="schedulers" not in fitted.notes)
        found = examined(program)
    return evolve(found, against_itself=found.against_itself and is_undisturbed(error, precision))


def is_undisturbed(error: Errors, precision: Precision) -> bool:
    return precision == "fp32" and all(fault.name == "none" for fault in stack_of(error))
