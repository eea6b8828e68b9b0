"""Each layer's inputs, with the gradient of the finished sample at its outputs."""

import math
from collections.abc import Callable, Collection, Iterator
from itertools import groupby
from typing import Any

import torch
from attrs import evolve
from torch import Tensor

from rcdm.calibration.blocks import BlockWalk
from rcdm.calibration.trajectories import Calibration, Example
from rcdm.core.process.base import instant
from rcdm.core.process.gaussian import GaussianProcess
from rcdm.core.query import Query, per_sample
from rcdm.core.signature import rms
from rcdm.core.weights import Layer

TIMES_A_SAMPLE = 8
_FEWEST_GROUPS = 8
_GENERAL = 0.8  # the weight of the direction that knows nothing of the samples
_EVEN_SHARE = 0.3  # of the times are picked evenly, since the weights of errors are only a model

Visit = Callable[[str, Tensor, Tensor], None]
"""Given a layer's name, its input, and the gradient at its output, both in float32."""


Step = list[Example]
"""Some samples' calls at one time."""


def sample_groups(calibration: Calibration) -> list[list[Step]]:
    """For each few samples, their calls at some of their times, from the noisiest. They are numbered from 0."""
    effort, groups = calibration.effort, list[list[Step]]()
    for examples in filter(None, calibration.examples):
        count = int(examples[0].sample.max()) + 1
        size = max(1, min(effort.rows * count // len(examples[0]), effort.samples // _FEWEST_GROUPS))
        for first in range(0, count, size):
            own = [x[((x.sample >= first) & (x.sample < first + size)).nonzero()[:, 0]] for x in examples]
            own = [evolve(x, sample=x.sample - first) for x in own if x.healthy.shape[1:] == own[0].healthy.shape[1:]]
            groups.append(list(_some_steps(calibration, own, torch.Generator().manual_seed(len(groups)))))
    return groups


def _some_steps(calibration: Calibration, examples: list[Example], generator: torch.Generator) -> Iterator[Step]:
    """The first, and others by how much an error matters there."""
    weights, rows = calibration.error_weights, calibration.effort.rows
    steps = [list(calls) for t, calls in groupby(examples, lambda example: example.query.t) if t > 0]
    sizes = torch.tensor([weights.size(calls[0].query) for calls in steps]).nan_to_num(0, 0, 0)
    chances = (sizes / sizes.sum()).nan_to_num(0).lerp(torch.full_like(sizes, 1 / len(steps)), _EVEN_SHARE)
    places = (torch.arange(1, TIMES_A_SAMPLE) + torch.rand((), generator=generator) - 0.5) / (TIMES_A_SAMPLE - 0.5)
    picked = torch.searchsorted(chances.cumsum(0), places).clamp(max=len(steps) - 1).tolist()
    for index in range(len(steps)) if len(steps) <= TIMES_A_SAMPLE else sorted({0, *picked}):
        # Other step counts meet other times, which a layer that sees only the timestep must be ready for.
        t = steps[index][0].query.t
        earlier, later = (t + steps[index - 1][0].query.t) / 2 if index else 1.0, (t + weights.next_time[t]) / 2
        s = later + (earlier - later) * float(torch.rand((), generator=generator))
        calls = [evolve(x, query=_at_time(x, s)) for x in steps[index]]
        yield [x[row : row + rows] for x in calls for row in range(0, len(x), rows)]


def trace_run(calibration: Calibration, steps: list[Step], names: Collection[str], visit: Visit, seed: int) -> None:
    """Carry a random direction in each finished sample back through these steps, as if DDIM had taken just them.

    That finds what is particular to these samples. A second direction, weighted as if the data were Gaussian, stands
    for all the others.
    """
    if not steps:
        return
    shape, count = steps[0][0].healthy.shape[1:], max(int(call.sample.max()) for call in steps[0]) + 1
    (carried, general), s = torch.randn(2, count, *shape, generator=torch.Generator().manual_seed(seed)), 0.0
    for step in reversed(steps):
        process, t = step[0].query.process, step[0].query.t
        wanted, earlier = calibration.error_weights(general, step[0].query, s), None
        if isinstance(process, GaussianProcess):
            of_prediction, of_x = _slopes(process, t, s)
            wanted = math.copysign(_GENERAL, of_prediction) * wanted + of_prediction * carried
            earlier = of_x * carried
        for call in step:
            direction = per_sample(call.weight, wanted) * wanted[call.sample]
            slope = trace(calibration.walk, call.query, direction, names, visit)
            if earlier is not None:
                carried = earlier.index_add_(0, call.sample, slope.cpu())
        s = t


def _slopes(process: GaussianProcess, t: float, s: float) -> tuple[float, float]:
    """Those of x at `s`, with respect to the prediction and to x at `t`."""
    (alpha_t, sigma_t), (alpha_s, sigma_s) = process.scales(t), process.scales(s)
    of_x0, (of_prediction, of_x) = alpha_s - alpha_t * sigma_s / sigma_t, process.conversion(t, process.units, "x0")
    return of_x0 * of_prediction, of_x0 * of_x + sigma_s / sigma_t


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


def trace(walk: BlockWalk, query: Query, direction: Tensor, names: Collection[str], visit: Visit) -> Tensor:
    """Run a query through the healthy network, and a direction in its prediction back. Returns the gradient at x.

    Each call of the named layers is visited, the last first.
    """
    anchor, device = torch.zeros((), device=walk.device, requires_grad=True), walk.device
    # Gradients of unit size neither underflow nor overflow in float16.
    if not (size := rms(direction)) > 0:
        return torch.zeros_like(direction)

    def tapped(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Tensor:
        def seen(x: Tensor, gradient: Tensor) -> None:
            visit(layer.name, x.float().nan_to_num(0, 0, 0), gradient.float().nan_to_num(0, 0, 0).mul_(size))

        return _Tap.apply(output, (*args, *kwargs.values())[0].detach(), anchor, seen)

    x = query.x.to(device, copy=True).requires_grad_(query.x.is_floating_point())
    with torch.enable_grad(), walk.hooking(names, tapped):
        prediction = walk.program.call(Query(query.process, x, query.t, query.y.to(device)))
        if not prediction.requires_grad:
            return torch.zeros_like(direction)
        ends = [anchor, x] if x.requires_grad else [anchor]
        slope = torch.autograd.grad(prediction, ends, (direction / size).to(prediction), materialize_grads=True)[-1]
    return size * slope.nan_to_num(0, 0, 0)
