import diffusers
import numpy as np
import pytest
import torch
from helpers import control, fault, final, psnr

import rcdm
from rcdm import pipelines, testing
from rcdm.registry import get_predictor, get_process, get_sampler

pytestmark = pytest.mark.filterwarnings("ignore:::diffusers")

SMALL = {"sample_size": 8, "layers_per_block": 1, "block_out_channels": (8, 8), "norm_num_groups": 4}


def unet(**options):
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    with rcdm.seeded_torch(0):
        return diffusers.UNet2DModel(**SMALL | blocks | options).eval()


def load(folder, **options):
    return get_predictor("diffusers", model=str(folder), **options).load(get_process("gaussian"))


@pytest.mark.parametrize(
    ("target", "schedule"), [("epsilon", "linear"), ("v_prediction", "scaled_linear"), ("sample", "squaredcos_cap_v2")]
)
def test_a_network_brings_its_own_schedule_and_prediction_type(tmp_path, target, schedule):
    betas = {"num_train_timesteps": 200, "beta_start": 0.001, "beta_end": 0.03, "beta_schedule": schedule}
    scheduler = diffusers.DDIMScheduler(**betas, prediction_type=target, timestep_spacing="trailing")
    pipeline = diffusers.DDIMPipeline(unet(), scheduler)
    pipeline.save_pretrained("pipeline")
    model, sampler = load(tmp_path / "pipeline"), get_sampler("ddim", steps=5)
    x = next(rcdm.Generation(model, sampler).steps(range(2))).x_t
    scheduler.set_timesteps(5)
    with torch.no_grad():
        for k in scheduler.timesteps:
            x = scheduler.step(pipeline.unet(x, k).sample, k, x, use_clipped_model_output=True).prev_sample
    torch.testing.assert_close(final(model, 2, sampler=sampler), x, atol=2e-3, rtol=0)


def test_a_conditional_network_is_guided_against_its_null_class(tmp_path):
    network = unet(num_class_embeds=3)
    network.save_pretrained("flat")
    diffusers.DDPMScheduler().save_pretrained("flat")
    model, x = load(tmp_path / "flat", null_class=2), rcdm.Noise.seeded(0, 3).normal((3, 8, 8))
    ours = model.network()(rcdm.Query(model.process, x, 0.5, model.space.condition(torch.tensor([0, 1, -1]))))
    torch.testing.assert_close(ours, network(x, 499, torch.arange(3)).sample)
    testing.check(get_predictor("diffusers", model="flat", null_class=2))
    with pytest.raises(rcdm.BadInput, match="unconditional branch"):
        rcdm.sample(load(tmp_path / "flat"), 1, controller=control("rcdm"))


def test_a_recipe_records_the_signature_that_auto_needs(cli, tmp_path):
    diffusers.DDPMPipeline(unet(), diffusers.DDPMScheduler()).save_pretrained("pipeline")
    recipe = {"predictor": {"name": "diffusers", "model": "pipeline"}, "error": "fixed", "controller": "auto"}
    (cell,) = rcdm.run(recipe, "out", ["evaluate.samples=2", "sampler.steps=4"])["cells"]
    assert (cell["knows"], cell["metrics"]["psnr"] > 40) == (["signature"], True)
    cli("signature", "pipeline")
    assert "healthy" in cli("diagnose", "pipeline", "--signature", "signature.safetensors")


def test_pickled_weights_are_refused(tmp_path):
    diffusers.DDPMPipeline(unet(), diffusers.DDPMScheduler()).save_pretrained("pipeline", safe_serialization=False)
    with pytest.raises(rcdm.BadInput, match="only safetensors"):
        load(tmp_path / "pipeline")


def test_latents_are_not_clipped(tmp_path):
    diffusers.DDPMPipeline(unet(in_channels=4, out_channels=4), diffusers.DDPMScheduler()).save_pretrained("pipeline")
    assert np.abs(rcdm.sample(load(tmp_path / "pipeline"), 1, error=fault("none")).samples).max() > 2


def build(kind):
    """A tiny random pipeline, its network, and the arguments to call it with."""
    with rcdm.seeded_torch(0):
        vae, schedule = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4).eval(), {"beta_end": 0.004}
        if kind == "dit":
            network = diffusers.DiTTransformer2DModel(2, 4, 4, 8, 1, sample_size=8).eval()
            return (
                diffusers.DiTPipeline(network, vae, diffusers.DDIMScheduler(**schedule)),
                network,
                {"class_labels": [3, 9]},
            )
        if kind in ("ddpm", "ddim"):
            pipeline = getattr(diffusers, f"{kind.upper()}Pipeline")(unet(), diffusers.DDPMScheduler(**schedule))
            return pipeline, pipeline.unet, {"batch_size": 2}
        blocks = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "up_block_types": ("UpBlock2D",) * 2}
        network = diffusers.UNet2DConditionModel(**SMALL, **blocks, cross_attention_dim=8, attention_head_dim=2).eval()
        scheduler = getattr(diffusers, kind)(**schedule, steps_offset=1, prediction_type="v_prediction")
        prompts = dict(zip(("prompt_embeds", "negative_prompt_embeds"), torch.randn(2, 1, 3, 8), strict=True))
        return (
            diffusers.StableDiffusionPipeline(vae, None, None, network, scheduler, None, None, None, False),
            network,
            prompts,
        )


@pytest.mark.parametrize("kind", ["ddpm", "ddim", "dit", "DDIMScheduler", "EulerDiscreteScheduler"])
def test_a_corrector_goes_into_a_pipeline_and_comes_out(kind):
    pipeline, network, arguments = build(kind)
    arguments |= {"num_inference_steps": 4, "output_type": "np"}

    def images():
        return 255 * pipeline(**arguments, generator=torch.Generator().manual_seed(0)).images

    def biased(module, inputs, output):
        output[0][:, : inputs[0].shape[1]] += 0.3

    clean, signature = images(), pipelines.record(pipeline, **arguments)
    with pipelines.attach(pipeline, signature=signature):
        assert psnr(images(), clean) > 60
    network.register_forward_hook(biased)
    faulty = images()
    attached = pipelines.attach(pipeline, "auto", signature)
    assert psnr(images(), clean) > 45 > 35 > psnr(faulty, clean)
    assert psnr(images(), clean) > 45
    attached.detach()
    assert np.array_equal(images(), faulty)


def test_the_observer_starts_afresh_for_each_call_of_a_pipeline(oracle):
    class Exact(diffusers.UNet2DModel):
        delta = 0.0

        def forward(self, sample, timestep):
            query = rcdm.Query(oracle.process, sample, (int(timestep) + 1) / 1000, torch.zeros(len(sample), 4))
            return diffusers.models.unets.unet_2d.UNet2DOutput(oracle.network()(query) + self.delta)

    pipeline = diffusers.DDIMPipeline(Exact.from_config(unet(in_channels=1).config), diffusers.DDIMScheduler())

    def images(delta, count):
        pipeline.unet.delta = delta
        return 255 * pipeline(count, torch.Generator().manual_seed(0), num_inference_steps=20, output_type="np").images

    clean = [images(0, count) for count in (2, 3)]
    with pipelines.attach(pipeline, "observer"):
        assert min(psnr(images(0.3, 2), clean[0]), psnr(images(-1, 3), clean[1])) > 30
    with pytest.raises(rcdm.BadInput, match="its own guidance"):
        pipelines.attach(pipeline, "rcdm")
