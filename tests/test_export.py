import copy
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import ON_MIXTURE
from matplotlib.figure import Figure

import rcdm
from rcdm.report import figures
from rcdm.report.comparison import cases_of
from rcdm.report.export import export

AWKWARD = '[*] 100% $a_b^c$ & #1 {x} \\end{tabular} ~<|>"` Δé中😀\x00\n\n<b>'


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    controllers = ["constant", {"w": 1}, {"w": 3}, "pid", "observer"]
    recipe = ON_MIXTURE | {"sweep": [{"error": ["fixed", "gain"], "controller": controllers}]}
    return rcdm.run(recipe, tmp_path_factory.mktemp("run"))["cells"]


@pytest.fixture(scope="module")
def paper(cells, tmp_path_factory):
    cells = copy.deepcopy(cells[:5])
    for cell in cells:
        cell["labels"]["error"] = AWKWARD
        cell["metrics"][AWKWARD] = 1.0
    cells[-1]["labels"]["controller"] = AWKWARD * 20
    export(cases_of(cells), folder := tmp_path_factory.mktemp("paper"))
    return folder


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_any_text_compiles_and_the_tables_need_no_package(paper, tmp_path):
    folder = shutil.copytree(paper, tmp_path / "paper")
    tables = "".join(f"\\input{{{file.stem}}}\n\n" for file in folder.glob("*.tex") if file.stem != "report")
    (folder / "bare.tex").write_text(f"\\documentclass{{article}}\\begin{{document}}{tables}\\end{{document}}")
    for name in ("report", "bare"):
        done = subprocess.run(["pdflatex", "-halt-on-error", "-interaction=batchmode", name], cwd=folder)
        assert done.returncode == 0, (folder / f"{name}.log").read_text(errors="replace")[-2000:]


@pytest.mark.slow
def test_markdown_keeps_its_columns_and_every_figure_opens(paper):
    text = (paper / "report.md").read_text(encoding="utf-8")
    assert "<b>" not in text
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        assert len({len(re.split(r"(?<!\\)\|", line)) for line in table.splitlines()}) == 1
    pictures = re.findall(r"\]\((.*)\.svg\)", text)
    assert pictures == [f"case-1-{kind}" for kind in ("scores", "cost", "weight", "steps")]
    for name in pictures:
        assert ElementTree.parse(paper / f"{name}.svg").getroot().tag.endswith("svg")
        assert (paper / f"{name}.pdf").read_bytes().startswith(b"%PDF")


def test_a_controller_has_one_colour_and_its_bar_is_its_interval(cells):
    cases = cases_of(cells[:5] + cells[:4:-1])
    palette, colours = figures.Palette(cases), []
    for case in cases:
        axes = Figure().subplots()
        figures.plots_of(case, palette)[0].draw(axes)
        drawn = dict(zip(case.entries, axes.containers, strict=True))
        colours.append({entry.label: bar.lines[0].get_color() for entry, bar in drawn.items()})
        ends, estimate = drawn[case.damage].lines[2][0].get_segments()[0][:, 0], case.estimate(case.damage)
        assert list(ends) == pytest.approx([estimate.low, estimate.high])
    assert colours[0] == colours[1]
    assert len({colours[0][label] for label in ("no control", "constant w=1", "pid", "observer")}) == 4


def test_a_plot_that_says_nothing_is_left_out(cells):
    def names(*indices):
        cases = cases_of([cells[index] for index in indices])
        return [plot.name for plot in figures.plots_of(cases[0], figures.Palette(cases))]

    assert names(0) == []
    assert names(1, 2) == ["scores"]  # each w is constant, and they cost the same
    assert names(0, 3) == ["scores", "cost", "steps"]


def test_an_export_replaces_its_own_files_and_no_others(cells):
    export(cases_of([cells[0], cells[5]]), Path("out"))
    export(cases_of(cells[:1]), Path("out"))
    assert not Path("out/case-2.tex").exists()
    Path("out/report.tex").write_text("my paper")
    with pytest.raises(rcdm.BadInput, match=r"report\.tex was not written by an export"):
        export(cases_of(cells[:1]), Path("out"))
    assert Path("out/report.tex").read_text() == "my paper"
