"""Putting a module of one network or pipeline in another, which may differ in precision or device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from rcdm.base.trees import leaves

_ENTRIES = ("__call__", "encode", "decode")


def in_place_of(own: nn.Module, module: nn.Module, disguised: bool = False) -> nn.Module:
    """`module`, computing as it does, and answering in the precision and on the device of `own`.

    The result shares its weights. If it is `disguised` it also gives that precision as its `dtype`.
    """
    if _dtype(own) == _dtype(module) and _device(own) == _device(module):
        return module

    def entered(name: str, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(Tensor, _caster(module), (args, kwargs))
        return tree_map_only(Tensor, _caster(own), getattr(module, name)(*args, **kwargs))

    members: dict[str, Any] = {name: staticmethod(partial(entered, name)) for name in _ENTRIES if hasattr(module, name)}
    members |= {"device": _device(own)} | ({"dtype": _dtype(own)} if disguised else {})
    return _view(module, members)


def layer_in_place_of(own: nn.Module, layer: nn.Module) -> nn.Module:
    """The same for one layer, which answers where its input lies: under offloading, `own`'s weights lie elsewhere."""

    def called(*args: Any, **kwargs: Any) -> Any:
        device = leaves((args, kwargs))[0].device
        args, kwargs = tree_map_only(Tensor, _caster(layer), (args, kwargs))
        return tree_map_only(Tensor, _caster(own, device), layer(*args, **kwargs))

    # Offloading the network that borrows it must not move the lender's weights.
    return _view(layer, {"__call__": staticmethod(called), "_apply": lambda view, *_, **__: view})


def _view(module: nn.Module, members: dict[str, Any]) -> nn.Module:
    # A subclass, since pipelines ask what class a component is of.
    view: nn.Module = object.__new__(type(type(module).__name__, (type(module),), members))
    vars(view).update(vars(module))
    return view


def _caster(module: nn.Module, device: torch.device | None = None) -> Callable[[Tensor], Tensor]:
    dtype, device = _dtype(module), device or _device(module)
    return lambda x: x.to(device, dtype if x.is_floating_point() else None)


def _dtype(module: nn.Module) -> torch.dtype:
    """What it computes in. A weight of one byte is only stored so."""
    kinds = (x.dtype for x in module.parameters() if x.is_floating_point() and x.dtype.itemsize > 1)
    dtype = getattr(module, "dtype", None)
    return dtype if isinstance(dtype, torch.dtype) else next(kinds, torch.float32)


def _device(module: nn.Module) -> torch.device:
    """Where it computes, which under offloading is not where its weights lie."""
    hooked = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
    lying = next((x.device for x in module.parameters()), torch.device("cpu"))
    return torch.device(hooked if hooked is not None else getattr(module, "device", lying))
