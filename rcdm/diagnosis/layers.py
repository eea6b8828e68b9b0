"""Which layers of a degraded network differ from the healthy one's, and how much of the damage each does."""

import copy
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from attrs import evolve
from torch import Tensor, nn

from rcdm.core.program import Program
from rcdm.core.signature import rms
from rcdm.core.sketch import Sketch, plain
from rcdm.core.weights import is_plain, network_in
from rcdm.diagnosis.harm import Harm
from rcdm.diagnosis.probing import Observation, roundoff, spread_over_time
from rcdm.diagnosis.statistics import row_rms

_RANKED_TIMES, _RANKED_NUMBERS = 8, 2**13
_ACCOUNTED = 0.1  # of the error; a quantised kernel rounds in its own way

Trace = tuple[str, Tensor, Tensor]
"""A layer's name, the degraded layer's error on the healthy input, and a gradient at the layer's output."""


def weight_of(layer: nn.Module, name: str) -> Tensor | None:
    """A parameter as the layer uses it. Until it is frozen, an optimum-quanto layer rounds its weight at every call."""
    rounded = getattr(layer, f"q{name}", None)
    value = rounded if isinstance(rounded, Tensor) else getattr(layer, name, None)
    return value if isinstance(value, Tensor) and not value.is_meta else None


class LayerComparison:
    """A degraded network beside a plain copy of the healthy one, which gradients can always pass through."""

    def __init__(self, degraded: Program, healthy: Program) -> None:
        assert degraded.module is not None and healthy.module is not None
        module = copy.deepcopy(healthy.module).requires_grad_(False)
        self.program = evolve(healthy.using(module), faults=None)
        self.unit = roundoff(degraded.precision, healthy.precision)
        self.degraded = dict(network_in(degraded.module).named_modules())
        owners = ((name, x) for name, x in network_in(module).named_modules() if list(x.parameters(recurse=False)))
        self.layers = {name: layer for name, layer in owners if name in self.degraded}
        self.leaves = [name for name, layer in self.layers.items() if not list(layer.children())]
        self.changes = {name: found for name in self.layers if (found := self._changes(name))}
        """For each layer that has any, the degraded parameters that differ by more than rounding."""

    def _changes(self, name: str) -> dict[str, Tensor]:
        found = {}
        for key, healthy in self.layers[name].named_parameters(recurse=False):
            theirs = weight_of(self.degraded[name], key)
            if theirs is not None and theirs.shape == healthy.shape and is_plain(healthy):
                values = plain(theirs).to(healthy.device)
                if not (values - healthy).norm() <= self.unit * healthy.float().norm():
                    found[key] = values.to(healthy.dtype, copy=True)
        return found

    @classmethod
    def of(cls, degraded: Program, healthy: Program | None) -> "LayerComparison | None":
        """None unless both networks have layers to compare."""
        comparable = healthy and healthy.module is not None and Sketch.of(healthy.module).overlaps(degraded.module)
        return cls(degraded, healthy) if healthy and comparable else None

    @contextmanager
    def degraded_copy(self, imitated: Collection[str] = (), spared: Collection[str] = ()) -> Iterator[Program]:
        """The copy with the degraded weights, as plain tensors, in all but the `spared` layers.

        Where weights are not the whole story, as with quantised activations, the `imitated` layers also get the real
        layer's error. No gradient passes through that error, which is the straight-through estimator.
        """

        def with_error(name: str, layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
            unpatched = type(layer).forward(layer, *args, **kwargs).detach()
            return output + self.error_of(name, args, kwargs, unpatched).to(output.dtype)

        with ExitStack() as undo, torch.compiler.set_stance("force_eager"):
            for name in self.changes.keys() - set(spared):
                for key, values in self.changes[name].items():
                    undo.callback(setattr, self.layers[name], key, self.layers[name].get_parameter(key))
                    setattr(self.layers[name], key, nn.Parameter(values, requires_grad=False))
            for name in set(imitated) - set(spared):
                undo.enter_context(self.layers[name].register_forward_hook(partial(with_error, name), with_kwargs=True))
            yield self.program

    def account_for(self, probes: Sequence[Observation]) -> bool:
        """Whether the changed weights alone give the degraded network's answers."""
        with self.degraded_copy() as stand_in:
            errors = ((stand_in.call(seen.query) - seen.answer, seen) for seen in probes)
            return bool(self.changes) and all(rms(x) <= max(o.rounding, _ACCOUNTED * rms(o.error)) for x, o in errors)

    def unaccounted(self, seen: Observation) -> set[str]:
        """The layers whose answers differ by more than their weights explain."""
        with self.degraded_copy():
            traces = self.trace(seen[:1], torch.ones_like(seen.healthy[:1]), every_change=False)
            return {name for name, _, _ in traces}

    def error_of(self, name: str, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        """How the degraded layer's answer differs from `output`, on the same input."""
        layer = self.degraded[name]
        kind = next((x.dtype for x in layer.parameters() if x.is_floating_point()), output.dtype)
        inputs = [x.detach().to(kind) if isinstance(x, Tensor) and x.is_floating_point() else x for x in args]
        with torch.no_grad():
            return plain(layer(*inputs, **kwargs)) - output.float()

    def trace(self, seen: Observation, direction: Tensor, every_change: bool = True) -> Iterator[Trace]:
        """Every differing layer's error, with the gradient of the healthy prediction along `direction`."""
        taps: list[Trace] = []

        def tapped(name: str, _: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
            if not (isinstance(output, Tensor) and output.is_floating_point()):
                return output
            error = self.error_of(name, args, kwargs, output)
            if not (every_change and name in self.changes) and _is_rounding(error, output, self.unit):
                return output
            taps.append((name, error, output.new_zeros(()).expand_as(output).requires_grad_()))
            return output + taps[-1][2]

        with ExitStack() as hooks, torch.enable_grad(), torch.compiler.set_stance("force_eager"):
            for name in self.leaves:
                hooks.enter_context(self.layers[name].register_forward_hook(partial(tapped, name), with_kwargs=True))
            # A parameter outside any leaf, such as a table of positions, is its own layer.
            for name in self.changes.keys() - set(self.leaves) if every_change else ():
                for key, values in self.changes[name].items():
                    healthy = self.layers[name].get_parameter(key).requires_grad_()
                    hooks.callback(healthy.requires_grad_, False)
                    taps.append((name, (values - healthy.detach()).float(), healthy))
            prediction = self.program.call(seen.query)
            if not prediction.requires_grad:
                return
            ends = [tap for _, _, tap in taps]
            gradients = torch.autograd.grad(prediction, ends, direction, allow_unused=True)
        yield from (
            (name, error, g.float()) for (name, error, _), g in zip(taps, gradients, strict=True) if g is not None
        )


def _is_rounding(error: Tensor, output: Tensor, unit: float) -> bool:
    # Input, weights and output are each rounded once.
    return bool(error.norm() <= 3 * unit * output.float().norm())


def few_rows(seen: Observation, numbers: int) -> Observation:
    """The rows that are furthest off, up to about that many numbers."""
    return seen[row_rms(seen.error).argsort(descending=True)[: max(1, numbers // seen.healthy[0].numel())]]


def damage_shares(comparison: LayerComparison, observations: Sequence[Observation]) -> dict[str, float]:
    """Each layer's share of the damage, the worst first.

    To first order the network's error is the sum of each layer's own error, carried to the output. A layer's share is
    the part of the whole that its term accounts for, with every error weighted by its harm to the finished sample.
    """
    harm, totals = Harm(observations), defaultdict[str, float](float)
    for seen in spread_over_time(observations, _RANKED_TIMES):
        seen = few_rows(seen, _RANKED_NUMBERS)
        # The filter is symmetric, so applying it twice gives the gradient of the squared harm.
        direction = harm(harm(seen.error.nan_to_num(1.0, 1.0, -1.0), seen), seen)
        for name, error, gradient in comparison.trace(seen, direction):
            totals[name] += float((error * gradient).sum()) if error.isfinite().all() else math.inf
    broken = {name: 1.0 for name, total in totals.items() if not math.isfinite(total)}
    sizes = broken or {name: abs(total) for name, total in totals.items() if total}
    return {name: sizes[name] / sum(sizes.values()) for name in sorted(sizes, key=lambda name: -sizes[name])}
