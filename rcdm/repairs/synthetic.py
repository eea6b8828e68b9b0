"""Questions that have the form of a request's, and nothing of its content."""

import math
from typing import Any

import torch
from torch import Tensor

from rcdm.base.noise import Noise
from rcdm.core.condition import Condition, Conditions
from rcdm.core.signature import rms

# In a pipeline's condition these say where a row stood in its call, and how the time was written.
_STRUCTURE = ("#row", "#form", "timestep")
_ROWS_IN_A_FORM = "own"


def noise_like(x: Tensor, *names: str | int) -> Tensor:
    """Standard normal, on the CPU, and always the same for these names."""
    return Noise.seeded(0, 1).fork("synthetic", *names).normal((x.numel(),)).view(x.shape)


def synthetic_condition(y: Conditions) -> Conditions:
    """A condition of the same shapes, on the CPU. One-hot classes stay, since they are rcdm's own choice.

    Masks, labels and ids become ones, unless they are all zero: a table may have just one row. Anything else becomes
    noise, whose size is the nearest power of two.
    """
    if isinstance(y, Tensor):
        return y.to("cpu", copy=True)
    return Condition(_replaced(y.tree, (), True), None, y.given.to("cpu", copy=True), _replaced(y.shared, (), False))


def _replaced(value: Any, path: tuple[str | int, ...], by_row: bool) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(x, (*path, key), by_row or key == _ROWS_IN_A_FORM) for key, x in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_replaced(x, (*path, place), by_row) for place, x in enumerate(value))
    if not isinstance(value, Tensor):
        return value
    x = value.detach().to("cpu", copy=True)
    # Integers that all rows share are tables of positions and lengths, which the network cannot do without.
    is_table = not (by_row or x.is_floating_point() or x.is_complex() or x.dtype == torch.bool)
    if is_table or not x.numel() or (path and path[-1] in _STRUCTURE):
        return x
    if not x.is_floating_point() or torch.equal(x, x.round()):
        return torch.full_like(x, bool(x.any()))
    size = rms(x.double().nan_to_num(0, 0, 0)) or 1.0
    return (2.0 ** round(math.log2(size)) * noise_like(x, *path)).to(x.dtype)
