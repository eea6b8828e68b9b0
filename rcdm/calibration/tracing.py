"""Each layer's inputs, with the gradient of the finished sample at its outputs."""

from collections.abc import Callable, Collection, Iterator
from itertools import groupby
from typing import Any

import torch
from attrs import frozen
from torch import Tensor

from rcdm.calibration.blocks import BlockWalk
from rcdm.calibration.trajectories import Calibration, Example
from rcdm.core.process.base import instant
from rcdm.core.process.gaussian import GaussianProcess
from rcdm.core.query import Query, per_sample
from rcdm.core.signature import rms
from rcdm.core.weights import Layer

TIMES_A_SAMPLE = 8
_FEWEST_GROUPS = 4
_EVEN_SHARE = 0.3  # of the times are picked evenly, since the weights of errors are only a model

Visit = Callable[[str, Tensor, Tensor], None]
"""Given a layer's name, its input, and the gradient at its output, both in float32."""


@frozen(eq=False)
class Probe:
    """A query, and the gradient of a random projection of the finished sample with respect to its prediction."""

    query: Query
    direction: Tensor


def probe_groups(calibration: Calibration) -> list[list[Probe]]:
    """For each few samples, their calls at some of their times. A group's probes share their projections.

    So the gradients of a group add up to those of its whole runs. Times are drawn by how much they matter, and
    reweighted.
    """
    effort, groups = calibration.effort, list[list[Probe]]()
    for examples in filter(None, calibration.examples):
        count = int(examples[0].sample.max()) + 1
        size = max(1, min(effort.rows * count // len(examples[0]), effort.samples // _FEWEST_GROUPS))
        for first in range(0, count, size):
            generator = torch.Generator().manual_seed(len(groups))
            own = [x[((x.sample >= first) & (x.sample < first + size)).nonzero()[:, 0]] for x in examples]
            groups.append(list(_probes(calibration, own, generator)))
    return groups


def _probes(calibration: Calibration, examples: list[Example], generator: torch.Generator) -> Iterator[Probe]:
    weights, rows = calibration.error_weights, calibration.effort.rows
    steps = [list(calls) for _, calls in groupby(examples, lambda example: example.query.t)]
    sizes = torch.tensor([weights.size(calls[0].query) for calls in steps]).nan_to_num(0, 0, 0)
    chances = (sizes / sizes.sum()).nan_to_num(0).lerp(torch.full_like(sizes, 1 / len(steps)), _EVEN_SHARE)
    first = examples[0]
    projections = torch.randn(
        int(first.sample.max() - first.sample.min()) + 1, *first.healthy.shape[1:], generator=generator
    )
    places = (torch.arange(TIMES_A_SAMPLE) + torch.rand((), generator=generator)) / TIMES_A_SAMPLE
    picked = torch.searchsorted(chances.cumsum(0), places).clamp(max=len(steps) - 1)
    for index, draws in zip(*(x.tolist() for x in picked.unique(return_counts=True)), strict=True):
        t, share = steps[index][0].query.t, draws / (TIMES_A_SAMPLE * float(chances[index]))
        # Other step counts meet other times, which a layer that sees only the timestep must be ready for.
        earlier = (t + steps[index - 1][0].query.t) / 2 if index else 1.0
        later = (t + weights.next_time[t]) / 2 if t else t
        s = later + (earlier - later) * float(torch.rand((), generator=generator))
        for example in (x[row : row + rows] for x in steps[index] for row in range(0, len(x), rows)):
            if example.healthy.shape[1:] == projections.shape[1:]:
                direction = weights(projections[example.sample - first.sample.min()], example.query)
                yield Probe(_at_time(example, s), share * per_sample(example.weight, direction) * direction)


def _at_time(example: Example, s: float) -> Query:
    """The query that the same run would have made at a nearby time."""
    query, process = example.query, example.query.process
    if not isinstance(process, GaussianProcess) or not query.t:
        return query
    s = process.snap(s)
    x0, eps = (process.convert(example.healthy, query.x, query.t, process.units, units) for units in ("x0", "epsilon"))
    return query.at(process.forward(x0, eps, instant(s))).when(s)


class _Tap(torch.autograd.Function):
    """Hands a layer's input and its output's gradient to `visit`, on the way back.

    The input is saved as autograd's own are, so a block that is run again does not keep it meanwhile.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor, anchor: Tensor, visit: Callable[[Tensor, Tensor], None]) -> Tensor:
        ctx.save_for_backward(x)
        ctx.visit = visit
        return output.clone()  # the network may change it in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.visit(ctx.saved_tensors[0], gradient)
        return gradient, None, None, None


def trace(walk: BlockWalk, probe: Probe, names: Collection[str], visit: Visit) -> None:
    """Run one probe through the healthy network and back, and visit each call of the named layers, the last first."""
    anchor, device = torch.zeros((), device=walk.device, requires_grad=True), walk.program.device
    # Gradients of unit size neither underflow nor overflow in float16.
    if not (size := rms(probe.direction)) > 0:
        return

    def tapped(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Tensor:
        def seen(x: Tensor, gradient: Tensor) -> None:
            visit(layer.name, x.float().nan_to_num(0, 0, 0), gradient.float().nan_to_num(0, 0, 0).mul_(size))

        return _Tap.apply(output, (*args, *kwargs.values())[0].detach(), anchor, seen)

    query = Query(probe.query.process, probe.query.x.to(device), probe.query.t, probe.query.y.to(device))
    with torch.enable_grad(), walk.hooking(names, tapped):
        prediction = walk.program.call(query)
        if prediction.requires_grad:
            torch.autograd.grad(prediction, anchor, (probe.direction / size).to(prediction), allow_unused=True)
