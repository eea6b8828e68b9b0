"""The column of prompts in a CSV or TSV file, as spreadsheets save them and as people type them."""

import functools
import re
from collections.abc import Iterable, Iterator

from attrs import frozen

_NAMES = ("prompt", "prompts", "prompttext", "positiveprompt", "caption", "captions", "text")
_ALSO_A_TITLE = ("prompts", "captions")
_ALSO_A_PROMPT = "text"
_SEPARATORS = ",;\t|"
_LINES_SEARCHED = 20  # for the header
_LINES_OF_A_TITLE = 2  # where no blank line follows it


@frozen
class _Row:
    line: int
    cells: list[str]
    quoted: list[bool]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


@frozen
class _Header:
    line: int
    cells: list[str]
    separator: str
    field: str

    @property
    def column(self) -> int:
        return self.cells.index(self.field)

    @property
    def width(self) -> int:
        """Up to the last column that has a name."""
        return max(place for place, cell in enumerate(self.cells, 1) if cell.strip())


@functools.lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def prompt_field(names: Iterable[str]) -> str | None:
    """The column or key that holds prompts, if there is one."""
    return min((name for name in names if _plain(name) in _NAMES), key=lambda x: _NAMES.index(_plain(x)), default=None)


def is_exported_sheet(text: str) -> bool:
    """Whether text begins with a header that has tabs. Spreadsheets name such a file .txt."""
    names = text.lstrip("\n").partition("\n")[0].split("\t")
    return len(names) > 1 and prompt_field(names) is not None


def prompts_in_table(text: str, usual: str) -> list[str]:
    """`usual` is the separator that the file's name suggests. A `ValueError` names a line that is ambiguous."""
    lines = text.split("\n")
    header = _header(lines, usual)
    if header is None:
        return _without_header(text, usual)
    if list(map(_plain, header.cells)).count(_plain(header.field)) > 1:
        raise ValueError(f"line {header.line} has two columns headed {header.field.strip()!r}; rename one")
    # Under a lone heading, nothing separates.
    separator = header.separator if len(header.cells) > 1 else ""
    below = _rows("\n".join(lines[header.line :]), separator, header.line + 1, typed=header.separator == "\t")
    rows = [row for row in below if row.filled and row.cells != header.cells]
    longest = max(len(header.cells), min((len(row.cells) for row in rows), default=0))  # all may end in a separator
    for row in rows:
        if len(row.cells) > longest or "".join(row.cells[header.width :]).strip() or _is_cut(row, header):
            raise ValueError(
                f"line {row.line} has more cells than the header, or a prompt that {separator!r} cuts short; "
                "put double quotes around its prompt"
            )
        if len(row.cells) <= header.column:
            raise ValueError(f"line {row.line} has no cell under {header.field.strip()!r}; mend or delete that line")
    return [row.cells[header.column] for row in rows]


def _is_cut(row: _Row, header: _Header) -> bool:
    """Words that follow a comma and a space are the rest of a sentence, unless the header is spaced like that too."""
    after = header.column + 1
    if after >= min(len(row.cells), len(header.cells)) or row.quoted[header.column] or row.quoted[after]:
        return False
    spaced = header.cells[after].startswith(" ")
    return header.separator in ",;" and not spaced and re.match(r" .*[^\W\d]", row.cells[after]) is not None


def _header(lines: list[str], usual: str) -> _Header | None:
    """The first line that names the column of prompts and is no title, split by the separator that shows that."""
    found = []
    for number, line in enumerate(lines[:_LINES_SEARCHED], 1):
        splits = {mark: row.cells for mark in usual + _SEPARATORS for row in _rows(line, mark, number, typed=True)}
        named = [_Header(number, x, mark, field) for mark, x in splits.items() if (field := prompt_field(x))]
        header = max(named, key=lambda header: len(header.cells), default=None)
        if header and (header.width > 1 or _heads_a_column(header, lines)):
            found.append(header)
    if found and (found[0].width == 1 or _plain(found[0].field) in _ALSO_A_TITLE):
        clear = [header for header in found if _plain(header.field) not in (*_ALSO_A_TITLE, _ALSO_A_PROMPT)]
        found = [*(header for header in clear if header.width > 1), *clear, *found]
    return found[0] if found else None


def _heads_a_column(lone: _Header, lines: list[str]) -> bool:
    """A lone word in the middle of a list is one of its prompts."""
    near_the_top = lone.line <= (1 if _plain(lone.field) == _ALSO_A_PROMPT else 1 + _LINES_OF_A_TITLE)
    return near_the_top or not lines[lone.line - 2].strip(f" {_SEPARATORS}")


def _without_header(text: str, usual: str) -> list[str]:
    tables = {mark: [row for row in _rows(text, mark, 1, typed=True) if row.filled] for mark in _SEPARATORS}
    for mark, rows in tables.items():
        # Another separator may be part of a prompt, so it counts only where every row has it.
        if rows and (any if mark == usual else all)(row.filled > 1 for row in rows):
            line = next(row.line for row in rows if row.filled > 1)
            raise ValueError(
                f"line {line} has several columns, and none is headed 'prompt'; "
                "add a header, or name the file .txt if each line is one prompt"
            )
    return [cell for row in _rows(text, usual, 1, typed=usual == "\t") for cell in row.cells]


def _rows(text: str, separator: str, line: int, typed: bool) -> Iterator[_Row]:
    """A cell is quoted only if its quotes are as a spreadsheet writes them, and is otherwise taken as it stands.

    `csv` has one rule for a whole file, and would strip the quotes from `"OPEN" on a sign`. Unless any cell may be
    `typed` as it stands, as in TSV, quotes that do not close properly are refused.
    """
    ends = re.escape(separator) + r"\n"
    cell = re.compile(rf'(?: *"((?:[^"]++|"")*+)" *|([^{ends}]*))([{ends}]|\Z)')
    row = _Row(line, [], [])
    for match in cell.finditer(text):
        quoted, bare, end = match.groups()
        opens = bare is not None and bare.lstrip().startswith('"')
        runs_on = quoted is not None and separator == "\t" and "\t" in quoted and "\n" in quoted
        if runs_on or (opens and not typed and (bare.count('"') % 2 or bare.rstrip().endswith('"'))):
            raise ValueError(f'line {line} has quotes that do not close; inside quotes, write a quote as ""')
        row.cells.append(bare if quoted is None else quoted.replace('""', '"'))
        row.quoted.append(quoted is not None)
        line += match[0].count("\n")
        if end in ("\n", ""):
            yield row
            row = _Row(line, [], [])
        if not end:
            return
