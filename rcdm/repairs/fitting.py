"""Fitting a repair: one fit for `rcdm repair`, for the controllers, and for pipelines."""

import statistics
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from attrs import evolve
from torch import Tensor

from rcdm.base.exceptions import BadInput
from rcdm.calibration.budget import Budget
from rcdm.calibration.trajectories import calibrate
from rcdm.core.data import Summary
from rcdm.core.process.base import Process
from rcdm.core.process.gaussian import GaussianProcess
from rcdm.core.program import Program
from rcdm.core.setting import Setting, same_schedule
from rcdm.core.signature import Signature, rms
from rcdm.core.sketch import Sketch
from rcdm.core.weights import is_plain
from rcdm.diagnosis import blind
from rcdm.diagnosis.affine import Affine
from rcdm.diagnosis.curve import Curve
from rcdm.diagnosis.examination import Findings, examine
from rcdm.diagnosis.input_correction import InputCorrection
from rcdm.diagnosis.layers import LayerComparison
from rcdm.diagnosis.probing import Observation, observe, roundoff, spread_over_time
from rcdm.diagnosis.symptoms import Symptom, misread, symptoms_of
from rcdm.repairs.cache_extrapolation import fit_extrapolation
from rcdm.repairs.inside_fit import fit_inside
from rcdm.repairs.judging import judged
from rcdm.repairs.refiner_fit import fit_refiner
from rcdm.repairs.repair import Repair, each_tensor
from rcdm.serving.canaries import canaries_of, noise_canaries
from rcdm.serving.service import repaired

LEARNING_STEPS = 300
_LAST_REPEAT = 0.65  # at noisier times the data's own statistics outweigh a second call
_EMPHASIS = 1.25  # a stronger condition stands further above the noise on it
_CHECKED_TIMES = 4
_HALF_RANGE = (1e-4, 1e4)
_NO_WIN = "No correction brought the held-out samples nearer to the healthy ones, so the repair changes nothing."


def settled(program: Program, signature: Signature) -> tuple[Program, list[Symptom]]:
    """The program on the signature's own process, and what was wrong with the one that it had."""
    signature.check(program.process, program.module)
    given, right = program.process, signature.setting.restored(program.process)
    return (program, []) if right is given else (program.on(right), list(_wrong_settings(given, right)))


def _wrong_settings(given: Process, right: Process) -> Iterator[Symptom]:
    if not (isinstance(given, GaussianProcess) and isinstance(right, GaussianProcess)):
        yield Symptom("schedule")
        return
    if given.target != right.target:
        yield misread(right.target, given.target)
    if not same_schedule(given, right):
        yield Symptom("schedule")


@torch.inference_mode(False)
@torch.no_grad()
def fit_repair(
    program: Program,
    signature: Signature | None,
    healthy: Program | None = None,
    *,
    data: Summary | None = None,
    steps: int | None = None,
    repeat: bool = False,
    samples: int | None = None,
    size: int | str | None = None,
    memory: int | str | None = None,
) -> Repair:
    """Fit a repair, and keep it only if it wins on held-out samples.

    With the `healthy` network at hand, it is recorded afresh and the repair may work inside the degraded one. With
    neither that nor a signature, only a fixed error can be measured. `steps` are gradient steps, and `repeat` allows
    a second call against noise.
    """
    calibration = None
    if healthy is not None:
        refuse_unrelated(program, healthy)
        calibration = calibrate(healthy, Budget.of(samples, size, memory, steps))
        signature = calibration.signature
    if signature is None:
        return _blind_repair(program, data)
    right, symptoms = settled(program, signature)
    nothing = _nothing(program)
    base = evolve(nothing, setting=Setting.of(right.process), resets=bool(symptoms))
    candidates, comparison = [base], LayerComparison.of(right, healthy)
    lessons = observe(right, signature, ask=False) if comparison else []
    probes = [
        seen.answered(right.ask(seen.query)) for seen in (x[:2] for x in spread_over_time(lessons, _CHECKED_TIMES))
    ]
    if comparison and comparison.account_for(probes):
        # The changed weights are the whole fault, so nothing need be looked for at the input or the output.
        symptoms.append(Symptom("weights", statistics.median(rms(seen.error) for seen in probes)))
    else:
        findings = examine(right, signature)
        probes = findings.before
        symptoms += symptoms_of(findings, weights=weights_differ(signature, program))
        learning = LEARNING_STEPS if steps is None or healthy else steps
        candidates += [] if findings.healthy else _at_both_ends(right, findings, base, data, learning, repeat)
        comparison = None if findings.explained or findings.remembers else comparison
    if comparison and calibration and (inside := fit_inside(comparison, calibration)):
        stored = evolve(each_tensor(Tensor.cpu, inside), patches=each_tensor(_halved, inside.patches))
        within, more_is_wrong = evolve(base, inside=stored), len(candidates) > 1
        candidates.append(_around(within, right, signature) if more_is_wrong else within)
    candidates = [candidate for candidate in candidates if candidate.changes]
    winner = judged(program, signature, candidates, probes, nothing) if candidates else nothing
    note = "" if winner.changes else _NO_WIN if symptoms else "The network is healthy, so the repair changes nothing."
    served = program.on(winner.process(program.process))
    # The probes of a format 1 signature are noised training samples, which a repair must not pass on.
    watched = noise_canaries(served) if signature.knots else canaries_of(served, probes)
    return evolve(winner, canaries=watched, found=list(map(str, symptoms)), note=note)


def refuse_unrelated(program: Program, healthy: Program) -> None:
    Setting.of(healthy.process).check(program.process, "the healthy model", any_shape=program.kind != "loop")
    if Sketch.of(healthy.module).is_foreign(program.module):
        raise BadInput("the healthy model is another network: the two have no weights in common")


def _around(repair: Repair, program: Program, signature: Signature) -> Repair:
    """Add what is still wrong at the input and the output, once the layers are repaired."""
    with repaired(program, repair) as fixed:
        findings = examine(fixed, signature)
    return evolve(repair, input_correction=findings.input_correction, affine=findings.affine)


def weights_differ(signature: Signature, program: Program) -> bool:
    return signature.sketch.first_change(program.module, roundoff(signature.precision, program.precision)) is not None


def _nothing(program: Program) -> Repair:
    weights = [] if program.module is None else list(program.module.parameters())
    return Repair(
        setting=Setting.of(program.process),
        sketch=Sketch.of(program.module),
        precision=program.precision,
        notes=program.notes,
        network_bytes=sum(map(_bytes, weights)),
        network_parameters=sum(weight.numel() for weight in weights),
    )


def _bytes(weight: Tensor) -> int:
    """A packed weight is as large as the tensors inside it."""
    if is_plain(weight) or not hasattr(weight, "__tensor_flatten__"):
        return weight.nbytes
    return sum(_bytes(getattr(weight, name)) for name in weight.__tensor_flatten__()[0])


def _first_run(observations: Sequence[Observation]) -> Sequence[Observation]:
    rises = (i for i in range(1, len(observations)) if observations[i].query.t > observations[i - 1].query.t)
    return observations[: next(rises, None)]


def _halved(x: Tensor) -> Tensor:
    return (x.half() if x.numel() and _HALF_RANGE[0] < x.abs().max() < _HALF_RANGE[1] else x).cpu()


def _at_both_ends(
    program: Program, findings: Findings, base: Repair, data: Summary | None, steps: int, repeat: bool
) -> Iterator[Repair]:
    """Ever fuller repairs at the input and the output."""
    if findings.remembers:
        yield evolve(base, affine=findings.affine, catch_up=fit_extrapolation(_first_run(findings.after)))
        return
    exact = evolve(base, input_correction=findings.input_correction, affine=findings.affine)
    yield exact
    if findings.explained or findings.wrong_labels or not steps:
        return
    noisy, fuller = any(findings.noise), exact
    if noisy and repeat:
        fuller = evolve(fuller, repeat_below=_LAST_REPEAT)
    if findings.noise[0] and not findings.noise[1] and any(not seen.given.all() for seen in findings.before):
        fuller = evolve(
            fuller, input_correction=evolve(fuller.input_correction or InputCorrection(), strength=_EMPHASIS)
        )
    refiner = fit_refiner(findings.after, data, steps, partial(fuller.apply, program.ask) if noisy else None)
    if refiner or fuller is not exact:
        yield evolve(fuller, refiner=each_tensor(Tensor.cpu, refiner))


def _blind_repair(program: Program, data: Summary | None) -> Repair:
    nothing, process = _nothing(program), program.process
    if not isinstance(process, GaussianProcess):
        return evolve(nothing, note="With no signature, nothing can be measured on this process.")
    offsets, limits = blind.blind_offsets(program, data), blind.limits_of(program, data)
    repair = evolve(nothing, canaries=noise_canaries(program))
    if not any(offsets.values()):
        note = f"With no signature only a fixed error can be seen, and none was found. {limits}"
    elif not blind.is_steady(offsets):
        note = "The output's error changes with time, so it cannot be measured without a signature."
    else:
        curve, note = (
            Curve([1.0], torch.tensor([[0.0, offsets[1.0]]])),
            f"It had no signature to be judged by. {limits}",
        )
        affine = Affine(curves=[curve], patterns=torch.zeros(0), axis=1, raw=False)
        repair = evolve(repair, affine=affine, found=[str(Symptom("fixed", offsets[1.0]))])
    return evolve(repair, note=note.strip())
