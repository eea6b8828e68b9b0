"""Which of a pipeline's components are at fault, and each one's share of the damage."""

from collections.abc import Sequence

from attrs import frozen

from rcdm.diagnosis.differences import Difference, Differences
from rcdm.diagnosis.network import NetworkReport, symptom_of, without_by_products
from rcdm.diagnosis.pairs import decibels
from rcdm.diagnosis.symptoms import Symptom
from rcdm.diagnosis.trials import SCHEDULER, SURELY_ROUNDING, Trials
from rcdm.diagnosis.verdict import ComponentReport

_UNMOVED = 80.0  # dB; two runs in one precision round alike, so a setting that moves them any further is wrong
_NOT_FINITE = Difference("overflow", "makes samples that are not finite")
_OTHER_OUTPUT = Difference(
    "output", "answers otherwise than the healthy one, although nothing in it was seen to differ"
)


@frozen(eq=False)
class Blame:
    """`symptoms` are all of them, the network's too. `effects` are those of the faulty components, where measured."""

    symptoms: list[Symptom]
    effects: dict[str, float | None]


def blame(trials: Trials, differences: Differences, network: NetworkReport) -> Blame:
    """`trials` are those of a pipeline, and have pairs."""
    found = _by_swapping(trials, differences, network) if trials.healthy else _by_profile(trials, differences, network)
    if not trials.scheduler_differs:
        return found
    effect = trials.effect(SCHEDULER)
    if decibels(effect) >= _UNMOVED and trials.right is trials.program:
        return found
    said = Difference("schedule", ", and ".join(trials.stepping))
    return Blame([symptom_of(SCHEDULER, said)] * bool(said.text) + found.symptoms, found.effects | {SCHEDULER: effect})


def _by_swapping(trials: Trials, differences: Differences, network: NetworkReport) -> Blame:
    """First try those that were seen to differ. The rest are tried only if replacing all of those leaves damage."""
    symptoms, effects = list(network.symptoms), dict[str, float | None]()
    if symptoms:
        effects[differences.network] = trials.effect(differences.network)
    for name in (name for name in trials.others if differences.of(name)):
        effect, listed = trials.effect(name), differences.of(name)
        wrong_setting = (
            decibels(effect) < _UNMOVED
            and differences.of(name, "configuration")
            and not differences.of(name, "precision")
        )
        if any(x.certain for x in listed) or wrong_setting or not trials.is_rounding(effect):
            effects[name] = effect
            symptoms += _symptoms(name, listed, trials)
    if not trials.is_rounding(trials.replacing([*effects, *[SCHEDULER] * trials.scheduler_differs]).error):
        for name in (name for name in (differences.network, *trials.others) if name not in effects):
            if not trials.is_rounding(effect := trials.effect(name)):
                effects[name] = effect
                symptoms += _symptoms(name, differences.of(name) or differences.of(name, "precision"), trials)
    return Blame(symptoms, effects)


def _symptoms(name: str, listed: Sequence[Difference], trials: Trials) -> list[Symptom]:
    overflows = trials.pairs and any(trials.pairs.overflowed) and not any(trials.replacing([name]).overflowed)
    return [symptom_of(name, x) for x in [_NOT_FINITE] * bool(overflows) + list(listed) or [_OTHER_OUTPUT]]


def _by_profile(trials: Trials, differences: Differences, network: NetworkReport) -> Blame:
    """With a signature nothing can be swapped in. The probes tell the decoders from the rest, which they pass."""
    assembly, findings = trials.program.assembly, network.findings
    assert assembly
    rest = trials.replacing([SCHEDULER] * trials.scheduler_differs)
    unexplained = not findings.explained and not any(x.kind == "weights" or x.component for x in network.symptoms)
    faults: dict[str, list[Difference]] = {}
    for name in (name for name in differences.found if name != differences.network):
        weighty, listed = differences.of(name, "weights", "adapter"), differences.of(name)
        if name not in assembly.decoders:
            faults[name] = [] if findings.healthy else listed if unexplained else weighty
        elif rest.psnr < SURELY_ROUNDING:
            evident = findings.healthy and not (differences.of(name, "precision") and trials.is_rounding(rest.error))
            faults[name] = listed if evident else weighty
    if any(rest.overflowed) and findings.healthy:
        for name in assembly.decoders:
            faults[name] = [_NOT_FINITE, *differences.of(name), *differences.of(name, "precision")]
    faults = {name: listed for name, listed in faults.items() if listed}
    upstream = any(name not in assembly.decoders for name in faults)
    symptoms = without_by_products(network.symptoms, findings) if upstream else list(network.symptoms)
    names = [differences.network] * bool(symptoms) + list(faults)
    symptoms += [symptom_of(name, x) for name, listed in faults.items() for x in listed]
    return Blame(symptoms, dict.fromkeys(names, rest.error if len(names) == 1 else None))


def reports(trials: Trials, differences: Differences, effects: dict[str, float | None]) -> dict[str, ComponentReport]:
    """Every component that is at fault or differs, the worst first."""
    total = sum(effect for effect in effects.values() if effect)
    if not trials.healthy and SCHEDULER in effects:
        total = trials.effect(SCHEDULER) + trials.replacing([SCHEDULER]).error  # also where the rest has no name
    said = {name: [x.text for x in listed] for name, listed in differences.found.items()}
    said |= {SCHEDULER: trials.stepping} if trials.stepping else {}

    def report(name: str) -> ComponentReport:
        effect, faulty = effects.get(name, 0.0 if trials.healthy or name == SCHEDULER else None), name in effects
        swapped = faulty and (trials.healthy or name == SCHEDULER)
        return ComponentReport(
            faulty=faulty,
            differences=tuple(said.get(name, ())),
            share=effect and effect / total,
            psnr_if_replaced=trials.replacing([name]).psnr if swapped else None,
        )

    return {name: report(name) for name in sorted(effects | said, key=lambda name: -(effects.get(name) or 0))}
