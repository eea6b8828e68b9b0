"""rcdm's own loop, as a program that signatures and repairs can run."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from attrs import evolve, frozen
from torch import Tensor, nn

from rcdm.base.devices import Precision
from rcdm.base.noise import Noise
from rcdm.config.options import component, to_table
from rcdm.core.condition import Conditions
from rcdm.core.model import Model
from rcdm.core.process.base import Process
from rcdm.core.program import Program, Request, Wrapper
from rcdm.core.query import Network, Query
from rcdm.core.sampler import Move, Sampler
from rcdm.registry import get_controller
from rcdm.sampling.loop import reverse
from rcdm.sampling.usage import Calls, Usage, usages_of

_STEPS = 20
LAST_TIMES = (0.025, 0.01, 0.001)  # longer runs reach these, so a fault must be measured there too
_FEWEST_IN_A_RUN, _FIRST_RUN_SHARE = 4, 10
_W = 1.0
_FRESH = 0.9  # σ̃ of the later runs: new noise at each step makes their probes differ, which a learned repair needs
LARGEST_BATCH = 2**18  # numbers in a batch of answers
# Stored signatures rely on these seeds, and negative ones are never a user's by accident.
_FIT_SEEDS, _HELD_OUT_SEEDS = -1_000_000, -2_000_000


@frozen(kw_only=True, eq=False)
class _Requested(Sampler):
    """Goes from `start` through a request's times, by its sampler or else by the process's own correction."""

    request: Request
    start: Tensor
    sampler: Sampler | None

    def grid(self, process: Process) -> list[float]:
        return [*self.request["times"], 0.0]

    def begin(self, prior: Tensor, labels: Tensor) -> tuple[Tensor, Any]:
        return self.sampler.begin(self.start, labels) if self.sampler else (self.start, None)

    def step(self, move: Move, memory: Any) -> tuple[Tensor, Any]:
        return self.sampler.step(move, memory) if self.sampler else (move.correct(self.request["fresh"]), None)


@frozen(kw_only=True, eq=False)
class Loop(Program):
    """`connect(process, module)` gives the network, and `condition(labels)` its conditions.

    Its requests follow the user's `usages`. With none, they take 20 steps of the process's own correction, which on
    Gaussian noise, with no fresh noise, is DDIM.
    """

    kind: ClassVar[str] = "loop"

    connect: Callable[[Process, nn.Module | None], Network]
    condition: Callable[[Tensor], Conditions]
    guidable: bool = False
    usages: tuple[Usage, ...] = ()

    def requests(self, samples: int, held_out: bool = False) -> list[Request]:
        if self.usages:
            return self._followed(samples, held_out)
        process, requests = self.process, list[Request]()
        times = [*(k / _STEPS for k in range(_STEPS, 0, -1)), *(() if held_out else LAST_TIMES)]
        times = list(dict.fromkeys(map(process.snap, times)))
        # The first run is a small one, which is enough for most faults. It has both branches if there are two.
        few = max(min(samples, _FEWEST_IN_A_RUN), samples // _FIRST_RUN_SHARE)
        batch = max(1, min(self.largest_run, LARGEST_BATCH // answer_size(process)))
        for w, start, end in ((_W if self.guidable else 0.0, 0, few), (0.0, few, samples)):
            for first in range(start, end, batch):
                seed = (_HELD_OUT_SEEDS if held_out else _FIT_SEEDS) - first
                fresh = _FRESH if start and not held_out else 0.0
                labels = self._labels(range(first, min(first + batch, end)), samples, held_out)
                requests.append(
                    {"kind": self.kind, "seed": seed, "labels": labels, "times": times, "w": w, "fresh": fresh}
                )
        return requests

    def _followed(self, samples: int, held_out: bool) -> list[Request]:
        """The usages take turns, in runs that double in size, so that more samples add to the runs of fewer."""
        requests, first = list[Request](), 0
        batch = max(1, min(self.largest_run, LARGEST_BATCH // answer_size(self.process)))
        labels = spread_order(len(self.process.space.classes))[:: -1 if held_out else 1] or [-1]
        while first < samples:
            size = min(
                batch, max(_FEWEST_IN_A_RUN, first // len(self.usages)), -((first - samples) // len(self.usages))
            )
            for usage in self.usages:
                # A fault may lie on either branch, so the first run to learn from has both if there are two.
                w = usage.w or (_W if self.guidable and not (requests or held_out) else 0.0)
                requests.append(
                    {
                        "kind": self.kind,
                        "seed": (_HELD_OUT_SEEDS if held_out else _FIT_SEEDS) - first,
                        "labels": [labels[i % len(labels)] for i in range(first, first + size)],
                        "times": usage.sampler.grid(self.process)[:-1],
                        "w": w,
                        "sampler": to_table(usage.sampler),
                    }
                )
                first += size
        return requests

    def _labels(self, ids: range, samples: int, held_out: bool = False) -> list[int]:
        """Each class in turn or, where there are more classes than samples, an even spread of them."""
        classes = len(self.process.space.classes)
        stride = max(1, classes // samples)
        return [(i * stride + held_out * (stride // 2 + classes // 2)) % classes if classes else -1 for i in ids]

    def execute(self, request: Request, wrap: Wrapper) -> Tensor:
        process, network = self.process, wrap(self.connect(self.process, self.module))
        y, noise = self._start(request["labels"], request["seed"])
        # Stored signatures regenerate their inputs from this very prior, which is not the one that `reverse` draws.
        sampler = _Requested(request=request, start=process.prior(y, noise), sampler=self._sampler(request))
        guidance, labels = get_controller("constant", w=request["w"]), noise.ids.new_tensor(request["labels"])
        x = deque(reverse(network, process, sampler, guidance, None, labels, y, noise), maxlen=1)[0].x
        if not (self.pictures and process.space.bounds):
            return x
        low, high = (0, 1) if process.space.vocabulary else process.space.bounds
        return ((x - low) / (high - low)).clamp(0, 1)

    def _sampler(self, request: Request) -> Sampler | None:
        """The user's own object if it is at hand, since that need not be an installed one."""
        if "sampler" not in request:
            return None
        own = (usage.sampler for usage in self.usages if to_table(usage.sampler) == request["sampler"])
        return next(own, None) or component("sampler", request["sampler"], path="the signature's sampler")

    def _start(self, labels: list[int], seed: int) -> tuple[Conditions, Noise]:
        noise = Noise.seeded(seed, torch.arange(len(labels), device=self.device))
        return self.condition(torch.tensor(labels, device=self.device)), noise

    def call(self, query: Query) -> Tensor:
        return self.connect(self.process, self.module)(query)

    def first_query(self, rows: int) -> Query:
        y, noise = self._start(self._labels(range(rows), rows), _FIT_SEEDS)
        return Query(self.process.bare, self.process.prior(y, noise), 1.0, y)

    def on(self, process: Process) -> Self:
        return evolve(self, process=process)

    def using(self, module: nn.Module) -> Self:
        return evolve(self, module=module)


def spread_order(count: int) -> list[int]:
    """The numbers below `count`, in an order of which every beginning is an even spread: 0, 4, 2, 6, 1, 5, 3, 7."""
    bits = max(0, count - 1).bit_length()
    reversed_bits = (int(f"{place:0{bits}b}"[::-1], 2) for place in range(2**bits))
    return list(dict.fromkeys(place * count >> bits for place in reversed_bits))[:count]


def answer_size(process: Process) -> int:
    """The numbers in one row of the network's output."""
    _, channels, shape = process.channels
    return channels * math.prod(shape)


def model_program(model: Model, precision: Precision = "fp32", calls: Calls = None) -> Program:
    """The program that makes a model's samples: the pipeline that it came from, or else rcdm's own loop.

    Each of the `calls` may give a `sampler`, its `steps` and a guidance weight `w`, for the requests to follow.
    """
    usages = usages_of(model, calls)
    if model.pipeline:
        return model.pipeline(model, precision, [(usage.steps, usage.w) for usage in usages])

    def connect(process: Process, module: nn.Module | None) -> Network:
        return (model if process is model.process else evolve(model, process=process)).network(precision, module)

    return Loop(
        process=model.process,
        device=model.device,
        precision=model.precision_at(precision),
        module=model.module,
        connect=connect,
        condition=lambda labels: model.condition(labels),
        guidable=model.guidable,
        usages=usages,
    )
