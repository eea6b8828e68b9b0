"""Spending one budget over many layers, whether it buys ranks, bits or time."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TypeVar

Key = TypeVar("Key")
Offer = tuple[float, float]
"""A cost, and the harm that is left at that cost."""


def spend(offers: Mapping[Key, Sequence[Offer]], budget: float) -> dict[Key, int]:
    """The place of one offer for each key, with about the least harm that the budget allows.

    Each starts from its cheapest offer, even if that is too much. Then each step buys whatever saves the most for
    its cost, and what is left over goes to the offers that still fit.
    """
    paths = {key: _best_buys(own) for key, own in offers.items()}
    chosen = {key: path[0] for key, path in paths.items()}
    left = budget - sum(offers[key][place][0] for key, place in chosen.items())
    steps = [(_rate(offers[key][a], offers[key][b]), key, a, b) for key in paths for a, b in pairwise(paths[key])]
    for _, key, a, b in sorted(steps, key=lambda step: -step[0]):
        if chosen[key] == a and (extra := offers[key][b][0] - offers[key][a][0]) <= left:
            chosen[key], left = b, left - extra
    while True:
        savings = [
            (now[1] - harm, cost - now[0], key, place)
            for key, now in ((key, offers[key][place]) for key, place in chosen.items())
            for place, (cost, harm) in enumerate(offers[key])
            if harm < now[1] and cost - now[0] <= left
        ]
        if not savings:
            return chosen
        _, extra, key, place = max(savings, key=lambda saving: saving[0])
        chosen[key], left = place, left - extra


def totals(offers: Mapping[Key, Sequence[Offer]], chosen: Mapping[Key, int]) -> Offer:
    costs, harms = zip((0, 0), *(offers[key][place] for key, place in chosen.items()), strict=True)
    return sum(costs), sum(harms)


def _rate(before: Offer, after: Offer) -> float:
    return (before[1] - after[1]) / (after[0] - before[0])


def _best_buys(offers: Sequence[Offer]) -> list[int]:
    """The places of the offers on the lower convex hull, from the cheapest."""
    hull: list[int] = []
    for place in sorted(range(len(offers)), key=offers.__getitem__):
        offer = offers[place]
        if hull and not offer[1] < offers[hull[-1]][1]:
            continue
        while len(hull) > 1 and _rate(offers[hull[-2]], offers[hull[-1]]) < _rate(offers[hull[-1]], offer):
            hull.pop()
        hull.append(place)
    return hull
