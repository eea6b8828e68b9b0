"""Running a network a block at a time, so that neither its weights nor its graph need fit on the device."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from attrs import evolve
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rcdm.base.trees import leaves, map_tensors
from rcdm.core.offloading import Offloaded
from rcdm.core.program import Program
from rcdm.core.skeleton import skeleton
from rcdm.core.weights import Layer, is_plain, layers_of, network_in, parameter_count

SMALL_NETWORK = 2_000_000  # parameters. Up to here the whole network is one block, which saves a second forward pass.
_PLAIN_FORWARDS = (nn.Linear.forward, nn.Conv1d.forward, nn.Conv2d.forward, nn.Conv3d.forward)

Weights = dict[str, Tensor]
Hook = Callable[[Layer, tuple[Any, ...], dict[str, Any], Any], Any]
"""Given a layer, its arguments and its output. What it returns takes the output's place."""


def is_matrix(layer: nn.Module) -> bool:
    """Whether a layer is an ordinary linear layer or convolution, which applies one matrix at every position."""
    ordinary = getattr(layer, "groups", 1) == 1 and getattr(layer, "padding_mode", "zeros") == "zeros"
    return type(layer).forward in _PLAIN_FORWARDS and ordinary and bool(layer.weight.numel())  # type: ignore[operator]


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """The members of the innermost lists of like modules, such as a transformer's layers or a U-Net's resnets."""
    members = list(module.children())
    inner = [blocks_of(member) for member in members]
    alike = isinstance(module, nn.ModuleList) and len({type(member) for member in members}) == 1
    return [x for member, own in zip(members, inner, strict=True) for x in own or [member][: alike and _runs(member)]]


def _runs(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward and bool(parameter_count(module))


class BlockWalk:
    """`program` runs the weights of a healthy program on `device`, from wherever they lie, and copies none for good.

    A block's weights are on the device only while it runs. With gradients, only each block's inputs are kept, on the
    host, and the block is run again on the way back.
    """

    def __init__(self, healthy: Program, device: torch.device) -> None:
        assert healthy.module is not None
        copies: dict[int, nn.Module] = {}
        root = skeleton(healthy.module, copies)
        self.device, self.layers = device, layers_of(root)
        self._originals = {copies[id(x)]: x for x in healthy.module.modules() if id(x) in copies}
        self._healthy_layers, self._offloaded = layers_of(healthy.module), Offloaded(healthy.module)
        self._absent = {twin for twin, original in self._originals.items() if not self._is_at_hand(original)}
        for twin in self._originals:  # no gradient is to reach the user's own weights
            twin._parameters.update({key: x for key, x in _own_tensors(twin).items() if key in twin._parameters})  # type: ignore[misc]
        self._substituted: dict[nn.Module, list[Layer]] = {}
        self._substitute: Callable[[str], Weights] = lambda _: {}
        self._is_small = parameter_count(root) <= SMALL_NETWORK
        self._fetched: dict[nn.Module, Weights] | None = {} if self._is_small else None
        self._held: set[nn.Module] = set()
        blocks = [] if self._is_small else list(dict.fromkeys(blocks_of(root)))
        within, inner = {part for block in blocks for part in block.modules()}, network_in(root)
        for block in blocks:
            block.forward = partial(self._run_block, block.forward, list(block.modules()))
        # A pipeline calls one network at a time, and never the wrapper around them.
        for network in inner.children() if isinstance(inner, nn.ModuleDict) else {root, inner}:
            rest = [part for part in network.modules() if part not in within]
            network.forward = partial(self._run_network, network.forward, rest)
        self.program = evolve(healthy.using(root), faults=None, device=device)

    def _is_at_hand(self, module: nn.Module) -> bool:
        """Whether a module's own tensors can be used as they lie."""
        usable = all(x.device == self.device and not x.is_inference() for x in _own_tensors(module).values())
        return usable and not _is_cast_to_run(module) and self._offloaded.resident(module) is module

    def shape(self, name: str) -> torch.Size:
        """That of the weight of a linear layer or a convolution."""
        layer: Any = self.layers[name]
        outputs, *inputs = layer.module.weight.shape
        return torch.Size([len(range(outputs)[layer.rows]), *inputs])

    def weights(self, name: str) -> Weights:
        """A healthy layer's parameters, on the device."""
        return {key: x.to(self.device) for key, x in self._healthy_layers[name].parameters().items()}

    @contextmanager
    def substituting(self, names: Collection[str], weights: Callable[[str], Weights]) -> Iterator[None]:
        """For a while, each of these layers runs with the parameters that `weights(name)` gives."""
        before = self._substituted, self._substitute, self._fetched
        self._substituted, self._substitute, self._fetched = {}, weights, {} if self._is_small else None
        for name in names:
            self._substituted.setdefault(self.layers[name].module, []).append(self.layers[name])
        try:
            yield
        finally:
            self._substituted, self._substitute, self._fetched = before

    @contextmanager
    def hooking(self, names: Collection[str], hook: Hook) -> Iterator[None]:
        """For a while, `hook` sees the output of each of these layers. The way back must be taken within that while."""

        def hooked(layer: Layer, _: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
            if layer.rows == slice(None):
                return hook(layer, args, kwargs, output)
            start, stop, _step = layer.rows.indices(output.shape[-1])
            return output.slice_scatter(hook(layer, args, kwargs, output[..., layer.rows]), -1, start, stop)

        with ExitStack() as hooks:
            for layer in map(self.layers.__getitem__, names):
                hooks.enter_context(layer.module.register_forward_hook(partial(hooked, layer), with_kwargs=True))
            yield

    def _run_network(self, forward: Callable[..., Any], parts: list[nn.Module], /, *args: Any, **kwargs: Any) -> Any:
        with self._holding(parts):
            return forward(*args, **kwargs)

    def _run_block(self, forward: Callable[..., Any], parts: list[nn.Module], /, *args: Any, **kwargs: Any) -> Any:
        def run(*tensors: Tensor) -> Any:
            given = iter(tensors)
            own_args, own_kwargs = map_tensors(lambda _: next(given), layout)
            with self._holding(parts):
                return forward(*own_args, **own_kwargs)

        # Only the places of the tensors are kept here, so that the inputs can leave the device.
        tensors, layout = leaves((args, kwargs)), map_tensors(lambda _: torch.empty(0), (args, kwargs))
        if not torch.is_grad_enabled():
            return run(*tensors)
        with nullcontext() if self.device.type == "cpu" else torch.autograd.graph.save_on_cpu():
            return checkpoint(run, *tensors, use_reentrant=False, preserve_rng_state=False)

    @contextmanager
    def _holding(self, parts: Sequence[nn.Module]) -> Iterator[None]:
        needed = [x for x in parts if (x in self._absent or x in self._substituted) and x not in self._held]
        resting: list[tuple[Any, Any]] = [(own, dict(own)) for x in needed for own in (x._parameters, x._buffers)]
        try:
            self._held.update(needed)
            for part in needed:
                for key, values in self._fetch(part).items():
                    (part._parameters if key in part._parameters else part._buffers)[key] = values  # type: ignore[assignment]
            yield
        finally:
            self._held.difference_update(needed)
            for own, before in resting:
                own.update(before)

    def _fetch(self, part: nn.Module) -> Weights:
        if self._fetched is not None and part in self._fetched:
            return self._fetched[part]
        found = self._stored(self._originals[part])
        kinds = {key: x.dtype for key, x in found.items()}
        for layer in self._substituted.get(part, ()):
            for key, values in self._substitute(layer.name).items():
                start, stop, _ = layer.rows.indices(len(found[key]) if values.ndim else 0)
                is_whole = values.shape == found[key].shape
                found[key] = values if is_whole else found[key].to(values).slice_scatter(values, 0, start, stop)
        found = {key: x.to(self.device, kinds[key], copy=x.is_inference()) for key, x in found.items()}
        if self._fetched is not None and not any(x.requires_grad for x in found.values()):
            self._fetched[part] = found
        return found

    def _stored(self, module: nn.Module) -> Weights:
        """A module's own tensors, from wherever they lie. Packed ones stay packed, as its `forward` expects."""
        own = _own_tensors(self._offloaded.resident(module))
        return own | Layer("", module, offloaded=self._offloaded).parameters() if _is_cast_to_run(module) else own


def _own_tensors(module: nn.Module) -> Weights:
    own = {key: x for key, x in (module._parameters | module._buffers).items() if x is not None}
    return {key: x.detach() if is_plain(x) else x for key, x in own.items()}


def _is_cast_to_run(module: nn.Module) -> bool:
    """Whether it is stored in fp8, and relies on a hook that its skeleton lacks."""
    return any(is_plain(x) and x.is_floating_point() and x.itemsize == 1 for x in module.parameters(recurse=False))
