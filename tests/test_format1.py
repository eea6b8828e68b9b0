"""Every kind of file that format 1 wrote still opens, and no training of its is lost."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from attrs import evolve
from helpers import ROOT, stored
from PIL import Image

import rcdm
from rcdm.core.sample_files import read_part
from rcdm.registry import get_controller, get_error_model, get_predictor, get_process
from rcdm.runs.results import read_results

FIXTURES = ROOT / "tests/fixtures/format1"
RECIPES = {"run": "format1.toml", "blur": "blur.toml", "text": "text.toml", "recorded": "recorded.toml"}


@pytest.fixture(autouse=True)
def project(tmp_path):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


def leaking(folder):
    return [file for file in Path(folder).rglob("*") if file.is_file() and b"/old/project" in file.read_bytes()]


@pytest.mark.slow
@pytest.mark.parametrize("folder", RECIPES)
def test_report_keeps_every_score_and_drops_absolute_paths(cli, folder):
    def kept(found):
        return [
            {key: value for key, value in cell.items() if key not in ("config", "labels")} for cell in found["cells"]
        ]

    said = cli("report", folder, "--export", "paper")
    assert kept(results(folder)) == kept(results(FIXTURES / folder))
    assert leaking(folder) == leaking("paper") == []
    assert ("Use auto: it recovered 100%" in said) == (folder == "run")


@pytest.mark.parametrize("folder", RECIPES)
def test_sample_makes_the_runs_clean_samples_again(cli, folder):
    cli("sample", folder, "--count", 2)
    clean = stored(folder, results(folder)["cells"][0]["clean"])
    files = sorted(Path("samples").iterdir(), key=lambda file: file.stem[-5:])
    if folder == "text":
        lines = files[0].read_text().splitlines()  # `delete` draws its insertions in another way than it did
        assert len(lines) == 2
        assert set() < set("".join(lines)) <= set(Path("lines.txt").read_text())
    else:
        made = np.stack([np.atleast_3d(Image.open(file)) for file in files])
        assert np.abs(made.astype(int) - clean["images"][:2]).max() <= 1


@pytest.mark.slow
@pytest.mark.parametrize("folder", RECIPES)
def test_a_rerun_keeps_the_training_and_the_history(cli, folder):
    before = results(folder)["cells"]
    said = cli("run", RECIPES[folder], "--out", folder).messages
    assert [cell["model"] for cell in results(folder)["cells"]] == [cell["model"] for cell in before]
    assert ("Reusing the trained model" in said) == (folder != "recorded")
    history = [[cell["metrics"] for cell in read_results(past)["cells"]] for past in Path(folder).glob("history/*")]
    assert [cell["metrics"] for cell in before] in history
    assert leaking(folder) == []
    for past in Path(folder).glob("history/*/recipe.toml"):
        assert rcdm.run(past, folder)["cells"][0]["model"] == before[0]["model"]


@pytest.mark.slow
def test_a_half_finished_training_resumes_to_the_same_weights(cli):
    assert "Resuming training at step 10" in cli("run", "format1.toml", "--out", "half-trained").messages
    (resumed,), (unbroken,) = (Path(folder).glob("models/*/model.safetensors") for folder in ("half-trained", "run"))
    weights = (rcdm.load(file).module.state_dict() for file in (resumed, unbroken))
    torch.testing.assert_close(*weights, atol=0.02, rtol=0)  # the optimiser rounds differently on each kind of CPU


def test_a_reused_training_is_found_after_its_format_1_name_is_lost(cli, monkeypatch):
    cli("run", "blur.toml", "--out", "blur")
    monkeypatch.setattr("rcdm.training.identity._format_1_id", lambda *job: "as after a comment in a plugin")
    assert "Reusing the trained model" in cli("run", "blur.toml", "--out", "blur").messages


@pytest.mark.slow
def test_a_training_on_classes_that_were_sorted_as_text_is_kept(tmp_path):
    for label in range(11):
        Path(f"numbered/{label}").mkdir(parents=True)
        Image.new("L", (4, 4), 20 * label).save(f"numbered/{label}/0.png")
    data = rcdm.registry.get_dataset("folder", path="numbered").load(tmp_path)
    space = rcdm.Space(data.space.shape, sorted(data.space.classes))
    as_text = rcdm.Data(space, data.samples, data.space.relabel(data.labels, space))
    options = rcdm.Train(steps=2, batch_size=4, probes=8, seed=0)
    Path("out").mkdir()
    shutil.copy("run/rcdm.json", "out")
    rcdm.train(as_text, get_predictor("unet", widths=[4]), get_process("gaussian"), options, "out/models")
    recipe = {"data": {"name": "folder", "path": "numbered"}, "predictor": {"widths": [4]}, "train": options}
    rcdm.run(recipe, "out", ["evaluate={samples=2,metrics=[]}"])
    assert len(list(Path("out/models").iterdir())) == 1


@pytest.mark.slow
def test_signatures_still_repair_their_networks():
    (recorded,) = Path("recorded/signatures").iterdir()
    (checkpoint,) = Path("run").glob("models/*/model.safetensors")
    network = get_predictor("diffusers", model="pipeline").load(get_process("gaussian"))
    for model, file in ((network, recorded), (rcdm.load(checkpoint), "signature.safetensors")):
        signed = evolve(model, signature=rcdm.Signature.load(file))
        made = rcdm.sample(signed, 2, error=get_error_model("gain"), controller=get_controller("calibrated", learn=0))
        assert np.abs(made.samples.astype(int) - rcdm.sample(model, 2).samples).max() <= 2


def test_parts_references_and_the_cache_open():
    (part,), (cache,) = Path("recorded").glob("cells/*/parts/*"), Path("blur/cache").iterdir()
    assert read_part(part)["images"].shape == (2, 4, 4, 3)
    assert np.array_equal(
        rcdm.registry.get_dataset("folder", path="pictures").load(cache.parent).samples, np.load(cache)
    )
    for file in Path().glob("*/references/*"):
        with rcdm.toolkit.reading_tensors(file, "reference") as (header, tensors):
            assert header["metric"] in ("pixels", "text")
            assert tensors
