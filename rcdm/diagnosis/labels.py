"""Classes that reach the network under another number."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from rcdm.core.query import Network
from rcdm.diagnosis.probing import Observation
from rcdm.diagnosis.statistics import row_rms

_MOST_CLASSES = 1000  # each probe is asked under every class
_ROWS_AT_ONCE = 64
_CLEARLY_NEARER = 0.5
_ROWS_TO_CHECK = 8


def _telling_rows(observations: Sequence[Observation]) -> list[Observation]:
    """One conditional row of each class, all at the time where the answers are furthest off. The worst comes first."""
    usable = [seen for seen in observations if isinstance(seen.query.y, Tensor) and seen.given.any()]
    usable = [seen for seen in usable if 1 < seen.query.y.shape[1] <= _MOST_CLASSES and seen.answer.isfinite().all()]
    if not usable:
        return []
    t = max(usable, key=lambda seen: float(row_rms(seen.error).max())).query.t
    rows = [seen[i : i + 1] for seen in usable if seen.query.t == t for i in seen.given.nonzero()[:, 0].tolist()]
    return sorted(rows, key=lambda row: -float(row_rms(row.error)))


def _under_every_class(network: Network, row: Observation) -> Tensor:
    chunks = torch.eye(row.query.y.shape[1], device=row.healthy.device).split(_ROWS_AT_ONCE)
    return torch.cat([network(row.query[y.new_zeros(len(y), dtype=torch.long)].given(y)) for y in chunks])


def class_order(network: Network, observations: Sequence[Observation]) -> tuple[int, ...]:
    """For each class, the number to give in its place; or nothing, if no reordering explains the answers."""
    found: dict[int, int] = {}
    rows = _telling_rows(observations)
    for row in rows:
        label = int(row.query.y.argmax())
        if label not in found:
            errors = row_rms(_under_every_class(network, row) - row.healthy)
            found[label] = int(errors.argmin()) if errors.min() < _CLEARLY_NEARER * errors[label] else label
            if row is rows[0] and found[label] == label:
                return ()
    fitting = (order for order in _orders(found, rows[0].query.y.shape[1]) if _agrees(order, found)) if rows else ()
    return next(iter(fitting), ())


def _agrees(order: tuple[int, ...], found: dict[int, int]) -> bool:
    return sorted(order) == list(range(len(order))) and all(order[label] == given for label, given in found.items())


def _orders(found: dict[int, int], classes: int) -> Iterator[tuple[int, ...]]:
    """Ways to fill in the classes that were not probed: a rotation, a reversal, sorting as text, or a few swaps."""
    (label, given), everyone = next(iter(found.items())), range(classes)
    as_text = sorted(everyone, key=str)
    yield tuple((c + given - label) % classes for c in everyone)
    yield from (tuple(reversed(everyone)), tuple(as_text), tuple(map(as_text.index, everyone)))
    swapped = {given: label for label, given in found.items()} | found
    yield tuple(swapped.get(c, c) for c in everyone)


def has_wrong_labels(network: Network, observations: Sequence[Observation]) -> bool:
    """Whether some answers are the intact network's answers for another class than the one asked for."""
    for row in _telling_rows(observations)[:_ROWS_TO_CHECK]:
        if row.matches:
            break
        answers = _under_every_class(network, row)
        nearest = (row_rms(answers - target).min() for target in (row.answer, row.healthy))
        if all(error <= row.rounding for error in nearest):
            return True
    return False
