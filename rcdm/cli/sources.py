"""Opening the models that a command names."""

import json
from collections.abc import Sequence
from pathlib import Path

from rcdm.base.exceptions import BadInput
from rcdm.core.model import Model
from rcdm.runs.point import Cell
from rcdm.runs.source import open_source

UNDISTURBED = ("controller=constant", "error=none")


def setting(key: str, value: object) -> list[str]:
    """A command's own option as a recipe setting, if it was given."""
    return [f"{key}={json.dumps(value, ensure_ascii=False, default=str)}"] if value else []


def with_reference(
    source: str, signature: str | None, healthy: str | None, prompts: Path | None, settings: Sequence[str]
) -> tuple[Cell, Model, Model | None]:
    """The degraded model, carrying its signature if there is one, and the healthy model if one is named."""
    if signature and healthy:
        raise BadInput("give either --signature or --healthy, not both")
    settings = [*settings, *setting("predictor.prompts", prompts)]
    # Under `auto`, a network that a fault is injected into has its signature recorded first.
    controller = "constant" if healthy else "auto"
    cell, model = open_source(
        source, [*settings, *setting("predictor.signature", signature), f"controller={controller}"]
    )
    shared = [given for given in settings if given.startswith("predictor.")]
    return cell, model, open_source(healthy, [*shared, *UNDISTURBED])[1] if healthy else None
