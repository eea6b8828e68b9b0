"""How a stack of faults wraps a network."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from attrs import evolve
from torch import Tensor

from rcdm.base.devices import Precision
from rcdm.base.noise import Noise
from rcdm.core.error_model import ErrorModel
from rcdm.core.model import Model
from rcdm.core.process.base import Process
from rcdm.core.program import Program
from rcdm.core.query import Network, Query
from rcdm.sampling.program import model_program
from rcdm.sampling.usage import Calls

Errors = ErrorModel | Sequence[ErrorModel]


class Faulty:
    """A model under a stack of faults, counting the rows that its network is run on."""

    def __init__(self, model: Model, error: Errors = (), seed: int = 0, precision: Precision = "fp32") -> None:
        for fault in stack_of(error):
            fault.check(model)
        self.errors = tuple(fault.on(model) for fault in stack_of(error))
        self.model, self.seed, self.precision, self.evaluations = model, seed, precision, 0
        self.module = model.module
        self._probe_calls = itertools.count()
        for fault in self.errors:
            self.module = fault.weights(self.module)

    def network(self, ids: Tensor | None = None, compiled: Any = None, process: Process | None = None) -> Network:
        """The faulty predictor, for the samples `ids` or, without them, for probes."""
        model = self.model if process is None or process is self.model.process else evolve(self.model, process=process)
        bare = model.network(self.precision, self.module if compiled is None else compiled)
        if ids is None:
            return lambda query: self._probed(bare, None)(query)
        calls = itertools.count()

        def streams(query: Query) -> tuple[Tensor, Tensor, int]:
            rows = torch.arange(len(query.x), device=query.x.device)
            return ids[rows % len(ids)], rows // len(ids), next(calls)

        return self._wrapped(bare, streams)

    def program(self, calls: Calls = None) -> Program:
        """The faulty network in the program that calls it."""
        program = model_program(evolve(self.model, module=self.module), self.precision, calls)
        inner = program.faults or (lambda network, _: network)
        return evolve(program, faults=lambda network, seed: self._probed(inner(network, seed), seed))

    def _probed(self, network: Network, seed: int | None) -> Network:
        """Probes meet the run's faults, but are none of its samples."""

        def streams(query: Query) -> tuple[Tensor, Tensor, int]:
            rows = torch.arange(len(query.x), device=query.x.device)
            return -1 - rows - abs(seed or 0) % 2**23 * 2**16, 0 * rows, next(self._probe_calls)

        return self._wrapped(network, streams)

    def _wrapped(self, network: Network, streams: Callable[[Query], tuple[Tensor, Tensor, int]]) -> Network:
        """The faults around `network`, the first innermost.

        `streams` gives each row's sample and copy, and the call.
        """

        def counted(query: Query) -> Tensor:
            self.evaluations += len(query.x)
            return network(query)

        if not self.errors:
            return counted
        current: list[tuple[Tensor, Tensor, int]] = []

        def noise(index: int, error: ErrorModel, query: Query) -> Noise:
            ((samples, copies, call),) = current
            own = Noise.seeded(self.seed, samples).fork("error", index)
            if error.drawn == "run":
                return own.rows(torch.zeros_like(samples))
            return own.fork(call).rows(samples + copies * 2**40) if error.drawn == "call" else own

        wrapped: Network = counted
        for index, error in enumerate(self.errors):
            wrapped = error.wrap(wrapped, partial(noise, index, error))

        def faulty(query: Query) -> Tensor:
            current[:] = [streams(query)]
            return wrapped(query)

        return faulty


def stack_of(error: Errors) -> tuple[ErrorModel, ...]:
    return (error,) if isinstance(error, ErrorModel) else tuple(error)


def nominal_size(errors: Sequence[ErrorModel]) -> float | None:
    """The summed size of a stack: 0 for no faults, and None if none of them has a size."""
    sizes = [abs(error.size) for error in errors if error.size is not None]
    return sum(sizes) if sizes or not errors else None
