"""Other people's safetensors files: looking at one, reading it, and writing one a tensor at a time."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from rcdm.base.exceptions import BadInput
from rcdm.base.storage import replacing
from rcdm.core.packed import as_bytes

LONGEST_HEADER = 100_000_000  # bytes, as in the safetensors library

_LENGTH_BYTES = 8
_TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def safetensors_header(path: Path) -> dict[str, Any] | None:
    """An entry for each tensor, and maybe `__metadata__`. None for anything but a file that starts with a header."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        text = file.read(length) if length <= LONGEST_HEADER else b""
    try:
        header = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return header if isinstance(header, dict) and all(isinstance(x, dict) for x in header.values()) else None


def read_safetensors(path: Path, mapped: bool = False) -> dict[str, Tensor]:
    """Every tensor of a file. The library checks the sizes that it declares against its length before any is read.

    `mapped` tensors cost nothing until they are used, but change with the file, so keep only copies of them.
    """
    try:
        tensors = safetensors.torch.load_file(path)
        return tensors if mapped else {name: x.clone() for name, x in tensors.items()}
    except (safetensors.SafetensorError, OSError) as error:
        raise BadInput(f"{path} is truncated or damaged ({error})") from error


def _layout(shapes: Mapping[str, Tensor], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int]]:
    """The start of the file, and where each tensor goes. Wide types come first, so that every tensor is aligned."""
    entries: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    starts, end = {}, 0
    for name, x in sorted(shapes.items(), key=lambda item: -item[1].itemsize):
        starts[name], end = end, end + x.nbytes
        entries[name] = {"dtype": _TYPE_NAMES[x.dtype], "shape": list(x.shape), "data_offsets": [starts[name], end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    head = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    return head, {name: len(head) + start for name, start in starts.items()}


def safetensors_size(shapes: Mapping[str, Tensor], metadata: Mapping[str, str]) -> int:
    """The exact bytes of a file of such tensors, which may lie on the meta device."""
    return len(_layout(shapes, metadata)[0]) + sum(x.nbytes for x in shapes.values())


def write_safetensors(
    path: Path, shapes: Mapping[str, Tensor], metadata: Mapping[str, str], tensors: Iterable[tuple[str, Tensor]]
) -> None:
    """Write `tensors` as they come, in any order. There must be one for each of `shapes`, of its shape and type."""
    head, starts = _layout(shapes, metadata)
    with replacing(path) as file:
        file.write(head)
        for name, x in tensors:
            if (x.shape, x.dtype) != (shapes[name].shape, shapes[name].dtype):
                raise ValueError(f"{name} is {x.dtype} {tuple(x.shape)}, and room was made for {shapes[name]}")
            file.seek(starts.pop(name))
            file.write(as_bytes(x.cpu()).numpy().data)
        if starts:
            raise ValueError(f"no tensor was given for {next(iter(starts))}")
