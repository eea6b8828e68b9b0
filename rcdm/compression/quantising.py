"""One tensor at a time: the harm of each way to store it, and its codes for the way that was chosen."""

import statistics as averages
from collections.abc import Iterator, Mapping
from functools import partial

import torch
from attrs import astuple
from torch import Tensor

from rcdm.base import console
from rcdm.base.trees import Tree, map_tensors
from rcdm.calibration.spending import Offer
from rcdm.calibration.statistics import layer_statistics
from rcdm.calibration.trajectories import Calibration
from rcdm.compression.layer import LayerWeights, relative
from rcdm.compression.layout import Choice, Layout, Plan, Stored
from rcdm.core.grids import Floats, Lattice, Quantised


class Quantiser:
    """Holds no layer in memory for longer than it works on it. Its results wait on disk, also after a kill."""

    def __init__(self, calibration: Calibration, layout: Layout) -> None:
        self._walk, self._layout, self._statistics = calibration.walk, layout, layer_statistics(calibration)
        described = [(x.names, [choice.name for choice in x.choices]) for x in layout.tensors.values()]
        self._offers = calibration.store.part("offers", layout.format.name, described)
        self._codes = calibration.store.part("codes", layout.format.name, described)
        self._harms: dict[tuple[str, int], float] = {}

    def _layer(self, name: str) -> LayerWeights:
        weights, statistics = self._walk.weights(name), self._statistics.get(name)
        bias = weights["bias"].float() if "bias" in weights else None
        return LayerWeights(weights["weight"].float().flatten(1), bias, statistics)

    def offers(self) -> dict[str, list[Offer]]:
        """The bytes and the predicted harm of each choice, for each tensor."""

        def measured(name: str, stored: Stored) -> tuple[list[float], float]:
            layer = self._layer(name)
            return layer.harms(stored), float(layer.costs()[0].mean() * layer.costs()[1].mean())

        tensors, found = self._layout.tensors, dict[str, tuple[list[float], float]]()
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

    def harms(self, plan: Plan) -> dict[str, float]:
        """Round each tensor, and measure the harm of its weights' codes."""
        with console.progress("Choosing the codes", len(plan)) as update:
            for done, choice in enumerate(plan.items(), 1):
                if choice not in self._harms:
                    self._harms[choice] = sum(harm for harm, *_ in self._tensor(*choice).values())
                update(done)
        return {key: self._harms[key, place] for key, place in plan.items()}

    def layers(self, plan: Plan) -> dict[str, Mapping[str, Quantised]]:
        """Those of each network, by its prefix."""
        return {prefix: _Layers(self, self._layout, plan, prefix) for prefix in self._layout.originals}

    def _tensor(self, key: str, place: int) -> Tree:
        stored = self._layout.tensors[key]
        return self._codes.kept(lambda: dict(self._rounded(stored, stored.choices[place])), key, place)

    def quantised(self, key: str, place: int, name: str) -> Quantised:
        _, codes, lattice, *others = map_tensors(Tensor.cpu, self._tensor(key, place)[name])
        return Quantised(self._layout.tensors[key].choices[place].type, codes, lattice and Lattice(*lattice), *others)

    def _rounded(self, stored: Stored, choice: Choice) -> Iterator[tuple[str, Tree]]:
        if isinstance(choice.type, Floats):
            for name in stored.names:
                weights = self._walk.weights(name)
                yield (
                    name,
                    (0.0, weights["weight"].flatten(1).to(choice.type.dtype), None, weights.get("bias"), None, None),
                )
            return
        layers = [self._layer(name) for name in stored.names]
        term = layers[0].low_rank(choice.rank) if choice.rank else None
        rests = [layer.weight - term[0] @ term[1] if term else layer.weight for layer in layers]
        importance = relative(torch.stack([x.costs()[1] * x.costs()[0].mean() for x in layers]).sum(0))
        ways = [layer.approach(choice.type, stored.shape) for layer in layers]
        widened = torch.cat([way.wider * rest for way, rest in zip(ways, rests, strict=True)])
        whole, start = choice.type.lattice(widened, importance, stored.shape), 0
        for name, layer, way, rest in zip(stored.names, layers, ways, rests, strict=True):
            lattice, start, bias = whole[start : start + len(rest)], start + len(rest), layer.bias
            codes, harm = layer.codes(rest, lattice, way.rounder)
            if way.rounder and bias is not None:
                bias = way.rounder.bias(bias, rest, lattice.values(codes))
            largest = layer.statistics and layer.statistics.largest_input
            yield name, (harm, codes, astuple(lattice, recurse=False), bias, term, largest)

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
