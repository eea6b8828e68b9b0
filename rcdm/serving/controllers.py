"""Repairs as controllers, so that they can be used wherever a controller can."""

from typing import Any, ClassVar

from attrs import frozen
from torch import Tensor

from rcdm.config.options import runtime
from rcdm.core.controller import Briefing, Corrector, Knowledge
from rcdm.core.model import Model
from rcdm.core.process.base import Process
from rcdm.core.query import Network, Query
from rcdm.repairs.repair import Repair
from rcdm.serving.service import Service

_ROWS_FOR_AN_EXACT_REPAIR = 600


@frozen(kw_only=True)
class Repairer(Corrector):
    """Serves the repair that `fit` gives, and fits again whenever the network has changed. Write `fit`."""

    def fit(self, briefing: Briefing) -> Repair:
        raise NotImplementedError

    def calibration_rows(self, model: Model) -> float:
        """For an exact repair. One that must be learned takes several times as many."""
        return _ROWS_FOR_AN_EXACT_REPAIR + self.guidance.calibration_rows(model)

    def calibrate(self, network: Network, briefing: Briefing) -> Service:
        assert briefing.program is not None
        return Service(self.fit(briefing), briefing.program, watching=False)

    def follow(self, briefing: Briefing, plan: Service) -> Service:
        assert briefing.program is not None
        if plan.recheck(briefing.program):
            return plan
        plan.close()
        return self.calibrate(briefing.program.ask, briefing)

    def process(self, given: Process, state: tuple[Service, Any]) -> Process:
        return state[0].repair.process(given)

    def repair(self, network: Network, query: Query, plan: Service) -> tuple[Tensor, Service]:
        return plan(network, query), plan

    def delta(self, query: Query, plan: Service) -> float:
        return plan.delta(query.t)


@frozen(kw_only=True)
class Fitted(Repairer):
    """Serves a repair that was fitted beforehand, for as long as it fits."""

    uses: ClassVar[frozenset[Knowledge]] = frozenset({"own weights"})

    fitted: Repair | None = runtime(None)

    def fit(self, briefing: Briefing) -> Repair:
        assert self.fitted is not None
        return self.fitted

    def follow(self, briefing: Briefing, plan: Service) -> Service:
        assert briefing.program is not None
        plan.recheck(briefing.program)
        return plan
