"""Fitting a few steps to long runs. The `fitted` sampler and the fitted scheduler both use this."""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import torch
from attrs import evolve, frozen
from torch import Tensor, nn

from rcdm.base.console import progress, say
from rcdm.core.process.base import Process
from rcdm.core.process.gaussian import GaussianProcess
from rcdm.core.sampler import Denoiser
from rcdm.core.weights import parameter_count
from rcdm.sampling.bands import COUNT, band_of, products, spectrum
from rcdm.sampling.rules import LongRun, Plan, Rule, Solver, Terms, clipped

MOST_STEPS = 50
"""The work of a fitted step grows with the steps before it, and so long a run needs no fit."""

Start = Literal["fitted", "noise", "at one"]
"""The first call is given a fitted x at any time, the noise itself at any time, or the noise itself at t = 1."""

_LONG_STEPS = 40
_LONG_PER_STEP = 4  # the fit can be no nearer the exact sample than the long run is
_NOISIEST = 160.0  # σ/α. A long run takes one step from anything above it.
_CLEANEST = 0.9  # σ/α at a long run's last call, times its number of steps
_SAMPLES = (12, 128)
_WORK = 5e11  # samples × their numbers × the network's parameters: a costly network gets fewer long runs
_RIDGE = 1e-6
_PULL = 20.0  # a weight is pulled towards 0 as this many observations of the error that is left would pull it
# How much an error on the way counts against one in the finished sample: (scale, power) stands for scale / α^power.
# That depends on the network, so each gives its own times, and real runs choose among them.
_EMPHASES = ((1.0, 0.5), (0.3, 0.5), (0.3, 1.0))
_FAINTEST = 0.005  # the least α by which an error is weighed
_AT_EDGE = 0.015  # a value within this share of the range from its edge is taken to be at the edge
_OVERSHOOT_ROUNDS = 4


@frozen(eq=False)
class Trace:
    """One batch's run. `states` has x at each call, and then the finished samples."""

    noise: Tensor
    states: list[Tensor]
    estimates: list[Tensor]
    labels: Tensor | None = None


class Trial(ABC):
    """One batch of samples, always from the same noise and under the same conditions and guidance."""

    @abstractmethod
    def follow(self, rule: Rule) -> Trace:
        """Make the samples by `rule`."""

    @abstractmethod
    def denoiser(self) -> Denoiser:
        """The network for one run whose steps are decided as it goes."""

    @abstractmethod
    def healthy(self) -> "Trial":
        """The same batch on the network that makes the long runs, of which this one may be a compressed copy."""


def usual_samples(process: Process, module: nn.Module) -> tuple[int, int]:
    """How many samples to fit to, and how many more to judge the fit by. An opaque network is taken to be costly."""
    work = math.prod(process.space.shape) * parameter_count(module)
    count = min(_SAMPLES[1], max(_SAMPLES[0], int(_WORK / work))) if work else _SAMPLES[0]
    return count, count // 3


def calls_to_fit(process: GaussianProcess, steps: int, fitted: int, judged: int) -> int:
    """The most network calls that `fit_rule` makes on so many trials."""
    long = len(long_times(process, steps))
    return fitted * (long + len(_EMPHASES) * steps) + judged * (long + 2 * steps)


def long_times(process: GaussianProcess, steps: int) -> tuple[float, ...]:
    """The times of a long run. They are set by noise level, so every schedule gets the same accuracy."""

    def place(level: Tensor) -> Tensor:
        # On the linear schedule this is close to t^0.6.
        return level.square().log1p() ** 0.3

    count, fine = max(_LONG_STEPS, _LONG_PER_STEP * steps), torch.linspace(0, 1, 4001, dtype=torch.float64)
    alpha, sigma = process.coefficients(fine)
    places = place(sigma / alpha)
    low, high = place(torch.tensor([_CLEANEST / count, _NOISIEST])).clamp(max=float(places[-1])).tolist()
    inner = np.interp(np.linspace(high, low, count)[1:], places, fine)
    return tuple(sorted({1.0, *(process.snap(float(t)) for t in inner)}, reverse=True))


def fit_rule(
    rival: Solver, trials: Sequence[Trial], held_out: Sequence[Trial], start: Start, typical: Tensor | None = None
) -> Plan | None:
    """A plan with as many calls as `rival`, or None if `rival` comes nearer the long runs of the held-out trials.

    It is also None if no longer run stays finite. `typical` is as in `Plan`.
    """
    process, steps = rival.process, len(rival.times)
    long, done = LongRun(process, long_times(process, steps)), itertools.count(1)
    total = calls_to_fit(process, steps, len(trials), len(held_out))
    with progress(f"Fitting {steps} steps to runs of {len(long.times)}", total) as update, torch.no_grad():

        def followed(trial: Trial, rule: Rule) -> Trace:
            return trial.follow(_Watched(process, rule.times, rule, lambda: update(next(done))))

        traces = [followed(trial.healthy(), long) for trial in trials]
        if len(long.times) < steps or not all(trace.states[-1].isfinite().all() for trace in traces):
            say("There is no longer run that stays finite to fit to, so dpm-solver++ is used.")
            return None
        starts = [Terms.of(trace.noise, trace.labels, typical) for trace in traces]
        fits = [
            _fitted(long, places, traces, starts, trials, start == "fitted", lambda: update(next(done)))
            for places in _promising_places(long, traces, starts, steps, start)
        ]
        plan = evolve(max(fits, key=lambda fit: fit[1])[0], typical=typical)
        wanted = [followed(trial.healthy(), long).states[-1] for trial in held_out]
        ours, theirs = (
            _nearness(process, [followed(trial, rule).states[-1] for trial in held_out], wanted)
            for rule in (plan, rival)
        )
    if ours > theirs:
        say(f"Fitted {steps} steps: on held-out seeds, {ours - theirs:.1f} dB nearer a long run than dpm-solver++.")
        return plan
    say(f"The fit of {steps} steps was no nearer a long run than dpm-solver++ on held-out seeds, so that is used.")
    return None


@frozen(eq=False)
class _Watched(Rule):
    rule: Rule
    stepped: Callable[[], None]

    def begin(self, noise: Tensor, labels: Tensor | None = None) -> tuple[Tensor, object]:
        return self.rule.begin(noise, labels)

    def step(self, index: int, x: Tensor, x0: Tensor, memory: object) -> tuple[Tensor, object]:
        self.stepped()
        return self.rule.step(index, x, x0, memory)


def _nearness(process: GaussianProcess, made: list[Tensor], wanted: list[Tensor]) -> float:
    """The samples' mean PSNR, up to a constant. A run that is not finite is as far off as any can be."""
    errors = [(clipped(process, a) - b).square().flatten(1).mean(1) for a, b in zip(made, wanted, strict=True)]
    return float(-10 * torch.cat(errors).nan_to_num(math.inf).clamp(min=torch.finfo().tiny).log10().mean())


def _solved(gram: Tensor, crossed: Tensor, pull: Tensor | float = 0.0) -> Tensor:
    """Least-squares weights in each band, from the terms' products with each other and with what is wanted."""
    ridge = _RIDGE * gram.diagonal(dim1=1, dim2=2) + pull + 1e-9
    return torch.linalg.solve(gram + ridge.diag_embed(), crossed)


def _promising_places(
    long: LongRun, traces: list[Trace], starts: list[Terms], steps: int, start: Start
) -> list[tuple[int, ...]]:
    """Choices of which calls to keep. They need no network: the long run's own x̂0 stand in for the short run's.

    A choice costs the squared error of each x, as fitted from the x̂0 before it.
    """
    gram = sum(
        products([*terms.spectra, *map(spectrum, trace.estimates + trace.states)])
        for terms, trace in zip(starts, traces, strict=True)
    )
    assert isinstance(gram, Tensor)
    gram = gram[gram.diagonal(dim1=1, dim2=2).any(1)]
    noise, first_x0 = 0, len(starts[0].spectra)
    first_x, sizes = first_x0 + len(long.times), gram.diagonal(dim1=1, dim2=2).sum(0)

    @functools.cache
    def errors(kept: tuple[int, ...]) -> Tensor:
        if not kept and start == "at one":
            return torch.tensor([0.0] + [math.inf] * len(long.times))
        if not kept and start == "noise":
            return sizes[first_x:] + sizes[noise] - 2 * gram[:, noise, first_x:].sum(0)
        terms = [*range(first_x0), *(first_x0 + place for place in kept)]
        crossed = gram[:, terms, first_x:]
        return sizes[first_x:] - (_solved(gram[:, terms][:, :, terms], crossed) * crossed).sum((0, 1))

    return list(dict.fromkeys(_cheapest(errors, _importance(long, *emphasis), steps) for emphasis in _EMPHASES))


def _importance(long: LongRun, scale: float, power: float) -> Tensor:
    """How much a squared error counts in each x. The less signal there is, the more the later steps magnify it."""
    alpha, sigma = torch.tensor([long.process.scales(t) for t in long.times]).T
    size = alpha.hypot(sigma)
    return torch.cat([scale * (alpha / size).clamp(min=_FAINTEST) ** -power / size**2, torch.ones(1)])


def _cheapest(errors: Callable[[tuple[int, ...]], Tensor], importance: Tensor, steps: int) -> tuple[int, ...]:
    """The search keeps, for each place and number of calls, the cheapest way there. The last place is the sample."""
    end = len(importance) - 1
    ways: list[tuple[float, tuple[int, ...]]]
    ways = [(cost, (place,)) for place, cost in enumerate((importance * errors(())).tolist())]
    for _ in range(steps):
        onward = [(spent, kept, (importance * errors(kept)).tolist()) for spent, kept in ways if kept[-1] < end]
        ways = [
            min((spent + cost[place], (*kept, place)) for spent, kept, cost in onward if kept[-1] < place)
            for place in range(onward[0][1][-1] + 1, end + 1)
        ]
    return ways[-1][1][:-1]


def _weights(terms: list[Terms], wanted: list[Tensor]) -> Tensor:
    gram = sum(products([*own.spectra, spectrum(x)]) for own, x in zip(terms, wanted, strict=True))
    assert isinstance(gram, Tensor)
    gram = gram.nan_to_num(0, 0, 0)
    among, crossed = gram[:, :-1, :-1], gram[:, :-1, -1:]
    # The lowest frequencies have only a few numbers in each sample, and would be fitted too closely.
    numbers = sum(len(x) * band_of(x).flatten().cpu().bincount(minlength=COUNT) for x in wanted)
    left = (gram[:, -1, -1] - (_solved(among, crossed) * crossed).sum((1, 2))).clamp(min=0) / (numbers + 1)
    return _solved(among, crossed, _PULL * left[:, None])[..., 0].T.float().contiguous()


def _fitted(
    long: LongRun,
    places: tuple[int, ...],
    traces: list[Trace],
    starts: list[Terms],
    trials: Sequence[Trial],
    opening: bool,
    called: Callable[[], None],
) -> tuple[Plan, float]:
    """A plan, and how near it comes to these long runs.

    Each step is fitted in turn on the short run's own x̂0, so that it makes up for the errors of the steps before it.
    """
    terms, denoisers = list(starts), [trial.denoiser() for trial in trials]
    weights = [_weights(terms, [trace.states[places[0]] for trace in traces]) if opening else None]
    for place, following in itertools.pairwise((*places, -1)):
        for index, (own, trace, denoise) in enumerate(zip(terms, traces, denoisers, strict=True)):
            x = trace.noise if weights[-1] is None else own.weighted(weights[-1])
            terms[index] = own.after(denoise(x, long.times[place]))
            called()
        weights.append(_weights(terms, [trace.states[following] for trace in traces]))
    first, *rest = weights
    steps, finished = [step for step in rest if step is not None], [trace.states[-1] for trace in traces]
    steps[-1] = _overshooting(long.process, terms, finished, steps[-1])
    plan = Plan(long.process, tuple(long.times[place] for place in places), tuple(steps), first)
    return plan, _nearness(long.process, [own.weighted(steps[-1]) for own in terms], finished)


def _overshooting(process: GaussianProcess, terms: list[Terms], finished: list[Tensor], weights: Tensor) -> Tensor:
    """The last step's weights, fitted again with no penalty for passing an edge of the range that clipping restores."""
    if not (process.clip and process.space.bounds):
        return weights
    low, high = process.space.bounds
    for _ in range(_OVERSHOOT_ROUNDS):
        made = [own.weighted(weights) for own in terms]
        harmless = [
            ((x < low) | (x > high)) & ((x.clamp(low, high) - wanted).abs() < _AT_EDGE * (high - low))
            for x, wanted in zip(made, finished, strict=True)
        ]
        weights = _weights(terms, list(map(torch.where, harmless, made, finished)))
    return weights
