"""A few of a network's weights: enough to tell it from another network, and from an altered copy of itself."""

import math
import statistics
from collections.abc import Collection
from contextlib import suppress

import torch
from attrs import frozen
from torch import Tensor, nn

from rcdm.core.packed import PackedLayer
from rcdm.core.weights import Layer, Unreadable, is_plain, layers_of

VALUES = 32
# Unpacking quantised weights, or fetching offloaded ones, is slow. A large network has only some such layers read.
_SLOW_BYTES, _FEWEST_SLOW_LAYERS = 2**25, 24
_RELATED = 0.3  # the cosine of unrelated weights is near 0, and that of 2-bit or heavily pruned ones above 0.5
_ROUNDING = 0.01  # a cast to bfloat16 moves a weight by up to 0.4%


def plain(weight: Tensor) -> Tensor:
    """The values of a weight in float32, also of one that optimum-quanto or torchao has packed."""
    return (weight if is_plain(weight) else weight.dequantize()).detach().float()


def stored_tensors(layer: nn.Module) -> list[Tensor]:
    """The tensors that hold a module's own weights, as they lie in memory: codes and scales, if it is quantised."""
    own = [*layer._parameters.values(), *(layer._buffers.values() if isinstance(layer, PackedLayer) else ())]
    return [inner for x in own if x is not None for inner in _inner_tensors(x)]


def _inner_tensors(x: Tensor) -> list[Tensor]:
    if not hasattr(x, "__tensor_flatten__"):
        return [x]
    return [inner for name in x.__tensor_flatten__()[0] for inner in _inner_tensors(getattr(x, name))]


def stored_bytes(module: nn.Module) -> int:
    return sum(x.nbytes for layer in module.modules() for x in stored_tensors(layer))


@frozen(eq=False)
class Sketch:
    """`values` has a row for each of `names`, which are those of the plain network's parameters.

    A network with no weights to read has an empty sketch.
    """

    names: list[str]
    values: Tensor

    @classmethod
    def of(cls, module: nn.Module | None, only: Collection[str] | None = None) -> "Sketch":
        layers = {} if module is None else layers_of(module)
        if only is not None:
            owners = {name.rpartition(".")[0] for name in only}
            layers = {name: layer for name, layer in layers.items() if name in owners}
        skipped, rows = _too_slow(layers), dict[str, Tensor]()
        for layer in (layer for name, layer in layers.items() if name not in skipped):
            with suppress(Unreadable):
                found = {f"{layer.name}.{key}".lstrip("."): x for key, x in layer.parameters().items()}
                rows |= {name: sampled(x) for name, x in found.items() if x.numel()}
        names = [name for name in rows if only is None or name in only]
        return cls(names, torch.stack([rows[name] for name in names]) if names else torch.empty(0, VALUES))

    @property
    def rows(self) -> dict[str, Tensor]:
        """The values by name. Formats 1 and 2 named a layer under an adapter by its place in the adapter's wrapper."""
        return {name.replace(".base_layer.", "."): row for name, row in zip(self.names, self.values, strict=True)}

    def _pairs(self, module: nn.Module | None) -> list[tuple[str, Tensor, Tensor]]:
        own = self.rows
        return [(name, own[name], row) for name, row in Sketch.of(module, own).rows.items()]

    def is_foreign(self, module: nn.Module | None) -> bool:
        """Whether `module` is another network altogether, and not this one with a fault."""
        cosines = [
            float(torch.cosine_similarity(a - a.mean(), b - b.mean(), dim=0))
            for _, a, b in self._pairs(module)
            if a.std() > 0 and b.std() > 0
        ]
        if cosines:
            return statistics.median(cosines) < _RELATED
        # A wrapper of the user's may add to the front of every name. With no weights at all, there is no telling.
        theirs = [] if module is None else [name for name, _ in module.named_parameters()]
        return bool(self.names and theirs) and not any(name.endswith(tuple(self.names)) for name in theirs)

    def overlaps(self, module: nn.Module | None) -> bool:
        """Whether any of the names is that of a weight of `module`."""
        owners = (name.rpartition(".")[0] for name in self.rows)
        return module is not None and not layers_of(module).keys().isdisjoint(owners)

    def first_change(self, module: nn.Module | None, rounding: float = _ROUNDING) -> str | None:
        """The first weight of `module` that differs by more than that share of itself."""
        return next((name for name, a, b in self._pairs(module) if (a - b).norm() > rounding * a.norm()), None)


def _too_slow(layers: dict[str, Layer]) -> set[str]:
    """The layers to leave out, so that those which are slow to read are spread evenly over the network."""
    sizes = {}
    for name, layer in layers.items():
        own = stored_tensors(layer.module)
        if any(x.is_meta or not (is_plain(x) and x.is_floating_point()) for x in own):
            sizes[name] = sum(x.nbytes for x in own)
    stride = min(math.ceil(sum(sizes.values()) / _SLOW_BYTES), len(sizes) // _FEWEST_SLOW_LAYERS)
    return sizes.keys() - list(sizes)[:: max(1, stride)]


def sampled(weight: Tensor) -> Tensor:
    # A prime stride keeps the places from all falling on one position of a kernel.
    places = torch.arange(VALUES, device=weight.device) * 1_000_003 % weight.numel()
    return weight.take(places).float().nan_to_num(0, 0, 0).cpu()
