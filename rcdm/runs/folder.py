"""A run folder. Models and cells are named by their content, so nothing stale is reused and nothing is overwritten."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

from rcdm.base.cluster import cluster
from rcdm.base.exceptions import BadInput, RunFailed
from rcdm.base.storage import PARTIAL, RUN_MARKER, read_json, require_writable, write_json

SUMMARIES = ("results.csv", "recipe.toml", "report.html", "samples.png", "results.json")
_OURS = (*SUMMARIES, "cells", "models", "references", "signatures", "history", "cache")


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold the folder for one run. The operating system frees the lock when the process ends, however it ends."""
    with ExitStack() as held:
        cluster().on_main(lambda: _claim(folder, held))
        yield


def _claim(folder: Path, held: ExitStack) -> None:
    require_writable(folder, folder=True)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
    except filelock.Timeout as error:
        raise RunFailed(f"another run is using {folder}; wait for it, or choose another --out") from error
    if (folder / RUN_MARKER).exists():
        for name in (RUN_MARKER, "results.json"):  # a damaged one would otherwise be met only after the work
            if (folder / name).exists():
                read_json(folder / name)
    elif foreign := [name for name in _OURS if (folder / name).exists()]:
        raise BadInput(f"{folder} is not a run folder, and a run would write to its {foreign[0]}; choose another --out")
    else:
        write_json(folder / RUN_MARKER, {})
    leftovers = [folder.glob(f".*{PARTIAL}"), *((folder / name).rglob(f".*{PARTIAL}") for name in _OURS)]
    for file in (file for files in leftovers for file in files if re.fullmatch(rf"\..+\.\d+{PARTIAL}", file.name)):
        file.unlink()
