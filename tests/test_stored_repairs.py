"""Repairs that the release of format 2 wrote, with the samples that it made from them."""

import pytest
import torch
from attrs import evolve
from helpers import ROOT, fault, psnr
from safetensors.torch import load_file
from tiny_pipelines import add_bias, made, off

import rcdm
from rcdm import pipelines

pytestmark = pytest.mark.filterwarnings("ignore:::diffusers")

FOLDER = ROOT / "tests/fixtures/format2/repairs"
EXPECTED = load_file(FOLDER / "expected.safetensors")
PROMPTS = {name: EXPECTED[name] for name in ("prompt_embeds", "negative_prompt_embeds")}
CALL = PROMPTS | {"num_inference_steps": 3, "height": 8, "width": 8}

MODELS = {
    "settings": (["inputs", "affine"], lambda: [fault("timestep-offset"), fault("fixed", delta=0.2)]),
    "cache": (["cache"], lambda: [fault("step-cache", interval=3)]),
    "noise": (["inputs", "affine", "refiner"], lambda: [fault("random", std=0.5)]),
    "low-rank": (["low-rank"], lambda: [fault("quantize", bits=4)]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_models_repair_gives_the_samples_that_it_gave(mnist, name):
    parts, errors = MODELS[name]
    model = evolve(mnist, process=evolve(mnist.process, schedule="cosine")) if name == "settings" else mnist
    repair = rcdm.Repair.load(FOLDER / f"{name}.safetensors")
    assert [fitted.part.name for fitted in repair.parts] == parts
    repair.save("again.safetensors")
    assert psnr(rcdm.sample(model, 2, error=errors(), repair="again.safetensors").samples, EXPECTED[name]) > 55
    with pytest.raises(rcdm.BadInput, match="another network"):
        rcdm.sample(mnist, 1, repair=repair)


def stored_pipeline(fault=None):
    pipeline = pipelines.Repository(ROOT / "tests/fixtures/format1/prompted-pipeline").pipeline()
    pipeline.set_progress_bar_config(disable=True)
    unet = pipeline.unet.requires_grad_(False)
    if fault == "bias":
        add_bias(unet)
    elif fault == "layers":
        for layer in (unet.conv_in, unet.time_embedding.linear_1):
            layer.weight.copy_((8 * layer.weight).round() / 8)
        unet.conv_norm_out.weight.mul_(1.25)
        pipeline.scheduler = pipeline.scheduler.from_config(pipeline.scheduler.config, timestep_spacing="trailing")
    return pipeline


def holds_a_prompt(path):
    stored = [x.float() for x in load_file(path).values()]
    return any(x.shape == y.shape and torch.allclose(x, y, atol=0.05) for x in stored for y in PROMPTS.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["layers", "bias"])
def test_a_pipelines_repair_still_serves_and_is_saved_again_without_its_request(name):
    pipeline, original = stored_pipeline(name), FOLDER / f"{name}.safetensors"
    with pipelines.attach(pipeline, repair=original) as attached:
        attached.repair.save("beside its network.safetensors")
    rcdm.Repair.load(original).save("alone.safetensors")
    trajectory = [canary.x for canary in rcdm.Repair.load(original).canaries]
    for path in (original, "beside its network.safetensors", "alone.safetensors"):
        assert holds_a_prompt(path) == (path == original)
        assert any(torch.equal(x, y) for x in load_file(path).values() for y in trajectory) == (path == original)
        with pipelines.attach(pipeline, repair=path) as attached:
            assert off(made(pipeline, CALL), EXPECTED[name]) < 1e-4
            assert not attached.check().faulty
        with pytest.raises(rcdm.BadInput, match="another network"):
            pipelines.attach(stored_pipeline(), repair=path)
