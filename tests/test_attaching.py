"""Repairs and controllers, attached to pipelines."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import diffusers as d
import pytest
import torch
from attrs import frozen
from helpers import ROOT, control
from tiny_pipelines import (
    add_bias,
    biased,
    build,
    counter,
    made,
    network_of,
    off,
    picture,
    plain_unet,
)

import rcdm
from rcdm import pipelines

pytestmark = pytest.mark.filterwarnings("ignore:::diffusers")

FIXTURES = ROOT / "tests/fixtures/format1"


# Serving


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddim", "flux_guided", "inpaint"])
def test_a_stored_repair_makes_calls_of_its_own_only_when_it_is_attached(name, capsys):
    pipeline, arguments, clean, signature = biased(name)
    rcdm.repair(pipeline, signature).save("repair.safetensors")
    calls = counter(network_of(pipeline))
    made(pipeline, arguments)
    usual = len(calls)
    with pipelines.attach(pipeline, repair="repair.safetensors"), torch.inference_mode():
        assert len(calls) == usual + 4
        assert off(made(pipeline, arguments), clean) < 0.001
    assert len(calls) == 2 * usual + 4
    assert "a fixed error of +0.3" in capsys.readouterr().err


@pytest.mark.slow
def test_threads_with_mixed_sizes_and_steps_get_the_pictures_of_one_at_a_time():
    pipeline, arguments, _, signature = biased("flux_guided")
    earlier, barrier = copy.copy(pipeline), threading.Barrier(4)

    def serve(job, wait=lambda: None):
        own = copy.copy(earlier if job % 2 else pipeline)
        own.scheduler = copy.deepcopy(own.scheduler)
        wait()
        return made(own, arguments, job, height=16 + 8 * (job % 3), num_inference_steps=2 + job % 4)

    faulty = serve(1)
    with pipelines.attach(pipeline, signature=signature), ThreadPoolExecutor(4) as pool:
        alone = list(map(serve, range(12)))
        assert all(map(torch.equal, pool.map(lambda job: serve(job, barrier.wait), range(12)), alone))
    assert off(alone[1], faulty) > 0.05


@pytest.mark.slow
@pytest.mark.parametrize("order", ["before", "after", "in place before", "in place after"])
def test_compiling_works_in_either_order(order):
    pipeline, arguments = build("flux")
    clean, signature, graphs = made(pipeline, arguments), pipelines.record(pipeline, **arguments), []
    pipeline.transformer.proj_out.bias += 0.3
    faulty = made(pipeline, arguments)

    def compile_it():
        options = {"backend": lambda graph, _: graphs.append(graph) or graph.forward, "fullgraph": True}
        if "in place" in order:
            pipeline.transformer.compile(**options)
        else:
            pipeline.transformer = torch.compile(pipeline.transformer, **options)

    torch.compiler.reset()
    if "before" in order:
        compile_it()
    with pipelines.attach(pipeline, signature=signature):
        if "after" in order:
            compile_it()
        assert off(made(pipeline, arguments), clean) < 0.001
        assert len(graphs) == 1
    assert off(made(pipeline, arguments), faulty) < 1e-6


OFFLOADS = {
    "model": lambda pipeline: pipeline.enable_model_cpu_offload(device="cpu"),
    "group": lambda pipeline: pipeline.unet.enable_group_offload(torch.device("cpu"), offload_type="leaf_level"),
}


@pytest.mark.slow
@pytest.mark.parametrize("offload", OFFLOADS)
@pytest.mark.parametrize("first", [True, False])
def test_offloading_works_in_either_order(offload, first):
    pipeline, arguments, clean, signature = biased("sd")
    faulty = made(pipeline, arguments)
    if first:
        OFFLOADS[offload](pipeline)
    with pipelines.attach(pipeline, signature=signature) as attached:
        if not first:
            OFFLOADS[offload](pipeline)
        assert max(off(made(pipeline, arguments), clean) for _ in range(2)) < 0.001
        assert not attached.check().faulty
    assert torch.equal(made(pipeline, arguments), faulty)


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["first block", "pyramid", "taylor"])
def test_a_feature_cache_is_neither_broken_nor_disturbed(cache):
    pipeline, arguments = build("wan")
    arguments |= {"num_inference_steps": 6}
    exact, uncached = made(pipeline, arguments), pipelines.record(pipeline, **arguments)
    configs = {
        "first block": lambda: d.FirstBlockCacheConfig(threshold=10),
        "pyramid": lambda: d.PyramidAttentionBroadcastConfig(
            spatial_attention_block_skip_range=2,
            spatial_attention_timestep_skip_range=(0, 1000),
            current_timestep_callback=lambda: pipeline.current_timestep,
        ),
        "taylor": lambda: d.TaylorSeerCacheConfig(3, 1, cache_identifiers=[r"blocks.*attn1"]),
    }
    pipeline.transformer.enable_cache(configs[cache]())
    cached, signature = made(pipeline, arguments), pipelines.record(pipeline, **arguments)
    assert not torch.equal(cached, exact)
    assert not rcdm.diagnose(pipeline, healthy=signature).faulty
    assert rcdm.diagnose(pipeline, healthy=uncached).psnr < 100
    add_bias(pipeline.transformer)
    with pipelines.attach(pipeline, signature=signature) as attached:

        def check(pipeline, step, timestep, tensors):
            assert not attached.check().faulty
            return tensors

        assert off(made(pipeline, arguments, callback_on_step_end=check), cached) < 0.001


@pytest.mark.slow
def test_a_fault_that_changes_is_noticed_and_its_repair_dropped():
    pipeline, arguments = build("ddim")
    clean, signature, news = made(pipeline, arguments), pipelines.record(pipeline, **arguments), []
    hook = add_bias(pipeline.unet)
    with pipelines.attach(pipeline, signature=signature, on_change=news.append):
        for _ in range(40):
            made(pipeline, arguments)
        assert not news
        hook.remove()
        last = [made(pipeline, arguments) for _ in range(40)][-1]
    assert len(news) == 1 and news[0].faulty
    assert torch.equal(last, clean)


@pytest.mark.slow
def test_detaching_restores_everything():
    pipeline, arguments = build("sd")
    healthy = copy.deepcopy(pipeline)
    pipeline.unet.conv_in.weight.copy_((4 * pipeline.unet.conv_in.weight).round() / 4)
    repair = rcdm.repair(pipeline, healthy, [arguments], steps=0)
    assert repair.inside

    def state():
        parts = [pipeline, pipeline.scheduler, *pipeline.unet.modules()]
        hooks = [(len(part._forward_hooks), len(part._forward_pre_hooks)) for part in pipeline.unet.modules()]
        return [(type(part), set(vars(part))) for part in parts], hooks

    faulty, before = made(pipeline, arguments), state()
    with pipelines.attach(pipeline, "apg", repair=repair):
        made(pipeline, arguments)
    with pipelines.attach(pipeline, repair=repair):
        clean = made(healthy, arguments)
        assert off(made(pipeline, arguments), clean) < 0.5 * off(faulty, clean)
        pipeline.save_pretrained("saved")
    assert state() == before
    assert torch.equal(made(pipelines.Repository("saved").pipeline(), arguments), faulty)


def test_attaching_twice_and_replacing_the_network_are_refused():
    pipeline, arguments = build("ddim")
    with pipelines.attach(pipeline):
        for again in (pipeline, d.DDIMPipeline(pipeline.unet, pipeline.scheduler)):
            with pytest.raises(rcdm.BadInput, match="already has an attachment"):
                pipelines.attach(again)
        pipeline.unet = copy.deepcopy(pipeline.unet)
        with pytest.raises(rcdm.BadInput, match="was replaced"):
            made(pipeline, arguments)
    with pipelines.attach(pipeline):
        made(pipeline, arguments)


def test_what_cannot_be_followed_is_refused_and_leaves_no_trace():
    pipeline, arguments = build("wan")
    with pytest.raises(rcdm.BadInput, match="no text encoder"):
        pipelines.record(pipeline)
    with pytest.raises(rcdm.BadInput, match="did you mean 'height'"):
        pipelines.record(pipeline, **arguments, hieght=32)
    with pytest.raises(rcdm.BadInput, match=r"cannot run this request.*divisible"):
        pipelines.record(pipeline, **arguments | {"height": 33})
    with pytest.raises(rcdm.BadInput, match="list of keyword arguments"):
        pipelines.record(pipeline, calls=arguments)
    with pytest.raises(rcdm.BadInput, match="ScoreSdeVeScheduler"):
        pipelines.attach(d.DDPMPipeline(plain_unet(), d.ScoreSdeVeScheduler()))
    other, _ = build("ddim")
    with pytest.raises(rcdm.BadInput, match="another network"):
        pipelines.attach(other, signature=pipelines.record(build("sd")[0], **build("sd")[1]))
    assert (type(other), type(other.unet)) == (d.DDIMPipeline, d.UNet2DModel)


# Other controllers


@pytest.fixture
def exact():
    """Stable Diffusion's img2img, on the exact network for latents that are Gaussian with a mean of 0.3."""

    class Exact(d.UNet2DConditionModel):
        def forward(self, sample, timestep, **_):
            power = pipeline.scheduler.alphas_cumprod[int(timestep)]
            return ((1 - power).sqrt() * (sample - 0.3 * power.sqrt()),)

    pipeline, arguments = build("img2img")
    pipeline.unet = Exact.from_config(pipeline.unet.config)
    return pipeline, arguments | {"image": picture(side=32), "num_inference_steps": 20}


@pytest.mark.parametrize("controller", ["auto", "observer"])
@pytest.mark.parametrize("strength", [0.4, 1.0])
def test_a_fixed_error_is_removed_with_no_signature(exact, controller, strength):
    pipeline, arguments = exact
    arguments |= {"strength": strength}
    clean = made(pipeline, arguments)
    with pipelines.attach(pipeline, controller):
        assert torch.equal(made(pipeline, arguments), clean)
    add_bias(pipeline.unet)
    faulty = made(pipeline, arguments)
    with pipelines.attach(pipeline, controller):
        assert max(off(made(pipeline, arguments), clean) for _ in range(2)) < 0.1 * off(faulty, clean)


@pytest.mark.parametrize("name", ["sd", "dit", "inpaint", "edm", "pixart", "flux_guided", "wan", "lumina2", "zimage"])
def test_a_guidance_weight_takes_the_place_of_the_pipelines_scale_at_no_cost(name):
    pipeline, arguments = build(name)
    scale = {"true_cfg_scale" if name == "flux_guided" else "guidance_scale": 1.5 if name == "zimage" else 2.5}
    calls = counter(network_of(pipeline))
    expected, usual = made(pipeline, arguments, **scale), list(calls)
    assert off(made(pipeline, arguments), expected) > 1e-5
    with pipelines.attach(pipeline, control("constant", w=1.5)):
        made(pipeline, arguments)
        calls.clear()
        assert off(made(pipeline, arguments), expected) < 5e-6
    assert calls == usual


def test_a_controller_takes_the_place_of_a_guider():
    pipeline, arguments = build("guider")
    with pipelines.attach(pipeline, control("constant", w=1.5)):
        ours = made(pipeline, arguments)
    assert off(made(pipeline, arguments), ours) > 1e-4
    pipeline.guider = d.ClassifierFreeGuidance(2.5)
    assert off(made(pipeline, arguments), ours) < 5e-6


@frozen(kw_only=True)
class Inquisitive(rcdm.GuidanceController):
    """Asks in ways that the pipeline does not, and still comes to plain guidance."""

    def control(self, network, query, state):
        network(query.at(2 * query.x).paired())
        conditional, _ = network(query), network(query)
        flipped = query[torch.arange(len(query.x)).flip(0)]
        return rcdm.Decision(rcdm.mix(conditional, network(flipped.unconditional()).flip(0), 1.5), 1.5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["controlnet", "wan", "zimage"])
def test_a_third_partys_controller_may_ask_its_own_questions(name):
    pipeline, arguments = build(name)
    if name == "wan":
        arguments |= {"negative_prompt_embeds": torch.ones(1, 5, 8)}  # of another length than the prompt
    expected = made(pipeline, arguments, guidance_scale=1.5 if name == "zimage" else 2.5)
    with pipelines.attach(pipeline, Inquisitive()):
        assert off(made(pipeline, arguments), expected) < 1e-4


@pytest.mark.parametrize("controller", ["rcdm", "pid", "apg"])
@pytest.mark.parametrize("name", ["sd3", "wan"])
def test_a_guidance_controller_starts_afresh_for_each_request(name, controller):
    pipeline, arguments = build(name)
    own = made(pipeline, arguments)
    with pipelines.attach(pipeline, controller):
        first = made(pipeline, arguments)
        made(pipeline, arguments, 1, num_inference_steps=2)
        assert torch.equal(made(pipeline, arguments), first)
        with pytest.raises(rcdm.BadInput, match="no unconditional call"):
            made(pipeline, arguments, guidance_scale=1.0)
    assert first.isfinite().all() and not torch.equal(first, own)


@pytest.mark.slow
def test_ptqd_removes_a_gain():
    pipeline, arguments = build("sd")
    clean, signature = made(pipeline, arguments), pipelines.record(pipeline, **arguments)
    pipeline.unet.register_forward_hook(lambda module, inputs, output: (1.2 * output[0],))
    with pipelines.attach(pipeline, "ptqd", signature):
        assert off(made(pipeline, arguments), clean) < 0.001


@pytest.mark.slow
def test_a_modular_pipeline_is_repaired_and_guided():
    from diffusers.modular_pipelines import SequentialPipelineBlocks, StableDiffusionXLAutoBlocks

    source, arguments = build("sdxl")
    blocks = {name: block for name, block in StableDiffusionXLAutoBlocks().sub_blocks.items() if "encoder" not in name}
    pipeline = SequentialPipelineBlocks.from_blocks_dict(blocks).init_pipeline()
    pipeline.update_components(unet=source.unet, vae=source.vae, scheduler=source.scheduler)
    pipeline.update_components(guider=d.ClassifierFreeGuidance(2.5))

    def latents():
        return pipeline(**arguments, generator=torch.Generator().manual_seed(0), output="latents")

    clean, signature = latents(), pipelines.record(pipeline, **arguments)
    pipeline.update_components(guider=d.ClassifierFreeGuidance(7.0))
    add_bias(pipeline.unet)
    with pipelines.attach(pipeline, control("auto", guidance=control("constant", w=1.5)), signature):
        assert off(latents(), clean) < 0.001


def test_a_guidance_rule_is_told_each_requests_own_steps():
    told = []

    @frozen(kw_only=True)
    class Counting(rcdm.GuidanceController):
        def start(self, network, briefing):
            return len(briefing.times)

        def control(self, network, query, state):
            told.append(state)
            return rcdm.Decision(network(query), state=state)

    pipeline, arguments = build("sd3")
    with pipelines.attach(pipeline, Counting()):
        for steps in (2, 3):
            made(pipeline, arguments, num_inference_steps=steps)
    assert told == [2, 2, 3, 3, 3]


def test_a_network_that_is_no_module_is_repaired_from_outside():
    class Session:
        def __init__(self, network):
            self.run, self.config, self.dtype = network.forward, network.config, network.dtype

        def __call__(self, sample, timestep):
            return d.models.unets.unet_2d.UNet2DOutput(self.run(sample, timestep).sample + 0.3)

    pipeline, arguments = build("ddim")
    clean, signature = made(pipeline, arguments), pipelines.record(pipeline, **arguments)
    pipeline.unet = Session(pipeline.unet)
    with pipelines.attach(pipeline, repair=rcdm.repair(pipeline, signature)):
        assert off(made(pipeline, arguments), clean) < 0.001


@pytest.mark.slow
def test_a_signature_of_latents_is_compared_in_latents():
    pipeline, arguments = build("sd")
    signature = pipelines.record(pipeline, **arguments, output_type="latent")
    assert not rcdm.diagnose(pipeline, healthy=signature, calls=[arguments]).faulty


@pytest.mark.slow
def test_a_shift_that_differs_from_the_healthy_pipelines_is_named_and_undone():
    (healthy, arguments), (pipeline, _) = build("sd3"), build("sd3")
    theirs = pipeline.scheduler = d.FlowMatchEulerDiscreteScheduler(shift=1.0)
    found = rcdm.diagnose(pipeline, healthy=healthy, calls=[arguments])
    assert found.faulty and "shift = 1.0, not 3.0" in str(found)
    rcdm.repair(pipeline, healthy, [arguments]).save("repair.safetensors")
    assert not rcdm.diagnose(pipeline, healthy=healthy, calls=[arguments], repair="repair.safetensors").faulty
    with pipelines.attach(pipeline, repair="repair.safetensors"):
        assert torch.equal(made(pipeline, arguments), made(healthy, arguments))
    assert pipeline.scheduler is theirs
