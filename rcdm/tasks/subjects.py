"""Turning the arguments of a task into programs."""

from pathlib import Path
from typing import Any

from rcdm.base.devices import Precision
from rcdm.base.exceptions import BadInput
from rcdm.core.data import Summary
from rcdm.core.model import Model
from rcdm.core.program import Program
from rcdm.core.signature import Signature
from rcdm.sampling.injection import Errors, Faulty
from rcdm.sampling.program import model_program
from rcdm.sampling.usage import Calls as Calls
from rcdm.tasks.networks import with_network


def programs_of(
    degraded: Any,
    healthy: Any,
    calls: Calls,
    error: Errors,
    seed: int,
    precision: Precision,
    network: str | Path | None = None,
) -> tuple[Program, Signature | None, Program | None]:
    """The degraded program, and a signature or the healthy program, whichever `healthy` is.

    A `network` takes the place of the subject's own. The subject is then the healthy side, unless another is given.
    """
    if network is not None:
        degraded, healthy = with_network(degraded, network), degraded if healthy is None else healthy
    healthy = Signature.load(healthy) if isinstance(healthy, str | Path) else healthy
    signature, original = (healthy, None) if isinstance(healthy, Signature) else (None, healthy)
    if original is not None and isinstance(original, Model) != isinstance(degraded, Model):
        raise BadInput("the healthy network must be the same kind of thing as the degraded one, or a signature")
    if isinstance(degraded, Model):
        program = Faulty(degraded, error, seed, precision).program(calls)
        if original is None:
            return program, signature or degraded.signature, None
        return program, None, model_program(original, calls=calls)
    if error:
        raise BadInput("faults are injected into a Model; load the pipeline with the predictor 'diffusers' for that")
    from rcdm import pipelines  # it imports diffusers, which is optional

    program = pipelines.program_of(degraded, calls, signature)
    return program, signature, None if original is None else pipelines.program_of(original, calls)


def summary_of(subject: Any) -> Summary | None:
    return subject.process.summary if isinstance(subject, Model) else None
