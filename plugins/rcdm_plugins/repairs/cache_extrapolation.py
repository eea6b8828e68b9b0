"""Correcting a cache. A stale answer lags behind the healthy one, and earlier answers show where that is going."""

import threading
from collections.abc import Sequence

import torch
from attrs import frozen
from torch import Tensor

from rcdm import Observation, Query

_EARLIER_STEPS = 4
_DIGITS = 6  # to which two times must agree
_CUTOFF = 1e-7  # the answers are much alike, so directions this faint are left out of the least squares

Turn = tuple[float, int]
"""A call's time, and how many calls at that time came before it: a pipeline may call each branch apart."""


class Trail(threading.local):
    """The last few answers of the run that this thread is making."""

    def __init__(self) -> None:
        self.answers: dict[Turn, Tensor] = {}

    def add(self, t: float, answer: Tensor) -> tuple[Turn, list[tuple[float, Tensor]]]:
        """This call, and the times and answers of the same branch at the steps before it, the latest first."""
        t, times = round(t, _DIGITS), sorted({time for time, _ in self.answers})
        recent = times[: _EARLIER_STEPS + 1] if times and t <= times[0] else []  # a later time begins a new run
        self.answers = {call: x for call, x in self.answers.items() if call[0] in recent and x.shape == answer.shape}
        call = t, sum(time == t for time, _ in self.answers)
        earlier = [
            (time, self.answers[time, call[1]]) for time in recent if time > t and (time, call[1]) in self.answers
        ]
        self.answers[call] = answer
        return call, earlier[:_EARLIER_STEPS]


@frozen(eq=False)
class CacheExtrapolation:
    """For each call: the times of the steps before it, and the weights of x, of the answer and of those steps' answers.

    It applies only to a run that takes the steps that it was fitted on, since a cache's error depends on them.
    """

    calls: list[Turn]
    before: list[list[float]]
    weights: list[list[float]]

    def __call__(self, answer: Tensor, query: Query, trail: Trail) -> Tensor:
        call, earlier = trail.add(query.t, answer)
        index = self.calls.index(call) if call in self.calls else None
        if index is None or self.before[index] != [t for t, _ in earlier]:
            return answer
        terms = _terms(answer, query, earlier)
        return sum((weight * term for weight, term in zip(self.weights[index], terms, strict=True)), answer)


def _terms(answer: Tensor, query: Query, earlier: Sequence[tuple[float, Tensor]]) -> list[Tensor]:
    return [query.x, answer, *(answer - other for _, other in earlier)]


def fit_extrapolation(run: Sequence[Observation]) -> CacheExtrapolation | None:
    """Least squares at each call of one run that does not match."""
    found, trail = CacheExtrapolation([], [], []), Trail()
    for seen in run:
        call, earlier = trail.add(seen.query.t, seen.answer)
        if not seen.matches and seen.query.x.shape == seen.answer.shape and seen.answer.isfinite().all():
            terms = torch.stack(_terms(seen.answer, seen.query, earlier)).flatten(1).cpu().double()
            weights = torch.linalg.pinv(terms @ terms.T, rtol=_CUTOFF, hermitian=True) @ (
                terms @ -seen.error.flatten().cpu().double()
            )
            found.calls.append(call)
            found.before.append([t for t, _ in earlier])
            found.weights.append(weights.tolist())
    return found if found.calls else None
