"""The `Sampler` interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from attrs import frozen
from torch import Tensor, nn

from rcdm.base import limits
from rcdm.base.noise import Noise
from rcdm.config.options import Component, option
from rcdm.core.controller import Decision
from rcdm.core.model import Model
from rcdm.core.process.base import Estimate, Process


@frozen(eq=False)
class Move:
    """One step to make, from `x` at time `t` to the earlier time `s`.

    `probe(x, t)` gives another guided estimate, without advancing the controller.
    """

    process: Process
    x: Tensor
    estimate: Estimate
    t: float
    s: float
    noise: Noise
    probe: Callable[[Tensor, float], Estimate]

    def correct(self, sigma: float = 0.0, estimate: Estimate | None = None) -> Tensor:
        """x_s by the process's correction, with a share σ̃² of fresh noise."""
        return self.process.correct(estimate or self.estimate, self.x, self.t, self.s, sigma, self.noise)


@frozen(eq=False)
class Step:
    """One step's record: from `x_t`, the controller's decision and the estimate, to `x` at time `s`."""

    t: float
    s: float
    x_t: Tensor
    decision: Decision
    estimate: Estimate
    x: Tensor


Denoiser = Callable[[Tensor, float], Tensor]
"""x̂0 for x at time t, under faults and guidance. It serves one run, and each call advances the controller."""


@frozen(eq=False)
class Trials:
    """What a sampler may be fitted on: the generation's network and controller, from noise that no sample has.

    `start(indices)` begins a run, and gives its x_1 and labels. `identity()` is JSON that changes with the
    weights, the faults and the controller. `from_noise` says that the controller's first call must be at t = 1.
    `healthy` is the same on the network that this one was made from, where the samples should come near that one's.
    """

    process: Process
    module: nn.Module
    start: Callable[[range], tuple[Tensor, Tensor, Denoiser]]
    identity: Callable[[], Any]
    from_noise: bool
    healthy: "Trials | None" = None


@frozen(kw_only=True)
class Sampler(Component, ABC):
    """The rule that turns an estimate into the next state."""

    kind: ClassVar[str] = "sampler"

    steps: int = option(20, "Steps from t = 1 to t = 0.", least=1, most=limits.STEPS, shown=True)

    @property
    def calls(self) -> int:
        """Estimates needed for one sample, for predicting a run's length."""
        return self.steps

    def calibration_calls(self, model: Model) -> int:
        """Estimates needed by `fit`, once."""
        return 0

    def check(self, model: Model) -> None:
        """Raise `BadInput` if the rule has no meaning for this model."""

    def grid(self, process: Process) -> list[float]:
        """The times of the steps, and then 0."""
        return process.grid(self.steps)

    def fit(self, trials: Trials) -> "Sampler":
        """The sampler to use, once a generation, after the controller has calibrated."""
        return self

    def begin(self, prior: Tensor, labels: Tensor) -> tuple[Tensor, Any]:
        """x at the grid's first time, and the first step's memory. `labels` has each row's class or prompt, or −1."""
        return prior, None

    @abstractmethod
    def step(self, move: Move, memory: Any) -> tuple[Tensor, Any]:
        """x_s, and the memory to be handed to the next step."""
