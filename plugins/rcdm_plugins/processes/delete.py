"""Deletion, which changes a line's length."""

import torch
from attrs import frozen
from torch import Tensor
from torch.nn import functional as F

from rcdm import BadInput, Estimate, Noise, Space, TokenProcess


@frozen(kw_only=True)
class Delete(TokenProcess):
    """Each character is deleted with probability t, and the line closes up. Its ε is the time of the deletion.

    Positions move, so q(x0 | x_t) cannot be a token for each. It is a Poisson count of each token missing from the gap
    before each position, and the logits are the logarithms of the counts' means. That is a Poisson total, shared out
    by a categorical. Lines end in at least one padding token, whose gap is the end of the line.
    """

    def check(self, space: Space) -> None:
        if not space.is_text:
            raise BadInput("process 'delete' changes a sample's length, so it needs text")

    def forward(self, x0: Tensor, eps: Tensor, t: Tensor) -> Tensor:
        kept = (eps >= t) & (x0 != 0)
        closed = (x0 * kept).gather(1, (~kept).argsort(dim=1, stable=True))
        return F.pad(closed[:, : self.space.shape[0] - 1], (0, 1))

    def invert(self, x0: Tensor, x_t: Tensor, t: Tensor, noise: Noise) -> Tensor:
        """Pick uniformly among the ways that x_t can be a subsequence of x0."""
        matches = ((x0[:, :, None] == x_t[:, None]) & (x_t[:, None] != 0)).double()
        ways = [(x_t == 0).double()]  # ways[i][:, j] counts the embeddings of x_t[j:] in x0[i:]
        for i in reversed(range(x0.shape[1])):
            ways.insert(0, ways[0] + matches[:, i] * ways[0].roll(-1, 1))
        u, j, kept = noise.fork("alignment").uniform(x0.shape[1:]), torch.zeros_like(x0[:, :1]), []
        for i in range(x0.shape[1]):
            kept.append(u[:, i, None] * ways[i].gather(1, j) > ways[i + 1].gather(1, j))
            j = j + kept[-1]
        return _deletion_times(torch.cat(kept, 1), t, noise)

    def logits(self, output: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        # A gap holds t / (1 − t) characters on average, until the whole line is one gap.
        typical = (t / (1 - t + 1 / x_t.shape[1]) / self.tokens).clamp(min=1e-9).log()
        return super().logits(output, x_t, t) + (typical[:, None] if t.ndim else typical)

    def _open(self, x_t: Tensor) -> Tensor:
        """Which (token, gap) pairs can be filled: no padding is inserted, and nothing past the line's end."""
        gaps = torch.arange(x_t.shape[1], device=x_t.device) <= (x_t != 0).sum(1, keepdim=True)
        return gaps[:, None] & (torch.arange(self.tokens, device=x_t.device) != 0)[:, None]

    def loss(self, output: Tensor, x0: Tensor, eps: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        kept, lost = (eps >= t) & (x0 != 0), (eps < t) & (x0 != 0)
        logits = self.logits(output, x_t, t)
        counts = torch.zeros_like(logits).flatten(1).scatter_add(1, x0 * x0.shape[1] + kept.cumsum(1), lost.float())
        return ((logits.exp() - counts.view_as(logits) * logits) * self._open(x_t)).sum(1).mean()

    def estimate(self, prediction: Tensor, x_t: Tensor, t: float, noise: Noise) -> Estimate:
        length = x_t.shape[1]
        slots = 2 * length + 8  # x̂0 may overrun the longest line; cutting it here would thin the later gaps
        means = (prediction.clamp(max=20).exp() * self._open(x_t)).flatten(1).double().cumsum(1)
        # A unit-rate Poisson process, laid along the cumulative means, gives every count at once.
        arrivals = -noise.fork("counts").uniform((slots,)).double().log().cumsum(1)
        cells = torch.searchsorted(means, arrivals * (means[:, -1:] / length / 2).clamp(min=1))
        inserted = torch.where(cells < means.shape[1], cells // length, 0)
        places = cells % length - noise.fork("order").uniform((slots,))
        order = torch.cat([torch.arange(length, device=x_t.device).expand_as(x_t), places], 1).argsort(dim=1)
        x0 = torch.cat([x_t, inserted], 1).gather(1, order)
        return Estimate(x0, _deletion_times(order < length, t, noise))


def _deletion_times(kept: Tensor, t: Tensor | float, noise: Noise) -> Tensor:
    u = noise.fork("times").uniform(kept.shape[1:])
    return torch.where(kept, t + (1 - t) * u, t * u)
