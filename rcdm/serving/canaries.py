"""A few stored questions, by which a served network can be seen to have changed since its repair was fitted."""

import math
from collections.abc import Sequence

import torch
from attrs import frozen
from torch import Tensor

from rcdm.base.tensor_files import tensor_digest
from rcdm.base.trees import map_tensors
from rcdm.core.condition import Condition, Conditions
from rcdm.core.program import Program
from rcdm.core.query import Query
from rcdm.core.signature import rms
from rcdm.diagnosis.probing import Observation, rounding_of, roundoff, spread_over_time
from rcdm.diagnosis.symptoms import Symptom

_COUNT = 4
_NOISE_TIMES = (0.6, 1.0)
_DRAWS = 3
_NOISE_MARGIN = 3.0


@frozen(eq=False)
class Canary:
    """One row, with the degraded network's own answer to it, and the healthy one's if that is known.

    `noise` is the most by which two answers differed when it was recorded.
    """

    x: Tensor
    t: float
    y: Conditions
    expected: Tensor
    healthy: Tensor | None
    noise: float

    @torch.no_grad()
    def alarm(self, program: Program, unit: float) -> Symptom | None:
        """One call of the network. A second is made only to confirm an alarm."""
        query = Query(program.process.bare, self.x.to(program.device), self.t, self.y.to(program.device))
        expected = self.expected.to(program.device)
        rounding = rounding_of(query, expected, max(unit, roundoff(program.precision)))
        return self._judge(program.ask(query).cpu(), rounding) and self._judge(program.ask(query).cpu(), rounding)

    def _judge(self, answer: Tensor, rounding: float) -> Symptom | None:
        if not answer.isfinite().all():
            return Symptom("overflow", math.inf)
        moved = rms(answer - self.expected)
        if moved > rounding and self.healthy is not None and rms(answer - self.healthy) <= rounding / 2:
            return Symptom("ended", moved)
        return Symptom("changed", moved) if moved > rounding + _NOISE_MARGIN * self.noise else None


def _on_the_host(y: Conditions, stored: dict[str, Tensor]) -> Conditions:
    """A copy of just this row, without its "no condition". A tensor that is already `stored` is used again."""

    def copied(x: Tensor) -> Tensor:
        return stored.setdefault(tensor_digest({"": x}), x.detach().cpu().clone())

    if isinstance(y, Tensor):
        return copied(y)
    tree, given, shared = map_tensors(copied, (y.tree, y.given, y.shared))
    return Condition(tree, None, given, shared)


@torch.no_grad()
def _canary(program: Program, query: Query, healthy: Tensor | None, stored: dict[str, Tensor]) -> Canary:
    first, *others = (program.ask(query).cpu() for _ in range(_DRAWS))
    noise = max(rms(first - other) for other in others)
    known = None if healthy is None else healthy.cpu().clone()
    return Canary(query.x.cpu().clone(), query.t, _on_the_host(query.y, stored), first, known, noise)


def canaries_of(program: Program, observations: Sequence[Observation]) -> list[Canary]:
    """At times spread over the run, and on each branch in turn. The middle times come first: they show the most."""
    picked = spread_over_time([seen for seen in observations if seen.answer.isfinite().all()], _COUNT)
    rows = []
    for index, near in enumerate(picked[1:] + picked[:1]):
        wanted = index % 2 == 0
        at_that_time = [seen for seen in observations if seen.query.t == near.query.t]
        seen = next((seen for seen in at_that_time if (seen.given == wanted).any()), near)
        row = int((seen.given == wanted).byte().argmax())
        rows.append(seen[row : row + 1])
    stored: dict[str, Tensor] = {}
    return [_canary(program, row.query, row.healthy, stored) for row in rows]


def noise_canaries(program: Program) -> list[Canary]:
    """Questions about pure noise, for when there are no probes to take them from."""
    query, stored = program.first_query(1), dict[str, Tensor]()
    return [_canary(program, query.when(program.process.snap(t)), None, stored) for t in _NOISE_TIMES]
