"""The part of a pipeline that is at fault is named, with its measured share of the damage."""

import copy
import json

import diffusers
import pytest
import torch
from attrs import evolve
from peft import LoraConfig
from tiny_pipelines import add_bias, build

import rcdm
from rcdm import pipelines
from rcdm.core import weights
from rcdm.diagnosis.weights import compare_weights

pytestmark = pytest.mark.slow


def twins(family="worded"):
    healthy, call = build(family)
    return healthy, copy.deepcopy(healthy), call | {"num_inference_steps": 2}


def diagnosed(degraded, healthy, call):
    return rcdm.diagnose(degraded, healthy=healthy, calls=[call], samples=4)


def guilty(found):
    return [name for name, report in found.components.items() if report.faulty]


def coarsen(module, levels=2):
    for layer in module.modules():
        if isinstance(layer, torch.nn.Linear):
            step = layer.weight.abs().amax(1, keepdim=True) / levels
            layer.weight.data = (layer.weight / step).round() * step


def add_style(network):
    with rcdm.seeded_torch(0):
        network.add_adapter(LoraConfig(r=2, lora_alpha=16, target_modules=["to_v"], init_lora_weights=False), "style")
    network.eval().requires_grad_(False)


class CoarseAttention(diffusers.models.attention_processor.AttnProcessor2_0):
    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        return super().__call__(attn, hidden_states.round(), encoder_hidden_states, attention_mask)


def without_the_lora(healthy, degraded):
    add_style(healthy.unet)


def overflowing_in_half(healthy, degraded):
    """As SDXL's decoder does: its activations pass 65,504, which a norm then scales back."""
    for pipeline in (healthy, degraded):
        pipeline.vae.decoder.conv_in.weight *= 3e4
    degraded.to(torch.float16)


REPORTED = {
    "text encoder": (lambda _, degraded: coarsen(degraded.text_encoder), "text_encoder", "weights", "other weights"),
    "scaling factor": (
        lambda _, degraded: degraded.vae.register_to_config(scaling_factor=1.5),
        "vae",
        "configuration",
        "scaling_factor = 1.5, not 0.18215",
    ),
    "decoder": (overflowing_in_half, "vae", "overflow", "runs in fp16, not fp32"),
    "lora": (without_the_lora, "unet", "adapter", "lacks the adapter 'style'"),
    "attention": (
        lambda _, degraded: degraded.unet.set_attn_processor(CoarseAttention()),
        "unet",
        "processor",
        "attention processor CoarseAttention",
    ),
}


@pytest.mark.parametrize("bug", REPORTED)
def test_a_reported_bug_is_named_with_the_healthy_pipeline_and_with_its_signature(bug):
    (damage, component, kind, words), (healthy, degraded, call) = REPORTED[bug], twins()
    damage(healthy, degraded)
    rcdm.sampling.recording.record(pipelines.program_of(healthy, [call]), 4, 4).save("signature.safetensors")
    for reference in ("signature.safetensors", healthy):
        found = diagnosed(degraded, reference, call)
        assert (found.symptoms[0].component, found.symptoms[0].kind) == (component, kind)
        assert guilty(found) == [component] and words in str(found)
        assert found.as_json()["components"][component]["share"] == 1
        assert (found.layers, found.keep, found.controller) == ({}, (), None)
        assert "cannot tell" not in str(found) and "repair" not in str(found)
    assert found.components[component].psnr_if_replaced > found.psnr + 15


def test_two_faults_get_their_shares_and_every_promise_is_what_following_it_gives():
    healthy, degraded, call = twins()
    degraded.vae.decoder.conv_out.bias += 0.02
    layer = degraded.unet.up_blocks[1].resnets[1].conv2
    layer.weight *= -1
    found = diagnosed(degraded, healthy, call)
    assert guilty(found) == ["unet", "vae"] and list(found.layers) == ["up_blocks.1.resnets.1.conv2"]
    assert found.components["unet"].share == pytest.approx(1 - found.components["vae"].share)
    layer.weight *= -1
    # A bias of 0.02 on a range of 2 is an error of 40 dB, a little less where pixels are clipped.
    assert found.psnr_if_kept == found.components["unet"].psnr_if_replaced == pytest.approx(40, abs=0.5)
    assert diagnosed(degraded, healthy, call).psnr == found.psnr_if_kept


def test_a_component_that_differs_only_in_its_outputs_is_found():
    healthy, degraded, call = twins()
    degraded.text_encoder.get_input_embeddings().register_forward_hook(lambda _, __, output: -output)
    assert [(s.component, s.kind) for s in diagnosed(degraded, healthy, call).symptoms] == [("text_encoder", "output")]


def test_differences_that_do_no_harm_are_no_fault():
    healthy, degraded, call = twins()
    add_style(healthy.unet), add_style(degraded.unet)
    degraded.unet.fuse_lora()
    degraded.unet.set_default_attn_processor()
    degraded.vae.register_to_config(sample_size=64)
    found = diagnosed(degraded, healthy, call)
    assert not found.faulty and "sample_size = 64" in str(found) and "fused" in str(found)
    degraded.unet.unfuse_lora()
    degraded.unet.set_adapters("style", 0.5)
    found = diagnosed(degraded, healthy, call)
    assert "at scale 0.5" in str(found.symptoms[0]) and not found.layers


@pytest.mark.parametrize("value", [torch.nan, 0.0])
def test_rows_that_no_request_uses_are_compared(value):
    healthy, degraded, call = twins("dit")
    name = "transformer_blocks.0.norm1.emb.class_embedder.embedding_table"
    degraded.transformer.get_submodule(name).weight[977] = value
    found = diagnosed(degraded, healthy, call)
    assert (found.faulty, found.psnr, list(found.layers), found.keep, found.controller) == (True, 100, [name], (), None)
    assert name in str(found)


def test_buffers_are_compared_and_an_unreadable_layer_is_not_guessed_at(monkeypatch):
    healthy = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2, affine=False))
    degraded, read = copy.deepcopy(healthy), weights.Layer.parameters
    degraded[1].running_var *= 2

    def refusing(layer):
        if layer.module is degraded[0]:
            raise weights.Unreadable("packed in an unknown way")
        return read(layer)

    monkeypatch.setattr(weights.Layer, "parameters", refusing)
    changes = compare_weights(degraded, healthy, 1e-3)
    assert (changes.changed, changes.unreadable) == (["1"], ["0"])


def test_the_schedulers_share_is_told_from_the_networks():
    healthy, degraded, call = twins("sd3")
    call["num_inference_steps"] = 3
    signature = rcdm.sampling.recording.record(pipelines.program_of(healthy, [call]), 4, 4)
    degraded.scheduler.set_shift(0.1)
    alone = rcdm.diagnose(degraded, healthy=signature)
    assert alone.psnr == pytest.approx(diagnosed(degraded, healthy, call).psnr) and alone.psnr < 50
    assert (alone.components["scheduler"].share, alone.components["scheduler"].psnr_if_replaced) == (1, 100)
    assert "shift = 0.1, not 3.0" in str(alone) and alone.controller is None
    assert "shift = 0.1" in str(rcdm.diagnose(degraded, healthy=evolve(signature, components={})))
    add_bias(degraded.transformer)
    both = rcdm.diagnose(degraded, healthy=signature).components
    assert 0 < both["scheduler"].share == pytest.approx(1 - both["transformer"].share)


def test_the_command_names_the_component(cli):
    healthy, degraded, _ = twins()
    coarsen(degraded.text_encoder)
    healthy.save_pretrained("healthy"), degraded.save_pretrained("degraded")
    quick = ("--set", "predictor.steps=2", "--set", "predictor.prompts=['a cat']", "--samples", 4)
    said = json.loads(cli("diagnose", "degraded", "--healthy", "healthy", "--json", "--check", *quick, status=3))
    assert {name: x["share"] for name, x in said["components"].items()} == {"text_encoder": 1}
    assert (said["components"]["text_encoder"]["psnr_if_replaced"], said["layers"]) == (100, {})
