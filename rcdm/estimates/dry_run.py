"""Running a program's requests with no weights, to learn what each would cost."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from attrs import evolve, frozen
from torch import Tensor, nn

from rcdm.base.exceptions import BadInput
from rcdm.base.trees import leaves
from rcdm.calibration.hollow import Pass, hollow, passes_of, recording_passes
from rcdm.core.condition import Condition
from rcdm.core.program import Program, Request
from rcdm.core.query import Network, Query


class Uncountable(BadInput):
    """The network cannot be run from its shapes alone."""


@frozen(eq=False)
class CountedRun:
    """A run that makes `samples` samples in `steps` steps. `others` are the calls of text encoders and decoders.

    Each of the network's `calls` has `rows` rows. All their inputs hold that many `numbers`, their conditions take
    `conditions` bytes, and the finished samples hold `finished` numbers.
    """

    samples: int
    steps: int
    rows: int
    calls: list[Pass]
    others: list[Pass]
    numbers: int
    conditions: int
    finished: int


class DryRun:
    """`program` is a hollow copy, and `others` are the hollow parts around its network.

    If it was hollow before, `opening` has the calls that it took to open it.
    """

    def __init__(self, program: Program) -> None:
        if program.module is None:
            raise Uncountable("the cost of a network whose layers cannot be reached cannot be estimated")
        if program.assembly:
            from rcdm.pipelines.calling.hollow import hollow_program, other_parts  # they import diffusers

            twin = hollow_program(program)  # type: ignore[arg-type]
            self.program: Program = twin
            self.others = nn.ModuleList(other_parts(twin.runner.pipeline))
        else:
            device = torch.device("cpu") if program.device.type == "meta" else program.device
            self.program = evolve(program.using(hollow(program.module, device)), device=device, faults=None)
            self.others = nn.ModuleList()
        assert self.program.module is not None
        self.network = self.program.module
        self.opening = passes_of(self.network) + passes_of(self.others)
        self._known: dict[str, CountedRun] = {}

    def runs(self, requests: Sequence[Request]) -> list[CountedRun]:
        keys = [repr(_form(request)) for request in requests]
        for key, request in zip(keys, requests, strict=True):
            if key not in self._known:
                self._known[key] = self._run(request)
        return [self._known[key] for key in keys]

    def _run(self, request: Request) -> CountedRun:
        asked: list[tuple[float, torch.Size, int]] = []

        def noted(network: Network, query: Query) -> Tensor:
            y = query.y.tree if isinstance(query.y, Condition) else query.y
            asked.append((query.t, query.x.shape, sum(x.nbytes for x in leaves(y))))
            return network(query)

        try:
            with recording_passes(self.network) as calls, recording_passes(self.others) as others:
                finished = self.program.run(request, lambda network: partial(noted, network))
        except (RuntimeError, BadInput) as error:
            raise Uncountable(
                f"this network cannot run without its weights, so its cost is unknown ({error})"
            ) from error
        times, shapes, conditions = zip(*asked, strict=True)
        return CountedRun(
            samples=len(finished),
            steps=len(set(times)),
            rows=max(shape[0] for shape in shapes),
            calls=calls,
            others=others,
            numbers=sum(shape.numel() for shape in shapes),
            conditions=sum(size for t, size in zip(times, conditions, strict=True) if t == times[0]),
            finished=finished.numel(),
        )


def _form(value: Any) -> Any:
    """A request without its seed and its prompts, on which the cost does not depend."""
    if isinstance(value, dict):
        return {key: _form(item) for key, item in value.items() if key != "seed"}
    if isinstance(value, list):
        return len(value)
    return value.shape if isinstance(value, Tensor) else value
