"""A pipeline's denoising networks: finding them, and making one ready for a call.

Most pipelines have one. Several, such as Wan 2.2's for high and for low noise, are held as one `nn.ModuleDict`.
"""

import copy
from typing import Any

import torch
from torch import nn

from rcdm.base.exceptions import BadInput


class StandIn(nn.Module):
    """A module in the place of a network that is some other object that can be called, such as an ONNX session's."""

    def __init__(self, network: Any, device: torch.device) -> None:
        super().__init__()
        self.network, self.forward, self.device = network, network, device

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if name == "network" else getattr(self.network, name)


def network_names(pipeline: Any) -> list[str]:
    """The attributes that hold a pipeline's denoising networks."""
    kind = type(pipeline).__name__
    if not callable(pipeline) or getattr(pipeline, "scheduler", None) is None:
        raise BadInput(f"expected a diffusers pipeline with a scheduler, got a {kind}")
    modules = (name for name, value in vars(pipeline).items() if callable(value))
    names = sorted(name for name in modules if {"unet", "transformer"} & set(name.split("_")))
    if not names:
        raise BadInput(f"{kind} has neither a `unet` nor a `transformer`")
    return names


def networks_of(pipeline: Any) -> dict[str, nn.Module]:
    """A pipeline's denoising networks, by the attributes that hold them."""
    found = {name: getattr(pipeline, name) for name in network_names(pipeline)}
    return {name: x if isinstance(x, nn.Module) else StandIn(x, pipeline.device) for name, x in found.items()}


def network_of(pipeline: Any) -> nn.Module:
    """The one network, or a dict of them all, in which a layer is named like "transformer_2.blocks.0.ffn"."""
    networks = networks_of(pipeline)
    if len(networks) == 1:
        return next(iter(networks.values()))
    return nn.ModuleDict({name: unwrapped(network) for name, network in networks.items()})


def member(network: nn.Module, name: str | None = None) -> nn.Module:
    """The network of that name, or else the first."""
    if not isinstance(network, nn.ModuleDict):
        return network
    return network[name or next(iter(network))]


def execution_device(network: nn.Module) -> torch.device:
    """Where a network computes. Under offloading its weights lie elsewhere."""
    from diffusers.utils.torch_utils import get_module_execution_device

    return torch.empty(0, device=get_module_execution_device(member(network))).device  # "cuda" gains its index


def unwrapped(network: Any) -> Any:
    """The network inside the wrapper of torch.compile."""
    return network._modules.get("_orig_mod", network) if isinstance(network, nn.Module) else network


def uncompiled(module: nn.Module) -> nn.Module:
    """The same layers and hooks, with torch.compile passed by. Only compiled modules and their parents are copies."""
    module = unwrapped(module)
    children = {name: None if child is None else uncompiled(child) for name, child in module._modules.items()}
    if module._compiled_call_impl is None and children == module._modules:
        return module
    twin = copy.copy(module)  # a copy of a module is not compiled
    twin._modules = children
    return twin


def ready(network: nn.Module, name: str | None) -> nn.Module:
    """The network of that name, with any others out of its way."""
    chosen = member(network, name)
    if chosen is not network:
        offload(*(other for other in network.children() if other is not chosen))
    return chosen


def offload(*networks: nn.Module) -> None:
    """Under model offloading, take these off the device.

    accelerate does so only in the order of a request, and a lone call may go to any network at any time.
    """
    from accelerate.hooks import CpuOffload

    for network in map(unwrapped, networks):
        hook = vars(network).get("_hf_hook")
        if isinstance(hook, CpuOffload) and next(network.parameters()).device.type != "cpu":
            hook.init_hook(network)
