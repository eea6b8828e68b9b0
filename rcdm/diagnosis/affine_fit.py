"""Measuring a gain, an offset and a pattern at each time."""

import itertools
import math
from collections.abc import Sequence

import torch
from attrs import evolve, frozen
from torch import Tensor

from rcdm.core.process.gaussian import GaussianProcess
from rcdm.core.query import Network
from rcdm.core.signature import rms
from rcdm.diagnosis.affine import Affine, AffineTerms
from rcdm.diagnosis.curve import Curve
from rcdm.diagnosis.probing import Observation
from rcdm.diagnosis.statistics import agreed, row_rms

_COARSEST = 0.004  # of the answer's RMS
_NEGLIGIBLE = 0.05  # a term below this share of the resolution is the signature's own float16
_DEAD = 0.01  # a gain below this has left nothing to restore
_ROWS_FOR_A_PATTERN = 3
_PATTERNS = 6  # shapes that the pattern at any time is a mixture of
_OUTLIER, _REWEIGHTINGS = 3.0, 5
_CLEARLY_LESS = 0.7
_JUMP, _BISECTIONS = 3.0, 10


@frozen(eq=False)
class _Level:
    """Every row of one shape at one time, in the units of the fit."""

    healthy: Tensor
    answer: Tensor
    given: Tensor
    rounding: float

    @property
    def resolution(self) -> float:
        """The size of a term worth measuring. Late in a run rounding is large, but it averages out over the rows."""
        return min(self.rounding, _COARSEST * rms(self.healthy))

    def of_branch(self, given: bool | None) -> "_Level":
        rows = self.given == given if given is not None else self.given | True
        return _Level(self.healthy[rows], self.answer[rows], self.given[rows], self.rounding) if rows.any() else self


def _levels(observations: Sequence[Observation], raw: bool) -> dict[float, _Level]:
    """Rising times. Where several sizes were recorded, the first stands for them all."""
    shape, levels = observations[0].healthy.shape[1:], {}
    alike = sorted((seen for seen in observations if seen.healthy.shape[1:] == shape), key=lambda seen: seen.query.t)
    for t, group in itertools.groupby(alike, lambda seen: seen.query.t):
        columns, rounding = [], 0.0
        for seen in group:
            process, pair, rounding = seen.query.process, (seen.healthy, seen.answer), max(rounding, seen.rounding)
            if raw:
                pair = process.output(seen.healthy, seen.query.x, t), process.output(seen.answer, seen.query.x, t)
            columns.append((*pair, seen.given))
        if raw and isinstance(process, GaussianProcess):
            rounding *= abs(process.conversion(t, process.units, process.target)[0])
        healthy, answer, given = (torch.cat(column).cpu() for column in zip(*columns, strict=True))
        levels[t] = _Level(healthy, answer, given, rounding)
    return levels


def _weighted_terms(level: _Level, axis: int, weights: Tensor, patterns: bool) -> AffineTerms:
    """Answers are regressed on healthy ones. The other way round, any noise in them would shrink the gain."""
    healthy, excess, least = level.healthy, level.answer - level.healthy, _NEGLIGIBLE * level.resolution
    within = tuple(dim for dim in range(1, healthy.ndim) if dim != axis)
    patterns = patterns and len(healthy) >= _ROWS_FOR_A_PATTERN and bool(within)

    def varying(x: Tensor) -> Tensor:
        across_rows = patterns or not within
        return (x - (torch.tensordot(weights, x, 1) if across_rows else x.mean(within, keepdim=True))).flatten(1)

    signal, slope = varying(healthy), 0.0
    power = signal.square().mean(1)
    if float(power.min()) > level.resolution**2:
        slope = float(agreed((varying(excess) * signal).mean(1) / power, weights * power))
    if abs(slope) * rms(signal) <= least or abs(1 + slope) < _DEAD:
        slope = 0.0
    excess = excess - slope * healthy
    means = excess.mean(within, keepdim=True) if within else excess
    offsets = agreed(means.flatten(1), weights)
    pattern = agreed(excess - means, weights) if patterns else None
    # Rounded weights leave a faint pattern of their own, so one must stand well above the float16.
    kept = pattern if pattern is not None and rms(pattern) > 4 * least else None
    return AffineTerms(1 + slope, offsets * (rms(offsets) > least), kept)


def _terms(level: _Level, axis: int, patterns: bool = True) -> AffineTerms:
    """Rows that are far worse than the rest, as under a wrong label, lose their say."""
    if not level.answer.isfinite().all():
        return AffineTerms(1.0, torch.zeros(level.answer.shape[axis]))
    weights = torch.full((len(level.answer),), 1 / len(level.answer))
    for _ in range(_REWEIGHTINGS):
        terms = _weighted_terms(level, axis, weights, patterns)
        left = row_rms(terms.undo(level.answer, axis) - level.healthy)
        typical = float(left.quantile(0.25)) + _NEGLIGIBLE * level.rounding
        if left.max() < _OUTLIER * typical or left.max() < level.rounding:
            break
        weights = 1 / (1 + (left / typical).square())
        weights /= weights.sum()
    return terms


def _left(levels: dict[float, _Level], terms: Sequence[AffineTerms], axis: int) -> float:
    """The typical error that is left, in units of rounding, as a geometric mean over time. It is never below 1."""
    pairs = zip(levels.values(), terms, strict=True)
    errors = [float(row_rms(term.undo(x.answer, axis) - x.healthy).median()) / x.rounding for x, term in pairs]
    logs = [math.log(max(error, 1.0)) for error in errors if math.isfinite(error)]
    return math.exp(sum(logs) / len(logs)) if logs else math.inf


def _channel_axis(levels: dict[float, _Level]) -> int:
    """Packed latents have their channels last, and some videos have their frames first. The offsets tell which."""
    axes = (1, 2) if next(iter(levels.values())).healthy.ndim in (3, 5) else (1,)

    def left(axis: int) -> float:
        return _left(levels, [_terms(level, axis, patterns=False) for level in levels.values()], axis)

    return min(axes, key=left) if len(axes) > 1 else 1


def _fit(observations: Sequence[Observation], raw: bool) -> tuple[Affine, float]:
    levels = _levels(observations, raw)
    axis = _channel_axis(levels)
    branches = [[_terms(level, axis) for level in levels.values()]]
    left = _left(levels, branches[0], axis)
    if len({bool(given) for level in levels.values() for given in level.given}) > 1:
        apart = [{t: level.of_branch(given) for t, level in levels.items()} for given in (True, False)]
        shared = [_left(own, branches[0], axis) for own in apart]
        if max(shared) > 1:
            separate = [[_terms(level, axis) for level in own.values()] for own in apart]
            lefts = [_left(own, terms, axis) for own, terms in zip(apart, separate, strict=True)]
            # Guidance multiplies any difference between the branches' fixes by w, so one fix for both is preferred.
            if any(own < _CLEARLY_LESS * both or own == 1 < both for own, both in zip(lefts, shared, strict=True)):
                branches, left = separate, max(lefts)
    shape = observations[0].healthy.shape[1:]
    return _tabulated(list(levels), branches, shape, axis, raw), left


def _tabulated(
    times: list[float], branches: list[list[AffineTerms]], shape: torch.Size, axis: int, raw: bool
) -> Affine:
    everyone = [terms for branch in branches for terms in branch]
    rows = torch.stack([torch.cat([torch.tensor([terms.gain - 1]), terms.offsets]) for terms in everyone])
    patterns = torch.zeros(0, *shape)
    if found := [terms.pattern for terms in everyone if terms.pattern is not None]:
        shape = found[0].shape
        flat = torch.stack([torch.zeros(shape) if x.pattern is None else x.pattern for x in everyone]).flatten(1)
        basis = torch.linalg.svd(flat, full_matrices=False).Vh[: min(_PATTERNS, len(found))]
        rows, patterns = torch.cat([rows, flat @ basis.T], 1), basis.reshape(-1, *shape)
    return Affine(
        curves=[Curve(times, part) for part in rows.chunk(len(branches))], patterns=patterns, axis=axis, raw=raw
    )


def _unsteadiness(affine: Affine) -> float:
    rows = torch.cat([curve.values for curve in affine.curves], 1)
    return rms(rows.diff(dim=0)) / (rms(rows) or 1.0) if len(rows) > 1 else 0.0


def fit_affine(observations: Sequence[Observation]) -> Affine | None:
    """The affine fault at each observed time, or None if there is no sign of one.

    A fault in the output looks different in the prediction. Both are tried, and of two that fit the steadier is kept.
    """
    process = observations[0].query.process
    converted = isinstance(process, GaussianProcess) and process.units != process.target
    fits = [_fit(observations, raw) for raw in (False, True)[: 1 + converted]]
    least = min(left for _, left in fits)
    affine = min((affine for affine, left in fits if _CLEARLY_LESS * left <= least), key=_unsteadiness)
    return affine if any(curve.values.any() for curve in affine.curves) else None


def between_times(
    affine: Affine, network: Network, observations: Sequence[Observation], handovers: Sequence[float] = ()
) -> Affine:
    """Extend an exact fit to the times between the observed ones: smoothly, except where the fault starts or stops.

    It may do so at any of the `handovers` from one network to another.
    """
    at = {seen.query.t: seen for seen in observations}
    curves = []
    for index, curve in enumerate(affine.curves):
        changes = [0.0, *curve.values.diff(dim=0).norm(dim=1).tolist(), 0.0]
        pieces, first = [], 0
        for k in range(1, len(curve.times)):
            between = (t for t in handovers if curve.times[k - 1] < t <= curve.times[k])
            edge = next((Curve([t, t], curve.values[k - 1 : k + 1]) for t in between), None)
            if edge is None and changes[k] > _JUMP * min(changes[k - 1], changes[k + 1]):
                branch = None if len(affine.curves) == 1 else index == 0
                edge = _edge(affine, curve, k, network, at[curve.times[k]], branch)
            if edge:
                pieces += [Curve(curve.times[first:k], curve.values[first:k]).smoothed(), edge]
                first = k
        curves.append(Curve.joined([*pieces, Curve(curve.times[first:], curve.values[first:]).smoothed()]))
    return evolve(affine, curves=curves)


def _edge(
    affine: Affine, curve: Curve, k: int, network: Network, seen: Observation, given: bool | None
) -> Curve | None:
    """Where the fault jumps between times k − 1 and k, if it does.

    The healthy network is smooth, and needs no asking.
    """
    query = seen.query[:1]
    if given is False and seen.given[0]:
        query = query.unconditional()
    sides = [[affine.terms_of(row, query.x.device)] for row in curve.values[k - 1 : k + 1]]

    def undone(t: float) -> list[Tensor]:
        answer = network(query.when(t))
        return [affine.undo(answer, query.when(t), terms) for terms in sides]

    if rms(torch.sub(*(affine.undo(seen.answer[:1], query, terms) for terms in sides))) <= seen.rounding:
        return None
    times = curve.times[k - 1 : k + 1]
    ends = [undone(t)[side] for side, t in enumerate(times)]
    for _ in range(_BISECTIONS):
        middle = sum(times) / 2
        readings = undone(middle)
        side = min((0, 1), key=lambda side: rms(readings[side] - (ends[0] + ends[1]) / 2))
        times[side], ends[side] = middle, readings[side]
    # At a real jump the two fixes make the answers meet. Across a mere slope they tear them apart.
    is_jump = rms(ends[0] - ends[1]) < rms(readings[0] - readings[1]) / 2
    return Curve(times, curve.values[k - 1 : k + 1]) if is_jump else None
