"""Finding the weights that accelerate or diffusers have taken out of a network."""

from typing import Any

import safetensors
from torch import Tensor, nn


class Offloaded:
    """Where the offloading hooks under `root` keep each tensor while its layer is not running."""

    def __init__(self, root: nn.Module) -> None:
        self._maps: dict[nn.Module, tuple[Any, str]] = {}
        self._files: dict[int, tuple[str, str]] = {}
        groups = set()
        for module in root.modules():
            outer = vars(module).get("_hf_hook")
            for hook in getattr(outer, "hooks", [outer]):
                if getattr(hook, "offload", False):
                    held = module.named_modules() if hook.place_submodules else [("", module)]
                    self._maps |= {part: (hook.weights_map, name and f"{name}.") for name, part in held}
            hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", {})
            groups |= {hook.group for hook in hooks.values() if hasattr(hook, "group")}
        # A group that lies on disk leaves uninitialised memory in its parameters, and not tensors on the meta device.
        for group in groups:
            if group.offload_to_disk_path:
                self._files |= {id(x): (group.safetensors_file_path, key) for x, key in group.tensor_to_key.items()}

    def resident(self, module: nn.Module) -> nn.Module:
        """The module or, if any of its own tensors lies elsewhere, a shallow copy that has them on the CPU."""
        own = {key: x for key, x in (module._parameters | module._buffers).items() if x is not None}
        absent = [key for key, x in own.items() if id(x) in self._files or (x.is_meta and module in self._maps)]
        if not absent:
            return module
        twin = object.__new__(type(module))
        vars(twin).update(vars(module), _parameters=dict(module._parameters), _buffers=dict(module._buffers))
        for key in absent:
            value = self._stored(module, key, own[key])
            if type(own[key]) not in (Tensor, nn.Parameter):  # a quantiser's class, whose attributes say how to read it
                value = value.as_subclass(type(own[key]))
                vars(value).update(vars(own[key]), **self._statistics(module))
            holder: Any = twin._parameters if key in twin._parameters else twin._buffers
            holder[key] = value
        return twin

    def _stored(self, module: nn.Module, key: str, x: Tensor) -> Tensor:
        if id(x) in self._files:
            path, name = self._files[id(x)]
            with safetensors.safe_open(path, "pt") as file:
                return file.get_tensor(name)
        tensors, prefix = self._maps[module]
        value = tensors[prefix + key]
        return value.to(x.dtype) if value.is_floating_point() else value

    def _statistics(self, module: nn.Module) -> dict[str, Tensor]:
        """accelerate keeps the scales of bitsandbytes' int8 weights beside them, under this name."""
        tensors, prefix = self._maps.get(module, ({}, ""))
        return {"SCB": tensors[f"{prefix}SCB"]} if f"{prefix}SCB" in tensors else {}
