"""Labels from a `metadata.csv` or `metadata.jsonl`, as Hugging Face writes them and as spreadsheets save them."""

import csv
import io
import json
import posixpath
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rcdm import BadInput
from rcdm.toolkit import suggest
from rcdm_plugins.datasets import labels as naming

NAMES = ("metadata.csv", "metadata.jsonl")

_FILE_COLUMNS = ("filename", "imagefilename", "filepath", "imagepath", "file", "path", "imagename", "image", "imageid")
_LABEL_COLUMNS = ("label", "labels", "class", "classname", "category", "target")
_CAPTION_COLUMNS = ("text", "caption", "prompt")
_REMEDY = "data.labels to the column of labels, or to 'none' to ignore the table"

Row = tuple[int, dict[str, Any]]
"""A line number, and the value in each column."""


def _plain(column: str) -> str:
    return re.sub(r"[\W_]", "", column).casefold()


def _csv_rows(text: str) -> Iterator[Row]:
    """The header is the first row that names the files' column, and the separator is the one that shows it."""
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        header = next((row for row in reader if len(row) > 1 and set(map(_plain, row)) & set(_FILE_COLUMNS)), None)
        if header is None:
            continue
        for row in reader:
            if any(cell.strip() for cell in row[len(header) :]):
                raise BadInput(f"line {reader.line_num} has more cells than the header; put quotes around its label")
            if any(cell.strip() for cell in row) and row != header:
                yield reader.line_num, dict(zip(header, row + [""] * len(header), strict=False))
        return
    raise BadInput("it needs a header with `file_name` and `label`; or set data.labels = 'none' to ignore it")


def _jsonl_rows(text: str) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                row = json.loads(line)
            except ValueError:
                row = None
            if not isinstance(row, dict):
                raise BadInput(f"line {number} is not one JSON object")
            yield number, row


def _label_column(columns: dict[str, str], chosen: str | None, optional: bool) -> str | None:
    if chosen is not None:
        if _plain(chosen) not in columns:
            raise BadInput(f"no column is named {chosen!r}; {suggest(chosen, columns.values())}")
        return columns[_plain(chosen)]
    found = [columns[name] for name in _LABEL_COLUMNS if name in columns]
    if "label" in columns or len(found) == 1:
        return found[0]
    others = [column for name, column in columns.items() if name not in (*_FILE_COLUMNS, *_CAPTION_COLUMNS, "")]
    if found or (others and not optional):
        raise BadInput(f"which of the columns {found or others} holds the labels? Set {_REMEDY}")
    return None


def _entries(table: Path, chosen: str | None, optional: bool) -> Iterator[tuple[int, str, str]]:
    """Each row's line, file and label; nothing if the table has no labels."""
    text = table.read_text(encoding="utf-8-sig")
    rows = list(_csv_rows(text) if table.suffix.lower() == ".csv" else _jsonl_rows(text))
    columns = {_plain(column): column for column in {column: None for _, row in rows for column in row}}
    files = next((columns[name] for name in _FILE_COLUMNS if name in columns), None)
    if files is None:
        raise BadInput("no row has a `file_name`; set data.labels = 'none' to ignore it")
    if column := _label_column(columns, chosen, optional):
        for line, row in rows:
            label = row.get(column)
            if isinstance(label, list | dict):
                raise BadInput(f"line {line} has several labels, and an image has one class; set {_REMEDY}")
            yield line, str(row.get(files) or ""), "" if label is None else str(label)


def _spellings(files: Sequence[str]) -> dict[str, int]:
    """The index of each file: by its path, and where that names no other, in any case and without its suffix."""
    exact = {unicodedata.normalize("NFC", file): index for index, file in enumerate(files)}
    loose: dict[str, int] = {}
    for file, index in exact.items():
        for spelling in (file.casefold(), file.casefold().rpartition(".")[0]):
            loose[spelling] = -1 if spelling in loose else index
    return loose | exact


def labels_of(
    root: Path, tables: Sequence[str], files: Sequence[str], chosen: str | None, optional: bool
) -> tuple[list[str], np.ndarray] | None:
    """The classes and each file's label, or None if the tables have no labels. Paths are relative to `root`.

    `chosen` is the column to read. Without one of a usual name, the tables are passed over if they are `optional`.
    """
    index, found = _spellings(files), dict[int, str]()
    for table in tables:
        try:
            for line, file, label in _entries(root / table, chosen, optional):
                spelled = unicodedata.normalize("NFC", file.strip()).replace("\\", "/")
                path = posixpath.normpath(posixpath.join(posixpath.dirname(table), spelled))
                at = index.get(path, index.get(path.casefold(), -1))
                if at < 0:
                    raise BadInput(f"line {line} names {file!r}, which is not one of the images beside it")
                if naming.tidy(found.setdefault(at, label)) != naming.tidy(label):
                    raise BadInput(f"line {line} gives {file!r} a second label, and an image has one class")
        except UnicodeDecodeError as error:
            raise BadInput(f"{root / table} is not UTF-8 text (byte {error.start}); save it as UTF-8") from error
        except (BadInput, OSError, csv.Error) as error:
            raise BadInput(f"{root / table}: {error}") from error
    if not found:
        return None
    if missing := [file for at, file in enumerate(files) if at not in found]:
        raise BadInput(
            f"{root / tables[0]} has no row for {len(missing):,} of the images, such as {missing[0]!r}; "
            "add rows, whose labels may be empty, or set data.labels = 'none' to ignore the table"
        )
    classes, labels = naming.classes_of([found[at] for at in range(len(files))], _REMEDY)
    spelled_as: dict[str, str] = {}
    for name in classes:
        if len(name) > 1 and spelled_as.setdefault(name.casefold(), name) != name:
            raise BadInput(
                f"{root / tables[0]} has both {spelled_as[name.casefold()]!r} and {name!r}; spell them alike"
            )
    return classes, labels
