"""From the tensors of one SDNQ layer to its weight."""

import functools
import math

import torch
from attrs import frozen
from torch import Tensor

from rcdm_plugins.formats.sdnq_codes import bits_of, is_packed, numbers

SCALES = ("scale", "zero_point", "scale_2", "scale_zero_point", "zero_point_scale", "zero_point_2")
KEYS = ("weight", *SCALES, "svd_up", "svd_down")

_SMALLEST_ROTATION = 4


@frozen(kw_only=True)
class Storage:
    """What a layer's tensors do not say of themselves. The fields are named as in a folder's configuration."""

    shape: tuple[int, ...]
    weights_dtype: str
    scale_dtype: str | None = None
    zero_point_dtype: str | None = None
    use_codebook: bool = False
    use_codebook_scale: bool = False
    use_hadamard: bool = False
    hadamard_group_size: int = 256

    def unpack(self, tensors: dict[str, Tensor], dtype: torch.dtype = torch.float32) -> Tensor:
        """The weight, computed in float32 whatever the layer's `dtype`."""
        outputs, inputs = self.shape[0], math.prod(self.shape[1:])
        values = numbers(tensors["weight"], self.weights_dtype)
        scale = self._expanded(tensors, "scale", self.scale_dtype, "scale_2", "scale_zero_point")
        weight = values.reshape(inputs, outputs) if is_transposed(tensors) else values.reshape(self._grouped(scale))
        weight = scale.gather(scale.ndim - len(self.shape) + 1, weight.long()) if self.use_codebook else weight * scale
        if "zero_point" in tensors:
            weight += self._expanded(tensors, "zero_point", self.zero_point_dtype, "zero_point_scale", "zero_point_2")
        weight = weight.T if is_transposed(tensors) else weight.reshape(outputs, inputs)
        if "svd_up" in tensors:
            up, down = tensors["svd_up"].float(), tensors["svd_down"].float()
            weight = weight + (up @ down if (len(up), down.shape[1]) == (outputs, inputs) else up.T @ down.T)
        size = math.gcd(self.shape[1], 2 ** (self.hadamard_group_size.bit_length() - 1))
        if self.use_hadamard and size >= _SMALLEST_ROTATION:
            weight = weight.reshape(-1, size) @ _rotation(size).to(weight.device)
        return weight.reshape(self.shape)

    def _expanded(self, tensors: dict[str, Tensor], key: str, name: str | None, factor: str, offset: str) -> Tensor:
        """Scales or zero points, which may be quantised in their turn."""
        if factor not in tensors:
            return tensors[key].float()
        values = numbers(tensors[key], str(name))
        if is_packed(tensors[key], str(name)):
            entries = 2 ** bits_of(self.weights_dtype) if self.use_codebook else 1
            values = values.reshape(self.shape[0], -1, entries, *self.shape[2:])
        if self.use_codebook_scale:
            return tensors[factor].float()[values.long()]
        return values * tensors[factor].float() + (tensors[offset].float() if offset in tensors else 0)

    def _grouped(self, scale: Tensor) -> tuple[int, ...]:
        """The weight's shape, with its second axis split if the scales have an axis for groups."""
        if scale.ndim == len(self.shape):
            return self.shape
        split = (scale.shape[1], -1) if self.use_codebook or scale.shape[2] == 1 else (-1, scale.shape[2])
        return (self.shape[0], *split, *self.shape[2:])


def is_transposed(tensors: dict[str, Tensor]) -> bool:
    """Whether the weight lies ready for a product of 8-bit matrices, with a column for each output."""
    return (
        tensors["scale"].ndim == 2
        and len(tensors["scale"]) == 1 < tensors["scale"].shape[1] == tensors["weight"].shape[-1]
    )


@functools.cache
def _rotation(size: int) -> Tensor:
    """A Hadamard matrix that is its own inverse: the regular one for a power of 4, and else Sylvester's."""
    seed = 1 - 2 * torch.eye(4).flip(0) if size.bit_length() % 2 else torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    matrix = seed
    while len(matrix) < size:
        matrix = torch.kron(matrix, seed)
    return matrix / math.sqrt(size)
