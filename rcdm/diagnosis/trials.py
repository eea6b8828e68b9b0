"""Finished samples of a pipeline with some components swapped for the healthy ones."""

from collections.abc import Collection, Sequence
from functools import cached_property, partial

import torch
from attrs import evolve
from torch import Tensor

from rcdm.base.noise import Noise
from rcdm.core.program import Program
from rcdm.core.query import Network, Query
from rcdm.core.signature import Run, Signature
from rcdm.diagnosis.examination import wrapped
from rcdm.diagnosis.pairs import Pairs, decibels, pairs_of
from rcdm.diagnosis.probing import rounding_of, roundoff
from rcdm.diagnosis.reference import Retracing

SURELY_ROUNDING = 55.0  # dB
SCHEDULER = "scheduler"


class Trials:
    """`program` is the subject as it runs, and `right` is the same on the healthy process.

    Without `own_scheduler`, the subject is taken to step as the healthy one does, as it will once a repair is attached.
    """

    def __init__(
        self,
        program: Program,
        right: Program,
        healthy: Program | None,
        signature: Signature,
        runs: Sequence[Run],
        own_scheduler: bool,
    ) -> None:
        self.program, self.right, self.healthy, self._signature = program, right, healthy, signature
        self._recorded = self.runs = runs
        self.stepping: list[str] = []
        """How the subject's scheduler steps otherwise than the healthy one."""
        if (assembly := program.assembly) and runs and own_scheduler:
            self.stepping = assembly.scheduler_differences(runs[0].request)
            self.runs = [evolve(run, request=assembly.with_own_scheduler(run.request)) for run in runs]
        self.retracing = Retracing(program)
        self.pairs = self.retracing.pairs(self.runs) if runs else None
        self._made = {frozenset[str](): self.pairs} if self.pairs else {}

    @property
    def scheduler_differs(self) -> bool:
        return bool(self.stepping) or self.right is not self.program

    @cached_property
    def others(self) -> list[str]:
        """The components, besides the network and the scheduler, that the two pipelines do not share."""
        own, healthy = self.program.assembly, self.healthy and self.healthy.assembly
        if not (own and healthy):
            return []
        ours, theirs = own.components, healthy.components
        return [name for name in ours | theirs if name != own.network and ours.get(name) != theirs.get(name)]

    @property
    def shares_everything(self) -> bool:
        """Whether the two sides are one network amid the same components."""
        same_network = self.healthy is not None and self.program.module is self.healthy.module
        return same_network and self.retracing.exact and not (self.others or self.scheduler_differs)

    @property
    def network_alone(self) -> Program:
        """The subject's network amid healthy components, so that it is blamed for nothing that they do."""
        return _borrowing(self.right, self.healthy, self.others)

    def replacing(self, names: Collection[str]) -> Pairs:
        key = frozenset(names)
        if key not in self._made:
            self._made[key] = self._replacing(key)
        return self._made[key]

    def _replacing(self, names: frozenset[str]) -> Pairs:
        program, runs = (self.right, self._recorded) if SCHEDULER in names else (self.program, self.runs)
        assert program.assembly and self.pairs
        if self.healthy is None or program.assembly.network not in names:
            return pairs_of(_borrowing(program, self.healthy, [x for x in self.others if x in names]), runs)
        kept = [name for name in self.others if name not in names]
        if not kept and (SCHEDULER in names or not self.scheduler_differs):
            return Pairs(self.pairs.healthy, self.pairs.healthy)  # nothing is left of the subject
        return pairs_of(_borrowing(self.healthy.on(program.process), program, kept), runs)

    def effect(self, name: str) -> float:
        """The mean squared error by which replacing a component moves the samples."""
        assert self.pairs
        return self.pairs.distance(self.replacing([name]))

    def is_rounding(self, squared_error: float) -> bool:
        return decibels(squared_error) >= SURELY_ROUNDING or squared_error <= self._most_rounding

    @cached_property
    def _most_rounding(self) -> float:
        """Sampling magnifies small errors. Measure by how much, by adding as large an error as rounding could."""
        assert self.pairs
        unit = roundoff(self.program.precision_now, self._signature.precision)

        def disturbed(network: Network, query: Query) -> Tensor:
            answer = network(query)
            noise = Noise.seeded(0, torch.arange(len(answer), device=answer.device)).normal(answer.shape[1:])
            return answer + rounding_of(query, answer, unit) * noise

        program, runs = (self.healthy, self._recorded) if self.healthy else (self.program, self.runs)
        nudged = pairs_of(wrapped(program, lambda network: partial(disturbed, network)), runs)
        # A decoder rounds too, after the last step.
        return 4 * (nudged.error if self.healthy else nudged.distance(self.pairs)) + (4 * unit) ** 2


def _borrowing(program: Program, lender: Program | None, names: Collection[str]) -> Program:
    if not (names and program.assembly and lender and lender.assembly):
        return program
    return program.assembly.borrowing(lender.assembly, names)
