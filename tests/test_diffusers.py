"""diffusers networks and pipelines as models: in recipes, and as the SOURCE of a command."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from attrs import frozen
from helpers import control, fault, final, psnr
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny_pipelines import add_bias, build, made, off, plain_unet

import rcdm
from rcdm import pipelines, testing
from rcdm.registry import get_predictor, get_process, get_sampler
from rcdm.sampling.injection import Faulty

pytestmark = pytest.mark.filterwarnings("ignore:::diffusers")


def load(folder, **options):
    return get_predictor("diffusers", model=str(folder), **options).load(get_process("gaussian"))


def saved(scheduler=None, folder="net", **options):
    diffusers.DDPMPipeline(plain_unet(**options), scheduler or diffusers.DDPMScheduler()).save_pretrained(folder)
    return folder


def stepped(network, scheduler, x, **options):
    """The scheduler's own loop."""
    with torch.no_grad():
        for k in scheduler.timesteps:
            x = scheduler.step(network(x, k).sample, k, x, **options).prev_sample
    return x


@pytest.mark.parametrize("clip", [True, False])
@pytest.mark.parametrize(
    ("target", "schedule"), [("epsilon", "linear"), ("v_prediction", "scaled_linear"), ("sample", "squaredcos_cap_v2")]
)
def test_a_network_brings_its_own_schedule_prediction_type_and_clipping(target, schedule, clip):
    betas = {"num_train_timesteps": 200, "beta_start": 0.001, "beta_end": 0.03, "beta_schedule": schedule}
    scheduler = diffusers.DDIMScheduler(**betas, prediction_type=target, timestep_spacing="trailing", clip_sample=clip)
    model, sampler = load(saved(scheduler)), get_sampler("ddim", steps=5)
    x = next(rcdm.Generation(model, sampler).steps(range(2))).x_t
    scheduler.set_timesteps(5)
    expected = stepped(plain_unet(), scheduler, x, use_clipped_model_output=True)
    torch.testing.assert_close(final(model, 2, sampler=sampler), expected, atol=2e-3, rtol=1e-3)


def test_a_flow_matching_network_follows_its_scheduler():
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    model, sampler = load(saved(scheduler)), get_sampler("ddim", steps=4)
    x = next(rcdm.Generation(model, sampler).steps(range(2))).x_t
    scheduler.set_timesteps(sigmas=[1, 0.75, 0.5, 0.25])
    torch.testing.assert_close(final(model, 2, sampler=sampler), stepped(plain_unet(), scheduler, x), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("options", "told"), [({}, 499.5), ({"time_embedding_type": "learned"}, 499)])
def test_a_timestep_is_rounded_only_for_a_network_that_needs_it(options, told):
    options |= {"num_train_timesteps": 1000}
    model, x = load(saved(**options)), rcdm.Noise.seeded(0, 2).normal((3, 8, 8))
    ours = model.network()(rcdm.Query(model.process, x, 0.5005 if told == 499.5 else 0.5004, x.new_zeros(2, 0)))
    torch.testing.assert_close(ours, plain_unet(**options)(x, torch.tensor(told)).sample, atol=1e-4, rtol=0)


def test_a_conditional_network_is_guided_against_its_null_class():
    network = plain_unet(num_class_embeds=3)
    network.save_pretrained("flat")
    diffusers.DDPMScheduler().save_pretrained("flat")
    model, x = load("flat", null_class=2), rcdm.Noise.seeded(0, 3).normal((3, 8, 8))
    ours = model.network()(rcdm.Query(model.process, x, 0.5, model.space.condition(torch.tensor([0, 1, -1]))))
    torch.testing.assert_close(ours, network(x, 499, torch.arange(3)).sample)
    testing.check(get_predictor("diffusers", model="flat", null_class=2))
    with pytest.raises(rcdm.BadInput, match="unconditional branch"):
        rcdm.sample(load("flat"), 1, controller=control("rcdm"))


@pytest.mark.slow
def test_a_recipe_records_the_signature_that_auto_needs_and_a_pipeline_takes_it(cli):
    recipe = {"predictor": {"name": "diffusers", "model": saved()}, "error": "fixed", "controller": "auto"}
    (cell,) = rcdm.run(recipe, "out", ["evaluate.samples=2", "sampler.steps=4"])["cells"]
    assert (cell["knows"], cell["metrics"]["psnr"] > 40) == (["signature"], True)
    cli("signature", "net")
    assert not json.loads(cli("diagnose", "net", "--signature", "signature.safetensors", "--json").splitlines()[-1])[
        "faulty"
    ]
    pipeline, arguments = diffusers.DDIMPipeline.from_pretrained("net"), {"num_inference_steps": 4}
    clean = made(pipeline, arguments)
    add_bias(pipeline.unet)
    with pipelines.attach(pipeline, signature="signature.safetensors"):
        assert psnr(255 * made(pipeline, arguments), 255 * clean.numpy()) > 50


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddim", "worded"])
def test_an_fp16_variant_loads_with_or_without_being_named(name):
    pipeline, _ = build(name)
    pipeline.to(torch.float16).save_pretrained("net", variant="fp16")
    for options in ({}, {"variant": "fp16"}):
        weight = next(load("net", **options).module.parameters())
        assert torch.equal(weight, next(pipeline.unet.parameters()).float())
    with pytest.raises(rcdm.BadInput, match="could not be loaded"):
        load("net", variant="ema")


@pytest.mark.slow
def test_a_revision_is_loaded_from_the_hubs_cache(tmp_path):
    repository = tmp_path / "hub/models--me--net"
    (repository / "refs").mkdir(parents=True)
    for branch, commit, size in (("main", "a" * 40, 8), ("small", "b" * 40, 4)):
        saved(folder=repository / "snapshots" / commit, sample_size=size)
        (repository / "refs" / branch).write_text(commit)
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    command = ["sample", "me/net", "--count", "1", "--set", "predictor.revision=small", "--set", "sampler.steps=2"]
    subprocess.run([sys.executable, "-m", "rcdm", *command], env=environment, check=True)
    assert Image.open(next(Path("samples").iterdir())).size == (4, 4)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"in_channels": 6}, "inputs besides noise"), ({"sample_size": (9, 14)}, "multiples of 2")],
)
def test_a_network_that_cannot_run_is_refused(cli, options, words):
    assert words in cli("sample", saved(**options), status=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddim", "worded"])
def test_missing_damaged_and_pickled_weights_are_refused(cli, name):
    pipeline, _ = build(name)
    pipeline.save_pretrained("net")
    file = Path("net/unet/diffusion_pytorch_model.safetensors")
    save_file({key: x.clone() for key, x in load_file(file).items() if key != "conv_in.bias"}, "fewer")
    Path("fewer").replace(file)
    assert "conv_in.bias" in cli("sample", "net", status=2)
    file.write_bytes(b"cut short")
    assert "could not be loaded" in cli("sample", "net", status=2)
    pipeline.save_pretrained("pickled", safe_serialization=False)
    assert "only safetensors" in cli("sample", "pickled", status=2)


def test_latents_are_decoded_or_kept_as_arrays_and_never_written_as_pictures(cli):
    assert np.abs(rcdm.sample(load(saved(in_channels=4, out_channels=4)), 1, error=fault("none")).samples).max() > 2
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    decoder = diffusers.VQModel(**blocks, block_out_channels=(4, 4), norm_num_groups=2)
    diffusers.LDMPipeline(decoder, plain_unet(), diffusers.DDIMScheduler()).save_pretrained("ldm")
    cli("sample", "ldm", "--count", 1, "--set", "sampler.steps=2")
    assert Image.open(next(Path("samples").iterdir())).size == (16, 16)
    cli("sample", "ldm", "--count", 1, "--out", "raw", "--set", "sampler.steps=2", "--set", "predictor.latent=true")
    assert np.load(next(Path("raw").iterdir())).shape == (3, 8, 8)


# Whole pipelines


def worded(name):
    """A pipeline that was built without a text encoder, with one that looks each prompt up in a table."""
    pipeline, arguments = build(name)
    tensors = {key: x for key, x in arguments.items() if "prompt" in key}

    class Worded(type(pipeline)):
        def __call__(self, prompt, num_inference_steps=3, guidance_scale=3.0, generator=None, **others):
            scales = torch.tensor([float(len(text)) for text in prompt])
            given = {key: x if x is None else x.repeat(len(prompt), *[1] * (x.ndim - 1)) for key, x in tensors.items()}
            given["prompt_embeds"] = scales[:, None, None] * given["prompt_embeds"]
            own = {"num_inference_steps": num_inference_steps, "guidance_scale": guidance_scale, "generator": generator}
            return super().__call__(**arguments | given | own | others)

    pipeline.__class__ = Worded
    return pipeline


@pytest.mark.parametrize("name", ["sd", "sd3", "flux", "lumina2", "edm"])
def test_a_model_draws_what_its_pipeline_draws_from_the_same_noise(name):
    pipeline, prompts, sampler = worded(name), ["a", "bcd"], get_sampler("ddim", steps=4)
    if name == "sd":
        pipeline.scheduler = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config, timestep_spacing="trailing")
    model = pipelines.model_of(pipeline, prompts)
    x = next(rcdm.Generation(model, sampler).steps(range(2))).x_t
    theirs = pipeline(
        prompts,
        4,
        latents=x * (80.0016 / pipeline.scheduler.init_noise_sigma if name == "edm" else 1),
        output_type="np",
    )
    ours = rcdm.sample(model, 2, sampler=sampler)
    assert model.space.classes == ("a", "bcd") and model.guidable == (name != "flux")
    assert np.abs(ours.samples - 255 * theirs.images).max() < 0.6


def test_a_video_is_shown_as_its_frames_one_below_another():
    model = pipelines.model_of(worded("wan"), ["a", "bc"])
    assert rcdm.sample(model, 3, sampler=get_sampler("ddim", steps=2)).samples.shape == (3, 5 * 32, 32, 3)


def test_a_model_passes_from_one_network_to_the_other_where_its_pipeline_does():
    pipeline, prompts = worded("wan_pair"), ["a", "bc"]
    pipeline.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0)
    model, sampler = pipelines.model_of(pipeline, prompts), get_sampler("ddim", steps=5)
    x = next(rcdm.Generation(model, sampler).steps(range(2))).x_t
    theirs = pipeline(prompts, 5, latents=x, output_type="latent")[0]
    torch.testing.assert_close(final(model, 2, sampler=sampler), theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("place", ["weights", "output", "hook"])
def test_a_fault_reaches_a_pipelines_runs_wherever_it_is_injected(place):
    @frozen(kw_only=True)
    class Hooked(rcdm.ErrorModel):
        def weights(self, module):
            faulty = copy.deepcopy(module)
            faulty.register_forward_hook(lambda module, inputs, output: output + 0.3)
            return faulty

    model = pipelines.model_of(worded("sd3"), ["a"], {"num_inference_steps": 1})
    error = {"weights": fault("quantize", bits=3), "output": fault("fixed"), "hook": Hooked()}[place]
    faulty, answers = Faulty(model, error), []
    program = faulty.program()
    program.run(program.requests(1)[0], lambda network: lambda q: answers.append((q, network(q))) or answers[-1][1])
    ((query, answer),) = answers
    torch.testing.assert_close(answer, faulty.network()(query))
    assert off(answer, model.network()(query)) > 0.01


def test_guidance_that_was_turned_off_leaves_the_unconditional_branch_to_controllers():
    pipeline, sampler = worded("sd3"), get_sampler("ddim", steps=2)
    guided, plain = (pipelines.model_of(pipeline, ["a"], {"guidance_scale": scale}) for scale in (2.5, 1.0))
    assert (guided.w, plain.w) == (1.5, 0)
    torch.testing.assert_close(
        final(plain, 1, sampler=sampler, controller=control("constant", w=1.5)), final(guided, 1, sampler=sampler)
    )


def test_a_pipelines_module_takes_one_hot_rows_and_any_number_of_prompts():
    prompts = ["a" * length for length in range(1, 71)]
    model, labels = pipelines.model_of(worded("sd3"), prompts), torch.tensor([69, -1, 2])
    x, t = rcdm.Noise.seeded(0, 3).normal(model.space.shape), torch.tensor([0.5, 0.5, 0.7])
    torch.testing.assert_close(
        model.module(x, t, model.space.condition(labels)), model.module(x, t, model.condition(labels))
    )
    embeds = model.condition(labels).tree["encoder_hidden_states"]
    torch.testing.assert_close(embeds[0] / 70, embeds[2] / 3)


@pytest.mark.slow
def test_a_pipeline_is_a_source_for_every_command(cli):
    pipeline, _ = build("worded")
    pipeline.save_pretrained("healthy")
    pipeline.unet.conv_out.bias += 0.3
    pipeline.save_pretrained("faulty")
    Path("prompts.txt").write_text("a cat\na dog\n")
    quick = ("--set", "predictor.steps=3", "--set", "sampler.steps=3")
    cli("signature", "healthy", "--prompts", "prompts.txt", *quick)
    cli("diagnose", "faulty", "--signature", "signature.safetensors", "--check", status=3)
    cli("repair", "faulty", "--signature", "signature.safetensors", "--out", "repair.safetensors")
    for source, more in (("healthy", ()), ("faulty", ("--repair", "repair.safetensors"))):
        cli("sample", source, "--prompt", "an owl", "--count", 1, "--out", f"{source}-samples", *more, *quick)
    clean, repaired = (np.asarray(Image.open(f"{x}-samples/seed0-an_owl-00000.png")) for x in ("healthy", "faulty"))
    assert clean.shape == (16, 16, 3) and psnr(repaired, clean) > 50
    with pipelines.attach(pipeline, repair="repair.safetensors"):
        repaired = made(pipeline, {"prompt": "a fox", "num_inference_steps": 5})
    torch.testing.assert_close(
        repaired, made(build("worded")[0], {"prompt": "a fox", "num_inference_steps": 5}), atol=0.01, rtol=0
    )
    assert "divisible" in cli(
        "sample", "healthy", "--set", "predictor.height=9", "--set", "predictor.width=8", status=2
    )
    assert "takes no prompts" in cli("sample", saved(), "--prompt", "a cat", status=2)


@pytest.mark.slow
def test_a_recipe_compares_controllers_by_prompt():
    build("worded")[0].save_pretrained("net")
    recipe = {
        "predictor": {"name": "diffusers", "model": "net", "prompts": ["a cat", "<b>"], "steps": 3},
        "error": "fixed",
        "sampler": {"steps": 3},
        "evaluate": {"samples": 4},
        "sweep": [{"controller": ["constant", "rcdm", "pid", "auto"]}],
    }
    scores = {
        cell["config"]["controller"]["name"]: cell["metrics"]["psnr"] for cell in rcdm.run(recipe, "out")["cells"]
    }
    assert scores["auto"] > 50 > 40 > scores["constant"]
    assert "a cat" in Path("out/report.html").read_text()


@pytest.mark.slow
def test_a_class_conditional_pipeline_has_its_classes():
    build("dit")[0].save_pretrained("net")
    model = load("net")
    assert (len(model.space.classes), model.w, model.shown.shape) == (1000, 3, (3, 16, 16))
