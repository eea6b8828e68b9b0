"""A part of a repair."""

import torch
from attrs import frozen
from torch import Tensor

from rcdm import Network, Query
from rcdm.parts import Evidence, RepairPart, Tree


def powers(prediction: Tensor) -> Tensor:
    return torch.stack([prediction, prediction**3, prediction**5], -1)


@frozen(kw_only=True)
class Expand(RepairPart):
    """Stretches an output that has been squeezed, as by a soft clip."""

    def fit(self, evidence: Evidence) -> Tree | None:
        wrong = [seen for seen in evidence.probes if not seen.matches]
        if not wrong:
            return None
        terms = powers(torch.cat([seen.answer.flatten() for seen in wrong])).cpu().double()
        healthy = torch.cat([seen.healthy.flatten() for seen in wrong]).cpu().double()
        return {"weights": (terms.pinverse() @ healthy).float()} if terms.isfinite().all() else None

    def sentence(self, data: Tree) -> str:
        return "stretches the output along a curve"

    def apply(self, network: Network, query: Query, plan: Tree) -> Tensor:
        return powers(network(query)) @ plan["weights"]
