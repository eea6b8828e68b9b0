"""The `ErrorModel` interface, and how a stack of them wraps a network."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Literal

import torch
from attrs import frozen
from torch import Tensor, nn

from rcdm.exceptions import BadInput
from rcdm.noise import Noise
from rcdm.options import Component, option
from rcdm.predictor import Network, Query

if TYPE_CHECKING:
    from rcdm.model import Model


@frozen(kw_only=True)
class ErrorModel(Component):
    """A fault in a network's weights, inputs, conditions or outputs.

    `drawn` decides the `noise` that `apply` gets: the same for every row and call of a run, the same for each sample,
    or new for each row of each call.
    """

    kind: ClassVar[str] = "error"
    drawn: ClassVar[Literal["run", "sample", "call"]] = "run"

    @property
    def size(self) -> float | None:
        """The nominal size in units of the prediction, which the paper's filter is told. None if there is none."""
        return None

    def check(self, model: Model) -> None:
        """Raise `BadInput` if the fault has no meaning for this model."""

    def weights(self, module: nn.Module) -> nn.Module:
        """The module to run. Change a copy, never `module` itself."""
        return module

    def apply(self, network: Network, query: Query, noise: Noise) -> Tensor:
        """The faulty answer to `query`."""
        return network(query)


@frozen(kw_only=True)
class OutputFault(ErrorModel, ABC):
    """A fault in the prediction, on one branch or both, over a window of time. Write `corrupt`."""

    branch: Literal["both", "conditional", "unconditional"] = option("both", "The branch that is hit.")
    window: tuple[float, float] = option((0.0, 1.0), "The times hit, ends included; 1 is noise.", least=0, most=1)

    def __attrs_post_init__(self) -> None:
        if self.window[0] > self.window[1]:
            raise BadInput(f"window is [low, high], got {list(self.window)}")

    def check(self, model: Model) -> None:
        if self.branch != "both" and not model.space.classes:
            raise BadInput("this network has no classes, so it has only one branch")

    @abstractmethod
    def corrupt(self, prediction: Tensor, query: Query, noise: Noise) -> Tensor:
        """The faulty prediction."""

    def apply(self, network: Network, query: Query, noise: Noise) -> Tensor:
        healthy = network(query)
        if not self.window[0] <= query.t <= self.window[1]:
            return healthy
        faulty = self.corrupt(healthy, query, noise)
        if self.branch == "both":
            return faulty
        return torch.where(query.conditional(healthy) == (self.branch == "conditional"), faulty, healthy)


def inject(network: Network, errors: Sequence[ErrorModel], seed: int, ids: Tensor | None) -> Network:
    """Wrap `network` in the faults, the first innermost, for the samples `ids`.

    With no `ids` the calls are calibration probes: they meet the run's faults, but are none of its samples.
    """
    if not errors:
        return network
    calls = itertools.count()

    def faulty(query: Query) -> Tensor:
        rows = torch.arange(len(query.x), device=query.x.device)
        samples, copies = (-1 - rows, 0) if ids is None else (ids[rows % len(ids)], rows // len(ids))
        wrapped, call = network, next(calls)
        for index, error in enumerate(errors):
            noise = Noise.seeded(seed, samples).fork("error", index)
            if error.drawn == "run":
                noise = noise.rows(torch.zeros_like(rows))
            elif error.drawn == "call":
                noise = noise.fork(call).rows(samples + copies * 2**40)
            wrapped = partial(error.apply, wrapped, noise=noise)
        return wrapped(query)

    return faulty
