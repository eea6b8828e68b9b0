"""A gate cannot pass a broken network, costs few samples, and loses no file."""

import copy
import json
from pathlib import Path

import diffusers
import pytest
import torch
from helpers import Custom, fault
from tiny_pipelines import add_bias, build, counter, plain_unet

import rcdm
from rcdm import pipelines
from rcdm.diagnosis.verdict import Diagnosis
from rcdm.sampling.recording import record

pytestmark = pytest.mark.slow
QUICK = ("--samples", 4)


@pytest.fixture
def saved():
    """A folder whose network also comes as a broken variant, and that variant's own folder."""
    pipeline, _ = build("ddim")
    pipeline.save_pretrained("model")
    pipeline.unet.conv_in.weight.data = pipeline.unet.conv_in.weight.sign() / 10
    pipeline.save_pretrained("model", variant="small")
    pipeline.unet.save_pretrained("small")
    return "model"


def test_a_setting_that_chooses_weights_reaches_one_side(cli, saved):
    gate = ("diagnose", saved, "--healthy", f"./{saved}/", "--check", *QUICK)
    assert "conv_in" in cli(*gate, "--set", "predictor.variant=small", status=3)
    assert "conv_in" in cli(*gate, "--set", "healthy.predictor.variant=small", status=3)
    assert "with itself" in cli(*gate, status=2)
    assert "with itself" in cli(*gate[:4], *QUICK)
    assert "with itself" in cli("diagnose", saved, "--signature", "record", "--min-psnr", 30, status=2)
    assert "there is none" in cli("diagnose", saved, "--set", "healthy.predictor.variant=small", status=2)


def test_a_network_file_is_the_degraded_side(cli, saved):
    said = json.loads(cli("diagnose", saved, "--network", "small", "--json", "--check", *QUICK, status=3))
    assert said["layers"] == {"conv_in": 1}
    cli("signature", saved, "--probes", 4)
    gate = ("diagnose", saved, "--signature", "signature.safetensors", "--check", *QUICK)
    cli(*gate, "--network", "small", status=3)
    pipeline, call = build("ddim")
    assert list(rcdm.diagnose(pipeline, network="small", calls=[call], samples=4).layers) == ["conv_in"]


def test_the_plot_costs_neither_a_file_nor_the_verdict(cli, saved, monkeypatch):
    blind = ("diagnose", saved)
    Path("diagnosis.png").write_text("mine")
    assert "Plot: diagnosis-2.png" in cli(*blind)
    assert Path("diagnosis.png").read_text() == "mine" and Path("diagnosis-2.png").exists()
    assert "cannot write" in cli("diagnose", "no-such-model", "--plot", "diagnosis.png/plot.png", status=2)

    def full(*_):
        raise OSError("no space left")

    monkeypatch.setattr(Diagnosis, "plot", full)
    said = cli(*blind, "--json")
    assert json.loads(said)["blind"] and "no space left" in said.messages


def test_each_branch_has_its_own_error(mnist):
    errors = [fault("fixed", delta=0.1, branch="conditional"), fault("fixed", delta=-0.5, branch="unconditional")]
    found = [(s.branch, round(s.size, 2)) for s in rcdm.diagnose(mnist, errors, samples=4).symptoms]
    assert found == [("conditional", 0.1), ("unconditional", -0.5)]


def test_a_branch_that_the_calls_leave_out_is_examined():
    healthy, call = build("sd")
    degraded, call = copy.deepcopy(healthy), call | {"guidance_scale": 1.0, "num_inference_steps": 2}

    def on_the_negative_prompt(module, args, kwargs, output):
        output[0][(kwargs["encoder_hidden_states"] == call["negative_prompt_embeds"]).flatten(1).all(1)] += 0.4

    degraded.unet.register_forward_hook(on_the_negative_prompt, with_kwargs=True)
    signature = record(pipelines.program_of(healthy, [call]), 4, 4)
    for reference in (healthy, signature):
        (symptom,) = rcdm.diagnose(degraded, healthy=reference, calls=[call], samples=4).symptoms
        assert (symptom.branch, symptom.size) == ("unconditional", pytest.approx(0.4, rel=0.02))
    older = rcdm.Signature(signature.setting, signature.sketch, signature.runs[::2])
    assert "unconditional branch, so that was not examined" in str(rcdm.diagnose(degraded, healthy=older))


def test_autocast_is_rounding_and_hides_no_fault():
    pipeline, call = build("sd3")
    signature = record(pipelines.program_of(pipeline, [call]), 4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        assert not rcdm.diagnose(pipeline, healthy=signature).faulty
        add_bias(pipeline.transformer)
        assert rcdm.diagnose(pipeline, healthy=signature).symptoms[0].size == pytest.approx(0.3, rel=0.02)


def test_a_fault_in_the_very_last_times_is_seen_with_the_healthy_network(oracle):
    late = Custom(answer=lambda network, query: network(query) + 5 * (query.t < 0.03))
    assert rcdm.diagnose(oracle, late, healthy=oracle, samples=4).faulty
    found = rcdm.diagnose(oracle, healthy=oracle, samples=5)
    assert (found.faulty, found.against_itself, len(found.pairs.made)) == (False, True, 5)


def test_the_number_of_samples_is_checked(mnist):
    for samples, words in ((2, "from 4"), (500, "signature holds")):
        with pytest.raises(rcdm.BadInput, match=words):
            rcdm.diagnose(mnist, samples=samples)


def test_a_verdict_on_large_samples_costs_few_of_them():
    small = {"sample_size": 28, "block_out_channels": (4,), "add_attention": False, "norm_num_groups": 2}
    unet = plain_unet(**small, down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",)).requires_grad_(False)
    healthy = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler(beta_end=0.004))
    degraded, signature = copy.deepcopy(healthy), pipelines.record(healthy)
    rows = counter(healthy.unet), counter(degraded.unet)

    def pictures(reference, faulty):
        before = sum(map(sum, rows))
        assert rcdm.diagnose(degraded, healthy=reference).faulty == faulty
        return (sum(map(sum, rows)) - before) / 20

    assert max(pictures(healthy, False), pictures(signature, False)) < 9
    with degraded.unet.register_forward_pre_hook(lambda _, inputs: (inputs[0] + 0.3, *inputs[1:])):
        assert pictures(healthy, True) < 25
    degraded.unet = fault("quantize").weights(degraded.unet)
    assert max(pictures(healthy, True), pictures(signature, True)) < 20
