"""Every built-in component, registered as a third party's would be. Each is imported when it is first used."""

from types import ModuleType

from rcdm import hookimpl
from rcdm_plugins import controllers, datasets, errors, formats, metrics, predictors, processes, repairs, samplers


def _within(package: ModuleType) -> dict[str, str]:
    return {name: f"{package.__name__}.{target}" for name, target in package.COMPONENTS.items()}


@hookimpl
def rcdm_predictors() -> dict[str, str]:
    return _within(predictors)


@hookimpl
def rcdm_samplers() -> dict[str, str]:
    return _within(samplers)


@hookimpl
def rcdm_error_models() -> dict[str, str]:
    return _within(errors)


@hookimpl
def rcdm_controllers() -> dict[str, str]:
    return _within(controllers)


@hookimpl
def rcdm_processes() -> dict[str, str]:
    return _within(processes)


@hookimpl
def rcdm_datasets() -> dict[str, str]:
    return _within(datasets)


@hookimpl
def rcdm_metrics() -> dict[str, str]:
    return _within(metrics)


@hookimpl
def rcdm_formats() -> dict[str, str]:
    return _within(formats)


@hookimpl
def rcdm_repair_parts() -> dict[str, str]:
    return _within(repairs)
