"""Undoing a gain, an offset and a pattern in the network's answers."""

from collections.abc import Callable
from functools import cached_property, lru_cache

import torch
from attrs import Factory, evolve, frozen
from torch import Tensor

from rcdm.base.trees import map_tensors
from rcdm.core.query import Query
from rcdm.diagnosis.curve import Curve


@frozen(eq=False)
class AffineTerms:
    """The fault at one time: answer = gain·healthy + offsets + pattern. `offsets` has a number for each channel."""

    gain: float
    offsets: Tensor
    pattern: Tensor | None = None
    delta: float = Factory(lambda self: float(self.offsets.mean()), takes_self=True)
    is_identity: bool = Factory(
        lambda self: self.gain == 1 and self.pattern is None and not self.offsets.any(), takes_self=True
    )

    def to(self, device: torch.device) -> "AffineTerms":
        """What was worked out on the host is kept, so that no step waits for the device."""
        offsets, pattern = map_tensors(lambda x: x.to(device, non_blocking=True), (self.offsets, self.pattern))
        return evolve(self, offsets=offsets, pattern=pattern)

    def undo(self, answer: Tensor, axis: int) -> Tensor:
        """Parts that were measured at another size are left out, since they say nothing about this one."""
        if self.is_identity:
            return answer
        if answer.shape[axis] == len(self.offsets):
            answer = answer - self.offsets.to(answer.device).view(-1, *[1] * (answer.ndim - 1 - axis))
        else:
            answer = answer - self.delta
        if self.pattern is not None and self.pattern.shape == answer.shape[1:]:
            answer -= self.pattern.to(answer.device)
        return answer if self.gain == 1 else answer / self.gain


@frozen(eq=False, kw_only=True)
class Affine:
    """The terms at any time. A row of a curve is the gain less 1, the offsets, and the weights of the `patterns`.

    `curves` is one for both branches, or the conditional branch's and then the unconditional one's. `axis` is that of
    the channels. With `raw` the fault acts on the network's output, and not on the prediction made from it.
    """

    curves: list[Curve]
    patterns: Tensor
    axis: int
    raw: bool

    @cached_property
    def terms(self) -> Callable[[float, torch.device], list[AffineTerms]]:
        """Each curve's terms at a time, remembered so that a step moves nothing to the device."""

        @lru_cache(maxsize=1024 if not len(self.patterns) else 64)
        def at(t: float, device: torch.device) -> list[AffineTerms]:
            return [self.terms_of(curve.at(t), device) for curve in self.curves]

        return at

    @torch.autocast("cpu", enabled=False)  # it is also called inside the user's own requests
    def terms_of(self, row: Tensor, device: torch.device) -> AffineTerms:
        gain, offsets, weights = row.split([1, len(row) - 1 - len(self.patterns), len(self.patterns)])
        pattern = torch.tensordot(weights, self.patterns, 1) if weights.any() else None
        return AffineTerms(1 + float(gain), offsets, pattern).to(device)

    def undo(self, answer: Tensor, query: Query, terms: list[AffineTerms] | None = None) -> Tensor:
        terms, process = terms or self.terms(query.t, answer.device), query.process
        if all(term.is_identity for term in terms):
            return answer
        value = process.output(answer, query.x, query.t) if self.raw else answer
        first, *others = (term.undo(value, self.axis) for term in terms)
        fixed = torch.where(query.conditional(first), first, others[0]) if others else first
        return process.predict(fixed, query.x, query.t) if self.raw else fixed
