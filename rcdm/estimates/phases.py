"""The phases of each task, with the work and the memory of each."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Literal

from attrs import evolve, frozen

from rcdm.calibration.blocks import SMALL_NETWORK, blocks_of, is_matrix
from rcdm.calibration.budget import Budget, Effort
from rcdm.calibration.counting import Work
from rcdm.calibration.hollow import Pass, Product
from rcdm.calibration.statistics import POSITIONS, SKETCH_ROWS
from rcdm.calibration.tracing import TIMES_A_SAMPLE
from rcdm.calibration.trajectories import effort_of
from rcdm.compression.layout import Layout
from rcdm.core.grids import Grid
from rcdm.core.signature import Signature
from rcdm.core.sketch import stored_bytes
from rcdm.core.weights import parameter_count
from rcdm.diagnosis.blind import PROBES
from rcdm.diagnosis.reference import pair_count
from rcdm.estimates import layers
from rcdm.estimates.dry_run import CountedRun, DryRun
from rcdm.estimates.layers import FLOAT, passes
from rcdm.estimates.placement import Placement
from rcdm.repairs.inside_fit import numbers_allowed
from rcdm.sampling.recording import MOST_BYTES

Task = Literal["compress", "repair", "diagnose"]

_HALF = 2  # bytes
_AROUND_A_RUN, _AROUND_A_CALL = Work(1000), Work(150)  # the pipeline's own work, and the scheduler's
_FEWEST_GROUPS = 8
_RANKED_TIMES, _RANKED_NUMBERS, _CHECKED_TIMES = 8, 2**13, 6
_PSNR_TRIES, _OTHER_PROMPTS = 3, 8
_PAIRS = _UNSEEN = 128  # rows that are kept beside a layer's moments
# Copies of one layer's weights, in float32, that live at once while it is read, compared, and rounded or solved.
_UNPACKED, _COMPARED, _ROUNDED = 3, 5, 8
_SUMMED, _TRACED = 4, 3  # the same for its kept positions, and for the inputs and gradients of one call
_DESCENT = 5  # for a repair's terms: themselves, their gradients twice, and Adam's two moments


@frozen
class Phase:
    """It does `work` on the device and `parts_work` wherever the other parts are.

    Beyond the weights that stay put, it takes `memory` on the device and `host` besides, and the calibration has grown
    to `disk` bytes.
    """

    name: str
    work: Work
    memory: float
    host: float = 0
    disk: float = 0
    parts_work: Work = Work()


@frozen(eq=False)
class _Probes:
    """`count` passes there and back, each of `rows` rows. Each of `groups` groups has weight gradients of its own."""

    count: float
    rows: float
    groups: int

    @property
    def sketch_rows(self) -> int:
        return math.ceil(SKETCH_ROWS / self.groups)


class Phases:
    """Each task follows its usual course: the degraded network differs in the weights of all its layers.

    With a `signature`, there is no healthy network.
    """

    def __init__(
        self,
        task: Task,
        dry_run: DryRun,
        signature: Signature | None,
        placement: Placement,
        budget: Budget,
        largest_run: int,
    ) -> None:
        self._task, self._dry_run, self._signature = task, dry_run, signature
        self._placement, self._budget = placement, budget
        self._program, network = evolve(dry_run.program, largest_run=largest_run), dry_run.network
        self._matrices = [(x.weight[0].numel(), len(x.weight)) for x in network.modules() if is_matrix(x)]  # type: ignore[index, arg-type]
        self._weights, self._parameters = stored_bytes(network), parameter_count(network)
        self._largest = max((n * m for n, m in self._matrices), default=0)
        blocks = blocks_of(network) if self._parameters > SMALL_NETWORK else []
        # The layers outside the blocks stay for the whole of a call.
        sizes = list(map(parameter_count, blocks))
        self._held = self._parameters - sum(sizes) + max(sizes, default=0)
        self._on_a_gpu = placement.device.type != "cpu"

    @cached_property
    def effort(self) -> Effort:
        return effort_of(self._program, self._budget)

    @cached_property
    def runs(self) -> list[CountedRun]:
        """Those that the task learns from."""
        program, paired = self._program, self._budget.samples or pair_count(self._program.process)
        if self._signature:
            requests = [run.request for run in self._signature.runs if run.request["kind"] == program.kind]
            return self._dry_run.runs(requests or program.requests(paired))
        if self._task == "diagnose":
            return self._dry_run.runs(program.requests(paired, held_out=True))
        return self._dry_run.runs(program.requests(self.effort.samples))

    def listed(self, layout: Layout | None, to_psnr: bool) -> list[Phase]:
        """A format that has no `layout` is followed as far as the calibration."""
        if self._signature:
            found = self._against(self._signature)
        elif self._task == "compress":
            found = self._compressing(layout, _PSNR_TRIES if to_psnr else 1)
        else:
            found = self._repairing() if self._task == "repair" else self._diagnosing()
        opening = self._dry_run.opening
        peak = max((x.peak for x in opening), default=0) + self._fetched(self._placement.streamed)
        return [Phase("opening", _total([x.work for x in opening]), peak), *found]

    def _compressing(self, layout: Layout | None, tries: int) -> Iterator[Phase]:
        yield from self._calibrating()
        if layout is None:
            return
        tried, rounded, rows = Work(), Work(), self._kept_rows(max(self._call.products, key=lambda x: x.positions))
        for stored in layout.tensors.values():
            n, m, count = stored.shape[1:].numel(), stored.shape[0] // len(stored.names), len(stored.names)
            grids = {choice.type.name for choice in stored.choices if isinstance(choice.type, Grid)}
            tried += count * layers.trying(n, m, rows, len(grids), {choice.rank for choice in stored.choices} - {0})
            rounded += count * bool(grids) * layers.rounding(n, m, rows)
        largest = max(stored.shape.numel() for stored in layout.tensors.values())
        memory = _ROUNDED * FLOAT * largest + self._moments
        sent = Work(sent=self._weights * self._placement.streamed)
        yield Phase("trying types", tried + sent, memory, self._kept_runs)
        # The file is written once in the calibration's folder, and then copied.
        disk = self._statistics_bytes + self._parameters * min(2, tries) + 2 * self._placement.second
        yield Phase("choosing codes", tries * (rounded + sent), memory, self._kept_runs, disk)
        judging = self._sampling("sampling from the file", self._held_out * (tries + (tries > 1)), degraded=True)
        yield evolve(judging, host=self._kept_runs)

    def _repairing(self) -> Iterator[Phase]:
        yield from self._calibrating()
        yield evolve(self._comparing(4), host=self._kept_runs)
        terms, effort, first = numbers_allowed(self._parameters, self._budget.size), self.effort, self.runs[0]
        rows = self._kept_rows(max(self._call.products, key=lambda x: x.positions))
        solved = _total([layers.solving(n, m, rows) for n, m in self._matrices]) + 4 * self._unpacking
        memory = FLOAT * (_COMPARED * self._largest + terms) + self._moments
        disk = self._statistics_bytes + FLOAT * (sum(2 * layers.REPAIR_RANK * m for _, m in self._matrices) + 6 * terms)
        yield Phase("solving", solved, memory + self._second, self._kept_runs, disk)
        calls = len(first.calls) // first.steps
        rows = max(1, effort.rows_a_step * first.samples // (calls * first.rows)) * first.rows / first.samples
        patches = Work(60 * len(self._matrices)) + passes(6, rows / self._rows * self._outputs)
        back = self._gradient(rows) + 2 * self._unpacking + patches + Work(sent=2 * self._unplaced)
        step = calls * back + passes(25, terms, 60 * len(self._matrices))
        memory, host = self._gradient_memory(rows, calls)
        if effort.steps:
            work = (effort.steps + first.steps / 2 + 3) * step
            memory += FLOAT * _DESCENT * terms + self._held * self._weights / self._parameters + self._unpacked
            yield Phase("gradient steps", work, memory + self._second, self._kept_runs + host)
        judging = self._sampling("judging", 2 * self._held_out, degraded=True)
        work = judging.work + 12 * (self._forward(2) + self._unpacking)
        yield evolve(judging, work=work, memory=judging.memory + 2 * _HALF * terms, host=self._kept_runs)

    def _diagnosing(self) -> Iterator[Phase]:
        runs = self.runs
        signature = min(MOST_BYTES, sum(2 * FLOAT * run.numbers for run in runs)) + 3 * sum(x.finished for x in runs)
        # The answers of one run are kept on the device, beside the healthy ones.
        observed = 3 * FLOAT * runs[0].numbers + runs[0].conditions
        yield evolve(self._sampling("healthy samples", runs), host=signature)
        yield self._comparing(6)
        # The samples are made as they are and with the worst layers kept, and the probes are asked and examined.
        paired = self._sampling("degraded samples", [*runs, *runs, *runs, runs[0], runs[0]], degraded=True)
        # A network that seems healthy is asked about several other prompts at once.
        asked = self._call.peak * min(_OTHER_PROMPTS, self._program.largest_run) / self._rows + self._second
        yield evolve(paired, memory=max(paired.memory, asked) + observed, host=signature)
        rows = max(1, min(runs[0].rows, _RANKED_NUMBERS * runs[0].rows * len(runs[0].calls) // runs[0].numbers))
        blended = 2 * (self._unpacking + passes(8, self._parameters, 12 * len(self._matrices)))
        back = self._gradient(rows) + self._forward(rows) + blended + Work(sent=2 * self._unplaced)
        checks = (min(_CHECKED_TIMES, runs[0].steps) + 2) * (self._forward(1) + self._unpacking)
        memory, host = self._gradient_memory(rows)
        memory += 2 * FLOAT * self._held + FLOAT * _COMPARED * self._largest + observed + self._second
        yield Phase("ranking layers", min(_RANKED_TIMES, runs[0].steps) * back + checks, memory, signature + host)

    def _against(self, signature: Signature) -> Iterator[Phase]:
        """The probes are asked, and asked again under a correction. A repair is also judged before and after."""
        phase = self._sampling("degraded samples", self.runs * (2 if self._task == "repair" else 1), degraded=True)
        observed = sum(call.output.numel() for run in signature.runs for call in run.calls.values())
        blind = 0 if signature.runs else self._call.peak * PROBES / self._rows + self._second
        yield evolve(phase, memory=max(phase.memory, blind) + 4 * FLOAT * observed)

    def _calibrating(self) -> Iterator[Phase]:
        learned, probes, call = self.runs, self._probes, self._call
        phase = self._sampling("healthy samples", learned + self._held_out)
        # A short run tells whether a stored calibration still holds, and each run is played again with no network.
        again = _total([x.work for run in [learned[0], *learned] for x in run.others])
        work = phase.work + self._forward(1) + _total([len(x.calls) * _AROUND_A_CALL + _AROUND_A_RUN for x in learned])
        stored = sum(2 * FLOAT * run.numbers for run in learned)
        yield evolve(phase, work=work, parts_work=phase.parts_work + again, host=self._kept_runs, disk=stored)
        share = probes.rows / self._rows
        kept = {x: min(share * x.positions, math.ceil(POSITIONS / probes.count)) for x in call.products}
        traced = _total([layers.tracing(x, share, kept[x], probes.sketch_rows) for x in call.products])
        memory, host = self._gradient_memory(probes.rows)
        memory += _TRACED * FLOAT * share * max(x.numbers + x.positions * x.outputs for x in call.products)
        yield Phase("tracing", probes.count * (self._gradient(probes.rows) + traced), memory, self._kept_runs + host)
        summed = _total([layers.summing(x.inputs, x.outputs, self._kept_rows(x), probes.count) for x in call.products])
        sizes = {x: probes.count * (kept[x] + probes.sketch_rows) * (x.inputs + x.outputs) for x in call.products}
        disk = stored + _HALF * sum(map(sizes.__getitem__, call.products)) + self._statistics_bytes
        memory = _SUMMED * FLOAT * max(self._kept_rows(x) * (x.inputs + x.outputs) for x in call.products)
        yield Phase("summing", summed, memory, self._kept_runs + _HALF * max(sizes.values()), disk)

    def _sampling(self, name: str, runs: Sequence[CountedRun], degraded: bool = False) -> Phase:
        placement = self._placement
        sent = self._unplaced if degraded else self._weights * placement.streamed
        each = _AROUND_A_CALL + Work(sent=sent) + degraded * self._unpacking
        work = _total([_total([x.work for x in run.calls]) + len(run.calls) * each + _AROUND_A_RUN for run in runs])
        others = [x for run in runs for x in run.others]
        parts_work = _total([x.work for x in others])
        parts_work += Work(sent=len(runs) * stored_bytes(self._dry_run.others) * placement.streamed)
        peak = max(x.peak for run in runs for x in run.calls) + degraded * self._unpacked + self._fetched(bool(sent))
        if placement.parts_device == placement.device:
            layer = max((x.nbytes for x in self._dry_run.others.parameters()), default=0) * placement.streamed
            peak = max([peak, *(x.peak + layer for x in others)])
        around = max(run.conditions + FLOAT * (run.finished + 8 * run.numbers / len(run.calls)) for run in runs)
        return Phase(name, work, peak + around + degraded * self._second, parts_work=parts_work)

    def _comparing(self, times: int) -> Phase:
        work = _total([layers.comparing(n * m) for n, m in self._matrices]) + self._unpacking
        return Phase("comparing weights", times * work, FLOAT * _COMPARED * self._largest + self._second)

    def _forward(self, rows: float) -> Work:
        work, share = self._call.work, rows / self._rows
        touched = self._weights + share * max(0, work.touched - self._weights)
        sent = self._weights * self._placement.streamed
        return evolve(share * work, operations=work.operations, touched=touched, sent=sent) + _AROUND_A_CALL

    def _gradient(self, rows: float) -> Work:
        """Forwards, forwards again a block at a time, and back. No weight needs a gradient, which halves the last."""
        forward, blocks = self._forward(rows), self._parameters > SMALL_NETWORK
        extra = Work(forward.operations, touched=forward.touched, sent=2 * self._call.block_inputs * rows / self._rows)
        return (2.2 + blocks) * forward + extra

    def _gradient_memory(self, rows: float, calls: int = 1) -> tuple[float, float]:
        """On the device, and on the host."""
        call, share = self._call, rows / self._rows
        memory = share * (call.saved + call.peak) + self._fetched(self._placement.streamed)
        return memory, calls * share * call.block_inputs

    def _fetched(self, streamed: bool) -> float:
        return self._held * self._weights / max(1, self._parameters) if streamed and self._on_a_gpu else 0

    def _kept_rows(self, layer: Product) -> float:
        probes = self._probes
        return min(POSITIONS, probes.count * layer.positions * probes.rows / self._rows) + SKETCH_ROWS

    @cached_property
    def _held_out(self) -> list[CountedRun]:
        return self._dry_run.runs(self._program.requests(self.effort.held_out, held_out=True))

    @cached_property
    def _costliest(self) -> CountedRun:
        return max(self.runs, key=lambda run: max(x.peak for x in run.calls) / run.rows)

    @cached_property
    def _call(self) -> Pass:
        return max(self._costliest.calls, key=lambda x: x.peak)

    @property
    def _rows(self) -> int:
        return self._costliest.rows

    @cached_property
    def _outputs(self) -> int:
        return sum(x.positions * x.outputs for x in self._call.products)

    @cached_property
    def _probes(self) -> _Probes:
        """As `tracing.sample_groups` makes them."""
        effort, count, rows, groups = self.effort, 0.0, 0.0, 0
        for run in self.runs:
            size = max(1, min(effort.rows * run.samples // run.rows, effort.samples // _FEWEST_GROUPS))
            own, calls = math.ceil(run.samples / size), min(TIMES_A_SAMPLE, run.steps) * len(run.calls) / run.steps
            count += own * calls * math.ceil(min(size, run.samples) * run.rows / run.samples / effort.rows)
            rows, groups = rows + calls * run.rows, groups + own
        return _Probes(count, rows / count, groups)

    @cached_property
    def _kept_runs(self) -> float:
        """Each call's input and output as they were recorded, and its prediction."""
        learned = sum(3 * FLOAT * run.numbers + run.conditions + run.finished for run in self.runs)
        return learned + 2 * sum(run.finished for run in self._held_out)

    @cached_property
    def _statistics_bytes(self) -> float:
        kept = [(width, self._kept_rows(x)) for x in self._call.products for width in (x.inputs, x.outputs)]
        return _HALF * sum(
            width * (layers.directions(width, rows) + min(_PAIRS, rows) + _UNSEEN) for width, rows in kept
        )

    @cached_property
    def _moments(self) -> float:
        """Those of the widest layer, with what is derived from them."""
        return 10 * FLOAT * max(n * layers.directions(n) + m * layers.directions(m) for n, m in self._matrices)

    @cached_property
    def _unpacking(self) -> Work:
        return self._placement.packed * _total([layers.unpacking(n * m) for n, m in self._matrices])

    @property
    def _unpacked(self) -> int:
        return self._placement.packed * _UNPACKED * FLOAT * self._largest

    @property
    def _second(self) -> int:
        """The bytes of the second network that rcdm puts on the device."""
        return self._placement.second * (self._placement.movable and self._budget.resident)

    @property
    def _unplaced(self) -> int:
        return self._placement.second * (self._placement.movable and not self._budget.resident)


def _total(works: Sequence[Work]) -> Work:
    return sum(works, Work())
