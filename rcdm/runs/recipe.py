"""A recipe, checked and expanded into cells."""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from attrs import evolve, frozen

from rcdm.base import limits
from rcdm.base.exceptions import BadInput, suggest
from rcdm.base.tensor_files import read_header
from rcdm.base.tracking import Tracker, check_trackers
from rcdm.config import tables
from rcdm.config.options import (
    Source,
    changed_options,
    component,
    convert,
    options_of,
    structure,
    to_table,
)
from rcdm.config.tables import Table, Text, key_in, refuse
from rcdm.core import checkpoint
from rcdm.core.error_model import ErrorModel
from rcdm.core.predictor import Architecture
from rcdm.runs import places
from rcdm.runs.point import NO_FAULT, Cell, Evaluate, Origin
from rcdm.runs.search import Tune, ranges_of
from rcdm.training.options import Train

_CELL_KEYS = ("seed", "data", "predictor", "process", "train", "sampler", "error", "controller", "evaluate")
_RECIPE_KEYS = (*_CELL_KEYS, "extends", "sweep", "hint", "tune", "track")


@frozen
class Recipe:
    """`cells` are distinct. `hint` is shown before a very long run, and `track` names the trackers to log to."""

    name: str
    cells: tuple[Cell, ...]
    hint: str
    tune: Tune
    track: tuple[Tracker, ...]


def load_recipe(source: str | Path | Table, settings: Sequence[str] = ()) -> Recipe:
    """Read a recipe from a path, a shipped name or a dict. `settings` are `KEY=VALUE`, and win over the sweep too."""
    if isinstance(source, dict):
        name, table = "recipe", tables.located(_with_plain_tables(source), "")
    else:
        file = tables.find(source)
        name, table = file.stem, places.restored(tables.read(file))
    parsed = [tables.parse_setting(setting) for setting in settings]
    table = _with(table, parsed)
    _known(table, _RECIPE_KEYS)
    hint = convert(table.pop("hint", ""), str, key_in(table, "hint"), "hint")
    track = _trackers(key_in(table, "track"), table.pop("track", []))
    tune = structure(Tune, _table(table, "tune"), "tune") if "tune" in table else Tune(trials=0)
    table.pop("tune", None)
    points = _points(key_in(table, "sweep"), table.pop("sweep", []))
    reader, cells = _Reader(table, tune.trials > 0), dict[str, Cell]()
    for point in points:
        cell = reader.cell(_with(_with(table, point), [s for s in parsed if s[0].split(".")[0] in _CELL_KEYS]))
        if cell.search and to_table(cell.controller) == to_table(cell.evaluate.clean):
            uncontrolled = evolve(cell, search=())  # untuned, this is the row that shows the damage
            cells.setdefault(uncontrolled.key, uncontrolled)
        cells.setdefault(cell.key, cell)
    return Recipe(name, tuple(cells.values()), hint, tune, track)


def _with_plain_tables(value: Any) -> Any:
    """A recipe written in Python, with each `Train`, `Evaluate` or `Tune` as a table."""
    if isinstance(value, Train | Evaluate | Tune):
        return changed_options(value)
    if isinstance(value, dict):
        return {key: _with_plain_tables(item) for key, item in value.items()}
    return [_with_plain_tables(item) for item in value] if isinstance(value, list | tuple) else value


def _trackers(key: str, names: Any) -> tuple[Tracker, ...]:
    trackers = convert([names] if isinstance(names, str) else names, tuple[Tracker, ...], key, "track")
    try:
        check_trackers(trackers)
    except BadInput as error:
        raise refuse(key, "track", str(error)) from error
    return trackers


def _with(table: Table, settings: Sequence[tuple[str, Any]]) -> Table:
    """Whole tables first, then names, then options, so that the order in which they were typed does not matter."""
    for key, value in sorted(settings, key=lambda s: (s[0].count("."), not s[0].endswith((".name", ".checkpoint")))):
        table = tables.assign(table, key, value)
    return table


def _known(table: Table, keys: Sequence[str]) -> None:
    for key in table:
        if key not in keys:
            raise refuse(key, key, f"unknown key; {suggest(key, keys)}")


def _axes(block: Table, prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    """TOML reads an unquoted `error.delta` as a nested table, and that is an axis too."""
    for key, values in block.items():
        dotted = Text.of(key).renamed(prefix + key)
        if isinstance(values, dict) and values:
            yield from _axes(values, f"{dotted}.")
        elif not isinstance(values, list):
            raise refuse(key, f"sweep.{dotted}", f"an axis is an array of values, got {values!r}")
        elif not values:
            raise refuse(key, f"sweep.{dotted}", "the axis is empty, so the block would have no cells")
        else:
            yield dotted, values


def _points(key: str, sweep: Any) -> list[list[tuple[str, Any]]]:
    blocks = [sweep] if isinstance(sweep, dict) else sweep
    if not isinstance(blocks, list) or not all(isinstance(block, dict) for block in blocks):
        raise refuse(key, "sweep", "expected [[sweep]] blocks")
    products = [dict(_axes(block)) for block in blocks or [{}]]
    count = sum(math.prod(map(len, axes.values())) for axes in products)
    if count > limits.CELLS:
        raise refuse(key, "sweep", f"{count:,} cells are past the limit of {limits.CELLS:,}")
    return [list(zip(axes, row, strict=True)) for axes in products for row in itertools.product(*axes.values())]


class _Reader:
    """Turns tables into cells, reading each model's part only once."""

    def __init__(self, base: Table, tuning: bool) -> None:
        self.tuning = tuning
        self.seed = convert(base.get("seed", 0), int, key_in(base, "seed"), "seed")
        self.origins: dict[str, Origin] = {}

    def cell(self, table: Table) -> Cell:
        _known(table, _CELL_KEYS)
        identity = _spelled([table.get(key) for key in ("data", "predictor", "process", "train")])
        if identity not in self.origins:
            origin = self.origin(table)
            same = repr((origin.config(), [id(type(part)) for part in (origin.data, origin.predictor, origin.process)]))
            self.origins[identity] = self.origins.setdefault(same, origin)
        origin, errors = self.origins[identity], table.get("error") or {}
        stack = enumerate(errors) if isinstance(errors, list) else [(None, errors)]
        controller = _part(table, "controller", "constant")
        return Cell(
            origin=origin,
            seed=convert(table.get("seed", 0), int, key_in(table, "seed"), "seed"),
            sampler=_part(table, "sampler", origin.process.default_sampler),
            error=tuple(_error(table, index, error) for index, error in stack),
            controller=controller,
            evaluate=structure(Evaluate, _table(table, "evaluate"), "evaluate"),
            table=table,
            search=tuple(ranges_of(controller, table.get("controller", {}))) if self.tuning else (),
        )

    def origin(self, table: Table) -> Origin:
        given = _table(table, "predictor", named=True)
        process_keys = _table(table, "process", named=True).keys() - _adjustable(component("process", "gaussian"))
        if not (given.keys() - {"signature"} or "data" in table or "train" in table or process_keys):
            given = {"checkpoint": "builtin:mnist-unet", **given}
        kinds = {"checkpoint": Source, "signature": Literal["record", "none"] | Source}
        sources = {
            key: convert(given[key], kind, key_in(given, key), f"predictor.{key}")
            for key, kind in kinds.items()
            if key in given
        }
        options = {key: value for key, value in given.items() if key not in kinds}
        data = _part(table, "data", "mnist") if "data" in table else None
        train = structure(Train, _table(table, "train"), "train")
        if "checkpoint" in sources:
            if train.checkpoint:
                problem = (
                    "predictor.checkpoint is used as it is; to train from a checkpoint, give only train.checkpoint"
                )
                raise refuse(key_in(table["train"], "checkpoint"), "train.checkpoint", problem)
            stored = _trained_with(sources["checkpoint"], key_in(given, "checkpoint"), "predictor.checkpoint")
            predictor = _as_stored("predictor", stored["predictor"], options)
            process = _as_stored("process", stored["process"], _table(table, "process", named=True))
            return Origin(predictor=predictor, process=process, data=data, **sources)
        parts = {"predictor": options, "process": _table(table, "process", named=True)}
        if train.checkpoint:
            stored = _trained_with(train.checkpoint, key_in(table["train"], "checkpoint"), "train.checkpoint")
            parts = {kind: _over(stored[kind], part) for kind, part in parts.items()}
        predictor = component("predictor", parts["predictor"], "unet", "predictor", beside=tuple(kinds))
        process = component("process", parts["process"], "gaussian", "process")
        origin = Origin(predictor=predictor, process=process, data=data, **sources)
        if not isinstance(predictor, Architecture):
            return origin
        seed = self.seed if train.seed is None else train.seed
        return evolve(origin, data=data or component("data", "mnist"), train=evolve(train, seed=seed))


def _spelled(value: Any) -> str:
    """A value's text, with the folder of each string, since the same relative path can name two files."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}={_spelled(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_spelled, value)) + "]"
    return str(id(value)) if tables.is_object(value) else f"{value!r}@{getattr(value, 'folder', '')}"


def _table(table: Table, section: str, named: bool = False) -> Table:
    part = table.get(section, {})
    if named:
        part = tables.as_table(part)
    if not isinstance(part, dict):
        raise refuse(key_in(table, section), section, f"expected a table, got {part!r}")
    return part


def _part(table: Table, kind: str, default: str) -> Any:
    return component(kind, _table(table, kind, named=True), default, kind)


def _error(table: Table, index: int | None, error: Any) -> ErrorModel:
    if not isinstance(tables.as_table(error), dict):
        raise refuse(key_in(table, "error"), "error", f"expected a table, got {error!r}")
    return component("error", error, None if error else NO_FAULT, "error" if index is None else f"error.{index}")


def _trained_with(source: str, key: str, path: str) -> Table:
    """The tables of a checkpoint's predictor and process."""
    try:
        header = read_header(checkpoint.locate(source), "checkpoint")
    except BadInput as error:
        raise refuse(key, path, str(error)) from error
    return tables.located({kind: header.get(kind) for kind in ("predictor", "process")}, source)


def _over(stored: Table, given: Table) -> Table:
    """A recipe's table laid over a checkpoint's, unless it names another plugin."""
    return stored | given if str(given.get("name", stored["name"])).lower() == stored["name"].lower() else given


def _adjustable(part: Any) -> set[str]:
    return {name for name, field in options_of(type(part)).items() if field.metadata.get("adjustable")}


def _as_stored(kind: str, stored: Table, given: Table) -> Any:
    """The checkpoint's own component. A recipe may repeat its options, and may change only the adjustable ones."""
    given = {key: value for key, value in given.items() if not Text.of(key).inherited}
    if tables.is_object(given.get("name")):
        given = to_table(component(kind, given, path=kind))
    trained = to_table(component(kind, stored, path=kind))
    if str(given.get("name", trained["name"])).lower() != trained["name"].lower():
        raise refuse(key_in(given, "name"), f"{kind}.name", f"the checkpoint was trained with {trained['name']!r}")
    built = component(kind, tables.merge(stored, given), path=kind)
    for key, value in to_table(built).items():
        if key not in _adjustable(built) and value != trained.get(key):
            raise refuse(key_in(given, key), f"{kind}.{key}", f"the checkpoint was trained with {trained.get(key)!r}")
    return built
