"""Whether a network still has the weights that a repair was fitted to, under whatever has been done to it since.

A repair for weights takes away the error d of the degraded weights. On weights whose error is e, it helps if
|e − d| < |e|, which is when e holds more than half of d: ⟨e, d⟩ / ⟨d, d⟩ > ½. A fused adapter adds to e something that
has nothing to do with d, and quantising from bf16 changes only a few codes, so both leave that share near 1. For the
healthy network, or one that was quantised in another way, it is near 0.
"""

import math
from collections.abc import Mapping

import torch
from attrs import frozen
from torch import Tensor, nn

from rcdm.core.sketch import VALUES, Sketch, plain, sampled
from rcdm.core.weights import Layer, layers_of, network_in

_CAST = 0.003  # the most by which a cast to bfloat16 moves a sketch, as a share of its size
_TWO_CASTS = 2 * _CAST  # of scales and of their products with the codes
_HELPS = 0.5
_RESTORED = 0.3  # a layer with less than this share of its error is the healthy one
_COARSER = 2.0
_STANDARD_ERRORS = 2.0
_RUN, _RUNS = 32, 8  # no format shares a scale among many more neighbours than this
_DISTINCT = 0.8  # of the neighbours in a run; fewer than this lie on a grid


@frozen
class Recognition:
    """`lost` says why these are not the weights that were fitted to. `adapted` says that they only are in essence."""

    lost: str = ""
    adapted: bool = False


def damaged_weights(degraded: Sketch, healthy: Sketch) -> dict[str, Tensor]:
    """The healthy values of the weights that differ by more than a cast explains."""
    theirs = degraded.rows
    return {name: x for name, x in healthy.rows.items() if name in theirs and _differ(x, theirs[name], _CAST)}


def _differ(a: Tensor, b: Tensor, share: float) -> bool:
    return bool((a - b).norm() > share * a.norm())


def recognised(module: nn.Module, fitted: Sketch, healthy: Sketch | None, in_use: bool = False) -> Recognition:
    """`healthy` holds the damaged weights as they should be, and a repair of format 2 has none.

    Where the evidence is weak, a repair that is already `in_use` stays so, and any other is refused.
    """
    network, own = network_in(module), fitted.rows
    now, layers, modules = Sketch.of(module, own).rows, layers_of(module), dict(network.named_modules())
    if not now:
        return Recognition("the two have no weights in common")
    moved = [name for name, x in now.items() if _differ(own[name], x, _TWO_CASTS)]
    if healthy is None:
        moved = [name for name in moved if not _as_format_2_read_it(network, name, own[name])]
    right = {} if healthy is None else healthy.rows
    # The error that each damaged weight has now, as a multiple of the one that it had.
    growth = {name: float((now[name] - x).norm() / (own[name] - x).norm()) for name, x in right.items() if name in now}
    for name in (name for name, ratio in growth.items() if ratio < _RESTORED):
        return Recognition(f"{name} is the healthy network's, and not what it was when the repair was fitted")
    for name in moved:
        owner, _, key = name.rpartition(".")
        # An adapter that is fused into a quantised layer has that layer quantised again.
        if growth.get(name, math.inf) <= _COARSER or hasattr(modules.get(owner), "get_base_layer"):
            continue
        if not (right and _may_hold_an_adapter(layers[owner], key)):
            return Recognition(f"{name} is not what it was when the repair was fitted")
    share, doubt = _share_of_the_error(now, own, right)
    if share + _STANDARD_ERRORS * doubt * (1 if in_use else -1) <= _HELPS:
        return Recognition(f"{(moved or list(right))[0]} is not what it was when the repair was fitted")
    return Recognition(adapted=bool(moved) or any(hasattr(x, "get_base_layer") for x in modules.values()))


def _share_of_the_error(
    now: Mapping[str, Tensor], fitted: Mapping[str, Tensor], healthy: Mapping[str, Tensor]
) -> tuple[float, float]:
    """⟨e, d⟩ / ⟨d, d⟩ and its standard error. A layer counts for less, the more has been added to it."""
    names = [name for name in healthy if name in now]
    if not names:
        return 1.0, 0.0
    d, e = (torch.stack([weights[name] - healthy[name] for name in names]).double() for weights in (fitted, now))
    sizes = d.square().sum(1)
    shares = (e * d).sum(1) / sizes
    rest = (e - shares[:, None] * d).square().sum(1) / sizes
    weights = 1 / (1 + rest) / (1 / (1 + rest)).sum()
    return float(weights @ shares), math.sqrt(weights.square() @ rest / VALUES)


def _may_hold_an_adapter(layer: Layer, key: str) -> bool:
    """Neighbours in a quantised or pruned matrix repeat each other's values. With an adapter fused in, they do not."""
    weight = layer.parameters()[key]
    if weight.ndim < 2:
        return False
    runs = weight[:_RUNS].flatten(1)[:, :_RUN].float().nan_to_num(0, 0, 0).cpu().sort().values
    return int((runs.diff() != 0).sum()) + len(runs) >= _DISTINCT * runs.numel()


def _as_format_2_read_it(network: nn.Module, name: str, row: Tensor) -> bool:
    """It took a parameter as it stood: bitsandbytes' codes, or the weight that an unfrozen quanto layer rounds."""
    owner, _, key = name.rpartition(".")
    weight = network.get_submodule(owner)._parameters.get(key)
    return weight is not None and not weight.is_meta and not _differ(row, sampled(plain(weight)), _TWO_CASTS)
