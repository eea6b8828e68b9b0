"""Noticing between two requests, without a wait for the device, that something has been done to a network."""

import torch
from torch import Tensor, nn

from rcdm.core.sketch import stored_tensors

_WHOLE, _GLIMPSE = 2**18, 256  # a repair may serve a copy of a weight up to the first size, so all of it must be seen


@torch.no_grad()
def stamp_of(module: nn.Module) -> list[object]:
    """It changes when layers are added, replaced, wrapped, cast or moved, and as a rule when weights are written to."""
    marks: list[object] = []
    for layer in module.modules():
        hooks = getattr(vars(layer).get("_diffusers_hook"), "hooks", ()), layer._forward_hooks, layer._forward_pre_hooks
        marks.append((id(layer), type(vars(layer).get("forward")), *map(len, hooks)))
        marks += [(x.dtype, x.device, _content(x)) for x in stored_tensors(layer)]
    return marks


def _content(x: Tensor) -> object:
    """Offloading gives a weight new memory at every request, so on the host it is known by its values."""
    if x.is_meta:
        return None
    if not x.is_cpu:
        return x.data_ptr(), None if x.is_inference() else x._version
    if type(x) not in (Tensor, nn.Parameter):
        x = x.as_subclass(Tensor)
    if x.dtype is not torch.float32 or x.numel() > _WHOLE:
        x = x.as_strided((min(_GLIMPSE, x.numel()) if all(x.stride()) else 0,), (1,)).float()
    return float(x.sum()).hex()  # NaN does not equal itself
