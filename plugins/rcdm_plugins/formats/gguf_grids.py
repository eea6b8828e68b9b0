"""GGUF's quantised types: choosing their scales, and packing their blocks."""

import math
from collections.abc import Callable, Sequence

import torch
from attrs import frozen
from torch import Tensor

from rcdm.formats import Grid, Lattice, best_ranges

_LARGEST_HALF = torch.finfo(torch.float16).max
_LEAST_IMPORTANCE = 1e-6  # of the mean, so that a group which calibration never used still gets a sensible scale
_STEPS_TRIED = (1, 0, 2, -1)  # from the integer below a group's best scale
_WEIGHTS_AT_ONCE = 2**22


@frozen(eq=False)
class Blocks(Grid):
    """A type whose rows are cut into blocks, each of `block` weights in `block_bytes`.

    A weight is scale · level + offset, with one scale for a `group`. The levels start at `lowest`, and only those that
    start at 0 have an offset. A block stores `d` and `m` in float16. In the plain types they are its scale and offset.
    In a K-quant, each group's scale is d · `scales` and its offset is −m · `mins`, which are integers in `steps`.
    """

    name: str
    lowest: int
    highest: int
    block: int
    block_bytes: int
    fields: Callable[..., list[Tensor]]
    """A block's bytes in order, from its codes and what is stored."""
    group: int = 32
    steps: range | None = None

    def size(self, shape: Sequence[int]) -> int:
        return math.prod(shape) // self.block * self.block_bytes

    def lattice(self, weight: Tensor, importance: Tensor, shape: Sequence[int]) -> Lattice:
        levels = torch.arange(self.lowest, self.highest + 1.0, device=weight.device)
        importance = _divided(importance, importance.mean()).clamp(min=_LEAST_IMPORTANCE)
        blocks = (-1, self.block // self.group, self.group)
        chunks = weight.split(max(1, _WEIGHTS_AT_ONCE // weight.shape[1]))
        found = [self._stored(rows.unflatten(1, blocks), importance.view(blocks), levels) for rows in chunks]
        stored = {key: torch.cat([chunk[key] for chunk in found]) for key in found[0]}
        scale, offset = (x.flatten(1) for x in self._ranges(stored))
        return Lattice(levels, scale, offset, torch.arange(weight.shape[1], device=weight.device) // self.group, stored)

    def packed(self, codes: Tensor, lattice: Lattice) -> Tensor:
        """The bytes of each row."""
        count = codes.numel() // self.block
        stored = {key: x.to(codes.device).reshape(count, -1) for key, x in lattice.stored.items()}
        fields = self.fields(codes.reshape(count, self.block), **stored)
        return torch.cat([x.flatten().view(torch.uint8).view(count, -1) for x in fields], 1).view(len(codes), -1)

    def _ranges(self, stored: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        scale = stored["d"].float() * stored.get("scales", 1)
        if "m" not in stored:
            return scale, torch.zeros_like(scale)
        return scale, -stored["m"].float() * stored["mins"] if self.steps else stored["m"].float()

    def _stored(self, groups: Tensor, importance: Tensor, levels: Tensor) -> dict[str, Tensor]:
        """`groups` is `(rows, blocks, groups of a block, weights)`."""
        scale, offset = self._refitted(groups, importance, *best_ranges(groups, importance, levels, self.lowest < 0))
        if not self.steps:
            return {"d": _half(scale)} | ({} if self.lowest else {"m": _half(offset)})
        least, most = self.steps[0], self.steps[-1]
        if self.lowest:
            stored = {"d": _half(scale.gather(-1, scale.abs().argmax(-1, keepdim=True)) / least)}
        else:  # the offset of a K-quant cannot be positive
            scale, offset = (scale + offset.clamp(min=0) / self.highest).clamp(min=0), offset.clamp(max=0)
            stored = {
                "d": _half(scale.amax(-1, keepdim=True) / most),
                "m": _half(-offset.amin(-1, keepdim=True) / most),
            }

        def with_scales(scales: Tensor) -> dict[str, Tensor]:
            """The offsets keep the middle of each group's range where it was."""
            whole = {"scales": scales.clamp(least, most)}
            if not self.lowest:
                moved = offset + (scale - stored["d"].float() * whole["scales"]) * self.highest / 2
                whole["mins"] = _divided(-moved, stored["m"].float()).round().clamp(least, most)
            return {key: x.to(torch.int8) for key, x in whole.items()}

        below = _divided(scale, stored["d"].float()).floor()
        tried = [with_scales(below + step) for step in _STEPS_TRIED]
        costs = torch.stack([self._cost(groups, importance, *self._ranges(stored | x)) for x in tried])
        best = costs.min(0, keepdim=True).indices
        return stored | {key: torch.stack([x[key] for x in tried]).gather(0, best)[0] for key in tried[0]}

    def _nearest(self, groups: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
        inverse = _divided(torch.ones_like(scale), scale)
        return (groups - offset[..., None]).mul_(inverse[..., None]).round_().clamp_(self.lowest, self.highest)

    def _cost(self, groups: Tensor, importance: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
        values = self._nearest(groups, scale, offset).mul_(scale[..., None]).add_(offset[..., None])
        return values.sub_(groups).square_().mul_(importance).sum(-1)

    def _refitted(self, groups: Tensor, importance: Tensor, scale: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        """Weighted least squares for the levels that this scale and offset choose."""
        levels, shares = self._nearest(groups, scale, offset), importance / importance.sum(-1, keepdim=True)
        centre = torch.zeros_like(scale) if self.lowest else (levels * shares).sum(-1)
        spread = levels - centre[..., None]
        errors = groups - levels * scale[..., None] - offset[..., None]
        # The small constant holds the scale where nearly all the importance lies on one level.
        step = (spread * errors * shares).sum(-1) / ((spread.square() * shares).sum(-1) + 0.01)
        return scale + step, offset if self.lowest else offset + (errors * shares).sum(-1) - step * centre


def _divided(x: Tensor, by: Tensor) -> Tensor:
    return (x / by).nan_to_num(0, 0, 0)


def _half(x: Tensor) -> Tensor:
    return x.clamp(-_LARGEST_HALF, _LARGEST_HALF).half()


def _bits(x: Tensor, width: int, run: int) -> Tensor:
    """The low `width` bits of each number. Neighbouring runs of `run` numbers share bytes, lowest bits first."""
    shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=x.device)[:, None]
    runs = (x.byte() & (2**width - 1)).reshape(len(x), -1, len(shifts), run)
    return (runs << shifts).sum(2, dtype=torch.uint8).flatten(1)


def _six_bits(scales: Tensor, mins: Tensor) -> Tensor:
    """Eight scales and eight minimums in twelve bytes."""
    scales, mins = scales.byte(), mins.byte()
    first = [x[:, :4] | (x[:, 4:] >> 4 << 6) for x in (scales, mins)]
    return torch.cat([*first, (scales[:, 4:] & 15) | (mins[:, 4:] << 4)], 1)


def _q2_k(q: Tensor, d: Tensor, m: Tensor, scales: Tensor, mins: Tensor) -> list[Tensor]:
    return [scales.byte() | (mins.byte() << 4), _bits(q, 2, 32), d, m]


def _q3_k(q: Tensor, d: Tensor, scales: Tensor) -> list[Tensor]:
    return [_bits(q >> 2, 1, 32), _bits(q, 2, 32), _bits(scales + 32, 4, 8), _bits((scales + 32) >> 4, 2, 4), d]


def _q4_k(q: Tensor, d: Tensor, m: Tensor, scales: Tensor, mins: Tensor) -> list[Tensor]:
    return [d, m, _six_bits(scales, mins), _bits(q, 4, 32)]


def _q5_k(q: Tensor, d: Tensor, m: Tensor, scales: Tensor, mins: Tensor) -> list[Tensor]:
    return [d, m, _six_bits(scales, mins), _bits(q >> 4, 1, 32), _bits(q, 4, 32)]


def _q6_k(q: Tensor, d: Tensor, scales: Tensor) -> list[Tensor]:
    return [_bits(q, 4, 64), _bits(q >> 4, 2, 32), scales, d]


GRIDS = (
    Blocks("Q2_K", 0, 3, 256, 84, _q2_k, 16, range(16)),
    Blocks("Q3_K", -4, 3, 256, 110, _q3_k, 16, range(-32, 32)),
    Blocks("Q4_K", 0, 15, 256, 144, _q4_k, 32, range(64)),
    Blocks("Q4_0", -8, 7, 32, 18, lambda q, d: [d, _bits(q, 4, 16)]),
    Blocks("Q4_1", 0, 15, 32, 20, lambda q, d, m: [d, m, _bits(q, 4, 16)]),
    Blocks("Q5_K", 0, 31, 256, 176, _q5_k, 32, range(64)),
    Blocks("Q5_0", -16, 15, 32, 22, lambda q, d: [d, _bits(q >> 4, 1, 1), _bits(q, 4, 16)]),
    Blocks("Q5_1", 0, 31, 32, 24, lambda q, d, m: [d, m, _bits(q >> 4, 1, 1), _bits(q, 4, 16)]),
    Blocks("Q6_K", -32, 31, 256, 210, _q6_k, 16, range(-128, 128)),
    Blocks("Q8_0", -127, 127, 32, 34, lambda q, d: [d, q - 127]),
)
