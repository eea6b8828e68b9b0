"""Explaining a network's errors at its input and output. Diagnosis and repair both start from here."""

import math
import statistics
from collections.abc import Sequence
from functools import partial
from itertools import takewhile

import torch
from attrs import evolve, frozen
from torch import Tensor

from rcdm.core.program import Program, Wrapper
from rcdm.core.query import Network, Query
from rcdm.core.signature import Signature, rms
from rcdm.diagnosis.affine import Affine
from rcdm.diagnosis.affine_fit import between_times, fit_affine
from rcdm.diagnosis.input_correction import InputCorrection
from rcdm.diagnosis.labels import has_wrong_labels
from rcdm.diagnosis.mixups import find_mixups
from rcdm.diagnosis.probing import Observation, few_rows_suffice, is_rounding, observe, spread_over_time
from rcdm.diagnosis.statistics import row_rms

_GLANCE = 7  # a quick look takes one call in this many; odd, since many pipelines call the branches in turn
_REPEATED_TIMES = 6
_REPEATED_ROWS = 4
_MOSTLY_NOISE = 0.8
_SAME_AGAIN = 0.1  # of the rounding: an answer that comes back as near as this has no noise to measure


@frozen(eq=False, kw_only=True)
class Findings:
    """`before` are the answers as they came, and `after` with the `input_correction` and the `affine` fault undone.

    `noise` is the RMS by which an answer changes from call to call, at some times, on the conditional branch and then
    on the unconditional one. `remembers` says that an answer depends on the calls before it, as with a cache.
    """

    before: list[Observation]
    after: list[Observation]
    input_correction: InputCorrection | None = None
    affine: Affine | None = None
    noise: tuple[dict[float, float], dict[float, float]] = ({}, {})
    remembers: bool = False
    wrong_labels: bool = False

    @property
    def healthy(self) -> bool:
        return all(seen.matches for seen in self.before)

    @property
    def explained(self) -> bool:
        return _explained(self.after)

    @property
    def mostly_exact(self) -> bool:
        """Whether the fixes are exact at most times, for most samples."""
        exact = sum(float(row_rms(seen.error).median()) <= seen.rounding for seen in self.after)
        return 2 * exact > len(self.after)

    def ask(self, network: Network, query: Query) -> Tensor:
        answer = self.input_correction.ask(network, query) if self.input_correction else network(query)
        return self.affine.undo(answer, query) if self.affine else answer


def wrapped(program: Program, wrap: Wrapper) -> Program:
    """The program with something further around its network, outside any injected faults."""
    inner = program.faults
    return evolve(program, faults=lambda network, seed: wrap(inner(network, seed) if inner else network))


def _explained(observations: Sequence[Observation]) -> bool:
    return all(is_rounding(seen.error, seen.rounding) for seen in observations)


def _undone(observations: Sequence[Observation], affine: Affine | None) -> list[Observation]:
    return [seen.answered(affine.undo(seen.answer, seen.query)) if affine else seen for seen in observations]


@torch.no_grad()
def examine(
    program: Program, signature: Signature, thorough: bool = False, first: list[Observation] | None = None
) -> Findings:
    """Compare a network with its signature.

    Unless it is to be `thorough`, a fault that the first run explains is only confirmed by a glance at the others.
    `first` are the answers in the first run, if they are at hand.
    """
    first = first or observe(program, signature, slice(1))
    if not thorough and (found := _confirmed(program, signature, first)):
        return found
    before = first + observe(program, signature, slice(1, None))
    if all(seen.matches for seen in before):
        return Findings(before=before, after=before)
    noise, remembers = _repeatability(program, before)
    affine, input_correction, corrected = fit_affine(before), None, before
    exact = _explained(_undone(before, affine))
    if remembers and not exact:
        return _beside_a_cache(program, before, first)
    if not (exact or _is_noise(_undone(before, affine), noise)):
        input_correction = find_mixups(program.ask, before)
    if input_correction and input_correction.changes:
        corrected = _with_correction(wrapped(program, partial(partial, input_correction.ask)), signature, before)
        affine = None if all(seen.matches for seen in corrected) else fit_affine(corrected)
    else:
        input_correction = None
    found = Findings(before=before, after=_undone(corrected, affine), input_correction=input_correction, affine=affine)
    found = evolve(found, noise=noise)
    if not (found.explained or any(noise)):
        found = evolve(found, wrong_labels=has_wrong_labels(partial(found.ask, program.ask), found.after))
    return _extended(found, program, corrected)


def _with_correction(corrected: Program, signature: Signature, before: Sequence[Observation]) -> list[Observation]:
    """The answers once more. One row of each call, taken in turn, can be enough to show that they are now right."""
    if few_rows_suffice(corrected):
        rows = (seen[place % len(seen) :][:1] for place, seen in enumerate(before))
        asked = (row.answered(corrected.ask(row.query)) for row in rows)
        if len(right := list(takewhile(lambda row: row.matches, asked))) == len(before):
            return right
    return observe(corrected, signature)


def _is_noise(observations: Sequence[Observation], noise: tuple[dict[float, float], dict[float, float]]) -> bool:
    """Whether noise is so much of the error on every branch that undoing a mix-up could not convince."""
    shares: tuple[list[float], list[float]] = ([], [])
    for seen in observations:
        for given, sizes, found in zip((True, False), noise, shares, strict=True):
            rows = seen.error[seen.given == given]
            if len(rows) and not is_rounding(rows, seen.rounding) and (seen.query.t in sizes or not sizes):
                found.append(sizes.get(seen.query.t, 0.0) / rms(rows))
    return any(noise) and all(statistics.median(found) > _MOSTLY_NOISE for found in shares if found)


def _beside_a_cache(program: Program, before: list[Observation], first: Sequence[Observation]) -> Findings:
    """A question that is asked alone passes the cache by, and so shows any affine fault that the cache would hide."""
    alone = [seen.answered(program.ask(seen.query)) for seen in first]
    affine = None if all(seen.matches for seen in alone) else fit_affine(alone)
    affine = affine if _explained(_undone(alone, affine)) else None
    return Findings(before=before, after=_undone(before, affine), affine=affine, remembers=True)


def _confirmed(program: Program, signature: Signature, first: list[Observation]) -> Findings | None:
    affine = None if all(seen.matches for seen in first) else fit_affine(first)
    if not _explained(_undone(first, affine)):
        return None
    before = first + observe(program, signature, slice(1, None), _GLANCE)
    found = Findings(before=before, after=_undone(before, affine), affine=affine)
    return _extended(found, program, first) if all(seen.matches for seen in found.after) else None


def _extended(found: Findings, program: Program, corrected: Sequence[Observation]) -> Findings:
    if found.affine is None or any(map(any, found.noise)) or not found.mostly_exact:
        return found
    network = partial(evolve(found, affine=None).ask, program.ask)
    return evolve(found, affine=between_times(found.affine, network, corrected, program.handovers))


def _repeatability(
    program: Program, observations: Sequence[Observation]
) -> tuple[tuple[dict[float, float], dict[float, float]], bool]:
    """Ask some of the queries again, alone: the noise on each branch, and whether the network remembers."""
    noise: tuple[dict[float, float], dict[float, float]] = ({}, {})
    remembers = False
    for branch, given in zip(noise, (True, False), strict=True):
        own = [seen[seen.given == given] for seen in observations if (seen.given == given).any()]
        for seen in spread_over_time([seen for seen in own if not seen.matches], _REPEATED_TIMES):
            seen = seen[:_REPEATED_ROWS]
            once = program.ask(seen.query)
            twice = once if rms(once - seen.answer) <= _SAME_AGAIN * seen.rounding else program.ask(seen.query)
            if (size := rms(once - twice) / math.sqrt(2)) > seen.rounding / 2:
                branch[seen.query.t] = size
            elif not any(is_rounding(row[None], seen.rounding) for row in once - seen.answer):
                # Every row differs from what it was in the run. A fault that picks its samples would spare some.
                remembers |= len(seen) > 1 or program.faults is None
    return noise, remembers and not any(noise)
