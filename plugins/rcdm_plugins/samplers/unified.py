"""The unified diffusion model's sampler."""

from typing import Literal

from attrs import frozen
from torch import Tensor

from rcdm import BadInput, ContinuousProcess, GaussianProcess, Model, Move, Sampler, option


@frozen(kw_only=True)
class Unified(Sampler):
    """x_s = F_s(x̂0, √(1 − σ̃²)·F_t⁻¹(x̂0, x_t) + σ̃·ε), for any process."""

    correction: Literal["reuse", "fresh", "mix"] | None = option(
        None, "σ̃ = 0, 1 or `sigma`. By default mix if `sigma` is given, else reuse if the process has an inverse."
    )
    sigma: float | Literal["ddpm"] | None = option(None, "σ̃ for mix, by default 0.5; or DDPM's.", least=0, most=1)
    variance: bool = option(False, "Draw x̂0 with the scale σ̄_t that was estimated after training.")

    def __attrs_post_init__(self) -> None:
        if self.sigma is not None and self.correction not in (None, "mix"):
            raise BadInput(f"sigma applies to the correction 'mix', not to {self.correction!r}")

    def check(self, model: Model) -> None:
        process = model.process
        if not process.invertible and (self.correction in ("reuse", "mix") or self.sigma is not None):
            raise BadInput(
                f"reusing ε needs an inverse, which process {process.name!r} lacks; use correction = 'fresh'"
            )
        if self.sigma == "ddpm" and not isinstance(process, GaussianProcess):
            raise BadInput(f"sigma = 'ddpm' needs Gaussian noise, not process {process.name!r}")
        if self.variance and not (isinstance(process, ContinuousProcess) and "spread" in process.fitted):
            raise BadInput("variance needs σ̄_t, which only a continuous model trained by rcdm carries")

    def step(self, move: Move, memory: None) -> tuple[Tensor, None]:
        process, estimate = move.process, move.estimate
        if self.variance and move.s > 0 and isinstance(process, ContinuousProcess):
            estimate = process.scatter(estimate, move.x, move.t, move.noise.fork("scatter"))
        if self.sigma == "ddpm":
            assert isinstance(process, GaussianProcess)
            sigma = process.renewal(move.t, move.s)
        else:
            sigma = {"fresh": 1.0, "mix": 0.5}.get(self.correction or "", 0.0) if self.sigma is None else self.sigma
        return move.correct(sigma, estimate), None
