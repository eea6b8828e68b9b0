"""Asking a network the questions of a signature, and telling a fault from rounding."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from attrs import evolve, frozen
from torch import Tensor

from rcdm.base.devices import Precision
from rcdm.core.condition import is_given
from rcdm.core.process.gaussian import GaussianProcess
from rcdm.core.program import Program
from rcdm.core.query import Network, Query
from rcdm.core.signature import Run, Signature, rms
from rcdm.diagnosis.statistics import row_rms
from rcdm.sampling.program import Loop
from rcdm.sampling.recording import has_conditions, is_costly, prediction_of, replay

# float32 counts as TF32, in which GPUs run convolutions by default. That also covers a signature's own float16.
_UNIT_ROUNDOFF: dict[Precision, float] = {"fp32": 2**-11, "fp16": 2**-11, "bf16": 2**-8}
_ROUNDOFFS = 8.0  # how many of them a deep network's output gathers, at most
_BIAS = 0.4  # a bias adds up over the steps, so it is allowed only this share of the room
_WORST_ROW = 3.0  # one row may be this much further off than the rows together


def roundoff(*precisions: Precision) -> float:
    return max(_UNIT_ROUNDOFF[precision] for precision in precisions)


def rounding_of(query: Query, prediction: Tensor, unit: float) -> float:
    """The RMS error that rounding alone can put into a prediction."""
    process, t = query.process, query.t
    size = _ROUNDOFFS * rms(process.output(prediction, query.x, t))
    if isinstance(process, GaussianProcess):
        size *= abs(process.conversion(t, process.target, process.units)[0])
        # Near the end x̂0 is about x, so the rounding of the input comes through, magnified by 1/σ.
        alpha, sigma = process.scales(t)
        size += rms(query.x) * alpha / (alpha**2 + sigma**2) * abs(process.conversion(t, "x0", process.units)[0])
    return unit * size + torch.finfo().tiny


def is_rounding(error: Tensor, rounding: float) -> bool:
    return rms(error) <= rounding and float(row_rms(error).max()) <= _WORST_ROW * rounding


@frozen(eq=False)
class Observation:
    """One query, the healthy network's prediction, this network's, and how far rounding alone could part the two."""

    query: Query
    healthy: Tensor
    answer: Tensor
    rounding: float

    def __len__(self) -> int:
        return len(self.healthy)

    def __getitem__(self, rows: Tensor | slice) -> "Observation":
        return Observation(self.query[rows], self.healthy[rows], self.answer[rows], self.rounding)

    @cached_property
    def error(self) -> Tensor:
        return self.answer - self.healthy

    @property
    def given(self) -> Tensor:
        return is_given(self.query.y)

    @cached_property
    def matches(self) -> bool:
        """Whether the answer is the healthy one."""
        bias = self.error.mean((0, *range(2, self.error.ndim))) if self.error.ndim > 2 else self.error.mean()
        return is_rounding(self.error, self.rounding) and rms(bias) <= _BIAS * self.rounding

    def answered(self, answer: Tensor) -> "Observation":
        return evolve(self, answer=answer)


def few_rows_suffice(program: Program) -> bool:
    """Where costly samples differ only in their noise, a few show all that the others would."""
    return is_costly(program.process) and not has_conditions(program)


def runner_of(program: Program, run: Run) -> Program | None:
    """The program that can make a run's request: this one, or rcdm's loop around its network."""
    if run.request["kind"] == program.kind:
        return program
    if run.request["kind"] != Loop.kind:
        return None
    return Loop(
        process=program.process,
        device=program.device,
        faults=program.faults,
        connect=lambda *_: program.call,
        condition=program.process.space.condition,
    )


def observe(
    program: Program, signature: Signature, runs: slice = slice(None), every: int = 1, ask: bool = True
) -> list[Observation]:
    """The network's answers to a signature's calls, in the order in which they were made.

    `runs` and `every` pick some of the runs, and some of each run's calls, for a quick look. A short run is asked
    whole, so that neither of its branches is missed. Unless the network is to be `ask`ed, every answer is the
    healthy one.
    """
    found: list[Observation] = []
    unit, seen, stride = roundoff(program.precision_now, signature.precision), 0, every

    def visit(network: Network, query: Query, healthy: Tensor) -> None:
        nonlocal seen
        seen += 1
        if (seen - 1) % stride == stride // 2:
            found.append(
                Observation(query, healthy, network(query) if ask else healthy, rounding_of(query, healthy, unit))
            )

    with torch.no_grad():
        if signature.knots:
            for branch in list(signature.knots.answers(program.process.bare, program.device))[runs]:
                for query, healthy in branch:
                    visit(program.ask, query, healthy)
        for run in [run for run in signature.runs if run.calls][runs]:
            stride = every if len(run.calls) >= 2 * every else 1
            if runner := runner_of(program, run):
                replay(runner, run, visit)
            else:
                for query, healthy in _stored_queries(program, run):
                    visit(program.ask, query, healthy)
        alike = program.precision_now == signature.precision
        return found if alike else [_widened(program, seen, unit) for seen in found]


def _stored_queries(program: Program, run: Run) -> Iterator[tuple[Query, Tensor]]:
    """A pipeline's calls, for a network that runs without its pipeline and so without conditions."""
    process = program.process.bare
    for call in run.calls.values():
        assert call.x is not None
        y = process.space.condition(torch.full((len(call.x),), -1, device=program.device))
        query = Query(process, call.x.to(program.device, torch.float32), call.t, y)
        yield query, prediction_of(call, query)


def _widened(program: Program, seen: Observation, unit: float) -> Observation:
    """Some networks round their timestep, or magnify the rounding of their input. Measure how much that matters."""
    if seen.matches or not seen.query.x.is_floating_point():
        return seen
    query = seen.query
    still, again = program.ask(query), program.ask(query)
    if not torch.equal(still, again):  # noise from call to call is a fault, and excuses nothing
        return seen
    nudged = Query(query.process, query.x * (1 + 2 * unit), query.t * (1 - 2 * unit), query.y)
    outputs = (query.process.output(a, q.x, q.t) for a, q in ((program.ask(nudged), nudged), (still, query)))
    moved = [query.process.predict(output, query.x, query.t) for output in outputs]
    return evolve(seen, rounding=max(seen.rounding, 2 * rms(moved[0] - moved[1])))


def spread_over_time(observations: Sequence[Observation], count: int) -> list[Observation]:
    """At most `count` of them, at evenly spread times that avoid both ends. Those with more rows are preferred."""
    at = {
        seen.query.t: seen for seen in sorted(observations, key=lambda seen: len(seen) * (1 + bool(seen.given.any())))
    }
    times = sorted(at, reverse=True)
    return [at[times[i]] for i in sorted({int((k + 0.5) * len(times) / count) for k in range(count)})] if at else []
