"""Tables and figures for a paper: LaTeX, Markdown, PDF and SVG."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from attrs import frozen

from rcdm.base import console
from rcdm.base.exceptions import BadInput
from rcdm.base.storage import file_digest, read_json, write_bytes, write_json
from rcdm.report import figures, grids, latex
from rcdm.report.comparison import Case
from rcdm.report.verdict import verdict

_WRITTEN = ".rcdm-export.json"
"""The digest of each file that an export wrote, so that the next one can tell them from the user's own."""


@frozen
class _Section:
    """Its tables and plots, by the names of their files."""

    tables: dict[str, grids.Grid]
    plots: dict[str, figures.Plot]

    @property
    def first(self) -> grids.Grid:
        return next(iter(self.tables.values()))


def export(cases: Sequence[Case], out: Path) -> None:
    palette = figures.Palette(cases)
    overview = figures.overview_plot(cases, palette)
    sections = [_Section({"overview": grids.overview(cases)}, {"overview": overview} if overview else {})]
    for number, case in enumerate(cases, 1):
        name = f"case-{number:0{len(str(len(cases)))}}"
        plots = {f"{name}-{plot.name}": plot for plot in figures.plots_of(case, palette)}
        tables = {name: grids.comparison(case), f"{name}-all-scores": grids.all_scores(case)}
        sections.append(_Section({name: grid for name, grid in tables.items() if grid}, plots))
    texts = {"report.md": _markdown(verdict(cases), sections), **_latex(verdict(cases), sections)}
    files = {name: text.encode(errors="replace") for name, text in texts.items()}
    plots = {name: plot for section in sections for name, plot in section.plots.items()}
    with console.progress("Drawing", len(plots)) as update:
        for done, (name, plot) in enumerate(plots.items(), 1):
            files[f"{name}.pdf"], files[f"{name}.svg"] = plot.render("pdf", "svg")
            update(done)
    _write(files, out)


def _write(files: dict[str, bytes], out: Path) -> None:
    """Replace an earlier export, but nothing that anyone else wrote or edited."""
    earlier = read_json(out / _WRITTEN)["files"] if (out / _WRITTEN).exists() else {}
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    present = {
        file.name: file_digest(file) for file in out.glob("*") if file.name in digests | earlier and file.is_file()
    }
    for name in sorted(present.keys() & files.keys()):
        if present[name] not in (digests[name], earlier.get(name)):
            raise BadInput(f"{out / name} was not written by an export, or has been edited; choose another --export")
    for name, content in files.items():
        write_bytes(out / name, content)
    for name in present.keys() - files.keys():
        if present[name] == earlier[name]:
            (out / name).unlink()
    write_json(out / _WRITTEN, {"files": digests})


def _plain(text: str) -> str:
    """Text that Markdown shows as it is. An underscore inside a word is not markup."""
    text = re.sub(r"[\\`*|$~#\[\]]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _markdown_table(grid: grids.Grid) -> str:
    rows = [list(map(_plain, row)) for row in (grid.headings, *grid.rows)]
    for index in grid.strong:
        rows[index + 1][0] = f"**{rows[index + 1][0]}**"
    rows.insert(1, [":--" if heading in grid.words else "--:" for heading in grid.headings])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _markdown(found: tuple[str, str], sections: Sequence[_Section]) -> str:
    blocks = [f"# {_plain(found[0])}", _plain(found[1])]
    for section in sections:
        blocks += [f"## {_plain(section.first.title)}", _plain(section.first.note)]
        blocks += map(_markdown_table, section.tables.values())
        blocks += [f"![{_plain(plot.caption)}]({name}.svg)" for name, plot in section.plots.items()]
    notes = "\n".join(f"- **{_plain(term)}**: {_plain(meaning)}" for term, meaning in grids.NOTES.items())
    return "\n\n".join(filter(None, [*blocks, "## How to read this", notes])) + "\n"


def _latex(found: tuple[str, str], sections: Sequence[_Section]) -> dict[str, str]:
    """A file for each table, to `\\input` in a paper, and `report.tex`, which sets them all with the figures."""
    files, text = {}, latex.escaped
    blocks = [latex.PREAMBLE, rf"\section*{{{text(found[0])}}}", " ".join(map(text, re.split(r"(?<=\.) ", found[1])))]
    for section in sections:
        blocks += [rf"\subsection*{{{text(section.first.title)}}}", text(section.first.note)]
        for table, grid in section.tables.items():
            for page, tabular in enumerate(latex.tabulars(grid), 1):
                name = table if page == 1 else f"{table}-page-{page}"
                files[f"{name}.tex"] = tabular
                blocks += [rf"\fitted{{\input{{{name}}}}}"]
        for name, plot in section.plots.items():
            blocks += [
                rf"\parbox{{\linewidth}}{{\fitted{{\includegraphics{{{name}.pdf}}}}\par\small {text(plot.caption)}}}"
            ]
    blocks += [r"\subsection*{How to read this}"]
    blocks += [rf"\textbf{{{text(term)}}}: {text(meaning)}" for term, meaning in grids.NOTES.items()]
    return files | {"report.tex": "\n\n".join(filter(None, [*blocks, "\\end{document}\n"]))}
