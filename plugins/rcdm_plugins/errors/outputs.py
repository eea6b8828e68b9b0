"""Faults in the prediction."""

import math
from typing import ClassVar, Literal

from attrs import frozen
from torch import Tensor

from rcdm import ErrorModel, Noise, OutputFault, Query, option


@frozen(kw_only=True)
class NoError(ErrorModel):
    """The healthy network."""

    @property
    def size(self) -> float:
        return 0.0


@frozen(kw_only=True)
class Fixed(OutputFault):
    """The paper's fixed error: Δ is added to every element. On logits it rises from 0 to Δ along the vocabulary."""

    delta: float = option(0.3, "Δ.", shown=True)

    @property
    def size(self) -> float:
        return self.delta

    def corrupt(self, prediction: Tensor, query: Query, noise: Noise) -> Tensor:
        return prediction + self.delta * query.process.unit_bias(prediction)


@frozen(kw_only=True)
class Additive(OutputFault):
    std: float = option(0.1, "The standard deviation.", least=0, shown=True)

    @property
    def size(self) -> float:
        return self.std

    def corrupt(self, prediction: Tensor, query: Query, noise: Noise) -> Tensor:
        return prediction.add(noise.normal(prediction.shape[1:]), alpha=self.std)


@frozen(kw_only=True)
class Random(Additive):
    """Gaussian noise, drawn for every element of every call."""

    drawn: ClassVar[Literal["run", "sample", "call"]] = "call"


@frozen(kw_only=True)
class Pattern(Additive):
    """A Gaussian offset for each element, drawn once a run."""


@frozen(kw_only=True)
class Drift(OutputFault):
    """A fixed error that changes with time: amplitude·sin(frequency·t + phase)."""

    amplitude: float = option(0.3, "The largest error.", shown=True)
    frequency: float = option(1000 / 150, "Radians from t = 0 to 1. The default is sin(timestep / 150) at T = 1000.")
    phase: float = option(0.0, "Radians at t = 0.")

    @property
    def size(self) -> float:
        return self.amplitude

    def corrupt(self, prediction: Tensor, query: Query, noise: Noise) -> Tensor:
        delta = self.amplitude * math.sin(self.frequency * query.t + self.phase)
        return prediction + delta * query.process.unit_bias(prediction)


@frozen(kw_only=True)
class Gain(OutputFault):
    """The prediction is multiplied by a factor."""

    factor: float = option(1.1, "1 is healthy.", shown=True)

    @property
    def size(self) -> float:
        return self.factor - 1

    def corrupt(self, prediction: Tensor, query: Query, noise: Noise) -> Tensor:
        return self.factor * prediction
