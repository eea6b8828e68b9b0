"""Training from a checkpoint, after a non-finite loss, and from a state of format 1."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from attrs import evolve
from helpers import ROOT, final, mixture
from safetensors.torch import load_file

import rcdm
from rcdm.base.cluster import cluster
from rcdm.core import checkpoint
from rcdm.registry import get_dataset, get_predictor, get_process
from rcdm.training.start import starting_module
from rcdm.training.step import Trainer

EXACT = mixture(shape=[1, 4, 4], classes=2, components=1)
UNET, GAUSSIAN = get_predictor("unet", widths=[16]), get_process("gaussian")


def options(**changes):
    return rcdm.Train(**{"steps": 150, "batch_size": 32, "lr": 0.02, "precision": "fp32", "probes": 8} | changes)


def error(model, classes=(0, 1)):
    """How far the first samples lie from the centres of these classes of the mixture."""
    return rcdm.rms(final(model, len(classes)) - EXACT.predictor.means[list(classes)])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    path = tmp_path_factory.mktemp("trained") / "model.safetensors"
    rcdm.save(rcdm.train(EXACT.data, UNET, GAUSSIAN, options()), path)
    return str(path)


@pytest.mark.slow
def test_a_few_steps_from_a_checkpoint_keep_what_it_learned(trained):
    short = options(steps=3, lr=0.001)
    assert error(rcdm.train(EXACT.data, UNET, GAUSSIAN, short)) > 0.4
    model = rcdm.train(EXACT.data, UNET, GAUSSIAN, evolve(short, checkpoint=trained))
    assert error(model) < 0.2
    assert model.provenance["train"]["checkpoint"] == "model.safetensors"


def test_training_longer_draws_other_batches(trained):
    process = GAUSSIAN.on(EXACT.space)
    fresh, again = (Trainer(EXACT.data, UNET, process, options(checkpoint=c), cluster()) for c in (None, trained))
    fresh.module.load_state_dict(again.module.state_dict())
    assert fresh.next_loss() != again.next_loss()


def test_classes_keep_their_weights_by_name(trained):
    space = evolve(EXACT.space, classes=("1", "new", "0"))
    data = rcdm.Data(space, EXACT.data.samples, 2 - 2 * EXACT.data.labels)
    model = rcdm.train(data, UNET, GAUSSIAN, options(steps=1, lr=1e-5, checkpoint=trained))
    assert rcdm.rms(final(model, 3)[[0, 2]] - EXACT.predictor.means[[1, 0]]) < 0.2


@pytest.mark.parametrize(("classes", "side", "separate"), [((), 4, False), (("0", "1"), 9, False), (("1",), 4, True)])
def test_a_checkpoint_serves_other_sizes_and_branches(trained, classes, side, separate):
    process = GAUSSIAN.on(rcdm.Space((1, side, side), classes))
    module = starting_module(UNET, process, options(checkpoint=trained, separate=separate))
    for network in module.branches if separate else [module]:
        assert torch.equal(network.embedding.weight, rcdm.load(trained).module.embedding.weight)


@pytest.mark.parametrize(
    ("predictor", "shape", "said"),
    [
        (get_predictor("unet", widths=[8]), (1, 4, 4), r"has shape \(16, 32\).*widths=\[16\]"),
        (get_predictor("unet", widths=[16], blocks=2), (1, 4, 4), "its layers are not"),
        (get_predictor("uvit"), (1, 4, 4), "the predictor is 'uvit'"),
        (UNET, (3, 4, 4), r"samples of shape \(1, 4, 4\)"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(trained, predictor, shape, said):
    with pytest.raises(rcdm.BadInput, match=said):
        starting_module(predictor, GAUSSIAN.on(rcdm.Space(shape, ("0", "1"))), options(checkpoint=trained))


@pytest.mark.slow
def test_a_lower_rate_goes_on_from_the_last_good_state(capsys, monkeypatch):
    """A high rate climbs until the weights explode. Some steps before they overflow, they are finite but ruined."""
    monkeypatch.setattr("rcdm.training.run._write_previews", lambda *_: None)  # they would be drawn at every step
    monkeypatch.setattr(rcdm.Train, "rate", lambda self, step: 0.01 * 1.6**step if self.lr > 1 else self.lr)
    wild = options(optimizer="adamw", lr=100.0, steps=300, save_seconds=0)
    with pytest.raises(rcdm.RunFailed, match="a lower rate goes on from there"):
        rcdm.train(EXACT.data, UNET, GAUSSIAN, wild, "out")
    model = rcdm.train(EXACT.data, UNET, GAUSSIAN, evolve(wild, lr=0.005, save_seconds=60), "out")
    assert "from the last good state" in capsys.readouterr().err
    (earlier,) = model.provenance["earlier_rates"]
    assert earlier["lr"] == 100 and earlier["steps"] > 1
    assert error(model) < 0.3

    other = rcdm.train(EXACT.data, UNET, GAUSSIAN, evolve(wild, lr=0.005, steps=2), "out")
    assert "earlier_rates" not in other.provenance


@pytest.mark.slow
def test_a_lower_rate_starts_afresh_after_a_training_that_went_well():
    rcdm.train(EXACT.data, UNET, GAUSSIAN, options(steps=3), "out")
    assert "earlier_rates" not in rcdm.train(EXACT.data, UNET, GAUSSIAN, options(steps=3, lr=0.01), "out").provenance


@pytest.mark.slow
def test_a_half_finished_training_of_format_1_ends_as_it_would_have(tmp_path, capsys):
    fixture = ROOT / "tests/fixtures/format1"
    shutil.copytree(fixture / "half-trained/models", "models")
    (path,) = fixture.glob("run/models/*/model.safetensors")
    whole, data = checkpoint.load(path), get_dataset("npz", path=fixture / "data.npz").load(tmp_path)
    model = rcdm.train(data, whole.predictor, GAUSSIAN, rcdm.Train(**whole.provenance["train"]), "models")
    assert "Resuming training at step" in capsys.readouterr().err
    # Muon rounds to bfloat16 on some CPUs and not on others.
    torch.testing.assert_close(model.module.state_dict(), whole.module.state_dict(), atol=5e-3, rtol=0)


@pytest.mark.slow
def test_tensorboard_gets_the_loss_and_changes_nothing():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    plain = rcdm.train(EXACT.data, UNET, GAUSSIAN, options(steps=40), "plain")
    tracked = rcdm.train(EXACT.data, UNET, GAUSSIAN, options(steps=40, track=("tensorboard",)), "tracked")
    assert tracked.digest == plain.digest and tracked.provenance == plain.provenance
    (home,) = Path("plain").iterdir()
    logged = events.EventAccumulator(f"tracked/tensorboard/{home.name}").Reload().Scalars("loss")
    losses = load_file(home / "state.safetensors")["losses"]
    assert [event.step for event in logged] == [20, 40]
    assert [event.value for event in logged] == pytest.approx(np.asarray(losses.view(2, 20).mean(1)))


@pytest.mark.slow
def test_a_tracker_that_fails_does_not_stop_the_training(capsys):
    pytest.importorskip("tensorboard")
    Path("out").mkdir()
    Path("out/tensorboard").write_text("a file, where the logs' folder should be")
    rcdm.train(EXACT.data, UNET, GAUSSIAN, options(steps=2, track=("tensorboard",)), "out")
    assert capsys.readouterr().err.count("Logging to tensorboard failed") == 1
