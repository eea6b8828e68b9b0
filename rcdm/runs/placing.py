"""How the commands load a diffusers model, so that a large one fits."""

from typing import Any

import psutil
import torch
from attrs import evolve, frozen

from rcdm.base import console
from rcdm.base.cluster import cluster
from rcdm.core.model import Model
from rcdm.core.process.base import Process
from rcdm.core.streaming import needs_streaming
from rcdm.core.weights import parameter_count
from rcdm.pipelines.loading.placed import HollowRepository, StreamedRepository, stored_precision

LARGE_MODEL = 2_000_000_000  # parameters in all its parts, which would take 8 GB in float32


def _is_large(parameters: int, device: torch.device) -> bool:
    """Many a CPU is far slower in 16 bits, so there a model is large only if two would not fit in float32."""
    return parameters > LARGE_MODEL and (device.type != "cpu" or 2 * 4 * parameters > psutil.virtual_memory().total)


@frozen
class Placing:
    """The work may take `memory` bytes of the device. For a `dry` run, no weights are loaded."""

    memory: int | None = None
    dry: bool = False

    def load(self, predictor: Any, precision_is_set: bool, process: Process) -> Model:
        """The model of a predictor that has a `repository`."""
        repository, device = predictor.repository(), cluster().device
        parts = {} if repository.is_plain else repository.empty_parts()
        parameters = sum(map(parameter_count, parts.values()))
        if _is_large(parameters, device) and not precision_is_set:
            precision = stored_precision(repository, next(iter(parts)))
            predictor, repository = evolve(predictor, weights=precision), evolve(repository, precision=precision)
            console.say(f"Holding this large model in {precision}; see --set predictor.weights=")
        if self.dry:
            repository = HollowRepository.of(repository, torch.device("cpu"))
        elif needs_streaming(parameters * (4 if repository.precision == "fp32" else 2), device, self.memory):
            repository = StreamedRepository.of(repository, device)
        return predictor.load_from(repository, process)
