"""A disturbance observer."""

from typing import ClassVar

import torch
from attrs import evolve, frozen
from torch import Tensor

from rcdm import Briefing, Corrector, Knowledge, Model, Network, Query, Summary, per_sample
from rcdm.toolkit import blind_offset
from rcdm_plugins.controllers.requirements import require_gaussian


@frozen(eq=False)
class OffsetEstimate:
    data: Summary | None
    offsets: Tensor | None = None


@frozen(kw_only=True)
class Observer(Corrector):
    """Reads each sample's fixed error off its first step, where ε is known, and subtracts it from then on.

    It makes no calls of its own. It is wrong for an error that changes with time.
    """

    uses: ClassVar[frozenset[Knowledge]] = frozenset({"data"})
    from_noise: ClassVar[bool] = True

    def check(self, model: Model) -> None:
        require_gaussian(model)
        super().check(model)

    def calibrate(self, network: Network, briefing: Briefing) -> OffsetEstimate:
        return OffsetEstimate(briefing.data)

    def repair(self, network: Network, query: Query, plan: OffsetEstimate) -> tuple[Tensor, OffsetEstimate]:
        prediction = network(query)
        if plan.offsets is None:
            plan = evolve(plan, offsets=blind_offset(prediction, query, plan.data))
        return prediction - per_sample(self.delta(query, plan), prediction), plan

    def delta(self, query: Query, plan: OffsetEstimate) -> Tensor:
        offsets, rows = plan.offsets, len(query.x)
        assert offsets is not None
        # A branch that the first step did not call is taken to share the other's error.
        return offsets[:rows] if rows <= len(offsets) else torch.tile(offsets, (rows // len(offsets),))
