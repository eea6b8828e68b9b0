"""A repair's parts at work on a network, with nothing checked."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rcdm.core.program import Program
from rcdm.core.query import Network, Query
from rcdm.diagnosis.examination import wrapped
from rcdm.repairs.part import FittedPart, RepairPart


class Applied:
    """Parts that are prepared for one program. Calling it gives the repaired prediction, from any number of threads."""

    # A plan may be made inside one request and used in a later one, so it must hold no inference tensors.
    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(self, parts: Sequence[FittedPart], program: Program) -> None:
        self._plans: list[tuple[RepairPart, Any]] = []
        self.device = program.device
        with ExitStack() as prepared:
            for fitted in parts:
                plan = fitted.part.prepare(fitted.data, program)
                prepared.callback(fitted.part.close, plan)
                self._plans.append((fitted.part, plan))
                program = wrapped(program, partial(partial, _through, fitted.part, plan))
            self._prepared = prepared.pop_all()
        self.program = program
        """The program with every part applied."""

    def __call__(self, network: Network, query: Query, layers_only: bool = False) -> Tensor:
        for part, plan in self._plans:
            if part.stage == "layers" or not layers_only:
                network = partial(_through, part, plan, network)
        return network(query)

    def problem(self) -> str | None:
        return next(filter(None, [part.problem(plan) for part, plan in self._plans]), None)

    def delta(self, t: float) -> float:
        return sum(part.delta(t, plan) for part, plan in self._plans)

    def close(self) -> None:
        self._prepared.close()


def _through(part: RepairPart, plan: Any, network: Network, query: Query) -> Tensor:
    return part.apply(network, query, plan)


@contextmanager
def applied(parts: Sequence[FittedPart], program: Program) -> Iterator[Program]:
    with closing(Applied(parts, program)) as prepared:
        yield prepared.program
