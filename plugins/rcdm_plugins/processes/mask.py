"""Masking."""

import torch
from attrs import frozen
from torch import Tensor
from torch.nn import functional as F

from rcdm import Estimate, Noise, TokenProcess


@frozen(kw_only=True)
class Mask(TokenProcess):
    """Each token is hidden with probability t. Its ε is the time at which that happens."""

    def forward(self, x0: Tensor, eps: Tensor, t: Tensor) -> Tensor:
        return torch.where(eps < t, self.tokens, x0)

    def invert(self, x0: Tensor, x_t: Tensor, t: Tensor, noise: Noise) -> Tensor:
        u = noise.uniform(x_t.shape[1:])
        return torch.where(x_t == self.tokens, t * u, t + (1 - t) * u)

    def loss(self, output: Tensor, x0: Tensor, eps: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        return (F.cross_entropy(self.logits(output, x_t, t), x0, reduction="none") * (x_t == self.tokens)).mean()

    def estimate(self, prediction: Tensor, x_t: Tensor, t: float, noise: Noise) -> Estimate:
        return self.solved(torch.where(x_t == self.tokens, self.choose(prediction, noise), x_t), x_t, t, noise)
