"""A pipeline's network as the module of a Model."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from rcdm.core.condition import Condition, Conditions
from rcdm.pipelines.calling.calls import evaluate, recast
from rcdm.pipelines.calling.layout import Layout
from rcdm.pipelines.calling.networks import execution_device, member, ready


class Prompted(nn.Module):
    """`module(x, t, y)`, where y is a `Condition` or one-hot rows."""

    def __init__(self, network: nn.Module, layout: Layout, condition: Callable[[Tensor], Condition]) -> None:
        super().__init__()
        self.network, self.layout, self.condition = network, layout, condition

    @property
    def execution_device(self) -> torch.device:
        return execution_device(self.network)

    def forward(self, x: Tensor, t: Tensor, y: Conditions) -> Tensor:
        if isinstance(y, Tensor):
            padded = torch.cat([y.new_zeros(len(y), 1), y], 1)  # a row of zeros then has its largest entry first
            y = self.condition(padded.argmax(1).cpu() - 1).to(x.device)
        y, times, pick = recast(y, member(self.network)), t.tolist(), partial(ready, self.network)
        if len(set(times)) == 1:
            return evaluate(pick, self.layout, x, times[0], y)
        rows = (slice(row, row + 1) for row in range(len(x)))
        return torch.cat([evaluate(pick, self.layout, x[row], times[row.start], y[row]) for row in rows])


def network_inside(module: nn.Module) -> nn.Module:
    """The pipeline's network in a Model's module. Anything else is taken to be that network."""
    return next((part.network for part in module.modules() if isinstance(part, Prompted)), module)
