"""A network without its weights, which answers with zeros and notes what each call would have cost."""

import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from attrs import Factory, define, frozen
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from rcdm.base.trees import leaves, map_tensors
from rcdm.calibration.blocks import SMALL_NETWORK, blocks_of, is_matrix
from rcdm.calibration.counting import Counting, Work
from rcdm.core.skeleton import skeleton
from rcdm.core.weights import is_plain, parameter_count

_ENTRIES = ("forward", "encode", "decode")
_LOG = "_rcdm_passes"


@frozen
class Product:
    """One call of a linear layer or a convolution, at that many `positions`. Its input has that many `numbers`."""

    inputs: int
    outputs: int
    positions: int
    numbers: int


@frozen(eq=False)
class Pass:
    """One call of a network. `peak` is the most bytes of activations at any moment, without gradients.

    With gradients, a `BlockWalk` keeps `block_inputs` bytes on the host, and at most `saved` more on the device.
    """

    work: Work
    peak: int
    saved: int
    block_inputs: int
    products: list[Product]


@define
class _Log:
    passes: list[Pass] = Factory(list)
    known: dict[str, tuple[Pass, Any]] = Factory(dict)
    counting: bool = False


def hollow(network: nn.Module, device: torch.device) -> nn.Module:
    """A copy with its weights on the meta device, which takes and gives real tensors on `device`.

    The network itself may be on the meta device too. If it is hollow already, it is its own copy.
    """
    if _logs(network):
        return network
    twin, log = skeleton(network), _Log()
    for module in twin.modules():
        for key, x in module._parameters.items():
            if x is not None and is_plain(x):
                module._parameters[key] = nn.Parameter(torch.empty_like(x, device="meta"), x.is_floating_point())
        module._forward_hooks.clear()
        module._forward_pre_hooks.clear()

    def entered(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def enter(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            call = functools.partial(method, self, *args, **kwargs)
            if log.counting:
                return call()
            key = repr([method.__name__, *map(_form, tree_leaves((args, kwargs)))])
            if key not in log.known:
                log.known[key] = _counted(self, call, log)
            log.passes.append(log.known[key][0])
            return tree_map(functools.partial(_zeros, device=device), log.known[key][1])

        return enter

    def to(self: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        dtype = torch._C._nn._parse_to(*args, **kwargs)[1]
        return nn.Module.to(self, dtype) if dtype else self

    cls = type(twin)
    members = {name: entered(getattr(cls, name)) for name in _ENTRIES if hasattr(cls, name)}
    twin.__class__ = type(cls.__name__, (cls,), members | {"device": device, "to": to, "__module__": cls.__module__})
    vars(twin)[_LOG] = log
    return twin


def passes_of(module: nn.Module) -> list[Pass]:
    """The calls that the hollow networks in `module` have had, outside `recording_passes`."""
    return [x for log in _logs(module) for x in log.passes]


@contextmanager
def recording_passes(module: nn.Module) -> Iterator[list[Pass]]:
    """For a while, the calls of the hollow networks in `module` go to the list that this yields."""
    passes: list[Pass] = []
    with ExitStack() as undo:
        for log in _logs(module):
            undo.callback(setattr, log, "passes", log.passes)
            log.passes = passes
        yield passes


def _logs(module: nn.Module) -> list[_Log]:
    return [vars(part)[_LOG] for part in module.modules() if _LOG in vars(part)]


def _form(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    return value if isinstance(value, int | str) else type(value)


def _zeros(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return torch.zeros(value.shape, dtype=value.dtype, device=device)
    if leaves(getattr(value, "__dict__", None)):  # such as the distribution that an encoder gives
        value = copy.copy(value)
        vars(value).update(map_tensors(functools.partial(_zeros, device=device), vars(value)))
    return value


def _counted(network: nn.Module, call: Callable[[], Any], log: _Log) -> tuple[Pass, Any]:
    """Autograd is on, to show what it would save. Nothing is really saved, so the peak is that without it."""
    counting, products, block_inputs = Counting(), list[Product](), weakref.WeakSet[torch.UntypedStorage]()
    seen = weakref.WeakSet(x.untyped_storage() for x in network.parameters() if is_plain(x))
    saved, place, waiting = [0], [0], [0]  # the first place is for all that lies outside the blocks

    def save(x: Tensor) -> None:
        if (storage := x.untyped_storage()) not in seen:
            seen.add(storage)
            saved[place[-1]] += storage.nbytes()

    def begin(_: nn.Module, args: Any, kwargs: Any) -> None:
        place.append(len(saved))
        saved.append(0)
        new = {x.untyped_storage() for x in leaves((args, kwargs))} - set(block_inputs)
        block_inputs.update(new)
        waiting[0] += sum(storage.nbytes() for storage in new)

    def end(*_: Any) -> None:
        place.pop()

    def multiplied(layer: Any, args: Any, kwargs: Any, output: Tensor) -> None:
        outputs, x = len(layer.weight), (*args, *kwargs.values())[0]
        products.append(Product(layer.weight[0].numel(), outputs, output.numel() // outputs, x.numel()))

    with ExitStack() as stack:
        for block in blocks_of(network) if parameter_count(network) > SMALL_NETWORK else ():
            stack.enter_context(block.register_forward_pre_hook(begin, with_kwargs=True))
            stack.enter_context(block.register_forward_hook(end))
        for layer in filter(is_matrix, network.modules()):
            stack.enter_context(layer.register_forward_hook(multiplied, with_kwargs=True))
        log.counting = True
        stack.callback(setattr, log, "counting", False)
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(save, lambda x: x))
        with torch.enable_grad(), counting, _FusedAttention(counting):
            result = call()
    most_saved = saved[0] + max(saved[1:], default=0)
    return Pass(counting.work, counting.peak, most_saved, waiting[0], products), result


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = torch.empty(*query.shape[:-1], value.shape[-1], dtype=query.dtype, device="meta")
        ctx.save_for_backward(query, key, value, output)
        return output


class _FusedAttention(TorchFunctionMode):
    """On the meta device torch would lay out the whole matrix of attention, which no real device does."""

    def __init__(self, counting: Counting) -> None:
        super().__init__()
        self._counting = counting

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not F.scaled_dot_product_attention:
            return func(*args, **kwargs)
        query, key, value = (*args, *(kwargs[name] for name in ("query", "key", "value")[len(args) :]))[:3]
        scores = query.shape[:-1].numel() * key.shape[-2]
        self._counting.work += Work.of_product(2 * scores * (key.shape[-1] + value.shape[-1]), query.dtype)
        return _Attention.apply(query, key, value)
