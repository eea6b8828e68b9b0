"""The contract of a format: a small network is written in each of its types, and loaded again."""

import ast
import itertools
import tempfile
from pathlib import Path

import torch
from torch import nn

from rcdm.base.exceptions import BadInput
from rcdm.base.noise import seeded_torch
from rcdm.base.tensor_files import tensor_digest
from rcdm.core.format import Format, Original
from rcdm.core.grids import Floats, Grid, Quantised
from rcdm.core.timed_format import TimedFormat
from rcdm.core.weights import layers_of
from rcdm.testing.rules import require

_ROUNDING = 0.005  # of a weight's size: a loader may unpack it in bfloat16
_RANK = 2


def _network(width: int = 256) -> nn.Module:
    with seeded_torch("testing"):
        layers = (
            nn.Conv2d(32, 16, 3),
            nn.Flatten(),
            nn.Linear(256, width),
            nn.LayerNorm(width),
            nn.Linear(width, 32, False),
        )
        return nn.Sequential(*layers).eval().requires_grad_(False)


def check_format(format: Format) -> None:
    network = _network()
    weights = tensor_digest(network.state_dict())
    require(all(format.read(layer) is None for layer in network.modules()), "`read` must leave plain layers alone")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "notes.txt").write_text("These are no weights.")
        strangers = [folder / "notes.txt", *[folder] * (not format.general)]
        require(not any(map(format.recognises, strangers)), "`recognises` must not claim the files of others")
        if format.suffix is not None and not isinstance(format, TimedFormat):
            _writing(format, Original(network), folder)
    require(tensor_digest(network.state_dict()) == weights, "the healthy weights must not change")


def _writing(format: Format, original: Original, folder: Path) -> None:
    products = {name: x for name, x in original.network.named_modules() if isinstance(x, nn.Linear | nn.Conv2d)}
    offers = {name: types for name, layer in products.items() if (types := format.types(name, layer, original))}
    require(offers, "`types` must offer something for a linear layer that is 256 wide")
    require(all(len({x.name for x in types}) == len(types) for types in offers.values()), "types need distinct names")
    turns = zip(range(max(map(len, offers.values()))), *map(itertools.cycle, offers.values()), strict=False)
    for turn, *chosen in turns:
        layers = {}
        for name, kind in zip(offers, chosen, strict=True):
            has_term = turn % 2 == 1 and format.low_rank_size(products[name], _RANK) is not None
            layers[name] = _quantised(products[name], kind, has_term)
        file = _round_trip(format, original, layers, path := folder / f"out{turn}{format.suffix}")
    ast.parse(format.loading_lines(path.name, original))
    require(_refuses(format, path, _network(512)), "`load` must refuse the file of another network with BadInput")
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    require(_refuses(format, path, original.network), "`load` must refuse a truncated file with BadInput")


def _quantised(layer: nn.Linear | nn.Conv2d, kind: Grid | Floats, has_term: bool) -> Quantised:
    weight, bias = layer.weight.flatten(1), None if layer.bias is None else layer.bias + 1
    if isinstance(kind, Floats):
        return Quantised(kind, weight.to(kind.dtype), bias=bias)
    lattice = kind.lattice(weight, torch.ones(weight.shape[1]), layer.weight.shape)
    require(len(lattice.levels) <= 256 and (lattice.levels.diff() > 0).all(), "up to 256 `levels` must rise")
    term = (weight[:, :_RANK].bfloat16(), weight[:_RANK].bfloat16() * 4) if has_term else None
    return Quantised(kind, lattice.nearest(weight), lattice, bias, term)


def _round_trip(format: Format, original: Original, layers: dict[str, Quantised], path: Path) -> Path:
    types = {name: (x.type, _RANK if x.low_rank else 0) for name, x in layers.items()}
    file = format.write(path, original, layers)
    require(file.stat().st_size <= format.file_size(original, types), "a file must be no larger than its `file_size`")
    require(format.recognises(path), "`recognises` must know what `write` wrote")
    require(str(path.parent).encode() not in file.read_bytes(), "a file must hold no path")
    loaded = layers_of(format.load(path, original.network))
    for name, healthy in layers_of(original.network).items():
        expected = healthy.parameters()
        if (layer := layers.get(name)) is not None:
            expected |= {"weight": layer.weight()} | ({} if layer.bias is None else {"bias": layer.bias})
        found = loaded[name].parameters()
        for key, x in expected.items():
            error = (found[key].flatten() - x.flatten()).norm()
            require(error <= _ROUNDING * x.norm(), f"what is loaded must be what was written, also {name}.{key}")
    return file


def _refuses(format: Format, path: Path, like: nn.Module) -> bool:
    try:
        format.load(path, like)
    except BadInput:
        return True
    return False
