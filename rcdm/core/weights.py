"""The weights that a network really computes with, whatever has been done to it since it was built."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from attrs import frozen
from torch import Tensor, nn

from rcdm.base.exceptions import BadInput
from rcdm.core.format import installed_formats
from rcdm.core.offloading import Offloaded
from rcdm.core.packed import PackedLayer

# What diffusers' `fuse_qkv_projections` makes, and the layers whose rows it stacks, in order.
FUSED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}
_QUANTISER_NAMES = re.compile(
    r"^(w|weight|input)_?scale|^scale_(weight|input)|^scales$|zero_?point|^q?zeros$|absmax|^weight_(fake_)?quant"
)


class Unreadable(BadInput):
    """No installed format knows how a layer stores its weights."""


def network_in(module: nn.Module) -> nn.Module:
    """The network inside wrappers that add no weights, such as that of torch.compile. Layers are named from here."""
    while len(children := list(module.children())) == 1 and not list(module.parameters(recurse=False)):
        if not list(children[0].children()):
            break
        module = children[0]
    return module


def wrapper_prefix(module: nn.Module) -> str:
    """What the wrappers around the network put in front of its layers' names."""
    inner = network_in(module)
    return next(name and f"{name}." for name, part in module.named_modules() if part is inner)


def is_plain(weight: Tensor) -> bool:
    return type(weight) in (Tensor, nn.Parameter)


@frozen(eq=False)
class Layer:
    """A module with weights of its own, under the `name` that it has in the plain network.

    `module` is what runs: the base of an adapter's wrapper, or the fused projection of which this layer is some `rows`.
    `offloaded` must be that of the whole network, since a block's hook may hold the weights of the layers in it.
    """

    name: str
    module: nn.Module
    rows: slice = slice(None)
    offloaded: Offloaded | None = None

    def parameters(self) -> dict[str, Tensor]:
        """Its values as plain tensors, wherever they lie. They may share memory with it, so never change them."""
        with torch.no_grad():
            found = self._read(self._resident())
        if any(x.is_meta for x in found.values()):
            raise self._unreadable("its weights are on the meta device, and no offloading hook holds them")
        return self._own_rows(found)

    def buffers(self) -> dict[str, Tensor]:
        """Its buffers, wherever they lie, without those that hold a packed weight."""
        return _buffers(self._resident())

    def shapes(self) -> dict[str, Tensor]:
        """A tensor on the meta device for each that a plain file would hold for it. A plain layer is not read."""
        module = self.module
        own: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
        if isinstance(module, PackedLayer):
            own = {"weight": torch.empty(module.packing.shape, dtype=own.pop("anchor").dtype, device="meta")} | own
        found = self.parameters() if _oddity(module) else self._own_rows(own)
        saved = {key: x for key, x in _buffers(module).items() if key not in module._non_persistent_buffers_set}
        return {key: torch.empty(x.shape, dtype=x.dtype, device="meta") for key, x in (found | saved).items()}

    def _resident(self) -> nn.Module:
        return (self.offloaded or Offloaded(self.module)).resident(self.module)

    def _own_rows(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {key: x.detach()[self.rows] if x.ndim else x.detach() for key, x in tensors.items()}

    def _read(self, module: nn.Module) -> dict[str, Tensor]:
        own: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
        if isinstance(module, PackedLayer):
            del own["anchor"]
            return {"weight": module.weight} | own
        for format in installed_formats():
            try:
                found = format.read(module)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, AttributeError, AssertionError, ValueError, TypeError, ImportError) as error:
                raise self._unreadable(f"the format {format.name!r} failed on it ({error})") from error
            if found is not None:
                if problem := _odd_values(module, found):
                    raise self._unreadable(f"as the format {format.name!r} reads it, {problem}")
                return found
        if problem := _oddity(module):
            raise self._unreadable(f"{problem}, and no installed format reads it")
        return own

    def _unreadable(self, problem: str) -> Unreadable:
        return Unreadable(f"the layer {self.name} ({type(self.module).__name__}) cannot be read: {problem}")


def _buffers(module: nn.Module) -> dict[str, Tensor]:
    packed = isinstance(module, PackedLayer)
    return {key: x for key, x in module.named_buffers(recurse=False) if not (packed and key.startswith("packed_"))}


def _oddity(module: nn.Module) -> str | None:
    """What shows that a module's parameters are not simply the weights that it computes with."""
    if isinstance(module, PackedLayer):
        return None
    parameters: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
    if problem := _odd_values(module, parameters) or _weight_elsewhere(module):
        return problem
    if "weight" in parameters and parameters["weight"].ndim > 1:
        attributes = [key for key, x in vars(module).items() if isinstance(x, Tensor)]
        for key in (*parameters, *_buffers(module), *attributes, *dict(module.named_children())):
            # A learned `scale` is part of some healthy layers.
            if _QUANTISER_NAMES.search(key) or (key == "scale" and key in module._buffers):
                return f"it has {key} beside its weight"
    return None


def _odd_values(module: nn.Module, parameters: dict[str, Tensor]) -> str | None:
    for key, x in parameters.items():
        if not is_plain(x):
            return f"its {key} is a {type(x).__name__}"
        if _are_codes(x) and (x.ndim > 1 or "weight" in key):
            return f"its {key} is of type {x.dtype}"
    shape = _weight_shape(module)
    if shape and "weight" in parameters and parameters["weight"].shape != shape:
        return f"its weight has the shape {tuple(parameters['weight'].shape)}, and the layer's is {shape}"
    return None


def _are_codes(x: Tensor) -> bool:
    return x.itemsize == 1 or not (x.is_floating_point() or x.is_complex())


def _weight_shape(module: nn.Module) -> tuple[int, ...] | None:
    if isinstance(module, nn.Linear):
        return module.out_features, module.in_features
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return module.out_channels, module.in_channels // module.groups, *module.kernel_size
    return None


def _weight_elsewhere(module: nn.Module) -> str | None:
    """Where a quantised layer keeps its weight, if that is not among its parameters."""
    if module._parameters.get("weight") is not None:
        return None
    if "_packed_params" in module._modules:
        return "its weight is packed"
    is_product = not {"in_features", "out_features", "kernel_size"}.isdisjoint(vars(module))
    has_scales = any("scale" in key for key in (*module._parameters, *module._buffers))
    for key, x in module.named_buffers(recurse=False):
        # Masks and indices are buffers of healthy layers.
        are_codes = _are_codes(x) and x.dtype not in (torch.bool, torch.int64) and x.numel() > 1
        if not is_plain(x) or (are_codes and (is_product or has_scales or "weight" in key)):
            return f"its weight lies in the buffer {key}"
    return None


def parameter_count(module: nn.Module) -> int:
    return sum(x.numel() for x in module.parameters())


def layers_of(module: nn.Module, with_buffers: bool = False) -> dict[str, Layer]:
    """Every layer of a network, in its own order, without those of adapters such as LoRAs.

    `with_buffers` adds the modules that hold nothing but ordinary buffers.
    """
    offloaded = Offloaded(module)
    return {
        name: Layer(name, part, rows, offloaded)
        for name, part, rows in _modules("", network_in(module))
        if any(x is not None for x in part._parameters.values())
        or _weight_elsewhere(part)
        or (with_buffers and _buffers(part))
    }


def _unwrapped(module: Any) -> nn.Module:
    """Without the wrappers of torch.compile and of PEFT."""
    module = module._modules.get("_orig_mod", module)
    return module.get_base_layer() if hasattr(type(module), "get_base_layer") else module


def _modules(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module, slice]]:
    module = _unwrapped(module)
    yield name, module, slice(None)
    children = dict(module.named_children())
    within: dict[str, tuple[nn.Module, slice]] = {}
    for fused, parts in FUSED.items():
        if fused in children and all(part in children for part in parts):
            whole, start = _unwrapped(children.pop(fused)), 0
            for part in parts if _runs_fused(module) else ():
                rows: int = children[part].out_features  # type: ignore[assignment]
                within[part], start = (whole, slice(start, start + rows)), start + rows
    for key, child in children.items():
        path = f"{name}.{key}".lstrip(".")
        yield from [(path, *within[key])] if key in within else _modules(path, child)


def _runs_fused(attention: nn.Module) -> bool:
    """Unfusing diffusers' older `Attention` changes only its processor, and leaves the fused layers and the flag."""
    is_older = not hasattr(attention, "unfuse_projections") and hasattr(attention, "processor")
    is_fused = bool(getattr(attention, "fused_projections", False))
    return is_fused and (not is_older or "Fused" in type(attention.processor).__name__)
