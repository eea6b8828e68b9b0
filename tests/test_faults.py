"""Each fault against an independent statement of what it does: a formula, a library, or a network built wrong."""

import copy
import math

import diffusers
import numpy as np
import pytest
import tiny_pipelines
import torch
from attrs import evolve
from helpers import fault, final, mixture, query
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

import rcdm
from rcdm import testing
from rcdm.pipelines.calling.model import model_of
from rcdm.registry import get_process, get_sampler
from rcdm.sampling.injection import Faulty
from rcdm_plugins.errors import COMPONENTS


def excess(model, errors, asked, ids=None):
    return Faulty(model, errors).network(ids)(asked) - model.network()(asked)


def test_output_faults_have_their_stated_form(oracle):
    asked = query(oracle, count=64)
    assert (excess(oracle, fault("fixed", delta=-0.3), asked) + 0.3).abs().max() < 1e-5
    assert (excess(oracle, fault("drift"), asked) - 0.3 * math.sin(500 / 150)).abs().max() < 1e-5
    torch.testing.assert_close(excess(oracle, fault("gain"), asked), 0.1 * oracle.network()(asked))
    pattern, noise = (excess(oracle, fault(name), asked) for name in ("pattern", "random"))
    assert pattern.std(0).max() < 1e-5
    assert [pattern.std(), noise.std(0).mean()] == pytest.approx([0.1, 0.1], rel=0.2)


def test_only_noise_is_drawn_for_each_call(oracle):
    asked = query(oracle)
    for name in ("pattern", "label-flip", "random", "input-noise", "condition-noise"):
        network = Faulty(oracle, fault(name)).network(torch.arange(8))
        assert torch.equal(network(asked), network(asked)) == (name in ("pattern", "label-flip"))


def test_faults_stack_with_the_first_innermost(oracle):
    asked, healthy = query(oracle), oracle.network()
    stack = [fault("input-offset", delta=0.2), fault("fixed", delta=1), fault("gain", factor=2)]
    torch.testing.assert_close(Faulty(oracle, stack).network()(asked), 2 * (healthy(asked.at(asked.x + 0.2)) + 1))


def test_branch_and_window(oracle):
    error = fault("fixed", delta=1, branch="unconditional", window=[0.4, 0.6])
    assert excess(oracle, error, query(oracle).paired()).flatten(1).mean(1).round().tolist() == [0] * 8 + [1] * 8
    assert not excess(oracle, error, query(oracle, t=0.7).paired()).any()


def test_label_flip_hits_its_share_of_samples(oracle):
    hit = excess(oracle, fault("label-flip", rate=0.3), query(oracle, count=2000)).flatten(1).any(1)
    assert hit.float().mean() == pytest.approx(0.3, abs=0.03)


class Chain(nn.Module):
    """Four linear layers, which add their outputs to a stream as a transformer's do."""

    def __init__(self):
        super().__init__()
        with rcdm.seeded_torch(0):
            self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(4))

    def forward(self, x, t, y):
        h = x.flatten(1) + t[:, None] + y[:, :1]
        for layer in self.layers:
            h = h + layer(h)
        return h.view_as(x)


def wrapped(module, call=lambda module, x, t, y: module(x, t, y), shape=(4, 4, 4), classes="abc", **process):
    return rcdm.Model.wrap(module.requires_grad_(False), call, get_process("gaussian", **process), shape, classes)


CHAIN = Chain().requires_grad_(False)
WEIGHT = CHAIN.layers[0].weight


def changed(name, **options):
    return fault(name, **options).weights(CHAIN).layers[0].weight


def answer(model, error, asked):
    return Faulty(model, error).network()(asked)


@pytest.mark.parametrize("name", COMPONENTS)
def test_every_fault_keeps_the_contract(name):
    options = {"quantize-activations": {"bits": 14}, "low-precision": {"format": "fp16"}}.get(name, {})
    testing.check(fault(name, **options), mixture(shape=[3, 4, 4]))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ours", "unet", "transformer"])
def test_every_fault_harms_a_real_network_and_leaves_it_as_it_was(kind, mnist):
    with rcdm.seeded_torch(0):
        if kind == "unet":
            blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
            module = diffusers.UNet2DModel(
                8, 4, 4, block_out_channels=[8], norm_num_groups=2, num_class_embeds=3, **blocks
            )
        else:
            module = diffusers.DiTTransformer2DModel(2, 4, 4, 4, 2, sample_size=8, num_embeds_ada_norm=3)
    other = wrapped(module, lambda module, x, t, y: module(x, 1000 * t, y.argmax(1)).sample, (4, 8, 8))
    model, sampler = mnist if kind == "ours" else other, get_sampler("ddim", steps=2)
    clean = final(model, 2, sampler=sampler)
    for name in COMPONENTS.keys() - {"none", "label-flip", "channel-order" if kind == "ours" else "condition-noise"}:
        faulty = final(model, 2, sampler=sampler, error=fault(name))
        assert faulty.isfinite().all(), name
        assert not torch.equal(faulty, clean), name
    assert torch.equal(final(model, 2, sampler=sampler), clean)


@pytest.mark.slow
def test_faults_work_on_a_whole_pipeline():
    pipeline, call = tiny_pipelines.build("worded")
    call = {key: value for key, value in call.items() if key != "prompt"}
    model, sampler = model_of(pipeline, ["a cat", "a dog"], call), get_sampler("ddim", steps=2)
    clean = final(model, 2, sampler=sampler)
    for name in ("condition-noise", "feature-cache", "step-cache", "schedule", "channel-order", "low-precision"):
        assert not torch.allclose(final(model, 2, sampler=sampler, error=fault(name)), clean, atol=1e-3), name
    swapped = final(model_of(pipeline, ["a dog", "a cat"], call), 2, sampler=sampler)
    assert not torch.allclose(swapped, clean, atol=1e-3)
    torch.testing.assert_close(final(model, 2, sampler=sampler, error=fault("label-flip", rate=1)), swapped)


def test_quantize_agrees_with_torch():
    scales, zeros = WEIGHT.abs().amax(1) / 3, torch.zeros(64, dtype=torch.int32)
    expected = torch.fake_quantize_per_channel_affine(WEIGHT, scales, zeros, 0, -3, 3)
    torch.testing.assert_close(changed("quantize", bits=3), expected)


def test_pruning_agrees_with_torch():
    single, whole = (copy.deepcopy(CHAIN.layers[0]) for _ in range(2))
    assert torch.equal(changed("prune"), prune.l1_unstructured(single, "weight", 0.3).weight)
    assert torch.equal(changed("prune", structure="channels"), prune.ln_structured(whole, "weight", 0.3, 2, 0).weight)
    left = changed("prune", structure="groups", sparsity=0.5).abs().view(-1, 4).sort().values
    assert torch.equal(left, WEIGHT.abs().view(-1, 4).sort().values * torch.tensor([0, 0, 1, 1]))


def test_weight_noise_is_relative_and_follows_its_seed():
    noise = changed("weight-noise", std=0.2) - WEIGHT
    assert noise.std() == pytest.approx(0.2 / math.sqrt(3 * 64), rel=0.05)  # torch starts from U(±1/√64)
    assert not torch.equal(changed("weight-noise", seed=1), changed("weight-noise"))


@pytest.mark.parametrize(("stored", "bits"), [("fp32", 32), ("fp16", 16), ("int8", 8)])
def test_a_flip_changes_one_bit_of_its_share_of_weights(stored, bits):
    def words(x):
        if stored == "int8":
            return (127 * x / WEIGHT.abs().amax(1, keepdim=True)).round().numpy().astype(np.int8).view(np.uint8)
        return x.numpy().astype(f"f{bits // 8}").view(f"u{bits // 8}")

    flipped = changed("bit-flip", rate=0.25, format=stored)
    hit = (flipped != WEIGHT).numpy()
    assert hit.mean() == pytest.approx(0.25, abs=0.02)
    assert set((words(flipped) ^ words(WEIGHT))[hit].tolist()) == {2**bit for bit in range(bits)}


@pytest.mark.parametrize(
    ("layer", "hit"),
    [("layers.1", [1]), ("3", [3]), (["layers.0", "*.2"], [0, 2]), ("layers", [0, 1, 2, 3]), (None, [2])],
)
def test_damage_hits_the_named_layers_only(layer, hit):
    damaged = fault("damage", layer=layer, factor=0.25).weights(CHAIN)
    for index, (ours, healthy) in enumerate(zip(damaged.layers, CHAIN.layers, strict=True)):
        assert torch.equal(ours.weight, healthy.weight / (4 if index in hit else 1))
        assert torch.equal(ours.bias, healthy.bias)


def test_activations_are_rounded_for_each_token():
    layer = nn.Linear(4, 4, bias=False)
    nn.init.eye_(layer.weight)
    x = torch.tensor([[[0, 1.4, 1.6, 3], [-30, -16, -14, 0]]], requires_grad=True)
    rounded = fault("quantize-activations", bits=2).weights(layer)(x)
    assert rounded.tolist() == [[[0, 1, 2, 3], [-30, -20, -10, 0]]]
    assert torch.autograd.grad(rounded.sum(), x)[0].eq(1).all()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("bf16", torch.bfloat16), ("fp16", torch.float16), ("fp8", torch.float8_e4m3fn), ("fp8-e5m2", torch.float8_e5m2)],
)
def test_low_precision_agrees_with_torchs_casts(name, dtype):
    def cast(x):
        return x.to(dtype).float()

    layer, x = CHAIN.layers[0], rcdm.Noise.seeded(0, 9).normal((64,)) * torch.logspace(-6, 2, 9)[:, None]
    expected = cast(F.linear(cast(x), cast(layer.weight), cast(layer.bias)))
    assert torch.equal(fault("low-precision", format=name).weights(layer)(x), expected)
    assert fault("low-precision", format=name).weights(layer)(1e4 * x).isfinite().all() == (name in ("bf16", "fp8"))


def test_the_step_cache_repeats_each_branchs_own_output():
    model = wrapped(CHAIN, target="epsilon")
    healthy, network = model.network(), Faulty(model, fault("step-cache", interval=3)).network(torch.arange(8))
    for t, source in zip((1, 0.8, 0.6, 0.4, 0.2, 0.9), (1, 1, 1, 0.4, 0.4, 0.9), strict=True):
        assert torch.equal(network(query(model, t)), healthy(query(model, source)))
        assert torch.equal(network(query(model, t).unconditional()), healthy(query(model, source).unconditional()))


@pytest.mark.parametrize("options", [{}, {"layer": ["layers.1", "layers.2"]}])
def test_the_feature_cache_reuses_the_middle_layers_of_its_own_batch(options):
    model, (first, second, third, last) = wrapped(CHAIN, target="epsilon"), CHAIN.layers
    faulty = Faulty(model, fault("feature-cache", **options))
    network, another = faulty.network(torch.arange(8)), faulty.network(torch.arange(8))
    fresh, stale = query(model, 0.9), query(model, 0.7)
    assert torch.equal(network(fresh), model.network()(fresh))
    another(query(model, 0.8))
    old, h = (asked.x.flatten(1) + asked.t + asked.y[:, :1] for asked in (fresh, stale))
    old = old + first(old)
    h = h + first(h) + second(old) + third(old + second(old))
    torch.testing.assert_close(network(stale).flatten(1), h + last(h))
    assert torch.equal(network(query(model, 0.5)), model.network()(query(model, 0.5)))


BGR = [3, 2, 1, 0]


@pytest.mark.parametrize(
    ("error", "miswired"),
    [
        (fault("timestep-scale"), lambda net, x, t, y: net(x, 0.8 * t, y)),
        (fault("timestep-offset", delta=-0.1), lambda net, x, t, y: net(x, t - 0.1, y)),
        (fault("timestep-offset", delta=0.7), lambda net, x, t, y: net(x, t / t, y)),
        (fault("input-scale", factor=2), lambda net, x, t, y: net(2 * x, t, y)),
        (fault("channel-order"), lambda net, x, t, y: net(x[:, BGR], t, y)[:, BGR]),
        (fault("channel-order", order=[1, 2, 3, 0]), lambda net, x, t, y: net(x.roll(-1, 1), t, y).roll(1, 1)),
        (fault("channel-order", side="input"), lambda net, x, t, y: net(x[:, BGR], t, y)),
        (fault("channel-order", side="output"), lambda net, x, t, y: net(x, t, y)[:, BGR]),
        (fault("class-order"), lambda net, x, t, y: net(x, t, y.roll(1, 1))),
        (fault("class-order", order="reversed"), lambda net, x, t, y: net(x, t, y.flip(1))),
    ],
    ids=lambda x: getattr(x, "label", ""),
)
@pytest.mark.parametrize("process", [{"target": "v"}, {"target": "flow", "schedule": "rectified-flow"}])
def test_a_mixed_up_setting_is_a_network_that_is_wired_wrong(error, miswired, process):
    model = wrapped(CHAIN, **process)
    asked = query(model).paired()
    torch.testing.assert_close(answer(model, error, asked), wrapped(CHAIN, miswired, **process).network()(asked))


@pytest.mark.parametrize(("target", "read_as"), [("v", "epsilon"), ("epsilon", "v"), ("v", "x0")])
def test_a_wrong_prediction_type_is_a_process_that_is_set_wrong(target, read_as):
    model, error = wrapped(CHAIN, target=target), fault("prediction-type", read_as=read_as)
    expected = wrapped(CHAIN, target=read_as).network()(query(model))
    torch.testing.assert_close(answer(model, error, query(model)), expected, atol=1e-4, rtol=1e-4)


def test_a_wrong_schedule_gives_the_timestep_of_diffusers_other_table():
    model = wrapped(CHAIN, lambda net, x, t, y: t.view(-1, 1, 1, 1).expand_as(x), target="epsilon")
    own, other = (diffusers.DDPMScheduler(beta_schedule=x).alphas_cumprod for x in ("linear", "squaredcos_cap_v2"))
    for k in (99, 499):
        told = answer(model, fault("schedule"), query(model, (k + 1) / 1000)).mean()
        assert 1000 * float(told) - 1 == pytest.approx(int((other - own[k]).abs().argmin()), abs=0.6)


@pytest.fixture
def prompted():
    """Three prompts, of an embedding and a mask each. The network answers with what it was told."""
    noise = rcdm.Noise.seeded(0, 3)
    tree = {"words": 5 * noise.normal((4, 15)), "mask": torch.ones(3, 4, 1).cumsum(0)}
    prompts = rcdm.Condition(tree, rcdm.toolkit.map_tensors(torch.zeros_like, tree), torch.ones(3, dtype=torch.bool))
    model = wrapped(CHAIN, lambda net, x, t, y: torch.cat(list(y.tree.values()), 2), (4, 16), target="epsilon")
    model = evolve(model, conditions=prompts)
    labels = torch.arange(1200) % 4 - 1
    return model, rcdm.Query(model.process, torch.zeros(1200, 4, 16), 0.5, model.condition(labels)), labels


def test_noise_on_a_prompt_is_relative_and_spares_masks_and_the_empty_prompt(prompted):
    model, asked, labels = prompted
    noise = excess(model, fault("condition-noise", std=0.1), asked)
    assert noise[labels >= 0, :, :15].std() == pytest.approx(0.5, rel=0.15)
    assert not noise[labels < 0].any()
    assert not noise[..., 15].any()


def test_prompts_are_exchanged_as_classes_are(prompted):
    model, asked, labels = prompted

    def told(error):
        found = answer(model, error, asked)
        given = found[:, 0, 15].long() - 1
        assert torch.equal(found, model.network()(asked.given(model.condition(given))))
        return given

    assert told(fault("class-order"))[:4].tolist() == [-1, 1, 2, 0]
    flipped = told(fault("label-flip", rate=0.3)) != labels
    assert flipped[labels >= 0].float().mean() == pytest.approx(0.3, abs=0.04)
    assert not flipped[labels < 0].any()


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (fault("damage", layer="layer.1"), "did you mean 'module.layers.1'"),
        (fault("channel-order", order=[0, 1]), "each of the channels"),
        (fault("class-order", order="as-text"), "another order"),
        (fault("prediction-type", read_as="v"), "no fault"),
    ],
)
def test_a_fault_that_cannot_be_is_refused(error, words):
    with pytest.raises(rcdm.BadInput, match=words):
        error.check(wrapped(CHAIN))
