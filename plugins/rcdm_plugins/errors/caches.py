"""Faults from reusing what an earlier step computed."""

import copy
import math
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ClassVar, Literal

import torch
from attrs import define, frozen
from torch import Tensor, nn

from rcdm import ErrorModel, Network, Noise, Query, option
from rcdm.toolkit import map_tensors
from rcdm_plugins.errors.common import OnLayers, output_of, read

_INTERVAL = "One step in this many is computed afresh, starting with the first."

Entry = dict[int, Any]
"""What one call left behind, by the order in which it was computed."""


class _Shelf:
    """The cache of one batch. Each new time is a step, and every `interval`-th step starts afresh."""

    def __init__(self, interval: int) -> None:
        self._interval, self._t, self._step = interval, -math.inf, 0
        self._entries: dict[tuple[int, ...], list[Entry]] = {}
        self._calls: Counter[tuple[int, ...]] = Counter()

    def entry(self, query: Query, noise: Noise) -> Entry:
        """What was stored at the last fresh step by the matching call for these rows. It is empty if nothing was."""
        if query.t != self._t:
            self._step = self._step + 1 if query.t < self._t else 0  # time runs forward again only in a new run
            self._t = query.t
            self._calls.clear()
            if self._step % self._interval == 0:
                self._entries.clear()
        rows = (*query.x.shape, *noise.ids.tolist(), *query.conditional(noise.ids).tolist())
        entries = self._entries.setdefault(rows, [])
        if self._step % self._interval == 0 or not entries:
            entries.append({})
        self._calls[rows] += 1
        return entries[min(self._calls[rows], len(entries)) - 1]


@frozen(kw_only=True)
class StepCache(ErrorModel):
    """Between fresh steps, the network's last output is used again."""

    drawn: ClassVar[Literal["run", "sample", "call"]] = "sample"  # so that the noise says which sample each row is

    interval: int = option(2, _INTERVAL, least=1, shown=True)

    def wrap(self, network: Network, noise: Callable[[Query], Noise]) -> Network:
        shelf = _Shelf(self.interval)

        def cached(query: Query) -> Tensor:
            if entry := shelf.entry(query, noise(query)):
                return read(entry[0].clone(), query)
            prediction = network(query)
            entry[0] = output_of(prediction, query).detach().clone()
            return prediction

        return cached


@define
class _Pass:
    """One call of the network, which fills `entry` if it is `fresh` and otherwise reads it."""

    entry: Entry
    fresh: bool
    layers_run: int = 0


_PASSES: ContextVar["dict[FeatureCache, _Pass]"] = ContextVar("passes")
"""The module is shared among batches and threads, so its hooks find their batch's cache here."""


def _copy(output: Any) -> Any:
    return map_tensors(lambda x: x.detach().clone(), output)  # networks change their features in place


@frozen(kw_only=True)
class FeatureCache(OnLayers):
    """Between fresh steps, the inner layers give their last outputs again, as in DeepCache and FORA.

    The layers still run, so this reproduces a cache's error and not its speed.
    """

    drawn: ClassVar[Literal["run", "sample", "call"]] = "sample"

    interval: int = option(2, _INTERVAL, least=1, shown=True)
    share: float = option(
        0.5, "Without `layer`, the share of the layers that is cached: the middle ones as they run.", above=0, most=1
    )

    def weights(self, module: nn.Module) -> nn.Module:
        faulty = copy.deepcopy(module)
        for layer in self.products(faulty) if self.layer is None else self.named(faulty):
            layer.register_forward_hook(self.after)
        return faulty

    @torch.compiler.disable
    def after(self, layer: nn.Module, inputs: Any, output: Any) -> Any:
        if (now := _PASSES.get({}).get(self)) is None:
            return output
        place, now.layers_run = now.layers_run, now.layers_run + 1
        if now.fresh:
            now.entry[place] = _copy(output)
        return _copy(now.entry[place]) if not now.fresh and place in now.entry else output

    def wrap(self, network: Network, noise: Callable[[Query], Noise]) -> Network:
        shelf = _Shelf(self.interval)

        def cached(query: Query) -> Tensor:
            entry = shelf.entry(query, noise(query))
            now = _Pass(entry, fresh=not entry)
            token = _PASSES.set(_PASSES.get({}) | {self: now})
            try:
                prediction = network(query)
            finally:
                _PASSES.reset(token)
            if now.fresh and self.layer is None:
                for outer in range(math.ceil(now.layers_run * (1 - self.share) / 2 - 0.5)):
                    entry.pop(outer)
                    entry.pop(now.layers_run - 1 - outer)
            return prediction

        return cached
