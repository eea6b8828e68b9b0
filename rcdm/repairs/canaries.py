"""A few synthetic questions, whose answers show whether a served network has changed since it was repaired."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

import torch
from attrs import evolve, frozen
from torch import Tensor

from rcdm.base.tensor_files import tensor_digest
from rcdm.base.trees import map_tensors
from rcdm.core.condition import Condition, Conditions
from rcdm.core.process.gaussian import GaussianProcess
from rcdm.core.program import Program
from rcdm.core.query import Query
from rcdm.core.signature import rms
from rcdm.diagnosis.probing import Observation, rounding_of, roundoff, spread_over_time
from rcdm.diagnosis.statistics import row_rms
from rcdm.diagnosis.symptoms import Symptom
from rcdm.repairs.synthetic import noise_like, synthetic_condition

_COUNT = 4
_BLIND_TIMES = (0.6, 1.0)
_DRAWS, _NOISY_DRAWS = 2, 12  # beside the first; noise on a condition varies widely in size
_NOISE_MARGIN = 3.0
_QUIET_DRAWS = 8  # this many equal answers in a row show that noise has ended, even if it came only now and then
_FAINT = 0.25  # of what rounding could do: a move as small as this still counts, if it leads to the healthy answer


@frozen(eq=False)
class Canary:
    """One row, with the degraded network's own answer to it, and the healthy one's as far as that is known.

    `noise` is the most by which two answers differed when it was recorded. A canary of format 2 may be a call
    `of_a_request`, and is then never saved as it is.
    """

    x: Tensor
    t: float
    y: Conditions
    expected: Tensor
    healthy: Tensor | None
    noise: float
    of_a_request: bool = False

    def query(self, program: Program) -> Query:
        return Query(program.process.bare, self.x.to(program.device), self.t, self.y.to(program.device))

    @torch.no_grad()
    def alarm(self, program: Program, unit: float, confirm: bool = True) -> Symptom | None:
        """One call of a network that has not changed and has no noise. `unit` is the roundoff of the recording."""
        query, now = self.query(program), max(unit, roundoff(program.precision_now))
        if not self.expected.isfinite().all():
            return Symptom("ended") if program.ask(query).isfinite().all() else None
        rounding = rounding_of(query, self.expected.to(program.device), now)
        answer = program.ask(query).cpu()
        if self._judge(answer, rounding) and now > unit:
            rounding = max(rounding, _input_rounding(program, query, answer, now) - _NOISE_MARGIN * self.noise)
        if alarm := self._judge(answer, rounding):
            return self._judge(program.ask(query).cpu(), rounding) if confirm else alarm
        draws = (program.ask(query).cpu() for _ in range(_QUIET_DRAWS))
        equal = min(rounding, self.noise / _QUIET_DRAWS)
        if self.noise > rounding and all(rms(answer - other) < equal for other in draws):
            return Symptom("ended", self.noise)
        return None

    def _judge(self, answer: Tensor, rounding: float) -> Symptom | None:
        if not answer.isfinite().all():
            return Symptom("overflow", math.inf)
        moved = rms(answer - self.expected)
        # Noise on a condition moves an answer in few directions, so by chance it may land on the healthy one.
        beyond_noise = moved - _NOISE_MARGIN * self.noise
        is_healthy = self.healthy is not None and rms(answer - self.healthy) < _FAINT * moved
        if is_healthy and beyond_noise > _FAINT * rounding:
            return Symptom("ended", moved)
        return Symptom("changed", moved) if beyond_noise > rounding else None


def _input_rounding(program: Program, query: Query, answer: Tensor, unit: float) -> float:
    """How far the answer may move because a network in a coarser precision rounds its input and its timestep."""
    if not query.x.is_floating_point():
        return 0.0
    nudged = Query(query.process, query.x * (1 + 2 * unit), query.t * (1 - 2 * unit), query.y)
    return 2 * rms(program.ask(nudged).cpu() - answer)


def spread_over_run(probes: Sequence[Observation], count: int) -> list[Observation]:
    """About `count` probes at evenly spread times, with some for each network where a pipeline has several."""
    by_network = defaultdict[str | None, list[Observation]](list)
    for seen in probes:
        forms = getattr(seen.query.y, "shared", None)
        by_network[forms[0].get("network") if isinstance(forms, list) else None].append(seen)
    return [seen for own in by_network.values() for seen in spread_over_time(own, math.ceil(count / len(by_network)))]


def questions_like(probes: Sequence[Observation]) -> list[Query]:
    """Rows at times spread over the run, on each branch in turn, after the one that shows the fault best."""
    worst = max(probes, key=lambda seen: float(row_rms(seen.error).max()) / seen.rounding)
    rows = [(worst, int(row_rms(worst.error).argmax()))]
    for index, near in enumerate(spread_over_run(probes, _COUNT - 1)):
        wanted = index % 2 == 0
        at_that_time = [seen for seen in probes if seen.query.t == near.query.t]
        seen = next((seen for seen in at_that_time if (seen.given == wanted).any()), near)
        rows.append((seen, int((seen.given == wanted).byte().argmax())))
    return [seen.query[row : row + 1] for seen, row in rows]


def blind_questions(program: Program) -> list[Query]:
    """For when there are no probes to take the form from."""
    query = program.first_query(1)
    return [query.when(program.process.snap(t)) for t in _BLIND_TIMES]


@torch.no_grad()
def canaries_of(program: Program, questions: Sequence[Query], healthy: Program | None) -> list[Canary]:
    """Synthetic questions of the same form, with their answers. A repaired program may stand for the `healthy` one."""
    stored: dict[str, Tensor] = {}

    def once(x: Tensor) -> Tensor:
        return stored.setdefault(tensor_digest({"": x}), x)

    canaries = []
    for question in questions:
        y = synthetic_condition(question.y)
        y = Condition(*map_tensors(once, (y.tree, None, y.given, y.shared))) if isinstance(y, Condition) else y
        x = once(_input_for(program, question))
        query = Query(question.process, x.to(program.device), question.t, y.to(program.device))
        first = program.ask(query).cpu()
        canary = Canary(x, query.t, y, first, None, _noise_of(program, query, first))
        canaries.append(evolve(canary, healthy=healthy.ask(canary.query(healthy)).cpu()) if healthy else canary)
    return canaries


def _noise_of(program: Program, query: Query, first: Tensor) -> float:
    moves = (rms((first - program.ask(query).cpu()).nan_to_num(0, 0, 0)) for _ in range(_NOISY_DRAWS))
    noise = max(islice(moves, _DRAWS))
    return max(noise, *moves) if noise else 0.0


def _input_for(program: Program, question: Query) -> Tensor:
    if not isinstance(program.process, GaussianProcess):
        return program.first_query(1).x.cpu()
    return round(math.hypot(*program.process.scales(question.t)), 1) * noise_like(question.x)
