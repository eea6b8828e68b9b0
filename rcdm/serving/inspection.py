"""Looking at a network, to decide how much of a repair it may be served with."""

from collections.abc import Callable, Iterable, Mapping
from typing import Literal

import torch
from attrs import Factory, evolve, frozen

from rcdm.base.exceptions import BadInput
from rcdm.core.program import Program
from rcdm.core.sketch import stored_bytes
from rcdm.diagnosis.probing import roundoff
from rcdm.diagnosis.symptoms import Symptom
from rcdm.repairs import format2
from rcdm.repairs.applying import Applied
from rcdm.repairs.recognising import Recognition, recognised
from rcdm.repairs.repair import Repair

Reach = Literal["all", "layers", "none"]

_UNCHECKABLE = (
    "it was saved again from format 2 without its network, and what is left of its checks does not show this to be "
    "that network. Attach the original file, and save the attachment's `repair`"
)


@frozen
class _Trouble(Symptom):
    """A change that shows otherwise than in an answer."""

    def __str__(self) -> str:
        return self.detail


@frozen(eq=False)
class Inspection:
    """`reach` says which parts may be applied. `alarms` are by canary, and `trouble` is anything else that is wrong.

    The network is `as_fitted` if it has no adapter, and has been neither cast nor quantised again.
    """

    reach: Reach = "all"
    alarms: Mapping[int, Symptom] = Factory(dict)
    trouble: str = ""
    as_fitted: bool = True

    @property
    def is_quiet(self) -> bool:
        return not (self.alarms or self.trouble)

    @property
    def symptoms(self) -> list[Symptom]:
        return [*self.alarms.values(), *[_Trouble("changed", detail=self.trouble)] * bool(self.trouble)]


def is_told_by_its_weights(repair: Repair) -> bool:
    """Whether the weights alone decide if the repair applies. Canaries then only bring news of some other fault."""
    in_layers = all(fitted.part.stage == "layers" for fitted in repair.parts)
    return repair.for_weights and in_layers and repair.healthy_sketch is not None


@torch.inference_mode(False)
@torch.no_grad()
def inspect(
    repair: Repair,
    program: Program,
    prepared: Callable[[], Applied],
    turns: Iterable[int],
    last: Inspection | None = None,
) -> Inspection:
    """Read the weights, and ask the canaries whose `turns` it is.

    The parts are `prepared` only for weights that fit. `last` is None before the first request.
    """
    weights, module = Recognition(), program.module
    if repair.sketch.names and module is not None:
        weights = recognised(module, repair.sketch, repair.healthy_sketch, in_use=bool(last and last.reach != "none"))
    if weights.lost:
        return Inspection("none", trouble=weights.lost)
    try:
        parts = prepared()
    except BadInput as refusal:
        return Inspection("none", trouble=str(refusal))
    resized = module is not None and repair.network_bytes not in (0, stored_bytes(module))
    found = Inspection(as_fitted=not (weights.adapted or resized or program.precision_now != repair.precision))
    try:
        # An adapter changes every answer, and does not change what the weights lack.
        if found.as_fitted or not repair.for_weights:
            found = _asked(repair, program, found, turns, last)
        if found.reach != "none" and parts.problem() and (problem := _problem_in_use(repair, parts)):
            return evolve(found, reach="none", trouble=problem)
    except Exception as error:  # a check must not end a request, and an adapter may want further arguments
        if not (repair.for_weights and not found.as_fitted):
            return evolve(found, reach="none", trouble=f"the network fails on the repair's questions ({error!r})")
    return found


def _asked(
    repair: Repair, program: Program, found: Inspection, turns: Iterable[int], last: Inspection | None
) -> Inspection:
    canaries, unit = repair.canaries, roundoff(repair.precision)
    if any(map(format2.is_outline, canaries)):
        fits = repair.for_weights or not repair.parts or format2.outlines_fit(canaries, program)
        return found if fits else evolve(found, reach="none", trouble=_UNCHECKABLE)
    alarms = dict(last.alarms if last else {})
    # Those that were alarmed come first, and all the rest are asked before the repair comes back.
    for index in dict.fromkeys([*alarms, *(range(len(canaries)) if alarms else turns)]):
        if alarm := canaries[index].alarm(program, unit, confirm=index not in alarms):
            alarms = {index: alarm}
            break
    else:
        return found
    stages = {fitted.part.stage == "layers" for fitted in repair.parts}
    if alarms[index].kind == "ended" or not (repair.sees_the_damage and True in stages):
        return evolve(found, reach="none", alarms=alarms)
    return evolve(found, reach="layers" if False in stages else "all", alarms=alarms)


def _problem_in_use(repair: Repair, parts: Applied) -> str | None:
    """A part judges by the calls that it has seen. It may have seen none, or only calls that a cache cut short."""
    for canaries in (repair.canaries[:1], repair.canaries):
        for canary in canaries:
            parts.program.ask(canary.query(parts.program))
        if not (problem := parts.problem()):
            break
    return problem
