"""Comfy's quantised types, which round a layer's inputs as well as its weights."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from rcdm.formats import Grid, Lattice, best_ranges, nearest_level

FP8 = torch.float8_e4m3fn
HEADROOM = 4
"""How many times larger than any in calibration an input may be, before it is clipped."""

_LARGEST_FP8 = torch.finfo(FP8).max
_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_LEAST_SCALE = 2.0**-100
_WEIGHTS_AT_ONCE = 2**22


class ComfyGrid(Grid):
    """`marker` is the type's name in a file. `largest` is the greatest level of an input, if one scale serves all."""

    marker: str
    largest: float | None = None

    def fits(self, shape: Sequence[int]) -> bool:
        return True

    @abstractmethod
    def shapes(self, rows: int, columns: int) -> dict[str, Tensor]:
        """A tensor on the meta device for each of `packed`."""

    @abstractmethod
    def packed(self, codes: Tensor, lattice: Lattice) -> dict[str, Tensor]:
        """What the file holds for the weight, by the ends of the names."""

    def size(self, shape: Sequence[int]) -> int:
        return sum(x.nbytes for x in self.shapes(*shape).values())

    def input_scale(self, largest_input: Tensor) -> Tensor:
        assert self.largest
        return _power_of_two(HEADROOM * torch.where(largest_input > 0, largest_input, 1.0) / self.largest)


def _empty(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _power_of_two(x: Tensor) -> Tensor:
    """The next one up. Floats lose nothing by such a scale, and the loader multiplies by it exactly, even in bf16."""
    return x.float().clamp(min=_LEAST_SCALE).log2().ceil().exp2()


def _fp8(x: Tensor) -> Tensor:
    return x.clamp(-_LARGEST_FP8, _LARGEST_FP8).to(FP8).float()


def _fp8_sizes(device: torch.device) -> Tensor:
    """Every fp8 number from 0 up. Each one's place is its byte."""
    return torch.arange(127, dtype=torch.uint8).view(FP8).float().to(device)


def _signed(sizes: Tensor) -> Tensor:
    return torch.cat([-sizes[1:].flip(0), sizes])


def _sign_and_size(codes: Tensor, bits: int, sizes: int) -> Tensor:
    """The bits of a float, from its place among the `_signed` levels."""
    zero = sizes - 1
    return torch.where(codes < zero, 2 ** (bits - 1) + zero - codes, codes - zero)


def _by_row(levels: Tensor, scale: Tensor, weight: Tensor, stored: dict[str, Tensor]) -> Lattice:
    group = torch.zeros(weight.shape[1], dtype=torch.long, device=weight.device)
    return Lattice(levels, scale, torch.zeros_like(scale), group, stored)


class Int8(ComfyGrid):
    """A scale for each row of the weight, and one for each position of the input."""

    name, marker = "int8", "int8_tensorwise"

    def shapes(self, rows: int, columns: int) -> dict[str, Tensor]:
        return {"weight": _empty(torch.int8, rows, columns), "weight_scale": _empty(torch.float32, rows, 1)}

    def lattice(self, weight: Tensor, importance: Tensor, shape: Sequence[int]) -> Lattice:
        levels = torch.arange(-127.0, 128, device=weight.device)
        scale = best_ranges(weight, importance, levels, symmetric=True)[0].clamp(min=_LEAST_SCALE)
        return _by_row(levels, scale[:, None], weight, {})

    def packed(self, codes: Tensor, lattice: Lattice) -> dict[str, Tensor]:
        return {"weight": (codes - 127).view(torch.int8), "weight_scale": lattice.scale}

    def round_inputs(self, x: Tensor) -> Tensor:
        scale = (x.abs().amax(-1, keepdim=True).float() / 127).clamp(min=_LEAST_SCALE)
        return ((x / scale).round() * scale).to(x.dtype)


class Fp8(ComfyGrid):
    """E4M3 floats, with one scale for the weight and one for the input."""

    name, marker, largest = "fp8", "float8_e4m3fn", _LARGEST_FP8

    def shapes(self, rows: int, columns: int) -> dict[str, Tensor]:
        return {"weight": _empty(FP8, rows, columns), "weight_scale": _empty(torch.float32)}

    def lattice(self, weight: Tensor, importance: Tensor, shape: Sequence[int]) -> Lattice:
        scale = _power_of_two(weight.abs().max() / _LARGEST_FP8)
        return _by_row(_signed(_fp8_sizes(weight.device)), scale.repeat(len(weight), 1), weight, {"scale": scale})

    def packed(self, codes: Tensor, lattice: Lattice) -> dict[str, Tensor]:
        return {"weight": _sign_and_size(codes, 8, 127).view(FP8), "weight_scale": lattice.stored["scale"]}

    def round_inputs(self, x: Tensor) -> Tensor:
        scale = self.input_scale(x.abs().max())
        return (_fp8(x.float() / scale) * scale).to(x.dtype)


class NvFp4(ComfyGrid):
    """E2M1 floats, with an fp8 scale for each 16 of them and one scale for the whole, in the weight and the input."""

    name, marker, largest = "nvfp4", "nvfp4", _LARGEST_FP8 * _FP4[-1]
    group = 16
    # Steps of fp8 from the scale that puts a group's largest weight at 6. Five steps up put it near 4.
    tried = range(-3, 7)

    def fits(self, shape: Sequence[int]) -> bool:
        return all(side % self.group == 0 for side in shape)

    def shapes(self, rows: int, columns: int) -> dict[str, Tensor]:
        tiled = 128 * math.ceil(rows / 128), 4 * math.ceil(columns / self.group / 4)
        return {
            "weight": _empty(torch.uint8, rows, columns // 2),
            "weight_scale": _empty(FP8, *tiled),
            "weight_scale_2": _empty(torch.float32),
        }

    def lattice(self, weight: Tensor, importance: Tensor, shape: Sequence[int]) -> Lattice:
        whole = _power_of_two(2 * weight.abs().max() / self.largest)  # with room for the larger scales that are tried
        sizes, importance = _fp8_sizes(weight.device), importance.view(-1, self.group)
        chunks = weight.split(max(1, _WEIGHTS_AT_ONCE // weight.shape[1]))
        groups = (rows.abs().unflatten(1, (-1, self.group)) / whole for rows in chunks)
        places = torch.cat([self._best_scales(x, importance, sizes) for x in groups])
        scale, group = whole * sizes[places], torch.arange(weight.shape[1], device=weight.device) // self.group
        levels = _signed(torch.tensor(_FP4, device=weight.device))
        return Lattice(levels, scale, torch.zeros_like(scale), group, {"whole": whole, "scales": places.byte()})

    def _best_scales(self, groups: Tensor, importance: Tensor, sizes: Tensor) -> Tensor:
        usual = nearest_level(groups.amax(-1) / _FP4[-1], sizes)
        tried = torch.stack([(usual + step).clamp(1, len(sizes) - 1) for step in sorted(self.tried, key=abs)])
        scales = sizes[tried][..., None]
        costs = [_fp4(groups / scale).mul_(scale).sub_(groups).square_().mul_(importance).sum(-1) for scale in scales]
        return tried.gather(0, torch.stack(costs).min(0, keepdim=True).indices)[0]

    def packed(self, codes: Tensor, lattice: Lattice) -> dict[str, Tensor]:
        from comfy_kitchen.float_utils import to_blocked

        halves = _sign_and_size(codes, 4, len(_FP4))
        return {
            "weight": halves[:, ::2] << 4 | halves[:, 1::2],
            "weight_scale": to_blocked(lattice.stored["scales"].contiguous(), flatten=False).view(FP8),
            "weight_scale_2": lattice.stored["whole"],
        }

    def round_inputs(self, x: Tensor) -> Tensor:
        groups, whole = x.float().unflatten(-1, (-1, self.group)), self.input_scale(x.abs().max())
        scale = whole * _fp8(groups.abs().amax(-1, keepdim=True) / _FP4[-1] / whole)
        sizes = _fp4(groups.abs() / scale.clamp(min=_LEAST_SCALE))
        return (sizes * scale).copysign(groups).flatten(-2).to(x.dtype)


def _fp4(sizes: Tensor) -> Tensor:
    """The nearest E2M1 number to each that is not negative. Ties go to the even one, as in the kernels."""
    sizes = sizes.clamp(max=_FP4[-1])
    step = (sizes / 2).floor_().clamp_(0.5, 2)
    return sizes.div_(step).round_().mul_(step)


GRIDS = (NvFp4(), Fp8(), Int8())
