"""Pipelines with random weights, in the shapes of FLUX.1-dev and SDXL. The numbers are their published configurations'.

Build them under `accelerate.init_empty_weights()` for a dry run.
"""

import string
from typing import Any

import diffusers as d
import torch
import transformers as t

_CLIP_L = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 12}
_CLIP_G = {"hidden_size": 1280, "intermediate_size": 5120, "num_attention_heads": 20, "num_hidden_layers": 32}
_T5_XXL = {"d_model": 4096, "d_ff": 10240, "d_kv": 64, "num_heads": 64, "num_layers": 24, "vocab_size": 32128}
_FLUX_SCHEDULER = {"use_dynamic_shifting": True, "shift": 3.0}
_HEAD = 64


def tokenizer() -> Any:
    """Of single letters. Prompts are padded, so its words make no difference to a cost."""
    words = ["<|startoftext|>", "<|endoftext|>", *string.ascii_lowercase, *(f"{x}</w>" for x in string.ascii_lowercase)]
    return t.CLIPTokenizer(vocab={word: index for index, word in enumerate(words)}, merges=[], model_max_length=77)


def decoder(channels: int, widths: tuple[int, ...] = (128, 256, 512, 512), **options: Any) -> Any:
    down, up = ("DownEncoderBlock2D",) * len(widths), ("UpDecoderBlock2D",) * len(widths)
    return d.AutoencoderKL(
        down_block_types=down, up_block_types=up, block_out_channels=widths, latent_channels=channels, **options
    )


def flux_dev() -> Any:
    sizes = {"num_layers": 19, "num_single_layers": 38, "num_attention_heads": 24, "attention_head_dim": 128}
    network = d.FluxTransformer2DModel(**sizes, joint_attention_dim=4096, guidance_embeds=True)
    no_convolutions = {"use_quant_conv": False, "use_post_quant_conv": False}
    return d.FluxPipeline(
        d.FlowMatchEulerDiscreteScheduler(**_FLUX_SCHEDULER),
        decoder(16, layers_per_block=2, sample_size=1024, shift_factor=0.1159, **no_convolutions),
        t.CLIPTextModel(t.CLIPTextConfig(**_CLIP_L)),
        tokenizer(),
        t.T5EncoderModel(t.T5Config(**_T5_XXL, feed_forward_proj="gated-gelu")),
        tokenizer(),
        network,
    )


def sdxl() -> Any:
    network = d.UNet2DConditionModel(
        sample_size=128,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(320, 640, 1280),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    return d.StableDiffusionXLPipeline(
        decoder(4, layers_per_block=2, sample_size=1024),
        t.CLIPTextModel(t.CLIPTextConfig(**_CLIP_L)),
        t.CLIPTextModelWithProjection(t.CLIPTextConfig(**_CLIP_G, projection_dim=1280)),
        tokenizer(),
        tokenizer(),
        network,
        d.EulerDiscreteScheduler(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", steps_offset=1),
        add_watermarker=False,
    )


def small_flux(width: int, depth: int) -> Any:
    """With `depth` single blocks and half as many double ones, as FLUX.1-dev has. Its other parts are tiny."""
    tiny = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    heads = {"num_attention_heads": width // _HEAD, "attention_head_dim": _HEAD, "axes_dims_rope": (8, 28, 28)}
    conditions = {"joint_attention_dim": 32, "pooled_projection_dim": 32, "guidance_embeds": True}
    return d.FluxPipeline(
        d.FlowMatchEulerDiscreteScheduler(**_FLUX_SCHEDULER),
        decoder(16, (8, 8), norm_num_groups=4, shift_factor=0.0, mid_block_add_attention=False),
        t.CLIPTextModel(t.CLIPTextConfig(**tiny, vocab_size=64, bos_token_id=0, eos_token_id=1)),
        tokenizer(),
        t.T5EncoderModel(t.T5Config(d_model=32, d_ff=32, d_kv=16, num_heads=2, num_layers=1, vocab_size=64)),
        tokenizer(),
        d.FluxTransformer2DModel(num_layers=depth // 2, num_single_layers=depth, **heads, **conditions),
    )


LARGE = {"FLUX.1-dev": (flux_dev, torch.bfloat16, 28), "SDXL": (sdxl, torch.float32, 30)}
"""How each is built, the precision that it is published in, and its usual steps."""
