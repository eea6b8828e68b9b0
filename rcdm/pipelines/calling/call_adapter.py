"""Handing a pipeline's calls to something that answers queries."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from attrs import Factory, evolve, field, frozen
from torch import Tensor, nn

from rcdm.core.condition import Condition
from rcdm.core.process.gaussian import GaussianProcess
from rcdm.core.query import Network, Query
from rcdm.pipelines.calling.caches import empty_caches
from rcdm.pipelines.calling.calls import Call, Forward, blank, evaluate, invoke, read, recast, reply, same, united
from rcdm.pipelines.calling.layout import Layout

_MOST_SIZES = 256


@frozen(eq=False)
class Connection:
    """A pipeline's network, with the way that it is called and the process that its outputs are read in.

    Lone calls come in many shapes, and a compiled network would compile for each, so they are `eager`. That switch is
    the whole process's, and cannot be used while other threads are serving.
    """

    network: nn.Module
    layout: Layout
    process: GaussianProcess
    eager: bool = True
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
        """A lone call, outside any run."""
        y = recast(query.y, self.network)
        with empty_caches(self.network), torch.compiler.set_stance("force_eager") if self.eager else nullcontext():
            output = evaluate(self.network, self.layout, query.x, query.t, y)
        return self.process.predict(output, query.x, query.t)


class CallAdapter:
    """Turns the calls of one request into queries, in order. It belongs to that request's thread."""

    call: Call
    query: Query

    def __init__(self, connection: Connection) -> None:
        self.connection, self.turn, self._started = connection, 0, False
        self._earlier: dict[int, tuple[Call, Condition]] = {}
        self._result: Any = None
        self._untouched: Tensor | None = None

    def __call__(self, call: Call, answer: Network, forward: Forward | None = None) -> Any:
        """What to return to the pipeline, which is `answer`'s prediction in the network's own form.

        `forward` is what the pipeline called, if that is not the network itself but a compiled form of it.
        """
        self._forward = self.connection.network if forward is None else forward
        layout, process = self.connection.layout, self.connection.process
        x, t = call.latents(layout).float(), call.time(layout)
        again = self._started and t == self.query.t and (x is self.query.x or same(x, self.query.x[-len(x) :]))
        self.call, self.turn, self._started = call, self.turn + 1 if again else 0, True
        y = call.condition_like(*self._earlier[self.turn], t) if self.turn in self._earlier else None
        if y is None:
            y = call.condition(layout, x, t, self.turn)
            self._earlier[self.turn] = call, y
        self.query = Query(self.connection.process_for(x), x, t, y)
        self._result = self._untouched = None
        prediction = answer(self.query)
        if self._untouched is not None and torch.equal(prediction, self._untouched):
            return self._result
        return reply(call, layout, process.output(prediction, x, t), self._result)

    def network(self, query: Query) -> Tensor:
        """The first question about all the rows is the run's own call, which caches see. Any other is a lone one."""
        connection, own = self.connection, self.query
        if isinstance(query.y, Tensor):
            query = query.given(blank(own.y, len(query.x)))
        reseated = query.y is not own.y and (connection.layout.rigid or len(query.y.shared) > 1)
        if self._result is not None or query.x.shape != own.x.shape or reseated:
            return connection(query)
        unchanged = query.x is own.x and query.t == own.t and query.y is own.y
        if unchanged:
            self._result = self._forward(*self.call.args, **self.call.kwargs)
        else:
            self._result = invoke(self._forward, connection.layout, query.x, query.t, query.y)
        prediction = connection.process.predict(read(self._result, connection.layout, query.x), query.x, query.t)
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
