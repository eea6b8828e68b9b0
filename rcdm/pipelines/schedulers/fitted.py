"""A diffusers scheduler that steps by a fitted plan."""

import inspect
import json
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from attrs import evolve
from diffusers import ConfigMixin, SchedulerMixin
from diffusers.schedulers.scheduling_ddim import DDIMSchedulerOutput
from torch import Tensor

from rcdm.base.exceptions import BadInput
from rcdm.base.storage import CHECKSUM, FORMAT, json_checksum, require_known_format
from rcdm.core.condition import per_sample
from rcdm.core.space import Space
from rcdm.pipelines.schedulers.timing import built, scheduler_class, timing_of
from rcdm.sampling.bands import COUNT
from rcdm.sampling.rules import Plan, Rule, Solver, clipped

_FIT_KEYS = {"format", "original", "set", "steps", "plan"}


class FittedScheduler(SchedulerMixin, ConfigMixin):
    """`config` is that of the scheduler which this one replaces.

    `fit` holds the format, the steps and the plan, and that scheduler's name and what was `set` on it after loading.

    Without a plan, for another number of steps, and for a run that starts from a picture, it is DPM-Solver++.
    """

    # A saved pipeline names this module, and diffusers loads from it only if the program has already imported it.
    __module__ = "rcdm.pipelines"

    order = 1
    init_noise_sigma = 1.0

    def __init__(self, fit: dict[str, Any], **config: Any) -> None:
        self.register_to_config(fit=fit, **config)
        options = inspect.signature(scheduler_class(fit["original"])).parameters
        own = {key: x for key, x in config.items() if key in options}
        self.original = built({"name": fit["original"], "config": own, "set": fit.get("set", {})})
        self._timing, reach = timing_of(self.original), config.get("clip_sample_range", 1.0)
        self.process = evolve(self._timing.process, space=Space((1,), bounds=(-reach, reach)))
        self._plan = fit["plan"] and Plan.unpack(self.process, fit["plan"])
        self._use(self._plan or Solver(self.process, tuple(self.process.grid(fit["steps"])[:-1])), None)

    @classmethod
    def from_config(cls, config: dict[str, Any], return_unused_kwargs: bool = False, **changes: Any) -> Any:
        """diffusers would keep only the options that `__init__` names, and these are another scheduler's."""
        if "fit" not in config:
            raise BadInput("this is not the whole configuration of a fitted scheduler; see pipelines.fit_scheduler")
        try:
            scheduler = cls(**{key: changes.pop(key, x) for key, x in _checked(_public(config)).items()})
        except BadInput:
            raise
        except (AttributeError, KeyError, TypeError, ValueError, NotImplementedError) as error:
            raise _damaged(repr(error)) from error
        return (scheduler, changes) if return_unused_kwargs else scheduler

    @classmethod
    def load_config(cls, *arguments: Any, **options: Any) -> Any:
        try:
            return super().load_config(*arguments, **options)
        except OSError as error:
            if isinstance(error.__context__, json.JSONDecodeError | UnicodeDecodeError):
                raise _damaged(str(error)) from error
            raise

    def to_json_string(self) -> str:
        """The checksum is taken only now, since a pipeline may change its scheduler's configuration."""
        config = json.loads(super().to_json_string())
        config["fit"]["format"] = FORMAT
        config["fit"][CHECKSUM] = json_checksum(_public(config))
        return json.dumps(config, indent=2, sort_keys=True) + "\n"

    @property
    def alphas_cumprod(self) -> Tensor:
        return self.original.alphas_cumprod

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: str | torch.device | None = None,
        sigmas: Sequence[float] | None = None,
        mu: float | None = None,
        timesteps: Sequence[float] | None = None,
    ) -> None:
        """The plan has its own times, so of those that a pipeline suggests only the number counts."""
        listed = timesteps if sigmas is None else sigmas
        fitted = self.config.fit["steps"]
        steps = len(listed) if listed is not None else num_inference_steps or fitted
        if self._plan and steps != fitted:
            warnings.warn(
                f"the scheduler was fitted for num_inference_steps={fitted}, so it takes {steps} as DPM-Solver++ does",
                stacklevel=2,
            )
        suggested = {"sigmas": sigmas, "timesteps": timesteps, "mu": mu}
        self._use(self._rule_for(steps, {key: x for key, x in suggested.items() if x is not None}), device)

    def _rule_for(self, steps: int, suggested: dict[str, Any]) -> Rule:
        if self._plan and steps == len(self._plan.times):
            return self._plan
        taken = {
            key: x for key, x in suggested.items() if key in inspect.signature(self.original.set_timesteps).parameters
        }
        self.original.set_timesteps(None if taken.keys() - {"mu"} else steps, **taken)
        times = (min(1.0, self._timing.time(timestep)) for timestep in self.original.timesteps)
        distinct = sorted({self.process.snap(t) for t in times if t > 0}, reverse=True)
        # A scheduler of second order also lists the times between its steps.
        places = np.linspace(0, len(distinct) - 1, min(steps, len(distinct))).round()
        return Solver(self.process, tuple(distinct[int(place)] for place in places))

    def _use(self, rule: Rule, device: str | torch.device | None) -> None:
        self.rule, self.num_inference_steps = rule, len(rule.times)
        self.step_index: int | None = None
        self._memory: Any = None
        timesteps = torch.tensor(rule.times, dtype=torch.float64) * self._timing.slope + self._timing.offset
        whole = self.process.time == "discrete" and self._timing.slope == self.process.timesteps
        self.timesteps = (timesteps.round().long() if whole else timesteps.float()).to(device)
        self.sigmas = torch.tensor([*(self.process.scales(t)[1] for t in rule.times), 0.0], device=device)

    def set_begin_index(self, begin_index: int = 0) -> None:
        """The first step's own timestep says where a run begins."""

    def scale_model_input(self, sample: Tensor, timestep: Any = None) -> Tensor:
        return sample

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        times = (torch.as_tensor(timesteps).flatten().cpu().double() - self._timing.offset) / self._timing.slope
        alpha, sigma = (per_sample(x.to(noise), noise) for x in self.process.coefficients(times.clamp(0, 1)))
        return alpha * original_samples / self._timing.spread + sigma * noise

    def scale_noise(self, sample: Tensor, timestep: Tensor, noise: Tensor) -> Tensor:
        """`add_noise`, as pipelines of flow networks call it."""
        return self.add_noise(sample, noise, timestep)

    def step(
        self, model_output: Tensor, timestep: Any, sample: Tensor, return_dict: bool = True, **unused: Any
    ) -> DDIMSchedulerOutput | tuple[Tensor, Tensor]:
        """It draws no noise, so a generator and η are not used."""
        x, process = sample.float(), self.process
        if self.step_index is None or self.step_index == len(self.rule.times):
            self._begin(x, float(torch.as_tensor(timestep).max()))
        assert self.step_index is not None
        # Further channels are a learned variance.
        output, t = self._timing.sign * model_output[:, : x.shape[1]].float(), self.rule.times[self.step_index]
        x0 = clipped(process, process.convert(output, x, t, process.target, "x0"))
        x, self._memory = self._taking.step(self.step_index, x, x0, self._memory)
        self.step_index += 1
        x = x * self._timing.spread if self.step_index == len(self.rule.times) else x
        result = x.to(model_output.dtype), (x0 * self._timing.spread).to(model_output.dtype)
        return DDIMSchedulerOutput(*result) if return_dict else result

    def _begin(self, x: Tensor, timestep: float) -> None:
        """A plan is made for the whole way from noise, so a run that starts later keeps only its times."""
        self.step_index = int((self.timesteps.cpu() - timestep).abs().argmin())
        self._taking = Solver(self.process, self.rule.times) if self.step_index else self.rule
        self._memory = self._taking.begin(x)[1]


def stored_scheduler(config: dict[str, Any]) -> Any:
    """The scheduler that a `scheduler_config.json` describes, fitted or not."""
    return scheduler_class(config.get("_class_name", "DDPMScheduler")).from_config(config)


def _public(config: dict[str, Any]) -> dict[str, Any]:
    """Without diffusers' own notes, which it changes as it loads and saves."""
    return {key: x for key, x in config.items() if not key.startswith("_")}


def _checked(config: dict[str, Any]) -> dict[str, Any]:
    """A configuration without its checksum. Only a saved one has that, and format 2 had neither it nor a number."""
    fit = {key: x for key, x in config["fit"].items() if key != CHECKSUM}
    require_known_format(fit.get("format", 2), "this fitted scheduler")
    if unknown := fit.keys() - _FIT_KEYS:
        raise _damaged(f"its fit has an unknown key {min(unknown)!r}")
    if CHECKSUM in config["fit"] and config["fit"][CHECKSUM] != json_checksum(config | {"fit": fit}):
        raise _damaged("it does not match its checksum")
    if plan := fit["plan"]:
        shapes = [np.shape(weights) for weights in plan["weights"]]
        # A step weighs the noise, a constant and every x̂0 so far.
        if len(plan["times"]) != fit["steps"] or shapes != [(3 + step, COUNT) for step in range(fit["steps"])]:
            raise _damaged(f"its plan is not one of {fit['steps']} steps")
    return config | {"fit": fit}


def _damaged(problem: str) -> BadInput:
    return BadInput(
        f"the fitted scheduler's {FittedScheduler.config_name} is damaged or has been edited: {problem}. "
        "Restore it, or make it again with pipelines.fit_scheduler"
    )
