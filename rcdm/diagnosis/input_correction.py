"""Undoing mixed-up settings, by putting the question to the network in its own terms."""

import torch
from attrs import fields, frozen
from torch import Tensor

from rcdm.core.process.gaussian import GaussianProcess, Units
from rcdm.core.query import Network, Query
from rcdm.diagnosis.curve import Curve


def _indices(order: tuple[int, ...], like: Tensor) -> Tensor:
    """Indexing by a list would make a served step wait for the device."""
    return torch.tensor(order).to(like.device, non_blocking=True)


@frozen(eq=False, kw_only=True)
class InputCorrection:
    """How to change a query, and how to read the answer.

    The network is asked about (x − `shift`) / `scale` with its channels in the order `channels_in`, at the time
    `clock[0]`·t + `clock[1]` or `schedule`(t), with class c given as `classes[c]`, and the condition times `strength`.
    The answer's channels are put in the order `channels_out`. If it is `misread`, it was made in the first of those
    units and taken for the second.

    With `raw` the mix-up lies inside the network's call, where it spoils the output but not its conversion.
    """

    shift: float = 0.0
    scale: float = 1.0
    channels_in: tuple[int, ...] = ()
    channels_out: tuple[int, ...] = ()
    clock: tuple[float, float] = (1.0, 0.0)
    schedule: Curve | None = None
    classes: tuple[int, ...] = ()
    strength: float = 1.0
    misread: tuple[Units, Units] | None = None
    raw: bool = False

    def question(self, query: Query) -> Query:
        x, y = query.x, query.y
        if self.shift or self.scale != 1:
            x = (x - self.shift) / self.scale
        if self.channels_in:
            x = x[:, _indices(self.channels_in, x)]
        if self.classes and isinstance(y, Tensor):
            y = torch.zeros_like(y).index_copy(1, _indices(self.classes, y), y)
        if self.strength != 1:
            y = self.strength * y
        t = float(self.schedule.at(query.t)) if self.schedule else self.clock[0] * query.t + self.clock[1]
        return query if x is query.x and y is query.y and t == query.t else Query(query.process, x, t, y)

    def reading(self, answer: Tensor, asked: Query, query: Query) -> Tensor:
        """The prediction for `query`, from the answer to the question that was `asked` in its place."""
        process = query.process
        if self.raw:
            answer = process.output(answer, asked.x, asked.t)
        if self.channels_out:
            answer = answer[:, _indices(self.channels_out, answer)]
        if self.raw:
            answer = process.predict(answer, query.x, query.t)
        if self.misread and isinstance(process, GaussianProcess):
            made, read = self.misread
            value = process.convert(answer, query.x, query.t, process.units, read)
            answer = process.convert(value, query.x, query.t, made, process.units)
        return answer

    def ask(self, network: Network, query: Query) -> Tensor:
        asked = self.question(query)
        return self.reading(network(asked), asked, query)

    @property
    def changes(self) -> bool:
        return any(
            getattr(self, field.name) != field.default for field in fields(InputCorrection) if field.name != "raw"
        )
