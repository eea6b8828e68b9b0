"""A single-file checkpoint in a family's original names, and rounding a network into a format's file."""

import diffusers as d
import tiny_pipelines
import torch
from safetensors.torch import save_file

import rcdm
from rcdm.formats import Floats, Quantised

WIDTH = 32
PREFIX = "model.diffusion_model."


def sd3_pipeline():
    """Its rows are long enough to be quantised."""
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "caption_projection_dim": WIDTH}
    conditions = {"joint_attention_dim": WIDTH, "pooled_projection_dim": 4}
    with rcdm.seeded_torch(0):
        network = d.SD3Transformer2DModel(8, 2, 4, 2, **sizes, **conditions, out_channels=4, pos_embed_max_size=4)
        parts = {"scheduler": d.FlowMatchEulerDiscreteScheduler(), "vae": tiny_pipelines.vae()}
        pipeline = tiny_pipelines.assembled(d.StableDiffusion3Pipeline, transformer=network.eval(), **parts)
        call = tiny_pipelines.embeds(3, WIDTH) | tiny_pipelines.embeds(4, name="pooled_prompt_embeds")
    pipeline.set_progress_bar_config(disable=True)
    return pipeline, call | {"num_inference_steps": 2}


def sd3_checkpoint(path):
    """Random weights for `sd3_pipeline`'s network, with q, k and v fused, and shift before scale."""
    w = WIDTH
    layers = {"x_embedder.proj": (w, 4, 2, 2), "context_embedder": (w, w), "final_layer.linear": (16, w)}
    layers |= {"t_embedder.mlp.0": (w, 256), "t_embedder.mlp.2": (w, w), "y_embedder.mlp.0": (w, 4)}
    layers |= {"y_embedder.mlp.2": (w, w), "final_layer.adaLN_modulation.1": (2 * w, w)}
    last = {"attn.qkv": (3 * w, w), "adaLN_modulation.1": (2 * w, w)}
    block = last | {"adaLN_modulation.1": (6 * w, w), "attn.proj": (w, w), "mlp.fc1": (4 * w, w), "mlp.fc2": (w, 4 * w)}
    for side, own in {"0.x": block, "0.context": block, "1.x": block, "1.context": last}.items():
        layers |= {f"joint_blocks.{side}_block.{name}": shape for name, shape in own.items()}
    with rcdm.seeded_torch(1):
        tensors = {"pos_embed": torch.randn(1, 16, w)}
        for name, shape in layers.items():
            tensors |= {
                f"{name}.weight": torch.randn(shape) / shape[1] ** 0.5,
                f"{name}.bias": torch.randn(shape[0]) / 9,
            }
    tensors = {PREFIX + name: x for name, x in tensors.items()}
    save_file(tensors | {"another_part.weight": torch.ones(2, 2)}, path)
    return tensors


def rounded(format, original, wanted):
    """Each layer at the nearest values of a type. The `wanted` types take turns, and each bias is moved a little."""
    network, layers = original.network, {}
    groups = {name: [name] for name, x in network.named_modules() if isinstance(x, torch.nn.Linear)}
    groups |= {name: tied for tied in format.tied(original) for name in tied}
    for turn, (name, names) in enumerate(groups.items()):
        offered = {x.name: x for x in format.types(name, network.get_submodule(name), original)}
        usable = [offered[x] for x in wanted if x in offered]
        if name in layers or not usable:
            continue
        type, modules = usable[turn % len(usable)], [network.get_submodule(x) for x in names]
        weight, start = torch.cat([x.weight.detach().float() for x in modules]), 0
        whole = None if isinstance(type, Floats) else type.lattice(weight, torch.ones(weight.shape[1]), weight.shape)
        for part, module in zip(names, modules, strict=True):
            rows = slice(start, start := start + module.out_features)
            codes = whole[rows].nearest(weight[rows]) if whole else weight[rows].to(type.dtype)
            bias = None if module.bias is None else (module.bias.detach() + 0.01).bfloat16().float()
            layers[part] = Quantised(type, codes, whole[rows] if whole else None, bias, largest_input=8.0)
    return layers
