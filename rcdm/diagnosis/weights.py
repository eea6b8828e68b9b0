"""Comparing every weight and buffer of two modules, a layer at a time."""

from typing import Any

import torch
from attrs import Factory, define, field, frozen
from torch import Tensor, nn

from rcdm.core.weights import Layer, Unreadable, layers_of, network_in, wrapper_prefix
from rcdm.diagnosis.layers import changed_parameters
from rcdm.diagnosis.probing import roundoff

_ANY_ROUNDING = roundoff("bf16")  # weights may have been stored so, whatever they are held in now


@define
class WeightChanges:
    """The names of layers, of which the healthy module has `count`.

    The `changed` ones differ by more than the rounding in force, and are `beyond_a_cast` if any differs by more than a
    cast to bfloat16 could make it. The `adapted` ones differ only in what adapters add. The `unmatched` ones are on one
    side alone, and the `unreadable` ones could not be compared.
    """

    count: int = 0
    changed: list[str] = Factory(list)
    adapted: list[str] = Factory(list)
    unmatched: list[str] = Factory(list)
    unreadable: list[str] = Factory(list)
    beyond_a_cast: bool = False


@frozen(eq=False)
class _Read(Layer):
    """A layer whose values have been read."""

    values: dict[str, Tensor] = field(kw_only=True)

    def parameters(self) -> dict[str, Tensor]:
        return self.values


def compare_weights(degraded: nn.Module, healthy: nn.Module, unit: float) -> WeightChanges:
    ours, theirs = (layers_of(module, with_buffers=True) for module in (degraded, healthy))
    if ours.keys().isdisjoint(theirs):
        return WeightChanges(len(theirs), unreadable=list(theirs))
    unmatched = layers_of(degraded).keys() ^ layers_of(healthy).keys()
    found = WeightChanges(len(theirs), unmatched=sorted(unmatched))
    wrappers = [_adapter_wrappers(module) for module in (degraded, healthy)]
    for name in (name for name in theirs if name in ours):
        try:
            pair = _read(ours[name], theirs[name])
            served = [_with_adapters(layer, side.get(name)) for layer, side in zip(pair, wrappers, strict=True)]
            if not changed_parameters(served[0], served[1], unit):
                continue
            bare = [_without_adapters(layer, side.get(name)) for layer, side in zip(pair, wrappers, strict=True)]
            if any(name in side for side in wrappers) and not changed_parameters(bare[0], bare[1], unit):
                found.adapted.append(name)
                continue
            found.changed.append(name)
            found.beyond_a_cast = found.beyond_a_cast or bool(changed_parameters(bare[0], bare[1], _ANY_ROUNDING))
        except Unreadable:
            found.unreadable.append(name)
    return found


def full_name(module: nn.Module, layer: str) -> str:
    """A layer's name in `named_modules()`."""
    return (wrapper_prefix(module) + layer).removesuffix(".")


def _read(ours: Layer, theirs: Layer) -> list[_Read]:
    """Both layers' parameters, with the buffers that both have. One of another shape is a cache."""
    own, other = ours.buffers(), theirs.buffers()
    shared = [key for key, x in own.items() if key in other and x.shape == other[key].shape]
    shared = [key for key in shared if own[key].numel() and not (own[key].is_meta or other[key].is_meta)]
    return [
        _Read(layer.name, layer.module, values=layer.parameters() | {key: _real(buffers[key]) for key in shared})
        for layer, buffers in ((ours, own), (theirs, other))
    ]


def _real(x: Tensor) -> Tensor:
    return (torch.view_as_real(x) if x.is_complex() else x).float()


def _adapter_wrappers(module: nn.Module) -> dict[str, Any]:
    return {name: x for name, x in network_in(module).named_modules() if hasattr(x, "get_delta_weight")}


def _with_adapters(layer: _Read, wrapper: Any) -> _Read:
    """As it computes. So an adapter that is fused on one side only makes no difference."""
    if wrapper is None or wrapper.disable_adapters or wrapper.merged:
        return layer
    loaded = {name for holder in wrapper.adapter_layer_names for name in getattr(wrapper, holder)}
    return _shifted(layer, wrapper, [name for name in wrapper.active_adapters if name in loaded], 1)


def _without_adapters(layer: _Read, wrapper: Any) -> _Read:
    return layer if wrapper is None else _shifted(layer, wrapper, wrapper.merged_adapters, -1)


def _shifted(layer: _Read, wrapper: Any, adapters: list[str], sign: int) -> _Read:
    weight = layer.values["weight"]
    for name in adapters:
        if (delta := wrapper.get_delta_weight(name)).is_meta:
            raise Unreadable(f"the adapter {name!r} of {layer.name} is offloaded")
        weight = weight.float() + sign * delta.to(weight.device)
    return _Read(layer.name, layer.module, values=layer.values | {"weight": weight})
