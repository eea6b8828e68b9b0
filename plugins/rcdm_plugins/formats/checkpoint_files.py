"""What `gguf` and `comfy` share: one file of named tensors, which diffusers' `from_single_file` loads."""

import importlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from attrs import evolve, frozen
from torch import Tensor, nn

from rcdm import BadInput
from rcdm.formats import (
    Floats,
    Grid,
    Original,
    PlainTensors,
    Quantised,
    assembled,
    layers_of,
    network_in,
    safetensors_header,
)
from rcdm_plugins.formats.checkpoint_names import Entry, converter_of, entries_of

Types = Mapping[str, Grid | Floats]


def imported(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise BadInput(f"the {extra} format needs: pip install 'rcdm[diffusers,{extra}]' ({error})") from error


def linear_layers(network: nn.Module) -> dict[str, nn.Module]:
    """The layers that the loaders replace with quantised ones, by the names of their weights."""
    return {f"{name}.weight": x.module for name, x in layers_of(network).items() if type(x.module) is nn.Linear}


def kept_in_fp32(network: nn.Module, name: str) -> bool:
    """Whether diffusers holds this tensor in float32, whatever the precision of the rest."""
    return not set(name.split(".")).isdisjoint(getattr(network_in(network), "_keep_in_fp32_modules", None) or ())


@frozen(eq=False)
class Contents:
    """The `entries` of the file for a network. `layers` has the linear layers of each entry that may be quantised."""

    tensors: PlainTensors
    entries: dict[str, Entry]
    layers: dict[str, list[str]]
    entry_of: dict[str, str]

    def tied(self) -> list[list[str]]:
        return [layers for layers in self.layers.values() if len(layers) > 1]

    def chosen(self, types: Types) -> dict[str, Grid | Floats]:
        """The type of each entry whose layers have one."""
        if strays := types.keys() - self.entry_of.keys():
            raise ValueError(f"{min(strays)} has no types in this format")
        for layers in self.tied():
            if len({types[layer].name if layer in types else None for layer in layers}) > 1:
                raise ValueError(f"{', '.join(layers)} are stored as one tensor, and need one type")
        return {self.entry_of[layer]: type for layer, type in types.items()}

    def values(self, layers: Mapping[str, Quantised]) -> Iterator[tuple[str, Quantised | Tensor]]:
        """Each entry in turn. The layers come first, since they bring the biases."""
        biases: dict[str, Tensor] = {}
        given = {self.entry_of[layer] for layer in layers}
        for name in sorted(self.entries, key=lambda name: name not in given):
            entry = self.entries[name]
            if name in given:
                parts = {layer: layers[layer] for layer in self.layers[name]}
                biases |= {f"{layer}.bias": x.bias.cpu() for layer, x in parts.items() if x.bias is not None}
                yield name, _fused(entry, list(parts.values()))
            else:
                yield name, entry.joined([biases[x] if x in biases else self.tensors[x].cpu() for x in entry.parts])


def _fused(entry: Entry, parts: list[Quantised]) -> Quantised | Tensor:
    """Several layers as the one that the file holds. Floats are given as a tensor."""
    codes, lattices = entry.stacked([x.codes for x in parts]), [x.lattice for x in parts if x.lattice]
    if not lattices:
        return codes
    stored = {}
    for key, first in lattices[0].stored.items():
        each = [lattice.stored[key] for lattice in lattices]
        if not first.ndim and any(x != first for x in each):
            raise ValueError(f"{', '.join(entry.parts)} are stored as one tensor, and need rows of one lattice")
        stored[key] = entry.stacked(each) if first.ndim else first
    scale, offset = (entry.stacked([getattr(x, key) for x in lattices]) for key in ("scale", "offset"))
    return Quantised(parts[0].type, codes, evolve(lattices[0], scale=scale, offset=offset, stored=stored))


_known: WeakKeyDictionary[Original, Contents] = WeakKeyDictionary()


def contents_of(original: Original) -> Contents:
    if original not in _known:
        _known[original] = _contents(network_in(original.network), original.checkpoint)
    return _known[original]


def _contents(network: nn.Module, checkpoint: Path | None) -> Contents:
    tensors, linear = PlainTensors(network), linear_layers(network)
    if checkpoint is None:
        entries = {name: Entry(tuple(x.shape), (name,)) for name, x in tensors.shapes.items()}
    elif header := safetensors_header(checkpoint):
        shapes = {name: x["shape"] for name, x in header.items() if name != "__metadata__"}
        entries = entries_of(shapes, tensors.shapes, network)
    else:
        raise BadInput(f"{checkpoint} can no longer be read, and its tensor names are needed")
    layers = {
        name: [part.removesuffix(".weight") for part in entry.parts]
        for name, entry in entries.items()
        if name.endswith(".weight")
        and all(part in linear and tensors.shapes[part].shape[1:] == entry.shape[1:] for part in entry.parts)
    }
    return Contents(tensors, entries, layers, {layer: name for name in layers for layer in layers[name]})


def narrowed(name: str, x: Tensor, dtype: torch.dtype) -> Tensor:
    narrow = x.to(dtype)
    if (narrow.isinf() & ~x.isinf()).any():
        raise BadInput(f"{name} has values that are too large for {dtype}, in which this format must store it")
    return narrow


def with_layers(
    like: nn.Module, floats: Mapping[str, Tensor], weights: Mapping[str, Tensor], cls: type, path: Path
) -> nn.Module:
    """The network of a file, in which the layers of the quantised `weights` are of the loader's own class."""
    stand_ins = {name: torch.empty(getattr(x, "quant_shape", x.shape), device="meta") for name, x in weights.items()}
    network = assembled(like, {**floats, **stand_ins}, path)
    for name, layer in linear_layers(network).items():
        if name in weights:
            layer.__class__, layer._parameters["weight"] = cls, weights[name]  # type: ignore[assignment]
    return network


_LISTED = """\
import torch
from diffusers import {cls}, {config}

network = {cls}.from_single_file(
"""
_UNLISTED = """\
import torch
from diffusers import {cls}, {config}
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES, FromOriginalModelMixin

# diffusers does not list this class for from_single_file. The file has its own names, so nothing is converted.
SINGLE_FILE_LOADABLE_CLASSES["{cls}"] = {{"checkpoint_mapping_fn": lambda checkpoint, **_: checkpoint}}
network = FromOriginalModelMixin.from_single_file.__func__(
    {cls},
"""
_ARGUMENTS = """\
    {name!r},
    config=SOURCE,  # the healthy pipeline's folder, or its name on the hub
    subfolder="{part}",
    quantization_config={config}(compute_dtype={dtype}),
    dtype={dtype},
)"""


def single_file_lines(name: str, original: Original, config: str, dtype: torch.dtype) -> str | None:
    """The lines that load a file with this quantisation `config`. None if the network is not one of diffusers'."""
    network = network_in(original.network)
    cls = type(network)
    if not cls.__module__.startswith("diffusers."):
        return None
    lines = (_LISTED if converter_of(network) else _UNLISTED) + _ARGUMENTS
    part = original.part or ("unet" if "UNet" in cls.__name__ else "transformer")
    return lines.format(cls=cls.__name__, config=config, name=name, part=part, dtype=dtype)


def precision_of(network: nn.Module) -> torch.dtype:
    """That of the network's largest weight, since a few small ones may be kept in float32."""
    return max(network.parameters(), key=Tensor.numel).dtype
