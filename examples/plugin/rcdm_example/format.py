"""A format: one file, in which each linear layer is int8 with a scale for each row."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import torch
from attrs import frozen
from torch import Tensor, nn

from rcdm import formats
from rcdm.formats import Floats, Format, Grid, Lattice, Original, Packed, PlainTensors, Quantised

_METADATA = {"format": "rows8"}
_LOADING = """from safetensors.torch import load_file

tensors = load_file({name!r})
for key in [key for key in tensors if key.endswith(".weight_scale")]:
    tensors[key.removesuffix("_scale")] = tensors[key.removesuffix("_scale")] * tensors.pop(key)
network.load_state_dict(tensors)
"""


class Int8(Grid):
    name = "int8"

    def size(self, shape: Sequence[int]) -> int:
        return shape[0] * (shape[1] + 4)

    def lattice(self, weight: Tensor, importance: Tensor, shape: Sequence[int]) -> Lattice:
        levels = torch.arange(-127.0, 128.0, device=weight.device)
        scale, offset = formats.best_ranges(weight[:, None], importance, levels, symmetric=True)
        return Lattice(levels, scale, offset, torch.zeros_like(importance, dtype=torch.long))


@frozen(kw_only=True)
class Rows8(Format):
    """Linear layers in int8, with a scale for each row."""

    suffix: ClassVar[str | None] = ".rows8"

    def recognises(self, path: Path) -> bool:
        return (formats.safetensors_header(path) or {}).get("__metadata__") == _METADATA

    def load(self, path: Path, like: nn.Module) -> nn.Module:
        tensors = formats.read_safetensors(path)
        stored: dict[str, Tensor | Packed] = {
            name: x for name, x in tensors.items() if not name.endswith(".weight_scale")
        }
        for name, x in tensors.items():
            if f"{name}_scale" in tensors:
                parts = {"codes": x, "scale": tensors[f"{name}_scale"]}
                stored[name] = Packed(tuple(x.shape), parts, lambda parts, _: parts["codes"] * parts["scale"])
        return formats.assembled(like, stored, path)

    def types(self, name: str, layer: nn.Module, original: Original) -> list[Grid | Floats]:
        return [Int8(), Floats("float32", torch.float32)] if isinstance(layer, nn.Linear) else []

    def file_size(self, original: Original, types: Mapping[str, tuple[Grid | Floats, int]]) -> int:
        shapes = _shapes(PlainTensors(original.network), {name: kind for name, (kind, _) in types.items()})
        return formats.safetensors_size(shapes, _METADATA)

    def write(self, path: Path, original: Original, layers: Mapping[str, Quantised]) -> Path:
        plain = PlainTensors(original.network)
        shapes = _shapes(plain, {name: layer.type for name, layer in layers.items()})
        tensors = ((name, x.to(shapes[name].dtype)) for name, x in _tensors(plain, layers))
        formats.write_safetensors(path, shapes, _METADATA, tensors)
        return path

    def loading_lines(self, name: str, original: Original) -> str:
        return _LOADING.format(name=name)


def _shapes(plain: PlainTensors, types: Mapping[str, Grid | Floats]) -> dict[str, Tensor]:
    shapes = dict(plain.shapes)
    for name, kind in sorted(types.items()):
        weight = shapes[f"{name}.weight"]
        shapes[f"{name}.weight"] = weight.to(kind.dtype if isinstance(kind, Floats) else torch.int8)
        if isinstance(kind, Grid):
            shapes[f"{name}.weight_scale"] = weight[:, :1].float()
    return shapes


def _tensors(plain: PlainTensors, layers: Mapping[str, Quantised]) -> Iterator[tuple[str, Tensor]]:
    for name in plain:
        owner, _, key = name.rpartition(".")
        layer = layers.get(owner)
        if layer is None:
            yield name, plain[name]
        elif key == "bias":
            yield name, plain[name] if layer.bias is None else layer.bias
        elif layer.lattice is None:
            yield name, layer.codes
        else:
            yield name, layer.lattice.levels[layer.codes.long()]
            yield f"{name}_scale", layer.lattice.scale
