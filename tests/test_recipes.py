import itertools
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import ON_MIXTURE, mixture
from PIL import Image

import rcdm
from rcdm.config import tables
from rcdm.core import checkpoint
from rcdm.registry import get_controller
from rcdm.runs.recipe import load_recipe
from rcdm.runs.runner import check


def configs(*arguments):
    return [cell.config() for cell in load_recipe(*arguments).cells]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", ["is empty"]),
        ("[samplr]", ["samplr", "'sampler'"]),
        ("[sampler]\nstep = 3", ["sampler.step", "'steps'"]),
        ('[sampler]\nname = "dim"', ["sampler.name", "'ddim'"]),
        ("[sampler]\nsteps = 0", ["sampler.steps", "at least 1"]),
        ("[sampler]\nsteps = 2.5", ["sampler.steps", "whole number"]),
        ("[sampler]\nsteps = 1001", ["sampler", "1000 timesteps"]),
        ('[error]\nname = "fixed"\ndelta = nan', ["error.delta", "finite"]),
        ('[error]\nname = "fixed"\ndelta = "big"', ["error.delta", "number"]),
        ('[error]\nname = "fixed"\nbranch = "conditonal"', ["error.branch", "'conditional'"]),
        ('[[error]]\nname = "fixed"\n[[error]]\nname = "gain"\ndelta = 1', ["error.1.delta", "unknown key"]),
        ("[error]\ndelta = 0.3", ["error.name", "missing"]),
        ('[[sweep]]\n"controller.w" = []', ["sweep.controller.w", "empty"]),
        ('extends = "r.toml"', ["extends", "cycle"]),
        ('extends = "absent.toml"', ["extends", "absent.toml"]),
        ("[evaluate]\nsamples = 1_000_000_000", ["evaluate.samples", "at most"]),
        ('[predictor]\ncheckpoint = "builtin:mnist"', ["predictor.checkpoint", "builtin:mnist-unet"]),
        ('[predictor]\ncheckpoint = "builtin:mnist-unet"\nblocks = 4', ["predictor.blocks", "trained with 1"]),
        ('[data]\nname = "folder"\npath = "x"\nsize = 5000', ["data.size", "at most 1,024"]),
        ("seed = [", ["not valid TOML"]),
    ],
)
def test_a_bad_recipe_gets_one_message_and_starts_nothing(cli, tmp_path, text, words):
    (tmp_path / "r.toml").write_text(text)
    said = cli("run", "r.toml", status=2)
    assert len(said.splitlines()) == 1
    assert all(word in said for word in ["r.toml", *words]), said
    assert not (tmp_path / "runs").exists()


def test_too_many_cells_are_refused_at_once():
    """Listing them first would never end."""
    with pytest.raises(rcdm.BadInput, match="1,000,000,000 cells are past the limit"):
        load_recipe({"sweep": [{key: list(range(1000)) for key in ("seed", "controller.w", "sampler.steps")}]})


def test_recipes_as_people_save_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "clean.toml").write_text(
        f'[sampler]\nname = "ddim"\neta = 1.0\nsteps = 5\n[data]\nname = "npz"\npath = "{tmp_path}/d.npz"'
    )
    (tmp_path / "typed.toml").write_bytes(
        b'\xef\xbb\xbf[sampler]\r\nname = "DDIM"\r\neta = 1\r\nsteps = 5.0\r\n'
        b'[data]\r\nname = "npz"\r\npath = "~/d.npz"'
    )
    assert configs("~/typed.toml") == configs("clean.toml")


def test_paths_are_relative_to_the_file_that_names_them(tiny, tmp_path, monkeypatch):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/child.toml").write_text('extends = "../tiny.toml"\n[sampler]\nname = "ddpm"')
    monkeypatch.chdir("/")
    (config,) = configs(tmp_path / "deep/child.toml")
    assert (config["data"]["path"], config["sampler"]) == (str(tmp_path / "data.npz"), {"name": "ddpm", "steps": 3})


def test_a_block_is_a_product_and_blocks_are_a_union():
    recipe = {
        "error": {"name": "fixed"},
        "controller": {"name": "constant", "w": 9},
        "sweep": [
            {"error.delta": [1, 2], "controller": [{"name": "constant"}, {"name": "rcdm"}]},
            {"error.delta": [3, 3]},
        ],
    }
    cells = [(c["error"]["delta"], c["controller"].get("w")) for c in configs(recipe)]
    assert cells == [(1, 0), (1, None), (2, 0), (2, None), (3, 9)]
    assert {c["error"]["delta"] for c in configs(recipe, ["error.delta=7"])} == {7}


def test_a_signature_alone_keeps_the_default_network():
    (config,) = configs({"predictor": {"signature": "none"}})
    assert config["predictor"]["checkpoint"] == "builtin:mnist-unet"


def test_the_registry_checks_options_as_a_recipe_does():
    assert get_controller("constant", w=2).w == 2.0
    with pytest.raises(rcdm.BadInput, match="did you mean 'w'"):
        get_controller("constant", ww=2)


@pytest.mark.slow
def test_the_resolved_recipe_gives_the_same_cells(tiny):
    sweep = 'sweep=[{error=["none",["gain","fixed"]],controller=["rcdm",{name="auto",guidance={name="apg"}}]}]'
    results = rcdm.run(tiny, "out", [sweep])
    assert rcdm.run("out/recipe.toml", "out")["cells"] == results["cells"]


@pytest.mark.slow
def test_dry_run_lists_cells_and_writes_nothing(cli, tmp_path, brief_rehearsals):
    said = cli("run", "quickstart", "--dry-run")
    assert "9 cells" in said.messages
    assert "fixed delta=-0.3" in said
    assert not list(tmp_path.iterdir())


def test_results_follow_the_contract(tmp_path):
    results = rcdm.run(ON_MIXTURE | {"error": {"name": "fixed"}, "controller": {"name": "rcdm"}}, "out")
    (cell,) = results["cells"]
    assert (results["format"], cell["evaluations_per_sample"], cell["config"]["error"]["delta"]) == (3, 8, 0.3)
    with np.load(tmp_path / "out" / cell["samples"]) as file:
        assert (file["images"].shape, file["images"].dtype) == ((24, 8, 8, 1), np.uint8)
        assert file["labels"].tolist() == [0, 1, 2, 3] * 6


def test_table1_holds_the_papers_cells_and_networks():
    cells = load_recipe("table1").cells
    assert sum(cell.controller.name == "constant" for cell in cells) == 30
    for origin, millions in zip(dict.fromkeys(cell.origin for cell in cells), (36, 44), strict=True):
        module = checkpoint.build(origin.predictor, origin.process.on(origin.data.space()))
        assert sum(p.numel() for p in module.parameters()) / 1e6 == pytest.approx(millions, rel=0.06)


def test_a_recipe_for_gpus_says_how_to_run_it_small(cli, monkeypatch):
    monkeypatch.setattr("time.perf_counter", itertools.count(1.0).__next__)  # whatever is timed takes a second
    said = cli("run", "cifar_uvit_ddim", "--dry-run", "--set", "predictor.depth=1").messages
    assert "days of training" in said
    assert "--set predictor=uvit" in said


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(tables.shipped()) - {"quickstart", "robustness"}))
def test_every_shipped_recipe_runs_small(name, tiny, tmp_path):
    origin = load_recipe(name).cells[0].origin
    settings = ["sampler.steps=2", "evaluate.samples=4"]
    if origin.train:
        small = "{name='uvit',width=8,depth=3}" if origin.predictor.name == "uvit" else "{widths=[8,8],attention=[1]}"
        settings += ["train.steps=2", "train.polish=0", "train.batch_size=4", "train.probes=8", f"predictor={small}"]
    if origin.data and origin.data.name != "text":
        settings += [f"data={{name='npz',path='data.npz',binarize={str(origin.data.binarize).lower()}}}"]
    if origin.data is None or origin.data.name != "text":
        settings += ["evaluate.metrics=psnr"]
    cells = rcdm.run(name, "out", settings)["cells"]
    assert all(cell["status"] == "ok" and cell["metrics"] for cell in cells)
    assert (tmp_path / "out/report.html").stat().st_size > 1000


@pytest.mark.slow
def test_the_robustness_recipe_runs_small():
    settings = ["seed=0", "sampler={steps=2}", "evaluate.samples=4", "controller=observer"]
    assert len({cell["labels"]["error"] for cell in rcdm.run("robustness", "out", settings)["cells"]}) >= 18


@pytest.mark.slow
@pytest.mark.parametrize(("name", "megabytes"), [("mnist-unet", 3), ("cifar10-unet", 8), ("cifar10-uvit", 8)])
def test_shipped_models_are_small_and_complete(name, megabytes):
    model = rcdm.load(f"builtin:{name}")
    assert rcdm.locate(f"builtin:{name}").stat().st_size <= megabytes * 1e6
    assert all([model.guidable, model.signature, any(model.references.values())])
    assert not rcdm.diagnose(model).faulty


@pytest.mark.slow
@pytest.mark.parametrize(("arguments", "word"), [(["plugins"], "Delta"), (["recipes"], "epsilon")])
def test_listings_under_cp1252(arguments, word):
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run([sys.executable, "-m", "rcdm", *arguments], capture_output=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert word in done.stdout.decode("cp1252")


@pytest.mark.slow
def test_training_starts_from_a_checkpoint_and_follows_its_content(tiny, tmp_path):
    first, second = (rcdm.run(tiny, "out", [f"train.seed={seed}"])["cells"][0]["model"] for seed in (0, 1))
    recipe = {
        "data": {"name": "npz", "path": "data.npz"},
        "train": {"checkpoint": "start.safetensors", "steps": 1, "batch_size": 8, "lr": 1e-9, "probes": 8},
        "sampler": {"steps": 2},
        "evaluate": {"samples": 2, "metrics": []},
    }
    for start in (first, second):
        shutil.copy(f"out/{start}/model.safetensors", "start.safetensors")
        (cell,) = rcdm.run(recipe, "tuned")["cells"]
        tuned = rcdm.load(f"tuned/{cell['model']}/model.safetensors")
        assert cell["config"]["predictor"]["widths"] == [8]
        torch.testing.assert_close(tuned.module.state_dict(), rcdm.load("start.safetensors").module.state_dict())
        assert str(tmp_path) not in str(tuned.provenance)


def test_numbered_folders_are_matched_to_a_numbered_model(tmp_path):
    model = {"name": "mixture", "classes": 12}
    made = rcdm.sample(mixture(classes=12), 240)
    for index, (image, label) in enumerate(zip(made.samples, made.labels, strict=True)):
        (tmp_path / f"real/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(f"real/{label}/{index}.png")
    (subject,) = check(load_recipe({"predictor": model, "data": {"name": "folder", "path": "real"}}), tmp_path / "out")
    for label in range(12):
        found, wanted = (data.samples[data.labels == label] for data in (subject.data, made))
        assert found.sum() == wanted.sum()


@pytest.mark.slow
def test_one_key_logs_training_and_cells_to_tensorboard(tiny, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    rcdm.run(tiny, "out")
    assert not list(tmp_path.rglob("events.out.*"))
    for _ in range(2):
        (cell,) = rcdm.run(tiny, "logged", ["track=tensorboard"])["cells"]
    (of_cell,), (of_training,) = (list(tmp_path.glob(f"logged/{at}tensorboard/*")) for at in ("", "models/"))
    (logged,) = EventAccumulator(str(of_cell)).Reload().Scalars("fd_pixels")
    assert logged.value == pytest.approx(cell["metrics"]["fd_pixels"])
    assert EventAccumulator(str(of_training)).Reload().Scalars("loss")
