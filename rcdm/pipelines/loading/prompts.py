"""Files of prompts."""

import codecs
import csv
import io
import json
from pathlib import Path
from typing import Any

from rcdm.base.exceptions import BadInput

_NEUTRAL = Path(__file__).with_name("prompts.txt")
_COLUMNS = ("prompt", "prompts", "caption", "text")
_MARKS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def read_prompts(path: str | Path | None = None) -> list[str]:
    """The distinct prompts of a file, in order, or the neutral ones that rcdm ships.

    A text file has one on each line. JSON has an array, JSON Lines an item on each line, and CSV and TSV a column.
    """
    path = _NEUTRAL if path is None else Path(path).expanduser()
    try:
        content = path.read_bytes()
        text = content.decode(_MARKS.get(content[:2], "utf-8-sig"))
        items = _items(text, path.suffix.lower())
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from error
    except (OSError, ValueError, csv.Error) as error:
        raise BadInput(f"the prompts in {path} cannot be read: {error}") from error
    prompts = list(dict.fromkeys(filter(None, (_prompt(item, path).strip() for item in items))))
    if not prompts:
        raise BadInput(f"{path} holds no prompts")
    return prompts


def _items(text: str, suffix: str) -> list[Any]:
    lines = [line for line in io.StringIO(text, newline=None) if line.strip()]
    if suffix == ".json":
        content = json.loads(text)
        content = content.get("prompts") if isinstance(content, dict) else content
        if not isinstance(content, list):
            raise ValueError("expected an array of prompts")
        return content
    if suffix == ".jsonl":
        return [json.loads(line) for line in lines]
    if suffix not in (".csv", ".tsv") or not lines:
        return lines
    # A spreadsheet separates by semicolons where the decimal mark is a comma.
    for delimiter in "\t" if suffix == ".tsv" else ",;":
        quoting: Any = csv.QUOTE_NONE if suffix == ".tsv" else csv.QUOTE_MINIMAL
        header, *rows = filter(None, csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, quoting=quoting))
        if any(name.strip().lower() in _COLUMNS for name in header):
            alone = len(header) == 1
            return [delimiter.join(row) if alone else dict(zip(header, row, strict=False)) for row in rows]
    rows = list(filter(None, csv.reader(io.StringIO(text, newline=""), delimiter="\t" if suffix == ".tsv" else ",")))
    if any(len(row) > 1 for row in rows):
        raise ValueError("it has several columns, and none is headed 'prompt'")
    return [row[0] for row in rows]


def _prompt(item: Any, path: Path) -> str:
    if isinstance(item, dict):
        fields = {key.strip().lower(): value for key, value in item.items()}
        item = next((fields[name] for name in _COLUMNS if name in fields), item)
    if not isinstance(item, str):
        raise BadInput(f"{path}: expected text, or a field named 'prompt', but found {str(item)[:80]}")
    return item
