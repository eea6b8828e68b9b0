"""Registers the components by name, so that listing them imports no torch."""

from rcdm import hookimpl


@hookimpl
def rcdm_controllers() -> dict[str, str]:
    return {"ramp": "rcdm_example.components:Ramp"}


@hookimpl
def rcdm_error_models() -> dict[str, str]:
    return {"saturate": "rcdm_example.components:Saturate"}


@hookimpl
def rcdm_formats() -> dict[str, str]:
    return {"rows8": "rcdm_example.format:Rows8"}


@hookimpl
def rcdm_repair_parts() -> dict[str, str]:
    return {"expand": "rcdm_example.parts:Expand"}
