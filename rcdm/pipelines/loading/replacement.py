"""A pipeline with the network of a file in the place of its own."""

import copy
from pathlib import Path
from typing import Any

from rcdm.core.replacement import replacements
from rcdm.core.skeleton import skeleton
from rcdm.pipelines.calling.networks import networks_of


def pipeline_with_network(pipeline: Any, path: Path) -> Any:
    """A shallow copy, which shares every other part with `pipeline`."""
    networks, twin, device = networks_of(pipeline), copy.copy(pipeline), pipeline._execution_device
    for name, (like, network) in replacements(path, networks, device).items():
        vars(twin)[name] = skeleton(networks[name], {id(like): network})
        if hasattr(networks[name], "_hf_hook"):
            from accelerate import cpu_offload_with_hook

            # An offloaded pipeline asks each part's hook for the device, and must not renew the hooks that it shares.
            cpu_offload_with_hook(vars(twin)[name], device)
            vars(twin)["maybe_free_model_hooks"] = pipeline.maybe_free_model_hooks
    return twin
