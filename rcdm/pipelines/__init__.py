"""Working with diffusers. A pipeline is a program that calls a network, and no family has code of its own."""

import importlib
from typing import Any

from rcdm.pipelines.attaching.attachment import Attachment, attach
from rcdm.pipelines.calling.model import model_of
from rcdm.pipelines.calling.networks import networks_of
from rcdm.pipelines.calling.program import program_of
from rcdm.pipelines.calling.recording import record
from rcdm.pipelines.calling.unet import unet_model
from rcdm.pipelines.loading.prompts import read_prompts
from rcdm.pipelines.loading.repository import Repository
from rcdm.pipelines.schedulers.fitting import fit_scheduler
from rcdm.pipelines.schedulers.timing import process_of

__all__ = [
    "Attachment",
    "Repository",
    "attach",
    "fit_scheduler",
    "model_of",
    "networks_of",
    "process_of",
    "program_of",
    "read_prompts",
    "record",
    "unet_model",
]


def __getattr__(name: str) -> Any:
    """diffusers is optional, so these two are imported when asked for. It looks for both here to load the first."""
    if name not in ("FittedScheduler", "SchedulerMixin"):
        raise AttributeError(name)
    return getattr(importlib.import_module("rcdm.pipelines.schedulers.fitted"), name)
