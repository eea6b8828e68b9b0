"""Comfy's quantised safetensors files, and the layers that diffusers loads them into."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from attrs import frozen
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from rcdm import BadInput
from rcdm.formats import (
    Floats,
    Format,
    Grid,
    Original,
    Quantised,
    network_in,
    read_safetensors,
    safetensors_header,
    safetensors_size,
    write_safetensors,
)
from rcdm_plugins.formats.checkpoint_files import (
    Contents,
    Types,
    contents_of,
    imported,
    kept_in_fp32,
    linear_layers,
    narrowed,
    precision_of,
    single_file_lines,
    with_layers,
)
from rcdm_plugins.formats.checkpoint_names import converted
from rcdm_plugins.formats.comfy_grids import GRIDS, ComfyGrid

_MARKER = "comfy_quant"
_HEADER_KEY = "_quantization_metadata"
_METADATA = {"format": "pt"}
_PLAIN_LINES = """\
from diffusers import ComfyQuantizationConfig
from diffusers.quantizers.comfy import ComfyQuantizer
from safetensors.torch import load_file

# `network` is built as the healthy one was. It gets the rounded weights, and does not round its activations.
tensors = ComfyQuantizer(ComfyQuantizationConfig()).maybe_update_state_dict(load_file({name!r}))
network.load_state_dict({{name: x.dequantize() if hasattr(x, "comfy_quant") else x for name, x in tensors.items()}})"""


def _diffusers() -> Any:
    imported("comfy_kitchen", "comfy")
    return imported("diffusers.quantizers.comfy.comfy_quantizer", "comfy")


@frozen(kw_only=True)
class Comfy(Format):
    """One .safetensors file in nvfp4, fp8 and int8, for diffusers' ComfyQuantizationConfig. Needs the `comfy` extra."""

    suffix: ClassVar[str | None] = ".safetensors"

    def read(self, layer: nn.Module) -> dict[str, Tensor] | None:
        own = dict(layer.named_parameters(recurse=False))
        if not any(cls.__module__.startswith("comfy_kitchen.") for cls in type(own.get("weight")).__mro__):
            return None
        return own | {"weight": _values(own["weight"])}

    def recognises(self, path: Path) -> bool:
        header = safetensors_header(path) or {}
        return _HEADER_KEY in header.get("__metadata__", {}) or any(name.endswith(f".{_MARKER}") for name in header)

    def load(self, path: Path, like: nn.Module) -> nn.Module:
        like, loader = network_in(like), _diffusers()
        half, linear = _half(like), linear_layers(like)
        tensors = converted(_unpacked(path, half), like)
        quantised = {name: x for name, x in tensors.items() if isinstance(x, loader.ComfyQuantizedTensor)}
        if strays := quantised.keys() - linear.keys():
            raise BadInput(f"{path} does not hold this network, which has no linear layer for {min(strays)}")
        try:
            quantised = {name: _unpadded(x, linear[name]) for name, x in quantised.items()}
            floats = tensors | {name: _values(x) for name, x in quantised.items() if kept_in_fp32(like, name)}
            weights = {
                name: nn.Parameter(x, requires_grad=False)
                for name, x in quantised.items()
                if not kept_in_fp32(like, name)
            }
            for x in weights.values():
                _values(x)  # a scale of the wrong shape shows only here
        except (RuntimeError, ValueError, TypeError) as error:
            raise BadInput(f"{path} is damaged: its scales do not fit its weights ({error})") from error
        return _in_half(with_layers(like, floats, weights, loader.ComfyLinear, path), half, precision_of(like))

    def types(self, name: str, layer: nn.Module, original: Original) -> list[Grid | Floats]:
        _diffusers()  # the file will be loaded again, so a missing library is named before the work
        contents = contents_of(original)
        if name not in contents.entry_of:
            return []
        entry, half = contents.entry_of[name], _half(original.network)
        shapes = [contents.tensors.shapes[part].shape for part in contents.entries[entry].parts]
        grids: list[Grid | Floats] = [grid for grid in GRIDS if all(map(grid.fits, shapes))]
        if entry == _always_quantised(contents):
            return grids
        return [*grids, Floats("bf16" if half == torch.bfloat16 else "fp16", half)]

    def tied(self, original: Original) -> list[list[str]]:
        return contents_of(original).tied()

    def file_size(self, original: Original, types: Mapping[str, tuple[Grid | Floats, int]]) -> int:
        chosen, any_inputs = {name: type for name, (type, _) in types.items()}, contents_of(original).layers
        return safetensors_size(_shapes(original, chosen, dict.fromkeys(any_inputs, 1.0)), _METADATA)

    def write(self, path: Path, original: Original, layers: Mapping[str, Quantised]) -> Path:
        contents, types = contents_of(original), {}
        largest: dict[str, float] = {}
        for name, layer in layers.items():
            types[name], entry = layer.type, contents.entry_of[name]
            if layer.largest_input is not None:
                largest[entry] = max(layer.largest_input, largest.get(entry, 0.0))
        shapes = _shapes(original, types, largest)

        def encoded() -> Iterator[tuple[str, Tensor]]:
            for name, x in contents.values(layers):
                if isinstance(x, Quantised):
                    yield from _beside(name, x.type.packed(x.codes, x.lattice), x.type, largest.get(name)).items()
                else:
                    yield name, narrowed(name, x, shapes[name].dtype)

        write_safetensors(path, shapes, _METADATA, encoded())
        return path

    def loading_lines(self, name: str, original: Original) -> str:
        network = network_in(original.network)
        lines = single_file_lines(name, original, "ComfyQuantizationConfig", _half(network))
        return lines or _PLAIN_LINES.format(name=name)


def _half(network: nn.Module) -> torch.dtype:
    """The precision that the loader runs in, which cannot be float32."""
    return torch.float16 if precision_of(network) == torch.float16 else torch.bfloat16


def _always_quantised(contents: Contents) -> str:
    """The loader refuses a file of floats alone. So one entry is never floats: the middle one of the largest."""
    sizes = {name: contents.entries[name].shape[0] * contents.entries[name].shape[1] for name in contents.layers}
    most = max(sizes.values())
    largest = [name for name in sizes if sizes[name] == most]
    return largest[len(largest) // 2]


def _beside(name: str, packed: dict[str, Tensor], grid: ComfyGrid, largest_input: float | None) -> dict[str, Tensor]:
    """All that the file holds for the weight called `name`."""
    marker = torch.tensor(list(json.dumps({"format": grid.marker}).encode()), dtype=torch.uint8)
    tensors = packed | {_MARKER: marker}
    if grid.largest and largest_input is not None:
        tensors["input_scale"] = grid.input_scale(torch.tensor(float(largest_input)))
    return {name.removesuffix("weight") + key: x for key, x in tensors.items()}


def _shapes(original: Original, types: Types, largest_inputs: Mapping[str, float]) -> dict[str, Tensor]:
    contents, half, shapes = contents_of(original), _half(original.network), dict[str, Tensor]()
    chosen = contents.chosen(types)
    for name, entry in contents.entries.items():
        grid, dtype = chosen.get(name), contents.tensors.shapes[entry.parts[0]].dtype
        if isinstance(grid, ComfyGrid):
            shapes |= _beside(name, grid.shapes(*entry.shape), grid, largest_inputs.get(name))
        else:
            narrow = grid or (dtype.is_floating_point and not kept_in_fp32(original.network, entry.parts[0]))
            shapes[name] = torch.empty(entry.shape, dtype=half if narrow else dtype, device="meta")
    return shapes


def _values(weight: Any) -> Tensor:
    """A scale that the layer puts on its inputs is part of its weight."""
    values, scale = weight.dequantize(), getattr(weight, "pre_quant_scale", None)
    return values if scale is None else values * scale.to(values.dtype)


class _Tensors(dict[str, Tensor]):
    """diffusers looks for a file's `metadata` on its tensors."""

    metadata: dict[str, str]


def _unpacked(path: Path, half: torch.dtype) -> dict[str, Tensor]:
    """The file's tensors, with each quantised weight and its scales as one."""
    tensors = _Tensors(read_safetensors(path))
    tensors.metadata = (safetensors_header(path) or {}).get("__metadata__", {})
    config = imported("diffusers", "comfy").ComfyQuantizationConfig(half)
    try:
        return _diffusers().ComfyQuantizer(config).maybe_update_state_dict(tensors)
    except (ValueError, TypeError, RuntimeError, AttributeError) as error:
        raise BadInput(f"{path} is not a Comfy file that diffusers reads: {error}") from error


def _unpadded(weight: Any, layer: nn.Module) -> Tensor:
    """Some types are stored with their sides rounded up."""
    loader, shape = _diffusers(), tuple(layer.get_parameter("weight").shape)
    if weight._layout_cls not in loader.PADDED_LAYOUTS or weight.shape == shape:
        return weight
    if loader.get_layout_class(weight._layout_cls).get_padded_shape(shape) != weight.shape:
        return weight
    extras = weight.comfy_quant, weight.input_scale, weight.pre_quant_scale
    return type(weight)(
        weight._qdata, weight._layout_cls, dataclasses.replace(weight.params, orig_shape=shape), *extras
    )


def _in_half(network: nn.Module, half: torch.dtype, outside: torch.dtype) -> nn.Module:
    """The loader runs the whole network in half precision. In a float32 pipeline, it takes and gives float32."""
    if outside == half:
        return network
    for name, x in network.state_dict(keep_vars=True).items():
        if x.dtype == outside and not kept_in_fp32(network, name):
            owner, _, key = name.rpartition(".")
            narrow = nn.Parameter(x.to(half), requires_grad=False) if isinstance(x, nn.Parameter) else x.to(half)
            setattr(network.get_submodule(owner), key, narrow)
    for layer in network.modules():
        if getattr(layer._parameters.get("weight"), "dtype", None) == half:
            layer.register_forward_pre_hook(_cast_inputs)
    network.register_forward_pre_hook(functools.partial(_cast_states, half), with_kwargs=True)
    network.register_forward_hook(functools.partial(_cast_outputs, outside))
    network.__class__ = _with_dtype(type(network), outside)  # type: ignore[arg-type]
    return network


@functools.cache
def _with_dtype(cls: type, dtype: torch.dtype) -> type:
    """A pipeline makes its latents in its network's `dtype`, and its decoder must be able to take them."""
    return type(cls.__name__, (cls,), {"dtype": dtype, "__module__": cls.__module__})


def _cast(dtype: torch.dtype, tree: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, tree)


def _cast_inputs(layer: Any, inputs: tuple[Any, ...]) -> Any:
    return _cast(layer.weight.dtype, inputs)


def _cast_states(dtype: torch.dtype, network: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """Other inputs are cast by the layer that first takes them, since times and places must keep their precision."""
    return inputs, named | _cast(dtype, {key: x for key, x in named.items() if key.endswith("hidden_states")})


def _cast_outputs(dtype: torch.dtype, network: nn.Module, inputs: tuple[Any, ...], outputs: Any) -> Any:
    return _cast(dtype, outputs)
