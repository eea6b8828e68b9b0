"""One tensor at a time: the harm of each way to store it, and its codes for the way that was chosen."""

import statistics as averages
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from attrs import astuple, frozen
from torch import Tensor

from rcdm.base import console
from rcdm.base.noise import seeded_torch
from rcdm.base.trees import Tree, map_tensors
from rcdm.calibration.spending import Offer
from rcdm.calibration.statistics import LayerStatistics, layer_statistics
from rcdm.calibration.trajectories import Calibration
from rcdm.compression.layout import Choice, Layout, Plan, Stored
from rcdm.compression.rounding import Rounder
from rcdm.core.grids import Floats, Lattice, Quantised

_TRIAL_NUMBERS, _FEWEST_TRIAL_ROWS = 2**14, 16  # of a layer's weights, on which each type is tried
_TERM_TYPE = torch.bfloat16
_FEEDBACK = 0.0


@frozen(eq=False)
class _Layer:
    """`weight` is `(outputs, inputs)`. A layer that never ran has no `statistics`, and is rounded to the nearest."""

    weight: Tensor
    bias: Tensor | None
    statistics: LayerStatistics | None
    rounder: Rounder | None

    @property
    def costs(self) -> tuple[Tensor, Tensor]:
        """The harm of a squared error in a weight is that of its row, times that of its column."""
        if self.rounder:
            return self.rounder.rows.cost, self.rounder.columns.cost
        return self.weight.new_ones(len(self.weight)), self.weight.new_ones(self.weight.shape[1])

    def low_rank(self, rank: int) -> tuple[Tensor, Tensor]:
        """The term that leaves the least to be rounded."""
        rows, columns = (_relative(cost).sqrt() for cost in self.costs)
        with seeded_torch("low rank", device=self.weight.device):
            left, values, right = torch.svd_lowrank(rows[:, None] * self.weight * columns, q=rank, niter=2)
        up, down = left * values.sqrt() / rows[:, None], (right * values.sqrt()).T / columns
        return up.to(_TERM_TYPE).float(), down.to(_TERM_TYPE).float()

    def harms(self, stored: Stored) -> list[float]:
        """Each type is tried on a few rows, drawn by their cost."""
        (rows, columns), weight = self.costs, self.weight
        count = min(len(weight), max(_FEWEST_TRIAL_ROWS, _TRIAL_NUMBERS // weight.shape[1]))
        shares = (_relative(rows) * weight.square().mean(1)).clamp(min=torch.finfo().tiny)
        shares, places = shares / shares.sum(), (torch.arange(count, device=weight.device) + 0.5) / count
        tried = torch.searchsorted(shares.cumsum(0), places).clamp(max=len(weight) - 1)
        some, row_costs = weight[tried], rows[tried] / (count * shares[tried])

        def harm(errors: Tensor) -> float:
            return float(row_costs @ errors.square() @ columns)

        whole, by_type = harm(some) or 1.0, {}
        for kind in {choice.type.name: choice.type for choice in stored.choices}.values():
            if isinstance(kind, Floats):
                by_type[kind.name] = harm(some.to(kind.dtype).float() - some), 0.0
            else:
                lattice = kind.lattice(some, _relative(columns), stored.shape)
                rounding = harm(lattice.values(lattice.nearest(some)) - some)
                by_type[kind.name] = (
                    rounding * (1 + _FEEDBACK * (rounding / whole) ** 0.5),
                    self._harm_of_inputs(kind.round_inputs),
                )
        left = {0: 1.0}
        for rank in {choice.rank for choice in stored.choices} - {0}:
            up, down = self.low_rank(rank)
            left[rank] = harm(some - up[tried] @ down) / whole
        harms = [by_type[x.type.name][0] * left[x.rank] + by_type[x.type.name][1] for x in stored.choices]
        return torch.tensor(harms, dtype=torch.float64).nan_to_num(torch.finfo().max, torch.finfo().max).tolist()

    def _harm_of_inputs(self, rounded_inputs: Callable[[Tensor], Tensor | None]) -> float:
        if self.statistics is None or (rounded := rounded_inputs(self.statistics.x)) is None:
            return 0.0
        errors = (rounded - self.statistics.x) @ self.weight.T
        # An error's direction is as good as random, which spares the estimate the luck of a few products.
        return float((errors.square() * self.statistics.gradients.square()).sum())


def _relative(costs: Tensor) -> Tensor:
    return (costs / costs.mean()).nan_to_num(1.0).clamp(min=1e-6)


class Quantiser:
    """Holds no layer in memory for longer than it works on it. Its results wait on disk, also after a kill."""

    def __init__(self, calibration: Calibration, layout: Layout) -> None:
        self._walk, self._layout, self._statistics = calibration.walk, layout, layer_statistics(calibration)
        described = [(x.names, [choice.name for choice in x.choices]) for x in layout.tensors.values()]
        self._offers = calibration.store.part("offers", layout.format.name, described)
        self._codes = calibration.store.part("codes", layout.format.name, described)

    def _layer(self, name: str) -> _Layer:
        weights, statistics = self._walk.weights(name), self._statistics.get(name)
        bias = weights["bias"].float() if "bias" in weights else None
        rounder = statistics and Rounder.of(statistics, bias is not None)
        return _Layer(weights["weight"].float().flatten(1), bias, statistics, rounder)

    def offers(self) -> dict[str, list[Offer]]:
        """The bytes and the predicted harm of each choice, for each tensor."""

        def measured(name: str, stored: Stored) -> tuple[list[float], float]:
            layer = self._layer(name)
            return layer.harms(stored), float(layer.costs[0].mean() * layer.costs[1].mean())

        tensors, found = self._layout.tensors, {}
        with console.progress("Trying each type", len(tensors)) as update:
            for done, stored in enumerate(tensors.values(), 1):
                found |= {name: self._offers.kept(partial(measured, name, stored), name) for name in stored.names}
                update(done)
        # A layer that no sample used may serve other requests, and is taken to matter as a typical one does.
        typical = averages.median([cost for name, (_, cost) in found.items() if name in self._statistics] or [1.0])
        harms = {
            name: [x * (1 if name in self._statistics else typical) for x in own] for name, (own, _) in found.items()
        }
        return {
            key: [(choice.size, sum(harms[name][place] for name in x.names)) for place, choice in enumerate(x.choices)]
            for key, x in tensors.items()
        }

    def quantise(self, plan: Plan) -> dict[str, Mapping[str, Quantised]]:
        """The layers of each network, by its prefix."""
        tensors = self._layout.tensors
        with console.progress("Choosing the codes", len(tensors)) as update:
            for done, key in enumerate(tensors, 1):
                if not self._codes.path(key, plan[key]).exists():
                    self._tensor(key, plan[key])
                update(done)
        return {prefix: _Layers(self, self._layout, plan, prefix) for prefix in self._layout.originals}

    def _tensor(self, key: str, place: int) -> Tree:
        stored = self._layout.tensors[key]
        return self._codes.kept(lambda: dict(self._rounded(stored, stored.choices[place])), key, place)

    def quantised(self, key: str, place: int, name: str) -> Quantised:
        codes, lattice, *others = map_tensors(Tensor.cpu, self._tensor(key, place)[name])
        return Quantised(self._layout.tensors[key].choices[place].type, codes, lattice and Lattice(*lattice), *others)

    def _rounded(self, stored: Stored, choice: Choice) -> Iterator[tuple[str, Tree]]:
        if isinstance(choice.type, Floats):
            for name in stored.names:
                weights = self._walk.weights(name)
                yield name, (weights["weight"].flatten(1).to(choice.type.dtype), None, weights.get("bias"), None, None)
            return
        layers = [self._layer(name) for name in stored.names]
        term = layers[0].low_rank(choice.rank) if choice.rank else None
        rests = [layer.weight - term[0] @ term[1] if term else layer.weight for layer in layers]
        importance = _relative(torch.stack([x.costs[1] * x.costs[0].mean() for x in layers]).sum(0))
        whole, start = choice.type.lattice(torch.cat(rests), importance, stored.shape), 0
        for name, layer, rest in zip(stored.names, layers, rests, strict=True):
            lattice, start, bias = whole[start : start + len(rest)], start + len(rest), layer.bias
            codes = layer.rounder.codes(rest, lattice) if layer.rounder else lattice.nearest(rest)
            if layer.rounder and bias is not None:
                bias = layer.rounder.bias(bias, rest, lattice.values(codes))
            largest = layer.statistics and layer.statistics.largest_input
            yield name, (codes, astuple(lattice, recurse=False), bias, term, largest)

    def forget(self) -> None:
        """Codes take a byte for each weight, and serve only one budget."""
        self._codes.delete()


class _Layers(Mapping[str, Quantised]):
    def __init__(self, quantiser: Quantiser, layout: Layout, plan: Plan, prefix: str) -> None:
        own = {name: key for key, x in layout.tensors.items() if x.network == prefix for name in x.names}
        self._places = {name.removeprefix(prefix): (key, plan[key], name) for name, key in own.items()}
        self._quantiser = quantiser

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __getitem__(self, name: str) -> Quantised:
        return self._quantiser.quantised(*self._places[name])
