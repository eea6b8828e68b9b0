"""The `Format` interface: the one place that knows how a library stores weights."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from attrs import frozen
from torch import Tensor, nn

from rcdm.base.exceptions import BadInput
from rcdm.config.catalogue import Entry, catalogue
from rcdm.config.options import Component
from rcdm.core.grids import Floats, Grid, Quantised


@frozen(eq=False)
class Original:
    """The healthy network that a file is made from. `checkpoint` is the single file that it was loaded from, if any.

    `part` is its name in a pipeline that has several networks.
    """

    network: nn.Module
    checkpoint: Path | None = None
    part: str = ""


@frozen(kw_only=True)
class Format(Component):
    """Write `read` for `diagnose` and `repair`, `recognises` and `load` for `--network`, and the rest for `compress`.

    Layers are named as in the plain network's `named_modules()`.
    """

    kind: ClassVar[str] = "format"
    suffix: ClassVar[str | None] = None
    """How the name of a file that it writes ends: "" for a folder, and None if it writes nothing."""
    general: ClassVar[bool] = False
    """Whether it recognises the files of other formats too, and so is asked after them."""

    def read(self, layer: nn.Module) -> dict[str, Tensor] | None:
        """The layer's own parameters as floats, named and shaped as before it was quantised. None if it is not ours."""
        return None

    def recognises(self, path: Path) -> bool:
        """Whether a file or folder is meant to be of this format, from a quick look."""
        return False

    def load(self, path: Path, like: nn.Module) -> nn.Module:
        """The network in `path`, which computes as the format's usual loader does. `like` is the healthy one."""
        raise NotImplementedError

    def types(self, name: str, layer: nn.Module, original: Original) -> list[Grid | Floats]:
        """What a linear layer or a convolution may be stored as. With none, it is written as it is."""
        return []

    def tied(self, original: Original) -> list[list[str]]:
        """Layers that are stored as one tensor. They get one type, and rows of one lattice."""
        return []

    def low_rank_size(self, layer: nn.Module, rank: int) -> int | None:
        """The bytes that a low-rank term adds to a quantised layer, or None if the format has no such term."""
        return None

    def file_size(self, original: Original, types: Mapping[str, tuple[Grid | Floats, int]]) -> int:
        """The most bytes that the weights file takes with these types and ranks. It reads shapes alone."""
        raise NotImplementedError

    def write(self, path: Path, original: Original, layers: Mapping[str, Quantised]) -> Path:
        """Write the network to a new `path`, and return its weights file. Each of `layers` is read when asked for."""
        raise NotImplementedError

    def loading_lines(self, name: str, original: Original) -> str:
        """The Python that loads the output called `name`, without rcdm."""
        raise NotImplementedError


def is_from(package: str, value: object) -> bool:
    """Whether a layer or a tensor is of one of a library's classes, which tells without importing the library."""
    return any(cls.__module__.startswith(f"{package}.") for cls in type(value).__mro__)


def installed_formats() -> list[Format]:
    """Those that work. The layers and files of the others are refused as unknown."""
    return [format for entry in catalogue().entries if entry.kind == "format" and (format := _built(entry))]


@functools.cache
def _built(entry: Entry) -> Format | None:
    try:
        return entry.load()()
    except BadInput:
        return None


def format_of(path: Path) -> Format:
    """The format that a file or folder is in."""
    if not path.exists():
        raise BadInput(f"{path}: no such file or folder")
    formats = sorted(installed_formats(), key=lambda format: format.general)
    found = next((format for format in formats if format.recognises(path)), None)
    if found is None:
        raise BadInput(f"{path} is in none of the installed formats; rcdm never opens pickled weights")
    return found
