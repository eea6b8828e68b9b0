"""Opening an ONNX file that anyone may have written."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
from attrs import frozen
from google.protobuf.message import DecodeError, Message

from rcdm import BadInput
from rcdm.toolkit import digest, file_digest

NOTES = "rcdm"
"""The key in a file's metadata that says how its network was called."""

_FATAL_ONLY = 4  # every error is raised as well, and would otherwise be said twice
_LONGEST_QUOTE = 300


@frozen(eq=False)
class Contents:
    """`digest` covers the file and its external weights. `numbers` are the arguments that its export fixed, and
    `returns` is "tensor", "tuple" or "dict". A file of another exporter has neither."""

    digest: str
    numbers: dict[str, Any]
    returns: str | None


def inspected(path: Path) -> Contents:
    """Refuse a file that is not whole, or that names any file outside its own folder."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    except DecodeError as error:
        raise BadInput(f"{path} is not an ONNX file, or is cut short") from error
    if not (model.graph.output and model.opset_import):
        raise BadInput(f"{path} is not an ONNX file, or is cut short")
    external = sorted({_within_folder(path, location) for location in _locations(model)})
    try:
        notes = json.loads({entry.key: entry.value for entry in model.metadata_props}.get(NOTES, "{}"))
        numbers, returns = dict(notes.get("numbers", {})), notes.get("returns")
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise BadInput(f"{path} is damaged: its metadata {NOTES!r} cannot be read") from error
    return Contents(digest([file_digest(file) for file in (path, *external)]), numbers, returns)


def _locations(message: Message) -> Iterator[str]:
    """Tensors also lie in attributes, branches and functions, so every part of the file is looked at."""
    if isinstance(message, onnx.TensorProto):
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield from _locations(part)


def _within_folder(path: Path, location: Any) -> Path:
    folder = path.parent.resolve()
    if not isinstance(location, str) or "\0" in location:
        raise BadInput(f"{path} is damaged: it keeps weights in a file with no valid name")
    file = (folder / location).resolve()
    if not file.is_relative_to(folder):
        raise BadInput(f"{path} keeps weights in {location!r}, which is outside its own folder")
    if not file.is_file():
        raise BadInput(f"{path} keeps weights in {location!r}, which is missing")
    return file


def session_of(model: Path | bytes, threads: int) -> onnxruntime.InferenceSession:
    """A session on the CPU, with ONNX Runtime's own operators alone and no settings from the file."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, _FATAL_ONLY
    options.add_session_config_entry("session.load_model_format", "ONNX")
    # Threads that spin between calls would take the cores from the sampler's own arithmetic.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(
        model, options, ["CPUExecutionProvider"], read_config_from_model=False, enable_fallback=False
    )


def quoted(error: BaseException) -> str:
    """The first line of a library's error. The rest is often a whole graph."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:_LONGEST_QUOTE]
