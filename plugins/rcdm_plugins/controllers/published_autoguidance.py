"""Autoguidance, as a baseline."""

import copy

from attrs import frozen
from torch import nn

from rcdm import (
    BadInput,
    Briefing,
    Decision,
    GuidanceController,
    Knowledge,
    Network,
    Noise,
    Program,
    Query,
    Setting,
    Source,
    load,
    mix,
    option,
)
from rcdm.toolkit import plain


@frozen(kw_only=True)
class Autoguidance(GuidanceController):
    """Guidance away from a worse version of the network, under the same condition (Karras et al., 2024).

    The paper's worse version is smaller and less trained: name one as `weak`. Without it, the network is made worse by
    dropout, as in diffusers' guider, but of one fixed set of weights, so that a sample can be made again.
    """

    w: float = option(1.0, "The guidance weight.", least=-1, shown=True, search=(0.05, 10))
    weak: Source | None = option(None, "A checkpoint of a worse network for the same data and process.")
    dropout: float = option(
        0.02, "Without `weak`, the share of weights dropped.", above=0, most=0.9, search=(1e-3, 0.3)
    )

    @property
    def knows(self) -> frozenset[Knowledge]:
        return frozenset({"own weights"})

    @property
    def guides(self) -> bool:
        return False

    @property
    def improves_healthy(self) -> bool:
        return self.w != 0

    def start(self, network: Network, briefing: Briefing) -> Program:
        program = briefing.program
        if program is None or program.module is None:
            raise BadInput("autoguidance needs the network's module, to run a worse version in its place")
        if self.weak is None:
            return program.using(_dropped(program.module, self.dropout))
        weak = load(self.weak)
        if Setting.of(weak.process).options != Setting.of(briefing.process).options:
            raise BadInput(f"weak: {self.weak} has other data or another process than the network that it is to guide")
        return program.using(weak.to(briefing.device).module)

    def refresh(self, briefing: Briefing, state: Program) -> Program:
        """A fault that has begun or ended since the start does so in the worse version too."""
        assert briefing.program and state.module
        return briefing.program.using(state.module)

    def control(self, network: Network, query: Query, state: Program) -> Decision:
        prediction = network(query)
        return Decision(mix(prediction, state.ask(query), self.w) if self.w else prediction, self.w, state)


def _dropped(module: nn.Module, share: float) -> nn.Module:
    """A copy with that share of each matrix and kernel set to zero, and the rest scaled up to match."""
    replaced = {}
    for index, weight in enumerate(module.parameters()):
        if weight.ndim > 1:
            kept = Noise.seeded(0, 1).fork("autoguidance", index).uniform(weight.shape)[0].to(weight.device) >= share
            replaced[id(weight)] = nn.Parameter((plain(weight) * kept / (1 - share)).to(weight.dtype), False)
    return copy.deepcopy(module, replaced)
