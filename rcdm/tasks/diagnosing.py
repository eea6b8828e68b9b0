"""`rcdm.diagnose`."""

from pathlib import Path
from typing import Any

from attrs import evolve

from rcdm.base.devices import Precision, out_of_memory
from rcdm.diagnosis.checkup import SURELY_ROUNDING, checkup
from rcdm.diagnosis.settings import refuse_unrelated
from rcdm.diagnosis.symptoms import Symptom
from rcdm.diagnosis.verdict import Diagnosis
from rcdm.repairs.repair import Repair
from rcdm.sampling.injection import Errors
from rcdm.sampling.recording import record, sample_count
from rcdm.serving.service import repaired
from rcdm.tasks.repairing import loaded
from rcdm.tasks.subjects import Calls, programs_of, summary_of


def diagnose(
    model: Any,
    error: Errors = (),
    seed: int = 0,
    precision: Precision = "fp32",
    *,
    healthy: Any = None,
    calls: Calls = None,
    repair: Repair | str | Path | None = None,
) -> Diagnosis:
    """Examine a Model or a pipeline, under injected faults if any are given, and with a `repair` applied if one is.

    `healthy` is the healthy network, or its signature; by default, the signature that a Model carries. `calls` are the
    keyword arguments of a pipeline's typical requests.
    """
    program, signature, original = programs_of(model, healthy, calls, error, seed, precision)
    with out_of_memory("the size of the samples"):
        if original:
            refuse_unrelated(program, original)
            signature = record(original, sample_count(original.process))
            program = program.beside(original, own_steps=repair is None or "schedulers" not in loaded(repair).notes)
        if repair is not None:
            with repaired(program, loaded(repair)) as served:
                found = checkup(served, signature, data=summary_of(model), repaired=True)
            return evolve(found, note="This is the network with its repair applied.")
        found = checkup(program, signature, original, summary_of(model))
    if not (program.remark and found.psnr is not None and found.psnr < SURELY_ROUNDING):
        return found
    others = (symptom for symptom in found.symptoms if symptom.kind not in ("samples", "schedule"))
    return evolve(found, symptoms=(Symptom("schedule"), *others), note=f"It has {program.remark}.")
