"""Trains a small text-to-image diffusers pipeline: a flow-matching transformer on captioned MNIST.

    python benchmarks/flow_subject.py OUT

This takes about 15 minutes on one CPU core. `OUT/pipeline` is an ordinary `CogView4Pipeline`, which
`DiffusionPipeline.from_pretrained` loads. That class is used because it takes any text encoder, keeps a short
prompt short, and draws at the network's own size by default. Its text encoder is MiniLM, and its autoencoder
is set by hand to pass pixels through. `OUT/prompts.txt` and `OUT/unseen.txt` share no prompt: fit on the first,
and measure on the second. `--wide` trains a second subject, whose layers are 256 wide, so that GGUF's K-quants apply.
"""

import argparse
import itertools
import random
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import AutoencoderTiny, CogView4Pipeline, CogView4Transformer2DModel, FlowMatchEulerDiscreteScheduler
from torch import Tensor
from torchvision.datasets import MNIST
from torchvision.utils import save_image
from transformers import AutoModel, AutoTokenizer

from rcdm.base.devices import fastest_precision
from rcdm.base.optimizer import Muon, rate_at

TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SIZE = 32
DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
# The words for the lowest and the highest third of each measure within a digit's class; the middle third has none.
ADJECTIVES = (("thin", "", "thick"), ("upright", "", "slanted"), ("narrow", "", "wide"))
WORD_DROPOUT = 0.3
CAPTION_DROPOUT = 0.1
# Steps, and pictures in a step.
SCHEDULE, WIDE_SCHEDULE = (4500, 64), (1500, 24)
RATE = 4e-3
SAVE_EVERY = 500


def caption(words: tuple[str, ...]) -> str:
    phrase = " ".join(word for word in words if word)
    return f"an {phrase}" if phrase.startswith(("upright", "eight")) else f"a {phrase}"


CAPTIONS = [caption(words) for words in itertools.product(*ADJECTIVES, DIGITS)]


def measures(ink: Tensor) -> Tensor:
    """Stroke width, slant and width of (n, height, width) pictures in [0, 1], as (n, 3)."""
    area = ink.sum((1, 2))
    outline = torch.hypot(*torch.gradient(ink, dim=(1, 2))).sum((1, 2))
    grid = torch.arange(ink.shape[-1], dtype=ink.dtype)

    def mean(values: Tensor) -> Tensor:
        return ((ink * values).sum((1, 2)) / area)[:, None, None]

    x, y = grid - mean(grid), grid[:, None] - mean(grid[:, None])
    shear = mean(x * y) / mean(y * y)
    width = mean((x - shear * y) ** 2)
    return torch.stack([area / outline, shear.abs().flatten(), width.flatten()], dim=1)


def thirds(values: Tensor, labels: Tensor) -> Tensor:
    """Which third of its class each value lies in: 0, 1 or 2."""
    found = torch.empty(values.shape, dtype=torch.long)
    for label in labels.unique():
        own = labels == label
        found[own] = values[own].argsort(0).argsort(0) * 3 // own.sum()
    return found


def pass_through_autoencoder() -> AutoencoderTiny:
    """An autoencoder whose scaled latents are the pixels."""
    scale = 100.0  # keeps the decoder's input where its tanh is linear
    vae = AutoencoderTiny(
        in_channels=1,
        out_channels=1,
        latent_channels=1,
        encoder_block_out_channels=(1,),
        decoder_block_out_channels=(1,),
        num_encoder_blocks=(0,),
        num_decoder_blocks=(0,),
        scaling_factor=scale,
    ).requires_grad_(False)
    convolutions = [layer for layer in vae.modules() if isinstance(layer, torch.nn.Conv2d)]
    gains_and_biases = [(1.0, 0.0), (2 / scale, -1 / scale), (scale / 2, 0.5), (1.0, 0.0)]
    for layer, (gain, bias) in zip(convolutions, gains_and_biases, strict=True):
        torch.nn.init.dirac_(layer.weight).mul_(gain)
        layer.bias.fill_(bias)
    return vae


def untrained_pipeline(wide: bool = False) -> CogView4Pipeline:
    text_encoder = AutoModel.from_pretrained(TEXT_ENCODER)
    transformer = CogView4Transformer2DModel(
        patch_size=4,
        in_channels=1,
        out_channels=1,
        num_layers=3 if wide else 4,
        attention_head_dim=32,
        num_attention_heads=8 if wide else 3,
        text_embed_dim=text_encoder.config.hidden_size,
        time_embed_dim=32,
        condition_dim=4,
        sample_size=SIZE,
        rope_axes_dim=(16, 16),
    )
    # As in DiT, every block and the output start at zero.
    for layer in [transformer.proj_out, *(block.norm1.linear for block in transformer.transformer_blocks)]:
        torch.nn.init.zeros_(layer.weight)
        torch.nn.init.zeros_(layer.bias)
    # The pipeline pads on the left. So must the tokenizer, or a prompt's embedding depends on the rest of its batch.
    tokenizer = AutoTokenizer.from_pretrained(TEXT_ENCODER, padding_side="left")
    return CogView4Pipeline(
        tokenizer, text_encoder, pass_through_autoencoder(), transformer, FlowMatchEulerDiscreteScheduler()
    )


def train(pipeline: CogView4Pipeline, data: MNIST, steps: int, batch: int, out: Path) -> None:
    ink = data.data / 255
    levels = thirds(measures(ink), data.targets)
    pictures = F.pad(ink, [(SIZE - ink.shape[-1]) // 2] * 4)[:, None] * 2 - 1
    with torch.no_grad():
        embeddings, _ = pipeline.encode_prompt([*CAPTIONS, ""], do_classifier_free_guidance=False)
    network = pipeline.transformer
    optimizer = Muon(network.parameters(), RATE, weight_decay=0.01)
    size = torch.full((batch, 2), float(SIZE))
    bf16 = fastest_precision(torch.device("cpu")) == "bf16"
    start, total = time.process_time(), 0.0
    for step in range(steps):
        rows = torch.randint(len(pictures), (batch,))
        words = levels[rows].masked_fill(torch.rand(batch, len(ADJECTIVES)) < WORD_DROPOUT, 1)
        index = (words * torch.tensor([9, 3, 1])).sum(1) * len(DIGITS) + data.targets[rows]
        index[torch.rand(batch) < CAPTION_DROPOUT] = len(CAPTIONS)
        x_0 = pictures[rows]
        noise = torch.randn_like(x_0)
        # Half of the times are logit-normal, where most is learned. The rest cover the ends, where samplers start.
        t = torch.where(torch.rand(batch) < 0.5, torch.randn(batch).add(0.5).sigmoid(), torch.rand(batch))
        x_t = x_0.lerp(noise, t[:, None, None, None])
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            velocity = network(x_t, embeddings[index], 1000 * t, size, size, torch.zeros_like(size)).sample
        loss = F.mse_loss(velocity.float(), noise - x_0)
        loss.backward()
        optimizer.param_groups[0]["lr"] = RATE * rate_at(step, steps, warmup=100, decay=0.6)
        optimizer.step()
        optimizer.zero_grad()
        total += loss.item()
        if (step + 1) % SAVE_EVERY == 0:
            print(f"step {step + 1}: loss {total / SAVE_EVERY:.4f}, {time.process_time() - start:.0f} s", flush=True)
            network.save_pretrained(out / "pipeline" / "transformer")
            total = 0.0
    network.save_pretrained(out / "pipeline" / "transformer")


def write_prompts(out: Path, each: int = 4) -> None:
    """Two lists with no prompt in common, and `each` prompts for every digit in both."""
    shuffled = [random.Random(digit).sample(CAPTIONS[digit :: len(DIGITS)], 2 * each) for digit in range(len(DIGITS))]
    prompts = [prompt for row in zip(*shuffled, strict=True) for prompt in row]
    half = len(prompts) // 2
    (out / "prompts.txt").write_text("\n".join(prompts[:half]) + "\n", encoding="utf-8")
    (out / "unseen.txt").write_text("\n".join(prompts[half:]) + "\n", encoding="utf-8")


def draw(out: Path) -> None:
    """A row of digits for each adjective, from the saved pipeline."""
    pipeline = CogView4Pipeline.from_pretrained(out / "pipeline")
    prompts = [caption((word, digit)) for words in ADJECTIVES for word in words if word for digit in DIGITS]
    generator = torch.Generator().manual_seed(0)
    drawn = pipeline(prompts, num_inference_steps=20, guidance_scale=2.0, generator=generator, output_type="pt")
    save_image(drawn.images, out / "digits.png", nrow=len(DIGITS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--wide", action="store_true")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--data", default="~/.cache/rcdm", help="where torchvision keeps MNIST")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    pipeline = untrained_pipeline(arguments.wide)
    pipeline.save_pretrained(arguments.out / "pipeline")
    write_prompts(arguments.out)
    print(f"{pipeline.transformer.num_parameters():,} parameters", flush=True)
    steps, batch = WIDE_SCHEDULE if arguments.wide else SCHEDULE
    train(pipeline, MNIST(arguments.data, download=True), arguments.steps or steps, batch, arguments.out)
    draw(arguments.out)


if __name__ == "__main__":
    main()
