"""Deletion, which changes a line's length."""

import torch
from attrs import frozen
from torch import Tensor
from torch.nn import functional as F

from rcdm import BadInput, Estimate, Noise, Space, TokenProcess, option
from rcdm.toolkit import precise

_FAINT = 0.4
"""Truncation drops a token whose mean is under this share of the likeliest one's in its gap."""


@frozen(kw_only=True)
class Delete(TokenProcess):
    """Each character is deleted with probability t, and the line closes up. Its ε is the time of the deletion.

    Positions move, so q(x0 | x_t) cannot be a token for each. The logits are the logarithms of how many of each token
    are missing, on average, from the gap before each position, and are trained as the means of Poisson counts. Lines
    end in at least one padding token, whose gap is the end of the line.

    No later step can take back a wrong insertion, so sampling adds no more chance than those means demand.
    """

    truncate: bool = option(True, "Leave out the least likely insertions when sampling.", adjustable=True)

    def check(self, space: Space) -> None:
        if not space.is_text:
            raise BadInput("process 'delete' changes a sample's length, so it needs text")

    def forward(self, x0: Tensor, eps: Tensor, t: Tensor) -> Tensor:
        kept = (eps >= t) & (x0 != 0)
        closed = (x0 * kept).gather(1, (~kept).argsort(dim=1, stable=True))
        return F.pad(closed[:, : self.space.shape[0] - 1], (0, 1))

    def invert(self, x0: Tensor, x_t: Tensor, t: Tensor, noise: Noise) -> Tensor:
        """Pick uniformly among the ways that x_t can be a subsequence of x0."""
        matches = precise((x0[:, :, None] == x_t[:, None]) & (x_t[:, None] != 0))
        ways = [precise(x_t == 0)]  # ways[i][:, j] counts the embeddings of x_t[j:] in x0[i:]
        for i in reversed(range(x0.shape[1])):
            ways.insert(0, ways[0] + matches[:, i] * ways[0].roll(-1, 1))
        u = precise(noise.fork("alignment").uniform(x0.shape[1:]))
        j, kept = torch.zeros_like(u[:, :1], dtype=torch.long), []
        for i in range(x0.shape[1]):
            kept.append(u[:, i, None] * ways[i].gather(1, j) > ways[i + 1].gather(1, j))
            j = j + kept[-1]
        return _deletion_times(torch.cat(kept, 1).to(x0.device), t, noise)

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
        means = prediction.clamp(max=20).exp() * self._open(x_t)
        totals = precise((_truncated(means, t) if self.truncate else means).mT.flatten(1)).cumsum(1)
        # Evenly spaced points along the running total round each mean up or down. A character that is surely missing
        # comes back once, where a Poisson draw would lose it or double it more often than not.
        points = precise(noise.fork("counts").uniform((1,))) + torch.arange(slots, device=totals.device)
        cells = torch.searchsorted(totals, points * (totals[:, -1:] / length / 2).clamp(min=1)).to(x_t.device)
        inserted = torch.where(cells < totals.shape[1], cells % self.tokens, 0)
        places = cells // self.tokens - noise.fork("order").uniform((slots,))
        order = torch.cat([torch.arange(length, device=x_t.device).expand_as(x_t), places], 1).argsort(dim=1)
        x0 = torch.cat([x_t, inserted], 1).gather(1, order)
        times = _deletion_times(order < length, t, noise)
        return Estimate(x0, _spaced(times, (order >= length) & (x0 != 0), t, noise))


def _truncated(means: Tensor, t: float) -> Tensor:
    """Without the faint means that a network leaves everywhere, which add up to a stray letter in most lines.

    The bars fall to 0 at t = 1, where much is still open. A gap that the network knows nothing about holds
    t / (1 − t) characters, and so always stays.
    """
    likely = means > _FAINT * (1 - t) * means.amax(1, keepdim=True).clamp(max=1)
    return means * likely * (means.sum(1, keepdim=True) > t * (1 - t))


def _deletion_times(kept: Tensor, t: Tensor | float, noise: Noise) -> Tensor:
    u = noise.fork("times").uniform(kept.shape[1:])
    return torch.where(kept, t + (1 - t) * u, t * u)


def _spaced(times: Tensor, missing: Tensor, t: float, noise: Noise) -> Tensor:
    """The missing characters' times, in the same order but evenly spaced. Each is still uniform below t.

    So a step inserts as few at once as it can. They are drawn apart, and two at once may belong to different lines.
    """
    ranks = torch.where(missing, times, 2).argsort(1).argsort(1)
    even = t * (ranks + noise.fork("spacing").uniform((1,))) / missing.sum(1, keepdim=True).clamp(min=1)
    return torch.where(missing, even, times)
