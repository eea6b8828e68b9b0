"""How much work a repair inside a network is given. It follows from the network's size, never from a clock."""

from contextlib import ExitStack
from typing import Any

import torch
from attrs import frozen
from torch import Tensor, nn

from rcdm.core.program import Program

_TRAINING_OPERATIONS = 2e12  # multiply-adds of the forward passes: about 100 s of one core, backward ones included
_LARGE = 1e9  # multiply-adds a row, above which arithmetic and not Python takes the time


@frozen(kw_only=True)
class Effort:
    """`samples` healthy runs are learned from, and `held_out` judge the result.

    The closed form traces `traced_rows` rows at each of a few times. Each of `steps` gradient steps takes `rows_a_step`
    rows.
    """

    samples: int
    held_out: int
    traced_rows: int
    steps: int
    rows_a_step: int

    @classmethod
    def of(cls, healthy: Program, steps: int | None = None) -> "Effort":
        cost = operations_a_row(healthy)
        rows = _TRAINING_OPERATIONS / cost
        batch = _within(_LARGE / 2 / cost, 2, 16)
        steps = _within(rows / batch, 150, 1000) if steps is None else steps
        return cls(
            samples=_within(steps * batch / 50, 8, 256),
            held_out=_within(rows / 200, 4, 32),
            traced_rows=_within(rows / 300, 2, 16),
            steps=steps,
            rows_a_step=batch,
        )


def _within(value: float, least: int, most: int) -> int:
    return max(least, min(most, round(value)))


@torch.no_grad()
def operations_a_row(program: Program) -> float:
    """Multiply-adds in the linear layers and convolutions, for one row of one call."""
    assert program.module is not None
    query, counts = program.first_query(1), [1.0]

    def count(layer: Any, _: Any, output: Tensor) -> None:
        counts.append(output.numel() * layer.weight.numel() / len(layer.weight))

    with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
        for layer in program.module.modules():
            if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
                hooks.enter_context(layer.register_forward_hook(count))
        program.call(query)
    return sum(counts) / len(query.x)
