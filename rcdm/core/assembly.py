"""Between a network and the tensors that a file holds for it."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from rcdm.base.exceptions import BadInput
from rcdm.core.packed import Packed, PackedLayer, pack_into
from rcdm.core.skeleton import skeleton
from rcdm.core.weights import Layer, is_plain, layers_of, network_in

_PRECISIONS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class PlainTensors(Mapping[str, Tensor]):
    """What the plain network's `state_dict()` would be. Each value is read when it is asked for.

    `shapes` has a tensor on the meta device for each, which costs no reading.
    """

    def __init__(self, network: nn.Module) -> None:
        self.shapes: dict[str, Tensor] = {}
        self.places: dict[str, tuple[Layer, str]] = {}
        for layer in layers_of(network, with_buffers=True).values():
            for key, x in layer.shapes().items():
                name = f"{layer.name}.{key}".lstrip(".")
                self.shapes[name], self.places[name] = x, (layer, key)

    def __getitem__(self, name: str) -> Tensor:
        layer, key = self.places[name]
        return buffers[key] if key in (buffers := layer.buffers()) else layer.parameters()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


def assembled(like: nn.Module, stored: Mapping[str, Tensor | Packed], path: Path) -> nn.Module:
    """A network on the CPU that is built as `like` is, and runs in its precision, with a copy of the weights of a file.

    `stored` is named as the plain network's `state_dict()`. Other names or shapes are refused, in the name of `path`.
    """
    network = skeleton(network_in(like))
    own = PlainTensors(network_in(like))
    _check(own, stored, path)
    if extra := next((name for name in stored if name not in own.shapes and not _is_ignored(name, network)), None):
        raise BadInput(f"{path} does not hold this network, which has no place for its {extra}")
    layers = layers_of(network, with_buffers=True)
    for module in network.modules():
        _detach_from_source(module)
    for name, (source, key) in own.places.items():
        if name not in stored:
            continue
        layer, x, dtype = layers[source.name], stored[name], own.shapes[name].dtype
        if layer.rows != slice(None):
            raise BadInput(f"{path} cannot be put into a network whose projections are fused; unfuse them first")
        if isinstance(x, Packed):
            pack_into(layer.module, x, dtype if dtype in _PRECISIONS else torch.float32)
        elif key in layer.module._buffers:
            layer.module._buffers[key] = x.to(dtype, copy=True)
        else:
            layer.module._parameters[key] = nn.Parameter(x.to(dtype, copy=True), requires_grad=False)
    return network.eval()


def _is_ignored(name: str, network: nn.Module) -> bool:
    """Whether a tensor is one that older files have, and that the network computes for itself or does without."""
    patterns = getattr(network, "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(pattern, name) for pattern in patterns) or name in dict(network.named_buffers())


def _detach_from_source(module: nn.Module) -> None:
    """Moving a module changes its parameters in place, so those that stay, such as a LoRA's, must be its own."""
    for key, x in module._parameters.items():
        if x is not None and is_plain(x):
            module._parameters[key] = nn.Parameter(x.detach(), requires_grad=False)


def _check(own: PlainTensors, stored: Mapping[str, Tensor | Packed], path: Path) -> None:
    def refuse(problem: str) -> BadInput:
        return BadInput(f"{path} does not hold this network: {problem}")

    for name, (layer, key) in own.places.items():
        weight = layer.module._parameters.get("weight")
        if (weight is not None and not is_plain(weight)) or isinstance(layer.module, PackedLayer):
            raise BadInput(f"{path} cannot be put into a network that is itself quantised; give the healthy one")
        if name not in stored:
            if key in layer.module._buffers and not layer.buffers()[key].is_meta:
                continue
            raise refuse(f"it lacks {name}")
        x, wanted = stored[name], own.shapes[name]
        if tuple(x.shape) != wanted.shape:
            raise refuse(f"its {name} has the shape {tuple(x.shape)}, and the network's has {tuple(wanted.shape)}")
        if isinstance(x, Packed) and key != "weight":
            raise BadInput(f"{path} holds {name} packed, and only a layer's weight may be")
        if isinstance(x, Tensor) and wanted.is_floating_point() and not x.is_floating_point():
            raise BadInput(f"{path} holds {name} as {x.dtype}, in a way that no installed format reads")
