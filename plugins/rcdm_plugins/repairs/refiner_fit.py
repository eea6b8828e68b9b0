"""Learning the output's correction from a signature's probes."""

import itertools
from collections.abc import Sequence

import torch
from attrs import evolve, frozen
from torch import Tensor, nn

from rcdm import ContinuousProcess, Moments, Network, Observation, Query, Summary, rms, seeded_torch
from rcdm.toolkit import Muon, progress, rate_at
from rcdm_plugins.repairs.refiner import Polisher, Refiner, Weighing

DRAWS = 4
"""About how many steps an error keeps its direction for. Noise that is new at each call averages out over them."""

_UNCLIPPED = 0.05  # guidance acts before the clip, so what the clip hides is not quite free
_SPARE = 4  # one row in this many takes no part in learning, and picks the stage for its time
_WORTHWHILE = 0.98  # a stage must leave less than this share of the squared error
_BATCH, _RATE = 24, 0.015
_LARGEST_SIDE = 32  # larger samples are learned from in crops


@frozen(eq=False)
class _Lesson:
    """The rows of one time, with `(draws, rows, ...)` answers to them."""

    query: Query
    healthy: Tensor
    draws: Tensor

    def __getitem__(self, rows: Tensor) -> "_Lesson":
        return _Lesson(self.query[rows], self.healthy[rows], self.draws[:, rows])

    def bounds(self) -> tuple[Tensor, Tensor]:
        """The predictions between which x̂0 is not clipped."""
        process, like = self.query.process, self.healthy
        if not (isinstance(process, ContinuousProcess) and process.clip and process.space.bounds):
            return torch.full_like(like, -1e30), torch.full_like(like, 1e30)
        a, b = (process.from_x0(torch.full_like(like, x), self.query.x, self.query.t) for x in process.space.bounds)
        return a.minimum(b), a.maximum(b)


def _cost(draws: Tensor, healthy: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The squared error of the mean of independent `draws`, each clipped as the sampler will clip it.

    The squared error of each draw would trade noise for a blur, which adds up from step to step as noise does not.
    """
    clipped = draws.clamp(low, high).mean(0) - healthy.clamp(low, high)
    return clipped.square().mean().lerp((draws.mean(0) - healthy).square().mean(), _UNCLIPPED)


def _lessons(observations: Sequence[Observation], blank: Refiner, redraw: Network | None) -> list[_Lesson]:
    lessons = []
    for t, group in itertools.groupby(sorted(observations, key=lambda o: o.query.t), lambda o: o.query.t):
        seen = list(group)
        answers = [[redraw(o.query) for _ in range(DRAWS)] if redraw else [o.answer] for o in seen]
        x, y = torch.cat([o.query.x for o in seen]), torch.cat([blank.condition(o.query) for o in seen])
        draws = torch.cat([torch.stack(own) for own in answers], 1)
        lessons.append(_Lesson(Query(seen[0].query.process, x, t, y), torch.cat([o.healthy for o in seen]), draws))
    return lessons


def _blank(observations: Sequence[Observation], data: Summary | None) -> Refiner:
    """With no summary of the data, its mean and variance come from the healthy network's last estimates."""
    last = min(observations, key=lambda seen: (seen.query.t, -len(seen)))
    process, shape = last.query.process, tuple(last.healthy.shape[1:])
    assert isinstance(process, ContinuousProcess)
    if data and data.moments and isinstance(last.query.y, Tensor):
        return Refiner(shape=shape, moments=data.moments, classes=last.query.y.shape[1], times=[], stages=[])
    x0 = process.to_x0(last.healthy, last.query.x, last.query.t).flatten(1)
    moments = Moments(x0.mean().repeat(1, x0.shape[1]), x0[:0], x0.var()[None].clamp(min=1e-4))
    return Refiner(shape=shape, moments=moments, classes=0, times=[], stages=[])


def _weighed(blank: Refiner, lesson: _Lesson, averaged: bool) -> Weighing:
    """Least squares, for one draw or for their mean, which shrinks the prediction less."""

    def terms(prediction: Tensor) -> Tensor:
        return torch.stack(blank.parts(prediction, lesson.query)[1:], -1).view(-1, 2).cpu().double()

    one = terms(lesson.draws[0])
    wanted, used = terms(lesson.healthy).sum(1), terms(lesson.draws.mean(0)) if averaged else one
    weights = torch.linalg.pinv(used.T @ used, hermitian=True) @ (used.T @ wanted)
    a, b, c = (max(rms(size), 1e-12) for size in (one.sum(1), one @ weights, wanted - one @ weights))
    return Weighing((float(weights[0]), float(weights[1])), (a, b, c))


def fit_refiner(
    observations: Sequence[Observation], data: Summary | None, steps: int, redraw: Network | None
) -> Refiner | None:
    """`redraw` asks again, for a fault that changes from call to call. None comes back if no stage helps."""
    observations = [seen for seen in observations if seen.healthy.shape[1:] == observations[0].healthy.shape[1:]]
    if not isinstance(observations[0].query.process, ContinuousProcess):
        return None
    blank, taught, spare = _blank(observations, data), {}, {}
    lessons, hit = _lessons(observations, blank, redraw), {seen.query.t for seen in observations if not seen.matches}
    for index, lesson in enumerate(lessons):
        if lesson.query.t in hit and lesson.draws.isfinite().all() and len(lesson.healthy) >= _SPARE:
            held = torch.arange(len(lesson.healthy), device=lesson.healthy.device) % _SPARE == _SPARE - 1
            taught[index], spare[index] = lesson[~held], lesson[held]
    choices = {index: [_weighed(blank, x, averaged) for averaged in (False, True)] for index, x in taught.items()}
    if choices and len(blank.shape) == 3:
        rows = [_examples(blank, choices[index][-1], lesson) for index, lesson in taught.items()]
        blank = blank.with_weights(_train(blank, [torch.cat(column) for column in zip(*rows, strict=True)], steps))
        choices = {index: [*own, evolve(own[-1], learned=True)] for index, own in choices.items()}
    stages = [_best(blank, choices[i], spare[i]) if i in choices else None for i in range(len(lessons))]
    return evolve(blank, times=[lesson.query.t for lesson in lessons], stages=stages) if any(stages) else None


def _best(refiner: Refiner, stages: Sequence[Weighing], lesson: _Lesson) -> Weighing | None:
    best, least, bounds = None, torch.inf, lesson.bounds()
    for stage in (None, *stages):
        refined = torch.stack([refiner.refine(stage, draw, lesson.query) for draw in lesson.draws])
        if (cost := float(_cost(refined, lesson.healthy, *bounds))) < _WORTHWHILE * least:
            best, least = stage, cost
    return best


def _examples(blank: Refiner, stage: Weighing, lesson: _Lesson) -> tuple[Tensor, ...]:
    """The second stage's t and y, its inputs, and its starting point and the clip's range as errors of unit size."""
    query, scale = lesson.query, stage.scales[2]
    firsts = (blank.first_stage(stage, draw, query) for draw in lesson.draws)
    starts, inputs = (torch.stack(x, 1) for x in zip(*firsts, strict=True))
    low, high = ((bound - lesson.healthy) / scale for bound in lesson.bounds())
    t = starts.new_full((len(starts),), query.t)
    return t, query.y, inputs, (starts - lesson.healthy[:, None]) / scale, low, high


@torch.enable_grad()
def _train(blank: Refiner, columns: list[Tensor], steps: int) -> Polisher:
    device, draws = columns[0].device, columns[2].shape[1]
    with seeded_torch("refiner", device=device), progress("Learning a correction", steps) as update:
        module = Polisher(blank.shape[0], blank.classes).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        optimizer = Muon(module.parameters(), 0.0, weight_decay=0.1)
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = _RATE * rate_at(step, steps, warmup=10)
            rows = torch.randint(len(columns[0]), (_BATCH // min(draws, 2),)).to(device)
            corners = (int(torch.randint(max(0, side - _LARGEST_SIDE) // 2 + 1, ())) * 2 for side in blank.shape[1:])
            down, across = (slice(corner, corner + _LARGEST_SIDE) for corner in corners)
            t, y = (column[rows].repeat_interleave(draws, 0) for column in columns[:2])
            inputs, starts, low, high = (column[..., down, across][rows] for column in columns[2:])
            errors = (starts + module(inputs.flatten(0, 1), t, y).view_as(starts)).transpose(0, 1)
            _cost(errors, torch.zeros_like(low), low, high).backward()
            nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            update(step + 1)
    return module
