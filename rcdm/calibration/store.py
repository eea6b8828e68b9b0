"""Where calibration is kept, so that a later fit, or the same one after a kill, need not make it again."""

import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from rcdm.base.console import say
from rcdm.base.exceptions import BadInput
from rcdm.base.storage import digest, require_writable
from rcdm.base.tensor_files import reading_tensors, write_tensors
from rcdm.base.trees import Tree, pack_tree, unpack_tree

DAYS_KEPT = 7
_KIND = "calibration"


def root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rcdm" / "calibration"


class Store:
    """A folder of trees, each whole or absent. It holds traces of the user's requests, so it is private."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    @classmethod
    def named(cls, name: str) -> "Store":
        """Opening one deletes the others that have not been used for `DAYS_KEPT` days."""
        try:
            require_writable(root() / name, folder=True)
        except BadInput as error:
            say(f"The calibration will not be kept: {error}. Set XDG_CACHE_HOME to keep it elsewhere.")
            return cls.temporary(None)
        store = cls(root() / name)
        store.folder.touch()
        for other in root().iterdir():
            with suppress(FileNotFoundError):  # another process got there first
                if time.time() - other.stat().st_mtime > DAYS_KEPT * 86_400:
                    shutil.rmtree(other)
        return store

    @classmethod
    def temporary(cls, within: Path | None) -> "Store":
        """One that is deleted with the last reference to it."""
        store = cls(Path(tempfile.mkdtemp(prefix="rcdm-", dir=within)))
        weakref.finalize(store, shutil.rmtree, store.folder, ignore_errors=True)
        return store

    def part(self, *key: object) -> "Store":
        return Store(self.folder / digest(key))

    def path(self, *key: object) -> Path:
        return self.folder / f"{digest(key)}.safetensors"

    def get(self, *key: object) -> Tree | None:
        """None for what is missing or damaged, which is then made anew."""
        with suppress(BadInput), reading_tensors(self.path(*key), _KIND) as (header, tensors):
            return unpack_tree(header["tree"], tensors)
        return None

    def put(self, tree: Tree, *key: object) -> None:
        header, tensors = pack_tree(tree)
        write_tensors(self.path(*key), _KIND, {"tree": header}, tensors)

    def kept(self, make: Callable[[], Tree | Tensor], *key: object) -> Tree:
        """What is stored under `key`, which is made first if need be."""
        if (tree := self.get(*key)) is None:
            self.put(tree := make(), *key)
        return tree

    def delete(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
