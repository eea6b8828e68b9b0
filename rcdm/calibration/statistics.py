"""What an error in each layer's weights costs in the finished sample.

With x a layer's input and g the finished sample's gradient at its output, an error Δ costs about tr(Δᵀ G Δ H), where H
is E[|g|² x xᵀ] and G is E[|x|² g gᵀ]. To each is added the same product of whole runs' weight gradients, which stands
for errors that add up over positions and steps.
"""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import torch
from attrs import astuple, evolve, frozen
from filelock import FileLock
from torch import Tensor

from rcdm.base import console
from rcdm.base.noise import Noise
from rcdm.base.storage import replacing
from rcdm.base.trees import Tree, map_tensors
from rcdm.calibration.blocks import is_matrix
from rcdm.calibration.moments import SecondMoment
from rcdm.calibration.positions import Positions
from rcdm.calibration.privacy import revealing_layers
from rcdm.calibration.store import Store
from rcdm.calibration.tracing import Step, sample_groups, trace_run
from rcdm.calibration.trajectories import Calibration

POSITIONS = 6144  # that are kept of each layer
SKETCH_ROWS = 256  # that stand for the weight gradients of whole runs, in all
_PAIRS = 128
_WHOLE_RUNS = 1.0  # their weight in H and G, against that of the positions
_COHERENCE = 0.5  # errors that add up are mostly cancelled, so only this power of their gain counts in a layer's cost

_Place = tuple[int, list[tuple[int, ...]]]
"""Where a record begins in its file, and the shapes of its parts."""


@frozen(eq=False)
class LayerStatistics:
    """H is `inputs` plus `mass` times the outer product of their `mean`, which a bias can make good. G is `outputs`.

    `x` and `gradients` are a few positions, weighted so that Σ (g·δ)² is the cost of errors δ in the output there.
    `largest_input` is the largest size of any input, and `positions` is how many were summed up.
    """

    inputs: SecondMoment
    mean: Tensor
    mass: float
    outputs: SecondMoment
    x: Tensor
    gradients: Tensor
    largest_input: float
    positions: int = POSITIONS

    def without_inputs(self) -> "LayerStatistics":
        """With nothing left of the inputs but their size."""
        size = self.input_moment(has_bias=False).diagonal.mean()
        inputs = SecondMoment(self.inputs.vectors[:0], size.expand_as(self.mean))
        return evolve(self, inputs=inputs, mean=torch.zeros_like(self.mean))

    def harm(self, change: Tensor, has_bias: bool) -> float:
        """That of a change to the weights: the mean of its harm on the rows that were summed up, and on unseen ones."""
        inputs, outputs = self.input_moment(has_bias), self.outputs
        seen = float(((outputs @ change) * (inputs @ change.T).T).sum())
        if inputs.unseen is None or outputs.unseen is None:
            return seen
        each = (outputs.unseen @ change @ inputs.unseen.T).square().mean()
        return (seen + float(each * self.inputs.diagonal.sum() * outputs.diagonal.sum())) / 2

    def input_moment(self, has_bias: bool) -> SecondMoment:
        return self.inputs if has_bias else self.inputs.including(self.mean * math.sqrt(self.mass))


class Statistics(Mapping[str, LayerStatistics]):
    """Those of every linear layer and convolution that ran. Each is read from disk when it is asked for.

    The `revealing` layers would give a request away, so theirs say nothing of their inputs.
    """

    def __init__(self, store: Store, names: list[str], revealing: list[str], device: torch.device) -> None:
        self._store, self._names, self.revealing, self._device = store, dict.fromkeys(names), set(revealing), device

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> LayerStatistics:
        if (tree := self._store.get(name)) is None:
            raise KeyError(name)
        inputs, mean, mass, outputs, *others = map_tensors(lambda x: x.to(self._device, torch.float32), tree)
        found = LayerStatistics(SecondMoment(*inputs), mean, mass, SecondMoment(*outputs), *others)
        return found.without_inputs() if name in self.revealing else found


@torch.no_grad()
def layer_statistics(calibration: Calibration) -> Statistics:
    """Trace the calibration's samples once, keep some positions of every layer on disk, and sum them up by layer."""
    store, device = calibration.store.part("statistics"), calibration.walk.device
    with FileLock(store.folder / "lock"):
        names = store.get("#names")
        if names is None or any(store.get(name) is None for name in names):
            names = _gathered(calibration, store)
    return Statistics(store, names, store.kept(partial(revealing_layers, calibration), "#revealing"), device)


def _gathered(calibration: Calibration, store: Store) -> list[str]:
    groups, traces, indices = sample_groups(calibration), store.part("#traces"), []
    each = (
        math.ceil(POSITIONS / max(1, sum(len(step) for group in groups for step in group))),
        math.ceil(SKETCH_ROWS / len(groups)),
    )
    with console.progress("Tracing the layers", len(groups)) as update:
        for number, group in enumerate(groups):
            indices.append(traces.kept(partial(_traced, calibration, group, traces, number, *each), number))
            update(number + 1)
    names = [name for name in calibration.walk.layers if any(name in index for index in indices)]

    def summed(name: str) -> Tree:
        records = [_read(_file(traces, number), index[name]) for number, index in enumerate(indices) if name in index]
        return _summed(records, calibration.walk.device)

    with console.progress("Summing up the layers", len(names)) as update:
        for done, name in enumerate(names, 1):
            store.kept(partial(summed, name), name)
            update(done)
    store.put(names, "#names")
    traces.delete()
    return names


def _file(traces: Store, number: int) -> Path:
    return traces.folder / f"{number}.bin"


def _traced(
    calibration: Calibration, group: list[Step], traces: Store, number: int, positions: int, sketch_rows: int
) -> dict[str, list[_Place]]:
    """Write each call's record as soon as it is made, and return where each layer's records lie."""
    walk, index = calibration.walk, dict[str, list[_Place]]()
    names = [name for name, layer in walk.layers.items() if is_matrix(layer.module)]
    widest = max((max(shape[0], shape[1:].numel()) for shape in map(walk.shape, names)), default=1)
    signs = Noise.seeded(number, torch.arange(sketch_rows, device=walk.device)).uniform([widest])
    signs, generator = (signs - 0.5).sign() / math.sqrt(sketch_rows), torch.Generator().manual_seed(number)

    def visit(file: IO[bytes], name: str, x: Tensor, gradient: Tensor) -> None:
        if x.numel() and gradient.numel():
            inputs, start = Positions.of(walk.layers[name].module, x), float(torch.rand((), generator=generator))
            parts = _record(inputs, inputs.by_position(gradient), positions, signs, start)
            index.setdefault(name, []).append((file.tell(), [tuple(part.shape) for part in parts]))
            file.write(torch.cat([part.bfloat16().flatten() for part in parts]).cpu().view(torch.int16).numpy().data)

    with replacing(_file(traces, number)) as file:
        trace_run(calibration, group, names, partial(visit, file), number)
    return index


@frozen(eq=False)
class _Record:
    """Some positions' `x` and `gradients`, with weights on the latter that make up for those left out.

    `left` is R·W and `right` is R·Wᵀ, for the weight's gradient W and random signs R. `left_bias` is the bias's part.
    """

    x: Tensor
    gradients: Tensor
    left: Tensor
    left_bias: Tensor
    right: Tensor
    largest_input: Tensor


def _record(inputs: Positions, gradients: Tensor, count: int, signs: Tensor, start: float) -> tuple[Tensor, ...]:
    """Positions are drawn by their share of the cost."""
    # The smallest weight keeps a call that has no effect from dividing by zero.
    shares = gradients.square().sum(1) * (inputs.squared_lengths() + 1e-12) + torch.finfo().tiny
    places, weights = torch.arange(len(shares), device=shares.device), torch.ones_like(shares)
    if len(shares) > count:
        shares = shares / shares.sum()
        places = torch.searchsorted(shares.cumsum(0), (places[:count] + start) / count).clamp(max=len(shares) - 1)
        weights = (count * shares[places]).rsqrt()
    x, mixed = inputs.at(places), gradients @ signs[:, : gradients.shape[1]].T
    right = inputs.times(signs[:, : x.shape[1]].contiguous()).T @ gradients
    largest = inputs.x.abs().max()[None]
    return x, weights[:, None] * gradients[places], inputs.weighted_sums(mixed), mixed.sum(0), right, largest


def _read(path: Path, places: list[_Place]) -> list[_Record]:
    records = []
    for start, shapes in places:
        sizes = list(map(math.prod, shapes))
        parts = (
            torch.from_numpy(np.fromfile(path, np.int16, sum(sizes), offset=start)).view(torch.bfloat16).split(sizes)
        )
        records.append(_Record(*(part.view(shape) for part, shape in zip(parts, shapes, strict=True))))
    return records


def _summed(groups: list[list[_Record]], device: torch.device) -> Tree:
    # Sizes are taken out, so that the squares below stay within float32 whatever the network's scale.
    unit = max(float(record.gradients.abs().max()) for group in groups for record in group) or 1.0
    runs, tiny = [_joined(group, unit, device) for group in groups], torch.finfo().tiny ** 0.5
    alone = max(tiny, sum(float(run.x.square().sum(1) @ run.gradients.square().sum(1)) for run in runs))
    together = max(tiny, sum(float(run.left.square().sum()) for run in runs))
    mix = math.sqrt(_WHOLE_RUNS * alone / together)
    ones = [torch.cat([run.gradients.norm(dim=1), mix * run.left_bias]) for run in runs]
    rows = [torch.cat([run.gradients.norm(dim=1, keepdim=True) * run.x, mix * run.left]) for run in runs]
    mass = max(tiny, sum(float(one.square().sum()) for one in ones))
    mean = torch.stack(list(map(torch.matmul, ones, rows))).sum(0) / mass
    inputs = SecondMoment.of_parts([own.addr_(one, mean, alpha=-1) for one, own in zip(ones, rows, strict=True)])
    scale = unit * math.sqrt(alone * (1 + together / alone) ** _COHERENCE) / ((1 + _WHOLE_RUNS) * alone)
    rows = [torch.cat([run.x.norm(dim=1, keepdim=True) * run.gradients, mix * run.right]) * scale for run in runs]
    outputs = SecondMoment.of_parts(rows)
    positions = sum(len(run.x) for run in runs)
    stride = math.ceil(positions / _PAIRS)
    x = torch.cat([run.x[::stride] for run in runs])
    gradients = torch.cat([run.gradients[::stride] * unit * math.sqrt(min(stride, len(run.x))) for run in runs])
    moments = [(m.vectors.bfloat16(), m.rest, map_tensors(Tensor.bfloat16, m.unseen)) for m in (inputs, outputs)]
    largest = max(float(run.largest_input) for run in runs)
    return moments[0], mean, mass, moments[1], x.bfloat16(), gradients.bfloat16(), largest, positions


def _joined(calls: list[_Record], unit: float, device: torch.device) -> _Record:
    """One record for a group's whole runs, with its gradients in that `unit`."""
    parts = zip(*(astuple(call, recurse=False) for call in calls), strict=True)
    x, gradients, *sketches, largest = ([x.to(device).float() for x in part] for part in parts)
    left, left_bias, right = (torch.stack(sketch).sum(0) / unit for sketch in sketches)
    return _Record(torch.cat(x), torch.cat(gradients) / unit, left, left_bias, right, torch.cat(largest).max())
