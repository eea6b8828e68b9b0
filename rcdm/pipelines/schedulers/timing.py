"""The one adapter between a diffusers scheduler and a process."""

import inspect
import math
import re
from operator import itemgetter
from typing import Any

import torch
from attrs import evolve, frozen
from torch import Tensor

from rcdm.base.exceptions import BadInput
from rcdm.core.process.gaussian import GaussianProcess
from rcdm.core.setting import same_schedule
from rcdm.registry import get_process

_TARGETS = {"epsilon": "epsilon", "v_prediction": "v", "sample": "x0", "flow_prediction": "flow"}
_SCHEDULES = {"linear": "linear", "scaled_linear": "scaled-linear", "squaredcos_cap_v2": "cosine"}
_EDM_TIMESTEPS = 1000
_OF_THE_PROCESS = re.compile("prediction_type|use_flow_sigmas|num_train_timesteps|.*beta(s|_start|_end|_schedule).*")


@frozen(eq=False)
class Timing:
    """A scheduler in a process's terms. Its timestep is `slope`·t + `offset`.

    `sign` turns the output that it expects into the process's target, and `spread` is the size of its clean samples
    where the process's have size 1.
    """

    process: GaussianProcess
    slope: float
    offset: float
    sign: float = 1.0
    spread: float = 1.0

    def time(self, timestep: Any) -> float:
        return (float(timestep) - self.offset) / self.slope


def timing_of(scheduler: Any) -> Timing:
    """A scheduler that only stands in for another names that one as its `original`."""
    scheduler = getattr(scheduler, "original", scheduler)
    config, names = _config(scheduler), [cls.__name__ for cls in type(scheduler).__mro__]
    table, steps = getattr(scheduler, "alphas_cumprod", None), config.get("num_train_timesteps")
    if table is None and steps and ("shift" in config or any("Flow" in name for name in names)):
        process = _gaussian(schedule="rectified-flow", time="continuous", target="flow", timesteps=steps, clip=False)
        return Timing(process, -steps, steps, -1.0) if config.get("invert_sigmas") else Timing(process, steps, 0.0)
    target = _TARGETS.get(config.get("prediction_type", "epsilon"))
    if target in ("epsilon", "v") and any(name.startswith("EDM") for name in names):
        # Under EDM's preconditioning, what diffusers calls "epsilon" is −v.
        return _edm(config["sigma_min"], config["sigma_max"], config["sigma_data"], 1.0 if target == "v" else -1.0)
    if table is None or target is None:
        raise BadInput(
            f"rcdm cannot tell the noise schedule of {names[0]}: "
            "it takes schedulers with a table of ᾱ, flow-matching schedulers and EDM's"
        )
    if target == "v" and config.get("timestep_type") == "continuous":
        ends = ((1 - table[[0, -1]]) / table[[0, -1]]).sqrt().tolist()
        return _edm(config.get("sigma_min") or ends[0], config.get("sigma_max") or ends[1], 1.0, 1.0)
    common = {"target": target, "timesteps": len(table), "clip": bool(config.get("clip_sample"))}
    if config.get("use_flow_sigmas"):
        return Timing(_gaussian(schedule="rectified-flow", time="continuous", **common), len(table), 0.0)
    table = torch.as_tensor(table).detach().cpu().clone()
    if config.get("rescale_betas_zero_snr"):
        table[-1] = 0  # schedulers that work in σ put a tiny number here, to keep σ finite
    ends = {key: config[key] for key in ("beta_start", "beta_end") if 0 < (config.get(key) or 0) <= 1}
    schedule = _SCHEDULES.get(config.get("beta_schedule", "linear"), "linear")
    return Timing(evolve(_gaussian(schedule=schedule, **common, **ends), table=table), len(table), -1.0)


def times_of(scheduler: Any) -> list[float]:
    """The distinct times of the steps that a scheduler has been set to."""
    return list(dict.fromkeys(map(timing_of(scheduler).time, scheduler.timesteps.tolist())))


def process_of(scheduler: Any) -> GaussianProcess:
    """The process that a diffusers scheduler belongs to, with that scheduler's own table."""
    return timing_of(scheduler).process


def _gaussian(**options: Any) -> GaussianProcess:
    process = get_process("gaussian", **options)
    assert isinstance(process, GaussianProcess)
    return process


def _edm(least: float, most: float, spread: float, sign: float) -> Timing:
    """EDM's network sees a variance-preserving process on x / σ_data, at the timestep ¼·log σ."""
    logs = torch.linspace(math.log(least), math.log(most), _EDM_TIMESTEPS, dtype=torch.float64)
    process = _gaussian(target="v", timesteps=_EDM_TIMESTEPS, clip=False)
    step = float(logs[1] - logs[0])
    table = 1 / (1 + (logs.exp() / spread).square())
    return Timing(evolve(process, table=table), step * _EDM_TIMESTEPS / 4, (math.log(least) - step) / 4, sign, spread)


def _config(scheduler: Any) -> dict[str, Any]:
    """Read by attribute, as schedulers do: an assignment to `config.prediction_type` changes only that."""
    return {key: _plain(getattr(scheduler.config, key)) for key in scheduler.config if not key.startswith("_")}


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def described(scheduler: Any) -> dict[str, Any]:
    """A scheduler as plain data. A fitted one serves only its own steps, so the one that it replaced stands for it.

    `set` has the settings that were changed after loading, if there are any.
    """
    scheduler = getattr(scheduler, "original", scheduler)
    config = _config(scheduler)
    changed = _set_later(scheduler, config)
    return {"name": type(scheduler).__name__, "config": config} | ({"set": changed} if changed else {})


def _set_later(scheduler: Any, config: dict[str, Any]) -> dict[str, Any]:
    """Setters such as `set_shift` change the scheduler's own copy of a setting, and leave its configuration as it was.

    They cannot be folded into the configuration, from which a new scheduler would derive other values too.
    """
    return {name: x for name, x in _own_settings(scheduler).items() if config[name.removeprefix("_")] not in (x, None)}


def _own_settings(scheduler: Any) -> dict[str, Any]:
    own = {name: _plain(x) for name, x in vars(scheduler).items() if name.removeprefix("_") in scheduler.config}
    return {name: x for name, x in own.items() if isinstance(x, int | float | str)}


def built(description: dict[str, Any]) -> Any:
    """A new scheduler that steps as the described one does."""
    scheduler = scheduler_class(description["name"]).from_config(description["config"])
    # A description may come from a file, so it can change only the settings that the scheduler has.
    settings = _own_settings(scheduler)
    vars(scheduler).update({name: value for name, value in description.get("set", {}).items() if name in settings})
    return scheduler


def settings_of(description: dict[str, Any]) -> dict[str, Any]:
    """The settings that a described scheduler runs with."""
    return description["config"] | {name.removeprefix("_"): x for name, x in description.get("set", {}).items()}


def differences(given: dict[str, Any], other: dict[str, Any]) -> list[str]:
    """How one described scheduler steps otherwise than another, apart from its process."""
    if given["name"] != other["name"]:
        return [f"is a {given['name']}, not a {other['name']}"]
    own = inspect.signature(scheduler_class(given["name"])).parameters
    for view, verb in ((settings_of, "has"), (itemgetter("config"), "was loaded with")):
        values = {key: (view(given).get(key), view(other).get(key)) for key in own if not _OF_THE_PROCESS.match(key)}
        if found := [f"{verb} {key} = {a}, not {b}" for key, (a, b) in values.items() if a != b]:
            return found
    return []


def is_set_to(scheduler: Any, process: GaussianProcess) -> bool:
    own = process_of(scheduler)
    return own.target == process.target and same_schedule(own, process)


def scheduler_for(description: dict[str, Any], process: GaussianProcess) -> Any:
    """A new scheduler of the described class and spacing, with the prediction type and the schedule of `process`."""
    for changes in _settings(process):
        scheduler = built(description | {"config": description["config"] | changes})
        if is_set_to(scheduler, process):
            return scheduler
    raise BadInput(
        f"{description['name']} cannot be set to this network's process "
        f"({process.schedule} schedule, {process.target} predictions); give the pipeline a scheduler that can"  # type: ignore[attr-defined]
    )


def _settings(process: Any) -> list[dict[str, Any]]:
    """Changes to a configuration that may give this process, the smallest first."""
    flows = process.schedule == "rectified-flow"
    target = {"prediction_type": {ours: theirs for theirs, ours in _TARGETS.items()}[process.target]}
    if flows:
        return [{}, target | {"use_flow_sigmas": True}]
    table = _table(process)
    common = target | {
        "use_flow_sigmas": False,
        "num_train_timesteps": process.timesteps,
        "rescale_betas_zero_snr": bool(table[-1] == 0),
    }
    named = {
        "beta_schedule": {ours: theirs for theirs, ours in _SCHEDULES.items()}.get(process.schedule, "linear"),
        "beta_start": process.beta_start or 0.1 / process.timesteps,
        "beta_end": process.beta_end or 20 / process.timesteps,
        "trained_betas": None,
    }
    betas = 1 - table / torch.cat([table.new_ones(1), table[:-1]])
    return [{}, target, common | named, common | {"trained_betas": betas.tolist()}]


def _table(process: GaussianProcess) -> Tensor:
    times = torch.arange(1, process.timesteps + 1, dtype=torch.float64) / process.timesteps
    return process.coefficients(times)[0].square()


def scheduler_class(name: str) -> Any:
    """One of diffusers' schedulers, or one that the program has defined or imported."""
    import diffusers

    getattr(diffusers, name, None)  # diffusers imports a class when it is first asked for
    classes = [diffusers.SchedulerMixin]
    for cls in classes:
        if cls.__name__ == name:
            return cls
        classes += reversed(cls.__subclasses__())
    raise BadInput(f"no scheduler is named {name!r}; if it is your own, import it first")
