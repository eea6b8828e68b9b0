"""Finding the times at which a pipeline passes from one of its networks to the next.

A request shows that only to within one of its steps. So the pipeline is led, with no network, through times of our own.
"""

import inspect
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from rcdm.base.intercept import Intercept
from rcdm.core.process.gaussian import GaussianProcess
from rcdm.core.program import Request
from rcdm.pipelines.calling.calls import NetworkCall, silence
from rcdm.pipelines.calling.layout import Layout
from rcdm.pipelines.calling.requests import with_steps
from rcdm.pipelines.calling.running import Runner, Stop, on_step, stepped_to
from rcdm.pipelines.schedulers.timing import scheduler_for, timing_of

_TIMES = 101  # looked at twice over, they reach a tenth of one of 1,000 timesteps, and meet every whole one


def detect_stages(
    runner: Runner, request: Request, layout: Layout, process: GaussianProcess
) -> tuple[tuple[str, float], ...]:
    """Each network in turn, with its lowest t. There are no stages where the time does not choose the network."""
    if not isinstance(runner.network, nn.ModuleDict):
        return ()

    def changes(high: float, low: float) -> list[tuple[str, float, str, float]]:
        times = torch.linspace(high, low, _TIMES, dtype=torch.float64)
        called = _called(
            runner, with_steps(request, _TIMES), layout, scheduler_for(request["scheduler"], process), times
        )
        return [(*a, *b) for a, b in pairwise(called) if a[0] != b[0]]

    found = [fine for _, high, _, low in changes(1.0, 0.0) for fine in changes(high, low)]
    stages = [(name, (high + low) / 2) for name, high, _, low in found]
    return (*stages, (found[-1][2], 0.0)) if found else ()


def _called(runner: Runner, request: Request, layout: Layout, scheduler: Any, times: Tensor) -> list[tuple[str, float]]:
    """The first network that is called at each of these times, with the time."""
    timing, names, called = timing_of(scheduler), list[str | None](), list[tuple[str, float]]()

    def set_timesteps(target: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        method(target, *args, **kwargs)
        target.timesteps = (timing.slope * times + timing.offset).float().to(target.timesteps.device)

    def answer(call: NetworkCall) -> Any:
        names.append(call.network)
        return silence(call, layout)

    def step(_: Callable[..., Any], bound: inspect.BoundArguments) -> Any:
        t = timing.time(torch.as_tensor(bound.arguments["timestep"]).max())
        called.append((str(names[0]), float(times[(times - t).abs().argmin()])))
        names.clear()
        if called[-1][1] == times[-1]:
            raise Stop
        return stepped_to(bound.arguments["sample"], bound)

    Intercept("set_timesteps", set_timesteps).add(scheduler)
    on_step(scheduler, step)
    with torch.no_grad():
        runner.run(request, scheduler, answer)
    return called
