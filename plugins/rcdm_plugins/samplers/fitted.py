"""A sampler that is fitted to its network."""

from typing import Any

from attrs import evolve, frozen
from torch import Tensor

from rcdm import BadInput, GaussianProcess, Model, Move, Process, Trials, option, runtime
from rcdm.toolkit import MOST_STEPS, Rule, calls_to_fit, fitted_rule, long_times, usual_samples
from rcdm_plugins.samplers.base import GaussianSampler


@frozen(kw_only=True)
class FittedSampler(GaussianSampler):
    """Times and weights fitted, once, to a few long runs of the same network under the same guidance."""

    steps: int = option(8, "Network calls for each sample and branch.", least=1, most=MOST_STEPS, shown=True)

    rule: Rule | None = runtime(None)

    def calibration_calls(self, model: Model) -> int:
        assert isinstance(model.process, GaussianProcess)
        return calls_to_fit(model.process, self.steps, *usual_samples(model.process, model.module))

    def grid(self, process: Process) -> list[float]:
        """Before the fit these are the long runs' times, for which the controller calibrates."""
        assert isinstance(process, GaussianProcess)
        return [*(self.rule.times if self.rule else long_times(process, self.steps)), 0.0]

    def fit(self, trials: Trials) -> "FittedSampler":
        return evolve(self, rule=fitted_rule(trials, self.steps))

    def begin(self, prior: Tensor, labels: Tensor) -> tuple[Tensor, Any]:
        return self._rule.begin(prior, labels)

    def step(self, move: Move, memory: Any) -> tuple[Tensor, Any]:
        return self._rule.step(self._rule.times.index(move.t), move.x, move.estimate.x0, memory)

    @property
    def _rule(self) -> Rule:
        if self.rule is None:
            raise BadInput("the sampler 'fitted' has not been fitted; run it through rcdm.sample or rcdm.Generation")
        return self.rule
