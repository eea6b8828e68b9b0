"""Tiny random diffusers pipelines of many families, built offline in a moment."""

import inspect

import diffusers as d
import numpy as np
import torch
from PIL import Image

import rcdm
from rcdm import pipelines

SMALL = {"sample_size": 8, "layers_per_block": 1, "block_out_channels": (8, 8), "norm_num_groups": 4}
SD_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
NO_CHECKER = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
BUILDERS = {}


def family(builder):
    BUILDERS[builder.__name__] = builder
    return builder


def build(name):
    """A pipeline, and the arguments of a request to it."""
    with rcdm.seeded_torch(0):
        pipeline, arguments = BUILDERS[name]()
    for part in pipeline.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval().requires_grad_(False)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline, {"num_inference_steps": 3} | arguments


def network_of(pipeline):
    """The network or, of several, the last."""
    return [*pipelines.networks_of(pipeline).values()][-1]


def made(pipeline, arguments, seed=0, **changes):
    """The finished latents, or the pictures of a pipeline that gives no latents."""
    kind = "pt" if isinstance(pipeline, d.DDIMPipeline | d.DDPMPipeline | d.DiTPipeline) else "latent"
    generator = torch.Generator().manual_seed(seed)
    return pipeline(**{"output_type": kind} | arguments | changes, generator=generator)[0].float()


def add_bias(network, size=0.3):
    """A fixed error on the network's output, in whatever form it returns that. A variance that is used is spared."""

    def biased(module, inputs, output):
        for part in output[0] if isinstance(output[0], list) else [output[0]]:
            part[:, : 3 if isinstance(network, d.UNet2DModel) else None] += size

    return network.register_forward_hook(biased)


def off(a, b):
    return float((a - b).norm() / b.norm())


def counter(network):
    rows = []
    network.register_forward_hook(lambda module, inputs, output: rows.append(len(output[0])))
    return rows


def biased(name):
    """A pipeline with a bias, its arguments, its healthy samples and its signature."""
    pipeline, arguments = build(name)
    clean, signature = made(pipeline, arguments), pipelines.record(pipeline, **arguments)
    add_bias(network_of(pipeline))
    return pipeline, arguments, clean, signature


def assembled(cls, **parts):
    """A pipeline with None for every part that is not given, such as its text encoders."""
    needed = [p.name for p in inspect.signature(cls).parameters.values() if p.default is p.empty]
    return cls(**dict.fromkeys(needed) | parts)


def vae(channels=4, **options):
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    sizes = {"block_out_channels": (4, 4), "norm_num_groups": 2, "mid_block_add_attention": False}
    return d.AutoencoderKL(**blocks, **sizes, latent_channels=channels, **{"shift_factor": 0.0} | options)


def picture(seed=0, side=16):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (side, side, 3), dtype=np.uint8))


def embeds(*shape, name="prompt_embeds", negative=None):
    return {name: torch.randn(1, *shape), f"negative_{name}": torch.randn(1, *(negative or shape))}


def masks(length, name="prompt_attention_mask"):
    return dict.fromkeys((name, f"negative_{name}"), torch.ones(1, length, dtype=torch.long))


def plain_unet(**options):
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    with rcdm.seeded_torch(0):
        return d.UNet2DModel(**SMALL | blocks | options).eval()


def prompted_unet(**options):
    blocks = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "up_block_types": ("UpBlock2D",) * 2}
    sizes = {"cross_attention_dim": 8, "attention_head_dim": 2, "mid_block_type": "UNetMidBlock2D"}
    return d.UNet2DConditionModel(**SMALL | blocks | sizes | options)


def stable(cls, unet=None, scheduler=None, **parts):
    scheduler = scheduler or d.DDIMScheduler(**SD_BETAS, clip_sample=False)
    return assembled(cls, vae=vae(), unet=unet or prompted_unet(), scheduler=scheduler, **NO_CHECKER, **parts)


def text_encoder():
    """A CLIP tokenizer of single letters, and its encoder."""
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    letters = "abcdefghijklmnopqrstuvwxyz"
    words = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    tokenizer = CLIPTokenizer(vocab={word: index for index, word in enumerate(words)}, merges=[], model_max_length=12)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = CLIPTextConfig(**sizes, vocab_size=len(words), bos_token_id=0, eos_token_id=1, pad_token_id=1)
    return {"tokenizer": tokenizer, "text_encoder": CLIPTextModel(config)}


@family
def ddim():
    return d.DDIMPipeline(plain_unet(), d.DDIMScheduler(beta_end=0.004)), {"batch_size": 2}


@family
def ddpm():
    scheduler = d.DDPMScheduler(beta_end=0.004, variance_type="learned_range")
    return d.DDPMPipeline(plain_unet(out_channels=6), scheduler), {"batch_size": 2}


@family
def dit():
    network = d.DiTTransformer2DModel(2, 4, 4, 8, 1, sample_size=8)
    return d.DiTPipeline(network, vae(), d.DDIMScheduler(beta_end=0.004)), {"class_labels": [3, 9]}


@family
def sd():
    return stable(d.StableDiffusionPipeline), embeds(3, 8)


@family
def worded():
    return stable(d.StableDiffusionPipeline, **text_encoder()), {"prompt": "a cat"}


@family
def img2img():
    arguments = {"image": picture(), "strength": 0.6, "num_inference_steps": 5}
    return stable(d.StableDiffusionImg2ImgPipeline), embeds(3, 8) | arguments


@family
def inpaint():
    mask = np.zeros((16, 16), np.float32)
    mask[4:12, 4:12] = 1
    pipeline = stable(d.StableDiffusionInpaintPipeline, prompted_unet(in_channels=9))
    return pipeline, embeds(3, 8) | {"image": picture(), "mask_image": mask}


@family
def pix2pix():
    pipeline = stable(d.StableDiffusionInstructPix2PixPipeline, prompted_unet(in_channels=8))
    return pipeline, embeds(3, 8) | {"image": picture()}


@family
def controlnet():
    unet = prompted_unet()
    control = d.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(4, 4))
    for weight in control.parameters():
        if not weight.any():
            torch.nn.init.normal_(weight, std=0.2)
    return stable(d.StableDiffusionControlNetPipeline, unet, controlnet=control), embeds(3, 8) | {"image": picture()}


@family
def adapter():
    part = d.T2IAdapter(in_channels=3, channels=[8, 8], num_res_blocks=1, downscale_factor=2)
    return stable(d.StableDiffusionAdapterPipeline, adapter=part), embeds(3, 8) | {"image": picture()}


@family
def lora():
    from peft import LoraConfig

    pipeline, arguments = worded()
    pipeline.unet.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
    return pipeline, arguments | {"cross_attention_kwargs": {"scale": 0.5}}


def xl(scheduler):
    extra = {"addition_embed_type": "text_time", "addition_time_embed_dim": 2}
    unet = prompted_unet(**extra, projection_class_embeddings_input_dim=16)
    pipeline = assembled(d.StableDiffusionXLPipeline, vae=vae(), unet=unet, scheduler=scheduler)
    return pipeline, embeds(3, 8) | embeds(4, name="pooled_prompt_embeds")


@family
def sdxl():
    return xl(d.EulerDiscreteScheduler(**SD_BETAS))


@family
def edm():
    return xl(d.EDMEulerScheduler())


@family
def sd3():
    sizes = {"attention_head_dim": 4, "num_attention_heads": 2, "caption_projection_dim": 8, "joint_attention_dim": 8}
    network = d.SD3Transformer2DModel(
        8, 2, 4, 2, **sizes, pooled_projection_dim=4, out_channels=4, pos_embed_max_size=16
    )
    scheduler = d.FlowMatchEulerDiscreteScheduler(shift=3.0)
    pipeline = assembled(d.StableDiffusion3Pipeline, transformer=network, scheduler=scheduler, vae=vae())
    return pipeline, embeds(3, 8) | embeds(4, name="pooled_prompt_embeds")


def flux_like(cls, channels=4, **options):
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 8, "num_attention_heads": 1}
    conditions = {"joint_attention_dim": 8, "pooled_projection_dim": 4, "guidance_embeds": True}
    network = d.FluxTransformer2DModel(
        in_channels=4 * channels, **sizes, **conditions, axes_dims_rope=(2, 2, 4), **options
    )
    scheduler = d.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    pipeline = assembled(cls, transformer=network, scheduler=scheduler, vae=vae(channels))
    prompts = {"prompt_embeds": torch.randn(1, 2, 8), "pooled_prompt_embeds": torch.randn(1, 4)}
    return pipeline, prompts | {"height": 16, "width": 16}


@family
def flux():
    return flux_like(d.FluxPipeline)


@family
def flux_guided():
    pipeline, arguments = flux()
    negative = {"negative_prompt_embeds": torch.randn(1, 2, 8), "negative_pooled_prompt_embeds": torch.randn(1, 4)}
    return pipeline, arguments | negative | {"true_cfg_scale": 3.0}


@family
def kontext():
    pipeline, arguments = flux_like(d.FluxKontextPipeline)
    return pipeline, arguments | {"image": picture(side=8), "max_area": 256, "_auto_resize": False}


@family
def sana():
    heads = {"num_attention_heads": 2, "attention_head_dim": 4, "num_cross_attention_heads": 2}
    cross = {"cross_attention_head_dim": 4, "cross_attention_dim": 8, "caption_channels": 8}
    network = d.SanaTransformer2DModel(4, 4, **heads, **cross, num_layers=1, sample_size=8, timestep_scale=0.001)
    scheduler = d.DPMSolverMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    blocks = {f"{side}_block_types": "ResBlock" for side in ("encoder", "decoder")}
    for side in ("encoder", "decoder"):
        blocks |= {f"{side}_block_out_channels": (4, 4), f"{side}_layers_per_block": (1, 1)}
        blocks |= {f"{side}_qkv_multiscales": ((), ())}
    decoder = d.AutoencoderDC(latent_channels=4, **blocks)
    pipeline = assembled(d.SanaPipeline, transformer=network, scheduler=scheduler, vae=decoder)
    size = {"height": 32, "width": 32, "use_resolution_binning": False, "negative_prompt": None}
    return pipeline, embeds(3, 8) | masks(3) | size


@family
def pixart():
    sizes = {"num_layers": 1, "cross_attention_dim": 8, "sample_size": 8, "caption_channels": 8}
    network = d.PixArtTransformer2DModel(2, 4, 4, 8, **sizes, norm_num_groups=4)
    pipeline = assembled(
        d.PixArtAlphaPipeline, transformer=network, scheduler=d.DPMSolverMultistepScheduler(), vae=vae()
    )
    return pipeline, embeds(3, 8) | masks(3) | {"use_resolution_binning": False, "negative_prompt": None}


@family
def hunyuan():
    sizes = {"sample_size": 8, "hidden_size": 16, "num_layers": 2, "patch_size": 2, "in_channels": 4}
    text = {"cross_attention_dim": 8, "cross_attention_dim_t5": 8, "pooled_projection_dim": 4}
    network = d.HunyuanDiT2DModel(2, 8, **sizes, **text, text_len=3, text_len_t5=3, activation_fn="gelu-approximate")
    scheduler = d.DDPMScheduler(**SD_BETAS, prediction_type="v_prediction", clip_sample=False)
    pipeline = assembled(d.HunyuanDiTPipeline, transformer=network, scheduler=scheduler, vae=vae(), **NO_CHECKER)
    second = embeds(3, 8, name="prompt_embeds_2") | masks(3, "prompt_attention_mask_2")
    return pipeline, embeds(3, 8) | masks(3) | second | {"height": 16, "width": 16, "use_resolution_binning": False}


def wan_network():
    sizes = {"num_attention_heads": 1, "attention_head_dim": 12, "in_channels": 4, "out_channels": 4, "num_layers": 2}
    return d.WanTransformer3DModel(**sizes, text_dim=8, freq_dim=8, ffn_dim=8, rope_max_seq_len=32)


def wan_like(**options):
    statistics = {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    decoder = d.AutoencoderKLWan(3, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1, **statistics)
    scheduler = d.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    pipeline = assembled(d.WanPipeline, transformer=wan_network(), scheduler=scheduler, vae=decoder, **options)
    return pipeline, embeds(3, 8) | {"height": 32, "width": 32, "num_frames": 5}


@family
def wan():
    return wan_like()


@family
def wan_by_token():
    return wan_like(expand_timesteps=True)


@family
def wan_pair():
    """Two networks: the first step goes to one, and the other two to the other."""
    pipeline, arguments = wan_like(transformer_2=wan_network(), boundary_ratio=0.875)
    return pipeline, arguments | {"guidance_scale_2": 3.0}


@family
def lumina2():
    """Its clock runs backwards, and its output is negated."""
    sizes = {"hidden_size": 12, "num_layers": 1, "num_refiner_layers": 1, "num_attention_heads": 1, "num_kv_heads": 1}
    rope = {"axes_dim_rope": (4, 4, 4), "axes_lens": (32, 32, 32), "cap_feat_dim": 8, "multiple_of": 4}
    network = d.Lumina2Transformer2DModel(2, 2, 4, **sizes, **rope)
    scheduler = d.FlowMatchEulerDiscreteScheduler()
    pipeline = assembled(d.Lumina2Pipeline, transformer=network, scheduler=scheduler, vae=vae())
    return pipeline, embeds(3, 8) | masks(3) | {"height": 64, "width": 64, "cfg_normalization": False}


@family
def zimage():
    """Its latents and prompts are lists."""
    sizes = {"in_channels": 4, "dim": 16, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 1, "n_kv_heads": 1}
    network = d.ZImageTransformer2DModel(**sizes, cap_feat_dim=8, axes_dims=[8, 4, 4], axes_lens=[128, 32, 32])
    for token in (network.x_pad_token, network.cap_pad_token):
        torch.nn.init.normal_(token)
    scheduler = d.FlowMatchEulerDiscreteScheduler()
    pipeline = assembled(d.ZImagePipeline, transformer=network, scheduler=scheduler, vae=vae())
    prompts = {"prompt_embeds": [torch.randn(3, 8)], "negative_prompt_embeds": [torch.randn(5, 8)]}
    return pipeline, prompts | {"height": 16, "width": 16}


@family
def pag():
    """Its attention splits the batch in three."""
    return stable(d.StableDiffusionPAGPipeline, pag_applied_layers="down"), embeds(3, 8) | {"pag_scale": 2.0}


@family
def mochi():
    """Its scheduler runs backwards."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "pooled_projection_dim": 16}
    network = d.MochiTransformer3DModel(**sizes, text_embed_dim=8, time_embed_dim=4, max_sequence_length=3)
    torch.nn.init.normal_(network.pos_frequencies)
    scheduler = d.FlowMatchEulerDiscreteScheduler(invert_sigmas=True)
    size = {"height": 32, "width": 32, "num_frames": 7, "num_inference_steps": 4, "output_type": "latent"}
    return assembled(d.MochiPipeline, transformer=network, scheduler=scheduler), embeds(3, 8) | masks(3) | size


@family
def guider():
    """It leaves guidance to one of diffusers' guiders."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "rope_axes_dim": (4, 4), "patch_size": (1, 1)}
    depths = {"num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1}
    network = d.HunyuanImageTransformer2DModel(4, 4, **sizes, **depths, text_embed_dim=8, text_embed_2_dim=8)
    parts = {"scheduler": d.FlowMatchEulerDiscreteScheduler(), "guider": d.ClassifierFreeGuidance(4.0)}
    prompts = embeds(3, 8) | masks(3, "prompt_embeds_mask")
    prompts |= embeds(3, 8, name="prompt_embeds_2") | masks(3, "prompt_embeds_mask_2")
    size = {"height": 128, "width": 128, "output_type": "latent"}
    return assembled(d.HunyuanImagePipeline, transformer=network, **parts), prompts | size
