"""Each format's writer and reader, on a small and a large transformer. Random weights take as long as any others."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import ClassVar

import torch
from attrs import frozen
from measure import Cost, Scale, measured
from shapes import small_flux
from torch import nn

from rcdm.core.weights import layers_of, parameter_count
from rcdm.formats import Format, Grid, Original, Quantised
from rcdm.tasks.networks import format_named

TYPES = {"sdnq": "uint4", "gguf": "Q4_K", "comfy": "nvfp4"}
SHAPES = ((256, 2), (1024, 4))


@frozen
class Handling:
    HEADER: ClassVar[str] = "| Format | Parameters | Scales | Writing | Loading | Reading |\n|---|---|---|---|---|---|"

    format: str
    parameters: int
    costs: list[Cost]

    def __str__(self) -> str:
        return f"| {self.format} | {self.parameters / 1e6:.0f}M | {' | '.join(map(str, self.costs))} |"


def _nearest(format: Format, original: Original) -> dict[str, Quantised]:
    layers = {}
    for name, layer in original.network.named_modules():
        offered = format.types(name, layer, original) if isinstance(layer, nn.Linear) else []
        for grid in (x for x in offered if isinstance(x, Grid) and x.name == TYPES[format.name]):
            lattice = grid.lattice(layer.weight, torch.ones(layer.in_features), layer.weight.shape)
            layers[name] = Quantised(grid, lattice.nearest(layer.weight), lattice)
    assert layers, f"no layer takes {TYPES[format.name]}"
    return layers


def _read(network: nn.Module) -> None:
    """As `diagnose` and `repair` do, a layer at a time."""
    for layer in layers_of(network).values():
        layer.parameters()


@torch.no_grad()
def compare(scale: Scale) -> Iterator[Handling]:
    for shape in SHAPES[:1] if scale.name == "smoke" else SHAPES:
        original = Original(small_flux(*shape).transformer)
        for format in map(format_named, TYPES):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"network{format.suffix}")
                searching, layers = measured(partial(_nearest, format, original))
                writing, _ = measured(partial(format.write, path, original, layers))
                loading, network = measured(partial(format.load, path, original.network))
                costs = [searching, writing, loading, measured(partial(_read, network))[0]]
            yield Handling(f"`{format.name}`, {TYPES[format.name]}", parameter_count(original.network), costs)


ROWS = {"formats": compare}
