"""The part that works inside the network."""

from contextlib import closing
from typing import ClassVar

import attrs
from attrs import frozen
from torch import Tensor

from rcdm import Network, Program, Query
from rcdm.parts import Evidence, Inside, RepairPart, Stage, Tree, fit_inside, observe, spread_over_run
from rcdm.toolkit import map_tensors
from rcdm_plugins.repairs.patching import Patched

_HALF_RANGE = (1e-4, 1e4)
_TRACED_TIMES = 4


@frozen(eq=False)
class _Plan:
    """`running` names the layers that ran in every call of their network, when the repair was fitted."""

    patched: Patched
    running: list[str]


@frozen(kw_only=True)
class LowRank(RepairPart):
    """Adds a low-rank term and a bias to each damaged layer, and restores the small ones whole."""

    stage: ClassVar[Stage] = "layers"

    def fit(self, evidence: Evidence) -> Tree | None:
        if evidence.comparison is None or evidence.calibration is None:
            return None
        inside = fit_inside(evidence.comparison, evidence.calibration, evidence.bias)
        if inside is None:
            return None
        data = attrs.asdict(inside)
        return data | {"patches": map_tensors(_in_16_bits, data["patches"]), "running": _running(inside, evidence)}

    def sentence(self, data: Tree) -> str:
        layers = len(data["patches"]) + len(data["kept"])
        return f"adds small terms inside {layers} layer{'s' * (layers != 1)}"

    def prepare(self, data: Tree, program: Program) -> _Plan:
        return _Plan(Patched(Inside.read(data), program), data.get("running", []))

    def apply(self, network: Network, query: Query, plan: _Plan) -> Tensor:
        return plan.patched.around(network, query)

    def problem(self, plan: _Plan) -> str | None:
        ran = plan.patched.take_those_that_ran()
        missed = [name for name in plan.running if name not in ran]
        if ran and not missed:
            return None
        which = f"the layer {missed[0]}" if missed else "any of its layers"
        return f"its terms never run, since the network does not call {which}, as when projections are fused"

    def close(self, plan: _Plan) -> None:
        plan.patched.close()


def _in_16_bits(x: Tensor) -> Tensor:
    return x.half() if x.numel() and _HALF_RANGE[0] < x.abs().max() < _HALF_RANGE[1] else x.bfloat16()


def _running(inside: Inside, evidence: Evidence) -> list[str]:
    """A layer may serve only some calls, as an expert does. Calls that share no layer are of different networks."""
    program, found = evidence.program, list[set[str]]()
    probes = spread_over_run(observe(program, evidence.signature, slice(1), ask=False), _TRACED_TIMES)
    with closing(Patched(inside, program)) as patched:
        for seen in probes:
            patched.around(program.call, seen.query[:1])
            ran = patched.take_those_that_ran()
            found = [names & ran or names for names in found] + [ran] * all(map(ran.isdisjoint, found))
    return sorted(name for names in found for name in names)
