import copy
import json

import diffusers
import numpy as np
import pytest
import torch
from attrs import evolve
from helpers import Custom, fault
from PIL import Image
from scipy import ndimage

import rcdm
from rcdm.diagnosis.mixups import find_mixups
from rcdm.diagnosis.pairs import Pairs
from rcdm.diagnosis.probing import observe
from rcdm.sampling.injection import Faulty


def kinds(found):
    return [symptom.kind for symptom in found.symptoms]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error", "kind", "size"),
    [
        (fault("fixed", delta=-0.05), "fixed", -0.05),
        (fault("gain", factor=1.2), "gain", 1.2),
        (fault("pattern", std=0.2), "pattern", 0.2),
        (fault("input-offset", delta=0.2), "input-offset", 0.2),
        (fault("input-scale", factor=1.1), "input-scale", 1.1),
        (fault("drift", amplitude=0.2, frequency=3), "drift", 0.2),
        (fault("random", std=0.2), "noise", 0.2),
        (fault("input-noise"), "noise", None),
        (fault("condition-noise"), "condition-noise", None),
        (fault("quantize"), "weights", None),
        (fault("quantize", bits=8), "weights", None),
        (fault("step-cache"), "cache", None),
        (fault("label-flip", rate=0.5), "labels", None),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_each_fault_is_named_and_measured(mnist, error, kind, size):
    found = rcdm.diagnose(mnist, error)
    assert kinds(found) == [kind]
    assert size is None or found.symptoms[0].size == pytest.approx(size, rel=0.1)
    assert found.controller == (None if kind == "labels" else "auto")
    assert found.psnr < 60


@pytest.mark.slow
@pytest.mark.parametrize("mixup", ["timestep-scale", "schedule", "input-offset"])
def test_a_mixup_is_found_under_quantisation_and_is_ruled_out_in_far_fewer_calls(mnist, mixup):
    def searched(*errors):
        faulty = Faulty(mnist, [fault("quantize", bits=6), *errors])
        observations = observe(faulty.program(), mnist.signature, slice(1))
        before = faulty.evaluations
        return bool(find_mixups(faulty.program().ask, observations).changes), faulty.evaluations - before

    (found, rows), (imagined, fewer) = searched(fault(mixup)), searched()
    assert (found, imagined) == (True, False)
    assert fewer < rows / 2


def test_a_large_rough_error_is_not_taken_for_a_wrong_prediction_type(oracle):
    rough = Faulty(oracle, [Custom(answer=lambda network, query: network(query) + (50 * query.x).sin())]).program()
    assert not find_mixups(rough.ask, observe(rough, rcdm.record_signature(oracle), slice(1))).changes


def test_the_steps_and_the_branch_are_found(mnist):
    (symptom,) = rcdm.diagnose(mnist, fault("fixed", window=[0.2, 0.6], branch="unconditional")).symptoms
    assert (symptom.times, symptom.branch) == ((0.2, 0.6), "unconditional")


@pytest.mark.parametrize("seed", range(3))
def test_one_wrong_label_in_ten_is_not_healthy(mnist, seed):
    assert rcdm.diagnose(mnist, fault("label-flip", rate=0.1), seed).faulty


def test_a_colour_cast_is_named():
    cast = torch.tensor([0.02, -0.03, 0.01])[:, None, None]
    error = Custom(answer=lambda network, query: network(query) + cast)
    assert kinds(rcdm.diagnose(rcdm.load("builtin:cifar10-uvit"), error)) == ["cast"]


def test_an_overflow_on_one_branch_is_not_a_wrong_label(mnist):
    def overflowing(network, query):
        return torch.where(query.conditional(query.x), torch.nan, network(query))

    (symptom,) = rcdm.diagnose(mnist, Custom(answer=overflowing)).symptoms
    assert (symptom.kind, symptom.branch) == ("overflow", "conditional")


@pytest.mark.slow
def test_a_fault_of_no_known_kind_is_not_guessed_at(mnist):
    found = rcdm.diagnose(mnist, Custom(answer=lambda network, query: network(query).clamp(-1.5, 1.5)))
    assert kinds(found) == ["unknown"]
    assert "I cannot tell what kind" in str(found)


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_layer_is_ranked_first_among_slightly_quantised_ones(mnist, seed):
    healthy, module = evolve(mnist, signature=None), fault("quantize", bits=8).weights(mnist.module)
    layers = [name for name, layer in module.named_modules() if isinstance(layer, torch.nn.Conv2d)]
    name = np.random.default_rng(seed).choice(layers)
    weight = module.get_submodule(name).weight
    weight += 0.5 * weight.std() * rcdm.Noise.seeded(seed, len(weight)).normal(weight.shape[1:])
    found = rcdm.diagnose(evolve(healthy, module=module), healthy=healthy)
    assert next(iter(found.layers)) == found.keep[0] == name
    assert sum(found.layers.values()) == pytest.approx(1)
    assert found.psnr_if_kept > found.psnr + 3


def test_a_healthy_copy_has_no_layers_to_blame(mnist):
    found = rcdm.diagnose(evolve(mnist, module=copy.deepcopy(mnist.module)), healthy=mnist)
    assert (found.faulty, found.layers, found.psnr, found.ssim) == (False, {}, 100, pytest.approx(1))


def test_ssim_agrees_with_a_direct_computation():
    a, b = np.random.default_rng(0).integers(0, 256, (2, 20, 20)) // np.array([1, 2])[:, None, None]
    b = (a + b) // 2

    def local(x):
        return ndimage.gaussian_filter(x.astype(float), 1.5, radius=5)[5:-5, 5:-5]

    c1, c2, u, v = 2.55**2, 7.65**2, local(a), local(b)
    spreads = local(a * a) - u * u + local(b * b) - v * v
    expected = ((2 * u * v + c1) * (2 * (local(a * b) - u * v) + c2) / (u * u + v * v + c1) / (spreads + c2)).mean()
    assert Pairs(*([torch.tensor(x, dtype=torch.uint8)[None]] for x in (a, b))).ssim == pytest.approx(expected)


def test_without_a_signature_it_says_what_it_cannot_see(mnist):
    blind = evolve(mnist, signature=None)
    assert rcdm.diagnose(blind, fault("fixed")).symptoms[0].size == pytest.approx(0.3, abs=0.002)
    assert "No fault was found" in str(rcdm.diagnose(blind))
    assert "no signature" in str(rcdm.diagnose(blind))


@pytest.mark.slow
def test_the_commands(cli, tmp_path):
    assert "healthy" in cli("diagnose", "builtin:mnist-unet", "--check")
    cli("signature", "builtin:mnist-unet", "--out", "healthy.safetensors", "--probes", 8)
    faulty = ("diagnose", "builtin:mnist-unet", "--signature", "healthy.safetensors", "--set", "error=fixed")
    assert "a fixed error of +0.3 in the output, at every step" in cli(*faulty)
    assert Image.open(tmp_path / "diagnosis.png").width > 500
    said = json.loads(cli(*faulty, "--json", "--check", status=3))
    assert (said["faulty"], said["symptoms"][0]["kind"], said["layers"], said["psnr"] < 20) == (True, "fixed", {}, True)
    assert "no healthy samples" in cli("diagnose", "builtin:mnist-unet", "--signature", "none", "--check", status=2)
    assert "exists" in cli("signature", "builtin:mnist-unet", "--out", "healthy.safetensors", status=2)
    assert "another network" in cli("diagnose", "builtin:cifar10-unet", "--signature", "healthy.safetensors", status=2)


def test_the_command_names_a_layer_as_diffusers_does(cli):
    levels = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
    with rcdm.seeded_torch(0):
        unet = diffusers.UNet2DModel(sample_size=4, layers_per_block=1, **levels)
    pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())
    pipeline.save_pretrained("healthy")
    unet.mid_block.resnets[0].conv2.weight.data *= 0.5
    pipeline.save_pretrained("damaged")
    said = cli("diagnose", "damaged", "--healthy", "healthy", "--json")
    assert json.loads(said[said.index('{"faulty"') :])["layers"] == {"mid_block.resnets.0.conv2": 1.0}
