"""Random replacement."""

import torch
from attrs import frozen
from torch import Tensor

from rcdm import Noise, TokenProcess


@frozen(kw_only=True)
class Replace(TokenProcess):
    """Each token becomes a different one with probability t·(V − 1)/V, so that x_1 is uniform.

    Its ε is a pair of uniform numbers: when the token changes, and which of the others it becomes.
    """

    def _rate(self, t: Tensor) -> Tensor:
        return t * (self.tokens - 1) / self.tokens

    def draw(self, x0: Tensor, noise: Noise) -> Tensor:
        return noise.uniform((2, *x0.shape[1:]))

    def forward(self, x0: Tensor, eps: Tensor, t: Tensor) -> Tensor:
        when, which = eps.unbind(1)
        return torch.where(when < self._rate(t), (x0 + 1 + (which * (self.tokens - 1)).long()) % self.tokens, x0)

    def invert(self, x0: Tensor, x_t: Tensor, t: Tensor, noise: Noise) -> Tensor:
        (u, any_other), rate, changed = self.draw(x0, noise).unbind(1), self._rate(t), x_t != x0
        when = torch.where(changed, rate * u, rate + (1 - rate) * u)
        which = torch.where(changed, ((x_t - x0) % self.tokens - 0.5) / (self.tokens - 1), any_other)
        return torch.stack([when, which], 1)

    def logits(self, output: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        # Bayes' rule: the network need not learn the likelihood of the token that it sees.
        rate = self._rate(t).clamp(min=1e-6)
        evidence = ((1 - rate) * (self.tokens - 1) / rate).log()
        return super().logits(output, x_t, t) + self.one_hot(x_t, self.tokens) * (
            evidence[:, None] if t.ndim else evidence
        )
