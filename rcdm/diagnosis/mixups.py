"""Searching for a mixed-up setting. Each kind is a small hypothesis, and the one that explains the most is kept."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from statistics import median
from typing import Any, get_args

import numpy as np
import torch
from attrs import evolve
from torch import Tensor

from rcdm.core.process.gaussian import GaussianProcess, Units
from rcdm.core.query import Network
from rcdm.core.signature import rms
from rcdm.diagnosis.curve import Curve
from rcdm.diagnosis.input_correction import InputCorrection
from rcdm.diagnosis.labels import class_order
from rcdm.diagnosis.probing import Observation, spread_over_time

_PANEL_TIMES, _PANEL_ROWS, _PANEL_NUMBERS = 3, 4, 2**16
_SCREENING_NUMBERS = 2**12
_CONVINCING = 0.7  # a hypothesis must leave less than this share of the RMS error, also on probes that it has not seen
_ERRATIC = 0.1  # below this time the answers turn too sharply with the input to steer a search
_PROMISING, _DECISIVE, _EXACT = 0.85, 0.05, 0.002
_ROUNDS, _SECANT_STEPS = 4, 7
_ALL_ORDERS = 4  # with more channels than this, only their reversal is tried
_SHIFTS = (0.0, -3.0, -1.0, -0.3, -0.05, 0.05, 0.3, 1.0, 3.0)
_LOG_SCALES = (0.0, *map(math.log, (0.18, 0.5, 0.8, 0.96, 1.04, 1.25, 2.0, 5.5)))
_LOG_STRENGTHS = (0.0, *map(math.log, (0.5, 0.9, 1.1, 2.0, 4.0)))


def _centred(x: Tensor) -> Tensor:
    """Without any offset and, given rows enough, without any pattern."""
    return x - x.mean((0,) if len(x) > 2 else tuple(range(2, x.ndim)) or (1,), keepdim=True)


def unexplained(answer: Tensor, seen: Observation) -> Tensor:
    """The error that no fault at the output could account for, as a share of what the healthy answer varies by.

    An offset, a pattern, a gain and a share of x are projected out, so that they cannot hide a fault at the input.
    """

    def varying(x: Tensor) -> Tensor:
        return _centred(x).flatten().cpu().double()

    healthy, made = varying(seen.healthy), varying(answer)
    if not made.isfinite().all():
        return torch.full_like(healthy, math.inf)
    if seen.query.x.shape == answer.shape:
        x = varying(seen.query.x)
        healthy, made = (v - x * (v @ x) / (x @ x).clamp(min=1e-30) for v in (healthy, made))
    # The gain is taken the way round that leaves the whole healthy signal unexplained if the answer is blank.
    left = healthy - made * (healthy @ made) / (made @ made).clamp(min=1e-30)
    return left / healthy.norm().clamp(min=1e-30)


class _Panel:
    """A few probes on which hypotheses are tried."""

    def __init__(self, network: Network, probes: Sequence[Observation]) -> None:
        self.network, self.probes = network, probes
        self._asked: dict[tuple[Any, ...], Tensor] = {}

    def of(self, probes: Sequence[Observation]) -> "_Panel":
        """A panel of other probes, which repeats no call that this one has made."""
        other = _Panel(self.network, probes)
        other._asked = self._asked
        return other

    def answers(self, fix: InputCorrection) -> list[Tensor]:
        """Fixes that differ only in how they read the answer share their calls, as does one that is tried again."""
        answers = []
        for seen in self.probes:
            asked = fix.question(seen.query)
            key = seen, asked.t, fix.shift, fix.scale, fix.channels_in, fix.classes, fix.strength
            if key not in self._asked:
                self._asked[key] = self.network(asked)
            answers.append(fix.reading(self._asked[key], asked, seen.query))
        return answers

    def answered(self, fix: InputCorrection) -> list[Observation]:
        return list(map(Observation.answered, self.probes, self.answers(fix)))

    def residue(self, fix: InputCorrection) -> Tensor:
        return torch.cat(list(map(unexplained, self.answers(fix), self.probes)))

    def cost(self, fix: InputCorrection) -> float:
        return float(self.residue(fix).norm())

    def error(self, fix: InputCorrection, part: Callable[[Tensor], Tensor] = lambda error: error) -> float:
        """The whole error, or a part of it, in units of rounding."""
        errors = (rms(part(x - o.healthy)) / o.rounding for x, o in zip(self.answers(fix), self.probes, strict=True))
        return sum(error if math.isfinite(error) else math.inf for error in errors)

    def solve(self, fix_at: Callable[[float], InputCorrection], starts: Sequence[float]) -> float:
        """The value that explains the most: the best of `starts`, then secant steps from it while they promise gain."""
        tried = {value: self.residue(fix_at(value)) for value in dict.fromkeys(starts)}
        for _ in range(_SECANT_STEPS):
            best = min(tried, key=lambda value: float(tried[value].norm()))
            others = [v for v, r in tried.items() if r.isfinite().all() and not torch.equal(r, tried[best])]
            if not others:
                break
            near = min(others, key=lambda value: abs(value - best))
            slope = (tried[near] - tried[best]) / (near - best)
            step = -float(tried[best] @ slope / (slope @ slope))
            if not (tried[best] + step * slope).norm() < _PROMISING * tried[best].norm() or best + step in tried:
                break
            tried[best + step] = self.residue(fix_at(best + step))
        return min(tried, key=lambda value: float(tried[value].norm()))


_Kind = Callable[[_Panel, InputCorrection, Sequence[Observation]], Iterator[InputCorrection]]
"""The best hypotheses of one kind, each of which adds to the given fix."""


def find_mixups(network: Network, observations: Sequence[Observation]) -> InputCorrection:
    """The correction that best explains the answers that do not match. It is the plain one if none convinces."""
    hit = [seen for seen in observations if not seen.matches and seen.answer.isfinite().all()]
    hit = [seen for seen in hit if seen.query.t >= _ERRATIC] or hit
    picked = [_few_rows(seen) for seen in spread_over_time(hit, 2 * _PANEL_TIMES)]
    fix = InputCorrection()
    if not picked:
        return fix
    panel, unseen = _Panel(network, picked[1::2] or picked), _Panel(network, picked[::2])
    if picked[0].query.x.is_floating_point():
        fix = _misreading(picked, fix)
        for _ in range(_ROUNDS):
            if unseen.error(fix) <= len(unseen.probes) or not (best := _best(panel, unseen, fix, observations)):
                break
            fix = _placed(best, unseen)
        fix = _rounded(fix, unseen)
        plain = evolve(fix, misread=None)
        fix = _misreading(panel.answered(plain) + unseen.answered(plain), fix)
    if unseen.error(fix) > len(unseen.probes):
        fix = evolve(fix, classes=class_order(lambda query: fix.ask(network, query), observations))
    return fix


def _best(
    panel: _Panel, unseen: _Panel, fix: InputCorrection, observations: Sequence[Observation]
) -> InputCorrection | None:
    """The best addition to a fix, if any convinces. A quick search on few rows stands if it leaves next to nothing."""
    thin = _Panel(panel.network, [_few_rows(seen, _SCREENING_NUMBERS) for seen in panel.probes])
    if not (promising := _worth_searching(thin, fix)):
        return None
    cost, found = unseen.cost(fix), list(promising.values())
    for kind in (None, *promising):
        found += kind(thin, fix, observations) if kind else ()
        if unseen.cost(best := min(found, key=thin.cost)) < _DECISIVE * cost:
            return best
    done = list(promising) if len(thin.probes[0]) == len(panel.probes[0]) else []
    found += [x for kind in _KINDS if kind not in done for x in kind(panel, fix, observations)]
    best = min(found, key=panel.cost)
    return best if unseen.cost(best) < _CONVINCING * cost else None


def _worth_searching(panel: _Panel, fix: InputCorrection) -> dict[_Kind, InputCorrection]:
    """The kinds that help on one probe, the best first, each with its best hypothesis. Most damage is no mix-up.

    The worst probe may be too far off to steer a search, so the kinds that take few calls are tried on the next too.
    """
    alone = sorted((panel.of([seen]) for seen in panel.probes), key=lambda single: -single.cost(fix))
    tried = list[tuple[float, _Kind, InputCorrection]]()
    for single, kinds in zip(alone, (_KINDS, (_shifts, _scales)), strict=False):
        cost = single.cost(fix)
        for kind in kinds if cost else ():
            tried += [(single.cost(x) / cost, kind, x) for x in kind(single, fix, single.probes)]
    best: dict[_Kind, InputCorrection] = {}
    for _, kind, hypothesis in sorted((x for x in tried if x[0] < _PROMISING), key=lambda x: x[0]):
        best.setdefault(kind, hypothesis)
    return best


def _placed(fix: InputCorrection, panel: _Panel) -> InputCorrection:
    """Decide whether the mix-up lies inside the network's call. An offset in the output must not sway that."""
    outside, inside = evolve(fix, raw=False), evolve(fix, raw=True)
    errors = (partial(panel.error, part=_centred), panel.error)
    return inside if any(error(inside) < _CONVINCING * error(outside) for error in errors) else outside


def _rounded(fix: InputCorrection, panel: _Panel) -> InputCorrection:
    """People mix up round numbers, so try the nearest ones."""
    for name in ("shift", "scale", "strength"):
        if (value := getattr(fix, name)) != getattr(InputCorrection(), name):
            nearby: list[dict[str, Any]] = [
                {name: x} for x in (value, float(f"{value:.3g}"), 1 / float(f"{1 / value:.3g}"))
            ]
            fix = min((evolve(fix, **change) for change in nearby), key=panel.cost)
    return fix


def _few_rows(seen: Observation, numbers: int = _PANEL_NUMBERS) -> Observation:
    """Conditional rows first, since they show the most."""
    count = max(1, min(_PANEL_ROWS, numbers // seen.healthy[0].numel()))
    return seen[seen.given.logical_not().byte().argsort(stable=True)[:count]]


def _misreading(probes: Sequence[Observation], fix: InputCorrection) -> InputCorrection:
    """The wrong prediction type needs no further calls: every pair of units is tried on the answers at hand."""
    if not isinstance(probes[0].query.process, GaussianProcess):
        return fix

    def left(pair: tuple[Units, Units]) -> float:
        """The typical share of the error that is left. Offsets are set aside, since some pairs merely shrink them."""
        errors = ((InputCorrection(misread=pair).reading(o.answer, o.query, o.query) - o.healthy, o) for o in probes)
        shares = [(rms(_centred(error)) + o.rounding) / (rms(_centred(o.error)) + o.rounding) for error, o in errors]
        return median(shares) if all(map(math.isfinite, shares)) else math.inf

    def foretells(pair: tuple[Units, Units], seen: Observation) -> bool:
        """Some pairs shrink any error, by all but ignoring the answer. The right one says what the answer was."""
        expected = InputCorrection(misread=(pair[1], pair[0])).reading(seen.healthy, seen.query, seen.query)
        return rms(_centred(seen.answer - expected)) < _CONVINCING * rms(_centred(seen.error))

    best = min(itertools.permutations(get_args(Units), 2), key=left)
    # The wrong units do enormous damage, so the right ones leave far less than is merely convincing.
    is_misread = left(best) < _CONVINCING**4 and 2 * sum(foretells(best, seen) for seen in probes) >= len(probes)
    return evolve(fix, misread=best if is_misread else None)


def _solved(
    panel: _Panel, fix_at: Callable[[float], InputCorrection], now: float, steps: Iterable[float]
) -> InputCorrection:
    return fix_at(panel.solve(fix_at, [now + step for step in steps]))


def _shifts(panel: _Panel, fix: InputCorrection, _: Sequence[Observation]) -> Iterator[InputCorrection]:
    yield _solved(panel, lambda value: evolve(fix, shift=value), fix.shift, _SHIFTS)


def _scales(panel: _Panel, fix: InputCorrection, _: Sequence[Observation]) -> Iterator[InputCorrection]:
    yield _solved(panel, lambda value: evolve(fix, scale=_exp(value)), math.log(fix.scale), _LOG_SCALES)


def _strengths(panel: _Panel, fix: InputCorrection, _: Sequence[Observation]) -> Iterator[InputCorrection]:
    if any(seen.given.any() for seen in panel.probes):
        yield _solved(panel, lambda value: evolve(fix, strength=_exp(value)), math.log(fix.strength), _LOG_STRENGTHS)


def _clocks(panel: _Panel, fix: InputCorrection, observations: Sequence[Observation]) -> Iterator[InputCorrection]:
    yield _clock(panel, fix, observations)


def _exp(value: float) -> float:
    return math.exp(max(-20.0, min(20.0, value)))


def _channel_orders(panel: _Panel, fix: InputCorrection, _: Sequence[Observation]) -> Iterator[InputCorrection]:
    query = panel.probes[0].query
    count = query.x.shape[1]
    if query.x.ndim < 4 or fix.channels_in or fix.channels_out:
        return
    orders = itertools.permutations(range(count)) if count <= _ALL_ORDERS else [tuple(reversed(range(count)))]
    process = query.process
    converted = isinstance(process, GaussianProcess) and process.units != process.target
    for order in (order for order in orders if order != tuple(range(count))):
        back = tuple(np.argsort(order).tolist())
        yield evolve(fix, channels_in=order, channels_out=back)
        for raw in (False, True)[: 1 + converted]:
            yield evolve(fix, channels_in=order, raw=raw)
            yield evolve(fix, channels_out=order, raw=raw)


def _clock(panel: _Panel, fix: InputCorrection, observations: Sequence[Observation]) -> InputCorrection:
    """Find the time to ask at for each probe. If those lie on a line the clock is wrong, and if not the schedule."""
    timesteps = panel.probes[0].query.process.timesteps

    def at(t: float) -> InputCorrection:
        return evolve(fix, clock=(0.0, t), schedule=None)

    def best_time(seen: Observation, starts: Sequence[float]) -> float:
        return panel.of([seen]).solve(at, starts)

    found: dict[float, float] = {}
    for seen in panel.probes:
        t, single = seen.query.t, panel.of([seen])
        # Most wrong clocks are lines, on which the times so far say where to ask.
        guess = min((a * t + b for a, b in _lines(found, timesteps)), key=lambda s: single.cost(at(s))) if found else t
        is_right = found and single.cost(at(guess)) < _EXACT * single.cost(fix)
        found[t] = guess if is_right else best_time(seen, [guess, *_usual_times(t, timesteps)])
    curve = evolve(fix, clock=(1.0, 0.0), schedule=_through(found))
    if not panel.cost(curve) < _CONVINCING * panel.cost(fix):
        return fix
    lines = [evolve(fix, clock=line, schedule=None) for line in _lines(found, timesteps)]
    line = min(lines, key=panel.cost)
    if len(found) < _PANEL_TIMES or panel.error(_placed(line, panel)) <= len(panel.probes):
        return line
    # Each further time starts from its neighbours, so the search works outwards from those that are known.
    rest = [seen for seen in spread_over_time(observations, 2 * len(observations)) if seen.query.t not in found]
    known, numbers = list(found), panel.probes[0].healthy.numel()
    for seen in sorted(rest, key=lambda seen: min(abs(seen.query.t - t) for t in known)):
        t = seen.query.t
        nearest = sorted(found, key=lambda other: abs(other - t))[:2]
        guess = float(np.polyval(np.polyfit(nearest, [found[other] for other in nearest], 1), t))
        found[t] = best_time(_few_rows(seen, numbers), [guess, guess - 2 / timesteps, guess + 2 / timesteps, t])
    curve, wide = (
        evolve(curve, schedule=_through(found).smoothed()),
        _Panel(panel.network, [_few_rows(o, numbers) for o in rest[::2]]),
    )
    return curve if rest and wide.cost(curve) < _CONVINCING * wide.cost(line) else line


def _through(points: dict[float, float]) -> Curve:
    return Curve(sorted(points), torch.tensor([points[t] for t in sorted(points)]))


def _usual_times(t: float, timesteps: int) -> list[float]:
    """Where a wrong clock usually needs to be asked: nearby, backwards, or with t and the timestep confused."""
    step = 1 / timesteps
    nearby = [t + offset for offset in (0, -0.2, -0.1, -0.04, -2 * step, 2 * step, 0.04, 0.1, 0.2)]
    scaled = [origin + (t - origin) * k for k in (0.5, 2, step, timesteps, timesteps - 1) for origin in (0, step)]
    coarse = [t * k for k in (0.6, 0.7, 1.4, 1.7)]
    return [*nearby, *coarse, *scaled, 1 - t, 1 + step - t, (t + 1) * step, t * timesteps - 1]


def _lines(points: dict[float, float], timesteps: int) -> Iterator[tuple[float, float]]:
    """Lines through the points, the simplest first. Round numbers are exact even where the network rounds its time."""
    t, asked = (np.array(list(values)) for values in (points, points.values()))
    offset = float(np.median(asked - t))
    yield from ((1 / timesteps, 1 / timesteps), (timesteps, -1.0))
    yield from ((1.0, round(offset * timesteps) / timesteps), (1.0, offset))
    for origin in (0.0, 1 / timesteps):
        slope = float((asked - origin) @ (t - origin) / max(((t - origin) ** 2).sum(), 1e-30)) or 1.0
        for k in (float(f"{slope:.2g}"), 1 / float(f"{1 / slope:.2g}"), slope):
            yield k, origin * (1 - k)
    if len(points) > 1:
        slope, intercept = np.polyfit(t, asked, 1)
        yield float(slope), float(intercept)


_KINDS: tuple[_Kind, ...] = (_shifts, _scales, _strengths, _channel_orders, _clocks)
