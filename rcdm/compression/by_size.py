"""Compressing a network to a size, or to the least size that keeps a PSNR."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from rcdm.base import console
from rcdm.base.exceptions import RunFailed
from rcdm.calibration.spending import spend, totals
from rcdm.calibration.store import Store
from rcdm.calibration.trajectories import Calibration
from rcdm.compression.layout import Layout, Plan
from rcdm.compression.quantising import Quantiser
from rcdm.compression.result import Compressed, program_from
from rcdm.core.signature import Run
from rcdm.diagnosis.pairs import IDENTICAL, Pairs, decibels, pairs_of
from rcdm.sampling.program import answer_size

_CURVE_POINTS = 24
_TRIES, _ROUNDS = 4, 4
_WORTH_ANOTHER_ROUND = 1.15  # times the harm that was predicted
_MARGIN, _CLOSE = 0.5, 1.0  # dB: what is aimed for above the least PSNR, and how far above that is near enough
_SQUARED_RANGE = 4.0  # of samples that run from −1 to 1


class _Candidate:
    """A plan, written and loaded again."""

    def __init__(self, calibration: Calibration, layout: Layout, quantiser: Quantiser, plan: Plan) -> None:
        self.plan, self.folder, format = plan, Store.temporary(calibration.store.folder), layout.format
        self.files = {prefix: self.folder.folder / f"{prefix}network{format.suffix}" for prefix in layout.originals}
        self.bytes, loaded = 0, {}
        for prefix, layers in quantiser.layers(plan).items():
            original = layout.originals[prefix]
            self.bytes += format.write(self.files[prefix], original, layers).stat().st_size
            loaded[id(original.network)] = format.load(self.files[prefix], original.network)
        self._program = program_from(calibration, loaded)

    def pairs(self, runs: Sequence[Run]) -> Pairs:
        parts = []
        with console.progress("Sampling from the file", len(runs)) as update:
            for run in runs:
                parts.append(pairs_of(self._program, [run]))
                update(len(parts))
        return Pairs([x for part in parts for x in part.healthy], [x for part in parts for x in part.made])


class Compression:
    def __init__(self, calibration: Calibration, layout: Layout) -> None:
        self._calibration, self._layout, self._quantiser = calibration, layout, Quantiser(calibration, layout)
        self._offers = self._quantiser.offers()
        self._fixed = layout.reach[0] - totals(self._offers, layout.smallest)[0]
        sizes = np.geomspace(*layout.reach, _CURVE_POINTS).round().astype(int).tolist()
        self._curve = {size: self.predicted(spend(self._offers, size - self._fixed)) for size in sizes}

    def plan(self, size: int) -> Plan:
        """Spend the bytes, round, and spend them again if some layers' codes do more harm than was predicted."""
        plans = []
        for _ in range(_ROUNDS):
            plans.append(plan := self._spent(size))
            predicted = totals(self._offers, plan)[1]
            for key, harm in self._quantiser.harms(plan).items():
                cost, offered = self._offers[key][plan[key]]
                if harm > offered > 0:  # coarser types are likely to do worse still
                    self._offers[key] = [
                        (x, own * harm / offered if x <= cost else own) for x, own in self._offers[key]
                    ]
            if totals(self._offers, plan)[1] <= _WORTH_ANOTHER_ROUND * predicted:
                break
        return min(plans, key=lambda plan: totals(self._offers, plan)[1])

    def _spent(self, size: int) -> Plan:
        """The least harm in that many bytes. Some types also need more of the header, which only the format knows."""
        room = size - self._fixed
        while room > totals(self._offers, self._layout.smallest)[0]:
            plan = spend(self._offers, room)
            if (excess := self._layout.size(plan) - size) <= 0:
                return plan
            room = totals(self._offers, plan)[0] - excess
        return self._layout.smallest

    def predicted(self, plan: Plan) -> float:
        """A PSNR, which is good for comparing plans. Its level is only a guess."""
        numbers = self._calibration.effort.samples * answer_size(self._calibration.healthy.process)
        return decibels(totals(self._offers, plan)[1] / numbers / _SQUARED_RANGE)

    def to_size(self, size: int) -> Compressed:
        candidate = self._candidate(self.plan(size))
        return self._result(candidate, candidate.pairs(self._calibration.held_out))

    def to_psnr(self, least: float) -> Compressed:
        """The size is searched for on samples of the fit. It then grows until the held-out samples pass too."""
        calibration, wanted = self._calibration, least + _MARGIN
        counts = accumulate((len(run.finished) for run in calibration.fitted if run.finished is not None), initial=0)
        choosing = [
            run for run, before in zip(calibration.fitted, counts, strict=False) if before < calibration.effort.held_out
        ]
        aim, tried = wanted, dict[int, float]()
        while len(tried) < _TRIES and (size := self._size_at(aim)) not in tried:
            tried[size] = self._candidate(self.plan(size)).pairs(choosing).psnr
            console.say(f"At {self._layout.bits(size):.2f} bits the PSNR is {tried[size]:.1f} dB.")
            if wanted <= tried[size] <= wanted + _CLOSE:
                break
            aim = self._psnr_at(size) + wanted + _CLOSE / 2 - tried[size]
        size = min((size for size, psnr in tried.items() if psnr >= wanted), default=self._size_at(aim))
        for attempt in range(1, 2 * _TRIES + 1):
            candidate = self._candidate(self.plan(size))
            if (pairs := candidate.pairs(calibration.held_out)).psnr >= least:
                return self._result(candidate, pairs)
            if size == self._layout.reach[1]:
                break
            larger = self._size_at(self._psnr_at(size) + least - pairs.psnr + attempt * _MARGIN)
            size = larger if size < larger and attempt < 2 * _TRIES - 1 else self._layout.reach[1]
        self._quantiser.forget()
        raise RunFailed(
            f"the format {self._layout.format.name} cannot keep {least:g} dB on this network: "
            f"its largest file, of {self._layout.bits(candidate.bytes):.2f} bits, gives {pairs.psnr:.1f} dB"
        )

    def _size_at(self, psnr: float) -> int:
        sizes, psnrs = list(self._curve), list(accumulate(self._curve.values(), max))
        return self._layout.reach[1] if psnr >= psnrs[-1] else math.ceil(np.interp(psnr, psnrs, sizes))

    def _psnr_at(self, size: int) -> float:
        return float(np.interp(size, list(self._curve), list(self._curve.values())))

    def _candidate(self, plan: Plan) -> _Candidate:
        return _Candidate(self._calibration, self._layout, self._quantiser, plan)

    def _result(self, candidate: _Candidate, pairs: Pairs) -> Compressed:
        layout, shift = self._layout, pairs.psnr - self.predicted(candidate.plan)
        self._quantiser.forget()
        types = {name: x.choices[candidate.plan[key]].name for key, x in layout.tensors.items() for name in x.names}
        return Compressed(
            format=layout.format,
            originals=layout.originals,
            folder=candidate.folder,
            files=candidate.files,
            bytes=candidate.bytes,
            parameters=layout.parameters,
            layers={name: types[name] for name in self._calibration.walk.layers if name in types},
            pairs=pairs,
            curve={size: min(IDENTICAL, psnr + shift) for size, psnr in self._curve.items() if psnr < IDENTICAL},
        )
