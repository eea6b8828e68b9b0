"""The weights that a network really computes with, whatever has been done to it since it was built."""

from collections.abc import Iterator

import torch
from attrs import frozen
from torch import Tensor, nn

from rcdm.base.exceptions import BadInput
from rcdm.core.format import installed_formats
from rcdm.core.packed import PackedLayer

# What diffusers' `fuse_qkv_projections` makes, and the layers whose rows it stacks, in order.
FUSED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}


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
    """A module with parameters of its own, under the `name` that it has in the plain network.

    `module` is what runs: the base of an adapter's wrapper, or the fused projection of which this layer is some `rows`.
    """

    name: str
    module: nn.Module
    rows: slice = slice(None)

    def parameters(self) -> dict[str, Tensor]:
        """Its values as plain tensors, wherever they lie. They may share memory with it, so never change them."""
        found = next((x for format in installed_formats() if (x := format.read(self.module)) is not None), None)
        if isinstance(self.module, PackedLayer):
            found = {"weight": self.module.weight} | dict(self.module.named_parameters(recurse=False))
            del found["anchor"]
        if found is None:
            found = dict(self.module.named_parameters(recurse=False))
            with torch.no_grad():
                found = {key: x if is_plain(x) else x.dequantize() for key, x in found.items()}
        return {key: x.detach()[self.rows] if x.ndim else x.detach() for key, x in found.items()}

    def buffers(self) -> dict[str, Tensor]:
        """Its buffers, wherever they lie, without those that hold a quantised weight."""
        return {key: x for key, x in self.module.named_buffers(recurse=False) if not key.startswith("packed_")}

    def shapes(self) -> dict[str, Tensor]:
        """A tensor on the meta device for each that a plain file would hold for it."""
        saved = {key: x for key, x in self.buffers().items() if key not in self.module._non_persistent_buffers_set}
        return {key: x.to("meta") for key, x in (self.parameters() | saved).items()}


def layers_of(module: nn.Module, with_buffers: bool = False) -> dict[str, Layer]:
    """Every layer of a network, in its own order, without those of adapters such as LoRAs.

    `with_buffers` adds the modules that hold nothing but buffers.
    """
    layers = _layers("", network_in(module))
    return {x.name: x for x in layers if with_buffers or next(x.module.parameters(recurse=False), None) is not None}


def _layers(name: str, module: nn.Module) -> Iterator[Layer]:
    if hasattr(module, "get_base_layer"):
        module = module.get_base_layer()  # type: ignore[operator]
    if [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
        yield Layer(name, module)
    children = dict(module.named_children())
    within: dict[str, tuple[nn.Module, slice]] = {}
    for fused, parts in FUSED.items():
        if fused in children and all(part in children for part in parts):
            whole, start = children.pop(fused), 0
            for part in parts if getattr(module, "fused_projections", False) else ():
                rows: int = children[part].out_features  # type: ignore[assignment]
                within[part], start = (whole, slice(start, start + rows)), start + rows
    for key, child in children.items():
        path = f"{name}.{key}".lstrip(".")
        yield from [Layer(path, *within[key])] if key in within else _layers(path, child)
