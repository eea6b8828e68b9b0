"""Deterministic ways from noise to a sample that need nothing of the network but x̂0 at a few times."""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from attrs import frozen
from torch import Tensor

from rcdm.core.process.base import instant
from rcdm.core.process.gaussian import GaussianProcess
from rcdm.sampling.bands import band_of, spectrum

_ADAMS_BASHFORTH = ((1.0,), (3 / 2, -1 / 2), (23 / 12, -16 / 12, 5 / 12))


def second_order_step(
    process: GaussianProcess, x: Tensor, x0: Tensor, t: float, s: float, earlier: tuple[Tensor, float] | None
) -> tuple[Tensor, tuple[Tensor, float] | None]:
    """DPM-Solver++(2M): DDIM from `t` to `s`, with x̂0 extrapolated in log(α/σ). It also gives the next `earlier`."""
    if s == 0:
        return x0, None
    (alpha_t, sigma_t), (alpha_s, sigma_s) = process.scales(t), process.scales(s)
    # A step from α = 0 is infinitely long in log(α/σ), so it lends the next step no slope.
    h = math.log(alpha_s * sigma_t / (alpha_t * sigma_s)) if alpha_t else math.inf
    ahead = x0.lerp(earlier[0], -h / (2 * earlier[1])) if earlier and earlier[1] else x0
    return (sigma_s / sigma_t * x).add_(ahead, alpha=alpha_s - alpha_t * sigma_s / sigma_t), (x0, h)


@frozen(eq=False)
class Rule(ABC):
    """The network is called at each of `times`. `memory` passes from `begin` through each `step`."""

    process: GaussianProcess
    times: tuple[float, ...]

    def end_of(self, index: int) -> float:
        """The time that a step leads to."""
        return self.times[index + 1] if index + 1 < len(self.times) else 0.0

    def begin(self, noise: Tensor, labels: Tensor | None = None) -> tuple[Tensor, Any]:
        """x at the first time, from the prior's draw and each row's class or prompt."""
        return noise, None

    @abstractmethod
    def step(self, index: int, x: Tensor, x0: Tensor, memory: Any) -> tuple[Tensor, Any]:
        """x at the next time, or the finished sample, from x and x̂0 at `times[index]`."""


@frozen(eq=False)
class Solver(Rule):
    """DPM-Solver++."""

    def step(self, index: int, x: Tensor, x0: Tensor, memory: Any) -> tuple[Tensor, Any]:
        return second_order_step(self.process, x, x0, self.times[index], self.end_of(index), memory)


@frozen(eq=False)
class LongRun(Rule):
    """DDIM with the prediction extrapolated from the last three, as in iPNDM. It needs many smoothly spaced times.

    With that many it comes nearer the exact sample than DPM-Solver++ does.
    """

    def step(self, index: int, x: Tensor, x0: Tensor, memory: Any) -> tuple[Tensor, Any]:
        process, t, s = self.process, self.times[index], self.end_of(index)
        if s == 0:
            return x0, None
        latest = (process.from_x0(x0, x, t), *(memory or ()))[: len(_ADAMS_BASHFORTH)]
        ahead = torch.stack([w * p for w, p in zip(_ADAMS_BASHFORTH[len(latest) - 1], latest, strict=True)]).sum(0)
        eps = process.convert(ahead, x, t, process.units, "epsilon")
        return process.forward(process.to_x0(ahead, x, t), eps, instant(s)), latest


@frozen(eq=False)
class Terms:
    """The spectra that a fitted step is a weighted sum of: those known at the start, and then every x̂0 so far."""

    spectra: tuple[Tensor, ...]

    @classmethod
    def of(cls, noise: Tensor, labels: Tensor | None, typical: Tensor | None) -> "Terms":
        """The starting noise, a constant, and each row's typical x̂0 if there is one."""
        shared = [torch.ones_like(noise[:1])]
        if typical is not None:
            shared.append(typical.to(noise.device)[labels])  # with no classes, label −1 is the only row
        return cls(tuple(spectrum(x).expand_as(noise) for x in (noise, *shared)))

    def after(self, x0: Tensor) -> "Terms":
        return Terms((*self.spectra, spectrum(x0)))

    def weighted(self, weights: Tensor) -> Tensor:
        """Their sum as a sample. `weights` is `(terms, bands)`."""
        noise, *others = self.spectra
        first, *rest = weights.to(noise.device)[:, band_of(noise)]
        total = noise * first
        for term, weight in zip(others, rest, strict=True):
            total.addcmul_(term, weight)
        return spectrum(total, inverse=True)


@frozen(eq=False)
class Plan(Rule):
    """A fitted rule. `weights[i]` makes x after call i, and `opening` makes the first x, if that is not the noise.

    `typical` has the network's x̂0 for each class or prompt, before it has read any noise.
    """

    weights: tuple[Tensor, ...]
    opening: Tensor | None = None
    typical: Tensor | None = None

    def pack(self) -> dict[str, Any]:
        """The plan as JSON, without its process and `typical`."""
        opening = None if self.opening is None else self.opening.tolist()
        return {"times": list(self.times), "weights": [step.tolist() for step in self.weights], "opening": opening}

    @classmethod
    def unpack(cls, process: GaussianProcess, packed: dict[str, Any], typical: Tensor | None = None) -> "Plan":
        opening = None if packed["opening"] is None else torch.tensor(packed["opening"])
        return cls(process, tuple(packed["times"]), tuple(map(torch.tensor, packed["weights"])), opening, typical)

    def begin(self, noise: Tensor, labels: Tensor | None = None) -> tuple[Tensor, Terms]:
        terms = Terms.of(noise, labels, self.typical)
        return noise if self.opening is None else terms.weighted(self.opening), terms

    def step(self, index: int, x: Tensor, x0: Tensor, memory: Terms) -> tuple[Tensor, Terms]:
        terms = memory.after(x0)
        x = terms.weighted(self.weights[index])
        return clipped(self.process, x) if index == len(self.times) - 1 else x, terms


def clipped(process: GaussianProcess, x0: Tensor) -> Tensor:
    return x0.clamp(*process.space.bounds) if process.clip and process.space.bounds else x0
