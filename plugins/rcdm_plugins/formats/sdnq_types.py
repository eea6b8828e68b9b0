"""The types that `compress` may store a layer in, in an SDNQ folder."""

import math
from collections.abc import Sequence

import torch
from attrs import frozen
from torch import Tensor

from rcdm.formats import Grid, Lattice, Quantised, best_ranges
from rcdm_plugins.formats.sdnq_codes import pack, packed_shape, run_length

# The loader casts scales to the network's precision, and only these come through every such cast unchanged.
SCALE_TYPE = torch.bfloat16

_BITS = range(2, 9)
_GROUPS = (128, 32)
_FEWEST_SIGNED_BITS = 3  # two bits give -2, -1, 0 and 1, which waste much
_MOST_BITS_FOR_SMALL_GROUPS = 5


@frozen
class Integers(Grid):
    """Whole numbers with a scale for each `group` of input channels, or for each row. Unsigned ones have a zero point.

    In a convolution, each position of the kernel has groups of its own.
    """

    bits: int
    signed: bool
    group: int | None = None

    @property
    def dtype_name(self) -> str:
        return f"{'' if self.signed else 'u'}int{self.bits}"

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.dtype_name}/{self.group}" if self.group else self.dtype_name

    def _splits(self, shape: Sequence[int]) -> bool:
        return self.group is not None and self.group < shape[1]

    def options(self, shape: Sequence[int]) -> dict[str, int | str]:
        """The layer's entry in the folder's configuration."""
        return {
            "weights_dtype": self.dtype_name,
            "group_size": self.group if self.group and self._splits(shape) else -1,
        }

    def shapes(self, shape: Sequence[int]) -> dict[str, Tensor]:
        """Its tensors in the file, on the meta device."""
        outputs, channels, *kernel = shape
        groups = [channels // self.group] if self.group and self._splits(shape) else []
        scale = torch.empty(outputs, *groups, 1, *(kernel if self.group else [1] * len(kernel)), device="meta")
        if self.bits < 8:
            weight = torch.empty(packed_shape(math.prod(shape), self.bits), dtype=torch.uint8, device="meta")
        else:
            grouped = (outputs, *groups, channels // math.prod(groups), *kernel)
            weight = torch.empty(grouped, dtype=torch.int8 if self.signed else torch.uint8, device="meta")
        return {"weight": weight} | dict.fromkeys(["scale", "zero_point"][: 2 - self.signed], scale.to(SCALE_TYPE))

    def size(self, shape: Sequence[int]) -> int:
        count = math.prod(shape)
        scales = count // self.group if self.group else shape[0]
        return count * self.bits // 8 + scales * (2 - self.signed) * SCALE_TYPE.itemsize

    def lattice(self, weight: Tensor, importance: Tensor, shape: Sequence[int]) -> Lattice:
        columns = torch.arange(weight.shape[1], device=weight.device)
        if self.group:
            members = columns.view(-1, self.group, math.prod(shape[2:])).transpose(1, 2).flatten(0, 1)
        else:
            members = columns[None]
        group = members.flatten().argsort() // members.shape[1]
        levels = torch.arange(2.0**self.bits, device=weight.device) - self.signed * 2 ** (self.bits - 1)
        scale, offset = best_ranges(weight[:, members], importance[members], levels, self.signed)
        return Lattice(levels, scale.to(SCALE_TYPE).float(), offset.to(SCALE_TYPE).float(), group)

    def tensors(self, layer: Quantised, shape: Sequence[int]) -> dict[str, Tensor]:
        assert layer.lattice is not None
        codes = pack(layer.codes, self.bits) if self.bits < 8 else layer.lattice.levels[layer.codes.int()]
        values = {"weight": codes, "scale": layer.lattice.scale, "zero_point": layer.lattice.offset}
        return {key: values[key].to(x.dtype).reshape(x.shape) for key, x in self.shapes(shape).items()}


def ladder(shape: Sequence[int]) -> list[Integers]:
    """At each number of bits: a zero point and a scale for each row, and scales for large and for small groups."""
    channels, kernel = shape[1], math.prod(shape[2:])
    sizes = {next((size for size in range(most, most // 2, -1) if channels % size == 0), 0) for most in _GROUPS}
    groups = sorted((size for size in sizes if size and size < channels * kernel), reverse=True)
    types = []
    for bits in _BITS:
        if math.prod(shape) % run_length(bits) == 0:
            fitting = [size for size in groups if size > _GROUPS[-1] or bits <= _MOST_BITS_FOR_SMALL_GROUPS]
            types += [Integers(bits, False), *(Integers(bits, bits >= _FEWEST_SIGNED_BITS, size) for size in fitting)]
    return types
