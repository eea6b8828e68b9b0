"""The parts of a fault, in words. A part is named only if it was measured."""

import math
import statistics
from collections.abc import Iterator, Sequence

from attrs import evolve, frozen

from rcdm.core.signature import rms
from rcdm.diagnosis.affine import Affine
from rcdm.diagnosis.examination import Findings
from rcdm.diagnosis.input_correction import InputCorrection
from rcdm.diagnosis.probing import Observation, is_rounding
from rcdm.diagnosis.statistics import row_rms

WORDS = {
    "fixed": "a fixed error of {size:+.3g} in the output",
    "drift": "an error in the output that changes with time, and reaches {size:+.3g}",
    "cast": "an offset that differs from channel to channel, as in a colour cast, of RMS {size:.3g}",
    "gain": "a gain of {size:.3g} on the output",
    "pattern": "a fixed pattern in the output, of RMS {size:.3g}",
    "input-offset": "an offset of {size:+.3g} on the input",
    "input-scale": "a gain of {size:.3g} on the input",
    "condition-scale": "a gain of {size:.3g} on the condition",
    "prediction-type": "the wrong prediction type: {detail}",
    "schedule": "another noise schedule than the one that the network was trained with",
    "timestep": "a wrong clock: {detail}",
    "channel-order": "channels in the wrong order: {detail}",
    "class-order": "classes in the wrong order: {detail}",
    "noise": "noise that changes from call to call, up to RMS {size:.3g} in the output",
    "condition-noise": "noise that changes from call to call only when there is a condition, up to RMS {size:.3g}",
    "cache": "answers that depend on earlier calls, as with a step or feature cache, off by a typical RMS {size:.3g}",
    "weights": "altered weights or layers, as from quantising or pruning, of typical RMS {size:.3g} in the output",
    "labels": "wrong labels: some samples are made for another class than the one asked for",
    "overflow": "an output that is not finite",
    "unknown": "an error of typical RMS {size:.3g} in the output; I cannot tell what kind",
    "samples": "samples that differ although the probes match, as with a faulty decoder; I cannot tell what kind",
    "changed": "the network is no longer the one that the repair was fitted to: it is off by RMS {size:.3g}",
    "ended": "the fault that the repair was fitted to has ended",
}
_WHOLE_RUN = ("prediction-type", "schedule", "class-order", "labels", "samples", "changed", "ended")
AFFINE = ("fixed", "drift", "cast", "gain", "pattern")
_STEADY = 0.15  # sizes within this share of each other count as one size
_MOST = 2 / 3
_STANDS_OUT = 2.0  # a term must be this many times what is left to be a fault of its own
_NAMES = {"epsilon": "ε", "x0": "x0", "v": "v", "flow": "a flow's velocity"}


@frozen
class Symptom:
    """One part of a fault, from time `times[0]` up to `times[1]`, on one branch or on both.

    One that names a `component` was found by comparing that with the healthy one, and its `detail` says what differs.
    """

    kind: str
    size: float = math.nan
    times: tuple[float, float] = (0.0, 1.0)
    branch: str = "both"
    detail: str = ""
    everywhere: bool = True
    component: str = ""

    def __str__(self) -> str:
        if self.component:
            return f"the {self.component} {self.detail}"
        when = ", at every step" if self.everywhere else f", from t = {self.times[1]:.3g} down to {self.times[0]:.3g}"
        where = "" if self.branch == "both" else f", on the {self.branch} branch only"
        what, _, doubt = WORDS[self.kind].format(size=self.size, detail=self.detail).partition("; ")
        return what + ("" if self.kind in _WHOLE_RUN else when) + where + (f"; {doubt}" if doubt else "")


def misread(made: str, read: str) -> Symptom:
    return Symptom("prediction-type", detail=f"the network predicts {_NAMES[made]}, which is read as {_NAMES[read]}")


def _mixups(fix: InputCorrection, timesteps: int) -> Iterator[Symptom]:
    if fix.misread:
        yield misread(*fix.misread)
    if fix.shift:
        yield Symptom("input-offset", fix.shift)
    if fix.scale != 1:
        yield Symptom("input-scale", fix.scale)
    if fix.strength != 1:
        yield Symptom("condition-scale", 1 / fix.strength, branch="conditional")
    if fix.channels_in or fix.channels_out:
        sides = {"the input": fix.channels_in, "the output": fix.channels_out}
        detail = ", and ".join(f"{side} needs the order {list(order)}" for side, order in sides.items() if order)
        yield Symptom("channel-order", detail=detail)
    if fix.schedule:
        yield Symptom("schedule")
    elif fix.clock != (1.0, 0.0):
        scale, offset = 1 / fix.clock[0], -fix.clock[1] / fix.clock[0]
        told = f"{offset * timesteps:+.3g} timesteps off" if scale == 1 else f"{scale:.4g}·t {offset:+.3g}"
        yield Symptom("timestep", offset if scale == 1 else scale, detail=f"the network is told a time that is {told}")
    if fix.classes:
        moved = [f"{given} as {label}" for label, given in enumerate(fix.classes) if given != label]
        yield Symptom("class-order", detail="it draws class " + ", ".join(moved[:4]) + ", …" * (len(moved) > 4))


def _part(kind: str, sizes: dict[float, float], times: Sequence[float]) -> Symptom:
    values = list(sizes.values())
    size = max(values, key=abs) if kind in ("drift", "noise", "condition-noise") else statistics.median(values)
    whole = min(sizes) <= sorted(times)[min(2, len(times) - 1)] and max(sizes) == max(times)
    return Symptom(kind, size, (min(sizes), max(sizes)), everywhere=whole)


def _is_steady(sizes: Sequence[float]) -> bool:
    middle = statistics.median(sizes)
    return sum(abs(size - middle) <= _STEADY * abs(middle) for size in sizes) >= _MOST * len(sizes)


def _affine_parts(affine: Affine, curve: int, after: Sequence[Observation], corrected: bool) -> Iterator[Symptom]:
    """The terms that stand above what is left. Under a rough fault they must be steady too, or they are by-products."""
    sizes: dict[str, dict[float, float]] = {kind: {} for kind in ("fixed", "cast", "gain", "pattern")}
    rough = set()
    for seen in {seen.query.t: seen for seen in after}.values():
        process, x, t = seen.query.process, seen.query.x, seen.query.t
        terms, error, healthy = affine.terms(t, x.device)[curve], seen.error, seen.healthy
        if affine.raw:
            healthy = process.output(seen.healthy, x, t)
            error = process.output(seen.answer, x, t) - healthy
        left = float(row_rms(error).quantile(0.25))
        rounding = seen.rounding * left / (float(row_rms(seen.error).quantile(0.25)) or math.inf)
        rough |= {t} if left > rounding else set()
        least = max(_STANDS_OUT * left, rounding / 2)
        pattern = 0.0 if terms.pattern is None else rms(terms.pattern)
        cast = rms(terms.offsets - terms.delta)
        # A random pattern has small means of its own.
        measured = {"fixed": (terms.delta, abs(terms.delta) - pattern / 8), "cast": (cast, cast - pattern / 8)}
        measured |= {"gain": (terms.gain, abs(terms.gain - 1) * rms(healthy)), "pattern": (pattern, pattern)}
        for kind, (size, effect) in measured.items():
            if effect > least:
                sizes[kind][t] = size
    times = sorted({seen.query.t for seen in after})
    for kind, found in sizes.items():
        steady = bool(found) and _is_steady([size - (kind == "gain") for size in found.values()])
        # A mix-up is undone to within a hair, which shows only at the noisiest times.
        if corrected and len(found) < len(times) / 4:
            continue
        if found and (not rough or (steady and len(found) >= _MOST * max(len(rough), len(times) / 2))):
            yield _part("drift" if kind == "fixed" and not steady else kind, found, times)


def _rest(findings: Findings, given: bool, after: Sequence[Observation], weights: bool) -> Iterator[Symptom]:
    """What is left on one branch once every exact part is undone."""
    times = sorted({seen.query.t for seen in after})
    if broken := {seen.query.t: math.inf for seen in after if not seen.answer.isfinite().all()}:
        yield _part("overflow", broken, times)
    finite = [seen for seen in after if seen.query.t not in broken]
    left = {seen.query.t: rms(seen.error) for seen in finite if not is_rounding(seen.error, seen.rounding)}
    noise = findings.noise[not given]
    # Noise is named if it is a good part of the error, and is the whole story if it is about all of it.
    shares = [size / left[t] for t, size in noise.items() if t in left]
    share = statistics.median(shares) if shares else 0.0
    if share > 1 / 3:
        yield evolve(_part("noise", left, times), size=max(noise.values()))
    if left and share < 0.6:
        before = {seen.query.t: rms(seen.error) for seen in findings.before if seen.query.t in left}
        yield _part("cache" if findings.remembers else "weights" if weights else "unknown", before, times)


def _alike(a: Symptom, b: Symptom, findings: Findings) -> bool:
    """Whether the two branches show one fault. A rough one always differs somewhat between them."""
    if a.kind in AFFINE and not (findings.affine and len(findings.affine.curves) > 1):
        return True
    sizes = [abs(x.size - (x.kind == "gain")) for x in (a, b)]
    if a.kind not in AFFINE:
        return a.kind != "noise" or max(sizes) <= _STANDS_OUT * min(sizes)
    overlap = min(a.times[1], b.times[1]) - max(a.times[0], b.times[0])
    return abs(a.size - b.size) <= _STEADY * max(sizes) and overlap >= (1 - _STEADY) * max(map(_extent, (a, b)))


def _extent(symptom: Symptom) -> float:
    return symptom.times[1] - symptom.times[0]


def symptoms_of(findings: Findings, weights: bool = False) -> list[Symptom]:
    """`weights` says that the weights were seen to differ."""
    if findings.input_correction and not (
        findings.mostly_exact or weights or any(findings.noise) or findings.wrong_labels
    ):
        # Changing a setting helps, but leaves much that nothing accounts for, so it is no more than a guess.
        findings = Findings(before=findings.before, after=findings.before)
    branches: dict[str, dict[str, Symptom]] = {}
    for name, given in (("conditional", True), ("unconditional", False)):
        own = [seen[seen.given == given] for seen in findings.after if (seen.given == given).any()]
        if own:
            parts = list(_rest(findings, given, own, weights))
            if findings.affine:
                parts[:0] = _affine_parts(findings.affine, 0 if given else -1, own, bool(findings.input_correction))
            branches[name] = {part.kind: part for part in parts}
    if findings.wrong_labels:
        branches["conditional"] = {k: x for k, x in branches["conditional"].items() if k != "unknown"}
        branches["conditional"]["labels"] = Symptom("labels")
    found = (
        list(_mixups(findings.input_correction, findings.before[0].query.process.timesteps))
        if findings.input_correction
        else []
    )
    for kind in dict.fromkeys(kind for parts in branches.values() for kind in parts):
        hit = [name for name, parts in branches.items() if kind in parts]
        each = [evolve(branches[name][kind], branch=name) for name in hit]
        if len(hit) == len(branches) and _alike(each[0], each[-1], findings):
            found.append(evolve(max(each, key=_extent), branch="both"))
        else:
            found += [
                evolve(x, kind="condition-noise") if (kind, hit) == ("noise", ["conditional"]) else x for x in each
            ]
    if not found and not findings.healthy:
        sizes = {seen.query.t: rms(seen.error) for seen in findings.before if not seen.matches}
        found.append(_part("weights" if weights else "unknown", sizes, [seen.query.t for seen in findings.before]))
    return found
