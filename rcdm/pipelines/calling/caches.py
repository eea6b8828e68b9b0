"""Calling a network without meeting or disturbing its feature caches."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


def _hooks(network: nn.Module) -> list[Any]:
    from diffusers.hooks import HookRegistry

    # A hook of diffusers replaces its module's `forward`.
    hooked = (vars(module) for module in network.modules() if "forward" in vars(module))
    registries = (value for values in hooked for value in values.values() if isinstance(value, HookRegistry))
    return [hook for registry in registries for hook in registry.hooks.values()]


@contextmanager
def empty_caches(network: nn.Module, timestep: Callable[[], Any] | None = None) -> Iterator[None]:
    """Give diffusers' caches an empty state for a while, then put their own back.

    `timestep` is for a run, and takes the place of callbacks that ask the user's pipeline where it is. Without it the
    caches are made ready for one lone call, which they answer by computing everything.
    """
    from diffusers.hooks.hooks import CacheContext

    saved, copies = [], dict[int, Any]()
    for hook in _hooks(network):
        for name, value in vars(hook).copy().items():
            if hasattr(value, "reset") and not isinstance(value, nn.Module):
                fresh = copy.deepcopy(value, copies)  # hooks share their states, and the copies must do the same
                fresh.reset()
                if timestep is None and hasattr(fresh, "set_context"):
                    fresh.set_context(CacheContext("rcdm", timestep=0))
            elif name == "current_timestep_callback" and value and timestep:
                fresh = timestep
            else:
                continue
            saved.append((hook, name, value))
            setattr(hook, name, fresh)
    try:
        yield
    finally:
        for hook, name, value in saved:
            setattr(hook, name, value)
