"""The parts that reduce, at the output, an error that cannot be undone."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

import attrs
from attrs import Factory, define, frozen
from torch import Tensor

from rcdm import Network, Observation, Program, Query
from rcdm.parts import Evidence, RepairPart, Tree, is_rounding, rounding_of, roundoff, wrapped
from rcdm_plugins.repairs.cache_extrapolation import CacheExtrapolation, Trail, fit_extrapolation
from rcdm_plugins.repairs.refiner import Refiner
from rcdm_plugins.repairs.refiner_fit import fit_refiner

_FRESH_ANSWERS = 6  # after this many where stale ones were due, there is no cache
_LEARNING_STEPS = 300
_LAST_REPEAT = 0.65  # at noisier times the data's own statistics outweigh a second call
_EMPHASIS = 1.25  # a stronger condition stands further above the noise on it


@define
class _CachePlan:
    """`fresh` counts the answers that should have been stale and were not, and is None once a stale one has come."""

    extrapolation: CacheExtrapolation
    program: Program
    trail: Trail = Factory(Trail)
    fresh: int | None = 0


@frozen(kw_only=True)
class Cache(RepairPart):
    """Extrapolates a cache's stale answer from the answers of the steps before it."""

    order: ClassVar[float] = 1
    also_tried_alone: ClassVar[bool] = False

    def fit(self, evidence: Evidence) -> Tree | None:
        found = fit_extrapolation(_first_run(evidence.probes)) if evidence.findings.remembers else None
        return found and attrs.asdict(found)

    def sentence(self, data: Tree) -> str:
        return "extrapolates a cache's stale answers"

    def prepare(self, data: Tree, program: Program) -> _CachePlan:
        return _CachePlan(CacheExtrapolation(**data), program)

    def apply(self, network: Network, query: Query, plan: _CachePlan) -> Tensor:
        answer = network(query)
        corrected = plan.extrapolation(answer, query, plan.trail)
        # Canaries are lone calls, which pass a cache by. So it shows only here, where the two kinds of call differ.
        if corrected is not answer and (fresh := plan.fresh) is not None and fresh < _FRESH_ANSWERS:
            rounding = rounding_of(query, answer, roundoff(plan.program.precision_now))
            plan.fresh = fresh + 1 if is_rounding(plan.program.ask(query) - answer, rounding) else None
        return corrected if plan.fresh is None else answer

    def problem(self, plan: _CachePlan) -> str | None:
        if plan.fresh == 0 and plan.program.kind == "loop":  # a pipeline cannot be run without a user's request
            wrapped(plan.program, lambda network: partial(self.apply, network, plan=plan)).run(
                plan.program.requests(1)[0]
            )
        if plan.fresh is not None and plan.fresh >= _FRESH_ANSWERS:
            return "it corrects a cache, and this network has none"
        plan.fresh = 0
        return None


def _first_run(observations: Sequence[Observation]) -> Sequence[Observation]:
    rises = (i for i in range(1, len(observations)) if observations[i].query.t > observations[i - 1].query.t)
    return observations[: next(rises, None)]


@frozen(eq=False)
class _RefiningPlan:
    """The condition is multiplied by `strength`, and up to the time `repeat_below` two calls are averaged."""

    refiner: Refiner | None
    repeat_below: float
    strength: float


@frozen(kw_only=True)
class Refining(RepairPart):
    """Learns a small correction of the output, and may average two calls against noise."""

    order: ClassVar[float] = 2
    also_tried_alone: ClassVar[bool] = False

    def fit(self, evidence: Evidence) -> Tree | None:
        findings = evidence.findings
        steps = _LEARNING_STEPS if evidence.steps is None else evidence.steps
        is_mended = findings.explained or findings.remembers or "low-rank" in evidence.earlier
        if is_mended or findings.wrong_labels or not steps or all(seen.matches for seen in evidence.probes):
            return None
        noisy, has_both_branches = any(findings.noise), any(not seen.given.all() for seen in findings.before)
        emphasised = findings.noise[0] and not findings.noise[1] and has_both_branches
        plan = _RefiningPlan(None, _LAST_REPEAT if noisy and evidence.repeat else 0.0, _EMPHASIS if emphasised else 1.0)
        redraw = partial(self.apply, evidence.program.ask, plan=plan) if noisy else None
        refiner = fit_refiner(evidence.probes, evidence.data, steps, redraw)
        return attrs.asdict(attrs.evolve(plan, refiner=refiner)) if refiner or plan.repeat_below or emphasised else None

    def sentence(self, data: Tree) -> str:
        done = {
            "strengthens the condition": data["strength"] != 1,
            "averages two calls at the later steps": data["repeat_below"],
            "applies a learned correction to the output": data["refiner"],
        }
        return ", and ".join(words for words, does in done.items() if does)

    def prepare(self, data: Tree, program: Program) -> _RefiningPlan:
        data = super().prepare(data, program)
        return _RefiningPlan(**data | {"refiner": data["refiner"] and Refiner.read(data["refiner"])})

    def apply(self, network: Network, query: Query, plan: _RefiningPlan) -> Tensor:
        asked = query if plan.strength == 1 else query.given(plan.strength * query.y)
        answer = network(asked)
        if query.t <= plan.repeat_below:
            answer = answer.lerp(network(asked), 0.5)
        return plan.refiner(answer, query) if plan.refiner else answer
