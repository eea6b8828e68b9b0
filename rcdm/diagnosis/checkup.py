"""Making a diagnosis."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from attrs import evolve

from rcdm.calibration.budget import Budget
from rcdm.core.data import Summary
from rcdm.core.process.gaussian import GaussianProcess
from rcdm.core.program import Program
from rcdm.core.signature import Signature, rms
from rcdm.diagnosis import blind, components, reference
from rcdm.diagnosis.differences import Differences, differences_of
from rcdm.diagnosis.examination import Findings
from rcdm.diagnosis.keeping import worth_keeping
from rcdm.diagnosis.network import NetworkReport, check_network
from rcdm.diagnosis.probing import Observation, rounding_of, roundoff
from rcdm.diagnosis.settings import refuse_unrelated, settled
from rcdm.diagnosis.symptoms import Symptom
from rcdm.diagnosis.trials import SCHEDULER, SURELY_ROUNDING, Trials
from rcdm.diagnosis.verdict import Diagnosis
from rcdm.diagnosis.weights import full_name

_ONE_BRANCH = "The signature holds no answers of the unconditional branch, so that was not examined. Record a new one."


@torch.inference_mode(False)
@torch.no_grad()
def checkup(
    program: Program,
    signature: Signature | None,
    healthy: Program | None = None,
    *,
    data: Summary | None = None,
    budget: Budget = Budget(),  # noqa: B008
    repaired: bool = False,
    own_scheduler: bool = True,
) -> Diagnosis:
    """Compare a program with the `healthy` one, or else with a signature.

    The weights of a network that is already `repaired` are known to differ, and are no evidence of a fault. Without
    `own_scheduler`, a pipeline is taken to step as the healthy one does.
    """
    if healthy:
        refuse_unrelated(program, healthy)
        signature = reference.recorded(healthy, budget.samples)
    if signature is None:
        return _blind(program, data)
    right, wrong_settings = settled(program, signature)
    differences = differences_of(right, signature, healthy, repaired)
    runs = reference.paired_runs(program, signature, budget.samples)
    trials = Trials(program, right, healthy, signature, runs, own_scheduler)
    network = _with_slight_changes(check_network(trials, signature, differences, repaired), trials, differences)
    symptoms, reports, pairs = network.symptoms, {}, trials.pairs
    if program.assembly and pairs:
        blamed = components.blame(trials, differences, network)
        symptoms, reports = blamed.symptoms, components.reports(trials, differences, blamed.effects)
    symptoms = wrong_settings + symptoms
    if pairs and any(pairs.overflowed) and not any(symptom.kind == "overflow" for symptom in symptoms):
        symptoms.append(Symptom("overflow", math.inf))
    elif pairs and not symptoms and not trials.is_rounding(pairs.error):
        symptoms.append(Symptom("samples"))
    notes = [f"The {name} {x.text}." for name in differences.found for x in differences.of(name, "unreadable")]
    if not healthy and program.assembly and runs and all(seen.given.all() for seen in network.findings.before):
        notes += [_ONE_BRANCH] * bool(program.assembly.guided([runs[0].request]))
    found = Diagnosis(
        symptoms=tuple(symptoms),
        pairs=pairs,
        components=reports,
        network=differences.network,
        curves=_curves(network.findings),
        repaired=repaired,
        against_itself=trials.shares_everything and not repaired,
        note="\n".join(notes),
    )
    if program.module is None or not (network.symptoms and network.layers):
        return found
    keep, psnr = worth_keeping(network.layers, trials) if any(network.layers.values()) else ([], None)
    names = {layer: full_name(program.module, layer) for layer in network.layers}
    layers = {names[layer]: share for layer, share in network.layers.items()}
    return evolve(found, layers=layers, keep=tuple(names[layer] for layer in keep), psnr_if_kept=psnr)


def _with_slight_changes(network: NetworkReport, trials: Trials, differences: Differences) -> NetworkReport:
    """Weights may be altered too little for any one answer to show it, and still enough for the samples to."""
    if network.symptoms or not (trials.pairs and differences.of(differences.network, "weights")):
        return network
    if trials.program.assembly and trials.healthy:
        harmful = trials.effect(differences.network) > 10 ** (-SURELY_ROUNDING / 10)
    else:
        swapped = [SCHEDULER] * bool(trials.program.assembly and trials.scheduler_differs)
        harmful = trials.replacing(swapped).psnr < SURELY_ROUNDING
    size = max(rms(seen.error) for seen in network.findings.before)
    return evolve(network, symptoms=[Symptom("weights", size)]) if harmful else network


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
