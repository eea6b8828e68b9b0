"""Which layers of a degraded network differ from the healthy one's, and how much of the damage each does."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from rcdm.base.trees import map_tensors
from rcdm.calibration.blocks import BlockWalk, Weights
from rcdm.calibration.error_weights import ErrorWeights
from rcdm.core.program import Program
from rcdm.core.signature import rms
from rcdm.core.sketch import plain
from rcdm.core.weights import Layer, Unreadable, layers_of
from rcdm.diagnosis.probing import Observation, roundoff, spread_over_time
from rcdm.diagnosis.statistics import row_rms

_RANKED_TIMES, _RANKED_NUMBERS = 8, 2**13
_ACCOUNTED = 0.1  # of the error; a quantised kernel rounds in its own way
_ROUNDINGS = 3  # a layer's input, weights and output are each rounded once


def changed_parameters(degraded: Layer, healthy: Layer, unit: float) -> dict[str, float]:
    """The parameters in which any value differs by more than rounding, with each change as a share of the size."""
    theirs, found = degraded.parameters(), {}
    for key, original in healthy.parameters().items():
        if key not in theirs or theirs[key].shape != original.shape:
            raise Unreadable(f"{degraded.name} has no {key} of the healthy layer's shape, {tuple(original.shape)}")
        values, original = theirs[key], original.to(theirs[key].device)
        if values.dtype == original.dtype and torch.equal(values, original):
            continue
        if not original.isfinite().all():  # a mask, say, which is the same on both sides
            values, original = values.float().nan_to_num(0, 0, 0), original.float().nan_to_num(0, 0, 0)
        change, size = values.float() - original, rms(original.float())
        is_rounding = rms(change) <= unit * size and (change.abs() <= 2 * unit * (original.abs() + size)).all()
        if not is_rounding:
            found[key] = rms(change) / size if size and change.isfinite().all() else math.inf
    return found


class LayerComparison:
    """A degraded network beside the healthy one, whose layers can be run with either's weights, and pass gradients.

    `changes` names the parameters that differ in each layer, and `unreadable` the layers that could not be compared.
    """

    def __init__(self, degraded: Program, healthy: Program) -> None:
        assert degraded.module is not None and healthy.module is not None
        self.degraded, self._healthy = degraded, healthy
        self.unit = roundoff(degraded.precision_now, healthy.precision_now)
        self._layers, originals = layers_of(degraded.module), layers_of(healthy.module)
        self.shared = [name for name in originals if name in self._layers]
        self.changes: dict[str, dict[str, float]] = {}
        self.unreadable: list[str] = []
        for name in self.shared:
            try:
                if found := changed_parameters(self._layers[name], originals[name], self.unit):
                    self.changes[name] = found
            except Unreadable:
                self.unreadable.append(name)

    @classmethod
    def of(cls, degraded: Program, healthy: Program | None) -> "LayerComparison | None":
        """None unless both networks have layers to compare."""
        if healthy is None or healthy.module is None or degraded.module is None:
            return None
        comparison = cls(degraded, healthy)
        return comparison if comparison.shared else None

    @cached_property
    def walk(self) -> BlockWalk:
        return BlockWalk(self._healthy, self.degraded.device)

    @property
    def program(self) -> Program:
        return self.walk.program

    @cached_property
    def leaves(self) -> list[str]:
        return [name for name in self.shared if not list(self.walk.layers[name].module.children())]

    def degraded_weights(self, name: str) -> Weights:
        """The parameters of a layer that have changed, on the device."""
        found = self._layers[name].parameters()
        return {key: found[key].to(self.walk.device) for key in self.changes.get(name, ())}

    @contextmanager
    def degraded_copy(self, imitated: Collection[str] = (), spared: Collection[str] = ()) -> Iterator[Program]:
        """The healthy layers with the degraded weights, as plain tensors, in all but the `spared` layers.

        Where weights are not the whole story, as with quantised activations, the `imitated` layers also get the real
        layer's error. No gradient passes through that error, which is the straight-through estimator.
        """
        names = self.changes.keys() - set(spared)
        with self.walk.substituting(names, self.degraded_weights), self.imitating(set(imitated) - set(spared)):
            yield self.program

    @contextmanager
    def imitating(self, names: Collection[str], share: Callable[[str], Any] = lambda _: 1.0) -> Iterator[None]:
        def with_error(layer: Layer, args: Any, kwargs: Any, output: Tensor) -> Tensor:
            return output + (share(layer.name) * self._error(layer.name, args, kwargs, output)).to(output.dtype)

        with self.walk.hooking(names, with_error):
            yield

    def account_for(self, probes: Sequence[Observation]) -> bool:
        """Whether the changed weights alone give the degraded network's answers."""
        if not self.changes:
            return False
        with self.degraded_copy() as stand_in:
            errors = ((stand_in.call(seen.query) - seen.answer, seen) for seen in probes)
            return all(rms(x) <= max(seen.rounding, _ACCOUNTED * rms(seen.error)) for x, seen in errors)

    @torch.no_grad()
    def unaccounted(self, seen: Observation) -> dict[str, float]:
        """The layers whose answers differ by more than their weights explain, with the RMS of what is left."""
        found: dict[str, float] = {}
        if self.account_for([seen[:1]]):
            return found

        def compare(layer: Layer, args: Any, kwargs: Any, output: Any) -> Any:
            if isinstance(output, Tensor) and output.is_floating_point():
                size = rms(self._error(layer.name, args, kwargs, output))
                if not size <= _ROUNDINGS * self.unit * rms(output.float()):
                    found[layer.name] = size
            return output

        with self.degraded_copy() as stand_in, self.walk.hooking(self.leaves, compare):
            stand_in.call(seen.query[:1])
        return found

    @torch.no_grad()
    def _error(self, name: str, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        """How the real degraded layer's answer differs from `output`, on the same input."""
        layer = self._layers[name]
        stored = [*layer.module.parameters(), *layer.module.buffers()]
        kind = next((x.dtype for x in stored if x.is_floating_point() and x.itemsize > 1), output.dtype)
        home = next((x.device for x in stored if not x.is_meta), output.device)
        inputs = [x.detach().to(kind) if isinstance(x, Tensor) and x.is_floating_point() else x for x in args]
        inputs, kwargs = map_tensors(lambda x: x.to(home), (inputs, kwargs))
        answer = plain(layer.module(*inputs, **kwargs))
        return answer[..., layer.rows].to(output.device) - output.float()


def few_rows(seen: Observation, numbers: int) -> Observation:
    """The rows that are furthest off, up to about that many numbers."""
    return seen[row_rms(seen.error).argsort(descending=True)[: max(1, numbers // seen.healthy[0].numel())]]


def damage_shares(comparison: LayerComparison, observations: Sequence[Observation]) -> dict[str, float]:
    """Each layer's share of the damage, the worst first.

    To first order the network's error is the sum of each layer's own error, carried to the output. A layer's share is
    the part of the whole that its term accounts for, with every error weighted by its harm to the finished sample.
    """
    sizes = {name: 1.0 for name in comparison.changes if not _is_finite(comparison, name)}
    if not sizes:
        totals = _effects(comparison, observations)
        broken = {name: 1.0 for name, total in totals.items() if not math.isfinite(total)}
        sizes = broken or {name: abs(total) for name, total in totals.items() if total}
    return {name: sizes[name] / sum(sizes.values()) for name in sorted(sizes, key=lambda name: -sizes[name])}


def _is_finite(comparison: LayerComparison, name: str) -> bool:
    suspect = math.inf in comparison.changes[name].values()
    return not suspect or all(x.isfinite().all() for x in comparison.degraded_weights(name).values())


def _effects(comparison: LayerComparison, observations: Sequence[Observation]) -> dict[str, float]:
    """The slope of the squared harm, as each layer of the healthy network is moved towards the degraded one."""
    walk, picked = comparison.walk, spread_over_time(observations, _RANKED_TIMES)
    imitated = comparison.unaccounted(picked[len(picked) // 2])
    names = {name: place for place, name in enumerate({**comparison.changes, **imitated})}
    moves, totals = torch.zeros(len(names), device=walk.device, requires_grad=True), torch.zeros(len(names))
    weights = ErrorWeights([(seen.query, seen.healthy) for seen in observations])

    def towards(name: str) -> Weights:
        healthy = walk.weights(name)
        changes = ((key, healthy[key].float(), x) for key, x in comparison.degraded_weights(name).items())
        return {key: original + moves[names[name]] * (x - original) for key, original, x in changes}

    by_weights = comparison.changes.keys() - imitated.keys()
    with (
        torch.enable_grad(),
        walk.substituting(by_weights, towards),
        comparison.imitating(imitated, lambda name: moves[names[name]]),
    ):
        for seen in (few_rows(seen, _RANKED_NUMBERS) for seen in picked if names):
            # The filter is symmetric, so applying it twice gives the gradient of the squared harm.
            direction = weights(weights(seen.error.nan_to_num(1.0, 1.0, -1.0), seen.query), seen.query)
            if (size := rms(direction)) > 0 and (prediction := walk.program.call(seen.query)).requires_grad:
                totals += size * torch.autograd.grad(prediction, moves, (direction / size).to(prediction))[0].cpu()
    return dict(zip(names, totals.tolist(), strict=True))
