"""diffusers' schedulers as plain data."""

import json

import diffusers
import pytest
import torch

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
