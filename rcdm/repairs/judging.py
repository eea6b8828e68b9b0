"""A repair is kept only if it wins on samples that took no part in its fit."""

from collections.abc import Sequence
from functools import cached_property

import torch
from attrs import frozen
from torch import Tensor

from rcdm.core.program import Program
from rcdm.core.signature import Signature
from rcdm.diagnosis.pairs import IDENTICAL, decibels, held_out_runs, pairs_of
from rcdm.diagnosis.probing import Observation
from rcdm.diagnosis.statistics import agreed, row_rms

_WIN_STANDARD_ERRORS = 1.5  # one-sided and lenient, because the total error must fall as well
_TRIMMED_SHARE = 16  # one sample in this many, and at least one, is set aside at each end
_FEWEST_TO_TRIM = 4
_HELD_BACK_ROWS = 2
_EXACT = 45.0  # dB


@frozen(eq=False)
class Score:
    """The mean squared error of each held-out sample.

    Sampling is chaotic: now and then a tiny change gives another picture, whose error outweighs all the rest. So the
    samples on which two scores differ the most, either way, take no part in comparing them.
    """

    errors: Tensor

    @property
    def psnr(self) -> float:
        """Over all the samples."""
        return decibels(float(self.errors.mean()))

    def improves_on(self, other: "Score") -> bool:
        """Whether the total error is lower."""
        return bool(_trimmed(other.errors - self.errors).sum() > 0)

    def beats(self, other: "Score") -> bool:
        """Whether the total error is lower, and the samples agree that it is."""
        ours, theirs = (score.errors.clamp(min=10 ** (-IDENTICAL / 10)) for score in (self, other))
        gains = _trimmed((theirs / ours).log())
        return self.improves_on(other) and bool(agreed(gains[gains != 0], standard_errors=_WIN_STANDARD_ERRORS) > 0)


def _trimmed(values: Tensor) -> Tensor:
    cut = max(1, len(values) // _TRIMMED_SHARE) if len(values) >= _FEWEST_TO_TRIM else 0
    return values.sort().values[cut : len(values) - cut]


class Judge:
    """Scores a program on all the held-out samples of a signature.

    One of format 1 has no finished samples. There the last rows of the `probes`, which taught the least, stand in.
    """

    def __init__(self, program: Program, signature: Signature, probes: Sequence[Observation]) -> None:
        self._program, self._probes = program, probes
        self.runs = held_out_runs(program, signature)

    @cached_property
    def unrepaired(self) -> Score:
        return self.score(self._program)

    def at_a_glance(self, repaired: Program) -> tuple[Score, Score] | None:
        """The scores without and with a repair on the first run alone, if it makes every sample there exact."""
        if not self.runs:
            return None
        before, after = (Score(pairs_of(program, self.runs[:1]).errors) for program in (self._program, repaired))
        return (before, after) if decibels(float(after.errors.max())) > _EXACT and after.beats(before) else None

    def score(self, program: Program) -> Score:
        if self.runs:
            return Score(pairs_of(program, self.runs).errors)
        probes = [seen[-_HELD_BACK_ROWS:] for seen in self._probes]
        errors = [row_rms(program.ask(seen.query) - seen.healthy).mean().cpu() / seen.rounding for seen in probes]
        return Score(torch.stack(errors).log1p().clamp(max=torch.finfo().max / len(errors)))
