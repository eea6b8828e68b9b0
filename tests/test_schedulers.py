"""diffusers' schedulers as plain data, and the file of a fitted one."""

import contextlib
import json
from pathlib import Path

import diffusers
import pytest
import torch
from helpers import ROOT
from tiny_pipelines import build

import rcdm
from rcdm import pipelines
from rcdm.pipelines.schedulers.fitted import stored_scheduler
from rcdm.pipelines.schedulers.timing import described, differences, process_of, scheduler_for

Flow = diffusers.FlowMatchEulerDiscreteScheduler


def shifted(loaded, later):
    scheduler = Flow(shift=loaded)
    scheduler.set_shift(later)
    return scheduler


def sigmas(scheduler):
    scheduler.set_timesteps(5)
    return scheduler.sigmas


def test_a_shift_that_was_set_after_loading_is_carried():
    scheduler = shifted(3.0, 30.0)
    twin = scheduler_for(json.loads(json.dumps(described(scheduler))), process_of(scheduler))
    assert torch.equal(sigmas(twin), sigmas(scheduler))
    assert described(twin) == described(scheduler)


@pytest.mark.parametrize(
    ("loaded", "later", "found"),
    [
        (3.0, 3.0, []),
        (3.0, 30.0, ["has shift = 30.0, not 3.0"]),
        (30.0, 3.0, ["was loaded with shift = 30.0, not 3.0"]),
    ],
)
def test_schedulers_differ_exactly_when_their_steps_do(loaded, later, found):
    given, healthy = shifted(loaded, later), Flow(shift=3.0)
    assert differences(described(given), described(healthy)) == found
    assert torch.equal(sigmas(given), sigmas(healthy)) == (not found)


@pytest.mark.parametrize("name", ["DDPM", "DDIM", "EulerDiscrete", "UniPCMultistep", "EDMEuler", "PNDM"])
def test_use_does_not_change_a_description(name):
    scheduler = getattr(diffusers, f"{name}Scheduler")()
    before, x = described(scheduler), torch.zeros(1, 1, 2, 2)
    scheduler.set_timesteps(5)
    scheduler.step(scheduler.scale_model_input(x, scheduler.timesteps[0]), scheduler.timesteps[0], x)
    assert described(scheduler) == before
    assert "set" not in before


@pytest.fixture
def saved():
    """The file of a fitted scheduler."""
    pipelines.FittedScheduler.from_pretrained(ROOT / "tests/fixtures/format2/pipeline/scheduler").save_pretrained("s")
    return Path("s/scheduler_config.json")


def settings(scheduler):
    return {key: x for key, x in scheduler.config.items() if not key.startswith("_")}


@pytest.mark.slow
def test_no_flipped_bit_changes_a_fitted_scheduler(saved):
    """Three bits of every byte, but for most of the plan's many numbers."""
    whole = json.dumps(json.loads(saved.read_text()), separators=(",", ":")).encode()
    wanted = settings(stored_scheduler(json.loads(whole)))
    many = range(whole.index(b"[[[") + 30, whole.index(b"]]]"))
    for at in (at for at in range(len(whole)) if at not in many):
        for bit in (0, 1, 5):
            try:
                config = json.loads(whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :])
            except ValueError:
                continue
            with contextlib.suppress(rcdm.BadInput):
                assert settings(pipelines.FittedScheduler.from_config(config)) == wanted


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda text: text.replace('"format": 3', '"format": 4'), "has format 4, newer"),
        (lambda text: text.replace('"format": 3', '"format": 2'), "does not match its checksum"),
        (lambda text: text.replace("0.012", "0.013"), "does not match its checksum"),
        (lambda text: text[:-50], "damaged"),
    ],
)
def test_a_damaged_or_newer_fitted_scheduler_is_named(saved, change, words):
    saved.write_text(change(saved.read_text()))
    with pytest.raises(rcdm.BadInput, match=words):
        pipelines.FittedScheduler.from_pretrained("s")


@pytest.mark.parametrize("lose", [lambda fit: fit.pop("plan"), lambda fit: fit["plan"]["weights"][1].pop()])
def test_a_fitted_scheduler_with_no_checksum_must_still_be_whole(lose):
    config = pipelines.FittedScheduler.load_config(ROOT / "tests/fixtures/format2/pipeline/scheduler")
    lose(config["fit"])
    with pytest.raises(rcdm.BadInput, match="damaged"):
        pipelines.FittedScheduler.from_config(config)


def test_a_fitted_scheduler_may_be_changed_in_a_program_and_saved_again(saved):
    scheduler = pipelines.FittedScheduler.from_pretrained("s", timestep_spacing="trailing")
    scheduler.register_to_config(steps_offset=0)
    pipelines.FittedScheduler.from_config(scheduler.config).save_pretrained("s")
    assert settings(pipelines.FittedScheduler.from_pretrained("s")) == settings(scheduler)
    assert scheduler.config.timestep_spacing == "trailing"


@pytest.mark.slow
def test_a_fitted_scheduler_keeps_a_later_shift_and_may_be_fitted_again(monkeypatch):
    monkeypatch.setattr("rcdm.sampling.fitting._SAMPLES", (3, 3))
    pipeline, arguments = build("sd3")
    pipeline.scheduler = Flow.from_config(dict(pipeline.scheduler.config, fit={"steps": 9}))
    pipeline.scheduler.set_shift(9.0)
    pipelines.fit_scheduler(pipeline, 2, [arguments]).save_pretrained("s")
    assert torch.equal(sigmas(pipelines.FittedScheduler.from_pretrained("s").original), sigmas(pipeline.scheduler))
