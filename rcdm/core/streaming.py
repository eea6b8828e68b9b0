"""Running a network on a device while its weights stay on the host.

Unlike accelerate's and diffusers' offloading, this never moves the weights themselves. They stay mapped from their
files, can be read and copied as usual, and nothing is sent back from the device.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

import torch
from attrs import frozen
from torch import nn

from rcdm.base.trees import map_tensors

_SHARE_FOR_WEIGHTS = 0.25  # of a device's memory, since there may be two networks, and the work needs the rest
USUAL_CARD = 24_000_000_000  # bytes


def is_present(device: torch.device) -> bool:
    return device.type == "cpu" or torch.get_device_module(device).is_available()


def room_on(device: torch.device, memory: int | None) -> int | None:
    """The bytes that this process may take on a device: the user's `memory`, or all that it has and that is free."""
    if memory or device.type == "cpu":
        return memory
    if not is_present(device):
        return USUAL_CARD
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def needs_streaming(weights: int, device: torch.device, memory: int | None) -> bool:
    """Whether a model of that many bytes is too large to be moved to the device whole."""
    return device.type != "cpu" and weights > _SHARE_FOR_WEIGHTS * (room_on(device, memory) or 0)


@frozen
class _Streamed:
    """diffusers looks for this under `_hf_hook`, to learn where a part computes."""

    execution_device: torch.device


def stream(network: nn.Module, device: torch.device) -> nn.Module:
    """From now on, each layer's weights are copied to `device` for as long as it runs."""
    for module in network.modules():
        if not isinstance(getattr(vars(module).get("forward"), "func", None), _Running) and _holds_tensors(module):
            # A layer with weights of its own may use its children's without calling them.
            run = partial(_Running(device, module is not network), module, module.forward)
            module.forward = update_wrapper(run, module.forward)
    vars(network)["_hf_hook"] = _Streamed(device)
    return network


def is_streamed(module: nn.Module) -> bool:
    return any(isinstance(vars(part).get("_hf_hook"), _Streamed) for part in module.modules())


def _holds_tensors(module: nn.Module) -> bool:
    lists = any(isinstance(child, nn.ParameterList | nn.ParameterDict) for child in module.children())
    return lists or any(x is not None for x in (module._parameters | module._buffers).values())


@frozen
class _Running:
    device: torch.device
    with_children: bool

    def __call__(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_tensors(lambda x: x.to(self.device), (args, kwargs))
        with resident(module.modules() if self.with_children else [module], self.device):
            return forward(*args, **kwargs)


@contextmanager
def resident(modules: Iterable[nn.Module], device: torch.device) -> Iterator[None]:
    """For a while, these modules' own tensors are copies on `device`."""
    holders: list[Any] = [own for module in modules for own in (module._parameters, module._buffers)]
    resting = [(own, key, x) for own in holders for key, x in own.items() if x is not None and x.device != device]
    try:
        for own, key, x in resting:
            own[key] = x.to(device)
        yield
    finally:
        for own, key, x in resting:
            own[key] = x
