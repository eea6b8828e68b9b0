"""A repair is kept only if it wins on samples that took no part in its fit."""

import math
from collections.abc import Sequence

from attrs import evolve

from rcdm.core.program import Program
from rcdm.core.signature import Signature, rms
from rcdm.diagnosis.pairs import held_out_runs, pairs_of
from rcdm.diagnosis.probing import Observation
from rcdm.repairs.repair import Repair
from rcdm.serving.service import repaired

_EXACT = 45.0  # dB


def judged(
    program: Program,
    signature: Signature,
    candidates: Sequence[Repair],
    observations: Sequence[Observation],
    nothing: Repair,
) -> Repair:
    """The candidate whose finished samples are nearest the healthy ones, if it clearly beats doing nothing."""
    runs = held_out_runs(program, signature)
    if not runs:
        return _judged_on_probes(program, candidates, observations, nothing)
    if len(candidates) == 1 and not (candidates[0].inside or candidates[0].refiner):
        # A repair that is exact shows it in the first few samples.
        before = pairs_of(program, runs[:1])
        with repaired(program, candidates[0]) as fixed:
            after = pairs_of(fixed, runs[:1])
        if after.beats(before) and after.psnr > _EXACT:
            return evolve(candidates[0], psnr=(before.psnr, after.psnr))
    before, results = pairs_of(program, runs), []
    for candidate in candidates:
        with repaired(program, candidate) as fixed:
            results.append((pairs_of(fixed, runs), candidate))
    winners = [(after.psnr, candidate) for after, candidate in results if after.beats(before)]
    psnr, best = max(winners, key=lambda pair: pair[0], default=(before.psnr, nothing))
    return evolve(best, psnr=(before.psnr, psnr))


def _judged_on_probes(
    program: Program, candidates: Sequence[Repair], observations: Sequence[Observation], nothing: Repair
) -> Repair:
    """A format 1 signature has no finished samples, so there the probes' last rows, which taught the least, judge."""
    probes = [seen[-2:] for seen in observations]

    def cost(candidate: Repair) -> float:
        with repaired(program, candidate) as fixed:
            errors = [rms(fixed.ask(seen.query) - seen.healthy) + seen.rounding for seen in probes]
        return sum(math.log(error) if math.isfinite(error) else math.inf for error in errors)

    return min([nothing, *candidates], key=cost)
