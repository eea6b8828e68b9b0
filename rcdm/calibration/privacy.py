"""The layers whose statistics would give a request away."""

from typing import Any

import torch
from torch import Tensor

from rcdm.base.tensor_files import tensor_digest
from rcdm.base.trees import leaves
from rcdm.calibration.blocks import is_matrix
from rcdm.calibration.trajectories import Calibration
from rcdm.core.condition import Condition
from rcdm.core.query import Query
from rcdm.core.weights import Layer

FEWEST_TO_HIDE_AMONG = 8


@torch.no_grad()
def revealing_layers(calibration: Calibration) -> list[str]:
    """The layers that see nothing but the request, if there are too few requests for an average to hide one.

    A bias that makes good such a layer's mean error is its error times the prompt's embedding, which anyone who has
    both networks could solve for. So these layers are fitted as if any input were as likely as any other.
    """
    runs = [run for run in calibration.examples if run and isinstance(run[0].query.y, Condition)]
    if not runs or len({key for run in runs for key in _requests(run[0].query.y)}) >= FEWEST_TO_HIDE_AMONG:
        return []
    revealing: dict[str, bool] = {}
    # The first step and the last may go to different networks.
    for example in (runs[0][0], runs[0][-1]):
        query = example[:1].to(calibration.walk.device).query
        moved = query.at(query.x + 1).when(query.t * 0.9)
        before, after = _inputs(calibration, query), _inputs(calibration, moved)
        revealing |= {name: digest == after.get(name) for name, digest in before.items()}
    return [name for name, is_revealing in revealing.items() if is_revealing]


def _requests(y: Condition) -> list[str]:
    rows = (y[row : row + 1] for row in y.given.nonzero()[:, 0].tolist())
    return [tensor_digest({str(i): x for i, x in enumerate(leaves(row.tree)) if x.is_floating_point()}) for row in rows]


def _inputs(calibration: Calibration, query: Query) -> dict[str, str]:
    walk, digests = calibration.walk, {}

    def seen(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Tensor:
        x = (*args, *kwargs.values())[0]
        digests[layer.name] = tensor_digest({"": x.float().square().sum(-1)})
        return output

    with walk.hooking([name for name, layer in walk.layers.items() if is_matrix(layer.module)], seen):
        walk.program.call(query)
    return digests
