"""The files under a folder, and which of its subfolders are classes."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from rcdm import BadInput
from rcdm_plugins.datasets import metadata

SUFFIXES = frozenset(".png .jpg .jpeg .jfif .bmp .gif .tif .tiff .webp .avif .ppm .pgm .pbm .pnm".split())  # noqa: SIM905
_WANTED = SUFFIXES | {".heic", ".heif", ".jxl"}  # unreadable, but leaving them out in silence would change the data
_SPLIT = re.compile(
    r"(?:^|[^a-z])(train|test|val|eval|dev|holdout)(?:ing|id|idation|uation|val)?(?:set|data|images|[ab])?(?:[^a-z]|$)"
)


def walk(folder: str, inside: str = "", above: tuple[str, ...] = ()) -> Iterator[str]:
    """The images and tables of labels, as relative paths with slashes.

    Links are followed, except one that leads back to a folder above. A run folder's own pictures are not data.
    """
    real = os.path.realpath(folder)
    if real in above or Path(folder, "rcdm.json").exists():
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            name = entry.name
            if name.startswith(".") or name in ("__MACOSX", "@eaDir"):
                continue
            if entry.is_dir():
                yield from walk(entry.path, f"{inside}{name}/", (*above, real))
            elif name[name.rfind(".") :].lower() in _WANTED or is_table(name):
                if not entry.is_file():
                    raise BadInput(f"{entry.path} is a broken link, or not a regular file")
                yield inside + name


def is_table(file: str) -> bool:
    return file.rpartition("/")[2].lower() in metadata.NAMES


class Tree:
    """The folders that hold the images, below any wrapper: a folder that is alone in its parent."""

    def __init__(self, root: Path, files: Sequence[str]) -> None:
        self.root, self._files = root, files
        self._folders = [file.rpartition("/")[0] for file in files]
        self._paths = {folder: folder.split("/") if folder else [] for folder in dict.fromkeys(self._folders)}
        self.wrappers: Sequence[str] = os.path.commonprefix(list(self._paths.values()))  # noqa: RUF071
        self._below = [parts[len(self.wrappers) :] for parts in self._paths.values()]
        self._top = root.joinpath(*self.wrappers)

    @property
    def is_flat(self) -> bool:
        return not any(self._below)

    def refuse_splits(self) -> None:
        """One folder named `train` may hold trains. It is a split if it has subfolders, or another split beside it."""
        tops = sorted({parts[0] for parts in self._below if parts})
        kinds = {top: found[1] for top in tops if (found := _SPLIT.search(top.lower()))}
        nested = any(len(parts) > 1 and parts[0] in kinds for parts in self._below)
        several = len(set(kinds.values())) > 1 and len(tops) <= 2 * len(kinds)
        if nested or several or (kinds and len(kinds) == len(tops)):
            raise BadInput(
                f"{self._top} holds the splits {list(kinds)[:6]}, not classes; point data.path at one of them. "
                f"If they are classes, set data.level = {len(self.wrappers) + 1}"
            )

    def classes(self, level: int | None) -> list[str | None]:
        """Each file's class: the name of its folder at this level, where the root's own subfolders are level 1."""
        if level is None:
            if self.is_flat:
                return [None] * len(self._files)
            level = len(self.wrappers) + 1
            self._refuse_repeats(level)
        for folder, parts in self._paths.items():
            if len(parts) < level:
                loose = self._files[self._folders.index(folder)]
                raise BadInput(
                    f"{self.root} holds both class folders and loose images, such as {loose!r}; "
                    "move those into a class, or set data.labelled = false"
                )
        names = {
            folder: unicodedata.normalize("NFC", os.fsencode(parts[level - 1]).decode(errors="replace"))
            for folder, parts in self._paths.items()
        }
        return [names[folder] for folder in self._folders]

    def _refuse_repeats(self, level: int) -> None:
        """If the same subfolders come again under each folder, either level could be the classes."""
        inner = Counter(name for _, name in {(parts[0], parts[1]) for parts in self._below if len(parts) > 1})
        if len(inner) > 1 and max(inner.values()) > 1:
            tops = sorted({parts[0] for parts in self._below if parts})
            raise BadInput(
                f"the classes of {self._top} could be {tops[:6]} or, inside those, {sorted(inner)[:6]}; "
                f"set data.level = {level} for the first, or {level + 1} for the second"
            )
