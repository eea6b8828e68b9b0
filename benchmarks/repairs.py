"""How well repairs locate and mend, and what they cost to serve: python benchmarks/repairs.py [FLOW_PIPELINE_FOLDER].

The folder is the one that flow_subject.py writes, with its two files of prompts beside it. Times are CPU seconds.
"""

import copy
import math
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from attrs import evolve
from diffusers import DiffusionPipeline
from optimum.quanto import freeze, quantize

import rcdm
from rcdm import pipelines
from rcdm.registry import get_error_model

NETWORKS = ("mnist-unet", "cifar10-unet", "cifar10-uvit")
TRIALS, ROUNDS = 20, 15


def seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def overhead(plain: Callable[[], object], repaired: Callable[[], object]) -> str:
    """From the total times of runs that take turns, so that the occasional check counts too."""
    pairs = [(seconds(repaired), seconds(plain)) for _ in range(ROUNDS + 1)][1:]
    return f"{sum(ours for ours, _ in pairs) / sum(theirs for _, theirs in pairs) - 1:+.0%}"


def ranking() -> None:
    """One random layer gets noise of a third of its size, and every other one is quantised to 8 bits."""
    first = 0
    for trial in range(TRIALS):
        healthy, chance = rcdm.load(f"builtin:{NETWORKS[trial % 3]}"), np.random.default_rng(1000 + trial)
        module = get_error_model("quantize", bits=8).weights(healthy.module)
        name = chance.choice([n for n, x in module.named_modules() if isinstance(x, torch.nn.Linear | torch.nn.Conv2d)])
        weight = module.get_submodule(name).weight
        weight += weight.std() / 3 * torch.from_numpy(chance.normal(size=weight.shape)).float()
        ranked = list(rcdm.diagnose(evolve(healthy, module=module), healthy=healthy).layers)
        first += ranked[:1] == [name]
        if ranked[:1] != [name]:
            print(f"  {NETWORKS[trial % 3]}: {name} came after {ranked[: ranked.index(name)]}")
    print(f"The damaged layer was ranked first in {first} of {TRIALS} trials.")


def serving(name: str) -> None:
    healthy = rcdm.load(f"builtin:{name}")
    degraded = evolve(healthy, module=get_error_model("quantize", bits=4).weights(healthy.module))
    repair = rcdm.repair(degraded, healthy, steps=0)
    with tempfile.TemporaryDirectory() as folder:
        repair.save(Path(folder, "repair"))
        print(f"{name}: {repair}\nIt loads in {seconds(lambda: rcdm.Repair.load(Path(folder, 'repair'))):.3f} s.")
    runs = [rcdm.Generation(degraded, controller=c) for c in (None, rcdm.Fitted(fitted=repair))]
    for batch in (1, 16):
        print(f"At batch {batch}:", overhead(*(lambda run=run, n=batch: run.batch(range(n)) for run in runs)))


def flow(folder: Path) -> None:
    healthy, call = DiffusionPipeline.from_pretrained(folder), {"num_inference_steps": 12, "guidance_scale": 2.0}
    healthy.set_progress_bar_config(disable=True)
    degraded, served = copy.deepcopy(healthy), copy.deepcopy(healthy)
    for pipeline in (degraded, served):
        quantize(pipeline.transformer, weights="qint4")
        freeze(pipeline.transformer)
    seen, unseen = (list(pipelines.read_prompts(folder.parent / name)) for name in ("prompts.txt", "unseen.txt"))

    def pictures(pipeline: DiffusionPipeline, prompts: list[str]) -> torch.Tensor:
        return pipeline(prompt=prompts, generator=torch.Generator().manual_seed(1), output_type="pt", **call).images

    repair = rcdm.repair(degraded, healthy, [{"prompt": prompt, **call} for prompt in seen])
    with pipelines.attach(served, repair=repair):
        clean = pictures(healthy, unseen)
        for name, pipeline in (("No repair", degraded), ("Repaired", served)):
            print(f"{name}: {-10 * math.log10((pictures(pipeline, unseen) - clean).square().mean()):.1f} dB")
        for batch in (1, 8):
            works = (lambda p=p, n=batch: pictures(p, unseen[:n]) for p in (degraded, served))
            print(f"At batch {batch}:", overhead(*works))


if __name__ == "__main__":
    for network in NETWORKS:
        serving(network)
    if sys.argv[1:]:
        flow(Path(sys.argv[1]))
    ranking()
