"""Repairs of format 2, which had a field for each part, and whose canaries were calls of the user's own requests."""

from collections.abc import Sequence
from typing import Any

import torch
from attrs import evolve

from rcdm.base.trees import Tree, map_tensors
from rcdm.core.program import Program
from rcdm.repairs.canaries import Canary
from rcdm.repairs.synthetic import noise_like, synthetic_condition

_TAG = "rcdm part"
_WEIGHTS = "altered weights"


def migrated(tagged: Tree) -> dict[str, Any]:
    """The tree that format 3 has for the same repair."""
    old = _untagged(tagged)
    learned = {"refiner": old.pop("refiner"), "repeat_below": old.pop("repeat_below"), "strength": 1.0}
    parts = {
        "low-rank": old.pop("inside"),
        "inputs": old.pop("rewording"),
        "affine": old.pop("affine"),
        "cache": old.pop("catch_up"),
        "refiner": learned if learned["refiner"] or learned["repeat_below"] else None,
    }
    parts = {name: data for name, data in parts.items() if data}
    for_weights = list(parts) == ["low-rank"] or (bool(old["found"]) and all(_WEIGHTS in x for x in old["found"]))
    return old | {
        "sketch": _without_split_embedding(old["sketch"]),
        "parts": [{"part": {"name": name}, "data": data} for name, data in parts.items()],
        "healthy_sketch": None,
        "for_weights": for_weights and bool(old["sketch"]["names"]),
        "canaries": [canary | {"of_a_request": isinstance(canary["y"], dict)} for canary in old["canaries"]],
    }


def _without_split_embedding(sketch: dict[str, Any]) -> dict[str, Any]:
    """A class embedding with a null class used to be held in two pieces, so its sampled places are others now."""
    split = [name.removesuffix("null") for name in sketch["names"] if name.endswith("class_embedding.null")]
    rows = [row for row, name in enumerate(sketch["names"]) if not name.startswith(tuple(split))]
    return {"names": [sketch["names"][row] for row in rows], "values": sketch["values"][rows]}


def _untagged(value: Tree) -> Tree:
    if isinstance(value, dict):
        return {key: _untagged(item) for key, item in value.items() if key != _TAG}
    return type(value)(map(_untagged, value)) if type(value) in (list, tuple) else value


def outline(canary: Canary) -> Canary:
    """A canary without its request. With no network to ask, only the mean of each of its answers can be kept."""
    expected, healthy = map_tensors(torch.mean, (canary.expected, canary.healthy))
    x, y = noise_like(canary.x), synthetic_condition(canary.y)
    return evolve(canary, x=x, y=y, expected=expected, healthy=healthy, of_a_request=False)


def is_outline(canary: Canary) -> bool:
    return not canary.expected.ndim


@torch.no_grad()
def outlines_fit(outlines: Sequence[Canary], program: Program) -> bool:
    """Whether the means are clearly the degraded network's, and not the healthy one's. Only an offset shows so."""
    if any(canary.healthy is None for canary in outlines):
        return False
    off = sum(float(program.ask(canary.query(program)).mean().cpu() - canary.expected) for canary in outlines)
    fault = sum(float(canary.expected - canary.healthy) for canary in outlines if canary.healthy is not None)
    return abs(off) < abs(fault) / 3
