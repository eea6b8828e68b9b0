"""Corrections from the literature that compare a quantised network with the healthy one, as baselines."""

import bisect
import itertools
from abc import abstractmethod
from collections import defaultdict
from operator import itemgetter
from typing import Any, ClassVar

import torch
from attrs import frozen
from torch import Tensor

from rcdm import Briefing, Corrector, Knowledge, Model, Network, Query, observe, option
from rcdm.toolkit import agreed, row_rms
from rcdm_plugins.controllers.requirements import require_gaussian, require_signature

Line = tuple[Tensor, Tensor]
"""A gain and a bias. The corrected answer is gain·answer − bias."""


_CLEARLY_LESS = 0.7


@frozen(eq=False)
class _Rows:
    """The answers at one time, the healthy ones, and which of them are conditional."""

    answers: Tensor
    healthy: Tensor
    given: Tensor

    def where(self, chosen: Tensor) -> "_Rows":
        """The chosen rows, or all if there are none."""
        return _Rows(self.answers[chosen], self.healthy[chosen], self.given[chosen]) if chosen.any() else self

    def branch(self, given: bool | None) -> "_Rows":
        return self if given is None else self.where(self.given == given)

    def halves(self) -> tuple["_Rows", "_Rows"]:
        """Each has every other row of each branch."""
        odd = torch.where(self.given, self.given.cumsum(0), (~self.given).cumsum(0)) % 2 == 1
        return self.where(odd), self.where(~odd)


@frozen(kw_only=True)
class LineAtEachStep(Corrector):
    """Fits a line at each of the signature's times, and interpolates between them. Write `line`.

    A plan has the lines for both branches, or the conditional branch's and then the unconditional one's.
    """

    uses: ClassVar[frozenset[Knowledge]] = frozenset({"signature"})

    def check(self, model: Model) -> None:
        require_gaussian(model)
        require_signature(model)
        super().check(model)

    def calibration_rows(self, model: Model) -> float:
        runs = model.signature.runs if model.signature else ()
        return sum(len(call.output) for run in runs for call in run.calls.values())

    @abstractmethod
    def line(self, answers: Tensor, healthy: Tensor, axis: int = 1) -> Line:
        """The line for one time, from the answers at that time. `axis` is that of the channels."""

    def calibrate(self, network: Network, briefing: Briefing) -> list[dict[float, Line]]:
        assert briefing.program and briefing.signature
        observations, at = observe(briefing.program, briefing.signature), defaultdict(list)
        shape = observations[0].healthy.shape[1:]
        for seen in observations:
            if seen.healthy.shape[1:] == shape:
                at[seen.query.t].append((seen.answer, seen.healthy, seen.given))
        levels = {t: _Rows(*map(torch.cat, zip(*at[t], strict=True))) for t in sorted(at)}
        # Packed latents have their channels last, and some videos have their frames first.
        choices = [self._choice(list(levels.values()), axis) for axis in ((1, 2) if len(shape) in (2, 4) else (1,))]
        _, axis, branches = min(choices, key=itemgetter(0))
        return [{t: self._fitted(rows.branch(given), axis) for t, rows in levels.items()} for given in branches]

    def _fitted(self, rows: _Rows, axis: int) -> Line:
        return self.line(rows.answers, rows.healthy, axis)

    def _choice(self, levels: list[_Rows], axis: int) -> tuple[float, int, tuple[bool | None, ...]]:
        """The error that is left with the channels on `axis`, that axis, and the branches that get their own lines.

        Guidance multiplies any difference between the branches' lines by w, so one line for both is preferred.
        """
        shared, own = ([self._left(levels, axis, given, apart) for given in (True, False)] for apart in (False, True))
        if any(alone < _CLEARLY_LESS * both for alone, both in zip(own, shared, strict=True)):
            return max(own), axis, (True, False)
        return max(shared), axis, (None,)

    def _left(self, levels: list[_Rows], axis: int, given: bool, apart: bool) -> float:
        """A branch's typical error on rows that the line was not fitted to, as a geometric mean over time."""
        errors = []
        for rows in levels:
            for fitted, judged in itertools.permutations(rows.halves()):
                gain, bias = self._fitted(fitted.branch(given if apart else None), axis)
                held_out = judged.branch(given)
                errors.append(row_rms(gain * held_out.answers - bias - held_out.healthy).median())
        return float(torch.stack(errors).clamp(torch.finfo().tiny, torch.finfo().max).log().mean().exp())

    def repair(self, network: Network, query: Query, plan: list[dict[float, Line]]) -> tuple[Tensor, Any]:
        answer = network(query)
        first, *others = (_corrected(answer, query.t, lines) for lines in plan)
        return torch.where(query.conditional(first), first, others[0]) if others else first, plan


def _corrected(answer: Tensor, t: float, lines: dict[float, Line]) -> Tensor:
    times = list(lines)
    place = bisect.bisect_left(times, t)
    below, above = times[max(place - 1, 0)], times[min(place, len(times) - 1)]
    share = (t - below) / (above - below) if above > below else 0.0
    gain, bias = (_resized(a.lerp(b, share), answer) for a, b in zip(lines[below], lines[above], strict=True))
    return gain * answer - bias


def _channel_means(x: Tensor, axis: int) -> Tensor:
    """Each row's own."""
    within = [dim for dim in range(1, x.ndim) if dim != axis]
    return x.mean(within, keepdim=True) if within else x


def _resized(term: Tensor, like: Tensor) -> Tensor:
    """`term`, averaged along each axis on which a sample of a new size does not match it."""
    axes = [axis for axis, size in enumerate(term.shape) if size not in (1, like.shape[axis])]
    return term.mean(axes, keepdim=True) if axes else term


@frozen(kw_only=True)
class PTQD(LineAtEachStep):
    """Removes, at each step, the error that is proportional to the output, then each channel's bias (He et al., 2023).

    It departs from the authors' code in three ways. The bias is that of the error left after the proportional part,
    where theirs is that of the whole error. It is fitted to the branches' answers, and theirs to the guided answer.
    And a stochastic sampler's fresh noise is not lowered to make room for the error that remains.
    """

    def line(self, answers: Tensor, healthy: Tensor, axis: int = 1) -> Line:
        error, centred = answers - healthy, healthy - healthy.mean()
        k = ((error * centred).sum() / centred.square().sum()).nan_to_num(0).clamp(min=0)
        return 1 / (1 + k), _channel_means(error - k * healthy, axis).mean(0, keepdim=True) / (1 + k)


@frozen(kw_only=True)
class TAC(LineAtEachStep):
    """Timestep-aware correction (Yao et al., 2024): a gain for each channel and step, then a bias for each element.

    The gain minimises (1 − λ1)·squared error + λ1·squared relative error + λ2·(gain − 1)², over the larger answers.
    The paper takes the bias out of the next x, and measures it along the corrected run. Here it is taken out of the
    prediction that leads to that x, and measured along the healthy run, which is what a signature holds. That is
    few samples, so each channel's mean and the rest of the bias are shrunk by their own uncertainty.
    """

    relative: float = option(0.5, "λ1, the weight of the relative error.", least=0, most=1, search=(0, 1))
    pull: float = option(0.1, "λ2, the pull of each gain towards 1.", above=0, search=(0.001, 10))
    threshold: float = option(
        1.0, "Answers below this many times their mean size are left out.", above=0, search=(0.2, 2)
    )

    def line(self, answers: Tensor, healthy: Tensor, axis: int = 1) -> Line:
        large = healthy.abs() > self.threshold * healthy.abs().mean()
        weight = torch.where(large, 1 - self.relative + self.relative / healthy.square(), 0)
        products, squares = (_channel_means(weight * answers * x, axis).mean(0, True) for x in (healthy, answers))
        gain = (products + self.pull) / (squares + self.pull)
        error = gain * answers - healthy
        offsets = _channel_means(error, axis)
        return gain, (agreed(offsets) + agreed(error - offsets)).unsqueeze(0)
