"""A second set of modules around the same weights."""

import copy

from torch import nn


def skeleton(module: nn.Module, copies: dict[int, nn.Module] | None = None) -> nn.Module:
    """A network that shares every tensor with `module`, and can be given other hooks, layers and weights.

    It runs each class's own `forward`, and so is neither compiled, nor offloaded, nor cached.
    """
    copies = {} if copies is None else copies
    if id(module) not in copies:
        if (inner := module._modules.get("_orig_mod")) is not None:
            return skeleton(inner, copies)
        twin = copies[id(module)] = object.__new__(type(module))
        state = {
            key: copy.copy(x) if type(x) in (dict, set) or "hooks" in key else x for key, x in vars(module).items()
        }
        for wrapped in ("forward", "_old_forward", "_hf_hook", "_diffusers_hook", "_compiled_call_impl"):
            state.pop(wrapped, None)
        children = {name: None if x is None else skeleton(x, copies) for name, x in module._modules.items()}
        vars(twin).update(state, _modules=children)
    return copies[id(module)]
