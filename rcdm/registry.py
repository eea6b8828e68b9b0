"""Build installed components by name: `get_controller("constant", w=2.0)`. Options are checked as a recipe's are."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rcdm.config.catalogue import catalogue
from rcdm.config.options import component

if TYPE_CHECKING:
    from rcdm.core.controller import GuidanceController
    from rcdm.core.data import Dataset
    from rcdm.core.error_model import ErrorModel
    from rcdm.core.format import Format
    from rcdm.core.metric import Metric
    from rcdm.core.predictor import NoisePredictor
    from rcdm.core.process.base import Process
    from rcdm.core.sampler import Sampler


def register(plugin: object, provider: str = "this program") -> None:
    """Add a module or object that implements the hooks, without installing it."""
    catalogue().register(plugin, provider)


def _get(kind: str, name: str, options: dict[str, Any]) -> Any:
    return component(kind, {"name": name, **options}, path=kind)


def get_predictor(name: str, **options: Any) -> NoisePredictor:
    return _get("predictor", name, options)


def get_sampler(name: str, **options: Any) -> Sampler:
    return _get("sampler", name, options)


def get_error_model(name: str, **options: Any) -> ErrorModel:
    return _get("error", name, options)


def get_controller(name: str, **options: Any) -> GuidanceController:
    return _get("controller", name, options)


def get_process(name: str, **options: Any) -> Process:
    return _get("process", name, options)


def get_dataset(name: str, **options: Any) -> Dataset:
    return _get("data", name, options)


def get_metric(name: str, **options: Any) -> Metric:
    return _get("metric", name, options)


def get_format(name: str, **options: Any) -> Format:
    return _get("format", name, options)
