"""Finding out how a pipeline calls its network, by watching the start of a run.

The network runs twice: to show the shape of its output, and whether it answers one row alone. Every call of the
pipeline is answered with random numbers, and what then reaches the scheduler shows the weight of each branch.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from attrs import evolve, frozen
from torch import Tensor

from rcdm.base.devices import full_precision
from rcdm.base.exceptions import BadInput
from rcdm.core.program import Request
from rcdm.core.query import Query
from rcdm.pipelines.calling.call_adapter import Connection
from rcdm.pipelines.calling.calls import NetworkCall, copies_in, counts_steps, leading, noisiest, packed, whole_output
from rcdm.pipelines.calling.layout import Cut, Layout
from rcdm.pipelines.calling.networks import member, uncompiled
from rcdm.pipelines.calling.running import Runner, Stop, on_step, refusal
from rcdm.pipelines.calling.stages import detect_stages
from rcdm.pipelines.schedulers.timing import Timing, scheduler_for, timing_of

_STEPS = 2  # enough to tell a clock that runs backwards
_ROUNDING = 0.02  # of a timestep that has been through bfloat16, as a share of the largest
_EXPLAINED = 0.5  # of what the scheduler gets. A pipeline that rescales its guidance is not quite linear.


@frozen(eq=False)
class _Step:
    """A step's calls, the answers that they got, and the scheduler's arguments."""

    calls: list[NetworkCall]
    answers: list[Tensor]
    timestep: float
    output: Tensor
    sample: Tensor


@full_precision()
def detect_layout(runner: Runner, small: Request, larger: Request | None, timing: Timing) -> Layout:
    """`larger` is a request like `small` for more samples, if there is one."""
    scheduler = scheduler_for(small["scheduler"], timing.process)
    steps, timing = _watch(runner, small, scheduler), timing_of(scheduler)
    call, output = steps[0].calls[0], steps[0].answers[0]
    inputs = _cut(call.inputs, steps[0].sample) or _cut(call.inputs, output)
    scale, origin = _clock(steps, timing, type(runner.pipeline).__name__)
    layout = Layout(scale * timing.slope, scale * (timing.offset - origin), (), inputs=inputs)
    layout = evolve(layout, whole=counts_steps(member(runner.network)))
    x = call.latents(layout)
    copies = [copies_in(call.latents(layout)) for call in steps[0].calls]
    layout = evolve(layout, shape=tuple(x.shape[1:]), outputs=_cut(output, x), sign=timing.sign)
    if weights := _weights(steps[0], copies):
        total = sum(map(sum, weights))
        shares = [[weight / total for weight in call] for call in weights]
        most = max(map(max, shares))
        branches = tuple(tuple(share == most for share in call) for call in shares)
        layout = evolve(layout, sign=math.copysign(1, total) * timing.sign, branches=branches, w=round(most - 1, 2))
    widest = _first_call(runner, larger, timing) if larger else call
    layout = evolve(layout, shared=_shared(call, widest))
    rigid = _is_rigid(Connection(runner.network, layout, timing.process, runner.device), widest)
    return evolve(layout, rigid=rigid, stages=detect_stages(runner, small, layout, timing.process))


@torch.no_grad()
def _is_rigid(connection: Connection, call: NetworkCall) -> bool:
    """Some networks split their batch into branches, or take a condition whose rows lie along another axis."""
    layout = connection.layout
    x, t = call.latents(layout).float(), call.time(layout)
    try:
        if len(x) > 1:
            connection(Query(connection.process, x, t, call.condition(layout, x, t, 0, lambda: copies_in(x)))[-1:])
    except (RuntimeError, ValueError, IndexError):
        return True
    return False


def _watch(runner: Runner, request: Request, scheduler: Any) -> list[_Step]:
    steps, calls, answers = list[_Step](), list[NetworkCall](), list[Tensor]()
    generator, real = torch.Generator().manual_seed(0), dict[str | None, Any]()

    def answer(call: NetworkCall) -> Any:
        if call.network not in real:
            try:
                real[call.network] = call.again(uncompiled(runner.network))
            except Exception as error:
                raise refusal(runner.pipeline, error) from error
        like = whole_output(real[call.network])
        if any(whole_output(other).shape[1:] != like.shape[1:] for other in real.values()):
            raise BadInput(f"the networks {' and '.join(map(str, real))} answer in different shapes; rcdm needs one")
        calls.append(call)
        answers.append(torch.randn(len(call.inputs), *like.shape[1:], generator=generator).to(like))
        return packed(call, answers[-1].clone(), real[call.network])

    def handle(step: Callable[..., Any], bound: inspect.BoundArguments) -> Any:
        output, timestep, sample = (bound.arguments[name] for name in ("model_output", "timestep", "sample"))
        if calls:
            steps.append(_Step(calls.copy(), answers.copy(), float(torch.as_tensor(timestep).max()), output, sample))
        if len(steps) == _STEPS or steps[-1].timestep == float(scheduler.timesteps[-1]):
            raise Stop
        calls.clear()
        answers.clear()
        return step(*bound.args, **bound.kwargs)

    on_step(scheduler, handle)
    with torch.no_grad():
        runner.run(request, scheduler, answer)
    if not steps:
        raise BadInput(f"{type(runner.pipeline).__name__} took no step with its network and its scheduler")
    return steps


def _first_call(runner: Runner, request: Request, timing: Timing) -> NetworkCall:
    calls: list[NetworkCall] = []

    def answer(call: NetworkCall) -> None:
        calls.append(call)
        raise Stop

    with torch.no_grad():
        runner.run(request, scheduler_for(request["scheduler"], timing.process), answer)
    return calls[0]


def _cut(whole: Tensor, part: Tensor) -> Cut | None:
    """The one axis on which `whole` is longer than `part`, if they are otherwise alike."""
    if whole.ndim != part.ndim:
        return None
    axes = [axis for axis in range(1, whole.ndim) if whole.shape[axis] != part.shape[axis]]
    if len(axes) != 1 or whole.shape[axes[0]] < part.shape[axes[0]]:
        return None
    return axes[0], part.shape[axes[0]], whole.shape[axes[0]]


def _clock(steps: list[_Step], timing: Timing, kind: str) -> tuple[float, float]:
    """The (scale, origin) with which the network's timestep is scale·(the scheduler's − origin)."""
    size = timing.process.timesteps
    theirs = torch.tensor([step.timestep for step in steps], dtype=torch.float64)

    def seen(scale: float) -> Tensor:
        return theirs.new_tensor([float(noisiest(step.calls[0].timestep, scale * timing.slope)) for step in steps])

    fitted = float(f"{float(seen(1.0) @ theirs / (theirs @ theirs).clamp(min=1e-12)):.3g}")
    for scale, origin in ((1.0, 0), (1 / size, 0), (-1 / size, size), (-1.0, size), (fitted, 0)):
        room = _ROUNDING * abs(scale) * max(float(theirs.abs().max()), origin)
        if scale and (seen(scale) - scale * (theirs - origin)).abs().max() <= room:
            return scale, origin
    raise BadInput(
        f"rcdm cannot follow the clock of {kind}: at the scheduler's timesteps {theirs.tolist()} "
        f"its network is told {seen(1.0).tolist()}"
    )


def _weights(step: _Step, copies: list[int]) -> list[list[float]] | None:
    """The weight of each copy in each call, in what the scheduler got for the first sample."""
    got, answers = step.output[0], [x[0] for x, n in zip(step.answers, copies, strict=True) for x in x.chunk(n)]
    if got.numel() != answers[0].numel():
        if got.ndim != answers[0].ndim:
            return None
        shape = torch.Size(map(min, got.shape, step.sample.shape[1:], answers[0].shape))
        got, answers = leading(got, shape), [leading(x, shape) for x in answers]
    target, basis = got.flatten().cpu().double(), torch.stack([x.flatten() for x in answers], 1).cpu().double()
    if not target.isfinite().all():
        return None
    weights = torch.linalg.lstsq(basis, target[:, None]).solution[:, 0]
    if (basis @ weights).square().sum() <= _EXPLAINED * target.square().sum():
        return None
    return [part.tolist() for part in weights.split(copies)]


def _shared(*calls: NetworkCall) -> tuple[str, ...]:
    """Arguments that lack a row for each sample in some call: elsewhere, a length that matches is an accident."""

    def paths(value: Any, path: str) -> list[str]:
        items = value.items() if isinstance(value, dict) else enumerate(value) if type(value) in (list, tuple) else ()
        own = [path] if isinstance(value, Tensor | list) else []
        return own + [inner for key, item in items for inner in paths(item, f"{path}/{key}")]

    shared: set[str] = set()
    for call in calls:
        others = {name: x for name, x in call.arguments.items() if name not in (call.input_name, call.time_name)}
        shared |= {path for name, x in others.items() for path in paths(x, name)} - dict(call.conditions()).keys()
    return tuple(sorted(shared))
