"""The RCDM paper's controller."""

from typing import Literal

from attrs import frozen
from torch import Tensor

from rcdm import (
    Briefing,
    Decision,
    GaussianProcess,
    GuidanceController,
    Knowledge,
    Model,
    Network,
    Query,
    Summary,
    branches,
    guide,
    mix,
    option,
    theory,
)
from rcdm.toolkit import blind_offset
from rcdm_plugins.controllers.requirements import require_gaussian

State = tuple[Tensor | float | None, Summary | None]


@frozen(kw_only=True)
class Filter(GuidanceController):
    """The paper's filter: guide with w = n·|Δ| / 2c − ½. It drowns the error out, and does not cancel it."""

    n: float = option(theory.N, "The balancing factor.", above=0, search=(10, 500))
    c: float = option(theory.C, "The bound on the healthy network's own error.", above=0)
    delta: float | Literal["estimate"] | None = option(
        None, "Δ, or the observer's estimate. By default the fault's nominal size, or the estimate if it has none."
    )
    base: float = option(0.0, "The least w.", least=-1, search=(0, 3))

    @property
    def knows(self) -> frozenset[Knowledge]:
        return frozenset({"data"} if self.delta == "estimate" else {"fault size"})

    def check(self, model: Model) -> None:
        if self.delta == "estimate":
            require_gaussian(model)
        super().check(model)

    def start(self, network: Network, briefing: Briefing) -> State:
        told = briefing.fault_size if self.delta is None else None if self.delta == "estimate" else self.delta
        return (told if isinstance(briefing.process, GaussianProcess) else told or 0.0), briefing.data

    def control(self, network: Network, query: Query, state: State) -> Decision:
        delta, data = state
        if delta is None:
            conditional, unconditional = branches(network, query)
            delta = blind_offset(conditional, query, data)
            w = theory.filter_weight(delta, self.n, self.c, self.base)
            prediction = mix(conditional, unconditional, w)
        else:
            w = theory.filter_weight(delta, self.n, self.c, self.base)
            prediction = guide(network, query, w)
        return Decision(prediction, w, (delta, data), delta if isinstance(delta, Tensor) else None)
