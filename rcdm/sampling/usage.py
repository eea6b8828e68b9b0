"""How a user samples from a Model, which is what signatures, repairs and compression then learn from."""

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import frozen

from rcdm.base.exceptions import BadInput, suggest
from rcdm.config.options import component, with_options
from rcdm.core.controller import Corrector, GuidanceController
from rcdm.core.model import Model
from rcdm.core.sampler import Sampler
from rcdm.registry import get_sampler

Calls = Sequence[dict[str, Any]] | None

_KEYS = ("sampler", "steps", "w")


@frozen(eq=False)
class Usage:
    """A sampler, and the guidance weight. Whatever the user has not stated is None."""

    sampler: Sampler
    steps: int | None
    w: float | None


def usages_of(model: Model, calls: Calls) -> tuple[Usage, ...]:
    """Check a Model's `calls`, each of which may give a `sampler`, its `steps` and a guidance weight `w`."""
    if calls is None:
        return ()
    if isinstance(calls, Mapping | str) or not calls or not all(isinstance(call, Mapping) for call in calls):
        raise BadInput("for a Model, `calls` is a list such as [{'sampler': 'ddim', 'steps': 8, 'w': 2.0}]")
    return tuple(_usage(model, {key: x for key, x in call.items() if x is not None}) for call in calls)


def _usage(model: Model, call: dict[str, Any]) -> Usage:
    for key in call.keys() - _KEYS:
        raise BadInput(f"the calls of a Model take `sampler`, `steps` and `w`, not {key!r}; {suggest(key, _KEYS)}")
    default = model.process.default_sampler
    sampler = component("sampler", call.get("sampler", default), default, "calls.sampler")
    sampler = with_options(sampler, {"steps": call["steps"]} if "steps" in call else {}, "calls")
    sampler.check(model)
    if type(sampler).fit is not Sampler.fit:  # its rule would belong to one of the two networks
        sampler = get_sampler(default, steps=sampler.steps)
    guidance = component("controller", {"name": "constant", "w": call.get("w", 0.0)}, path="calls")
    guidance.check(model)
    return Usage(sampler, sampler.steps if call.keys() - {"w"} else None, guidance.w if "w" in call else None)


def calls_of(model: Model, sampler: Sampler, controller: GuidanceController) -> Calls:
    """The `calls` that a recipe's sampler and controller stand for, or None if both are the defaults.

    A pipeline keeps the steps that its predictor was given.
    """
    while isinstance(controller, Corrector):
        controller = controller.guidance
    call = {"w": w} if isinstance(w := getattr(controller, "w", 0), int | float) and w else {}
    own_steps = model.pipeline and getattr(model.predictor, "steps", None)
    chosen = sampler != get_sampler(model.process.default_sampler) and not own_steps
    return [call | ({"sampler": sampler} if chosen else {})] if call or chosen else None
