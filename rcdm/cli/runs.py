"""`rcdm run` and `rcdm report`."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.table import Table

from rcdm.base import console
from rcdm.base.storage import require_writable
from rcdm.report.comparison import cases_of
from rcdm.report.export import export
from rcdm.report.labels import distinguish
from rcdm.report.terminal import print_results
from rcdm.runs.estimate import announce
from rcdm.runs.folder import claimed
from rcdm.runs.places import Places
from rcdm.runs.recipe import load_recipe
from rcdm.runs.results import require_finished, rewrite
from rcdm.runs.runner import check, default_folder, run_recipe


def run(file: Path, out: Path | None, settings: Sequence[str], dry: bool, started: float | None = None) -> None:
    """`started` is the `perf_counter` from before torch was imported, which is part of a short run's length."""
    started = started or time.perf_counter()
    recipe = load_recipe(file, settings)
    folder = default_folder(recipe, out)
    if dry:
        subjects, places = check(recipe, folder), Places(folder)
        startup = time.perf_counter() - started
        cells = distinguish(
            [{"labels": cell.labels(), "config": places.portable(cell.given())} for cell in recipe.cells]
        )
        _list_cells([{"seed": str(cell["config"]["seed"]), **cell["labels"]} for cell in cells])
        announce(recipe, subjects, startup)
    else:
        _conclude(run_recipe(recipe, folder), folder, None)


def _list_cells(rows: list[dict[str, str]]) -> None:
    always = ("predictor", "sampler", "error", "controller")
    parts = [part for part in rows[0] if part in always or len({row[part] for row in rows}) > 1]
    grid = Table("cell", *parts, box=None, pad_edge=False)
    for column in grid.columns:
        column.overflow = "fold"
    for index, row in enumerate(rows, 1):
        grid.add_row(str(index), *(row[part] for part in parts))
    console.show(grid)


def report(folder: Path, export: Path | None) -> None:
    folder = folder.expanduser()
    require_finished(folder)  # before the claim, which would make a run folder of any other
    if export:
        require_writable(export.expanduser(), folder=True)
    with claimed(folder):
        results = rewrite(folder)
    _conclude(results, folder, export and export.expanduser())


def _conclude(results: dict[str, Any], folder: Path, out: Path | None) -> None:
    cases = cases_of(results["cells"])
    print_results(cases)
    console.out.print(f"Report: {folder / 'report.html'}", soft_wrap=True)
    if out:
        export(cases, out)
        console.out.print(f"Tables and figures: {out}; start at report.md or report.tex", soft_wrap=True)
