"""Undoing a fault that a signature has identified."""

from functools import cache
from typing import ClassVar

import torch
from attrs import evolve, frozen
from torch import Tensor

from rcdm import BadInput, Briefing, Corrector, Knowledge, Model, Network, Probes, Query, option, rms
from rcdm.identify import EXPLAINED, Affine, Finding, identify
from rcdm_plugins.controllers.learned import Refiner, learn

_LAST_REPEAT = 0.75
"""At noisier times the data's own statistics outweigh a second call. Skipping them also pays for the calibration."""


def require_signature(model: Model) -> None:
    if model.signature is None:
        raise BadInput(
            "it needs a signature of the healthy network: make one with `rcdm signature`, and give its path as "
            "predictor.signature"
        )


@frozen(eq=False)
class Fix:
    """The correction at one time: shift the input, average `calls` answers, undo an affine fault, then refine."""

    fault: Affine = Affine()
    calls: int = 1
    refiner: Refiner | None = None

    def ask(self, network: Network, query: Query) -> Tensor:
        first = self.fault.ask(network, query)
        return first if self.calls == 1 else first.lerp(self.fault.ask(network, query), 0.5)

    def finish(self, answer: Tensor, query: Query) -> Tensor:
        prediction = self.fault.undo(answer)
        return self.refiner(prediction, query) if self.refiner else prediction


class Plan:
    """The fix for each branch at any time. Those between knots are settled when they are first needed."""

    def __init__(self, network: Network, briefing: Briefing, options: "Calibrated") -> None:
        assert briefing.signature is not None
        self.network, self.process, self.signature = network, briefing.process, briefing.signature
        findings = identify(network, self.process, self.signature, both=options.guides)
        self.wrong_labels = findings.wrong_labels
        self.knots = self._at_knots(findings.conditional, briefing, options)
        self.others = findings.unconditional if options.guides and not self.wrong_labels else []
        self.at = cache(self._settle)
        # Reading a number off a GPU is left out of the step loop by settling everything now.
        self.deltas = {t: self.at(t)[0].fault.delta for t in briefing.times}

    def _at_knots(self, findings: list[Finding], briefing: Briefing, options: "Calibrated") -> list[Fix]:
        fixes, rough = [Fix(finding.fault) for finding in findings], {}
        for knot, finding in enumerate(findings):
            if not finding.explained:
                noisy = options.repeat and finding.t <= _LAST_REPEAT and finding.noise > finding.after / 2
                fixes[knot] = evolve(fixes[knot], calls=1 + noisy)
                rough[knot] = self.signature.probes(self.process, knot)

        def answer(knot: int, query: Query) -> Tensor:
            return fixes[knot].fault.undo(fixes[knot].ask(self.network, query))

        # The last quarter of the probes is spare: it takes no part in learning, and judges what is kept.
        lessons = {knot: probes[: len(probes) * 3 // 4] for knot, probes in rough.items()}
        refiners = learn(answer, lessons, briefing, options.learn) if options.learn and lessons else {}
        for knot, probes in rough.items():
            affine = fixes[knot]
            choices = [Fix(calls=affine.calls), affine, *(evolve(affine, refiner=r) for r in refiners.get(knot, ()))]
            fixes[knot] = self._best(choices, probes[len(lessons[knot]) :], margin=0.99)
        return fixes

    def _best(self, choices: list[Fix], probes: Probes, margin: float) -> Fix:
        """Each choice replaces those before it only if it brings the error below `margin` times theirs."""
        answers = {key: fix.ask(self.network, probes.query) for key, fix in {_asking(c): c for c in choices}.items()}
        best, least = choices[0], torch.inf
        for fix in choices:
            error = rms(fix.finish(answers[_asking(fix)], probes.query) - probes.healthy)
            if error < margin * least:
                best, least = fix, error
        return best

    def _settle(self, t: float) -> tuple[Fix, Fix]:
        times = self.signature.times
        on_knot = t in times
        conditional = self.knots[times.index(t)] if on_knot else self._between(self.knots, t, not self.wrong_labels)
        if not self.others:
            return conditional, conditional
        fixes = [Fix(finding.fault) for finding in self.others]
        own = fixes[times.index(t)] if on_knot else self._between(fixes, t, False)
        # Guidance multiplies any difference between the two fixes by w, so the same one is preferred for both.
        own = Fix(evolve(own.fault, shift=conditional.fault.shift), conditional.calls)
        return conditional, self._best([conditional, own], self.signature.between(self.process, t, False), margin=0.7)

    def _between(self, fixes: list[Fix], t: float, conditional: bool) -> Fix:
        """Blend the neighbouring knots, unless the anchors show that the fault starts, stops or bends between them."""
        times, probes = self.signature.times, self.signature.between(self.process, t, conditional)
        after = sum(knot > t for knot in times)
        above, below = max(after - 1, 0), min(after, len(times) - 1)
        weight = (times[above] - t) / (times[above] - times[below]) if above != below else 0.0
        upper, lower = fixes[above], fixes[below]
        blend = evolve(upper if weight < 0.5 else lower, fault=upper.fault.towards(lower.fault, weight))
        answer = blend.fault.ask(self.network, probes.query)
        if (
            abs(upper.fault.delta - lower.fault.delta) > EXPLAINED * probes.scale / 4
            and not self.process.space.vocabulary
        ):
            bend = (blend.fault.undo(answer) - probes.healthy).mean() * blend.fault.gain
            blend = evolve(blend, fault=evolve(blend.fault, offset=blend.fault.offset + bend))
        if rms(blend.fault.undo(answer) - probes.healthy) < 0.25 * probes.scale and _alike(
            upper.fault, lower.fault, probes
        ):
            return blend
        direct = evolve(blend, fault=Affine.fit(answer, probes, blend.fault.shift))
        return self._best([blend, upper, lower, direct], probes, margin=0.6)


def _asking(fix: Fix) -> tuple[float, int]:
    return fix.fault.shift, fix.calls


def _alike(a: Affine, b: Affine, probes: Probes) -> bool:
    return a.shift == b.shift and rms(a.undo(probes.healthy) - b.undo(probes.healthy)) < EXPLAINED * probes.scale


@frozen(kw_only=True)
class Calibrated(Corrector):
    """Compares the network with its healthy signature, and undoes what it finds at the input and the output.

    An input offset, a gain, an offset and a pattern are undone exactly. For the rest it learns a small corrector.
    """

    uses: ClassVar[frozenset[Knowledge]] = frozenset({"signature", "data"})

    learn: int = option(300, "Training steps of the learned corrector; 0 for none.", least=0, most=1_000_000)
    repeat: bool = option(False, "Average two calls at the steps where the fault changes from call to call.")

    def check(self, model: Model) -> None:
        require_signature(model)
        super().check(model)

    def calibrate(self, network: Network, briefing: Briefing) -> Plan:
        return Plan(network, briefing, self)

    def repair(self, network: Network, query: Query, plan: Plan) -> tuple[Tensor, Plan]:
        conditional, unconditional = plan.at(query.t)
        answer = conditional.ask(network, query)
        prediction = conditional.finish(answer, query)
        if unconditional is not conditional:
            prediction = torch.where(query.conditional(answer), prediction, unconditional.finish(answer, query))
        return prediction, plan

    def delta(self, query: Query, plan: Plan) -> float | None:
        return plan.deltas.get(query.t)
