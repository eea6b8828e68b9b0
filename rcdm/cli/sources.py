"""Opening the models that a command names."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from attrs import evolve

from rcdm.base.devices import out_of_memory
from rcdm.base.exceptions import BadInput
from rcdm.config.tables import parse_setting
from rcdm.core.model import Model
from rcdm.runs.placing import Placing
from rcdm.runs.point import Cell
from rcdm.runs.source import open_source
from rcdm.sampling.program import model_program
from rcdm.sampling.recording import record
from rcdm.sampling.usage import calls_of
from rcdm.tasks.networks import with_network

UNDISTURBED = ("controller=constant", "error=none")
_HEALTHY = "healthy."
_REQUESTS = ("prompts", "negative_prompt", "guidance_scale", "height", "width", "steps", "arguments")
_SHARED = {f"predictor.{name}" for name in (*_REQUESTS, "null_class", "latent")}


def setting(key: str, value: object) -> list[str]:
    """A command's own option as a recipe setting, if it was given."""
    return [f"{key}={json.dumps(value, ensure_ascii=False, default=str)}"] if value else []


def with_reference(
    source: str,
    signature: str | None,
    healthy: str | None,
    prompts: Path | None,
    settings: Sequence[str],
    network: Path | None = None,
    placing: Placing | None = None,
) -> tuple[Cell, Model, Model | None]:
    """The degraded model, carrying its signature if there is one, and the healthy model if there is one.

    If both sides come from the same files under the same settings, they are one object. For a dry run, nothing
    is recorded and the `network` is not loaded.
    """
    if signature and healthy:
        raise BadInput("give either --signature or --healthy, not both")
    own, theirs = _by_side([*settings, *setting("predictor.prompts", prompts)], bool(healthy))
    cell, model = open_source(source, [*own, *setting("predictor.signature", signature)], placing)
    original = model if network and not signature else None
    if healthy:
        other, original = open_source(healthy, [*theirs, *UNDISTURBED], placing)
        original = model if _resolved(other.origin.config()) == _resolved(cell.origin.config()) else original
    if placing and placing.dry:
        return cell, model, original
    # A network that a fault is injected into is the healthy one, so its signature can be recorded.
    is_wanted = cell.origin.signature == "record" or (cell.origin.signature is None and cell.faulty)
    if is_wanted and not (original or model.signature):
        with out_of_memory("the size of the samples"):
            program = model_program(model, calls=calls_of(model, cell.sampler, cell.controller))
            model = evolve(model, signature=record(program))
    return cell, with_network(model, network) if network else model, original


def _by_side(settings: Sequence[str], has_healthy: bool) -> tuple[list[str], list[str]]:
    """The settings of SOURCE, and those of the healthy side. Only what describes the requests reaches both."""
    own, shared, theirs = [], [], []
    for given in settings:
        key = parse_setting(given)[0]
        if not key.startswith(_HEALTHY):
            own.append(given)
            shared += [given] * (key in _SHARED)
        elif not has_healthy:
            raise BadInput(f"--set {key} is for the source that --healthy names, and there is none")
        elif not key.startswith((f"{_HEALTHY}predictor.", f"{_HEALTHY}process.")):
            raise BadInput(f"--set {key}: the healthy side takes keys of predictor and process, and no others")
        else:
            theirs.append(given.lstrip().removeprefix(_HEALTHY))
    return own, shared + theirs


def _resolved(value: Any) -> Any:
    """A table in which two names of one file are the same."""
    if isinstance(value, dict):
        return {key: _resolved(item) for key, item in value.items()}
    return os.path.realpath(value) if isinstance(value, str) else value
