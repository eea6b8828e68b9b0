"""The GGUF container. The `gguf` package's reader trusts what a file declares, and its writer holds every tensor."""

import math
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import torch
from attrs import frozen
from torch import Tensor

from rcdm import BadInput
from rcdm.toolkit import replacing
from rcdm_plugins.formats.checkpoint_files import imported

MAGIC = b"GGUF"
MOST_ITEMS = 1_000_000  # tensors, keys and strings in a header; a language model's vocabulary has a fifth as many

_MOST_AXES = 8
_LONGEST_NAME = 65_535
_ALIGNMENT = 32
_VERSIONS = (2, 3)
_UINT32, _STRING, _ARRAY = 4, 8, 9
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_TRUE_SHAPE = "comfy.gguf.orig_shape."  # ComfyUI's converter reshapes a tensor whose rows are not whole blocks


def library() -> Any:
    return imported("gguf", "gguf")


@frozen
class Described:
    """A tensor of a file. `type` is a name such as Q4_K, and `shape` is in torch's order."""

    type: str
    shape: tuple[int, ...]

    @property
    def blocks(self) -> tuple[int, int]:
        """The weights and the bytes in a block."""
        return library().GGML_QUANT_SIZES[library().GGMLQuantizationType[self.type]]

    @property
    def size(self) -> int:
        weights, size = self.blocks
        return math.prod(self.shape) // weights * size


def _padded(size: int, alignment: int = _ALIGNMENT) -> int:
    return size + -size % alignment


def _text(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _layout(tensors: Mapping[str, Described]) -> tuple[bytes, dict[str, int], int]:
    """The header, where each tensor goes after it, and where the last ends."""
    head = [MAGIC, struct.pack("<IQQ", _VERSIONS[-1], len(tensors), 1), _text("general.quantization_version")]
    head.append(struct.pack("<II", _UINT32, library().GGML_QUANT_VERSION))
    types, starts, end = library().GGMLQuantizationType, {}, 0
    for name, x in tensors.items():
        starts[name], end = end, end + _padded(x.size)
        axes = len(x.shape)
        head += [_text(name), struct.pack(f"<I{axes}QIQ", axes, *x.shape[::-1], types[x.type], starts[name])]
    whole = b"".join(head)
    return whole.ljust(_padded(len(whole)), b"\0"), starts, end


def gguf_size(tensors: Mapping[str, Described]) -> int:
    head, _, end = _layout(tensors)
    return len(head) + end


def write_gguf(path: Path, tensors: Mapping[str, Described], values: Iterable[tuple[str, Tensor]]) -> None:
    """Write `values` as they come, in any order. Each has the bytes that its type and shape call for."""
    head, starts, _ = _layout(tensors)
    with replacing(path) as file:
        file.write(head)
        for name, x in values:
            if x.nbytes != tensors[name].size:
                raise ValueError(f"{name} has {x.nbytes} bytes, and room was made for {tensors[name]}")
            file.seek(len(head) + starts[name])
            file.write(torch.cat([x.detach().cpu().flatten()]).view(torch.uint8).numpy().data)
            file.write(bytes(_padded(x.nbytes) - x.nbytes))


class _Header:
    """Reads a header, and checks each length that it declares against the file before using it."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.path, self.file, self.length, self.items = path, file, path.stat().st_size, 0

    def refusal(self, problem: str) -> BadInput:
        return BadInput(f"{self.path} is truncated or damaged: {problem}")

    def _require(self, size: int) -> None:
        if size > self.length - self.file.tell():
            raise self.refusal("its header runs past the end of the file")

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        size = count * struct.calcsize(f"<{code}")
        self._require(size)
        return struct.unpack(f"<{count}{code}", self.file.read(size))

    def counted(self, count: int) -> range:
        self.items += count
        if self.items > MOST_ITEMS:
            raise self.refusal(f"its header declares {self.items:,} items, and at most {MOST_ITEMS:,} are read")
        self._require(count)
        return range(count)

    def _skip(self, size: int) -> None:
        self._require(size)
        self.file.seek(size, 1)

    def name(self) -> str:
        (size,) = self.numbers("Q")
        if size > _LONGEST_NAME:
            raise self.refusal(f"it declares a name of {size:,} bytes")
        return self.numbers("s", size)[0].decode(errors="replace")

    def value(self) -> tuple[Any, ...]:
        """The numbers of a key. Text and long arrays are skipped."""
        (kind,), count = self.numbers("I"), 1
        if kind == _ARRAY:
            (kind,), (count,) = self.numbers("I"), self.numbers("Q")
        if kind == _STRING:
            for _ in self.counted(count):
                self._skip(*self.numbers("Q"))
        elif kind not in _NUMBERS:
            raise self.refusal(f"a key has the unknown type {kind}")
        elif count <= _MOST_AXES:
            return self.numbers(_NUMBERS[kind], count)
        else:
            self._skip(count * struct.calcsize(f"<{_NUMBERS[kind]}"))
        return ()

    def tensor(self) -> tuple[str, Described, int]:
        name, (axes,) = self.name(), self.numbers("I")
        if axes > _MOST_AXES:
            raise self.refusal(f"{name} declares {axes:,} axes")
        shape, (kind,), (start,) = self.numbers("Q", axes)[::-1], self.numbers("I"), self.numbers("Q")
        try:
            found = Described(library().GGMLQuantizationType(kind).name, shape)
        except ValueError as error:
            raise BadInput(f"{self.path} holds {name} in type {kind}, which the gguf package does not know") from error
        if 0 in shape or math.prod(shape[-1:]) % found.blocks[0]:
            raise self.refusal(f"{name} has the shape {shape}, which is not made of whole blocks of {found.type}")
        return name, found, start


def read_gguf(path: Path) -> tuple[dict[str, tuple[Described, int]], dict[str, tuple[int, ...]]]:
    """Each tensor with the place where its bytes start, and the true shapes of those that were reshaped."""
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise BadInput(f"{path} is not a GGUF file")
        header = _Header(path, file)
        (version,) = header.numbers("I")
        if version not in _VERSIONS:
            raise BadInput(f"{path} declares GGUF version {version}, and only little-endian 2 and 3 are read")
        tensor_count, key_count = map(header.counted, header.numbers("Q", 2))
        keys = {header.name(): header.value() for _ in key_count}
        listed = [header.tensor() for _ in tensor_count]
        alignment, *_ = keys.get("general.alignment") or (_ALIGNMENT,)
        if not isinstance(alignment, int) or alignment < 1:
            raise header.refusal(f"its alignment is {alignment}")
        first = end = _padded(file.tell(), alignment)
    for name, x, start in sorted(listed, key=lambda item: item[2]):
        if first + start < end:
            raise header.refusal(f"{name} overlaps another tensor")
        if (end := first + start + x.size) > header.length:
            raise header.refusal(f"{name} ends at byte {end:,}, and the file has {header.length:,}")
    tensors = {name: (x, first + start) for name, x, start in listed}
    if len(tensors) < len(listed):
        raise header.refusal("two of its tensors have one name")
    shapes = {name: keys[_TRUE_SHAPE + name] for name in tensors if _TRUE_SHAPE + name in keys}
    for name, shape in shapes.items():
        whole = all(type(side) is int and side > 0 for side in shape)
        if not whole or math.prod(shape) != math.prod(tensors[name][0].shape):
            raise header.refusal(f"{name} cannot have had the shape {shape}")
    return tensors, shapes
