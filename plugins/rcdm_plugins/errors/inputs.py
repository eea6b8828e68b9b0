"""Faults in what the network is fed. The sampler's own x_t is untouched."""

from typing import ClassVar, Literal

import torch
from attrs import frozen
from torch import Tensor

from rcdm import BadInput, ErrorModel, Model, Network, Noise, Query, option


@frozen(kw_only=True)
class OnValues(ErrorModel):
    def check(self, model: Model) -> None:
        if model.space.vocabulary:
            raise BadInput("it adds real numbers to the input, and this model's inputs are tokens")


@frozen(kw_only=True)
class InputOffset(OnValues):
    """The network sees x_t + Δ."""

    delta: float = option(0.3, "Δ.", shown=True)

    @property
    def size(self) -> float:
        return self.delta

    def apply(self, network: Network, query: Query, noise: Noise) -> Tensor:
        return network(query.at(query.x + self.delta))


@frozen(kw_only=True)
class InputNoise(OnValues):
    """The network sees x_t plus Gaussian noise, drawn for every call."""

    drawn: ClassVar[Literal["run", "sample", "call"]] = "call"

    std: float = option(0.1, "The standard deviation.", least=0, shown=True)

    @property
    def size(self) -> float:
        return self.std

    def apply(self, network: Network, query: Query, noise: Noise) -> Tensor:
        return network(query.at(query.x.add(noise.normal(query.x.shape[1:]), alpha=self.std)))


@frozen(kw_only=True)
class OnConditions(ErrorModel):
    def check(self, model: Model) -> None:
        if len(model.space.classes) < 2:
            raise BadInput("it corrupts the class, and this model has fewer than two")


@frozen(kw_only=True)
class ConditionNoise(OnConditions):
    """Gaussian noise on the one-hot condition, drawn for every call. The unconditional branch has none to corrupt."""

    drawn: ClassVar[Literal["run", "sample", "call"]] = "call"

    std: float = option(0.3, "The standard deviation, where the true class is 1 and the others 0.", least=0, shown=True)

    @property
    def size(self) -> float:
        return self.std

    def apply(self, network: Network, query: Query, noise: Noise) -> Tensor:
        return network(query.given(query.y + self.std * noise.normal(query.y.shape[1:]) * query.conditional(query.y)))


@frozen(kw_only=True)
class LabelFlip(OnConditions):
    """Some samples are given another class, drawn once a sample."""

    drawn: ClassVar[Literal["run", "sample", "call"]] = "sample"

    rate: float = option(0.2, "The share of samples hit.", least=0, most=1, shown=True)

    def apply(self, network: Network, query: Query, noise: Noise) -> Tensor:
        classes, (hit, which) = query.y.shape[1], noise.uniform((2,)).unbind(1)
        shift = (hit < self.rate) * (1 + (which * (classes - 1)).long())
        source = (torch.arange(classes, device=shift.device) - shift[:, None]) % classes
        return network(query.given(query.y.gather(1, source)))
