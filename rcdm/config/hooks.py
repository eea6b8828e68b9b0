"""The hooks of the `rcdm` entry-point group.

Each returns `{name: component}`. A component is a class, or a `"module:Class"` string that is imported on first use.
"""

from collections.abc import Mapping

import pluggy

hookimpl = pluggy.HookimplMarker("rcdm")
_hookspec = pluggy.HookspecMarker("rcdm")

Components = Mapping[str, type | str]


@_hookspec
def rcdm_predictors() -> Components | None:
    """Subclasses of `rcdm.NoisePredictor`."""


@_hookspec
def rcdm_samplers() -> Components | None:
    """Subclasses of `rcdm.Sampler`."""


@_hookspec
def rcdm_error_models() -> Components | None:
    """Subclasses of `rcdm.ErrorModel`."""


@_hookspec
def rcdm_controllers() -> Components | None:
    """Subclasses of `rcdm.GuidanceController`."""


@_hookspec
def rcdm_processes() -> Components | None:
    """Subclasses of `rcdm.Process`."""


@_hookspec
def rcdm_datasets() -> Components | None:
    """Subclasses of `rcdm.Dataset`."""


@_hookspec
def rcdm_metrics() -> Components | None:
    """Subclasses of `rcdm.Metric`."""


@_hookspec
def rcdm_formats() -> Components | None:
    """Subclasses of `rcdm.formats.Format`."""


@_hookspec
def rcdm_repair_parts() -> Components | None:
    """Subclasses of `rcdm.parts.RepairPart`."""


HOOKS = {
    "predictor": "rcdm_predictors",
    "sampler": "rcdm_samplers",
    "error": "rcdm_error_models",
    "controller": "rcdm_controllers",
    "process": "rcdm_processes",
    "data": "rcdm_datasets",
    "metric": "rcdm_metrics",
    "format": "rcdm_formats",
    "part": "rcdm_repair_parts",
}
