"""Contract checks for plugin authors. `check(component)` raises `AssertionError` naming the rule that is broken."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from attrs import evolve

from rcdm.base.cluster import cluster
from rcdm.base.exceptions import BadInput
from rcdm.base.noise import Noise, seeded_torch
from rcdm.base.tensor_files import tensor_digest
from rcdm.config.options import Component, structure, to_table
from rcdm.core import checkpoint
from rcdm.core.controller import GuidanceController
from rcdm.core.data import Data, Dataset, Summary
from rcdm.core.error_model import ErrorModel
from rcdm.core.format import Format
from rcdm.core.metric import Batch, Metric
from rcdm.core.model import Model, Pretrained
from rcdm.core.predictor import Architecture
from rcdm.core.process.base import Process, instant
from rcdm.core.query import Query
from rcdm.core.sampler import Sampler
from rcdm.core.space import BINARY, Space
from rcdm.registry import get_error_model, get_predictor, get_process, get_sampler
from rcdm.repairs.part import RepairPart
from rcdm.sampling.generation import Generation, record_signature
from rcdm.testing.formats import check_format
from rcdm.testing.parts import check_part
from rcdm.testing.rules import require

SPACES = (
    Space((1, 8, 8), ("a", "b")),
    Space((1, 8, 8), ("a", "b"), BINARY),
    Space((8,), (), ("", "a", "b", "c"), None),
)
"""Images, binarised images and text. A process or a metric is checked on the first of these that it accepts."""


@functools.cache
def oracle() -> Model:
    """The exact denoiser of a small Gaussian mixture, with a signature: a quick network with no error of its own."""
    predictor = get_predictor("mixture")
    assert isinstance(predictor, Pretrained)
    model = predictor.load(get_process("gaussian"))
    return evolve(model, signature=record_signature(model))


def toy_data(space: Space, count: int = 64) -> Data:
    """Random samples of a space, with its classes in turn."""
    random = np.random.default_rng(0)
    if space.is_text:
        lengths = random.integers(1, space.shape[0], (count, 1))
        stored = random.integers(1, len(space.vocabulary), (count, *space.shape), np.int32)
        stored *= np.arange(space.shape[0]) < lengths
    else:
        stored = space.decode(
            space.encode(random.integers(0, 256, (count, *space.shape[1:], space.shape[0]), np.uint8))
        )
    return Data(space, stored, np.arange(count) % len(space.classes) if space.classes else np.full(count, -1))


def _close(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a.float(), b.float(), atol=5e-3)


def check(component: Component, model: Model | None = None) -> None:
    """Check any component. Samplers, error models and controllers run on `model`, by default `oracle()`.

    For a repair's part, `model` is one with the fault that the part corrects, and with the healthy signature.
    """
    options = {key: value for key, value in to_table(component).items() if key != "name"}
    require(structure(type(component), options) == component, "options must survive being written to a recipe")
    if isinstance(component, Sampler):
        _sampling(model or oracle(), sampler=component)
    elif isinstance(component, ErrorModel):
        _sampling(model or oracle(), error=component)
    elif isinstance(component, GuidanceController):
        _sampling(model or oracle(), controller=component, error=get_error_model("fixed", delta=0.03))
    elif isinstance(component, Process):
        _process(component)
    elif isinstance(component, Architecture):
        for space, name in zip(SPACES, ("gaussian", "mask", "mask"), strict=True):
            _sampling(_untrained(component, get_process(name).on(space)))
    elif isinstance(component, Pretrained):
        _sampling(component.load(get_process("gaussian")))
    elif isinstance(component, Dataset):
        _dataset(component)
    elif isinstance(component, Metric):
        _metric(component, model.space if model else _accepted(component))
    elif isinstance(component, Format):
        check_format(component)
    elif isinstance(component, RepairPart):
        check_part(component, model, oracle(), _small_network(get_process("gaussian").on(SPACES[0])))


def _accepted(component: Process | Metric) -> Space:
    for space in SPACES:
        try:
            component.check(space)
        except BadInput:
            continue
        return space
    raise AssertionError("it accepts none of rcdm.testing.SPACES, so it cannot be checked")


def _untrained(predictor: Architecture, process: Process) -> Model:
    module = checkpoint.build(predictor, process).eval().requires_grad_(False)
    with seeded_torch("testing"):
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.02)  # layers that start at zero would hide the rest
    return Model(module, process, bool(process.space.classes), predictor)


def _small_network(process: Process) -> Model:
    predictor = get_predictor("unet", widths=[8])
    assert isinstance(predictor, Architecture)
    return _untrained(predictor, process)


def _sampling(model: Model, **run: Any) -> None:
    weights = tensor_digest(model.module.state_dict())
    run.setdefault("sampler", get_sampler(model.process.default_sampler, steps=5))
    generation = Generation(model, **run)

    def final(indices: range, seed: int) -> torch.Tensor:
        with seeded_torch(seed):
            *_, last = generation.steps(indices)
        return last.x

    whole = final(range(6), 0)
    require(whole.shape == (6, *model.space.shape), "samples must have the space's shape")
    require(whole.isfinite().all(), "samples must be finite")
    require(torch.equal(whole, final(range(6), 1)), "draw only from `noise`, and never change the state that is given")
    require(_close(whole[4:], final(range(4, 6), 0)), "a sample must not depend on the others in its batch")
    require(tensor_digest(model.module.state_dict()) == weights, "the healthy weights must not change")


def _process(unbound: Process) -> None:
    data = toy_data(_accepted(unbound))
    process, space = unbound.on(data.space, Summary.of(data)), data.space
    x0, noise = space.encode(data.samples), Noise.seeded(0, len(data))
    eps = process.draw(x0, noise)
    require(_close(process.forward(x0, eps, instant(0.0)), x0), "F_0(x0, ε) must be x0")
    x_t, t = process.forward(x0, eps, instant(0.5)), torch.full((len(x0), *[1] * len(space.shape)), 0.5)
    require(_close(process.forward(x0, eps, t), x_t), "a time for each sample must act as one for the batch does")
    if process.invertible:
        solved = process.invert(x0, x_t, instant(0.5), noise.fork("invert"))
        require(_close(process.forward(x0, solved, instant(0.5)), x_t), "F_t(x0, invert(x0, x_t)) must be x_t")
    model, y = _small_network(process), space.condition(torch.from_numpy(data.labels))
    loss = process.loss(model.module(process.inputs(x_t, t), t.flatten(), y), x0, eps, x_t, t)
    require(loss.ndim == 0 and loss.isfinite(), "the loss must be one finite number")
    require(len(model.network()(Query(process, x_t, 0.5, y))) == len(x0), "there must be a prediction for each sample")
    _sampling(model)


def _dataset(dataset: Dataset) -> None:
    with tempfile.TemporaryDirectory() as cache:
        data = dataset.load(Path(cache))
        space = data.space
        require(space == dataset.space(), "`space` must describe what `load` returns")
        require(space.encode(data.samples[:2]).shape[1:] == space.shape, "samples must be in the space's stored form")
        valid = np.isin(data.labels, range(len(space.classes)) if space.classes else [-1]) | (data.labels == -1)
        require(data.labels.shape == (len(data),) and valid.all(), "each sample needs a class's index, or −1 if none")
        require(dataset.load(Path(cache)).digest == data.digest, "loading twice must give the same data")


def _metric(metric: Metric, space: Space) -> None:
    data = toy_data(space)
    scorer = metric.scorer(space, metric.reference(data, cluster()), cluster().device)
    samples, labels, clean = data.samples[:32], data.labels[:32], data.samples[32:]

    def scores(size: int) -> dict[str, float]:
        rows = (slice(first, first + size) for first in range(0, 32, size))
        return scorer.score(scorer.measure(Batch(samples[r], labels[r], clean[r])) for r in rows)

    whole, split = scores(32), scores(5)
    require(whole and np.isfinite(list(whole.values())).all(), "there must be finite scores")
    same = whole.keys() == split.keys() and np.allclose(list(whole.values()), list(split.values()), 1e-3, 1e-6)
    require(same, "scores must not depend on how the samples are batched")
