"""The types that a layer's weights can be stored in. A weight is always seen as `weight.flatten(1)`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from attrs import Factory, evolve, frozen
from torch import Tensor

from rcdm.base.trees import map_tensors

_RANGE_SHARES = (1.0, 0.94, 0.87, 0.79, 0.7, 0.6, 0.5)
_TINY = 1e-30


@frozen(eq=False)
class Lattice:
    """The values that one layer's weights may take, which are scale · levels[code] + offset.

    `levels` rise, and there are at most 256. `scale` and `offset` are `(outputs, groups)`, as the loader will compute
    them, and `group` is `(inputs,)`, with each column's group. `stored` is whatever else the format needs in order to
    write them: each tensor in it has a row for each output, or is a single number.
    """

    levels: Tensor
    scale: Tensor
    offset: Tensor
    group: Tensor
    stored: dict[str, Tensor] = Factory(dict)

    def __getitem__(self, rows: slice) -> "Lattice":
        stored = map_tensors(lambda x: x[rows] if x.ndim else x, self.stored)
        return evolve(self, scale=self.scale[rows], offset=self.offset[rows], stored=stored)

    def nearest(self, weight: Tensor) -> Tensor:
        """The uint8 code of the value that is nearest to each weight."""
        return nearest_level((weight - self.offset[:, self.group]) / self.scale[:, self.group], self.levels).byte()

    def values(self, codes: Tensor) -> Tensor:
        return self.levels[codes.long()] * self.scale[:, self.group] + self.offset[:, self.group]


def nearest_level(x: Tensor, levels: Tensor) -> Tensor:
    """The index of the nearest of the rising `levels`. A group whose scale is 0 gives NaN here, and gets any level."""
    return torch.bucketize(x.contiguous(), (levels[1:] + levels[:-1]) / 2)


@frozen(eq=False)
class Floats:
    """A layer that is kept as floats."""

    name: str
    dtype: torch.dtype

    def size(self, shape: Sequence[int]) -> int:
        return torch.Size(shape).numel() * self.dtype.itemsize


class Grid(ABC):
    """A quantised type. Its `name` is what users see, and tells it from the other types of its format."""

    name: str

    @abstractmethod
    def size(self, shape: Sequence[int]) -> int:
        """The bytes that a weight of this shape takes, with its scales."""

    @abstractmethod
    def lattice(self, weight: Tensor, importance: Tensor, shape: Sequence[int]) -> Lattice:
        """Choose the scales for a float32 `weight`, on its device. Its rows may be only some of a layer of `shape`.

        `importance` is `(inputs,)`: the cost of a squared error in each column.
        """

    def round_inputs(self, x: Tensor) -> Tensor | None:
        """`(positions, inputs)` as the layer will see them, or None if this type leaves activations alone."""
        return None


@frozen(eq=False)
class Quantised:
    """One layer, ready to be written.

    With a `Grid`, `codes` are uint8 places in the `lattice`. With `Floats` they are the weights, and there is no
    lattice. Both are `(outputs, inputs)`. The `low_rank` term, `up @ down`, is added to their values.
    `largest_input` is the largest size of any input that the layer met in calibration.
    """

    type: Any
    codes: Tensor
    lattice: Lattice | None = None
    bias: Tensor | None = None
    low_rank: tuple[Tensor, Tensor] | None = None
    largest_input: float | None = None

    def weight(self) -> Tensor:
        values = self.lattice.values(self.codes) if self.lattice else self.codes.float()
        return values + self.low_rank[0].float() @ self.low_rank[1].float() if self.low_rank else values


def best_ranges(groups: Tensor, importance: Tensor, levels: Tensor, symmetric: bool) -> tuple[Tensor, Tensor]:
    """The scale and the offset with the least weighted error, for each of `(..., size)` groups of weights.

    Without an offset, a scale may be negative, so that the longer side of the `levels` meets the largest weight.
    """
    low, high = groups.aminmax(dim=-1, keepdim=True)
    if symmetric:
        longest = levels[levels.abs().argmax()]
        largest = torch.where(-low > high, low, high)
        widest = (largest / longest).abs() if levels[0] == -levels[-1] else largest / longest
        centre, middle = torch.zeros_like(low), levels.new_zeros(())
    else:
        widest, centre, middle = (high - low) / (levels[-1] - levels[0]), (low + high) / 2, (levels[0] + levels[-1]) / 2
    best, least = widest, torch.full_like(widest, torch.inf)
    evenly_spaced = bool((levels.diff() == 1).all())
    for share in _RANGE_SHARES:
        scale = share * widest
        x = (groups - centre) / torch.where(scale == 0, _TINY, scale) + middle
        rounded = x.round().clamp(levels[0], levels[-1]) if evenly_spaced else levels[nearest_level(x, levels)]
        cost = (rounded.sub_(x).square_() * importance).sum(-1, keepdim=True) * scale.square()
        best, least = torch.where(cost < least, scale, best), cost.minimum(least)
    return best[..., 0], (centre - best * middle)[..., 0]
