"""A repair's terms on a network's layers. The degraded weights themselves are never touched."""

import copy
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any, cast

import torch
from attrs import evolve
from torch import Tensor, nn
from torch.nn import functional as F

from rcdm import BadInput, Network, Noise, Program, Query
from rcdm.formats import Layer, is_plain, layers_of, network_in
from rcdm.parts import Inside, Intercept, Patch

_FUNCTIONS: dict[int, Callable[..., Tensor]] = {2: F.linear, 3: F.conv1d, 4: F.conv2d, 5: F.conv3d}
# On a CPU a small layer's time goes on the calls and not on the arithmetic, so it is served from a patched copy.
_LARGEST_FOLDED, _MOST_FOLDED = 2**18, 2**23
_MANY_POSITIONS = 256  # from here on, a convolution is quicker with its weights patched at each call
_SAME_ANSWER = 1e-4
_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class _Thread(threading.local):
    """What this thread has put in the layers' places. While it has put nothing there, calls pass straight through."""

    def __init__(self) -> None:
        self.active = True
        self.mended: dict[nn.Module, _Mended] = {}


def _called(layer: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    mended = _thread.mended.get(layer)
    return original(layer, *args, **kwargs) if mended is None else mended.run(layer, original, args, kwargs)


_thread = _Thread()
_calls = Intercept("__call__", _called, _thread)


class Patched:
    """The terms on one network. They act only within `around`, and only in the thread that called it."""

    def __init__(self, inside: Inside, program: Program) -> None:
        if program.module is None:
            raise BadInput("it works inside the network, whose layers cannot be reached here")
        self._mended, room, module = dict[nn.Module, _Mended](), _MOST_FOLDED, program.module
        for running, layers in _places([*inside.patches, *inside.kept], module).items():
            whole = evolve(layers[0], rows=slice(None))
            self._mended[running] = mended = _Mended(inside, whole, layers, program)
            room -= mended.fold(whole, room) if program.device.type == "cpu" else 0
        self._open = list(self._mended)
        for running in self._open:
            _calls.add(running)

    def around(self, network: Network, query: Query) -> Tensor:
        """The network's answer, with the terms added."""
        before, _thread.active, _thread.mended = (_thread.active, _thread.mended), False, self._mended
        try:
            return network(query)
        finally:
            _thread.active, _thread.mended = before

    def take_those_that_ran(self) -> set[str]:
        """The layers whose terms have run since this was last asked."""
        ran = {name for mended in self._mended.values() if mended.ran for name in mended.names}
        for mended in self._mended.values():
            mended.ran = False
        return ran

    def close(self) -> None:
        while self._open:
            _calls.remove(self._open.pop())


def _places(names: list[str], module: nn.Module) -> dict[nn.Module, list[Layer]]:
    """The modules that may run these layers, each with those of the layers that it holds."""
    layers, places = layers_of(module), defaultdict[nn.Module, list[Layer]](list)
    for name in names:
        if name not in layers:
            raise BadInput(f"this one has no layer {name!r}")
        layer = layers[name]
        places[layer.module].append(layer)
        if layer.rows != slice(None):
            # Unfusing may leave the fused projection in place, and go back to the separate layers unannounced.
            own: Any = network_in(module).get_submodule(name)
            apart = evolve(
                layer, module=own.get_base_layer() if hasattr(own, "get_base_layer") else own, rows=slice(None)
            )
            if torch.equal(*(x.parameters()["weight"][0].float().cpu() for x in (layer, apart))):
                places[apart.module].append(apart)
    return places


class _Mended:
    """What runs in one module's place: the module or a `twin` with healthy parameters, and then a patch."""

    def __init__(self, inside: Inside, whole: Layer, layers: list[Layer], program: Program) -> None:
        self.names, self.ran, module = [layer.name for layer in layers], False, whole.module
        kept = [(layer.rows, inside.kept[layer.name]) for layer in layers if layer.name in inside.kept]
        patches = [(layer.rows, inside.patches[layer.name]) for layer in layers if layer.name in inside.patches]
        # A layer whose weights are codes or fp8 computes in the network's precision.
        self._dtype = next(module.parameters()).dtype if _has_plain_weights(module) else _TYPES[program.precision]
        self.twin = _twin(whole, kept, self._dtype, program.device) if kept else None
        self.patch = _stacked(patches, module) if patches else None
        self.folded: tuple[Tensor, Tensor] | None = None
        self._folds_each_time = False
        # By the type of the layer's output, which autocast may change from one request to the next.
        self._cast: dict[tuple[torch.dtype, torch.device], Patch] = {}
        if self.patch:
            self._usual = self._cast_to(self._dtype, program.device)

    def _cast_to(self, dtype: torch.dtype, device: torch.device) -> Patch:
        patch = self.patch
        assert patch is not None
        kernel = [1] * (patch.down.ndim - 2)
        up = None if patch.up is None else patch.up.to(device, dtype).view(*patch.up.shape, *kernel)
        bias = patch.bias.to(device, dtype) if len(patch.down) else patch.bias.to(device, dtype).view(-1, *kernel)
        self._cast[dtype, device] = found = Patch(patch.down.to(device, dtype), up, bias, patch.geometry)
        return found

    def run(self, layer: Any, original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.ran, patch = True, self.patch
        if patch is None:
            return original(self.twin, *args, **kwargs)
        x, function = args[0] if args else next(iter(kwargs.values())), _FUNCTIONS[patch.down.ndim]
        if (self.folded or self._folds_each_time) and x.dtype is torch.float32 and x.is_cpu and _is_bare(layer):
            if self.folded:
                return function(x, *self.folded, *patch.geometry)
            if x.numel() >= _MANY_POSITIONS * x.shape[1]:
                return function(x, *_patched(layer.weight, layer.bias, self._usual), *patch.geometry)
        y = original(layer if self.twin is None else self.twin, *args, **kwargs)
        y, x = (value if is_plain(value) else value.dequantize() for value in (y, x))
        patch = self._cast.get((y.dtype, y.device)) or self._cast_to(y.dtype, y.device)
        if not len(patch.down):
            return y + patch.bias
        if patch.up is None:
            return function(x.to(y), patch.down, patch.bias, *patch.geometry).add_(y)
        return function(function(x.to(y), patch.down, None, *patch.geometry), patch.up, patch.bias).add_(y)

    def fold(self, layer: Layer, room: int) -> int:
        """Add the patch to the weights, if the layer does nothing but apply them in float32.

        A small layer keeps the sum. Returns the numbers that are kept.
        """
        patch, module = self.patch, cast(Any, layer.module)
        if patch is None or self.twin is not None or not _is_bare(module) or self._dtype != torch.float32:
            return 0
        size = len(patch.bias) * patch.down.shape[1:].numel()
        if size > min(room, _LARGEST_FOLDED):
            if patch.geometry and _has_plain_weights(module):
                self._folds_each_time = _only_applies(module, module.weight, module.bias, patch)
            return 0
        own = layer.parameters()
        weight, bias = own["weight"].float(), own["bias"].float() if "bias" in own else None
        if not _only_applies(module, weight, bias, patch):
            return 0
        with torch.autocast("cpu", enabled=False):
            self.folded = _patched(weight, bias, self._usual)
        return size


@torch.autocast("cpu", enabled=False)
def _only_applies(module: nn.Module, weight: Tensor, bias: Tensor | None, patch: Patch) -> bool:
    """Whether the module answers a probe just as these weights do. One that rounds its inputs does not."""
    if not weight.is_cpu or weight.dtype != torch.float32 or weight.shape[1:] != patch.down.shape[1:]:
        return False
    dilation = torch.tensor(patch.geometry[2]).max().item() if patch.geometry else 1
    probe = Noise.seeded(0, 1).normal((weight.shape[1], *(int(2 * dilation) * side for side in weight.shape[2:])))
    answer, plain = module.forward(probe), _FUNCTIONS[weight.ndim](probe, weight, bias, *patch.geometry)
    return answer.shape == plain.shape and bool((answer - plain).norm() <= _SAME_ANSWER * plain.norm())


def _patched(weight: Tensor, bias: Tensor | None, patch: Patch) -> tuple[Tensor, Tensor]:
    if len(patch.down) and patch.up is not None:
        weight = weight.flatten(1).addmm(patch.up.flatten(1), patch.down.flatten(1)).view(weight.shape)
    elif len(patch.down):
        weight = weight + patch.down
    return weight, patch.bias.flatten() if bias is None else bias + patch.bias.flatten()


def _is_bare(layer: nn.Module) -> bool:
    """Hooks and offloading must go on seeing the layer's calls."""
    return not (layer._forward_hooks or layer._forward_pre_hooks or "forward" in layer.__dict__)


def _has_plain_weights(module: nn.Module) -> bool:
    own = module.parameters(recurse=False)
    return all(is_plain(x) and x.is_floating_point() and x.element_size() > 1 and x.numel() for x in own)


def _stacked(patches: list[tuple[slice, Patch]], module: Any) -> Patch:
    """One patch for a fused projection, from those of some of its rows."""
    if patches[0][0] == slice(None):
        return patches[0][1]
    down = torch.cat([patch.down.float() for _, patch in patches])
    up, bias, rank = down.new_zeros(module.out_features, len(down)), down.new_zeros(module.out_features), 0
    for rows, patch in patches:
        own = torch.eye(len(patch.bias), len(patch.down)) if patch.up is None else patch.up
        up[rows, rank : rank + len(patch.down)], bias[rows], rank = own, patch.bias, rank + len(patch.down)
    return Patch(down, up, bias)


def _twin(
    layer: Layer, kept: list[tuple[slice, dict[str, Tensor]]], dtype: torch.dtype, device: torch.device
) -> nn.Module:
    """The module with healthy values in plain parameters of its own. It shares hooks, and is never offloaded."""
    module, twin = layer.module, copy.copy(layer.module)
    if not _has_plain_weights(module):
        twin.__class__ = next((cls for cls in type(module).__mro__[:-2] if "torch.nn" in cls.__module__), type(module))
    values = {key: x.to(device, dtype, copy=True) for key, x in layer.parameters().items()}
    for rows, healthy in kept:
        for key, x in healthy.items():
            values[key][rows if x.ndim else ()] = x.to(values[key])
    twin._parameters = dict.fromkeys(module._parameters) | {key: nn.Parameter(x, False) for key, x in values.items()}
    twin._buffers = {**module._buffers, **{key: x.to(device) for key, x in layer.buffers().items()}}
    vars(twin).pop("forward", None)
    return twin
