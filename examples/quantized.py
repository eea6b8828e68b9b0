"""Quantise a published network with optimum-quanto, repair it, and measure the result at seeds of our own.

Run it as `python quantized.py [BITS]`, with 4 or 2. It needs diffusers and optimum-quanto, and 8 minutes of one core.
"""

import copy
import math
import sys
import time

import torch
from diffusers import DDIMPipeline
from optimum.quanto import freeze, quantize

import rcdm
from rcdm import pipelines

CALL = {"num_inference_steps": 20}

healthy = DDIMPipeline.from_pretrained("google/ddpm-cifar10-32")
degraded = copy.deepcopy(healthy)
quantize(degraded.unet, weights=f"qint{sys.argv[1] if len(sys.argv) > 1 else 4}")
freeze(degraded.unet)

started = time.process_time()
repair = rcdm.repair(degraded, healthy, calls=[CALL])
print(f"{repair}\nFitted in {time.process_time() - started:.0f} s of CPU time.")
print(f"It has {repair.parameters / repair.network_parameters:.1%} of the network's parameters.")


def pictures(pipeline: DDIMPipeline) -> tuple[torch.Tensor, float]:
    pipeline.set_progress_bar_config(disable=True)
    started = time.process_time()
    images = pipeline(batch_size=32, generator=torch.Generator().manual_seed(0), output_type="np", **CALL).images
    return torch.from_numpy(images), time.process_time() - started


clean, _ = pictures(healthy)
results = {"No repair": pictures(degraded)}
with pipelines.attach(degraded, repair=repair):
    results["Repaired"] = pictures(degraded)
for name, (images, seconds) in results.items():
    print(f"{name}: {-10 * math.log10((images - clean).square().mean()):.1f} dB, in {seconds:.0f} s")
