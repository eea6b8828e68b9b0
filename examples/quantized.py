"""Quantise a diffusers network with optimum-quanto, diagnose it, and see what `auto` recovers.

Needs `pip install diffusers optimum-quanto`. It takes about 15 minutes on one core.
"""

import copy
import math

import numpy as np
from attrs import evolve
from optimum.quanto import freeze, qint4, quantize

import rcdm
from rcdm.registry import get_controller, get_predictor, get_process

healthy = get_predictor("diffusers", model="google/ddpm-cifar10-32").load(get_process("gaussian"))
healthy = evolve(healthy, signature=rcdm.record_signature(healthy, probes=16))

module = copy.deepcopy(healthy.module)
quantize(module, weights=qint4)
freeze(module)
degraded = evolve(healthy, module=module)
print(rcdm.diagnose(degraded))

clean = rcdm.sample(healthy, 16).samples.astype(float)
for state, model, name in (
    ("quantised", degraded, "constant"),
    ("quantised", degraded, "auto"),
    ("healthy", healthy, "auto"),
):
    error = np.mean((rcdm.sample(model, 16, controller=get_controller(name)).samples - clean) ** 2)
    print(f"{state}, {name}:", f"{10 * math.log10(255**2 / error):.1f} dB" if error else "identical")
