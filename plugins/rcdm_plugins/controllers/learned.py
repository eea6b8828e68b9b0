"""The learned corrector, for faults that no affine map undoes: quantised weights and noise of every kind.

It has two stages. The first weighs the faulty prediction against a guess that needs no network, the denoiser of a
Gaussian fit to the data; at high noise that guess is far better than a noisy answer. The second is a very small U-Net,
trained for a few seconds on the signature's probes to remove what is left.
"""

import torch
from attrs import evolve, frozen
from torch import Tensor, nn

from rcdm import Briefing, ContinuousProcess, GaussianProcess, Moments, Muon, Probes, Query, rms, seeded_torch
from rcdm_plugins.controllers.harm import clip_range, harm
from rcdm_plugins.predictors.unet import UNet

_BATCH = 24


def _guess(moments: Moments, query: Query) -> Tensor:
    """The prediction if the data were Gaussian; for other processes, that nothing has changed."""
    process, x = query.process, query.x
    if not isinstance(process, GaussianProcess):
        return x
    alpha, sigma = process.scales(query.t)
    centred = x.flatten(1) - alpha * moments.mean(query.y)
    return moments.scaled(centred, sigma / (alpha**2 * moments.variances + sigma**2)).view_as(x)


def _terms(moments: Moments, prediction: Tensor, guess: Tensor) -> Tensor:
    """The prediction's departure from the guess, split into the data's main directions and the rest."""
    departure = prediction - guess
    main = (departure.flatten(1) @ moments.basis.T @ moments.basis).view_as(guess)
    return torch.stack([main, departure - main], -1)


@frozen(eq=False)
class Refiner:
    """The corrector at one knot. `scales` are the RMS of the departure, of its weighted form, and of what is left."""

    moments: Moments
    t: float
    weights: Tensor
    scales: tuple[float, float, float]
    module: nn.Module | None = None

    def stages(self, prediction: Tensor, query: Query) -> tuple[Tensor, Tensor]:
        """The first stage's result, and the second's inputs."""
        process, x, t = query.process, query.x, query.t
        assert isinstance(process, ContinuousProcess)
        guess = _guess(self.moments, query)
        weighted = _terms(self.moments, prediction, guess) @ self.weights
        estimates = (process.to_x0(p, x, t).clamp(-4, 4) for p in (guess + weighted, guess))
        departures = (prediction - guess) / self.scales[0], weighted / self.scales[1]
        return guess + weighted, torch.cat([*departures, *estimates, process.inputs(x, torch.tensor(t))], 1)

    def __call__(self, prediction: Tensor, query: Query) -> Tensor:
        first, inputs = self.stages(prediction, query)
        if self.module is None:
            return first
        t = torch.full((len(first),), self.t, device=first.device)
        return first.add(self.module(inputs, t, query.y), alpha=self.scales[2])


def _weigh(moments: Moments, draws: Tensor, probes: Probes, averaged: bool) -> Refiner:
    """Least squares, for one draw or for their mean, which shrinks the prediction less."""
    guess = _guess(moments, probes.query)
    one, mean = (_terms(moments, prediction, guess).view(-1, 2).double() for prediction in (draws[0], draws.mean(0)))
    terms, wanted = mean if averaged else one, (probes.healthy - guess).flatten().double()
    weights = torch.linalg.pinv(terms.T @ terms, hermitian=True) @ (terms.T @ wanted)
    first, second, third = (max(rms(size), 1e-12) for size in (one.sum(1), one @ weights, wanted - one @ weights))
    return Refiner(moments, probes.query.t, weights.float(), (first, second, third))


def learn(lessons: dict[int, tuple[Probes, Tensor]], briefing: Briefing, steps: int) -> dict[int, list[Refiner]]:
    """The correctors to choose from at each knot, given its probes and one or more draws of the network's answers."""
    process, signature = briefing.process, briefing.signature
    if not isinstance(process, ContinuousProcess) or signature is None:
        return {}
    moments = briefing.data.moments if briefing.data else None
    # With no data, a basis fitted to the probes' own samples would flatter the guess on just those probes.
    unlabelled = process.space.condition(torch.full_like(signature.labels, -1))
    moments = moments or Moments.fit(signature.examples.float(), unlabelled, rank=0)
    refiners, rows, most = {}, [], max(len(draws) for _, draws in lessons.values())
    for knot, (probes, draws) in lessons.items():
        if draws.isfinite().all():
            refiners[knot] = [_weigh(moments, draws, probes, averaged) for averaged in (False, True)]
            rows.append(_lesson(refiners[knot][-1], probes, draws.expand(most, *draws.shape[1:])))
    if rows and len(process.space.shape) == 3:
        module = _train([torch.cat(column) for column in zip(*rows, strict=True)], steps)
        for choices in refiners.values():
            choices.append(evolve(choices[-1], module=module))
    return refiners


def _lesson(refiner: Refiner, probes: Probes, draws: Tensor) -> tuple[Tensor, ...]:
    """The second stage's inputs, t and y; then its starting point and the clip's range, as errors of unit size."""
    query, scale = probes.query, refiner.scales[2]
    starts, inputs = (torch.stack(x, 1) for x in zip(*(refiner.stages(draw, query) for draw in draws), strict=True))
    low, high = ((bound - probes.healthy) / scale for bound in clip_range(query, probes.healthy))
    return (
        inputs,
        starts.new_full((len(probes),), query.t),
        query.y,
        (starts - probes.healthy[:, None]) / scale,
        low,
        high,
    )


@torch.enable_grad()
def _train(columns: list[Tensor], steps: int) -> nn.Module:
    inputs, _, y, starts, *_ = columns
    draws = inputs.shape[1]
    with seeded_torch("corrector", device=inputs.device):
        channels = inputs.shape[2], starts.shape[2], tuple(inputs.shape[3:])
        module = UNet(widths=(24,)).sized(channels, y.shape[1]).to(inputs.device)
        optimizer = Muon(module.parameters(), 0.0, weight_decay=0.1)
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = 0.015 * min((step + 1) / 10, 1 - step / steps)
            rows = torch.randint(len(columns[0]), (_BATCH // min(draws, 2),)).to(inputs.device)
            inputs, t, y, starts, low, high = (column[rows] for column in columns)
            added = module(inputs.flatten(0, 1), t.repeat_interleave(draws), y.repeat_interleave(draws, 0))
            errors = (starts + added.view_as(starts)).transpose(0, 1)
            harm(errors, torch.zeros_like(low), low, high).backward()
            nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return module.eval().requires_grad_(False)
