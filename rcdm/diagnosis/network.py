"""What is wrong with the denoising network itself."""

import math
from collections.abc import Sequence
from contextlib import ExitStack

from attrs import Factory, evolve, frozen

from rcdm.core.program import Program
from rcdm.core.signature import Signature, rms
from rcdm.core.weights import network_in
from rcdm.diagnosis.differences import Difference, Differences
from rcdm.diagnosis.examination import Findings, examine
from rcdm.diagnosis.layers import LayerComparison, damage_shares
from rcdm.diagnosis.probing import Observation, observe, spread_over_time
from rcdm.diagnosis.reference import agrees_elsewhere, enough_probes
from rcdm.diagnosis.statistics import row_rms
from rcdm.diagnosis.symptoms import AFFINE, Symptom, symptoms_of
from rcdm.diagnosis.trials import SURELY_ROUNDING, Trials
from rcdm.sampling.recording import record

_CHECKED_TIMES = 6
_BY_PRODUCTS = ("unknown", *AFFINE)  # any rough fault leaves traces of these


@frozen(eq=False)
class NetworkReport:
    """`layers` are the shares of the damage, the worst first."""

    findings: Findings
    symptoms: list[Symptom]
    layers: dict[str, float] = Factory(dict)


def check_network(trials: Trials, signature: Signature, differences: Differences, repaired: bool) -> NetworkReport:
    """Weights and settings have been compared, so mix-ups are looked for only where those leave something over."""
    program, healthy, name, weights = trials.network_alone, trials.healthy, differences.network, differences.weights
    comparison = LayerComparison.of(program, healthy) if weights.changed and not weights.adapted else None
    findings, accounted = _findings(program, signature, trials, comparison)
    causes = [x for x in differences.of(name, "adapter") if x.certain]
    if not (accounted or findings.explained):
        causes = causes or differences.of(name, "adapter")
        causes += differences.of(name, "configuration")
        if not healthy or _processors_matter(program, healthy, differences, findings):
            causes += differences.of(name, "processor")
    # To a signature, a fused adapter looks like other weights.
    fused = not healthy and any("fused" in cause.text for cause in causes)
    altered = [] if fused else differences.of(name, "weights")
    layers: dict[str, float] = {}
    if not repaired and (_differs(findings) if altered else not (findings.healthy or causes)):
        comparison = comparison or LayerComparison.of(program, healthy)
        layers = damage_shares(comparison, findings.before) if comparison else {}
        layers = _among(layers, weights.changed) if causes else layers
    symptoms = symptoms_of(findings, weights=bool(altered or layers))
    if causes:
        symptoms = [*(symptom_of(name, cause) for cause in causes), *without_by_products(symptoms, findings)]
    if not any(symptom.kind in ("weights", "overflow") for symptom in symptoms):
        symptoms += [symptom_of(name, x) for x in altered if x.certain]
    return NetworkReport(findings, symptoms, layers or dict.fromkeys(weights.changed, 0.0))


def symptom_of(component: str, difference: Difference) -> Symptom:
    return Symptom(difference.kind, detail=difference.text, component=component)


def without_by_products(symptoms: Sequence[Symptom], findings: Findings) -> list[Symptom]:
    """For when the cause of an error that no exact fix undoes has been found elsewhere."""
    return [symptom for symptom in symptoms if findings.explained or symptom.kind not in _BY_PRODUCTS]


def _findings(
    program: Program, signature: Signature, trials: Trials, comparison: LayerComparison | None
) -> tuple[Findings, bool]:
    """With whether the changed weights are the whole of the error."""
    healthy, probes, first = trials.healthy, enough_probes(program, signature), None
    further = tuple(run for run in signature.runs if run.finished is None)
    if healthy and trials.pairs and trials.retracing.follow(further):
        seen = observe(program, probes, ask=False)
        findings = Findings(before=seen, after=seen)
    else:
        if comparison:
            first = observe(program, probes, slice(1))
            seen = first + observe(program, evolve(signature, runs=further))
            if not all(x.matches for x in seen) and comparison.account_for(_telling(seen)):
                return Findings(before=seen, after=seen), True
        findings = examine(program, probes, not trials.pairs or trials.pairs.psnr < SURELY_ROUNDING, first)
    if healthy and findings.healthy and not agrees_elsewhere(program, healthy, findings.before):
        findings = examine(program, enough_probes(program, record(healthy)), thorough=True)
    return findings, False


def _differs(findings: Findings) -> bool:
    return any(seen.error.any() for seen in findings.before)


def _telling(observations: Sequence[Observation]) -> list[Observation]:
    """Each branch's worst row, at a spread of times and where it is worst of all."""
    picked = []
    for given in (True, False):
        own = [seen[seen.given == given] for seen in observations if (seen.given == given).any()]
        worst = sorted(own, key=lambda seen: float(row_rms(seen.error).max()) / seen.rounding)[-1:]
        picked += [seen[row_rms(seen.error).argmax()[None]] for seen in spread_over_time(own, _CHECKED_TIMES) + worst]
    return picked


def _among(shares: dict[str, float], names: Sequence[str]) -> dict[str, float]:
    kept = {name: share for name, share in shares.items() if name in names}
    return {name: share / math.fsum(kept.values()) for name, share in kept.items()}


def _processors_matter(program: Program, healthy: Program, differences: Differences, findings: Findings) -> bool:
    """Whether the healthy network's attention processors, put in the place of its own, change its answers."""
    if not differences.of(differences.network, "processor") or program.module is None or healthy.module is None:
        return False
    probes, theirs = _telling(findings.before), dict(network_in(healthy.module).named_modules())
    before = [program.call(seen.query) for seen in probes]
    with ExitStack() as undo:
        for name, layer in list(network_in(program.module).named_modules()):
            if hasattr(layer, "set_processor") and hasattr(theirs.get(name), "set_processor"):
                undo.callback(layer.set_processor, layer.processor)
                layer.set_processor(theirs[name].processor)
        moved = [rms(program.call(seen.query) - answer) for seen, answer in zip(probes, before, strict=True)]
    return not all(size <= min(x.rounding, rms(x.error) / 2) for size, x in zip(moved, probes, strict=True) if size)
