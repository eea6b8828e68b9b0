"""Small terms added to a degraded network's layers. The degraded weights themselves are never touched."""

import copy
import itertools
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from attrs import Factory, frozen
from torch import Tensor, nn
from torch.nn import functional as F

from rcdm.base.exceptions import BadInput
from rcdm.core.query import Network, Query
from rcdm.core.weights import is_plain, network_in

PLAIN_FORWARDS = (nn.Linear.forward, nn.Conv1d.forward, nn.Conv2d.forward, nn.Conv3d.forward)
_CONVOLUTIONS: dict[int, Callable[..., Tensor]] = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}
_FOLDED_WEIGHTS = 2**18  # a layer up to this size is served from a patched copy of its weights, which costs no time


@frozen(eq=False)
class Patch:
    """y ← y + up·down·x + bias, for a linear layer or a convolution.

    `down` is `(rank, inputs, *kernel)` and `up` is `(outputs, rank)`. Without `up`, `down` has the weight's own shape.
    `geometry` is a convolution's stride, padding and dilation.
    """

    down: Tensor
    up: Tensor | None
    bias: Tensor
    geometry: tuple[Any, ...] = ()

    def __call__(self, forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
        y = forward(input)
        x, down, bias = input.to(y.dtype), self.down.to(y), self.bias.to(y)
        apply, kernel = _CONVOLUTIONS.get(down.ndim, F.linear), [1] * (down.ndim - 2)
        if not len(down):
            return y + bias.view(-1, *kernel)
        if self.up is None:
            return apply(x, down, bias, *self.geometry).add_(y)
        return apply(apply(x, down, None, *self.geometry), self.up.to(y).view(*self.up.shape, *kernel), bias).add_(y)

    def folded(self, layer: Any, like: Tensor) -> dict[str, Tensor]:
        """The layer's parameters with the patch added, in the type and on the device of `like`."""
        weight = (layer.weight if is_plain(layer.weight) else layer.weight.dequantize()).to(like)
        down, bias = self.down.to(like), self.bias.to(like)
        if len(down):
            weight = weight + (down if self.up is None else (self.up.to(like) @ down.flatten(1)).view(weight.shape))
        return {"weight": weight, "bias": bias if layer.bias is None else layer.bias + bias}

    def convolve(self, layer: nn.Module, _: object, input: Tensor) -> Tensor:
        """One convolution with the patched weights. A picture is far larger than they are, so this beats adding it."""
        x = input if is_plain(input) else input.dequantize()
        return _CONVOLUTIONS[self.down.ndim](x, *self.folded(layer, x).values(), *self.geometry)


@frozen(eq=False)
class Inside:
    """A patch for each named layer. `kept` holds the healthy parameters of small layers that are restored whole."""

    patches: dict[str, Patch]
    kept: dict[str, dict[str, Tensor]] = Factory(dict)


Action = Callable[..., Tensor]
"""What runs in a layer's place. It is given the layer's own `forward`, and then its arguments."""

_now = threading.local()
_lock, _keys = threading.RLock(), itertools.count()


class _Switch:
    """Stands in for a layer's `forward`. In each thread it runs whatever that thread has put in the layer's place."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer, self.forward, self.was_wrapped = layer, layer.forward, "forward" in vars(layer)
        self.key, self.users = next(_keys), 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        actions = getattr(_now, "actions", None)
        if actions is None or self.key not in actions:
            return self.forward(*args, **kwargs)
        return actions[self.key](self.forward, *args, **kwargs)

    @classmethod
    def on(cls, layer: nn.Module) -> "_Switch":
        switch = layer.forward if isinstance(layer.forward, cls) else cls(layer)
        layer.forward, switch.users = switch, switch.users + 1
        return switch

    def release(self) -> None:
        self.users -= 1
        # If something else has wrapped the layer since, the switch stays inside it and does nothing.
        if not self.users and self.layer.forward is self:
            del self.layer.forward
            if self.was_wrapped:
                self.layer.forward = self.forward


class Installed:
    """A repair's terms on a network. They act only within `around`, and only in the thread that called it."""

    def __init__(self, inside: Inside, module: nn.Module, learning: bool = False) -> None:
        layers = dict(network_in(module).named_modules())
        if missing := [name for name in (*inside.patches, *inside.kept) if name not in layers]:
            raise BadInput(f"the repair is of another network: this one has no layer {missing[0]!r}")
        with _lock:
            switches = {name: _Switch.on(layers[name]) for name in (*inside.patches, *inside.kept)}
        actions: dict[str, Action] = {
            name: partial(_run_twin, _twin(layers[name], state)) for name, state in inside.kept.items()
        }
        actions |= {name: x if learning else _quickest(x, switches[name]) for name, x in inside.patches.items()}
        self._actions = {switches[name].key: action for name, action in actions.items()}
        self._switches = list(switches.values())

    def around(self, network: Network, query: Query) -> Tensor:
        """The network's answer, with the terms added."""
        _now.actions = self._actions
        try:
            return network(query)
        finally:
            _now.actions = None

    def close(self) -> None:
        with _lock:
            while self._switches:
                self._switches.pop().release()


def _quickest(patch: Patch, switch: _Switch) -> Action:
    """A layer's own `forward` is passed over only where it is known to do nothing but apply its weights."""
    layer: Any = switch.layer
    weight = dict(layer.named_parameters()).get("weight")
    if weight is None or switch.was_wrapped or (is_plain(weight) and type(layer).forward not in PLAIN_FORWARDS):
        return patch
    if is_plain(weight) and weight.dtype == torch.float32 and weight.numel() <= _FOLDED_WEIGHTS:
        return partial(_run_twin, _twin(layer, patch.folded(layer, weight)))
    # Packed linear layers have fast kernels of their own. Packed convolutions are unpacked at every call anyway.
    return partial(patch.convolve, layer) if patch.geometry else patch


def _twin(layer: nn.Module, state: dict[str, Tensor]) -> nn.Module:
    """The layer with some other parameters. All else is shared."""
    twin = copy.copy(layer)
    vars(twin).update({key: value.copy() for key, value in vars(layer).items() if isinstance(value, dict)})
    del twin.forward
    for name, value in state.items():
        setattr(twin, name, nn.Parameter(value.detach().to(next(layer.parameters()).dtype), requires_grad=False))
    vars(twin)["home"] = next(twin.parameters()).device
    return twin


def _run_twin(twin: Any, _: object, *args: Any, **kwargs: Any) -> Tensor:
    # A pipeline that offloads its network moves it between requests.
    if args and args[0].device != twin.home:
        twin.home = args[0].device
        twin.to(twin.home)
    return twin.forward(*args, **kwargs)
