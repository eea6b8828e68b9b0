"""A few of a network's weights: enough to tell it from another network, and from an altered copy of itself."""

import statistics

import torch
from attrs import frozen
from torch import Tensor, nn

from rcdm.core.weights import is_plain, network_in

_VALUES = 32
_PACKED_TENSORS = 24  # unpacking quantised weights is slow, so only this many are read
_RELATED = 0.3  # the cosine of unrelated weights is near 0, and that of 2-bit or heavily pruned ones above 0.5
_ROUNDING = 0.01  # a cast to bfloat16 moves a weight by up to 0.4%


def plain(weight: Tensor) -> Tensor:
    """The values of a weight in float32, also of one that optimum-quanto or torchao has packed."""
    return (weight if is_plain(weight) else weight.dequantize()).detach().float()


@frozen(eq=False)
class Sketch:
    """`values` has a row for each of `names`. A network with no weights to read has an empty sketch."""

    names: list[str]
    values: Tensor

    @classmethod
    def of(cls, module: nn.Module | None, only: list[str] | None = None) -> "Sketch":
        found = dict(network_in(module).named_parameters()) if module is not None else {}
        weights = {name: found[name] for name in (found if only is None else only) if name in found}
        packed = [name for name, weight in weights.items() if not is_plain(weight)]
        skipped = set(packed) - set(packed[:: -(-len(packed) // _PACKED_TENSORS) or 1])
        names = [name for name, x in weights.items() if name not in skipped and x.numel() and not x.is_meta]
        rows = [_sampled(weights[name]) for name in names]
        return cls(names, torch.stack(rows) if rows else torch.empty(0, _VALUES))

    def _pairs(self, module: nn.Module | None) -> list[tuple[str, Tensor, Tensor]]:
        own, other = dict(zip(self.names, self.values, strict=True)), Sketch.of(module, self.names)
        return [(name, own[name], row) for name, row in zip(other.names, other.values, strict=True)]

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
        return module is not None and not set(self.names).isdisjoint(dict(network_in(module).named_parameters()))

    def first_change(self, module: nn.Module | None, rounding: float = _ROUNDING) -> str | None:
        """The first weight of `module` that differs by more than that share of itself."""
        return next((name for name, a, b in self._pairs(module) if (a - b).norm() > rounding * a.norm()), None)


def _sampled(weight: Tensor) -> Tensor:
    values = weight.detach() if is_plain(weight) else plain(weight)
    # A prime stride keeps the places from all falling on one position of a kernel.
    places = torch.arange(_VALUES, device=values.device) * 1_000_003 % values.numel()
    return values.take(places).float().nan_to_num(0, 0, 0).cpu()
