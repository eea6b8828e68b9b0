"""A served repair is checked against its network, lasts while the weights do, and holds nothing of any request."""

import copy
import functools
import gc
from contextlib import closing
from types import SimpleNamespace

import diffusers as d
import pytest
import torch
from helpers import control, fault
from peft import LoraConfig
from pretend_gpu import PLACEMENTS, on_device, place, pretend_gpu
from safetensors.torch import load_file
from tiny_pipelines import add_bias, build, counter, made, network_of, off
from torch import nn

import rcdm
from rcdm import pipelines
from rcdm.core.sketch import Sketch
from rcdm.parts import Inside, Patch
from rcdm.sampling.recording import record
from rcdm.toolkit import leaves
from rcdm_plugins.repairs.patching import Patched

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:::diffusers", "ignore:::peft", "error::rcdm.NetworkChanged"),
]


NOISE = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(1))


def coarsen(network, levels=3, names=("",)):
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Linear) and name.endswith(names):
            step = layer.weight.abs().amax(1, keepdim=True) / levels
            layer.weight.data = (layer.weight / step).round() * step


def pair(family="sd3", levels=3, names=("",)):
    (healthy, call), (degraded, _) = build(family), build(family)
    for network in pipelines.networks_of(degraded).values():
        coarsen(network, levels, names)
    return healthy, degraded, call


@functools.cache
def repair_of(*damage):
    healthy, degraded, call = pair(*damage)
    return rcdm.repair(degraded, healthy, [call], steps=0, samples=4)


def signature_of(pipeline, call):
    return record(pipelines.program_of(pipeline, [call]), 4, 4)


def biased(family):
    """A pipeline with a fixed error, its request, its healthy samples and its repair."""
    pipeline, call = build(family)
    clean, signature = made(pipeline, call), signature_of(pipeline, call)
    add_bias(network_of(pipeline))
    return pipeline, call, clean, rcdm.repair(pipeline, signature)


def gap(healthy, degraded, call):
    return off(made(degraded, call, 5), made(healthy, call, 5))


# Checked before the first request


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fixed", "gain", "step-cache"])
def test_a_repair_for_a_fault_outside_the_weights_is_refused_by_the_healthy_network(oracle, name):
    repair = rcdm.repair(oracle, error=fault(name), steps=0)
    assert repair.changes
    rcdm.sample(oracle, 1, error=fault(name), repair=repair)
    with pytest.raises(rcdm.BadInput, match="another network"):
        rcdm.sample(oracle, 1, repair=repair)


def test_a_recipe_refuses_a_repair_for_a_fault_that_is_not_there(oracle):
    rcdm.repair(oracle, error=fault("fixed", delta=0.01)).save("repair.safetensors")
    with pytest.raises(rcdm.BadInput, match="has ended"):
        rcdm.sample(oracle, 1, controller=control("repair", path="repair.safetensors"))


def test_attach_refuses_it_too_and_leaves_no_trace():
    healthy, repair = build("sd3")[0], biased("sd3")[-1]
    with pytest.raises(rcdm.BadInput, match="has ended"):
        pipelines.attach(healthy, repair=repair)
    assert (type(healthy), type(healthy.transformer)) == (d.StableDiffusion3Pipeline, d.SD3Transformer2DModel)


@pytest.mark.slow
def test_a_caches_repair_is_never_applied_to_a_pipeline_without_the_cache():
    (pipeline, call), news = build("wan"), []
    call |= {"num_inference_steps": 6, "output_type": "latent"}
    clean, signature = made(pipeline, call), pipelines.record(pipeline, **call)
    pipeline.transformer.enable_cache(d.FirstBlockCacheConfig(threshold=10))
    cached, repair = made(pipeline, call), rcdm.repair(pipeline, signature)
    with pipelines.attach(pipeline, repair=repair, on_change=news.append) as attached:
        assert off(made(pipeline, call), clean) < off(cached, clean)
        pipeline.transformer.disable_cache()
        assert torch.equal(made(pipeline, call), clean)
        assert "has none" in str(attached.check())
    assert len(news) == 1


# A repair for weights lasts while those weights do


def add_lora(network, name="style", targets=("to_q", "to_v"), size=0.3):
    network.add_adapter(LoraConfig(r=2, lora_alpha=2, target_modules=list(targets)), name)
    seeded = torch.Generator().manual_seed(len(name))
    for key, weight in network.named_parameters():
        if f".{name}." in key:
            weight.data = size * torch.randn(weight.shape, generator=seeded)


LIFE_OF_AN_ADAPTER = [
    add_lora,
    lambda network: network.set_adapters("style", 0.5),
    lambda network: add_lora(network, "other", ("to_k", "proj_out", "to_out.0")),
    lambda network: network.fuse_lora(),
    lambda network: network.unfuse_lora(),
    lambda network: network.fuse_lora(),
    lambda network: network.unload_lora(),
]


@pytest.mark.slow
def test_a_repair_lasts_while_adapters_are_loaded_scaled_swapped_fused_and_unloaded():
    (healthy, degraded, call), late = pair(), pair()[1]
    with pipelines.attach(degraded, repair=repair_of()) as attached:
        for change in LIFE_OF_AN_ADAPTER:
            before = made(healthy, call, 5)
            for pipeline in (healthy, degraded, late):
                change(pipeline.transformer)
            assert change is not add_lora or off(made(healthy, call, 5), before) > 1e-3
            assert gap(healthy, degraded, call) < 0.02 * gap(healthy, late, call)
            assert not attached.check().faulty
            with pipelines.attach(late, repair=repair_of()):
                assert gap(healthy, late, call) < 1e-3
            with pytest.raises(rcdm.BadInput, match="another network"):
                pipelines.attach(healthy, repair=repair_of())


@pytest.mark.parametrize("levels", [1, 2, 7, 127])
def test_a_network_that_is_quantised_otherwise_is_refused(levels):
    with pytest.raises(rcdm.BadInput, match="another network"):
        pipelines.attach(pair("sd3", levels)[1], repair=repair_of())


def test_a_network_with_one_layer_left_healthy_is_refused():
    healthy, degraded, _ = pair()
    degraded.transformer.proj_out = healthy.transformer.proj_out
    with pytest.raises(rcdm.BadInput, match=r"proj_out\.weight is the healthy network's"):
        pipelines.attach(degraded, repair=repair_of())


@pytest.mark.slow
def test_a_repair_that_was_fitted_from_fp32_serves_weights_that_were_quantised_from_bf16():
    healthy, call = build("sd3")
    degraded = copy.deepcopy(healthy)
    coarsen(degraded.transformer.bfloat16().float(), 7)
    assert Sketch.of(pair("sd3", 7)[1].transformer).first_change(degraded.transformer)
    before = gap(healthy, degraded, call)
    with pipelines.attach(degraded, repair=repair_of("sd3", 7)):
        assert gap(healthy, degraded, call) < before / 2


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["weights", "bias"])
def test_a_repair_lasts_under_autocast_and_after_a_cast(damage):
    healthy, degraded, call = pair(levels=1) if damage == "weights" else pair(names=("nothing",))
    if damage == "bias":
        add_bias(degraded.transformer)
    repair = repair_of("sd3", 1) if damage == "weights" else rcdm.repair(degraded, signature_of(healthy, call))
    clean, before = made(healthy, call, 5), gap(healthy, degraded, call)
    with pipelines.attach(degraded, repair=repair) as attached:
        with torch.autocast("cpu", torch.bfloat16):
            assert not attached.check().faulty
            assert off(made(degraded, call, 5), clean) < before / 4
        degraded.to(torch.float16)
        halves = {name: x.half() if torch.is_tensor(x) else x for name, x in call.items()}
        assert not attached.check().faulty
        assert off(made(degraded, halves, latents=NOISE.half()), made(healthy, call, latents=NOISE)) < before / 4


PROJECTIONS = (".to_q", ".to_k", ".to_v")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["sd3", "flux"])
@pytest.mark.parametrize("first", [True, False])
def test_patches_reach_fused_projections(family, first):
    healthy, degraded, call = pair(family, 1, PROJECTIONS)
    before = gap(healthy, degraded, call)
    if first:
        degraded.transformer.fuse_qkv_projections()
    with pipelines.attach(degraded, repair=repair_of(family, 1, PROJECTIONS)) as attached:
        if not first:
            degraded.transformer.fuse_qkv_projections()
        assert gap(healthy, degraded, call) < before / 20
        degraded.transformer.unfuse_qkv_projections()
        assert gap(healthy, degraded, call) < before / 20
        assert not attached.check().faulty


@pytest.mark.slow
def test_damage_in_a_fused_projection_alone_is_repaired():
    (healthy, call), (degraded, _) = build("flux"), build("flux")
    degraded.transformer.fuse_qkv_projections()
    coarsen(degraded.transformer.requires_grad_(False), 1, (".to_qkv",))
    before = gap(healthy, degraded, call)
    with pipelines.attach(degraded, repair=rcdm.repair(degraded, healthy, [call], steps=0, samples=4)):
        assert gap(healthy, degraded, call) < before / 20


def test_terms_that_never_run_are_noticed():
    def reach_past_the_layer():
        part = degraded.transformer.time_text_embed.text_embedder
        part.forward = lambda x: part.linear_2(part.act_1(nn.functional.linear(x, *part.linear_1.parameters())))

    (_, degraded, call), news = pair(), []
    faulty = made(degraded, call)
    with pipelines.attach(degraded, repair=repair_of(), on_change=news.append):
        made(degraded, call)
        reach_past_the_layer()
        assert torch.equal(made(degraded, call), faulty)
    assert len(news) == 1 and "does not call the layer time_text_embed.text_embedder.linear_1" in str(news[0])
    with pytest.raises(rcdm.BadInput, match="never run"):
        pipelines.attach(degraded, repair=repair_of())


def test_other_weights_are_never_served_and_the_repair_comes_back_with_its_own():
    (healthy, degraded, call), news = pair(), []
    own, clean = copy.deepcopy(degraded.transformer.state_dict()), made(healthy, call)
    with pipelines.attach(degraded, repair=repair_of(), on_change=news.append):
        repaired = made(degraded, call)
        degraded.transformer.load_state_dict(healthy.transformer.state_dict())
        assert torch.equal(made(degraded, call), clean)
        degraded.transformer.load_state_dict(own)
        assert torch.equal(made(degraded, call), repaired)
    assert [found.faulty for found in news] == [True, False]
    assert "no longer applied" in str(news[0]) and "applied again" in str(news[1])


def test_a_further_fault_is_reported_and_the_weights_stay_repaired():
    healthy, degraded, call = pair()
    with pipelines.attach(degraded, repair=repair_of()):
        add_bias(healthy.transformer), add_bias(degraded.transformer)
        with pytest.warns(rcdm.NetworkChanged, match="still applied"):
            assert gap(healthy, degraded, call) < 1e-3


@pytest.mark.slow
def test_a_layer_that_is_not_finite_is_restored():
    (healthy, call), (degraded, _) = build("sd3"), build("sd3")
    degraded.transformer.proj_out.weight[3] = torch.nan
    repair = rcdm.repair(degraded, healthy, [call], steps=0, samples=4)
    with pipelines.attach(degraded, repair=repair) as attached:
        assert gap(healthy, degraded, call) < 1e-6
        assert not attached.check().faulty
    with pytest.raises(rcdm.BadInput, match="another network"):
        pipelines.attach(healthy, repair=repair)


@pytest.mark.slow
def test_two_networks_are_served_from_one_file():
    healthy, degraded, call = pair("wan_pair")
    call |= {"output_type": "latent"}
    rcdm.repair(degraded, healthy, [call], steps=0, samples=4).save("repair.safetensors")
    before = gap(healthy, degraded, call)
    with pipelines.attach(degraded, repair="repair.safetensors") as attached:
        assert {name.partition(".")[0] for name in attached.repair.inside.patches} == {"transformer", "transformer_2"}
        assert gap(healthy, degraded, call) < before / 20
    degraded.transformer_2 = healthy.transformer_2
    with pytest.raises(rcdm.BadInput, match="transformer_2"):
        pipelines.attach(degraded, repair="repair.safetensors")


# Devices


@pytest.mark.slow
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_served_repair_waits_and_casts_only_at_its_checks(placement, monkeypatch):
    (healthy, degraded, call), repair = pair(), repair_of()
    clean = made(healthy, call, 5)
    monkeypatch.setattr("rcdm.serving.service.CALLS_BETWEEN_CHECKS", 8)
    monkeypatch.setattr(torch.compiler, "set_stance", None)

    def after_the_first_step(pipeline, step, timestep, tensors):
        if not step:
            gpu.waits.clear()
        return tensors

    with pretend_gpu() as gpu, pipelines.attach(degraded, repair=repair) as attached:
        place(degraded, placement)
        made(degraded, on_device(call))
        made(degraded, on_device(call), callback_on_step_end=after_the_first_step)
        assert not gpu.waits
        calls = counter(degraded.transformer.proj_out)
        assert off(made(degraded, on_device(call), 5).cpu(), clean) < 1e-3
        assert len(calls) > call["num_inference_steps"]
        assert not attached.check().faulty


@pytest.mark.slow
def test_patches_work_in_a_compiled_network():
    (healthy, degraded, call), graphs = pair("sd3", 1, PROJECTIONS), []
    torch.compiler.reset()
    before = gap(healthy, degraded, call)
    degraded.transformer.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True)
    with pipelines.attach(degraded, repair=repair_of("sd3", 1, PROJECTIONS)) as attached:
        assert gap(healthy, degraded, call) < before / 20
        assert not attached.check().faulty
        assert gap(healthy, degraded, call) < before / 20
    assert len(graphs) == 1


@pytest.mark.parametrize("padding_mode", ["zeros", "reflect"])
@pytest.mark.parametrize(("width", "side"), [(4, 4), (180, 4), (180, 16)])
@pytest.mark.parametrize("rank", [0, 2])
def test_a_patch_adds_the_same_however_it_is_served(width, side, rank, padding_mode):
    """A small layer has a patched copy, and a large one is patched at each call or beside it, by its input's size."""
    with rcdm.seeded_torch(0):
        layer, x = nn.Conv2d(width, width, 3, padding=1, padding_mode=padding_mode), torch.randn(1, width, side, side)
        patch = Patch(torch.randn(rank, width, 3, 3), torch.randn(width, rank), torch.randn(width), (1, 1, 1))
    program = SimpleNamespace(module=layer, device=x.device, precision="fp32")
    term = nn.functional.conv2d(x, torch.tensordot(patch.up, patch.down, 1), patch.bias, padding=1)
    with closing(Patched(Inside({"": patch}), program)) as patched:
        assert off(patched.around(layer, x).detach(), layer(x).detach() + term) < 1e-5
    assert type(layer) is nn.Conv2d


# Leaks


def likeness(path, secrets):
    """The highest correlation between a secret and any run of the numbers in a file."""
    found = [0.0]
    for secret in (x.flatten().float() - x.float().mean() for x in secrets):
        for stored in (x.flatten().float() for x in load_file(path).values() if x.numel() >= len(secret)):
            runs = stored.unfold(0, len(secret), 1)
            found.append(float(torch.cosine_similarity(runs - runs.mean(1, keepdim=True), secret[None]).abs().max()))
    return max(found)


def told(pipeline, call):
    """Every tensor with some content that the network is given in a request."""
    given = []

    def note(_, args, kwargs):
        tensors = leaves([args, kwargs])
        given.extend(row for x in tensors if x.ndim > 1 for row in x if row.numel() >= 24 and len(row.unique()) > 8)

    with network_of(pipeline).register_forward_pre_hook(note, with_kwargs=True):
        made(pipeline, call)
    return given


@pytest.mark.slow
@pytest.mark.parametrize("family", ["pix2pix", "zimage"])
def test_a_repair_holds_nothing_that_the_network_was_told(family):
    pipeline, call, clean, repair = biased(family)
    repair.save("repair.safetensors")
    secrets = told(pipeline, call)
    pictures = [x[4:] for x in secrets if family == "pix2pix" and x.ndim == 3 and x[4:].any()]
    assert likeness("repair.safetensors", secrets + pictures) < 0.85
    with pipelines.attach(pipeline, repair="repair.safetensors"):
        assert off(made(pipeline, call), clean) < 0.001


@pytest.mark.slow
@pytest.mark.parametrize("is_the_fault", [True, False])
def test_a_pattern_is_kept_only_if_it_is_the_fault_and_no_likeness_of_the_users_picture(is_the_fault):
    pipeline, call = build("pix2pix")
    call |= {"guidance_scale": 1.0}
    signature = signature_of(pipeline, call)

    def spoiled(_, args, output):
        x, picture = args[0].chunk(2, 1)
        return (output[0] + (NOISE if is_the_fault else picture / picture.std() + x.sin()),)

    pipeline.unet.register_forward_hook(spoiled)
    rcdm.repair(pipeline, signature, steps=0).save("repair.safetensors")
    shown = NOISE if is_the_fault else told(pipeline, call)[0][4:]
    assert (likeness("repair.safetensors", [shown - shown.mean((-2, -1), keepdim=True)]) > 0.5) == is_the_fault


@pytest.mark.slow
def test_an_attachment_keeps_nothing_of_the_request_that_it_was_fitted_on():
    (pipeline, call), secret = build("sd"), torch.randn(1, 3, 8, generator=torch.Generator().manual_seed(77)) + 40
    with pipelines.attach(pipeline) as attached:
        made(pipeline, call, prompt_embeds=secret.clone())
        attached.repair.save("repair.safetensors")
        gc.collect()
        alive = [x for x in gc.get_objects() if type(x) is torch.Tensor and x.shape[1:] == secret.shape[1:]]
        assert [x is secret for x in alive if x.is_cpu and (x == secret).all(2).any()] == [True]
    assert attached.repair.canaries and likeness("repair.safetensors", [secret]) < 0.85


# Quality


class Digits(d.ModelMixin, d.ConfigMixin):
    """The shipped MNIST network, as diffusers calls one."""

    @d.configuration_utils.register_to_config
    def __init__(self, sample_size=28, in_channels=1):
        super().__init__()

    def forward(self, sample, timestep):
        t, y = ((timestep + 1) / 1000).expand(len(sample)), sample.new_zeros(len(sample), 10)
        return d.models.unets.unet_2d.UNet2DOutput(self.trained(sample, t, y))


@pytest.mark.slow
def test_a_repair_brings_a_trained_pipelines_pictures_nearer_at_other_seeds_and_steps(mnist):
    def pipeline_of(module):
        network = Digits()
        network.trained = module
        return d.DDIMPipeline(network, d.DDIMScheduler(prediction_type="v_prediction", timestep_spacing="trailing"))

    healthy, degraded = pipeline_of(mnist.module), pipeline_of(fault("quantize", bits=4).weights(mnist.module))
    repair = rcdm.repair(degraded, healthy, [{"num_inference_steps": 5}], steps=0, samples=8)
    call = {"batch_size": 16, "num_inference_steps": 8}
    before = gap(healthy, degraded, call)
    with pipelines.attach(degraded, repair=repair):
        assert gap(healthy, degraded, call) < before / 2
