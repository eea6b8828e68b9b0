"""Checkpoints, signatures and resume state on disk: safetensors, with one JSON header.

The header holds the checksum of the tensors, and has a checksum of its own.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from rcdm.base.exceptions import BadInput
from rcdm.base.storage import FORMAT, parse_json, with_checksum, write_bytes

Tensors = dict[str, Tensor]

_NUMBERS_AT_ONCE = 2**22


def tensor_digest(tensors: Mapping[str, Tensor]) -> str:
    """The SHA-256 of names, shapes, types and values. It does not depend on the device or on strides."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        tensor = tensors[name]
        digest.update(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode())
        for piece in _stored_bytes(tensor):
            digest.update(piece)
    return digest.hexdigest()


def _stored_bytes(tensor: Tensor) -> Iterator[memoryview]:
    """The tensor's own memory where that is in order on the CPU, and otherwise copies of one piece at a time."""
    if hasattr(
        tensor, "__tensor_flatten__"
    ):  # torch's protocol for a tensor that wraps others, such as codes and scales
        for name in tensor.__tensor_flatten__()[0]:
            yield from _stored_bytes(getattr(tensor, name))
    elif tensor.is_quantized:
        yield from _stored_bytes(tensor.dequantize())
    elif tensor.layout != torch.strided:
        yield from _stored_bytes(tensor.to_dense())
    elif tensor.numel() > _NUMBERS_AT_ONCE:
        rows = _NUMBERS_AT_ONCE * len(tensor) // tensor.numel()
        plain = tensor.as_subclass(Tensor).detach()
        for piece in plain.split(rows) if rows else plain.unbind():
            yield from _stored_bytes(piece)
    elif tensor.numel() and not tensor.is_meta:
        dense = tensor.as_subclass(Tensor).detach().cpu().resolve_conj().resolve_neg().contiguous()
        # `flatten` would leave a lone number with any stride, which `view` refuses.
        yield dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data


def write_tensors(path: Path, kind: str, header: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
    plain = {
        name: x.detach().to("cpu", memory_format=torch.contiguous_format, copy=True) for name, x in tensors.items()
    }
    text = json.dumps(with_checksum(header | {"format": FORMAT, "kind": kind, "sha256": tensor_digest(plain)}))
    write_bytes(path, safetensors.torch.save(plain, {"rcdm": text}))


@contextmanager
def _opened(path: Path, kinds: tuple[str, ...]) -> Iterator[tuple[dict[str, Any], Any]]:
    if not path.is_file():
        raise BadInput(f"{path} is a folder, not a {kinds[0]}" if path.is_dir() else f"{path}: no such {kinds[0]}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get("rcdm")
            if text is None:
                raise BadInput(f"{path} is a safetensors file, but was not written by rcdm or is damaged")
            header = parse_json(text, path)
            if header.get("kind") not in kinds:
                raise BadInput(f"{path} is a {header.get('kind')}, not a {kinds[0]}")
            yield header, file
    except safetensors.SafetensorError as error:
        with path.open("rb") as raw:
            ours = raw.read(9)[8:] in (b"{", b"")
        problem = "is truncated or damaged" if ours else "is not a safetensors file; rcdm never opens pickled weights"
        raise BadInput(f"{path} {problem} ({error})") from error


def read_header(path: Path, *kinds: str) -> dict[str, Any]:
    """The checked header of a file of one of these kinds, without reading its tensors."""
    with _opened(path, kinds) as (header, _):
        return header


@contextmanager
def reading_tensors(path: Path, *kinds: str) -> Iterator[tuple[dict[str, Any], Tensors]]:
    """The header and tensors of a file of one of these kinds. A part that the caller finds missing is named."""
    with _opened(path, kinds) as (header, file):
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    if header.get("sha256") != tensor_digest(tensors):
        raise BadInput(f"{path} is damaged: its tensors do not match their checksum")
    try:
        yield header, tensors
    except (KeyError, TypeError, RuntimeError) as error:
        raise BadInput(f"{path} is not a complete {kinds[0]}: {error!r}") from error


def nest(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {name.removeprefix(f"{prefix}/"): x for name, x in tensors.items() if name.startswith(f"{prefix}/")}
