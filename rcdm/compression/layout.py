"""What a format can make of a network, from shapes alone."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path

import torch
from attrs import frozen
from torch import nn

from rcdm.base.exceptions import BadInput
from rcdm.core.format import Format, Original
from rcdm.core.grids import Floats, Grid
from rcdm.core.weights import layers_of, network_in, parameter_count

_RANKS = (8, 32)
_NARROWEST = 8  # a layer must be this many times as wide as the rank of its term
_WIDEST_FLOAT = 32


@frozen(eq=False)
class Choice:
    """A way to store a tensor, with the rank of its low-rank term, and its bytes."""

    type: Grid | Floats
    rank: int
    size: int

    @property
    def name(self) -> str:
        return f"{self.type.name} + rank {self.rank}" if self.rank else self.type.name


@frozen(eq=False)
class Stored:
    """The layers that share one tensor of the file, which is mostly one layer. `network` is its network's prefix."""

    network: str
    names: tuple[str, ...]
    shape: torch.Size
    choices: list[Choice]


Plan = Mapping[str, int]
"""The place of the choice for each tensor, by the name of its first layer."""


class Layout:
    """`originals` has one network under the prefix "", or each of several under its name and a dot."""

    def __init__(self, module: nn.Module, format: Format, checkpoint_of: Callable[[nn.Module], Path | None]) -> None:
        root = network_in(module)
        networks = {f"{name}.": x for name, x in root.items()} if isinstance(root, nn.ModuleDict) else {"": root}
        self.format, self.parameters = format, parameter_count(root)
        self.originals = {
            prefix: Original(network_in(x), checkpoint_of(x), prefix.removesuffix("."))
            for prefix, x in networks.items()
        }
        self.tensors = {stored.names[0]: stored for prefix in networks for stored in self._tensors(prefix)}
        if not any(isinstance(choice.type, Grid) for stored in self.tensors.values() for choice in stored.choices):
            raise BadInput(f"the format {format.name} can quantise no layer of this network")

    def _tensors(self, prefix: str) -> Iterator[Stored]:
        original = self.originals[prefix]
        layers, tied = layers_of(original.network), {names[0]: names for names in self.format.tied(original)}
        if any(layer.rows != slice(None) for layer in layers.values()):
            raise BadInput("the network's projections are fused; call unfuse_qkv_projections() before compressing it")
        others = {name for names in tied.values() for name in names[1:]}
        for first, layer in layers.items():
            if first in others or not isinstance(layer.module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
                continue
            names = tied.get(first, [first])
            shapes: list[torch.Size] = [layers[name].module.weight.shape for name in names]  # type: ignore[misc]
            shape = torch.Size([sum(shape[0] for shape in shapes), *shapes[0][1:]])
            offered = [self.format.types(name, layers[name].module, original) for name in names]
            types = [x for x in offered[0] if all(x.name in {other.name for other in own} for own in offered)]
            ranks = [r for r in _RANKS if len(names) == 1 and _NARROWEST * r <= min(shape[0], shape[1:].numel())]
            terms = {rank: size for rank in ranks if (size := self.format.low_rank_size(layer.module, rank))}
            choices = [Choice(x, 0, x.size(shape)) for x in types]
            choices += [Choice(x, r, x.size(shape) + terms[r]) for r in terms for x in types if isinstance(x, Grid)]
            if choices and shape.numel():
                yield Stored(prefix, tuple(prefix + name for name in names), shape, choices)

    def size(self, plan: Plan) -> int:
        """The most bytes that the weights files take."""
        types: dict[str, dict[str, tuple[Grid | Floats, int]]] = {prefix: {} for prefix in self.originals}
        for key, stored in self.tensors.items():
            choice = stored.choices[plan[key]]
            own = (name.removeprefix(stored.network) for name in stored.names)
            types[stored.network] |= dict.fromkeys(own, (choice.type, choice.rank))
        return sum(self.format.file_size(original, types[prefix]) for prefix, original in self.originals.items())

    def _by_size(self, key: str) -> list[int]:
        choices = self.tensors[key].choices
        return sorted(range(len(choices)), key=lambda place: choices[place].size)

    @cached_property
    def _extremes(self) -> list[dict[str, int]]:
        """The smallest file's plan and the largest's. In a tiny network, codes cost more header than they save."""
        return sorted(({key: self._by_size(key)[end] for key in self.tensors} for end in (0, -1)), key=self.size)

    @property
    def smallest(self) -> dict[str, int]:
        return self._extremes[0]

    @cached_property
    def reach(self) -> tuple[int, int]:
        """The sizes of the smallest file and of the largest."""
        return self.size(self._extremes[0]), self.size(self._extremes[1])

    def bits(self, size: float) -> float:
        return 8 * size / self.parameters

    def size_for(self, bits: float | None, size: int | None) -> int:
        """The budget in bytes. One that the format cannot reach is refused."""
        least, most = self.reach
        budget = size if bits is None else int(bits * self.parameters / 8)
        assert budget is not None
        if budget < least or (bits is not None and bits > max(_WIDEST_FLOAT, self.bits(most))):
            asked = f"{budget:,} bytes" if bits is None else f"{bits:g} bits"
            lowest = math.ceil(100 * self.bits(least)) / 100
            raise BadInput(
                f"the format {self.format.name} cannot make this network in {asked}: it reaches from {lowest:.2f} to "
                f"{self.bits(most):.2f} bits a parameter, which is {least:,} to {most:,} bytes"
            )
        return budget
