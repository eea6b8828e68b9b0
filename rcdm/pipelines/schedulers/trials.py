"""A pipeline's requests as trials to fit a scheduler on."""

from typing import Any

import torch
from attrs import Factory, frozen
from torch import Tensor

from rcdm.base.exceptions import BadInput
from rcdm.core.program import Request
from rcdm.core.sampler import Denoiser
from rcdm.pipelines.calling.program import PipelineProgram
from rcdm.pipelines.calling.requests import with_steps
from rcdm.pipelines.calling.running import Stop
from rcdm.pipelines.schedulers.fitted import FittedScheduler
from rcdm.sampling.fitting import Trace, Trial
from rcdm.sampling.rules import Rule, Solver


class _Scripted(FittedScheduler):
    """Follows `script` whatever the pipeline asks for."""

    script: Rule

    def _rule_for(self, steps: int, suggested: dict[str, Any]) -> Rule:
        return self.script

    def _begin(self, x: Tensor, timestep: float) -> None:
        super()._begin(x, timestep)
        if self.step_index:
            raise BadInput(
                "a scheduler is fitted on the whole way from noise, and this request starts from a picture; "
                "fit it on the text-to-image pipeline, or with strength=1"
            )


class _Asked(FittedScheduler):
    """Ends the run as soon as the pipeline has said which times it would use."""

    def _begin(self, x: Tensor, timestep: float) -> None:
        raise Stop


@frozen(eq=False)
class _Traced(Rule):
    """Keeps what `rule` meets, and ends the run before anything is decoded."""

    rule: Rule
    states: list[Tensor] = Factory(list)
    estimates: list[Tensor] = Factory(list)

    def begin(self, noise: Tensor, labels: Tensor | None = None) -> tuple[Tensor, Any]:
        return self.rule.begin(noise, labels)

    def step(self, index: int, x: Tensor, x0: Tensor, memory: Any) -> tuple[Tensor, Any]:
        self.states.append(x)
        self.estimates.append(x0)
        x, memory = self.rule.step(index, x, x0, memory)
        if index == len(self.times) - 1:
            self.states.append(x)
            raise Stop
        return x, memory


@frozen(eq=False)
class _Jump(Rule):
    to: Tensor

    def step(self, index: int, x: Tensor, x0: Tensor, memory: None) -> tuple[Tensor, None]:
        return self.to, None


@frozen(eq=False)
class PipelineTrial(Trial):
    """`config` is that of a fitted scheduler with no plan. `original` makes the long runs, if `program` does not."""

    program: PipelineProgram
    request: Request
    config: dict[str, Any]
    original: PipelineProgram | None = None

    def healthy(self) -> Trial:
        return PipelineTrial(self.original or self.program, self.request, self.config)

    def _run(self, scheduler: FittedScheduler, steps: int) -> None:
        request, runner = with_steps(self.request, steps), self.program.runner
        with torch.no_grad():
            runner.run(request, scheduler, lambda call: call.again(runner.network))

    def solver(self, steps: int) -> Solver:
        """DPM-Solver++ at the times that the pipeline's own scheduler gives this request."""
        scheduler = _Asked(**self.config)
        self._run(scheduler, steps)
        return Solver(scheduler.process, scheduler.rule.times)

    def follow(self, rule: Rule) -> Trace:
        scheduler, traced = _Scripted(**self.config), _Traced(rule.process, rule.times, rule)
        scheduler.script = traced
        self._run(scheduler, len(rule.times))
        return Trace(traced.states[0], traced.states, traced.estimates)

    def denoiser(self) -> Denoiser:
        """A pipeline cannot be paused. So each answer is a run of two steps, whose first goes straight to x."""
        process = _Scripted(**self.config).process
        return lambda x, t: self.follow(_Jump(process, (1.0, t), x)).estimates[-1]
