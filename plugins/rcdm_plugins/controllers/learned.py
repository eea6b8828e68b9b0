"""The learned corrector, for faults that no affine map undoes: quantised weights and noise of every kind.

It has two stages. The first weighs the faulty prediction against a guess that needs no network, the denoiser of a
Gaussian fit to the data; at high noise that guess is far better than a noisy answer. The second is a very small U-Net,
trained for a few seconds on the signature's probes to remove what is left.
"""

import os
from collections.abc import Callable

import torch
from attrs import evolve, frozen
from torch import Tensor, nn

from rcdm import Briefing, ContinuousProcess, GaussianProcess, Moments, Probes, Query, rms, seeded_torch
from rcdm_plugins.predictors.unet import UNet

K = lambda n, d: type(d)(eval(os.environ.get(n, repr(d))))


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


def _weigh(moments: Moments, prediction: Tensor, probes: Probes) -> Refiner:
    guess = _guess(moments, probes.query)
    terms, wanted = _terms(moments, prediction, guess).view(-1, 2).double(), (probes.healthy - guess).flatten().double()
    weights = torch.linalg.pinv(terms.T @ terms, hermitian=True) @ (terms.T @ wanted)
    sizes = (terms.sum(1), terms @ weights, wanted - terms @ weights)
    first, second, third = (max(rms(size), 1e-12) for size in sizes)
    return Refiner(moments, probes.query.t, weights.float(), (first, second, third))


def learn(
    answer: Callable[[int, Query], Tensor], lessons: dict[int, Probes], briefing: Briefing, steps: int
) -> dict[int, list[Refiner]]:
    """For each knot, the first stage alone and both stages. `answer` is the network with its affine fault undone."""
    process, signature = briefing.process, briefing.signature
    if not isinstance(process, ContinuousProcess) or signature is None:
        return {}
    moments = briefing.data.moments if briefing.data else None
    # With no data, a basis fitted to the probes' own samples would flatter the guess on just those probes.
    moments = moments or Moments.fit(
        signature.examples.float(), process.space.condition(signature.labels * 0 - 1), rank=0
    )
    refiners, rows = {}, []
    for knot, probes in lessons.items():
        answers = [answer(knot, probes.query) for _ in range(K("DRAWS", 1))]
        if not answers[0].isfinite().all():
            continue
        refiner = refiners[knot] = _weigh(moments, answers[0], probes)
        for prediction in answers:
            first, inputs = refiner.stages(prediction, probes.query)
            t = torch.full((len(probes),), refiner.t, device=first.device)
            rows.append((inputs, t, probes.query.y, (probes.healthy - first) / refiner.scales[2]))
    if not rows or len(process.space.shape) != 3:
        return {knot: [refiner] for knot, refiner in refiners.items()}
    module = _train(*map(torch.cat, zip(*rows, strict=True)), steps=steps)
    return {knot: [refiner, evolve(refiner, module=module)] for knot, refiner in refiners.items()}


@torch.enable_grad()
def _train(inputs: Tensor, t: Tensor, y: Tensor, wanted: Tensor, steps: int) -> nn.Module:
    from timm.optim import Muon  # slow to import

    with seeded_torch("corrector", device=inputs.device):
        channels = inputs.shape[1], wanted.shape[1], tuple(inputs.shape[2:])
        module = UNet(widths=K("W", (24,))).sized(channels, y.shape[1]).to(inputs.device)
        optimizer = Muon(module.parameters(), weight_decay=K("WD", 0.1), momentum=0.9, nesterov=True)
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = K("LR", 0.015) * min((step + 1) / 10, 1 - step / steps)
            rows = torch.randint(len(inputs), (K("B", 24),)).to(inputs.device)
            (module(inputs[rows], t[rows], y[rows]) - wanted[rows]).square().mean().backward()
            nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return module.eval().requires_grad_(False)
