"""Making a diagnosis."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from attrs import evolve
from torch import Tensor

from rcdm.base.noise import Noise
from rcdm.core.data import Summary
from rcdm.core.process.gaussian import GaussianProcess
from rcdm.core.program import Program
from rcdm.core.query import Network, Query
from rcdm.core.signature import Run, Signature, rms
from rcdm.core.weights import wrapper_prefix
from rcdm.diagnosis import blind
from rcdm.diagnosis.examination import Findings, examine, wrapped
from rcdm.diagnosis.layers import LayerComparison, damage_shares
from rcdm.diagnosis.pairs import Pairs, held_out_runs, pairs_of
from rcdm.diagnosis.probing import Observation, rounding_of, roundoff
from rcdm.diagnosis.settings import settled, weights_differ
from rcdm.diagnosis.symptoms import Symptom, symptoms_of
from rcdm.diagnosis.verdict import Diagnosis
from rcdm.sampling.recording import finish

SURELY_ROUNDING = 55.0  # dB
_KEPT_SHARE, _MOST_KEPT = 0.8, 5


@torch.inference_mode(False)
@torch.no_grad()
def checkup(
    program: Program,
    signature: Signature | None,
    healthy: Program | None = None,
    data: Summary | None = None,
    repaired: bool = False,
) -> Diagnosis:
    """Compare a network with a signature. Given the `healthy` network that made it, also rank the layers.

    The weights of a network that is already `repaired` are known to differ, and are no evidence of a fault.
    """
    if signature is None:
        return _blind(program, data)
    right, symptoms = settled(program, signature)
    comparison = LayerComparison.of(right, healthy)
    altered = bool(comparison and comparison.changes) or weights_differ(signature, program)
    findings, runs = examine(right, signature, thorough=True), held_out_runs(program, signature)
    pairs = pairs_of(program, runs) if runs else None
    layers = damage_shares(comparison, findings.before) if comparison and (altered or not findings.healthy) else {}
    symptoms += symptoms_of(findings, weights=altered or bool(layers))
    if not symptoms and pairs and pairs.psnr < SURELY_ROUNDING:
        if altered and not repaired:
            symptoms.append(Symptom("weights", max(rms(seen.error) for seen in findings.before)))
        elif _beyond_rounding(program, signature, runs, pairs):
            symptoms.append(Symptom("samples"))
    found = Diagnosis(symptoms=tuple(symptoms), pairs=pairs, curves=_curves(findings))
    return (
        _with_layers(found, layers, program, comparison, runs, findings.before[0])
        if comparison and layers and symptoms
        else found
    )


def _beyond_rounding(program: Program, signature: Signature, runs: Sequence[Run], pairs: Pairs) -> bool:
    """Sampling magnifies small errors. Measure by how much, by adding as large an error as rounding could."""
    unit = roundoff(program.precision_now, signature.precision)

    def disturbed(network: Network, query: Query) -> Tensor:
        answer = network(query)
        noise = Noise.seeded(0, torch.arange(len(answer), device=answer.device)).normal(answer.shape[1:])
        return answer + rounding_of(query, answer, unit) * noise

    nudged = wrapped(program, lambda network: partial(disturbed, network))
    moved = Pairs(pairs.made, [sample for run in runs for sample in finish(nudged, run.request)])
    # A decoder rounds too, after the last step.
    return float(pairs.errors.mean()) > 4 * float(moved.errors.mean()) + (4 * unit) ** 2


def _with_layers(
    found: Diagnosis,
    shares: dict[str, float],
    program: Program,
    comparison: LayerComparison,
    runs: Sequence[Run],
    probe: Observation,
) -> Diagnosis:
    assert program.module is not None
    prefix = wrapper_prefix(program.module)
    names = {name: (prefix + name).removesuffix(".") for name in shares}
    keep: list[str] = []
    while len(keep) < min(_MOST_KEPT, len(shares)) and sum(map(shares.__getitem__, keep)) < _KEPT_SHARE:
        keep.append(list(shares)[len(keep)])
    found = evolve(found, layers={names[name]: share for name, share in shares.items()})
    if not runs:
        return found
    # What keeping them would recover is measured, on the copy with every other layer degraded.
    with comparison.degraded_copy(comparison.unaccounted(probe), spared=keep) as partly:
        psnr = pairs_of(evolve(partly, faults=program.faults), runs).psnr
    return evolve(found, keep=tuple(names[name] for name in keep), psnr_if_kept=psnr)


def _curves(findings: Findings) -> dict[str, dict[float, float]]:
    def worst(observations: Sequence[Observation], sizes: Sequence[float]) -> dict[float, float]:
        curve: dict[float, float] = defaultdict(float)
        for seen, size in zip(observations, sizes, strict=True):
            curve[seen.query.t] = max(curve[seen.query.t], size if math.isfinite(size) else 0.0)
        return dict(curve)

    before, after = findings.before, findings.after
    curves = {"RMS error against the healthy network": worst(before, [rms(seen.error) for seen in before])}
    if findings.affine or findings.input_correction:
        curves["left after the exact corrections"] = worst(after, [rms(seen.error) for seen in after])
    return curves | {"the most that rounding explains": worst(before, [seen.rounding for seen in before])}


def _blind(program: Program, data: Summary | None) -> Diagnosis:
    query = program.first_query(blind.PROBES)
    first, second = program.ask(query), program.ask(query)
    if not first.isfinite().all():
        return Diagnosis(symptoms=(Symptom("overflow", math.inf, (1.0, 1.0), everywhere=False),), blind=True)
    noise, symptoms = rms(first - second) / math.sqrt(2), []
    curves = {"RMS noise from call to call": {1.0: noise}}
    if noise > rounding_of(query, first, roundoff(program.precision_now)):
        symptoms.append(Symptom("noise", noise, (1.0, 1.0), everywhere=False))
    if isinstance(program.process, GaussianProcess):
        offsets = curves["offset"] = blind.blind_offsets(program, data)
        if any(offsets.values()):
            kind, times = "fixed" if blind.is_steady(offsets) else "drift", (min(offsets), max(offsets))
            symptoms.append(Symptom(kind, max(offsets.values(), key=abs), times, everywhere=False))
    return Diagnosis(symptoms=tuple(symptoms), blind=True, curves=curves)
