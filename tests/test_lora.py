"""A repair as a LoRA, against diffusers' own loader."""

import copy
import json
from pathlib import Path

import diffusers as d
import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from test_reading import LIBRARIES
from tiny_checkpoints import rounded, sd3_pipeline
from tiny_pipelines import add_bias, build, made, network_of, off

import rcdm
from rcdm import pipelines
from rcdm.core.weight_files import safetensors_header, safetensors_size, write_safetensors
from rcdm.formats import Original
from rcdm.pipelines.lora_tensors import METADATA, lora_tensors
from rcdm.repairs.inside import Patch
from rcdm_plugins.formats.gguf import GGUF

QUICK = {"steps": 0, "samples": 4}


def coarsened(pipeline, *places):
    degraded = copy.deepcopy(pipeline)
    for network in [getattr(degraded, place) for place in places] or [network_of(degraded)]:
        for layer in network.modules():
            if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d | torch.nn.Conv3d):
                step = layer.weight.abs().max() / 3
                layer.weight.data = (layer.weight / step).round() * step
    return degraded


def loaded(lora, pipeline):
    lora.save("repair.safetensors")
    assert Path("repair.safetensors").stat().st_size == lora.bytes
    exec(lora.loading_lines("repair.safetensors"), {"pipeline": pipeline})
    return pipeline


def patches_for(network):
    """One of each form: low rank, a lone bias, and a whole difference that is wide or tall."""
    layers = {name: x for name, x in network.named_modules() if isinstance(x, torch.nn.Linear | torch.nn.Conv2d)}
    patches = {}
    for turn, (name, layer) in enumerate(layers.items()):
        geometry = (layer.stride, layer.padding, layer.dilation) if layer.weight.ndim > 2 else ()
        (outputs, *inputs), rank = layer.weight.shape, (None, 0, 1, None, 3)[turn % 5]
        down = torch.randn(outputs if rank is None else rank, *inputs).half() / 50
        up = None if rank is None else torch.randn(outputs, rank).half()
        patches[name] = Patch(down, up, torch.randn(outputs) / 9, geometry)
    return patches


def folded(network, patches, bias):
    for name, patch in patches.items():
        layer, down = network.get_submodule(name), patch.down.float()
        layer.weight.data += down if patch.up is None else torch.tensordot(patch.up.float(), down, 1)
        if bias:
            layer.bias = torch.nn.Parameter(patch.bias + (0 if layer.bias is None else layer.bias))


@pytest.mark.slow
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("family", ["sd", "flux"])
def test_every_form_of_patch_is_loaded_as_it_was_meant(family, bias):
    pipeline, call = build(family)
    expected, place = copy.deepcopy(pipeline), "unet" if family == "sd" else "transformer"
    with rcdm.seeded_torch(0):
        patches = patches_for(network_of(pipeline))
    tensors = lora_tensors({f"{place}.{name}": x for name, x in patches.items()}, bias)
    assert bias == any(name.endswith("bias") for name in tensors)
    write_safetensors(Path("lora.safetensors"), tensors, METADATA, tensors.items())
    before = made(pipeline, call)
    pipeline.load_lora_weights("lora.safetensors")
    folded(network_of(expected), patches, bias)
    assert off(made(pipeline, call), made(expected, call)) < 1e-3 * off(before, made(expected, call))


def test_a_size_is_never_exceeded():
    with rcdm.seeded_torch(0):
        patches = patches_for(build("flux")[0].transformer)
    whole = safetensors_size(lora_tensors(patches, True), METADATA)
    assert whole - 3000 < safetensors_size(lora_tensors(patches, True, whole - 2000), METADATA) <= whole - 2000
    with pytest.raises(rcdm.BadInput, match="raise --size"):
        lora_tensors(patches, True, 1000)


@pytest.mark.slow
def test_it_is_as_good_as_the_attached_repair_and_works_beside_a_style():
    healthy, call = sd3_pipeline()
    degraded = coarsened(healthy)
    repair = rcdm.repair(degraded, healthy, calls=[call], **QUICK)
    lora = rcdm.repair(degraded, healthy, calls=[call], format="lora", **QUICK)
    assert abs(lora.psnr[1] - repair.psnr[1]) < 0.5 and lora.psnr[1] > lora.psnr[0] + 6
    assert f"{lora.psnr[1]:.1f} dB" in str(lora)
    with pipelines.attach(degraded, repair=repair):
        attached = made(degraded, call)
    unrepaired = copy.deepcopy(degraded)
    assert off(made(loaded(lora, degraded), call), attached) < 1e-4
    header = safetensors_header(Path("repair.safetensors"))
    assert header.pop("__metadata__") == {"format": "pt"} and all(".lora_" in name for name in header)
    for pipeline in (healthy, degraded, unrepaired):
        pipeline.transformer.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_v"]), "style")
        with rcdm.seeded_torch(0):
            for x in (x for name, x in pipeline.transformer.named_parameters() if ".style." in name):
                x.data = torch.randn(x.shape) / 8
    degraded.set_adapters(["repair", "style"])
    assert off(made(degraded, call), made(healthy, call)) < off(made(unrepaired, call), made(healthy, call)) / 2


def in_gguf(healthy):
    """Its norms and biases are rounded to float16 too."""
    original = Original(healthy.transformer)
    GGUF().write(Path("small.gguf"), original, rounded(GGUF(), original, ["Q4_0"]))
    healthy.transformer.save_config("config")
    config = d.GGUFQuantizationConfig(compute_dtype=torch.float32)
    return d.SD3Transformer2DModel.from_single_file("small.gguf", config="config", quantization_config=config)


def in_nf4(healthy):
    network = copy.deepcopy(healthy.transformer)
    LIBRARIES["nf4"](network)
    return network


@pytest.mark.slow
@pytest.mark.parametrize("quantised", [in_gguf, in_nf4])
def test_it_loads_on_quantised_layers(quantised):
    (healthy, call), (degraded, _) = sd3_pipeline(), sd3_pipeline()
    degraded.transformer, right = quantised(healthy), made(healthy, call)
    before = off(made(degraded, call), right)
    lora = rcdm.repair(degraded, healthy, calls=[call], format="lora", **QUICK)
    assert off(made(loaded(lora, degraded), call), right) < before / 3


@pytest.mark.slow
@pytest.mark.parametrize(("family", "places"), [("ddim", ["unet"]), ("wan_pair", ["transformer", "transformer_2"])])
def test_its_lines_load_it_where_load_lora_weights_is_not_enough(family, places):
    healthy, call = build(family)
    degraded, right = coarsened(healthy, *places), made(healthy, call)
    before = off(made(degraded, call), right)
    lora = rcdm.repair(degraded, healthy, calls=[call], format="lora", **QUICK)
    assert off(made(loaded(lora, degraded), call), right) < before / 20


@pytest.mark.slow
def test_the_command_writes_one_without_biases(cli):
    healthy, _ = build("worded")
    healthy.save_pretrained("healthy"), coarsened(healthy).save_pretrained("degraded")
    sources = ["degraded", "--healthy", "healthy", "--set", "predictor.steps=2", "--samples", 4, "--steps", 0]
    assert "end in .safetensors" in cli("repair", *sources, "--format", "lora", "--out", "mine.lora", status=2)
    said = cli("repair", *sources, "--format", "lora", "--no-bias", "--out", "mine.safetensors")
    assert "load_lora_weights('mine.safetensors'" in said
    assert not any("bias" in name for name in load_file("mine.safetensors"))
    assert str(Path.cwd()) not in json.dumps(safetensors_header(Path("mine.safetensors")))


def a_signature(healthy, degraded, call):
    return pipelines.record(healthy, calls=[call])


def a_scheduler(healthy, degraded, call):
    degraded.scheduler = d.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, max_shift=3.0)


def a_norm(healthy, degraded, call):
    degraded.transformer.transformer_blocks[0].attn.norm_q.weight.data *= 30
    degraded.transformer.proj_out.weight.data *= 1.001


def an_offset(healthy, degraded, call):
    add_bias(degraded.transformer)


def nothing(healthy, degraded, call):
    pass


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (a_signature, "a signature has none"),
        (a_scheduler, "cannot mend a scheduler"),
        (a_norm, r"norm_q\), and reaches .* dB where a LoRA"),
        (an_offset, "cannot hold the repair of this fault"),
        (nothing, "is healthy"),
    ],
)
def test_what_a_lora_cannot_hold_is_refused_with_the_reason(fault, said):
    healthy, call = build("flux")
    degraded = copy.deepcopy(healthy)
    with pytest.raises(rcdm.BadInput, match=said):
        rcdm.repair(degraded, fault(healthy, degraded, call) or healthy, calls=[call], format="lora", **QUICK)
