"""The `NoisePredictor` interface, and the call that every wrapper of a network shares."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import torch
from attrs import frozen
from torch import Tensor, nn

from rcdm.options import Component
from rcdm.process.base import Process

if TYPE_CHECKING:
    from rcdm.model import Model


@frozen(eq=False)
class Query:
    """One question to a network: a batch `x` at time `t`, under one-hot conditions `y` (zeros: unconditional)."""

    process: Process
    x: Tensor
    t: float
    y: Tensor

    def at(self, x: Tensor) -> Query:
        return Query(self.process, x, self.t, self.y)

    def given(self, y: Tensor) -> Query:
        return Query(self.process, self.x, self.t, y)

    def paired(self) -> Query:
        """Both branches in one batch: the conditional rows, then the unconditional ones."""
        return Query(self.process, torch.cat([self.x, self.x]), self.t, torch.cat([self.y, torch.zeros_like(self.y)]))

    def conditional(self, like: Tensor) -> Tensor:
        """Which rows are conditional, shaped to broadcast against `like`."""
        return per_sample(self.y.any(1), like)


Network = Callable[[Query], Tensor]
"""A predictor as controllers see it. A batch is a whole number of copies of the samples, as `Query.paired` makes."""


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """`(B,)`, shaped to broadcast against `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))


@frozen(kw_only=True)
class NoisePredictor(Component):
    """A network. Subclass `Architecture` for one that rcdm trains, and `Pretrained` for one that comes ready."""

    kind: ClassVar[str] = "predictor"


@frozen(kw_only=True)
class Architecture(NoisePredictor, ABC):
    """A network to train."""

    @abstractmethod
    def build(self, process: Process) -> nn.Module:
        """A new `module(inputs, t, y)` sized by `process.channels`. `t` is `(B,)` in (0, 1] and `y` is `(B, K)`."""


@frozen(kw_only=True)
class Pretrained(NoisePredictor, ABC):
    """A network that needs no training."""

    @abstractmethod
    def load(self, process: Process) -> Model:
        """The model. `process` is the recipe's; a network with its own schedule brings its own instead."""


class Pair(nn.Module):
    """Separate conditional and unconditional networks, as the paper's Algorithm 1 writes them."""

    def __init__(self, conditional: nn.Module, unconditional: nn.Module) -> None:
        super().__init__()
        self.branches = nn.ModuleList([conditional, unconditional])

    def forward(self, x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        given = y.any(1)
        rows = [given.nonzero()[:, 0], (~given).nonzero()[:, 0]]
        outputs = [branch(x[i], t[i], y[i]) for branch, i in zip(self.branches, rows, strict=True) if len(i)]
        return torch.cat(outputs)[torch.cat(rows).argsort()]
