"""Gaussian blur, with or without noise."""

import math
from functools import lru_cache

import torch
from attrs import frozen
from torch import Tensor

from rcdm import BadInput, ContinuousProcess, Estimate, Noise, Space, instant, option


@lru_cache(maxsize=8)
def _cosines(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The orthonormal DCT matrix, which diagonalises a blur with reflecting edges, and its frequencies."""
    frequencies = math.pi * torch.arange(size, dtype=torch.float64) / size
    basis = (frequencies[:, None] * (torch.arange(size) + 0.5)).cos()
    return (basis / basis.norm(dim=1, keepdim=True)).float().to(device), frequencies.float().to(device)


@frozen(kw_only=True)
class Blur(ContinuousProcess):
    """x_t is x0 under a Gaussian blur that widens with t, plus noise·t·ε."""

    width: float = option(0.5, "The blur's standard deviation at t = 1, as a share of the image's side.", above=0)
    noise: float = option(0.1, "The noise's standard deviation at t = 1; 0 for none.", least=0)

    def check(self, space: Space) -> None:
        super().check(space)
        if len(space.shape) != 3:
            raise BadInput(f"process 'blur' needs images, and these samples have shape {space.shape}")

    def _blurred(self, x0: Tensor, t: Tensor) -> Tensor:
        (rows, down), (columns, across) = (_cosines(size, x0.device) for size in x0.shape[2:])
        sigma = self.width * max(x0.shape[2:]) * t**1.5
        response = (-0.5 * sigma**2 * (down[:, None] ** 2 + across**2)).clamp(min=-40).exp()
        return rows.T @ (response * (rows @ x0 @ columns.T)) @ columns

    def forward(self, x0: Tensor, eps: Tensor, t: Tensor) -> Tensor:
        return self._blurred(x0, t) + self.noise * t * eps

    def invert(self, x0: Tensor, x_t: Tensor, t: Tensor, noise: Noise) -> Tensor:
        return (x_t - self._blurred(x0, t)) / (self.noise * t) if self.noise else torch.zeros_like(x_t)

    def correct(self, estimate: Estimate, x_t: Tensor, t: float, s: float, sigma: float, noise: Noise) -> Tensor:
        x_s = super().correct(estimate, x_t, t, s, sigma, noise)
        if self.noise:
            return x_s
        # With no noise to absorb it, what x̂0 leaves unexplained is carried over: x_t − F_t(x̂0) + F_s(x̂0).
        return x_s + math.sqrt(1 - sigma**2) * (x_t - self._blurred(estimate.x0, instant(t)))

    def wanted(self, x0: Tensor, eps: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        return x0 - x_t

    def predict(self, output: Tensor, x_t: Tensor, t: float) -> Tensor:
        return x_t + output
