import copy
import csv
import re
import shutil

import numpy as np
import pytest
from helpers import ON_MIXTURE, stored
from PIL import Image
from rich.console import Console

import rcdm
from rcdm.report.comparison import cases_of
from rcdm.report.files import write_summaries
from rcdm.report.pictures import rows_of
from rcdm.report.terminal import print_results


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    sweep = {
        "seed": [0, 1],
        "error": [{"name": "fixed", "delta": -0.3}],
        "controller": ["constant", "rcdm", "observer"],
    }
    folder = tmp_path_factory.mktemp("run")
    return folder, rcdm.run(ON_MIXTURE | {"sweep": [sweep]}, folder)


def scored(results, **distances):
    cells = copy.deepcopy(results["cells"])
    for cell in cells:
        cell["metrics"]["fd_pixels"] = distances[cell["config"]["controller"]["name"]]
    return cases_of(cells)


@pytest.mark.slow
def test_a_short_sheet_keeps_the_damage_and_the_best_controller(run):
    (case,) = scored(run[1], constant=22, rcdm=12, observer=7)
    assert [label for label, _ in rows_of(case, run[0], most=2)] == ["clean", "no control", "observer"]


def test_an_80_column_terminal_breaks_no_row(run, monkeypatch):
    terminal = Console(width=80, force_terminal=True, color_system=None, markup=False, record=True)
    monkeypatch.setattr("rcdm.base.console.out", terminal)
    print_results(cases_of(run[1]["cells"]))
    title, headings, *rows = terminal.export_text().strip().partition("\n\n")[0].splitlines()
    assert title == "fixed delta=-0.3"
    assert {"fd_pixels", "psnr", "recovered"} <= set(headings.split())
    assert [row.split()[0] for row in rows] == ["no", "rcdm", "observer"]


def test_the_page_answers_first_and_stands_alone(run):
    page = (run[0] / "report.html").read_text()
    assert re.search("<h1>(.*?)</h1>", page)[1].startswith("Use observer: it recovered")
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="(.*?)"', page))
    assert re.findall(r"<span>([^<]+)</span><img", page) == ["clean", "no control", "rcdm", "observer"]
    assert "fault size" in page


@pytest.mark.slow
def test_users_text_stays_text(run):
    folder, results = run[0], copy.deepcopy(run[1])
    results["cells"][0]["config"]["controller"]["note"] = "=1+1"
    results["cells"][0]["labels"]["controller"] = "@<i>"
    write_summaries(results, folder, folder)
    with (folder / "results.csv").open() as file:
        row = next(csv.DictReader(file))
    assert (row["config.controller.note"], row["controller"], row["config.error.delta"]) == ("'=1+1", "'@<i>", "-0.3")
    assert "<i>" not in (folder / "report.html").read_text()
    write_summaries(run[1], folder, folder)


def test_report_rebuilds_the_page(cli, run, tmp_path):
    page = (run[0] / "report.html").read_bytes()
    (run[0] / "report.html").unlink()
    assert "fd_pixels" in cli("report", run[0])
    assert (run[0] / "report.html").read_bytes() == page
    assert "not a finished run" in cli("report", tmp_path, status=2)


@pytest.mark.slow
def test_a_pipeline_is_compared_by_prompt(cli, tmp_path):
    from tiny_pipelines import build

    build("worded")[0].save_pretrained("net")
    prompts = ["a very long prompt about a <b>cat</b>", "a dog"]
    (tmp_path / "photos").mkdir()
    for shade in range(12):
        Image.new("RGB", (16, 16), (20 * shade, 0, 0)).save(f"photos/{shade}.png")
    recipe = {
        "predictor": {"name": "diffusers", "model": "net", "prompts": prompts, "height": 16, "width": 16, "steps": 2},
        "data": {"name": "folder", "path": "photos"},
        "sampler": {"steps": 2},
        "error": "fixed",
        "evaluate": {"samples": 4, "metrics": ["pixels", "psnr"]},
        "sweep": [{"controller": ["constant", {"name": "inside", "steps": 0}]}],
    }
    results = rcdm.run(recipe, "out")
    assert stored("out", results["cells"][0])["images"].shape == (4, 16, 16, 3)
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "<li>1: a very long prompt about a &lt;b&gt;cat&lt;/b&gt;</li>" in page
    assert "healthy weights" in page
    assert "will be reused" in cli("run", "out/recipe.toml", "--out", "out").messages
    cli("sample", "out", "--count", 1)
    (file,) = (tmp_path / "samples").iterdir()
    clean = stored("out", results["cells"][0]["clean"])["images"][0]
    assert np.abs(np.asarray(Image.open(file), int) - clean).max() <= 1


def test_a_report_needs_no_samples(cli, run, tmp_path):
    shutil.copytree(run[0], "copy", ignore=shutil.ignore_patterns("cells"))
    assert "Use observer" in cli("report", "copy")
