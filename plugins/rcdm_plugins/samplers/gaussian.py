"""Samplers for Gaussian noise. All but the SDE are the unified correction, with their own σ̃ or their own x̂0."""

import math

from attrs import frozen
from torch import Tensor

from rcdm import Move, option
from rcdm.toolkit import second_order_step
from rcdm_plugins.samplers.base import GaussianSampler, gaussian


def _towards(move: Move, x0: Tensor) -> Tensor:
    """The deterministic step, with another x̂0."""
    return move.correct(0.0, move.process.solved(x0, move.x, move.t, move.noise))


@frozen(kw_only=True)
class DDPM(GaussianSampler):
    """Ancestral sampling from the forward chain's posterior (Ho et al., 2020)."""

    def step(self, move: Move, memory: None) -> tuple[Tensor, None]:
        return move.correct(gaussian(move).renewal(move.t, move.s)), None


@frozen(kw_only=True)
class DDIM(GaussianSampler):
    """The implicit sampler (Song et al., 2021)."""

    eta: float = option(0.0, "0 is deterministic, and 1 is DDPM.", least=0, most=1)

    def step(self, move: Move, memory: None) -> tuple[Tensor, None]:
        return move.correct(self.eta and self.eta * gaussian(move).renewal(move.t, move.s)), None


@frozen(kw_only=True)
class DPMSolver(GaussianSampler):
    """DPM-Solver++(2M) (Lu et al., 2022): DDIM with x̂0 extrapolated in log(α/σ). Second order, one call a step."""

    def step(self, move: Move, memory: tuple[Tensor, float] | None) -> tuple[Tensor, tuple[Tensor, float] | None]:
        return second_order_step(gaussian(move), move.x, move.estimate.x0, move.t, move.s, memory)


@frozen(kw_only=True)
class Heun(GaussianSampler):
    """Heun's method on the probability-flow ODE. Second order, two calls a step but the last.

    It averages x̂0, not ε, over the step: both are second order, but only x̂0 stays bounded where α is near 0.
    """

    @property
    def calls(self) -> int:
        return 2 * self.steps - 1

    def step(self, move: Move, memory: None) -> tuple[Tensor, None]:
        euler = move.correct()
        if move.s == 0:
            return euler, None
        return _towards(move, move.estimate.x0.lerp(move.probe(euler, move.s).x0, 0.5)), None


@frozen(kw_only=True)
class EulerMaruyama(GaussianSampler):
    """Euler–Maruyama on the reverse SDE, dx = (f·x + g²·ε/σ)dt + g·dW. First order; the last step adds no noise."""

    def step(self, move: Move, memory: None) -> tuple[Tensor, None]:
        if move.s == 0 or move.estimate.eps is None:
            return move.estimate.x0, None
        (alpha_t, sigma_t), (alpha_s, _) = map(gaussian(move).scales, (move.t, move.s))
        growth = 1 - alpha_t / alpha_s  # −f·dt
        variance = (sigma_t * gaussian(move).renewal(move.t, move.s)) ** 2  # g²·dt
        drift = growth * move.x - variance / sigma_t * move.estimate.eps
        return move.x + drift + math.sqrt(variance) * move.noise.fork("fresh").normal(move.x.shape[1:]), None
