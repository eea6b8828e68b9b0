"""Compressing a network to the least time that keeps a PSNR."""

import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from attrs import frozen
from torch import nn

from rcdm.base import console
from rcdm.base.exceptions import BadInput, RunFailed
from rcdm.calibration.blocks import is_matrix
from rcdm.calibration.spending import Offer, spend, totals
from rcdm.calibration.statistics import layer_statistics
from rcdm.calibration.store import Store
from rcdm.calibration.trajectories import Calibration
from rcdm.compression.result import Compressed, program_from
from rcdm.compression.timed_ranges import observe
from rcdm.compression.timed_rounding import LayerRounding
from rcdm.core.format import Original
from rcdm.core.signature import Run
from rcdm.core.timed_format import IntegerLayer, IntegerType, TimedFormat, whole_network
from rcdm.core.weights import parameter_count
from rcdm.diagnosis.pairs import Pairs, pairs_of
from rcdm.sampling.program import answer_size
from rcdm.sampling.recording import finish

FLOATS = "float32"
_TRIES = 4  # after as many again, each more careful than the last, every layer stays in floats
# In dB above the least PSNR. That of a few samples is noisy.
_AIM, _MARGIN = 2.0, 0.5  # what is aimed for, and what all the trials together must predict
_SPARE_TIME, _MOST_SPARE_DB = 0.05, 6.0  # this share of the layers' time may go on up to this much more PSNR
_WORTH_A_TRIAL = 0.03  # of the layers' time
_LEAST_SAVING = 0.1  # of a layer's time, below which the measurement's noise would be choosing
_SQUARED_RANGE = 4.0  # of samples that run from −1 to 1
_SEEDS_APART = 10_000

Plan = Mapping[str, int]
"""The place of the chosen offer of each layer. Place 0 is floats."""


@frozen(eq=False)
class _Trial:
    """A plan that has been written to `folder`, and its samples beside the healthy ones."""

    plan: Plan
    folder: Store
    pairs: Pairs


def networks_in(module: nn.Module) -> dict[str, nn.Module]:
    """One network under the prefix "", or each of several under its name and a dot."""
    whole = whole_network(module)
    if isinstance(whole, nn.ModuleDict):
        return {f"{name}.": whole_network(network) for name, network in whole.items()}
    return {"": whole}


def compress_for_time(calibration: Calibration, format: TimedFormat, min_psnr: float) -> Compressed:
    """The quickest file that keeps `min_psnr` on samples that took no part in its fit or in the choice of layers.

    Every trial has new seeds. A few samples that a small error sends another way often decide a PSNR, so the same ones
    would mislead every trial alike.
    """
    search, tried, samples = _Search(calibration, format), list[_Trial](), _unseen_runs(calibration)
    plan = search.plan(min_psnr + _AIM, tried)
    while True:
        tried.append(trial := search.trial(plan, next(samples)))
        if trial.pairs.psnr < min_psnr and not any(plan.values()):
            raise RunFailed(
                f"the format {format.name} cannot keep {min_psnr:g} dB on this network: "
                f"with every layer in {FLOATS}, it gives {trial.pairs.psnr:.1f} dB"
            )
        late = max(0, len(tried) - _TRIES + 1)
        safe = [x for x in tried if x.pairs.psnr >= min_psnr and search.psnr(x.plan, tried) >= min_psnr + _MARGIN]
        best = min(safe, key=lambda x: search.seconds(x.plan), default=None)
        plan = search.plan(min_psnr + _AIM * (1 + late) if late < _TRIES else math.inf, tried)
        if best and (late or search.seconds(plan) > (1 - _WORTH_A_TRIAL) * search.seconds(best.plan)):
            return search.result(best)


def quick_plan(offers: Mapping[str, Sequence[Offer]], most_harm: float) -> Plan:
    """The quickest within `most_harm`, less its last layers where they cost several dB and save next to no time."""
    seconds = (1 + _SPARE_TIME) * totals(offers, spend(offers, most_harm))[1]
    by_time = {name: [(time, harm) for harm, time in own] for name, own in offers.items()}
    least_harm = totals(offers, spend(by_time, seconds))[0]
    return spend(offers, min(most_harm, max(least_harm, most_harm / 10 ** (_MOST_SPARE_DB / 10))))


def _unseen_runs(calibration: Calibration) -> Iterator[list[Run]]:
    """The held-out runs, and then the same requests from other seeds, again and again."""
    yield calibration.held_out
    healthy = calibration.healthy if calibration.walk.device == calibration.healthy.device else calibration.walk.program
    for shift in itertools.count(_SEEDS_APART, _SEEDS_APART):
        requests = [run.request | {"seed": run.request["seed"] - shift} for run in calibration.held_out]
        yield [Run(request, {}, finish(healthy, request)) for request in requests]


class _Search:
    """Each layer offers (harm, seconds) pairs, so the budget that is spent is one of harm."""

    def __init__(self, calibration: Calibration, format: TimedFormat) -> None:
        healthy, walk = calibration.healthy, calibration.walk
        assert healthy.module is not None and walk.program.module is not None
        self._calibration, self._format = calibration, format
        self._networks, walked = networks_in(healthy.module), networks_in(walk.program.module)
        self._matrices = [name for name, layer in walk.layers.items() if is_matrix(layer.module)]
        self._seen = observe(calibration, walked, self._matrices)
        for prefix, network in self._networks.items():
            if prefix not in self._seen.calls:
                raise BadInput(
                    f"the format {format.name} holds what a network's `forward` computes, "
                    f"and these requests never call that of {prefix.removesuffix('.') or type(network).__name__}"
                )
        console.say("Exporting the network.")
        self._exports = {key: format.export(x, self._seen.calls[key]) for key, x in self._networks.items()}
        self._statistics = layer_statistics(calibration)
        # A layer's name in the calibration leaves out more wrappers than its name in the file does.
        names = {layer.module: name for name, layer in walk.layers.items() if layer.rows == slice(None)}
        self._places = {
            names[module]: (prefix, own)
            for prefix, network in walked.items()
            for path, module in network.named_modules()
            if (own := path.removesuffix(".base_layer")) in self._exports[prefix].layers
            and names.get(module) in self._statistics.keys() & self._seen.inputs.keys()
        }
        self._offers: dict[str, list[Offer]] = {}
        self._types: dict[str, list[IntegerType]] = {}
        self._rounded: dict[tuple[str, int], IntegerLayer] = {}
        with console.progress("Timing and rounding the layers", len(self._places)) as update:
            for done, name in enumerate(self._places, 1):
                self._make_offers(name)
                update(done)

    def _make_offers(self, name: str) -> None:
        prefix, own = self._places[name]
        layer = self._exports[prefix].layers[own]
        floats = layer.seconds(None)
        if types := [x for x in layer.types if layer.seconds(x) < (1 - _LEAST_SAVING) * floats]:
            rounding = self._rounding(name)
            offers = {x: (harm, layer.seconds(x)) for x in types if math.isfinite(harm := rounding.steps(x).harm)}
            self._types[name], self._offers[name] = list(offers), [(0.0, floats), *offers.values()]
            if offers:  # most layers get this type, and their statistics are costly to factorise again
                self._rounded[name, 1] = rounding.rounded(self._types[name][0])

    def _rounding(self, name: str) -> LayerRounding:
        (prefix, own), weights = self._places[name], self._calibration.walk.weights(name)
        ranges = self._seen.inputs[name], self._seen.outputs[name]
        return LayerRounding(self._exports[prefix].layers[own], weights, self._statistics[name], *ranges)

    def _level(self, tried: Sequence[_Trial]) -> float:
        """The PSNR at a predicted harm of 1. Such harms are good for comparing plans, but their level needs trials."""
        harms = [(totals(self._offers, trial.plan)[0], trial.pairs.psnr) for trial in tried]
        numbers = self._calibration.effort.samples * answer_size(self._calibration.healthy.process)
        guess = 10 * math.log10(numbers * _SQUARED_RANGE)
        return statistics.fmean([psnr + 10 * math.log10(harm) for harm, psnr in harms if harm] or [guess])

    def plan(self, psnr: float, tried: Sequence[_Trial]) -> Plan:
        if psnr == math.inf:
            return dict.fromkeys(self._offers, 0)
        return quick_plan(self._offers, 10 ** ((self._level(tried) - psnr) / 10))

    def psnr(self, plan: Plan, tried: Sequence[_Trial]) -> float:
        harm = totals(self._offers, plan)[0]
        return self._level(tried) - 10 * math.log10(harm) if harm else math.inf

    def seconds(self, plan: Plan) -> float:
        return totals(self._offers, plan)[1]

    def _layers(self, plan: Plan, prefix: str) -> dict[str, IntegerLayer]:
        chosen = [(name, place) for name, place in plan.items() if place and self._places[name][0] == prefix]
        with console.progress("Choosing the codes", len(chosen)) as update:
            for done, (name, place) in enumerate(chosen, 1):
                if (name, place) not in self._rounded:
                    self._rounded[name, place] = self._rounding(name).rounded(self._types[name][place - 1])
                update(done)
        return {self._places[name][1]: self._rounded[name, place] for name, place in chosen}

    def _files(self, folder: Store) -> dict[str, Path]:
        return {prefix: folder.folder / f"{prefix}network{self._format.suffix}" for prefix in self._networks}

    def trial(self, plan: Plan, runs: Sequence[Run]) -> _Trial:
        folder, loaded = Store.temporary(self._calibration.store.folder), {}
        for prefix, file in self._files(folder).items():
            self._exports[prefix].write(file, self._layers(plan, prefix))
            loaded[id(self._networks[prefix])] = self._format.load(file, self._networks[prefix])
        pairs = pairs_of(program_from(self._calibration, loaded), runs)
        console.say(f"With {sum(map(bool, plan.values()))} layers in integers the PSNR is {pairs.psnr:.1f} dB.")
        return _Trial(plan, folder, pairs)

    def result(self, trial: _Trial) -> Compressed:
        files, exports = self._files(trial.folder), self._exports
        types = {name: self._types[name][place - 1].name for name, place in trial.plan.items() if place}
        note = "No layer is in integers: none saves time on this CPU at so little harm."
        if types:
            floats = sum(export.seconds({}) for export in exports.values())
            integers = sum(export.seconds(self._layers(trial.plan, prefix)) for prefix, export in exports.items())
            note = f"On one thread of this CPU, a call is {floats / integers:.2f} times as fast as in {FLOATS}."
        return Compressed(
            format=self._format,
            originals={prefix: Original(network) for prefix, network in self._networks.items()},
            folder=trial.folder,
            files=files,
            bytes=sum(file.stat().st_size for file in files.values()),
            parameters=sum(map(parameter_count, self._networks.values())),
            layers={name: types.get(name, FLOATS) for name in self._matrices},
            pairs=trial.pairs,
            note=note,
        )
