"""Files that are either whole or absent, and that hold only data."""

import functools
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, Any

from rcdm.base.exceptions import BadInput, RunFailed

FORMAT = 2
PARTIAL = ".partial"
RUN_MARKER = "rcdm.json"
"""The file that makes a folder a run folder."""

_WORTH_REMEMBERING = 2**20  # bytes; a smaller file is quick to hash, and could change within one tick of the clock


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a file beside `path`, and move it there once it is complete and on disk."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise RunFailed(f"cannot write {path}: {error.strerror}. What was saved before is intact") from error
    finally:
        if partial.exists():
            partial.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def write_new(path: Path, content: bytes) -> None:
    """Write a file among the user's own, where nothing may be replaced."""
    if path.exists() and path.read_bytes() != content:
        raise BadInput(f"{path} exists with other content; choose another --out or seed")
    write_bytes(path, content)


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_bytes(path, json.dumps({"format": FORMAT, **content}, indent=1, allow_nan=False).encode() + b"\n")


def parse_json(text: str | bytes, path: Path) -> dict[str, Any]:
    """A JSON object of ours, in a format that this release reads."""
    try:
        content = json.loads(text)
    except ValueError as error:
        raise BadInput(f"{path} is truncated or damaged: {error}") from error
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise BadInput(f"{path} was not written by rcdm")
    if content["format"] > FORMAT:
        raise BadInput(f"{path} has format {content['format']}, newer than this release's {FORMAT}; upgrade rcdm")
    return content


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(path.read_bytes(), path)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remembered_digest(path: Path) -> str:
    """`file_digest`, computed once in a process for a large file that has not changed."""
    stat = path.stat()
    if stat.st_size < _WORTH_REMEMBERING:
        return file_digest(path)
    return _digest_at(path.resolve(), (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


@functools.cache
def _digest_at(path: Path, stamp: tuple[int, ...]) -> str:
    return file_digest(path)


def files_under(folder: Path) -> Iterator[Path]:
    """A folder's files in a fixed order, without hidden ones, Python's caches, or run folders inside it."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__":
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not (path / RUN_MARKER).exists():
            yield from files_under(path)


def is_absolute_path(text: str) -> bool:
    """Whether text is an absolute path, of this system or another. A lone word after a slash must name a file."""
    path = PurePosixPath(text)
    if path.is_absolute():
        return len(path.parts) > 2 or (len(path.parts) == 2 and os.path.exists(text))  # noqa: PTH110
    return PureWindowsPath(text).is_absolute()


def digest(*parts: Any) -> str:
    """A short name for JSON-like content."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def require_writable(path: Path) -> None:
    """Refuse, before any work is done, a place where a new file or folder cannot be made."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    try:
        with tempfile.TemporaryFile(dir=folder):
            path.exists()  # a name that is too long fails here
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from error
