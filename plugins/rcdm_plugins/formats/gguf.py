"""GGUF files, and the layers that diffusers loads them into."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from attrs import frozen
from torch import Tensor, nn

from rcdm import BadInput
from rcdm.formats import Floats, Format, Grid, Original, PlainTensors, Quantised, network_in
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
from rcdm_plugins.formats.gguf_files import MAGIC, Described, gguf_size, library, read_gguf, write_gguf
from rcdm_plugins.formats.gguf_grids import GRIDS

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_OTHER_NUMBERS = {"F64": torch.float64, "I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64}
_USUAL_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.Embedding)
_SMALL = 1024  # values; a tensor of no usual layer that is this small may hold frequencies, which float16 would spoil
_PLAIN_LINES = """\
import gguf
import torch

# `network` is built as the healthy one was.
tensors = gguf.GGUFReader({name!r}).tensors
network.load_state_dict({{x.name: torch.tensor(gguf.dequantize(x.data, x.tensor_type)) for x in tensors}})"""


def _diffusers() -> Any:
    return imported("diffusers.quantizers.gguf.utils", "gguf")


@frozen(kw_only=True)
class GGUF(Format):
    """One .gguf file, with K-quants, for diffusers' GGUFQuantizationConfig. Needs the `gguf` extra."""

    suffix: ClassVar[str | None] = ".gguf"

    def read(self, layer: nn.Module) -> dict[str, Tensor] | None:
        own = dict(layer.named_parameters(recurse=False))
        if not any(type(x).__name__ == "GGUFParameter" for x in own.values()):
            return None
        dtype = getattr(layer, "compute_dtype", None) or torch.float32
        return {key: _diffusers().dequantize_gguf_tensor(x).to(dtype) for key, x in own.items()}

    def recognises(self, path: Path) -> bool:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return path.suffix.lower() == self.suffix or file.read(len(MAGIC)) == MAGIC

    def load(self, path: Path, like: nn.Module) -> nn.Module:
        like, loader = network_in(like), _diffusers()
        described, true_shapes = read_gguf(path)
        mapped = np.memmap(path, np.uint8, "c")
        stored = {
            name: _tensor(path, name, x, mapped[start : start + x.size], true_shapes.get(name))
            for name, (x, start) in described.items()
        }
        tensors, linear, wanted = converted(stored, like), linear_layers(like), PlainTensors(like).shapes
        weights = {
            name: x.clone()
            for name, x in tensors.items()
            if isinstance(x, loader.GGUFParameter) and name in linear and not kept_in_fp32(like, name)
        }
        floats = {
            name: _shaped(loader.dequantize_gguf_tensor(x), wanted.get(name, x)).clone()
            for name, x in tensors.items()
            if name not in weights
        }
        network, dtype = with_layers(like, floats, weights, loader.GGUFLinear, path), precision_of(like)
        for layer in network.modules():
            if isinstance(layer, loader.GGUFLinear):
                layer.compute_dtype = dtype
        return network

    def types(self, name: str, layer: nn.Module, original: Original) -> list[Grid | Floats]:
        _diffusers()  # the file will be loaded again, so a missing library is named before the work
        contents = contents_of(original)
        if name not in contents.entry_of:
            return []
        weight = contents.tensors.shapes[f"{name}.weight"]
        half = "BF16" if weight.dtype == torch.bfloat16 else "F16"
        return [*(grid for grid in GRIDS if weight.shape[1] % grid.block == 0), Floats(half, _FLOATS[half])]

    def tied(self, original: Original) -> list[list[str]]:
        return contents_of(original).tied()

    def file_size(self, original: Original, types: Mapping[str, tuple[Grid | Floats, int]]) -> int:
        return gguf_size(_described(original, {name: type for name, (type, _) in types.items()}))

    def write(self, path: Path, original: Original, layers: Mapping[str, Quantised]) -> Path:
        described = _described(original, {name: layers[name].type for name in layers})

        def encoded(name: str, x: Quantised | Tensor) -> Tensor:
            if isinstance(x, Quantised):
                return x.type.packed(x.codes, x.lattice)
            return narrowed(name, x, _FLOATS[described[name].type])

        write_gguf(path, described, ((name, encoded(name, x)) for name, x in contents_of(original).values(layers)))
        return path

    def loading_lines(self, name: str, original: Original) -> str:
        network = network_in(original.network)
        lines = single_file_lines(name, original, "GGUFQuantizationConfig", precision_of(network))
        return lines or _PLAIN_LINES.format(name=name)


def _described(original: Original, types: Types) -> dict[str, Described]:
    contents = contents_of(original)
    chosen = contents.chosen(types)
    return {
        name: Described(chosen[name].name if name in chosen else _floats(original, contents, x.parts[0]), x.shape)
        for name, x in contents.entries.items()
    }


def _floats(original: Original, contents: Contents, name: str) -> str:
    """The type of a tensor that is not quantised. diffusers reads BF16 only as the weight of a linear layer."""
    x, (layer, _) = contents.tensors.shapes[name], contents.tensors.places[name]
    usual = isinstance(layer.module, _USUAL_LAYERS) or "Norm" in type(layer.module).__name__ or x.numel() > _SMALL
    narrow = x.is_floating_point() and usual and not kept_in_fp32(original.network, name)
    return "F16" if narrow or x.dtype == torch.float16 else "F32"


def _tensor(path: Path, name: str, x: Described, data: np.ndarray, true_shape: tuple[int, ...] | None) -> Tensor:
    """The rows of a matrix stay packed, if diffusers runs their type. All else becomes numbers."""
    shape, kind = true_shape or x.shape, library().GGMLQuantizationType[x.type]
    if len(x.shape) == 2 and shape == x.shape and kind in _diffusers().SUPPORTED_GGUF_QUANT_TYPES:
        return _diffusers().GGUFParameter(torch.from_numpy(data).view(shape[0], -1), quant_type=kind)
    if dtype := (_FLOATS | _OTHER_NUMBERS).get(x.type):
        return torch.from_numpy(data).view(dtype).view(shape)
    try:
        return torch.from_numpy(library().dequantize(np.asarray(data).reshape(math.prod(x.shape[:-1]), -1), kind)).view(
            shape
        )
    except NotImplementedError as error:
        raise BadInput(f"{path} holds {name} as {x.type}, which the gguf package cannot read") from error


def _shaped(x: Tensor, wanted: Tensor) -> Tensor:
    """ggml's own writers drop leading axes of length 1."""
    dropped = wanted.ndim - x.ndim
    return x.view(wanted.shape) if dropped > 0 and wanted.shape == (1,) * dropped + x.shape else x
