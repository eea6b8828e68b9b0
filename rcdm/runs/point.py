"""One fully resolved point of a sweep."""

import functools
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from attrs import Factory, evolve, frozen

from rcdm.base import limits
from rcdm.base.devices import Precision
from rcdm.base.exceptions import BadInput
from rcdm.config.options import (
    Source,
    component,
    option,
    settings_of,
    to_table,
)
from rcdm.config.tables import Table, key_in, refuse
from rcdm.core.controller import GuidanceController
from rcdm.core.data import Dataset
from rcdm.core.error_model import ErrorModel
from rcdm.core.metric import Metric
from rcdm.core.predictor import NoisePredictor
from rcdm.core.process.base import Process
from rcdm.core.sampler import Sampler
from rcdm.registry import get_controller
from rcdm.runs.search import Range
from rcdm.training.options import Train

NO_FAULT = "none"


@frozen(kw_only=True)
class Evaluate:
    """A recipe's `[evaluate]` table."""

    samples: int = option(500, "Samples in each cell.", least=1, most=limits.SAMPLES)
    batch_size: int = option(250, "Samples at a time in each process.", least=1, most=limits.BATCH)
    metrics: tuple[Metric, ...] | None = option(None, "By default the checkpoint's, or those that suit the data.")
    clean: GuidanceController = option(Factory(lambda: get_controller("constant")), "The clean run's controller.")
    precision: Precision = option("fp32", "The precision that the network runs in.")
    compile: bool | None = option(None, "Compile the network. By default only for a long run on a GPU.")


@frozen(kw_only=True, eq=False)
class Origin:
    """Where a cell's model comes from: a checkpoint, a ready network, or training."""

    predictor: NoisePredictor
    process: Process
    checkpoint: str | None = None
    signature: Literal["record", "none"] | Source | None = None
    data: Dataset | None = None
    train: Train | None = None

    def config(self) -> Table:
        sources = {"checkpoint": self.checkpoint, "signature": self.signature}
        return {
            "data": to_table(self.data),
            "predictor": to_table(self.predictor) | {key: value for key, value in sources.items() if value},
            "process": to_table(self.process),
            "train": to_table(self.train),
        }


@frozen(kw_only=True, eq=False)
class Cell:
    """One fully resolved point of a sweep.

    `table` is what it was read from, and knows each key's file. `search` has the controller's options that are still to
    be tuned.
    """

    origin: Origin
    seed: int
    sampler: Sampler
    error: tuple[ErrorModel, ...]
    controller: GuidanceController
    evaluate: Evaluate
    table: Table
    search: tuple[Range, ...] = ()

    @property
    def components(self) -> tuple[Any, ...]:
        origin = self.origin
        parts = (origin.data, origin.predictor, origin.process, self.sampler, *self.error, self.controller)
        return (*filter(None, parts), self.evaluate.clean, *(self.evaluate.metrics or ()))

    @functools.cached_property
    def key(self) -> str:
        """The same for two cells only if they are the same. Two classes that are not registered may share a name."""
        return repr((self.config(), self.search, [id(type(part)) for part in self.components]))

    def config(self) -> Table:
        config = {
            "seed": self.seed,
            **self.origin.config(),
            "sampler": to_table(self.sampler),
            "error": to_table(self.error[0] if len(self.error) == 1 else self.error),
            "controller": to_table(self.controller),
            "evaluate": to_table(self.evaluate),
        }
        return {key: value for key, value in config.items() if value is not None}

    def labels(self) -> dict[str, str]:
        """A few words for each part."""
        origin = self.origin
        signature = f" signature={Path(origin.signature).name}" if origin.signature else ""
        return {
            "predictor": (Path(origin.checkpoint).name if origin.checkpoint else origin.predictor.label) + signature,
            "process": origin.process.label,
            "data": origin.data.label if origin.data else "",
            "train": settings_of(origin.train) if origin.train else "",
            "sampler": self.sampler.label,
            "error": " + ".join(error.label for error in self.error),
            "controller": self._untuned_label() if self.search else self.controller.label,
            "evaluate": settings_of(self.evaluate),
        }

    def given(self) -> Table:
        """`config`, without the options that are still to be tuned."""
        config = self.config()
        for searched in self.search:
            inner = functools.reduce(operator.getitem, searched.path[:-1], config["controller"])
            inner.pop(searched.path[-1], None)
        return config

    def _untuned_label(self) -> str:
        return f"tuned {self.controller.name} {settings_of(self.controller, defaults=False)}".strip()

    @property
    def faulty(self) -> bool:
        return any(error.name != NO_FAULT for error in self.error)

    def clean(self) -> "Cell":
        """The run that this one is paired with: the same seed and sampler, and no fault."""
        return evolve(self, error=(component("error", NO_FAULT),), controller=self.evaluate.clean, search=())

    def unfaulted(self) -> "Cell | None":
        """The same controller on the healthy network, which shows how much of its gain is ordinary guidance.

        None if there is nothing to learn from it: the controller does not guide, or sets w from the fault's size.
        """
        guides = self.controller.improves_healthy and "fault size" not in self.controller.knows
        if not (self.faulty and guides) or to_table(self.controller) == to_table(self.evaluate.clean):
            return None
        return evolve(self.clean(), controller=self.controller)

    @contextmanager
    def blaming(self, section: str, name: str = "") -> Iterator[None]:
        """Give a refusal the file and the table that it is about."""
        try:
            yield
        except BadInput as error:
            part = self.table.get(section)
            key = key_in(part, "name") if isinstance(part, dict) and "name" in part else key_in(self.table, section)
            raise refuse(key, f"{section} {name!r}" if name else section, str(error)) from error
