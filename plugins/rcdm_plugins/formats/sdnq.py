"""SDNQ's folders. The layout is that of the files which the library saves, and the library is never imported."""

import fnmatch
import functools
import inspect
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from attrs import fields_dict, frozen
from torch import Tensor, nn

from rcdm.formats import (
    Floats,
    Format,
    Grid,
    Layer,
    Original,
    Packed,
    PlainTensors,
    Quantised,
    network_in,
    safetensors_size,
    write_safetensors,
)
from rcdm.toolkit import replacing
from rcdm_plugins.formats import folders
from rcdm_plugins.formats.sdnq_codes import bits_of
from rcdm_plugins.formats.sdnq_types import SCALE_TYPE, Integers, ladder
from rcdm_plugins.formats.sdnq_weights import KEYS, Storage, is_transposed

Types = Mapping[str, tuple[Grid | Floats, int]]

_METADATA = {"format": "pt"}
_OPTIONS = tuple(key for key in fields_dict(Storage) if key != "shape")
_CONVERTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)  # the loader leaves their subclasses alone
_FEWEST_ROWS_ROUNDED = 32
# The loader must take each layer's type from the folder, and apply no rule of its own.
_SETTINGS = {
    "quant_method": "sdnq",
    "weights_dtype": "int8",
    "quant_conv": True,
    "add_skip_keys": False,
    "minimum_allowed_numel": 0,
    "minimum_allowed_channel_size": 0,
    "dequantize_fp32": False,
}


@frozen(kw_only=True)
class SDNQ(Format):
    """A folder for `from_pretrained`: linear layers and convolutions of 2 to 8 bits, with low-rank terms."""

    suffix: ClassVar[str | None] = ""

    def read(self, layer: nn.Module) -> dict[str, Tensor] | None:
        told = vars(layer).get("sdnq_dequantizer")
        if told is None:
            return None
        storage = Storage(
            shape=tuple(told.original_shape), **{key: getattr(told, key) for key in _OPTIONS if hasattr(told, key)}
        )
        own: dict[str, Tensor] = dict(layer.named_parameters(recurse=False))
        weight = storage.unpack({key: own.pop(key) for key in KEYS if key in own})
        return {"weight": weight.to(told.result_dtype)} | own

    def recognises(self, path: Path) -> bool:
        return folders.quantisation_of(path).get("quant_method") == "sdnq"

    def load(self, path: Path, like: nn.Module) -> nn.Module:
        return folders.unpacked_folder(path, like, functools.partial(_packed, folders.quantisation_of(path)))

    def types(self, name: str, layer: nn.Module, original: Original) -> list[Grid | Floats]:
        weight = Layer(name, layer).shapes()["weight"]
        dtypes = [torch.float16, weight.dtype] if weight.itemsize > 2 else [weight.dtype]
        floats = [Floats(str(dtype).removeprefix("torch."), dtype) for dtype in dtypes]
        converted = type(layer) in _CONVERTED and not _must_stay_float(name, network_in(original.network))
        return [*(ladder(weight.shape) if converted else ()), *floats]

    def low_rank_size(self, layer: nn.Module, rank: int) -> int:
        shape = Layer("", layer).shapes()["weight"].shape
        return rank * (shape[0] + shape[1:].numel()) * SCALE_TYPE.itemsize

    def file_size(self, original: Original, types: Types) -> int:
        return safetensors_size(_shapes(PlainTensors(original.network), types), _METADATA)

    def write(self, path: Path, original: Original, layers: Mapping[str, Quantised]) -> Path:
        plain = PlainTensors(original.network)
        types = {name: (x.type, len(x.low_rank[1]) if x.low_rank else 0) for name, x in layers.items()}
        shapes = _shapes(plain, types)
        tensors = ((name, x.to(shapes[name].dtype)) for name, x in _tensors(plain, layers))
        write_safetensors(path / folders.WEIGHTS, shapes, _METADATA, tensors)
        config = folders.config_of(network_in(original.network)) | {folders.QUANTISATION: _config(plain, types)}
        with replacing(path / folders.CONFIG) as file:
            file.write(json.dumps(config, indent=1).encode())
        return path / folders.WEIGHTS

    def loading_lines(self, name: str, original: Original) -> str:
        network = network_in(original.network)
        if not folders.config_of(network):
            return (
                f"# This network is not one of diffusers', so rcdm loads it:\n# rcdm sample SOURCE --network {name!r}\n"
            )
        cls, dtype = type(network).__name__, network.dtype
        return (
            "# pip install diffusers sdnq\n"
            f"import torch\nfrom diffusers import {cls}\n\n"
            f"network = {cls}.from_pretrained({name!r}, torch_dtype={dtype})\n"
        )


def _must_stay_float(name: str, network: nn.Module) -> bool:
    """Whether diffusers keeps the layer in float32, or code around it looks at its weight, and would find codes."""
    path = name.split(".")
    if not set(path).isdisjoint(getattr(network, "_keep_in_fp32_modules", None) or ()):
        return True
    for depth in range(len(path)):
        owner = network.get_submodule(".".join(path[:depth]))
        for child, attribute in _looked_at(type(owner)):  # type: ignore[arg-type]
            inner = ".".join(path[depth:])
            if inner == child or (attribute == "parameters" and inner.startswith(f"{child}.")):
                first = next(key for key, _ in owner.get_submodule(child).named_parameters())
                if inner == child or f"{child}.{first}" == f"{inner}.weight":
                    return True
    return False


@functools.cache
def _looked_at(cls: type[nn.Module]) -> list[tuple[str, str]]:
    """The children whose `weight` or `parameters` a module's `forward` names."""
    try:
        source = re.sub(r"\[(\d+)\]", r".\1", inspect.getsource(cls.forward))
    except (OSError, TypeError):
        return []
    return re.findall(r"self\.([\w.]+)\.(weight|parameters)\b", source)


def _shapes(plain: PlainTensors, types: Types) -> dict[str, Tensor]:
    shapes = dict(plain.shapes)
    for name, (kind, rank) in sorted(types.items()):
        weight = plain.shapes[f"{name}.weight"]
        own = kind.shapes(weight.shape) if isinstance(kind, Integers) else {"weight": weight.to(kind.dtype)}  # type: ignore[union-attr]
        if rank and isinstance(kind, Integers):
            own["svd_up"] = torch.empty(len(weight), rank, dtype=SCALE_TYPE, device="meta")
            own["svd_down"] = torch.empty(rank, weight.shape[1:].numel(), dtype=SCALE_TYPE, device="meta")
        shapes |= {f"{name}.{key}": x for key, x in own.items()}
    return shapes


def _tensors(plain: PlainTensors, layers: Mapping[str, Quantised]) -> Iterator[tuple[str, Tensor]]:
    unchanged = dict.fromkeys(plain)
    for name, layer in layers.items():
        shape = plain.shapes[f"{name}.weight"].shape
        if isinstance(layer.type, Integers):
            own = layer.type.tensors(layer, shape)
            if layer.low_rank and len(layer.low_rank[1]):
                own["svd_up"], own["svd_down"] = layer.low_rank
        else:
            own = {"weight": layer.weight().reshape(shape)}
        if layer.bias is not None:
            if f"{name}.bias" not in plain.shapes:
                raise ValueError(f"{name} has no bias, and the loader would not give it one")
            own["bias"] = layer.bias
        for key, x in own.items():
            unchanged.pop(f"{name}.{key}", None)
            yield f"{name}.{key}", x
    yield from ((name, plain[name]) for name in unchanged)


def _config(plain: PlainTensors, types: Types) -> dict[str, Any]:
    own = {
        f"{name}.weight": kind.options(plain.shapes[f"{name}.weight"].shape)
        | ({"use_svd": True, "svd_rank": rank} if rank else {})
        for name, (kind, rank) in types.items()
        if isinstance(kind, Integers)
    }
    floats = [name for name, x in plain.shapes.items() if name.endswith(".weight") and x.ndim > 1 and name not in own]
    return _SETTINGS | {"modules_quant_config": own, "modules_to_not_convert": floats}


def _packed(config: dict[str, Any], prefix: str, stored: dict[str, Tensor], wanted: Tensor) -> Packed | None:
    if f"{prefix}scale" not in stored:
        return None
    tensors = {key: stored.pop(prefix + key) for key in KEYS if prefix + key in stored}
    options = _options(f"{prefix}weight", config, "zero_point" in tensors)
    storage = Storage(shape=tuple(wanted.shape), **{key: options[key] for key in _OPTIONS if key in options})
    # diffusers casts each float that it loads, and scales are no exception.
    cast = {
        key: x.to(wanted.dtype) for key, x in tensors.items() if x.is_floating_point() and x.itemsize > wanted.itemsize
    }
    tensors = tensors | cast
    if not (options.get("use_quantized_matmul") or options.get("use_quantized_matmul_conv")):
        return Packed(storage.shape, tensors, storage.unpack)
    usual = storage.weights_dtype == "int8" and options.get("quantized_matmul_dtype") in (None, "int8")
    if not usual or storage.use_hadamard or "svd_up" in tensors or options.get("use_quantized_matmul_conv"):
        raise ValueError(
            "it rounds activations in a way that only sdnq computes. Load it in Python, and give rcdm the pipeline"
        )
    return Packed(storage.shape, tensors, storage.unpack, _rounded_rows if is_transposed(tensors) else None)


def _rounded_rows(x: Tensor) -> Tensor:
    if x.shape[:-1].numel() < _FEWEST_ROWS_ROUNDED:
        return x
    scale = x.float().abs().amax(-1, keepdim=True) / torch.iinfo(torch.int8).max
    return (x / scale).nan_to_num().round() * scale


def _options(name: str, config: dict[str, Any], has_zero_point: bool) -> dict[str, Any]:
    """The folder's configuration, as it applies to the weight called `name`."""
    own = (config.get("modules_quant_config") or {}).items()
    options = {"weights_dtype": "int8"} | config | next((x for pattern, x in own if _matches(name, pattern)), {})
    for kind, patterns in (config.get("modules_dtype_dict") or {}).items():
        if any(_matches(name, pattern) for pattern in patterns):
            if least := re.fullmatch(r"minimum_(?:u?int)?(\d+)(?:bits?)?", kind):
                if bits_of(options["weights_dtype"]) >= int(least[1]):
                    continue
                kind = f"{'u' if has_zero_point else ''}int{least[1]}"
            return options | {"weights_dtype": kind}
    return options


def _matches(name: str, pattern: str) -> bool:
    """A pattern is a whole name, one part of a name, a start after a dot, or a start with wildcards."""
    if pattern.startswith("."):
        return name.startswith(pattern[1:])
    if "*" in pattern:
        return fnmatch.fnmatchcase(name, re.sub(r"\.(?!\*)", "?", pattern) + "*")
    return pattern == name or pattern in name.split(".")
