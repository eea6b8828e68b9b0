"""A short probe of a device's speed, which turns counted work into time."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from attrs import frozen
from torch import nn

from rcdm.calibration.counting import Counting, Work

_PROBE_SECONDS, _FEWEST_ROUNDS = 0.1, 3
# A probe repeats one small job, which stays in the caches. In profiles, real work took this many times as long.
_OPERATIONS, _PRODUCTS, _BYTES = 1.5, 1.4, 2.0
_SIDE_ON_A_CPU, _SIDE_ON_A_GPU = 256, 4096  # of the matrices, for one thread and for a whole GPU


@frozen
class Speed:
    """Each figure is measured when work first needs it."""

    device: torch.device
    half: torch.dtype = torch.bfloat16

    def seconds(self, work: Work) -> float:
        parts: list[tuple[float, Callable[[], float]]] = [
            (_OPERATIONS * work.operations, lambda: _an_operation(self.device)),
            (_PRODUCTS * work.flops, lambda: _a_flop(self.device, torch.float32)),
            (_PRODUCTS * work.half_flops, lambda: _a_flop(self.device, self.half)),
            (_BYTES * work.touched, lambda: _a_touched_byte(self.device)),
            (work.sent * (self.device.type != "cpu"), lambda: _a_sent_byte(self.device)),
        ]
        return sum(amount * each() for amount, each in parts if amount)


def _square(device: torch.device, dtype: torch.dtype = torch.float32, wider: int = 1) -> torch.Tensor:
    side = round(_SIDE_ON_A_CPU * torch.get_num_threads() ** (1 / 3)) if device.type == "cpu" else _SIDE_ON_A_GPU
    return torch.full((wider * side, wider * side), 1 / side, dtype=dtype, device=device)


@torch.no_grad()
def _timed(work: Callable[[], Any], device: torch.device) -> float:
    """The median of many short rounds, most of which no other process interrupts."""
    times, deadline = list[float](), time.perf_counter() + _PROBE_SECONDS
    while len(times) < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        started = time.perf_counter()
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


@functools.cache
def _an_operation(device: torch.device) -> float:
    """With the Python of a network around it."""
    with torch.random.fork_rng([]):
        layers = nn.Sequential(*(x for _ in range(4) for x in (nn.Linear(4, 4), nn.LayerNorm(4), nn.SiLU())))
    run = functools.partial(layers.to(device), torch.ones(1, 2, 4, device=device))
    with torch.no_grad(), Counting() as counting:
        run()
    return _timed(run, device) / counting.work.operations


@functools.cache
def _a_flop(device: torch.device, dtype: torch.dtype) -> float:
    x = _square(device, dtype)
    return _timed(lambda: nn.functional.linear(x, x), device) / (2 * len(x) ** 3)


@functools.cache
def _a_touched_byte(device: torch.device) -> float:
    x = _square(device, wider=3)
    y = x.clone()
    return _timed(lambda: x * y, device) / (3 * x.nbytes)


@functools.cache
def _a_sent_byte(device: torch.device) -> float:
    x = _square(device).cpu()
    return _timed(lambda: x.to(device), device) / x.nbytes
