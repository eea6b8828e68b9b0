"""The range of every channel that goes into or comes out of a layer, and the calls that a network is given."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import torch
from attrs import Factory, frozen
from torch import Tensor, nn

from rcdm.base import console
from rcdm.base.trees import leaves, map_tensors
from rcdm.calibration.trajectories import Calibration
from rcdm.core.query import Query
from rcdm.core.timed_format import CallArguments
from rcdm.core.weights import Layer

_TIMES_A_SAMPLE = 5
_FEWEST_ROWS = 2  # a trace takes an axis of size 1 to be always so
_MOST_CALLS = 4
_LEAST_HEADROOM, _MOST_HEADROOM = 1.1, 3.0
_FEW_VALUES = 1500  # the range of so many is about doubled


@frozen(eq=False)
class Range:
    """The least and the greatest value of each channel. Both include 0, which padding needs.

    `count` values of each were seen.
    """

    low: Tensor
    high: Tensor
    count: int

    @classmethod
    def of(cls, x: Tensor, axis: int, earlier: "Range | None") -> "Range":
        others = [other for other in range(x.ndim + 1) if other != axis % (x.ndim + 1)]
        x = x[None].float().nan_to_num(0, 0, 0)
        low, high = x.amin(others).clamp(max=0), x.amax(others).clamp(min=0)
        count = x.numel() // len(low)
        if earlier is None:
            return cls(low, high, count)
        return cls(low.minimum(earlier.low), high.maximum(earlier.high), count + earlier.count)

    @property
    def headroom(self) -> float:
        """How much wider the range is made. Other samples reach further, and the more so the fewer values were seen."""
        return min(_MOST_HEADROOM, _LEAST_HEADROOM + math.sqrt(_FEW_VALUES / self.count))


@frozen(eq=False)
class Observed:
    """`calls` has, for each network, examples of different shapes, of which the first has several rows."""

    inputs: dict[str, Range] = Factory(dict)
    outputs: dict[str, Range] = Factory(dict)
    calls: dict[str, list[CallArguments]] = Factory(dict)


def observe(calibration: Calibration, networks: Mapping[str, nn.Module], names: Collection[str]) -> Observed:
    """Call the healthy network on a spread of the calibration's queries. `networks` are those of its walk."""
    walk, seen, queries = calibration.walk, Observed(), list(_queries(calibration))

    def measured(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Tensor:
        x, axis = (*args, *kwargs.values())[0], -1 - len(getattr(layer.module, "stride", ()))
        if x.numel():
            seen.inputs[layer.name] = Range.of(x, axis, seen.inputs.get(layer.name))
            seen.outputs[layer.name] = Range.of(output, axis, seen.outputs.get(layer.name))
        return output

    progress, device = console.progress("Measuring the ranges", len(queries)), walk.program.device
    with progress as update, walk.hooking(names, measured), _keeping_calls(networks, seen.calls):
        for done, query in enumerate(queries, 1):
            walk.program.call(Query(query.process, query.x.to(device), query.t, query.y.to(device)))
            update(done)
    return seen


def _queries(calibration: Calibration) -> Iterator[Query]:
    """Each sample at a few of its times. Neighbours take other times, so that no time is left out."""
    rows, earlier = max(_FEWEST_ROWS, calibration.effort.rows), 0
    for examples in filter(None, calibration.examples):
        steps = [list(calls) for _, calls in groupby(examples, lambda example: example.query.t)]
        stride = max(1, min(len(steps) // _TIMES_A_SAMPLE, calibration.effort.samples))
        for example in () if earlier else steps[0]:  # one call to trace and to time, and one of a single row
            yield example.query[torch.arange(rows) % len(example)]
            yield example.query[:1]
        for index, calls in enumerate(steps):
            for example in calls:
                chosen = ((earlier + example.sample + index) % stride == 0).nonzero()[:, 0]
                yield from (example.query[part] for part in chosen.split(rows) if len(part))
        earlier += int(examples[0].sample.max()) + 1


@contextmanager
def _keeping_calls(networks: Mapping[str, nn.Module], kept: dict[str, list[CallArguments]]) -> Iterator[None]:
    """A hook would miss the calls that go straight to `forward`."""

    def sizes(call: CallArguments) -> list[Any]:
        return [(x.shape[:1] == (1,), x.shape[1:]) for x in leaves(call)]

    def keep(prefix: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        calls = kept.setdefault(prefix, [])
        if len(calls) < _MOST_CALLS and sizes((args, kwargs)) not in map(sizes, calls):
            calls.append(map_tensors(lambda x: x.to("cpu", copy=True), (args, kwargs)))
        return forward(*args, **kwargs)

    forwards = {prefix: network.forward for prefix, network in networks.items()}
    try:
        for prefix, network in networks.items():
            network.forward = partial(keep, prefix, forwards[prefix])
        yield
    finally:
        for prefix, network in networks.items():
            network.forward = forwards[prefix]
