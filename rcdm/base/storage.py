"""Files that are either whole or absent, and that hold only data."""

import functools
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, Any

from rcdm.base.exceptions import BadInput, RunFailed

FORMAT = 3
CHECKSUM = "json_sha256"
"""The key under which a JSON object of ours holds the checksum of all its other keys."""
PARTIAL = ".partial"
RUN_MARKER = "rcdm.json"
"""The file that makes a folder a run folder."""

_FIRST_WITH_CHECKSUM = 3
_WORTH_REMEMBERING = 2**20  # bytes; a smaller file is quick to hash, and could change within one tick of the clock


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a file beside `path`, and move it there once it is complete and on disk."""
    partial = _partial(path)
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
        with suppress(OSError):
            partial.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def write_new(path: Path, content: bytes) -> None:
    """Write a file among the user's own, where nothing may be replaced."""
    if path.exists() and path.read_bytes() != content:
        raise BadInput(f"{path} exists with other content; choose another --out or seed")
    write_bytes(path, content)


def json_checksum(content: dict[str, Any]) -> str:
    """It is taken of the values as JSON gives them back, so spacing and the order of keys do not count."""
    return hashlib.sha256(json.dumps(json.loads(json.dumps(content)), sort_keys=True).encode()).hexdigest()


def with_checksum(content: dict[str, Any]) -> dict[str, Any]:
    return content | {CHECKSUM: json_checksum(content)}


def write_json(path: Path, content: dict[str, Any]) -> None:
    text = json.dumps(with_checksum({"format": FORMAT, **content}), indent=1, allow_nan=False)
    write_bytes(path, text.encode() + b"\n")


def require_known_format(number: int, what: str | Path) -> None:
    if number > FORMAT:
        raise BadInput(f"{what} has format {number}, newer than this release's {FORMAT}; upgrade rcdm")


def parse_json(text: str | bytes, path: Path) -> dict[str, Any]:
    """A JSON object of ours, whole and in a format that this release reads. Its checksum is taken out."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is truncated or damaged: {error}") from error
    fields = content if isinstance(content, dict) else {}
    number, stored = fields.get("format"), fields.pop(CHECKSUM, None)
    if isinstance(number, int):
        require_known_format(number, path)
    elif stored is None:
        raise BadInput(f"{path} was not written by rcdm")
    # Either sign calls for the check, so that damage to one of them cannot pass a file off as an older one.
    if (stored is not None or fields["format"] >= _FIRST_WITH_CHECKSUM) and stored != json_checksum(fields):
        raise BadInput(f"{path} is damaged or has been edited: its JSON does not match its checksum")
    return fields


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


def require_writable(path: Path, folder: bool = False) -> None:
    """Refuse, before any work is done, a place where a file, or with `folder` a folder of files, cannot be written.

    Permission bits do not tell, so the writing is tried. It leaves nothing behind.
    """
    file = (path / "file" if folder else path).absolute()
    existing = next(parent for parent in file.parents if os.path.lexists(parent))
    missing = [part for part in file.parent.relative_to(existing).parts if part != os.pardir]
    try:
        if not folder and file.is_dir():
            raise BadInput(f"cannot write {path}: that is a folder, not a file")
        # The missing folders are made apart, since another process may be about to use the real ones.
        with tempfile.TemporaryDirectory(prefix=".", dir=existing) as trial:
            Path(trial, *missing).mkdir(parents=True, exist_ok=True)
            Path(trial, *missing, _partial(file).name).write_bytes(b"\0")
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from error
