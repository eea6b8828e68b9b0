"""Files of prompts."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rcdm.base.exceptions import BadInput
from rcdm.pipelines.loading.prompt_tables import is_exported_sheet, prompt_field, prompts_in_table

_NEUTRAL = Path(__file__).with_name("prompts.txt")
_MARKS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_FENCE = re.compile(r"^```\w* *$", re.MULTILINE)  # around a list that was pasted from Markdown
_VISIBLE = re.compile(r"\S")


def read_prompts(path: str | Path | None = None) -> list[str]:
    """The distinct prompts of a file, in order, or the neutral ones that rcdm ships.

    A text file has one on each line, CSV and TSV have a column, and JSON has text or records with a field `prompt`.
    """
    path = _NEUTRAL if path is None else Path(path).expanduser()
    try:
        content = path.read_bytes()
        text = content.decode(_MARKS.get(content[:2], "utf-8-sig"))
        found = [prompt.strip() for prompt in _prompts(text, path.suffix.lower())]
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from error
    except (OSError, ValueError, RecursionError) as error:
        raise BadInput(f"the prompts in {path} cannot be read: {error}") from error
    prompts = list(dict.fromkeys(filter(None, found)))
    if not prompts:
        raise BadInput(f"{path} holds no prompts")
    return prompts


def _prompts(text: str, suffix: str) -> list[str]:
    if "\0" in text:
        raise ValueError("it has NUL characters, so it is not plain text; save it as UTF-8")
    # Files that were joined keep their byte-order marks.
    text = _FENCE.sub("", re.sub(r"\r\n?", "\n", text).replace("\ufeff", ""))
    if suffix in (".json", ".jsonl", ".ndjson"):
        return [prompt for document in _documents(text) for prompt in _in_json(document)]
    if suffix in (".csv", ".tsv") or is_exported_sheet(text):
        return prompts_in_table(text, "," if suffix == ".csv" else "\t")
    return text.split("\n")


def _documents(text: str) -> Iterator[Any]:
    """One JSON value after another, since JSON Lines is often named .json."""
    decoder, end = json.JSONDecoder(), 0
    while start := _VISIBLE.search(text, end):
        document, end = decoder.raw_decode(text, start.start())
        yield document


def _in_json(value: Any) -> list[str]:
    if value is None or isinstance(value, str):
        return [value or ""]
    if not isinstance(value, list | dict):
        raise _no_prompt(value)
    return [prompt for item in (value if isinstance(value, list) else _members(value)) for prompt in _in_json(item)]


def _members(record: dict[str, Any]) -> list[Any]:
    """Where the prompts of a JSON object are."""
    if (field := prompt_field(record)) is not None:
        inner = record[field]
        # pandas writes a column as an object, by row number.
        return list(inner.values()) if isinstance(inner, dict) and all(map(str.isdigit, inner)) else [inner]
    if record and all(map(_has_prompt, record.values())):  # MJHQ: a record for each picture's name
        return list(record.values())
    lists = [x for x in record.values() if isinstance(x, list) and any(map(_has_prompt, x))]
    if not lists:
        raise _no_prompt(record)
    return lists  # COCO has its `annotations` beside lists of other things


def _has_prompt(value: Any) -> bool:
    return isinstance(value, dict) and prompt_field(value) is not None


def _no_prompt(value: Any) -> ValueError:
    return ValueError(f"expected text, or a field named 'prompt', but found {str(value)[:80]}")
