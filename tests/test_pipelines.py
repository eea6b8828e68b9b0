"""Recording pipelines of any family."""

import copy

import diffusers as d
import pytest
import torch
from helpers import ROOT
from tiny_pipelines import BUILDERS, SD_BETAS, add_bias, build, counter, made, network_of, off

import rcdm
from rcdm import pipelines
from rcdm.pipelines.calling.layout import Layout

pytestmark = pytest.mark.filterwarnings("ignore:::diffusers")

FIXTURES = ROOT / "tests/fixtures/format1"


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILDERS)
def test_a_healthy_network_is_untouched_and_a_bias_is_cancelled(name):
    pipeline, arguments = build(name)
    clean, longer = made(pipeline, arguments), made(pipeline, arguments, 1, num_inference_steps=7)
    pipelines.record(pipeline, **arguments).save("healthy.safetensors")
    with pipelines.attach(pipeline, signature="healthy.safetensors"):
        assert torch.equal(made(pipeline, arguments), clean)
    add_bias(network_of(pipeline))
    faulty = made(pipeline, arguments)
    with pipelines.attach(pipeline, signature="healthy.safetensors") as attached:
        assert off(made(pipeline, arguments), clean) < 0.001 < 0.05 < off(faulty, clean)
        assert off(made(pipeline, arguments, 1, num_inference_steps=7), longer) < 0.001
        assert not attached.check().faulty
    assert torch.equal(made(pipeline, arguments), faulty)


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILDERS)
def test_a_query_can_be_asked_again_for_some_of_its_rows(name):
    pipeline, arguments = build(name)
    program, seen = pipelines.program_of(pipeline, [arguments]), []

    def keep(network):
        return lambda query: seen.append((query, network(query))) or seen[-1][1]

    program.run(program.requests(2)[0], keep)
    for query, answer in seen[-2:]:
        last = slice(len(query.x) - 1, None)
        torch.testing.assert_close(program.call(query[last]), answer[last], atol=1e-4, rtol=1e-4)
        later = program.call(query.when(query.t + 0.1))
        assert off(later, answer) > 1e-6
        torch.testing.assert_close(program.call(query.when(query.t + 1e-9)), answer, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("boundary", [0.875, 0.3333])
def test_a_query_goes_to_the_network_that_the_pipeline_calls_at_its_time(boundary):
    pipeline, arguments = build("wan_pair")
    pipeline.register_to_config(boundary_ratio=boundary)
    program = pipelines.program_of(pipeline, [arguments])
    assert dict(program.module) == pipelines.networks_of(pipeline)
    assert "transformer_2.proj_out" in dict(program.module.named_modules())
    other = program.using(copy.deepcopy(program.module))
    other.module["transformer_2"].proj_out.bias += 0.3
    first = program.first_query(1)
    for t, name in ((1.0, "transformer"), (boundary, "transformer"), (boundary - 2e-4, "transformer_2")):
        query = first.when(t)
        assert program.network_for(query) == name
        assert float((other.call(query) - program.call(query)).mean()) == pytest.approx(0.3 * (t < boundary), abs=1e-5)


def test_networks_that_answer_in_different_shapes_are_refused():
    pipeline, arguments = build("wan_pair")
    pipeline.transformer_2.register_forward_hook(lambda module, inputs, output: (output[0][:, :2],))
    with pytest.raises(rcdm.BadInput, match="different shapes"):
        pipelines.program_of(pipeline, [arguments])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sd", {"slope": 1000, "offset": -1, "branches": ((False, True),), "w": 6.5}),
        ("dit", {"branches": ((True, False),), "outputs": (1, 4, 8)}),
        ("inpaint", {"inputs": (1, 4, 9), "shape": (4, 8, 8)}),
        ("flux", {"slope": 1, "offset": 0, "branches": ((True,),), "shared": ("img_ids", "txt_ids")}),
        ("kontext", {"inputs": (1, 16, 20), "shape": (16, 16)}),
        ("wan", {"slope": 1000, "branches": ((True,), (False,)), "w": 4}),
        ("pag", {"branches": ((False, True, False),), "rigid": True}),
        ("lumina2", {"slope": -1, "offset": 1, "sign": -1}),
    ],
)
def test_how_a_pipeline_calls_its_network_is_found_from_two_calls(name, expected):
    pipeline, arguments = build(name)
    calls = counter(network_of(pipeline))
    program = pipelines.program_of(pipeline, [arguments])
    assert {key: getattr(program.layout, key) for key in expected} == expected
    assert len(calls) <= 2
    assert Layout.read(program.notes["layout"]) == program.layout


@pytest.mark.parametrize("name", ["sd", "sdxl", "edm", "sd3", "lumina2", "hunyuan", "mochi"])
def test_a_query_means_to_the_process_what_it_means_to_the_scheduler(name):
    """Answer every query as if the finished sample were known. The pipeline must then arrive at that sample."""
    pipeline, arguments = build(name)
    if name == "sd":
        pipeline.scheduler = d.DDIMScheduler(**SD_BETAS, clip_sample=False, set_alpha_to_one=True)
    program = pipelines.program_of(pipeline, [arguments | {"output_type": "latent"}])
    x0 = rcdm.Noise.seeded(0, 1).normal(program.process.space.shape)
    arrived = program.run(program.requests(1)[0], lambda _: lambda q: q.process.from_x0(x0.expand_as(q.x), q.x, q.t))
    torch.testing.assert_close(arrived, x0 * (0.5 if name == "edm" else 1), atol=0.002, rtol=0)


SCHEDULERS = [
    d.DDIMScheduler,
    d.DDPMScheduler,
    d.EulerDiscreteScheduler,
    d.EulerAncestralDiscreteScheduler,
    d.HeunDiscreteScheduler,
    d.KDPM2DiscreteScheduler,
    d.LMSDiscreteScheduler,
    d.DPMSolverMultistepScheduler,
    d.DPMSolverSinglestepScheduler,
    d.UniPCMultistepScheduler,
    d.DEISMultistepScheduler,
    d.PNDMScheduler,
    d.LCMScheduler,
    d.TCDScheduler,
]
SCHEDULES = [
    {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True, "timestep_spacing": "trailing"},
    {"trained_betas": (torch.linspace(0.15, 0.4, 1000) ** 4).tolist()},
    {"beta_schedule": "squaredcos_cap_v2", "prediction_type": "v_prediction", "timestep_spacing": "leading"},
    {"use_karras_sigmas": True},
]


@pytest.mark.slow
@pytest.mark.parametrize("case", range(2 * len(SCHEDULERS)))
def test_a_healthy_network_comes_through_auto_under_any_schedule_and_precision(case):
    pipeline, arguments = build("sd")
    schedule = SCHEDULES[(case + case // len(SCHEDULERS)) % len(SCHEDULES)]
    pipeline.scheduler = SCHEDULERS[case % len(SCHEDULERS)].from_config(SD_BETAS | {"skip_prk_steps": True} | schedule)
    signature, dtype = pipelines.record(pipeline, **arguments), (torch.float32, torch.bfloat16, torch.float16)[case % 3]
    pipeline.to(dtype)
    clean = made(pipeline, arguments, num_inference_steps=4)
    assert clean.isfinite().all()
    with pipelines.attach(pipeline, signature=signature) as attached:
        assert torch.equal(made(pipeline, arguments, num_inference_steps=4), clean)
        assert not attached.repair.found


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sdxl", "flux", "sd3", "wan", "pixart"])
def test_a_float32_signature_serves_in_bfloat16(name):
    pipeline, arguments = build(name)
    signature = pipelines.record(pipeline, **arguments)
    pipeline.to(torch.bfloat16)
    arguments = {key: x.bfloat16() if "embeds" in key else x for key, x in arguments.items()}
    clean = made(pipeline, arguments)
    assert not rcdm.diagnose(pipeline, healthy=signature).faulty
    add_bias(network_of(pipeline))
    faulty = made(pipeline, arguments)
    with pipelines.attach(pipeline, signature=signature):
        assert off(made(pipeline, arguments), clean) < 0.1 * off(faulty, clean)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sd", "controlnet", "adapter"])
def test_damage_on_the_prompt_or_control_path_is_seen(name):
    pipeline, arguments = build(name)
    signature = pipelines.record(pipeline, **arguments)
    assert not rcdm.diagnose(pipeline, healthy=signature).faulty
    part = pipeline.unet if name == "sd" else getattr(pipeline, name)
    for key, weight in part.named_parameters():
        weight *= 0.5 if name != "sd" or "attn2.to_v" in key else 1
    assert rcdm.diagnose(pipeline, healthy=signature).faulty


@pytest.mark.slow
@pytest.mark.parametrize(("name", "size"), [("sd", 24), ("flux", 32), ("kontext", 24), ("wan", 48), ("inpaint", 24)])
def test_one_signature_serves_other_sizes_and_schedulers(name, size):
    pipeline, arguments = build(name)
    signature = pipelines.record(pipeline, **arguments)
    arguments |= {"height": size, "width": size} | ({"max_area": size**2} if name == "kontext" else {})
    if name == "sd":
        pipeline.scheduler = d.EulerDiscreteScheduler.from_config(pipeline.scheduler.config)
    clean = made(pipeline, arguments)
    add_bias(network_of(pipeline))
    with pipelines.attach(pipeline, signature=signature):
        assert off(made(pipeline, arguments), clean) < 0.001


@pytest.mark.slow
def test_a_signature_serves_another_pipeline_on_the_same_network():
    (pipeline, arguments), (recorded, theirs) = build("img2img"), build("sd")
    clean, signature = made(pipeline, arguments), pipelines.record(recorded, **theirs)
    add_bias(pipeline.unet)
    with pipelines.attach(pipeline, signature=signature):
        assert off(made(pipeline, arguments), clean) < 0.001


def test_recording_changes_nothing_and_stores_only_the_given_prompts(tmp_path):
    pipeline, _ = build("worded")
    before, state = dict(vars(pipeline)), torch.get_rng_state()
    prompts = ["one", "two", "three", "four"]
    signature = pipelines.record(pipeline, calls=[{"prompt": x, "num_inference_steps": 2} for x in prompts])
    assert vars(pipeline) == before and pipeline.scheduler.num_inference_steps is None
    assert torch.equal(torch.get_rng_state(), state)
    fitted, held_out = (
        {prompt for run in signature.runs if bool(run.calls) == probed for prompt in run.request["arguments"]["prompt"]}
        for probed in (True, False)
    )
    assert (fitted, held_out) == ({"one", "two", "three"}, {"four"})
    signature.save("healthy.safetensors")
    assert not any(x.encode() in (tmp_path / "healthy.safetensors").read_bytes() for x in pipelines.read_prompts())


def test_a_seed_gives_the_same_noise_in_every_precision():
    firsts = []
    for dtype in (torch.float32, torch.bfloat16):
        pipeline, arguments = build("sd")
        program = pipelines.program_of(pipeline.to(dtype), [arguments])
        firsts.append(program.opening(program.requests(2)[0]).queries[0].x)
    assert off(*firsts) < 0.005


@pytest.mark.slow
def test_the_signature_of_a_flux_sized_latent_stays_under_200_mb(tmp_path):
    class Sized(d.FluxTransformer2DModel):
        def forward(self, hidden_states, **_):
            return (0.5 * hidden_states,)

    pipeline, _ = build("flux")
    pipeline.transformer = Sized.from_config(dict(pipeline.transformer.config) | {"in_channels": 64})
    pipeline.vae_scale_factor = 8
    pipeline.vae.decode = lambda latents, **_: (latents[:, :3].repeat(1, 1, 8, 8),)
    prompts = {"prompt_embeds": torch.zeros(1, 512, 4096), "pooled_prompt_embeds": torch.zeros(1, 768)}
    signature = pipelines.record(pipeline, **prompts, height=1024, width=1024, num_inference_steps=28)
    signature.save("healthy.safetensors")
    assert signature.runs[0].calls[27].x.shape == (1, 4096, 64)
    assert (tmp_path / "healthy.safetensors").stat().st_size < 200e6


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pipeline", "prompted-pipeline"])
def test_a_format_1_signature_still_cancels_a_bias(name):
    pipeline, arguments = pipelines.Repository(str(FIXTURES / name)).pipeline(), {"num_inference_steps": 3}
    if name == "prompted-pipeline":
        prompts = {"prompt_embeds": torch.ones(1, 3, 4), "negative_prompt_embeds": torch.zeros(1, 3, 4)}
        arguments |= prompts | {"height": 16, "width": 8}  # it was recorded at 8×8
    pipeline.set_progress_bar_config(disable=True)
    signature = FIXTURES / f"{name.partition('-')[0]}-signature.safetensors"
    clean = made(pipeline, arguments)
    with pipelines.attach(pipeline, signature=signature):
        assert torch.equal(made(pipeline, arguments), clean)
    add_bias(pipeline.unet)
    with pipelines.attach(pipeline, signature=signature) as attached:
        assert off(made(pipeline, arguments), clean) < 0.001
    attached.repair.save("repair.safetensors")
    with pipelines.attach(pipeline, repair="repair.safetensors") as attached:
        assert off(made(pipeline, arguments), clean) < 0.001
        assert not attached.check().faulty


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrong", [{"prediction_type": "v_prediction"}, {"beta_schedule": "linear"}, {"rescale_betas_zero_snr": True}]
)
def test_a_scheduler_that_was_set_wrongly_is_put_right_and_then_back(wrong):
    pipeline, arguments = build("sdxl")
    clean, signature = made(pipeline, arguments), pipelines.record(pipeline, **arguments)
    theirs = pipeline.scheduler = d.EulerDiscreteScheduler(**SD_BETAS | wrong)
    assert off(made(pipeline, arguments), clean) > 0.02
    with pipelines.attach(pipeline, signature=signature):
        assert off(made(pipeline, arguments), clean) < 0.001
    assert pipeline.scheduler is theirs
