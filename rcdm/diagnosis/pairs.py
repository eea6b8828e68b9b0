"""Finished samples beside the healthy network's, from seeds that took no part in any fit."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from attrs import Factory, frozen
from torch import Tensor
from torch.nn import functional as F

from rcdm.base.exceptions import BadInput
from rcdm.core.program import Program
from rcdm.core.signature import Run, Signature
from rcdm.sampling.recording import stored_form

IDENTICAL = 100.0
WORTH_SAYING = 0.5  # dB; advice that gains less is not given
_SSIM_WINDOW, _SSIM_SIGMA = 11, 1.5


def decibels(squared_error: float) -> float:
    """The PSNR of a mean squared error, as a share of the squared range."""
    return min(IDENTICAL, 0.0 - 10 * math.log10(squared_error)) if squared_error else IDENTICAL


@frozen(eq=False)
class Pairs:
    """Two lists of samples, which may differ in size from pair to pair. Pictures are uint8, `(C, H, W)`.

    `overflowed` says of each that was made whether it held NaN or infinity, which in uint8 would pass for black.
    """

    healthy: list[Tensor]
    made: list[Tensor]
    overflowed: list[bool] = Factory(lambda self: [False] * len(self.made), takes_self=True)

    @classmethod
    def joined(cls, parts: Sequence["Pairs"]) -> "Pairs":
        return cls(
            [sample for part in parts for sample in part.healthy],
            [sample for part in parts for sample in part.made],
            [broken for part in parts for broken in part.overflowed],
        )

    @property
    def pictures(self) -> bool:
        return self.healthy[0].dtype == torch.uint8

    @cached_property
    def errors(self) -> Tensor:
        """Each pair's mean squared error as a share of the range; for tokens, the share that differ.

        A sample that overflowed is as far off as can be.
        """

        def error(healthy: Tensor, made: Tensor) -> Tensor:
            if not (self.pictures or healthy.is_floating_point()):
                return (healthy != made).float().mean()
            span = 255 if self.pictures else float(healthy.max() - healthy.min()) or 1
            return ((made.float() - healthy.float()) / span).square().mean().nan_to_num(1.0, 1.0)

        return torch.stack(list(map(error, self.healthy, self.made))).masked_fill(torch.tensor(self.overflowed), 1.0)

    @property
    def error(self) -> float:
        return float(self.errors.mean())

    def distance(self, other: "Pairs") -> float:
        """The mean squared error between what was made here and there. Two samples that overflowed are alike."""
        ours, theirs = torch.tensor(self.overflowed), torch.tensor(other.overflowed)
        return float(torch.where(ours | theirs, ours ^ theirs, Pairs(self.made, other.made).errors).mean())

    @property
    def psnr(self) -> float:
        return decibels(self.error)

    @property
    def ssim(self) -> float | None:
        whole = (pair for *pair, broken in zip(self.healthy, self.made, self.overflowed, strict=True) if not broken)
        return sum(_ssim(*pair) for pair in whole) / len(self.made) if self.pictures else None


def held_out_runs(program: Program, signature: Signature) -> list[Run]:
    return [run for run in signature.runs if run.finished is not None and run.request["kind"] == program.kind]


def pairs_of(program: Program, runs: Sequence[Run]) -> Pairs:
    def paired(run: Run, healthy: Tensor) -> Pairs:
        samples = program.run(run.request)[: len(healthy)]
        made, finite = stored_form(program, samples), samples.isfinite().flatten(1).all(1)
        if made.shape != healthy.shape:
            raise BadInput(f"the samples have the shape {tuple(made.shape)}, and the healthy {tuple(healthy.shape)}")
        return Pairs(list(healthy), list(made), (~finite).tolist())

    return Pairs.joined([paired(run, run.finished) for run in runs if run.finished is not None])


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
