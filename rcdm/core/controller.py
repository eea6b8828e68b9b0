"""The `GuidanceController` interface."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal

import torch
from attrs import Factory, frozen
from torch import Tensor

from rcdm.base.exceptions import BadInput
from rcdm.config.options import Component, component, option
from rcdm.core.data import Summary
from rcdm.core.model import Model
from rcdm.core.process.base import Process
from rcdm.core.program import Program
from rcdm.core.query import Network, Query, per_sample
from rcdm.core.signature import Signature

Knowledge = Literal["fault size", "data", "signature", "own weights", "healthy weights"]


@frozen(eq=False)
class Briefing:
    """All that a controller is told. Whatever may be None is None unless it is declared in `knows` and exists.

    `program` runs the faulty network on probes, for a controller that knows a signature or any weights. Its `module` is
    the faulty one, and is None unless weights are known. `healthy` runs the healthy network.
    """

    process: Process
    times: tuple[float, ...]
    device: torch.device
    fault_size: float | None = None
    data: Summary | None = None
    signature: Signature | None = None
    program: Program | None = None
    healthy: Program | None = None

    @property
    def known(self) -> list[Knowledge]:
        told: dict[Knowledge, object] = {
            "fault size": self.fault_size,
            "data": self.data,
            "signature": self.signature,
            "own weights": self.program.module if self.program and not self.healthy else None,
            "healthy weights": self.healthy,
        }
        return [name for name, value in told.items() if value is not None]


@frozen(eq=False)
class Decision:
    """The prediction to step with, the guidance weight behind it, and the state for the next step.

    `delta` is the controller's estimate of the fixed error at this step, if it makes one. Like `w`, it is a number
    or `(B,)`.
    """

    prediction: Tensor
    w: Tensor | float = 0.0
    state: Any = None
    delta: Tensor | float | None = None


@frozen(kw_only=True)
class GuidanceController(Component, ABC):
    """Decides, at each step, which network calls to make and how to combine them.

    It sees only the faulty network. Anything that changes goes in the state, one row for each sample.
    """

    kind: ClassVar[str] = "controller"

    @property
    def knows(self) -> frozenset[Knowledge]:
        """What the briefing is to hold. The report shows it."""
        return frozenset()

    @property
    def guides(self) -> bool:
        """Whether it calls the unconditional branch."""
        return True

    @property
    def improves_healthy(self) -> bool:
        """Whether it may improve a healthy network too. A study does not count that gain as recovery."""
        return self.guides

    def check(self, model: Model) -> None:
        """Raise `BadInput` if the controller has no meaning for this model, which comes without its weights."""
        if self.guides and not model.guidable:
            reason = "was trained with no unconditional branch" if model.space.classes else "has no classes"
            raise BadInput(f"guidance needs a conditional and an unconditional branch, and this network {reason}")

    def calibration_rows(self, model: Model) -> float:
        """About how many network rows `start` takes, for predicting a run's length."""
        return 0.0

    def start(self, network: Network, briefing: Briefing) -> Any:
        """Calibrate, once a run, and return the state that every batch starts from."""
        return None

    def refresh(self, briefing: Briefing, state: Any) -> Any:
        """The state for the samples to come. It is asked for every few hundred network calls, between batches."""
        return state

    def process(self, given: Process, state: Any) -> Process:
        """The process to sample with, for a controller that has found the given one's settings to be wrong."""
        return given

    @abstractmethod
    def control(self, network: Network, query: Query, state: Any) -> Decision:
        """One step. Return a new state; never change the one given."""


@frozen(kw_only=True)
class Corrector(GuidanceController):
    """Repairs the network's answers, then leaves guidance to any other controller. Write `repair`."""

    uses: ClassVar[frozenset[Knowledge]] = frozenset()
    from_noise: ClassVar[bool] = False
    """Whether its first query must be pure noise. A run that starts later, as img2img does, then shows it one."""

    guidance: GuidanceController = option(
        Factory(lambda: component("controller", "constant")), "The controller that guides the repaired network."
    )

    @property
    def knows(self) -> frozenset[Knowledge]:
        return self.uses | self.guidance.knows

    @property
    def guides(self) -> bool:
        return self.guidance.guides

    @property
    def improves_healthy(self) -> bool:
        return self.guidance.improves_healthy

    def check(self, model: Model) -> None:
        self.guidance.check(model)

    def calibrate(self, network: Network, briefing: Briefing) -> Any:
        """The first `plan` that `repair` is given."""
        return None

    @abstractmethod
    def repair(self, network: Network, query: Query, plan: Any) -> tuple[Tensor, Any]:
        """The repaired prediction for every row of `query`, and the plan for the next call."""

    def follow(self, briefing: Briefing, plan: Any) -> Any:
        """The plan for the samples to come, for a corrector that watches whether the fault has changed."""
        return plan

    def refresh(self, briefing: Briefing, state: tuple[Any, Any]) -> tuple[Any, Any]:
        return self.follow(briefing, state[0]), self.guidance.refresh(briefing, state[1])

    def delta(self, query: Query, plan: Any) -> Tensor | float | None:
        """The fixed error that the plan removes from this query."""
        return None

    def start(self, network: Network, briefing: Briefing) -> tuple[Any, Any]:
        plan = self.calibrate(network, briefing)
        return plan, self.guidance.start(lambda query: self.repair(network, query, plan)[0], briefing)

    def control(self, network: Network, query: Query, state: tuple[Any, Any]) -> Decision:
        plan, inner = state

        def repaired(asked: Query) -> Tensor:
            nonlocal plan
            prediction, plan = self.repair(network, asked, plan)
            return prediction

        decision = self.guidance.control(repaired, query, inner)
        return Decision(decision.prediction, decision.w, (plan, decision.state), self.delta(query, plan))


def starts_from_noise(controller: GuidanceController) -> bool:
    """Whether this controller, or one that it leaves guidance to, needs its first query to be pure noise."""
    return isinstance(controller, Corrector) and (controller.from_noise or starts_from_noise(controller.guidance))


def branches(network: Network, query: Query) -> tuple[Tensor, Tensor]:
    """The conditional and unconditional predictions, from one call."""
    conditional, unconditional = network(query.paired()).chunk(2)
    return conditional, unconditional


def mix(conditional: Tensor, unconditional: Tensor, w: Tensor | float) -> Tensor:
    """(1 + w)·conditional − w·unconditional. The guidance scale of diffusers is 1 + w."""
    return conditional + (per_sample(w, conditional) if isinstance(w, Tensor) else w) * (conditional - unconditional)


def guide(network: Network, query: Query, w: Tensor | float) -> Tensor:
    """The guided prediction. At w = 0 the unconditional branch is not called."""
    return mix(*branches(network, query), w) if isinstance(w, Tensor) or w != 0 else network(query)
