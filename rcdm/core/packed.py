"""Layers whose weight stays as a file stores it, and is unpacked for each call."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from attrs import evolve, frozen
from torch import Tensor, nn


@frozen(eq=False)
class Packed:
    """A weight of this `shape`. `unpack(tensors, dtype)` gives its values in the precision that the layer runs in.

    `tensors` follow the layer from device to device, and are never cast. `round_inputs(x)` is for a type that rounds
    activations too, and gradients pass straight through it.
    """

    shape: tuple[int, ...]
    tensors: dict[str, Tensor]
    unpack: Callable[[dict[str, Tensor], torch.dtype], Tensor]
    round_inputs: Callable[[Tensor], Tensor] | None = None


class PackedLayer(nn.Module):
    """Mixed into a layer's own class, which goes on using `weight`. The empty parameter `anchor` has its precision."""

    anchor: Tensor
    packing: Packed

    @property
    def weight(self) -> Tensor:
        stored = {
            key: self.get_buffer(f"packed_{key}").view(x.dtype).view(x.shape) for key, x in self.packing.tensors.items()
        }
        with torch.autocast(self.anchor.device.type, enabled=False):
            return self.packing.unpack(stored, self.anchor.dtype).to(self.anchor.dtype).reshape(self.packing.shape)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.packing.round_inputs:
            x = self.packing.round_inputs(x.detach()).to(x.dtype) + (x - x.detach())
        return super().forward(x, *args, **kwargs)


@functools.cache
def _packed_class(cls: type[nn.Module]) -> type[nn.Module]:
    return cls if issubclass(cls, PackedLayer) else type(f"Packed{cls.__name__}", (PackedLayer, cls), {})


def pack_into(layer: nn.Module, weight: Packed, dtype: torch.dtype) -> None:
    """Give a layer this weight in the place of its own."""
    layer._parameters.pop("weight", None)
    layer.__class__ = _packed_class(type(layer))  # type: ignore[arg-type]
    layer.anchor = nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
    vars(layer)["packing"] = evolve(weight, tensors={key: x.to("meta") for key, x in weight.tensors.items()})
    for key, x in weight.tensors.items():
        layer.register_buffer(f"packed_{key}", as_bytes(x).clone())  # a module's `to` would cast floats


def as_bytes(x: Tensor) -> Tensor:
    flat = x.detach().reshape(-1).contiguous()
    # `contiguous` leaves a lone number with any stride, which `view` refuses.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)
