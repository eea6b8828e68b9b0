"""The parts that undo what a diagnosis has measured at the network's input and output."""

from typing import ClassVar

import attrs
import torch
from attrs import evolve, frozen
from torch import Tensor

from rcdm import Network, Program, Query
from rcdm.parts import Affine, Curve, Evidence, InputCorrection, RepairPart, Stage, Tree


@frozen(kw_only=True)
class Inputs(RepairPart):
    """Undoes a mixed-up setting, by putting the question to the network in its own terms."""

    stage: ClassVar[Stage] = "exact"

    def fit(self, evidence: Evidence) -> Tree | None:
        found = evidence.findings.input_correction
        return found and attrs.asdict(found)

    def sentence(self, data: Tree) -> str:
        return "undoes the mixed-up setting"

    def prepare(self, data: Tree, program: Program) -> InputCorrection:
        return InputCorrection(**data | {"schedule": data["schedule"] and Curve(**data["schedule"])})

    def apply(self, network: Network, query: Query, plan: InputCorrection) -> Tensor:
        return plan.ask(network, query)


@frozen(kw_only=True)
class Offsets(RepairPart):
    """Undoes a gain, offsets and a fixed pattern in the output."""

    stage: ClassVar[Stage] = "exact"
    order: ClassVar[float] = 1

    def fit(self, evidence: Evidence) -> Tree | None:
        findings = evidence.findings
        if findings.affine is None:
            return None
        of_requests = not isinstance(findings.before[0].query.y, Tensor)
        return attrs.asdict(_without_likeness(findings.affine, evidence) if of_requests else findings.affine)

    def sentence(self, data: Tree) -> str:
        return "undoes the output's gain, offset and pattern"

    def prepare(self, data: Tree, program: Program) -> Affine:
        return Affine(**data | {"curves": [Curve(**curve) for curve in data["curves"]]})

    def apply(self, network: Network, query: Query, plan: Affine) -> Tensor:
        return plan.undo(network(query), query)

    def delta(self, t: float, plan: Affine) -> float:
        return plan.terms(t, torch.device("cpu"))[0].delta


def _without_likeness(affine: Affine, evidence: Evidence) -> Affine:
    """The mean error over a user's requests is a faint picture of what they ask for, or of the picture they bring.

    So a pattern is kept only where it is the fault itself: the correction is exact with it, and not without it.
    """
    if not len(affine.patterns):
        return affine
    curves = [Curve(curve.times, curve.values[:, : -len(affine.patterns)].clone()) for curve in affine.curves]
    plain = evolve(affine, curves=curves, patterns=torch.zeros(0))
    left = [seen.answered(plain.undo(seen.answer, seen.query)) for seen in evidence.probes]
    findings = evidence.findings
    return affine if findings.mostly_exact and not evolve(findings, after=left).mostly_exact else plain
