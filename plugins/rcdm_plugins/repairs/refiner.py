"""A learned correction of the output, for faults that no affine map undoes: altered weights, and noise of any kind.

It has two stages. The first weighs the faulty prediction against a guess that needs no network, the denoiser of a
Gaussian fit to the data; at high noise that guess is far better than a noisy answer. The second is a very small
convolutional network, which removes some of what is left.
"""

from functools import cached_property
from typing import Any

import torch
from attrs import evolve, frozen
from torch import Tensor, nn
from torch.nn import functional as F

from rcdm import ContinuousProcess, GaussianProcess, Moments, Query, instant

_WIDTH, _BLOCKS, _WAVES = 24, 2, 8
_WILDEST_ESTIMATE = 4.0
FEATURES = 5


@frozen(eq=False)
class Weighing:
    """The correction at one time.

    `weights` are those of the prediction's departure from the guess, in the data's main directions and in the rest.
    `scales` are the RMS of that departure, of its weighted form, and of what is then left to correct.
    """

    weights: tuple[float, float]
    scales: tuple[float, float, float]
    learned: bool = False


class Polisher(nn.Module):
    """The second stage. It works on cells of 2×2 pixels, at any size."""

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.cut = nn.Conv2d(FEATURES * channels, _WIDTH, 4, 2, 1)
        self.told = nn.Sequential(
            nn.Linear(2 * _WAVES + classes, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, 2 * _BLOCKS * _WIDTH)
        )
        self.first, self.second = (
            nn.ModuleList(nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1) for _ in range(_BLOCKS)) for _ in "12"
        )
        self.join = nn.Conv2d(_WIDTH, 4 * channels, 3, padding=1)
        for parameter in (*self.second.parameters(), *self.join.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        angles = t[:, None] * torch.logspace(0, 1.5, _WAVES, device=t.device)
        told = self.told(torch.cat([angles.sin(), angles.cos(), y], 1))[:, :, None, None].chunk(2 * _BLOCKS, 1)
        height, width = x.shape[2:]
        h = self.cut(F.pad(x, (0, width % 2, 0, height % 2)).contiguous(memory_format=torch.channels_last))
        for first, second, scale, shift in zip(self.first, self.second, told[::2], told[1::2], strict=True):
            h = h + second(F.silu(torch.addcmul(shift, first(h), 1 + scale)))
        return F.pixel_shuffle(self.join(h), 2)[:, :, :height, :width]


@frozen(eq=False, kw_only=True)
class Refiner:
    """A stage, or none, at each of `times`; any other time takes the nearest one's.

    `moments` describe the data at the size `shape`. With `classes` they have a mean for each class.
    """

    shape: tuple[int, ...]
    moments: Moments
    classes: int
    times: list[float]
    stages: list[Weighing | None]
    weights: dict[str, Tensor] | None = None

    @classmethod
    def read(cls, data: dict[str, Any]) -> "Refiner":
        """The inverse of `attrs.asdict`."""
        stages = [stage and Weighing(**stage) for stage in data["stages"]]
        return evolve(cls(**data), moments=Moments(**data["moments"]), stages=stages)

    @cached_property
    def polisher(self) -> Polisher:
        with torch.device("meta"):
            module = Polisher(self.shape[0], self.classes)
        module.load_state_dict(self.weights or {}, assign=True)
        return module.eval().requires_grad_(False)

    def condition(self, query: Query) -> Tensor:
        usable = isinstance(query.y, Tensor) and query.y.shape[1] == self.classes
        return query.y if usable else query.x.new_zeros(len(query.x), self.classes)

    def parts(self, prediction: Tensor, query: Query) -> tuple[Tensor, Tensor, Tensor]:
        """The guess, and the prediction's departure from it in the data's main directions and in the rest."""
        process, x, moments, guess = query.process, query.x, self.moments, query.x
        if isinstance(process, GaussianProcess):
            (alpha, sigma), mean = process.scales(query.t), moments.mean(self.condition(query))
            shrunk = alpha * moments.variances / (alpha**2 * moments.variances + sigma**2)
            guess = process.from_x0((mean + moments.scaled(x.flatten(1) - alpha * mean, shrunk)).view_as(x), x, query.t)
        departure = prediction - guess
        main = (departure.flatten(1) @ moments.basis.T @ moments.basis).view_as(guess)
        return guess, main, departure - main

    def first_stage(self, stage: Weighing, prediction: Tensor, query: Query) -> tuple[Tensor, Tensor]:
        """The first stage's result, and the second's inputs."""
        process, x, t = query.process, query.x, query.t
        assert isinstance(process, ContinuousProcess)
        guess, main, rest = self.parts(prediction, query)
        weighted = stage.weights[0] * main + stage.weights[1] * rest
        estimates = (
            process.to_x0(p, x, t).clamp(-_WILDEST_ESTIMATE, _WILDEST_ESTIMATE) for p in (guess + weighted, guess)
        )
        departures = (main + rest) / stage.scales[0], weighted / stage.scales[1]
        return guess + weighted, torch.cat([*departures, *estimates, process.inputs(x, instant(t))], 1)

    def refine(self, stage: Weighing | None, prediction: Tensor, query: Query) -> Tensor:
        if stage is None or prediction.shape[1:] != self.shape:
            return prediction
        first, inputs = self.first_stage(stage, prediction, query)
        if not stage.learned:
            return first
        t = torch.full((len(first),), query.t, device=first.device)
        return first.add(self.polisher(inputs, t, self.condition(query)), alpha=stage.scales[2])

    def __call__(self, prediction: Tensor, query: Query) -> Tensor:
        nearest = min(range(len(self.times)), key=lambda index: abs(self.times[index] - query.t))
        return self.refine(self.stages[nearest], prediction, query)

    def with_weights(self, polisher: Polisher) -> "Refiner":
        return evolve(self, weights={name: x.detach() for name, x in polisher.state_dict().items()})
