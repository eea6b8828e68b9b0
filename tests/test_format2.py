"""Every kind of file that format 2 wrote opens whole, and gives the samples that it gave then."""

import json
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from attrs import evolve
from helpers import ROOT, control, fault, final, mixture, psnr, stored
from safetensors.torch import load_file
from tiny_pipelines import add_bias, made

import rcdm
from rcdm import pipelines
from rcdm.base.storage import read_json
from rcdm.registry import get_sampler
from rcdm.runs.results import read_results
from rcdm.sampling import fit_cache

FIXTURES = ROOT / "tests/fixtures/format2"
SAMPLES = load_file(FIXTURES / "samples.safetensors")
REQUEST = {"prompt": "a cat", "num_inference_steps": 3}


@pytest.fixture
def project(tmp_path):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("repairs"))


@pytest.fixture
def model():
    return rcdm.load(*FIXTURES.glob("run/models/*/model.safetensors"))


@pytest.fixture
def pipeline():
    loaded = diffusers.DiffusionPipeline.from_pretrained(FIXTURES / "pipeline")
    loaded.set_progress_bar_config(disable=True)
    return loaded


def assert_as_then(samples, name):
    assert (samples - SAMPLES[name]).norm() < 1e-3 * SAMPLES[name].norm()  # each kind of CPU rounds in its own way


def test_a_checkpoint(model):
    assert_as_then(final(model, 4, sampler=get_sampler("ddim", steps=3)), "checkpoint")


@pytest.mark.slow
@pytest.mark.parametrize("own_file", [False, True])
def test_a_models_signature(model, own_file):
    signed = (
        evolve(model, signature=rcdm.Signature.load(FIXTURES / "model-signature.safetensors")) if own_file else model
    )
    mended = rcdm.sample(signed, 2, error=fault("gain"), controller=control("calibrated", learn=0))
    assert psnr(mended.samples, rcdm.sample(model, 2).samples) > 50


@pytest.mark.slow
def test_a_pipelines_signature(pipeline):
    pipeline.scheduler = pipeline.scheduler.original
    signature, healthy = rcdm.Signature.load(FIXTURES / "pipeline-signature.safetensors"), made(pipeline, REQUEST)
    assert not rcdm.diagnose(pipeline, healthy=signature).faulty
    add_bias(pipeline.unet)
    damage = (made(pipeline, REQUEST) - healthy).norm()
    with pipelines.attach(pipeline, "auto", signature):
        assert (made(pipeline, REQUEST) - healthy).norm() < damage / 50


def test_a_fitted_scheduler_in_its_pipeline_and_one_with_no_plan(pipeline):
    assert_as_then(made(pipeline, REQUEST), "plan")
    pipeline.scheduler = pipelines.FittedScheduler.from_pretrained(FIXTURES / "scheduler-without-plan")
    assert_as_then(made(pipeline, REQUEST), "no plan")


def test_a_kept_fit(tmp_path, monkeypatch):
    """Its name is a digest of the code that made it, so it is put where today's code looks."""
    monkeypatch.setattr(fit_cache, "_folder", lambda: tmp_path)
    monkeypatch.setattr(fit_cache, "digest", lambda *_: "sampler-fit")
    shutil.copy(FIXTURES / "sampler-fit.safetensors", tmp_path)
    assert rcdm.Generation(mixture(), get_sampler("fitted", steps=3)).calibration_evaluations == 3
    assert_as_then(final(mixture(), 2, sampler=get_sampler("fitted", steps=3)), "kept fit")


def test_every_json_file_and_reference_of_a_run_folder():
    for file in FIXTURES.glob("run/**/*.json"):
        assert read_json(file) == json.loads(file.read_text())
    (file,) = FIXTURES.glob("run/references/*")
    with rcdm.toolkit.reading_tensors(file, "reference") as (header, tensors):
        assert (header["format"], header["metric"], bool(tensors)) == (2, "pixels", True)


@pytest.mark.slow
def test_a_run_folder_is_reported_exported_and_run_again(cli, project):
    before = read_results(Path("run"))
    assert "Use auto: it recovered 100%" in cli("report", "run", "--export", "paper")
    assert read_results(Path("run")) == before
    assert "Reusing the trained model" in cli("run", "format2.toml", "--out", "run").messages
    after = read_results(Path("run"))
    assert (before["format"], after["format"]) == (2, 3)
    for then, now in zip(before["cells"], after["cells"], strict=True):
        assert now["model"] == then["model"]
        assert np.abs(stored("run", now)["images"].astype(int) - stored(FIXTURES / "run", then)["images"]).max() <= 1
    assert before in [read_json(file) for file in Path("run").glob("history/*/results.json")]


@pytest.mark.slow
def test_a_half_finished_training_resumes_to_the_same_weights(cli, project, model):
    quick = ["--set=sweep=[]", "--set=tune.trials=0"]
    assert "Resuming training at step 10" in cli("run", "format2.toml", "--out", "half-trained", *quick).messages
    resumed = rcdm.load(*Path("half-trained").glob("models/*/model.safetensors"))
    # The optimiser rounds differently on each kind of CPU.
    torch.testing.assert_close(resumed.module.state_dict(), model.module.state_dict(), atol=0.02, rtol=0)
