"""What shows with no call of the network: a wrong process, altered weights, or another network altogether."""

from collections.abc import Iterator

from rcdm.base.exceptions import BadInput
from rcdm.core.process.base import Process
from rcdm.core.process.gaussian import GaussianProcess
from rcdm.core.program import Program
from rcdm.core.setting import Setting, same_schedule
from rcdm.core.signature import Signature
from rcdm.core.sketch import Sketch
from rcdm.diagnosis.probing import roundoff
from rcdm.diagnosis.symptoms import Symptom, misread


def settled(program: Program, signature: Signature) -> tuple[Program, list[Symptom]]:
    """The program on the signature's own process, and what was wrong with the one that it had."""
    signature.check(program.process, program.module)
    given, right = program.process, signature.setting.restored(program.process)
    return (program, []) if right is given else (program.on(right), list(_wrong_settings(given, right)))


def _wrong_settings(given: Process, right: Process) -> Iterator[Symptom]:
    if not (isinstance(given, GaussianProcess) and isinstance(right, GaussianProcess)):
        yield Symptom("schedule")
        return
    if given.target != right.target:
        yield misread(right.target, given.target)
    if not same_schedule(given, right):
        yield Symptom("schedule")


def weights_differ(signature: Signature, program: Program) -> bool:
    """Whether the few weights that a signature keeps differ from the program's by more than rounding."""
    return signature.sketch.first_change(program.module, roundoff(signature.precision, program.precision)) is not None


def refuse_unrelated(program: Program, healthy: Program) -> None:
    Setting.of(healthy.process).check(program.process, "the healthy model", any_shape=program.kind != "loop")
    if Sketch.of(healthy.module).is_foreign(program.module):
        raise BadInput("the healthy model is another network: the two have no weights in common")
