"""A run folder names no absolute path, and still finds its inputs wherever it is moved."""

import fnmatch
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import stored
from PIL import Image

import rcdm
from rcdm.runs.places import Places
from rcdm.runs.recipe import load_recipe

SMALL = {"sampler": {"name": "ddpm", "steps": 3}, "evaluate": {"samples": 2, "metrics": ["psnr"]}}


def holding(folder, text):
    return [file for file in Path(folder).rglob("*") if file.is_file() and str(text).encode() in file.read_bytes()]


@pytest.fixture
def own_checkpoint(tmp_path):
    return shutil.copy(rcdm.locate("builtin:mnist-unet"), tmp_path / "net.safetensors")


@pytest.mark.slow
def test_a_moved_run_folder_holds_no_absolute_path_and_still_works(cli, tiny, tmp_path):
    rcdm.run(tiny, "run", ["seed=1", "train.seed=0"])
    rcdm.run(tiny, "run")
    assert holding("run", tmp_path) == []
    moved = Path(shutil.move("run", tmp_path / "far/away/run"))
    cli("report", moved)
    cli("sample", moved, "--count", 1)
    (earlier,) = moved.glob("history/*/recipe.toml")
    for recipe in (moved / "recipe.toml", tiny, earlier):
        said = cli("run", recipe, "--out", moved)
        assert "all their samples are in the run folder already" in said.messages
    assert holding(moved, tmp_path) == []


@pytest.mark.slow
def test_a_project_works_on_another_machine(cli, tmp_path, own_checkpoint, monkeypatch):
    (tmp_path / "project").mkdir()
    shutil.move(own_checkpoint, "project")
    (cell,) = rcdm.run(SMALL | {"predictor": {"checkpoint": "project/net.safetensors"}}, "project/runs/a")["cells"]
    assert holding("project/runs", tmp_path) == []
    shutil.move("project", "copy")
    monkeypatch.setenv("HOME", str(tmp_path / "someone else"))
    cli("sample", "copy/runs/a", "--count", 1)
    assert rcdm.run("copy/runs/a/recipe.toml", "copy/runs/a")["cells"] == [cell]


@pytest.mark.parametrize(
    ("folder", "path", "expected"),
    [
        ("/home/alice/work/runs/a", "/home/alice/work/data.npz", "../../data.npz"),
        ("/home/alice/work/runs/a", "/home/alice/.cache/rcdm", "~/.cache/rcdm"),
        ("/scratch/runs/a", "/home/alice/work/data.npz", "~/work/data.npz"),
        ("/scratch/runs/a", "/scratch/runs/a/models/net.safetensors", "./models/net.safetensors"),
        ("/scratch/runs/a", "/scratch/alice/data.npz", "./elsewhere-*/data.npz"),
        ("/scratch/runs/a", "/mnt/lab/data.npz", "./elsewhere-*/data.npz"),
        ("/home/alice/runs/a", "/home/bob/data.npz", "./elsewhere-*/data.npz"),
        ("/scratch/runs/a", r"C:\Users\alice\data.npz", "./elsewhere-*/data.npz"),
    ],
)
def test_a_stored_path_names_no_user(folder, path, expected, monkeypatch):
    monkeypatch.setenv("HOME", "/home/alice")
    assert fnmatch.fnmatch(Places(Path(folder)).portable(path), expected)


def test_the_default_data_root_is_stored_under_the_home_folder(tmp_path):
    config = Places(tmp_path).portable(load_recipe({"data": "mnist"}).cells[0].config())
    assert config["data"]["root"] == "~/.cache/rcdm"


def test_sample_uses_the_runs_sampler(cli, own_checkpoint):
    (cell,) = rcdm.run(SMALL | {"predictor": {"checkpoint": "net.safetensors"}}, "run")["cells"]
    cli("sample", "run", "--count", 2)
    written = [np.asarray(Image.open(file)) for file in sorted(Path("samples").iterdir())]
    assert np.array_equal(written, stored("run", cell)["images"][..., 0])


@pytest.mark.slow
@pytest.mark.parametrize("format_1", [False, True])
def test_sample_refuses_a_checkpoint_that_was_replaced(cli, own_checkpoint, format_1):
    results = rcdm.run(SMALL | {"predictor": {"checkpoint": "net.safetensors"}}, "run")
    if format_1:
        del results["cells"][0]["weights"]
        Path("run/results.json").write_text(json.dumps(results | {"format": 1}))
    cli("sample", "run", "--count", 1)
    model = rcdm.load(own_checkpoint)
    for weight in model.module.parameters():
        weight *= 0.9
    rcdm.save(model, own_checkpoint)
    assert "has been replaced" in cli("sample", "run", "--count", 1, "--out", "other", status=2)
