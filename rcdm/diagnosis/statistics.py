"""Whether independent estimates of an effect agree, and the size of each row of an error."""

import math

import torch
from torch import Tensor

STANDARD_ERRORS = 3.0


def agreed(estimates: Tensor, weights: Tensor | None = None, standard_errors: float = STANDARD_ERRORS) -> Tensor:
    """The weighted mean of `(n, ...)` estimates, shrunk by its own uncertainty. It is 0 if chance could explain it.

    A single number must lie `standard_errors` from 0. A tensor is tested as a whole, at about the same level.
    """
    weights = torch.ones_like(estimates.flatten()[: len(estimates)]) if weights is None else weights
    weights = weights / weights.sum()
    mean = torch.tensordot(weights, estimates, 1)
    spare = 1 / float(weights.square().sum()) - 1
    if spare < 0.5:  # one estimate has nothing to disagree with
        return mean
    chance = float(weights @ (estimates - mean).reshape(len(estimates), -1).square().mean(1)) / spare
    signal = float(mean.square().mean())
    needed = (1 + (standard_errors - 1) / math.sqrt(mean.numel())) ** 2
    return mean * (1 - chance / signal) if signal > needed * chance else torch.zeros_like(mean)


def row_rms(x: Tensor) -> Tensor:
    """`(B,)`. A row that is not finite counts as infinitely large."""
    return x.flatten(1).square().mean(1).sqrt().nan_to_num(math.inf, math.inf)
