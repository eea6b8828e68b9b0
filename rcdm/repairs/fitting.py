"""Fitting a repair: one fit for `rcdm repair`, for the controllers, and for pipelines."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cache, partial

import attrs
import torch
from attrs import evolve, frozen
from torch import Tensor

from rcdm.base.devices import full_precision
from rcdm.base.exceptions import BadInput
from rcdm.base.trees import map_tensors
from rcdm.calibration.budget import Budget
from rcdm.calibration.trajectories import calibrate
from rcdm.config.options import component
from rcdm.core.data import Summary
from rcdm.core.process.gaussian import GaussianProcess
from rcdm.core.program import Program
from rcdm.core.query import Query
from rcdm.core.setting import Setting
from rcdm.core.signature import Run, Signature, rms
from rcdm.core.sketch import Sketch, stored_bytes
from rcdm.core.weights import parameter_count
from rcdm.diagnosis import blind
from rcdm.diagnosis.affine import Affine
from rcdm.diagnosis.curve import Curve
from rcdm.diagnosis.examination import Findings, examine
from rcdm.diagnosis.layers import LayerComparison
from rcdm.diagnosis.probing import Observation, observe
from rcdm.diagnosis.settings import refuse_unrelated, settled, weights_differ
from rcdm.diagnosis.symptoms import Symptom, symptoms_of
from rcdm.repairs.applying import Applied, applied
from rcdm.repairs.canaries import blind_questions, canaries_of, questions_like, spread_over_run
from rcdm.repairs.judging import Judge, Score
from rcdm.repairs.part import Evidence, FittedPart, RepairPart, installed_parts
from rcdm.repairs.recognising import damaged_weights
from rcdm.repairs.repair import Repair

_CHECKED_TIMES, _CHECKED_ROWS = 4, 2
_ENTRY_BYTES, _LAYER_BYTES, _TEXT_BYTES = 100, 500, 1000  # in a file's header, for a tensor, a layer and the words
_NO_WIN = "No correction brought the held-out samples nearer to the healthy ones, so the repair changes nothing."
_NO_ROOM = "A larger size would leave room for a correction that was passed over."
_HEALTHY = "The network is healthy, so the repair changes nothing."

Scorer = Callable[[Sequence[FittedPart]], Score]


@frozen(eq=False)
class Fit:
    """A repair, and the held-out runs that it was judged on."""

    repair: Repair
    held_out: list[Run]


def fit_repair(
    program: Program,
    signature: Signature | None,
    healthy: Program | None = None,
    *,
    data: Summary | None = None,
    steps: int | None = None,
    repeat: bool = False,
) -> Repair:
    """Fit a repair, and keep it only if it wins on held-out samples.

    With the `healthy` network at hand, it is recorded afresh and the repair may work inside the degraded one. With
    neither that nor a signature, only a fixed error can be measured. `steps` are gradient steps, and `repeat` allows
    a second call against noise.
    """
    return fit(program, signature, healthy, Budget.of(steps=steps), data=data, repeat=repeat, quick=True).repair


@torch.inference_mode(False)
@torch.no_grad()
@full_precision()
def fit(
    program: Program,
    signature: Signature | None,
    healthy: Program | None,
    budget: Budget,
    *,
    data: Summary | None = None,
    repeat: bool = False,
    bias: bool = True,
    parts: Sequence[RepairPart] | None = None,
    quick: bool = False,
) -> Fit:
    """`fit_repair` within a budget, from the given `parts` or else from all that are installed.

    A `quick` fit, as in the middle of a run, takes an exact repair on the word of the first few held-out samples.
    """
    parts, calibration = installed_parts() if parts is None else parts, None
    if healthy is not None:
        refuse_unrelated(program, healthy)
        calibration = calibrate(healthy, budget, program.device)
        signature = calibration.signature
    if signature is None:
        return Fit(_blind_repair(program, data), [])
    right, symptoms = settled(program, signature)
    resets, comparison = bool(symptoms), LayerComparison.of(right, healthy)
    findings = cache(partial(examine, right, signature))
    probes = _first_probes(right, signature) if comparison else []
    # In bfloat16, rounding can hide in each answer what adds up over a run.
    if comparison and comparison.changes and (comparison.account_for(probes) or findings().healthy):
        # The changed weights are the whole fault, so nothing need be looked for at the input or the output.
        symptoms.append(Symptom("weights", statistics.median(rms(seen.error) for seen in probes)))
        attempts = [[part for part in parts if part.stage == "layers"]]
    else:
        probes = findings().before
        symptoms += symptoms_of(findings(), weights=weights_differ(signature, program))
        attempts = list(_attempts(parts, findings(), comparison))
    repair = _knowing_the_weights(_nothing(program), signature, healthy)
    empty = with_canaries(repair, program, questions_like(probes)) if budget.size else repair
    if calibration and comparison and budget.size:
        left = _room_for_terms(empty, comparison, budget.size)
        calibration = evolve(calibration, budget=evolve(budget, size=left))
    evidence = Evidence(
        program=right,
        signature=signature,
        examine=findings,
        observe=lambda: findings().before,
        comparison=comparison,
        calibration=calibration,
        data=data,
        steps=budget.steps,
        repeat=repeat,
        bias=bias,
    )
    judge = Judge(program, signature, probes)
    too_large: list[Sequence[FittedPart]] = []

    def fits(parts: Sequence[FittedPart]) -> bool:
        if budget.size and _finished_bytes(evolve(empty, parts=list(parts))) > budget.size:
            too_large.append(parts)
            return False
        return True

    winner, scores = _winner(attempts, evidence, judge, fits, resets, quick)
    if winner is not None:
        repair = evolve(repair, setting=Setting.of(right.process), resets=resets, parts=list(winner))
    if scores and judge.runs:
        repair = evolve(repair, psnr=(scores[0].psnr, scores[1].psnr))
    notes = [] if repair.changes else [_NO_WIN if symptoms else _HEALTHY]
    if too_large:
        notes.append(_NO_ROOM)
    if comparison and comparison.unreadable:
        notes.append(f"These layers cannot be read, and are left as they are: {', '.join(comparison.unreadable)}.")
    in_layers = {fitted.part.stage for fitted in repair.parts} == {"layers"}
    for_weights = repair.sees_the_damage and (in_layers or {symptom.kind for symptom in symptoms} == {"weights"})
    repair = evolve(repair, for_weights=for_weights, found=list(map(str, symptoms)), note=" ".join(notes))
    return Fit(with_canaries(repair, program, questions_like(probes)), judge.runs)


def _first_probes(program: Program, signature: Signature) -> list[Observation]:
    lessons = spread_over_run(observe(program, signature, slice(1), ask=False), _CHECKED_TIMES)
    return [seen.answered(program.ask(seen.query)) for seen in (lesson[:_CHECKED_ROWS] for lesson in lessons)]


def _attempts(
    parts: Sequence[RepairPart], findings: Findings, comparison: LayerComparison | None
) -> Iterator[list[RepairPart]]:
    """The lists of parts to try, where changed weights are not the whole fault."""
    if not findings.healthy:
        yield [part for part in parts if part.stage != "layers"]
    if not findings.explained and (findings.affine or findings.input_correction):
        yield from ([part] for part in parts if part.stage == "learned" and part.also_tried_alone)
    if comparison and (comparison.changes or not (findings.explained or findings.remembers)):
        yield list(parts)


def _winner(
    attempts: Sequence[Sequence[RepairPart]],
    evidence: Evidence,
    judge: Judge,
    fits: Callable[[Sequence[FittedPart]], bool],
    resets: bool,
    quick: bool,
) -> tuple[Sequence[FittedPart] | None, tuple[Score, Score] | None]:
    """The best parts that clearly beat doing nothing, if any do, and the scores without and with them."""

    @cache
    def score(parts: tuple[FittedPart, ...]) -> Score:
        if not (parts or resets):
            return judge.unrepaired
        with applied(parts, evidence.program) as repaired:
            return judge.score(repaired)

    fitted = [tuple(parts) for attempt in attempts for parts in _fuller(attempt, evidence, lambda x: score(tuple(x)))]
    candidates, best = [()] * resets + [parts for parts in fitted if parts and fits(parts)], None
    if not candidates:
        return None, None
    if quick and all(fitted.part.stage == "exact" for parts in candidates for fitted in parts):
        with applied(candidates[-1], evidence.program) as repaired:
            if scores := judge.at_a_glance(repaired):
                return candidates[-1], scores
    for parts in candidates:
        if score(parts).beats(judge.unrepaired) and (best is None or score(parts).improves_on(score(best))):
            best = parts
    return best, (judge.unrepaired, judge.unrepaired if best is None else score(best))


def _fuller(parts: Sequence[RepairPart], evidence: Evidence, score: Scorer) -> Iterator[list[FittedPart]]:
    """Fit each part on top of those that were kept before it. Yields ever fuller repairs."""
    chain, program = list[FittedPart](), evidence.program
    with ExitStack() as stack:
        for part in parts:
            if part.stage != "layers" and parts[0].stage == "layers" and not chain:
                return  # without a part in the layers, this attempt is the same as the other one
            if (data := part.fit(evidence)) is None:
                continue
            fitted = FittedPart(part, map_tensors(lambda x: x.detach().cpu(), data))
            if part.stage == "learned":
                yield list(chain)
                if not score([*chain, fitted]).improves_on(score(chain)):
                    continue
            chain.append(fitted)
            program = stack.enter_context(applied([fitted], evidence.program))
            if part.stage == "layers":
                findings = cache(partial(examine, program, evidence.signature))
                evidence = evolve(evidence, examine=findings, observe=partial(_answered, findings))
            else:
                evidence = evolve(evidence, observe=partial(_corrected, fitted, evidence))
            evidence = evolve(evidence, program=program, earlier=(*evidence.earlier, part.name))
    yield chain


def _answered(findings: Callable[[], Findings]) -> list[Observation]:
    return findings().before


def _corrected(fitted: FittedPart, evidence: Evidence) -> list[Observation]:
    """The probes under one more part. The network is asked again only if the part changes or repeats a question."""

    def recalled(unused: list[Observation], query: Query) -> Tensor:
        return unused.pop().answer.clone() if unused and query is unused[0].query else evidence.program.ask(query)

    with closing(Applied([fitted], evidence.program)) as part:
        return [seen.answered(part(partial(recalled, [seen]), seen.query)) for seen in evidence.probes]


def _nothing(program: Program) -> Repair:
    return Repair(
        setting=Setting.of(program.process),
        sketch=Sketch.of(program.module),
        precision=program.precision_now,
        notes=program.notes,
        network_bytes=0 if program.module is None else stored_bytes(program.module),
    )


def _knowing_the_weights(repair: Repair, signature: Signature, healthy: Program | None) -> Repair:
    """Note how the degraded weights differ from the healthy ones, which tells them apart under any adapter."""
    sketch = Sketch.of(healthy.module, repair.sketch.rows) if healthy else signature.sketch
    damaged = damaged_weights(repair.sketch, sketch)
    rows = torch.stack(list(damaged.values())) if damaged else sketch.values[:0]
    parameters = 0 if healthy is None or healthy.module is None else parameter_count(healthy.module)
    return evolve(repair, healthy_sketch=Sketch(list(damaged), rows), network_parameters=parameters)


def _finished_bytes(repair: Repair) -> int:
    """At most the size of its file, once it has its words and its canaries have their repaired answers."""
    return repair.file_bytes + sum(canary.expected.nbytes + _ENTRY_BYTES for canary in repair.canaries) + _TEXT_BYTES


def _room_for_terms(empty: Repair, comparison: LayerComparison, size: int) -> int:
    """What is left of a file's size, after all that a repair holds besides the numbers of its terms."""
    taken = _finished_bytes(empty) + sum(_LAYER_BYTES + 2 * len(name) for name in comparison.changes)
    if size <= taken:
        raise BadInput(f"size is {size:,} bytes, and this repair takes {taken:,} before it has any terms")
    return size - taken


def with_canaries(repair: Repair, program: Program, questions: Sequence[Query]) -> Repair:
    """The repair with new canaries, in the form of these questions, from the degraded `program`."""
    served = program.on(repair.process(program.process))
    with applied(repair.parts, served) as repaired:
        return evolve(repair, canaries=canaries_of(served, questions, repaired if repair.parts else None))


def _blind_repair(program: Program, data: Summary | None) -> Repair:
    repair = _nothing(program)
    if not isinstance(program.process, GaussianProcess):
        return evolve(repair, note="With no signature, nothing can be measured on this process.")
    offsets, limits = blind.blind_offsets(program, data), blind.limits_of(program, data)
    if not any(offsets.values()):
        note = f"With no signature only a fixed error can be seen, and none was found. {limits}"
    elif not blind.is_steady(offsets):
        note = "The output's error changes with time, so it cannot be measured without a signature."
    else:
        note = f"It had no signature to be judged by. {limits}"
        curve = Curve([1.0], torch.tensor([[0.0, offsets[1.0]]]))
        affine = attrs.asdict(Affine(curves=[curve], patterns=torch.zeros(0), axis=1, raw=False))
        parts = [FittedPart(component("part", "affine"), affine)]
        repair = evolve(repair, parts=parts, found=[str(Symptom("fixed", offsets[1.0]))])
    return with_canaries(evolve(repair, note=note.strip()), program, blind_questions(program))
