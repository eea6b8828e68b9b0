"""The shortcut at the end of rcdm's own networks, and weights that were stored without one."""

import numpy as np
import pytest
import torch
from attrs import evolve
from helpers import query

import rcdm
from rcdm.core import checkpoint
from rcdm.registry import get_predictor, get_process

PROCESSES = {
    "linear": {},
    "cosine": {"schedule": "cosine", "timesteps": 50},
    "exploding": {"schedule": "variance-exploding", "time": "continuous"},
    "flow": {"target": "flow", "schedule": "rectified-flow", "time": "continuous"},
}


def untrained(name, process, bounds, bias):
    """A model whose layers output `bias` everywhere."""
    process = get_process("gaussian", **process).on(rcdm.Space((1, 4, 4), ("a",), bounds=bounds))
    module = checkpoint.build(get_predictor(name), process).requires_grad_(False)
    module.patches.project.bias.fill_(bias)
    return rcdm.Model(module.eval(), process)


def x0_of(model, t):
    asked = query(model, t)
    return model.process.to_x0(model.network()(asked), asked.x, t)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["unet", "uvit"])
@pytest.mark.parametrize("process", PROCESSES.values(), ids=PROCESSES)
@pytest.mark.parametrize("t", [0.02, 0.3, 1.0])
def test_x0_is_the_plain_networks_softly_clipped_to_the_datas_range(name, process, t):
    for bias in (-40.0, 0.3, 40.0):
        plain, bent = (x0_of(untrained(name, process, bounds, bias), t) for bounds in (None, (0.0, 2.0)))
        assert -1e-3 < bent.min() <= bent.max() < 2 + 1e-3
        assert (bent - plain.clamp(0, 2)).abs().max() < (0.11 if t > 0.1 else 0.02)


def test_an_epsilon_is_not_bent():
    model = untrained("unet", {"target": "epsilon"}, (-1.0, 1.0), 3.0)
    assert model.network()(query(model, 1.0)).unique().tolist() == [3]


def strokes():
    """Pictures whose every pixel is black or white."""
    columns = np.random.default_rng(0).random((256, 1, 8, 1)) < 0.3
    return rcdm.Data(rcdm.Space((1, 8, 8)), (255 * columns.repeat(8, 1)).astype(np.uint8), np.full(256, -1))


def trained(checkpoint=None, steps=2, **predictor):
    options = rcdm.Train(steps=steps, batch_size=32, lr=0.01, precision="fp32", probes=8, checkpoint=checkpoint)
    return rcdm.train(strokes(), get_predictor("unet", widths=[4], **predictor), get_process("gaussian"), options)


@pytest.mark.slow
def test_it_learns_more_in_the_same_steps():
    x0 = strokes().space.encode(strokes().samples)

    def error(model, t=0.2):
        x_t = model.process.forward(x0, rcdm.Noise.seeded(0, len(x0)).normal((1, 8, 8)), rcdm.instant(t))
        answer = model.network()(rcdm.Query(model.process, x_t, t, torch.zeros(len(x0), 0)))
        return rcdm.rms(model.process.to_x0(answer, x_t, t).clamp(-1, 1) - x0)

    assert error(trained(steps=120)) < 0.85 * error(trained(steps=120, shortcut=False))


@pytest.mark.slow
@pytest.mark.parametrize("shortcut", [True, False])
def test_a_checkpoint_keeps_its_kind_when_loaded_and_when_trained_further(shortcut):
    model = trained(shortcut=shortcut)
    rcdm.save(model, "first.safetensors")
    assert np.array_equal(*(rcdm.sample(m, 2).samples for m in (model, rcdm.load("first.safetensors"))))
    longer = trained(checkpoint="first.safetensors")
    rcdm.save(longer, "second.safetensors")
    assert rcdm.load("second.safetensors").predictor == evolve(model.predictor, shortcut=shortcut)


def test_turning_it_off_does_not_fit_a_checkpoint_that_has_one():
    rcdm.save(trained(), "first.safetensors")
    with pytest.raises(rcdm.BadInput, match="its layers are not this predictor's"):
        trained(checkpoint="first.safetensors", shortcut=False)
