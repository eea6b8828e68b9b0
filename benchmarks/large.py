"""On a GPU: compress a random model of FLUX.1-dev's shape beside its dry run, then sample from that `comfy` file.

    python benchmarks/large.py

It needs about 50 GB of host memory and 100 GB of disk. Random weights show memory and speed, and nothing of quality.
"""

import argparse
import copy
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import shapes
import torch
from accelerate import init_empty_weights
from measure import Row, alternated, measured
from torch import nn

import rcdm
from rcdm.base.cluster import cluster
from rcdm.calibration.budget import FEWEST_SAMPLES
from rcdm.core.skeleton import skeleton
from rcdm.core.streaming import stream
from rcdm.pipelines.calling.hollow import parts_of

CALL = {"height": 1024, "width": 1024, "num_inference_steps": 4}
SMOKE_CALL = {"height": 8, "width": 8, "num_inference_steps": 2, "max_sequence_length": 4}


def random_pipeline(smoke: bool) -> Any:
    """In bf16 and on the host, and streamed to the device as the commands would have it."""
    with init_empty_weights():
        pipeline = (shapes.small_flux(128, 1) if smoke else shapes.flux_dev()).to(torch.bfloat16)
    for part in parts_of(pipeline).values():
        for module in part.eval().modules():
            for key, x in module.named_parameters(recurse=False):
                values = torch.empty_like(x, device=cluster().device).normal_(0, x[0].numel() ** -0.5)
                values = values if x.ndim > 1 else values.fill_(key == "weight")
                module._parameters[key] = nn.Parameter(values.cpu(), requires_grad=False)
        stream(part, cluster().device)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def compressing(pipeline: Any, call: dict[str, Any], file: Path, bits: float) -> str:
    options = {"calls": [call], "format": "comfy", "bits": bits, "samples": FEWEST_SAMPLES}
    needs = rcdm.estimate("compress", pipeline, **options)
    cost, _ = measured(lambda: rcdm.compress(pipeline, **options).save(file))
    size = needs.host_memory if needs.device.type == "cpu" else needs.device_memory  # as `measured` takes it
    return (
        "| Work | Dry run | Measured |\n|---|---|---|\n"
        f"| Compress to `comfy` at {bits:g} bits | {needs.seconds:.3g} s, {size / 1e6:,.0f} MB | {cost} |"
    )


def sampling(pipeline: Any, call: dict[str, Any], file: Path) -> Row:
    """diffusers alone runs both networks, each with the device to itself. Prompts are encoded beforehand."""
    device, healthy = cluster().device, pipeline.transformer
    with torch.no_grad():
        encoded = pipeline.encode_prompt(
            "a cat", device=device, max_sequence_length=call.get("max_sequence_length", 512)
        )
    call = call | {"prompt_embeds": encoded[0], "pooled_prompt_embeds": encoded[1], "output_type": "latent"}
    healthy.save_config(file.parent / "config")
    quantised = type(healthy).from_single_file(
        str(file),
        config=str(file.parent / "config"),
        quantization_config=diffusers.ComfyQuantizationConfig(torch.bfloat16),
        torch_dtype=torch.bfloat16,
    )
    costs = []
    for network in (skeleton(healthy), quantised):
        twin = copy.copy(pipeline)
        vars(twin)["transformer"] = nn.Module.to(network, device)
        costs += alternated([partial(twin, **call)], rounds=3)
        nn.Module.to(network, "cpu")
    return Row("Sample from the `comfy` file, against bf16", *costs, "The network's calls alone")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--smoke", action="store_true", help="tiny sizes on any device, to check that the code runs")
    smoke = parser.parse_args().smoke
    pipeline, call = random_pipeline(smoke), SMOKE_CALL if smoke else CALL
    with tempfile.TemporaryDirectory(dir=".") as folder:
        os.environ["XDG_CACHE_HOME"] = str(Path(folder).resolve())  # an earlier calibration would shorten the work
        file = Path(folder, "network.safetensors")
        print(compressing(pipeline, call, file, 8 if smoke else 6), flush=True)
        print(f"\n{Row.HEADER}\n{sampling(pipeline, call, file)}")


if __name__ == "__main__":
    main()
