"""Sampling from a model under faults and a controller."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from attrs import evolve, frozen
from torch import Tensor

from rcdm.base.devices import Precision, full_precision, graphed, out_of_memory
from rcdm.base.exceptions import BadInput
from rcdm.base.noise import Noise
from rcdm.base.tensor_files import tensor_digest
from rcdm.base.trees import leaves
from rcdm.config.fingerprints import fingerprint
from rcdm.core.controller import Briefing, Corrector, GuidanceController, starts_from_noise
from rcdm.core.error_model import ErrorModel
from rcdm.core.model import Model
from rcdm.core.process.base import Process
from rcdm.core.query import Query
from rcdm.core.sampler import Denoiser, Sampler, Step, Trials
from rcdm.core.signature import Signature
from rcdm.registry import get_controller, get_sampler
from rcdm.sampling.briefing import brief, check_controller
from rcdm.sampling.injection import Errors, Faulty, nominal_size, stack_of
from rcdm.sampling.loop import reverse
from rcdm.sampling.program import Calls, model_program
from rcdm.sampling.recording import record

_CALLS_BETWEEN_REFRESHES = 500
_ROWS_ASKED, _TIMES_ASKED = 2, 8  # to tell whether the faults depend on the seed


@frozen(eq=False)
class Samples:
    """Samples in their stored form (uint8 NHWC for images), and what it took to make them.

    `w` and `delta` are `(N, steps)`: the guidance weight, and the controller's estimate of the fixed error (NaN for
    none). `evaluations` counts network rows, without calibration.
    """

    samples: np.ndarray
    labels: np.ndarray
    diverged: np.ndarray
    w: np.ndarray
    delta: np.ndarray
    evaluations: int


class Generation:
    """A calibrated run. Sample i depends on the seed and on i, not on the batch it is made in.

    `healthy` is the model that this one is a compressed copy of. A sampler that is fitted then aims at its samples.
    """

    @full_precision()
    def __init__(
        self,
        model: Model,
        sampler: Sampler | None = None,
        error: Errors = (),
        controller: GuidanceController | None = None,
        seed: int = 0,
        precision: Precision = "fp32",
        compile: bool = False,
        healthy: Model | None = None,
    ) -> None:
        self.model, self.seed, self._precision, self._compile = model, seed, precision, compile
        self.sampler = sampler or get_sampler(model.process.default_sampler)
        self.controller = _guiding(controller or get_controller("constant"), model.w)
        self.sampler.check(model)
        check_controller(self.controller, model)
        self._errors, self._device = stack_of(error), model.device
        for fault in self._errors:
            fault.check(model)
        self._stacks: dict[tuple[bool, ...], tuple[Faulty, Any]] = {}
        self._times, self._sampled = self.sampler.grid(model.process)[:-1], 0
        self._block, self._refreshed = math.ceil(_CALLS_BETWEEN_REFRESHES / self.sampler.steps), 0
        self.briefing = self._briefing(0)
        with torch.no_grad(), out_of_memory("the sample's size"):
            self._state = self.controller.start(self._faulty(0)[0].network(), self.briefing)
            towards = self._trials_on(healthy) if healthy else None
            self.sampler = self.sampler.fit(evolve(self._trials(), healthy=towards))
        self.briefing = evolve(self.briefing, times=tuple(self.sampler.grid(self._process())[:-1]))

    @property
    def calibration_evaluations(self) -> int:
        """Network rows that went into anything but samples."""
        return self._evaluations() - self._sampled

    def _evaluations(self) -> int:
        return sum(faulty.evaluations for faulty, _ in self._stacks.values())

    def _faulty(self, sample: int) -> tuple[Faulty, Any]:
        """The network as that sample meets it, and its compiled form."""
        hit = tuple(error.hits(sample) for error in self._errors)
        if hit not in self._stacks:
            # A fault that is absent keeps its place, since the place names its random streams.
            errors = [error if hits else ErrorModel() for error, hits in zip(self._errors, hit, strict=True)]
            faulty = Faulty(self.model, errors, self.seed, self._precision)
            self._stacks[hit] = faulty, graphed(faulty.module) if self._compile else None
        return self._stacks[hit]

    def _briefing(self, sample: int) -> Briefing:
        programs = self._faulty(sample)[0].program(), model_program(self.model)
        return brief(self.controller, self.model, self._times, nominal_size(self._errors), *programs)

    def _process(self) -> Process:
        return self.controller.process(self.model.process, self._state)

    def labels(self, ids: Tensor, label: int | None = None) -> Tensor:
        """Sample i has class i mod K, unless one class is asked for."""
        classes = len(self.model.space.classes)
        if label is not None and not 0 <= label < classes:
            raise BadInput(f"label {label} is not one of this model's {classes} classes")
        return ids % classes if classes and label is None else torch.full_like(ids, -1 if label is None else label)

    def steps(self, indices: range, label: int | None = None) -> Iterator[Step]:
        """The sampling loop's records for one batch, under the faults that its first sample meets."""
        self._refresh(indices.start)
        ids = torch.arange(indices.start, indices.stop, indices.step, device=self._device)
        (faulty, compiled), process, labels = self._faulty(indices.start), self._process(), self.labels(ids, label)
        network, y = faulty.network(ids, compiled, process), self.model.condition(labels)
        noise = Noise.seeded(self.seed, ids).fork("sampling")
        return reverse(network, process, self.sampler, self.controller, self._state, labels, y, noise)

    def _refresh(self, sample: int) -> None:
        """Let the controller look at the network as it was at the start of this sample's block."""
        first = sample - sample % self._block
        if first != self._refreshed:
            with torch.no_grad():
                self._state, self._refreshed = self.controller.refresh(self._briefing(first), self._state), first

    def _trials(self) -> Trials:
        from_noise = starts_from_noise(self.controller)
        return Trials(self._process(), self.model.module, self._trial, self._identity, from_noise)

    def _trials_on(self, healthy: Model) -> Trials:
        """The healthy network has the same guidance, but no faults and no corrector."""
        if not isinstance(healthy, Model) or healthy.space != self.model.space:
            raise BadInput("`healthy` must be a Model with the same samples and classes as the one that is sampled")
        guidance = self.controller
        while isinstance(guidance, Corrector):
            guidance = guidance.guidance
        return Generation(healthy, controller=guidance, precision=self._precision)._trials()

    def _trial(self, indices: range) -> tuple[Tensor, Tensor, Denoiser]:
        """Trials meet the faults that the first sample does. Their noise is the same for every seed."""
        ids = torch.arange(indices.start, indices.stop, device=self._device)
        process, state, noise = self._process(), self._state, Noise.seeded(0, ids).fork("trials")
        network, labels = self._faulty(0)[0].network(ids, None, process), self.labels(ids)
        y = self.model.condition(labels)

        def denoise(x: Tensor, t: float) -> Tensor:
            nonlocal state
            decision = self.controller.control(network, Query(process.bare, x, t, y), state)
            state = decision.state
            return process.estimate(decision.prediction, x, t, noise).x0

        return process.prior(y, noise), labels, denoise

    def _identity(self) -> list[Any]:
        module, told, space = self.model.module, self.model.conditions, self.model.space
        tensors = [*module.parameters(), *module.buffers(), *leaves(None if told is None else [told.tree, told.null])]
        content = tensor_digest({str(place): x for place, x in enumerate(tensors)})
        parts = fingerprint((self._process(), self.sampler, self.controller, *self._errors))
        return [content, parts, space.shape, space.bounds, self._precision, self._effect_of_seed()]

    def _effect_of_seed(self) -> int | str | None:
        """A name that two seeds share if trials meet the same faults under both.

        A fault that is drawn once a run need not use its noise. It hits all rows alike, so a few answers tell.
        """
        if not self._errors:
            return None
        if any(fault.drawn != "run" for fault in self._errors):
            return self.seed
        noise, _, denoise = self._trial(range(_ROWS_ASKED))
        times = self._times[:: math.ceil(len(self._times) / _TIMES_ASKED)]
        return tensor_digest({str(t): denoise(noise, t) for t in times})

    @full_precision()
    def batch(self, indices: range, label: int | None = None) -> Samples:
        """One batch, finished."""
        changes = {edge for error in self._errors for edge in (error.begins, error.ends) if edge}
        # Where a fault changes, and at the controller's next look, the batch is cut so that its size does not matter.
        changes |= {math.ceil(edge / self._block) * self._block for edge in changes}
        pieces = itertools.groupby(indices, lambda index: sum(edge <= index for edge in changes))
        cut = [list(piece) for _, piece in pieces]
        with out_of_memory("evaluate.batch_size, or batch_size in Python"):
            return _joined([self._piece(range(p[0], p[-1] + 1, indices.step), label) for p in cut])

    def _piece(self, indices: range, label: int | None) -> Samples:
        steps = self.steps(indices, label)
        before, weights, deltas, total = self._evaluations(), [], [], None
        for step in steps:
            weights.append(step.decision.w)
            deltas.append(step.decision.delta)
            # Clipping and token draws would hide an overflow, so the predictions are watched as well as the result.
            total = step.decision.prediction.clone() if total is None else total.add_(step.decision.prediction)
        assert total is not None
        diverged = self.model.process.diverged(step.x).cpu().numpy() | ~np.isfinite(
            total.flatten(1).sum(1).cpu().numpy()
        )
        w, delta = (_by_sample(values, len(indices)) for values in (weights, deltas))
        labels = self.labels(torch.tensor(indices), label).numpy()
        used = self._evaluations() - before
        self._sampled += used
        return Samples(self.model.decode(step.x), labels, diverged, w, delta, used)


def _by_sample(values: list[Any], rows: int) -> np.ndarray:
    """`(rows, steps)`, from each step's number, `(rows,)` tensor or None."""
    table = np.empty((rows, len(values)), np.float32)
    for step, value in enumerate(values):
        table[:, step] = value.cpu().numpy() if isinstance(value, Tensor) else value
    return table


def _guiding(controller: GuidanceController, w: float) -> GuidanceController:
    """A pipeline's own guidance applies unless the controller brings some."""
    if not w or controller.guides:
        return controller
    if isinstance(controller, Corrector):
        return evolve(controller, guidance=_guiding(controller.guidance, w))
    return get_controller("constant", w=w) if controller == get_controller("constant") else controller


def _joined(parts: Sequence[Samples]) -> Samples:
    arrays = ("samples", "labels", "diverged", "w", "delta")
    joined = {name: np.concatenate([getattr(part, name) for part in parts]) for name in arrays}
    return Samples(**joined, evaluations=sum(part.evaluations for part in parts))


def batches(count: int, size: int, start: int = 0) -> list[range]:
    return [range(first, min(first + size, count)) for first in range(start, count, size)]


def sample(model: Model, count: int, *, label: int | str | None = None, batch_size: int = 250, **run: Any) -> Samples:
    """Make `count` samples, of one class if `label` is given. The other arguments are those of `Generation`."""
    if count < 1 or batch_size < 1:
        raise BadInput(f"count and batch_size must be at least 1, got {count} and {batch_size}")
    index = model.space.label(label) if isinstance(label, str) else label
    generation = Generation(model, **run)
    return _joined([generation.batch(indices, index) for indices in batches(count, batch_size)])


@full_precision()
def record_signature(model: Model, probes: int | None = None, calls: Calls = None) -> Signature:
    """The signature of a healthy model, recorded while it makes `probes` samples of its own.

    Each of the `calls` may give the `sampler`, its `steps` and the guidance weight `w` that the model is used with.
    """
    with out_of_memory("probes"):
        return record(model_program(model, calls=calls), probes)
