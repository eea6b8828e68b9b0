"""Finished samples beside the healthy network's, from seeds that took no part in any fit."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from attrs import frozen
from torch import Tensor
from torch.nn import functional as F

from rcdm.core.program import Program
from rcdm.core.signature import Run, Signature
from rcdm.diagnosis.statistics import agreed
from rcdm.sampling.recording import finish

IDENTICAL = 100.0
_WIN_STANDARD_ERRORS = 1.5  # one-sided and lenient, because the total error must fall as well
_SSIM_WINDOW, _SSIM_SIGMA = 11, 1.5


def decibels(squared_error: float) -> float:
    return min(IDENTICAL, -10 * math.log10(squared_error)) if squared_error else IDENTICAL


@frozen(eq=False)
class Pairs:
    """Two lists of samples, which may differ in size from pair to pair. Pictures are uint8, `(C, H, W)`."""

    healthy: list[Tensor]
    made: list[Tensor]

    @property
    def pictures(self) -> bool:
        return self.healthy[0].dtype == torch.uint8

    @cached_property
    def errors(self) -> Tensor:
        """Each pair's mean squared error as a share of the range; for tokens, the share that differ."""

        def error(healthy: Tensor, made: Tensor) -> Tensor:
            if not (self.pictures or healthy.is_floating_point()):
                return (healthy != made).float().mean()
            span = 255 if self.pictures else float(healthy.max() - healthy.min()) or 1
            return ((made.float() - healthy.float()) / span).square().mean().nan_to_num(1.0, 1.0)

        return torch.stack(list(map(error, self.healthy, self.made)))

    @property
    def psnr(self) -> float:
        return decibels(float(self.errors.mean()))

    @property
    def ssim(self) -> float | None:
        return sum(map(_ssim, self.healthy, self.made)) / len(self.made) if self.pictures else None

    def beats(self, other: "Pairs") -> bool:
        """Whether these are nearer the healthy samples, both in total and from pair to pair."""
        ours, theirs = (pairs.errors.clamp(min=10 ** (-IDENTICAL / 10)) for pairs in (self, other))
        gains = (theirs / ours).log()
        changed = gains[gains != 0]
        return bool(ours.mean() < theirs.mean() and agreed(changed, standard_errors=_WIN_STANDARD_ERRORS) > 0)


def held_out_runs(program: Program, signature: Signature) -> list[Run]:
    return [run for run in signature.runs if run.finished is not None and run.request["kind"] == program.kind]


def pairs_of(program: Program, runs: Sequence[Run]) -> Pairs:
    healthy = [sample for run in runs if run.finished is not None for sample in run.finished]
    return Pairs(healthy, [sample for run in runs for sample in finish(program, run.request)])


def _ssim(a: Tensor, b: Tensor) -> float:
    """Wang et al. (2004), with their Gaussian window, cut down for a picture that is smaller than it."""
    a, b, size = a[:, None].double() / 255, b[:, None].double() / 255, min(_SSIM_WINDOW, *a.shape[1:])
    bell = (-((torch.arange(size, dtype=torch.float64) - (size - 1) / 2) ** 2) / (2 * _SSIM_SIGMA**2)).softmax(0)
    mean_a, mean_b, aa, bb, ab = (
        F.conv2d(F.conv2d(x, bell.view(1, 1, -1, 1)), bell.view(1, 1, 1, -1)) for x in (a, b, a * a, b * b, a * b)
    )
    squares, c1, c2 = mean_a**2 + mean_b**2, 0.01**2, 0.03**2
    brightness = (2 * mean_a * mean_b + c1) / (squares + c1)
    return float((brightness * (2 * (ab - mean_a * mean_b) + c2) / (aa + bb - squares + c2)).mean())
