"""The model under test: checked before any work, then trained or loaded once."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from attrs import evolve

from rcdm.base import console
from rcdm.base.cluster import cluster
from rcdm.base.exceptions import BadInput
from rcdm.base.storage import digest, remembered_digest
from rcdm.base.tensor_files import read_header
from rcdm.base.tracking import Tracker
from rcdm.config.fingerprints import fingerprint, has_paths, sources_of, stored_content
from rcdm.core import checkpoint
from rcdm.core.data import Data, Summary
from rcdm.core.metric import Metric, Reference
from rcdm.core.model import Model, Pretrained
from rcdm.core.predictor import Architecture
from rcdm.core.process.base import Process
from rcdm.core.signature import Signature
from rcdm.core.space import Space
from rcdm.core.streaming import is_streamed
from rcdm.registry import get_metric
from rcdm.runs.point import Cell
from rcdm.runs.scorers import Scorers
from rcdm.sampling.briefing import check_controller
from rcdm.sampling.generation import record_signature
from rcdm.training import sharing
from rcdm.training.identity import adopt, training_home
from rcdm.training.options import Train
from rcdm.training.run import train
from rcdm.training.start import starting_module, starting_predictor

CHECKPOINT = "model.safetensors"


class Subject:
    """The model that these cells share. Making one checks every cell against it, and writes nothing.

    A ready model comes from `load`, if that is given.
    """

    def __init__(
        self,
        cells: Sequence[Cell],
        folder: Path,
        track: tuple[Tracker, ...] = (),
        load: Callable[[Process], Model] | None = None,
    ) -> None:
        self.cells, self.origin, self.folder, self._track, self._load = cells, cells[0].origin, folder, track, load
        self.draft = self._draft(cells[0])
        for cell in cells:
            self._check(cell)

    @cached_property
    def _data_space(self) -> Space | None:
        with self.cells[0].blaming("data"):
            return self.origin.data.space() if self.origin.data else None

    def _draft(self, cell: Cell) -> Model:
        """The model itself if it exists. Otherwise an untrained one, with placeholders for what training adds."""
        origin, space = self.origin, self._data_space
        if origin.train:
            model = self._untrained(cell)
        elif isinstance(origin.predictor, Pretrained):
            with cell.blaming("predictor"):
                model = (self._load or origin.predictor.load)(origin.process)
        else:
            model = checkpoint.load(str(origin.checkpoint))
            own = model.process  # the recipe's differs from it only in adjustable options
            model = evolve(model, process=evolve(origin.process.on(own.space, own.summary), fitted=own.fitted))
        if origin.data and space:
            with cell.blaming("data"):
                _match(space, model)
            if origin.train or not model.metrics:
                model = evolve(model, metrics=tuple(map(get_metric, origin.data.metrics(space))))
        with cell.blaming("predictor"):
            return self._signed(model)

    def _untrained(self, cell: Cell) -> Model:
        origin, space = self.origin, self._data_space
        assert space and origin.train and isinstance(origin.predictor, Architecture)
        with cell.blaming("process"):
            process = origin.process.on(space, Summary(torch.empty(0), torch.empty(0), None))
        blank = torch.zeros(2, *space.shape, dtype=torch.long if space.vocabulary else None)
        process = evolve(process, fitted=process.fit(blank, {0.5: blank, 1.0: blank}))
        with cell.blaming("predictor"):
            module = starting_module(starting_predictor(origin.predictor, origin.train), process, origin.train)
        guidable = bool(space.classes) and (origin.train.separate or origin.train.label_dropout > 0)
        return Model(module.eval(), process, guidable, origin.predictor, Signature.pending())

    def _signed(self, model: Model) -> Model:
        choice = self.origin.signature
        if choice in (None, "none", "record"):
            return evolve(model, signature=None) if choice else model
        signature = Signature.load(checkpoint.locate(str(choice)))
        signature.check(model.process)
        return evolve(model, signature=signature)

    def records(self, cell: Cell) -> bool:
        """A network that a fault is injected into is the healthy one, so its signature can be recorded."""
        missing = self.origin.signature is None and self.draft.signature is None and cell.faulty
        return "signature" in cell.controller.knows and (missing or self.origin.signature == "record")

    def _check(self, cell: Cell) -> None:
        model = evolve(self.draft, signature=Signature.pending()) if self.records(cell) else self.draft
        with cell.blaming("sampler", cell.sampler.name):
            cell.sampler.check(model)
            model.process.grid(cell.sampler.steps)
        for error in cell.error:
            with cell.blaming("error", error.name):
                error.check(model)
        with cell.blaming("controller", cell.controller.name):
            check_controller(cell.controller, model)
        with cell.blaming("evaluate"):
            check_controller(cell.evaluate.clean, model)
            for metric in self.metrics(cell):
                metric.check(self.scored_space)
                if not self._can_score(metric):
                    raise BadInput(f"metric {metric.name!r} needs real data, which this model lacks; add [data]")
        if cell.search and not self.metrics(cell):
            raise BadInput("tune: there is no score to tune for; name a metric in evaluate.metrics")

    @property
    def scored_space(self) -> Space:
        """The model's space, with the data's classes if it has none of its own."""
        shown = self.draft.shown
        return shown if shown.classes or not self._data_space else evolve(shown, classes=self._data_space.classes)

    def _can_score(self, metric: Metric) -> bool:
        at_hand = self.origin.data or self.draft.data or self.carried_reference(metric)
        return bool(at_hand) or not metric.needs_data

    def carried_reference(self, metric: Metric) -> Reference:
        return self.draft.references.get(sharing.reference_key(metric), {})

    def lacks_reference(self, metric: Metric) -> bool:
        """Whether the metric's statistics of the real data are still to be computed."""
        if not (metric.needs_data and (self.origin.data or self.draft.data)):
            return False
        file = self.scorers.reference_file(metric) if (self.folder / "references").exists() else None
        return not (file and file.exists())

    @cached_property
    def _default_metrics(self) -> tuple[Metric, ...]:
        return tuple(filter(self._can_score, self.draft.metrics))

    def metrics(self, cell: Cell) -> tuple[Metric, ...]:
        return self._default_metrics if cell.evaluate.metrics is None else cell.evaluate.metrics

    @cached_property
    def data(self) -> Data | None:
        """The real data, labelled with the model's classes."""
        dataset, team = self.origin.data, cluster()
        if dataset is None:
            return self.draft.data
        with self.cells[0].blaming("data"):
            if team.size > 1:
                team.on_main(lambda: len(dataset.load(self.folder / "cache")))  # one process downloads and decodes
            data = dataset.load(self.folder / "cache")
        if not self.origin.train:
            if _is_labelled_for(data.space, self.draft):
                return _with_classes(data, self.draft.shown.classes)
            return Data(self.draft.shown, data.samples, np.full(len(data), -1))
        # Format 1 sorted classes as text, and a training that it began goes on in that order.
        as_text = _with_classes(data, tuple(sorted(data.space.classes)))
        begun = as_text is not data and not self._home_for(data).exists() and self._home_for(as_text).exists()
        return as_text if begun else data

    @cached_property
    def scorers(self) -> Scorers:
        return Scorers(
            self.folder, self.data, self.data.space if self.data else self.draft.shown, self.draft.references
        )

    def prepare(self) -> None:
        """Fetch the data and every metric's weights, so that nothing is found missing after training."""
        for cell in self.cells:
            scorers = self.scorers
            with cell.blaming("evaluate"):
                for metric in self.metrics(cell):
                    scorers.scorer(metric)

    def _job(self, data: Data) -> tuple[Data, Architecture, Process, Train]:
        assert self.origin.train and isinstance(self.origin.predictor, Architecture)
        options = evolve(self.origin.train, track=self.origin.train.track or self._track)
        return data, self.origin.predictor, self.origin.process, options

    def _home_for(self, data: Data) -> Path:
        return training_home(self.folder / "models", *self._job(data))

    @cached_property
    def home(self) -> Path | None:
        """The folder that the model is trained in."""
        return self._home_for(self.data) if self.origin.train and self.data else None

    # These three load the data only if the folder holds earlier work, so that a first estimate downloads nothing.

    @cached_property
    def is_trained(self) -> bool:
        """Whether an earlier run finished the training."""
        return ((self.folder / "models").exists()) and bool(self.home and (self.home / CHECKPOINT).exists())

    @cached_property
    def has_begun(self) -> bool:
        """Whether an earlier run may have sampled this model."""
        return ((self.folder / "cells").exists()) and (self.is_trained or not self.origin.train)

    def steps_left(self) -> int | None:
        """None if there is no training to do."""
        if not self.origin.train or self.is_trained:
            return None
        state = self.home / "state.safetensors" if (self.folder / "models").exists() and self.home else None
        return self.origin.train.total - (
            read_header(state, "training state")["step"] if state and state.exists() else 0
        )

    @cached_property
    def weights(self) -> str | None:
        """A digest of the files that the model is read from, after any training. None if rcdm knows of none."""
        origin = self.origin
        if file := self.home / CHECKPOINT if self.home else origin.checkpoint and checkpoint.locate(origin.checkpoint):
            return digest(remembered_digest(file))
        contents = [stored_content(origin.predictor, name) for name in sources_of(origin.predictor).values()]
        return digest(contents) if contents and all(contents) else None

    @cached_property
    def identity(self) -> str:
        """A name for all in the model that decides samples. It needs a finished training, but loads no weights."""
        origin = self.origin
        weights = self.weights or self.draft.digest
        signature: str | None = origin.signature
        if signature not in (None, "none", "record"):
            signature = remembered_digest(checkpoint.locate(str(signature)))
        summarised = self.data.digest if self._summarises_data and self.data else None
        parts = fingerprint((origin.predictor, self.draft.process))
        return digest(weights, parts, signature, summarised, self.draft.shown.classes)

    @property
    def _summarises_data(self) -> bool:
        """Whether the recipe's data tells a ready model what it does not know of its own."""
        return (
            bool(self.origin.data)
            and self.draft.process.summary is None
            and self.draft.conditions is None
            and not self.draft.decoder
        )

    @cached_property
    def model(self) -> Model:
        model = self._trained() if self.origin.train else self.draft
        if self._summarises_data and self.data:
            data = Data(model.space, self.data.samples, self.data.space.relabel(self.data.labels, model.space))
            model = evolve(model, process=evolve(model.process, summary=Summary.of(data)))
        stays = is_streamed(model.module) or any(x.is_meta for x in model.module.parameters())
        return self._signed(model) if stays else self._signed(model).to(cluster().device)

    def model_for(self, cell: Cell) -> Model:
        return self._recorded if self.records(cell) else self.model

    def _trained(self) -> Model:
        assert self.data and self.home
        team, path = cluster(), self.home / CHECKPOINT
        team.on_main(partial(adopt, self.home, *self._job(self.data)))
        if team.on_main(path.exists):
            console.say(f"Reusing the trained model {path}")
        else:
            metrics = tuple(metric for metric in self.metrics(self.cells[0]) if not has_paths(metric))
            references = {sharing.reference_key(metric): self.scorers.reference(metric) for metric in metrics}
            trained = train(*self._job(self.data), self.folder / "models")
            team.on_main(lambda: sharing.save(evolve(trained, metrics=metrics, references=references), path))
            console.say(f"Saved {path}")
        return checkpoint.load(path)

    @property
    def signature_file(self) -> Path:
        return self.folder / "signatures" / f"{self.identity}.safetensors"

    @cached_property
    def _recorded(self) -> Model:
        model, path = self.model, self.signature_file

        def record() -> None:
            if not path.exists():
                console.say("Recording the signature")
                record_signature(model).save(path)

        cluster().on_main(record)
        return evolve(model, signature=Signature.load(path))


def _match(data: Space, model: Model) -> None:
    shown = model.shown
    if data.shape != shown.shape or data.vocabulary != shown.vocabulary:
        raise BadInput(
            f"its samples are not of the model's kind: shape {data.shape}, against {shown.shape}, or other tokens"
        )
    _is_labelled_for(data, model)


def _is_labelled_for(data: Space, model: Model) -> bool:
    """Whether the data's classes are the model's. They must be, unless the model's are prompts."""
    try:
        data.relabel(np.empty(0), model.shown)
    except BadInput:
        if model.conditions is None:
            raise
        return False
    return True


def _with_classes(data: Data, classes: tuple[str, ...]) -> Data:
    if not classes or classes == data.space.classes:
        return data
    space = evolve(data.space, classes=classes)
    return Data(space, data.samples, data.space.relabel(data.labels, space))
