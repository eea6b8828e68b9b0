"""Handing a pipeline's calls to something that answers queries."""

from collections.abc import Sequence
from typing import Any

import torch
from attrs import Factory, evolve, field, frozen
from torch import Tensor, nn

from rcdm.base.devices import Precision, autocast, full_precision
from rcdm.core.condition import Condition
from rcdm.core.process.gaussian import GaussianProcess
from rcdm.core.query import Network, Query
from rcdm.pipelines.calling.caches import empty_caches
from rcdm.pipelines.calling.calls import (
    Forward,
    NetworkCall,
    blank,
    copies_in,
    evaluate,
    invoke,
    network_for,
    read,
    recast,
    reply,
    same,
    united,
)
from rcdm.pipelines.calling.clock import Clock
from rcdm.pipelines.calling.layout import Layout
from rcdm.pipelines.calling.networks import execution_device, member, ready, uncompiled

_MOST_SIZES = 256


@frozen(eq=False)
class Connection:
    """A pipeline's network, with the way that it is called and the process that its outputs are read in.

    It computes on `device`, under `autocast` to `precision`. While it is `serving`, its user may move it, and rcdm's
    runs pass torch.compile by, so that the graphs of live requests are left alone. Lone calls always do: they come in
    many shapes, each of which would be compiled.
    """

    network: nn.Module
    layout: Layout
    process: GaussianProcess
    device: torch.device
    precision: Precision = "fp32"
    serving: bool = False
    _sized: dict[torch.Size, GaussianProcess] = field(default=Factory(dict), init=False)

    def process_for(self, x: Tensor) -> GaussianProcess:
        """The process, on the space of these latents."""
        shape, space = x.shape[1:], self.process.space
        if shape == space.shape:
            return self.process.bare
        process = self._sized.get(shape) or evolve(self.process.bare, space=evolve(space, shape=shape))
        if len(self._sized) < _MOST_SIZES:
            self._sized[shape] = process
        return process

    def __call__(self, query: Query) -> Tensor:
        """A lone call, outside any run. The query may lie on any device, and the answer comes back to that one."""
        device = execution_device(self.network) if self.serving else self.device
        x, y = query.x.to(device), recast(query.y.to(device), member(self.network))
        with empty_caches(self.network), autocast(device, self.precision):
            output = evaluate(lambda name: uncompiled(ready(self.network, name)), self.layout, x, query.t, y)
        return self.process.predict(output.to(query.x.device), query.x, query.t)


class CallAdapter:
    """Turns the calls of one request into queries, in order. It belongs to that request's thread.

    Given the request's `scheduler`, it waits for the device only during the first step.
    """

    call: NetworkCall
    query: Query

    def __init__(self, connection: Connection, scheduler: Any = None) -> None:
        self.connection, self.turn, self._started = connection, 0, False
        self._clock = Clock(scheduler)
        self._place: int | None = None
        self._earlier: dict[int, tuple[NetworkCall, Condition]] = {}
        self._copies: dict[tuple[int, torch.Size], int] = {}
        self._result: Any = None
        self._untouched: Tensor | None = None

    @full_precision()
    def __call__(self, call: NetworkCall, answer: Network, forward: Forward | None = None) -> Any:
        """What to return to the pipeline, which is `answer`'s prediction in the network's own form.

        `forward` is what the pipeline called, if that is not the network itself but a compiled form of it.
        """
        layout, process = self.connection.layout, self.connection.process
        x = call.latents(layout).float()
        t, again = self._when(call, x)
        self.call, self.turn, self._started, self._forward = call, self.turn + 1 if again else 0, True, forward
        self.query = Query(self.connection.process_for(x), x, t, self._condition(x, t))
        self._result = self._untouched = None
        prediction = answer(self.query)
        # A conversion there and back would round what nobody has changed.
        kept = None if self._untouched is None else prediction == self._untouched
        return reply(call, layout, process.output(prediction, x, t), self._result, kept)

    def _when(self, call: NetworkCall, x: Tensor) -> tuple[float, bool]:
        """The call's time, and whether it asks again about the samples of the call before, for another branch."""
        before, place = self._place, self._clock.place(call.timestep)
        self._place = place
        t = call.time(self.connection.layout) if place is None or call.timestep.is_cpu else self._clock.time(place)
        if not self._started or t != self.query.t:
            return t, False
        if place is None or x.is_cpu:
            return t, x is self.query.x or same(x, self.query.x[-len(x) :])
        return t, place == before

    def _condition(self, x: Tensor, t: float) -> Condition:
        def copies() -> int:
            if (key := (self.turn, x.shape)) not in self._copies:
                self._copies[key] = copies_in(x)
            return self._copies[key]

        y = self.call.condition_like(*self._earlier[self.turn], t) if self.turn in self._earlier else None
        if y is None:
            y = self.call.condition(self.connection.layout, x, t, self.turn, copies)
            self._earlier[self.turn] = self.call, y
        return y

    def network(self, query: Query) -> Tensor:
        """The first question about all the rows is the run's own call, which caches see. Any other is a lone one."""
        connection, layout, own = self.connection, self.connection.layout, self.query
        if isinstance(query.y, Tensor):
            query = query.given(blank(own.y, len(query.x)))
        reseated = query.y is not own.y and (layout.rigid or len(query.y.shared) > 1)
        elsewhere = network_for(layout, query.t, query.y) not in (self.call.network, None)
        if self._result is not None or query.x.shape != own.x.shape or reseated or elsewhere:
            return connection(query)
        network = ready(connection.network, self.call.network)
        forward = self._forward or (uncompiled(network) if connection.serving else network)
        unchanged = query.x is own.x and query.t == own.t and query.y is own.y
        with autocast(query.x.device, connection.precision):
            if unchanged:
                self._result = forward(*self.call.args, **self.call.kwargs)
            else:
                self._result = invoke(forward, layout, query.x, query.t, query.y)
        prediction = connection.process.predict(read(self._result, layout, query.x), query.x, query.t)
        self._untouched = prediction if unchanged else None
        return prediction.clone()  # whoever asked may change it in place


def conditional_part(queries: Sequence[Query]) -> Query:
    """The conditional rows of a step's queries, with the unconditional ones as their "no condition"."""
    first = next((query for query in queries if query.y.given.any()), None)
    if first is None:
        return queries[0]
    query, others = first[first.y.given], [other.y for other in queries if not other.y.given.any()]
    if query.y.null is None and others and len(others[0]) == len(query.x):
        return query.given(united(query.y, others[0]))
    return query
