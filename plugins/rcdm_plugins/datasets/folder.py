"""A folder of image files."""

import os
import threading
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
import PIL
from attrs import frozen

from rcdm import BadInput, Data, Space, batches, limits, option
from rcdm.toolkit import digest, file_digest, progress, replacing
from rcdm_plugins.datasets import labels as naming
from rcdm_plugins.datasets import metadata, pictures, ranges, tree
from rcdm_plugins.datasets.images import Images

T = TypeVar("T")

_WORTH_THREADS = 16_384
"""Below this many bytes a file, decoding is mostly Python, and threads only get in each other's way."""


@frozen(kw_only=True)
class Folder(Images):
    """Image files, in a folder for each class, with a table of labels, or without classes. They are decoded once."""

    path: Path = option(doc="The folder.")
    size: int | Literal["own"] | None = option(
        None,
        "Scale and centre-crop to this square. By default 32, unless all share a size of up to 64; own keeps any.",
        least=1,
        most=limits.IMAGE_SIDE,
    )
    color: Literal["auto", "grey", "rgb"] = option("auto", "auto is grey if every file is.")
    labelled: bool = option(True, "Take classes from the subfolders or a table; if false, pool all the images.")
    labels: str | None = option(None, "The column of labels in metadata.csv or metadata.jsonl, or 'none' to ignore it.")
    level: int | None = option(None, "How deep the class folders lie; 1 is just inside `path`.", least=1)
    range: tuple[float, float] | None = option(None, "The values of black and white in files of more than 8 bits.")

    @cached_property
    def _listing(self) -> tuple[list[str], list[str], np.ndarray]:
        """The files, the class names, and each file's label."""
        if not self.path.is_dir():
            raise BadInput(f"{self.path} is not a folder" if self.path.exists() else f"{self.path}: no such folder")
        found = sorted(tree.walk(str(self.path)), key=lambda file: unicodedata.normalize("NFC", file))
        files = [file for file in found if not tree.is_table(file)]
        if not files:
            raise BadInput(f"{self.path} holds no images ({', '.join(sorted(tree.SUFFIXES))})")
        tables = list(filter(tree.is_table, found))
        classes = self._classes(files, tables) if self.labelled else naming.indexed([None] * len(files))
        root = str(self.path) + os.sep
        return [root + file for file in files], *classes

    def _classes(self, files: Sequence[str], tables: Sequence[str]) -> tuple[list[str], np.ndarray]:
        folders = tree.Tree(self.path, files)
        if self.level is not None:
            return naming.indexed(folders.classes(self.level))
        if self.labels not in (None, "none") and not tables:
            raise BadInput(f"data.labels names a column, and {self.path} holds no {' or '.join(metadata.NAMES)}")
        tables = [] if self.labels == "none" else tables
        if not any(table.count("/") <= len(folders.wrappers) for table in tables):  # no table speaks for them all
            folders.refuse_splits()
        listed = metadata.labels_of(self.path, tables, files, self.labels, not folders.is_flat) if tables else None
        if listed is None:
            folders.refuse_splits()
        return listed or naming.indexed(folders.classes(None))

    @cached_property
    def _shape(self) -> tuple[int, int, int]:
        side = None if self.size == "own" else self.size
        largest, fallback = (limits.IMAGE_SIDE, 299) if self.size == "own" else (64, 32)
        sizes, grey = set[tuple[int, int]](), self.color != "rgb"
        for file in self._listing[0]:
            settled = side or len(sizes) > 1 or any(max(size) > largest for size in sizes)
            if settled and not (grey and self.color == "auto"):
                break
            size, is_grey = pictures.describe(file)
            sizes, grey = sizes if settled else sizes | {size}, grey and (self.color == "grey" or is_grey)
        width, height = next(iter(sizes)) if len(sizes) == 1 else (0, 0)
        if side or not 0 < max(width, height) <= largest:
            width = height = side or fallback
        return 1 if grey else 3, height, width

    def space(self) -> Space:
        return self.image_space(self._shape, self._listing[1])

    def load(self, cache: Path) -> Data:
        files, names, labels = self._listing
        stamps = [(file, (s := os.stat(file)).st_size, s.st_mtime_ns, s.st_ctime_ns) for file in files]  # noqa: PTH116
        decoder = [PIL.__version__, *(file_digest(Path(str(module.__file__))) for module in (pictures, ranges))]
        decoded = cache / f"{digest(stamps, self.size, self.color, self.range, decoder)}.npy"
        if not decoded.exists():
            self._decode(decoded, threads=sum(stamp[1] for stamp in stamps) > _WORTH_THREADS * len(files))
        pixels = np.load(decoded, mmap_mode="r")
        return Data(self.image_space((pixels.shape[3], *pixels.shape[1:3]), names), pixels, labels)

    @cached_property
    def _ranges(self) -> dict[str, tuple[float, float]]:
        """Black and white, from all the files of a kind together, so that a dark picture stays dark."""
        found = list(filter(None, map(pictures.extremes, self._listing[0])))
        result = {}
        for kind in {kind for kind, _, _ in found}:
            values = [value for own, *ends in found if own == kind for value in ends]
            try:
                result[kind] = ranges.black_and_white(min(values), max(values), np.dtype(kind), self.range)
            except BadInput as error:
                raise BadInput(f"{self.path}: {error}") from error
        return result

    def _decode(self, target: Path, threads: bool) -> None:
        files, (channels, height, width) = self._listing[0], self._shape
        header = {"descr": "|u1", "fortran_order": False, "shape": (len(files), height, width, channels)}
        mode, scanning = "L" if channels == 1 else "RGB", threading.Lock()

        def range_of(kind: str) -> tuple[float, float]:
            with scanning:  # the first file of more than 8 bits starts the one scan
                return self._ranges[kind]

        with replacing(target) as out:
            np.lib.format.write_array_header_1_0(out, header)
            out.writelines(_each(lambda file: pictures.read(file, mode, (width, height), range_of), files, threads))


def _each(read: Callable[[str], T], files: Sequence[str], threads: bool) -> Iterator[T]:
    with ThreadPoolExecutor(os.cpu_count()) as pool, progress("Reading", len(files)) as update:
        for part in batches(len(files), 128):
            some = files[part.start : part.stop]
            yield from pool.map(read, some) if threads else map(read, some)
            update(part.stop)
