import numpy as np
import pytest
import torch
from attrs import evolve, frozen
from diffusers.guiders.adaptive_projected_guidance import MomentumBuffer, normalized_guidance
from diffusers.guiders.guider_utils import rescale_noise_cfg
from helpers import control, fault, psnr, query

import rcdm
from rcdm.registry import get_sampler

AFFINE = [
    [fault("fixed", delta=-0.07)],
    [fault("pattern", std=0.2)],
    [fault("drift", amplitude=0.2, phase=1)],
    [fault("gain", factor=0.85)],
    [fault("input-offset", delta=-0.2)],
    [fault("fixed", delta=0.2, window=[0.33, 0.71])],
    [fault("input-offset", delta=0.4), fault("gain", factor=1.2), fault("pattern"), fault("drift")],
]


def closeness(model, errors, controller, count=10, steps=20, rule=None):
    sampler = get_sampler("ddim", steps=steps)
    clean = rcdm.sample(model, count, sampler=sampler, controller=rule)
    return psnr(clean.samples, rcdm.sample(model, count, sampler=sampler, error=errors, controller=controller).samples)


@pytest.mark.slow
def test_the_papers_effect(tmp_path):
    cells = rcdm.run("quickstart", tmp_path / "out")["cells"]
    for name, low, high in (("constant", 0, 0.4), ("rcdm", 0.85, 1), ("auto", 0.95, 1)):
        scores = [cell["metrics"]["accuracy"] for cell in cells[:6] if cell["config"]["controller"]["name"] == name]
        assert len(scores) == 2
        assert all(low < score <= high for score in scores), (name, scores)
    unrepaired, auto, inside = (cell["metrics"]["psnr"] for cell in cells[6:])
    assert unrepaired + 2 < auto < inside - 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["observer", "auto"])
@pytest.mark.parametrize("delta", [0.03, -0.3, 3])
def test_a_fixed_error_is_estimated_and_cancelled(mnist, name, delta):
    made = rcdm.sample(mnist, 10, error=fault("fixed", delta=delta), controller=control(name))
    assert np.abs(made.delta - delta).max() <= max(0.002, 0.02 * abs(delta))
    assert made.evaluations == 200
    assert psnr(made.samples, rcdm.sample(mnist, 10).samples) > 40


@pytest.mark.slow
@pytest.mark.parametrize("steps", [20, 13])
@pytest.mark.parametrize("errors", AFFINE, ids=lambda errors: "+".join(error.label for error in errors))
def test_auto_undoes_affine_faults_at_any_step_count(mnist, errors, steps):
    assert closeness(mnist, errors, control("auto"), steps=steps) > 35 > closeness(mnist, errors, None, steps=steps)


@pytest.mark.parametrize("name", ["observer", "auto", "calibrated", "pid"])
def test_a_healthy_network_is_left_alone(mnist, name):
    assert closeness(mnist, [], control(name)) > 45


@pytest.mark.slow
@pytest.mark.parametrize("error", [fault("random", std=0.15), fault("quantize", bits=4)], ids=lambda error: error.name)
def test_the_learned_corrector_gains_by_its_training(mnist, error):
    """One step leaves the corrector's network untrained, and so measures all the rest."""
    untrained, trained = (closeness(mnist, error, control("calibrated", learn=steps), 60) for steps in (1, 100))
    assert trained > untrained + 0.3 > closeness(mnist, error, None, 60) + 1


def test_auto_does_nothing_about_wrong_labels(mnist):
    error = fault("label-flip", rate=0.5)
    assert np.array_equal(*(rcdm.sample(mnist, 10, error=error, controller=c).samples for c in (control("auto"), None)))


def test_auto_without_a_signature_observes_only_a_steady_error(mnist):
    blind = evolve(mnist, signature=None)
    assert closeness(blind, fault("fixed"), control("auto")) > 40
    assert closeness(blind, fault("drift"), control("auto")) == closeness(blind, fault("drift"), None)
    with pytest.raises(rcdm.BadInput, match="needs a signature"):
        rcdm.sample(blind, 1, controller=control("calibrated"))


@pytest.mark.parametrize("name", ["observer", "calibrated", "auto"])
@pytest.mark.parametrize("branch", ["both", "unconditional"])
def test_correctors_compose_with_guidance(mnist, name, branch):
    rule = control("guidance-interval", w=2, window=[0.3, 1])
    assert closeness(mnist, fault("fixed", branch=branch), control(name, guidance=rule), rule=rule) > 35


def test_rcdm_is_told_or_estimates_delta(oracle):
    error = fault("fixed", delta=-0.3)
    for options, w in (({}, 49.95), ({"delta": "estimate"}, 49.95), ({"delta": 3}, 504.05), ({"n": 1}, 0)):
        assert rcdm.sample(oracle, 4, error=error, controller=control("rcdm", **options)).w == pytest.approx(
            w, rel=0.01
        )


def test_pid_answers_each_sample_within_its_limits(mnist):
    def weights(delta, **options):
        return rcdm.sample(mnist, 10, error=fault("fixed", delta=delta), controller=control("pid", **options)).w

    small, large, capped = weights(0.03), weights(0.3), weights(3, limits=[1, 7])
    assert 0 < small.mean() < large.mean()
    assert large.std(0).max() > 0
    assert 1 <= capped.min() <= capped.max() == 7


def test_a_controller_is_told_only_what_it_declares(oracle):
    @frozen
    class Curious(rcdm.GuidanceController):
        def control(self, network, query, state):
            return rcdm.Decision(network(query))

    briefing = rcdm.Generation(oracle, error=fault("fixed"), controller=Curious()).briefing
    assert (briefing.fault_size, briefing.data, briefing.signature, briefing.process.summary) == (None,) * 4
    told = {
        name: rcdm.Generation(oracle, error=fault("fixed"), controller=control(name)).briefing.known
        for name in ("rcdm", "pid", "observer", "auto")
    }
    assert told == {"rcdm": ["fault size"], "pid": [], "observer": ["data"], "auto": ["data", "signature"]}


@pytest.mark.parametrize(
    ("controller", "errors"),
    [
        (control("ptqd"), [fault("gain"), fault("drift")]),
        (control("dpm-calibration"), [fault("drift"), fault("pattern")]),
        (control("epsilon-scaling", factor=1.1), [fault("gain")]),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_published_correctors_cancel_the_faults_they_model(oracle, controller, errors):
    assert closeness(oracle, errors, controller, 40) > closeness(oracle, errors, None, 40) + 10


def test_published_guidance_agrees_with_diffusers(mnist):
    asked, network, process = query(mnist), mnist.network(), mnist.process
    v = [process.output(branch, asked.x, 0.5) for branch in rcdm.branches(network, asked)]
    rescaled = control("cfg-rescale", w=4).control(network, asked, None).prediction
    torch.testing.assert_close(
        process.output(rescaled, asked.x, 0.5), rescale_noise_cfg(rcdm.mix(*v, 4), v[0], 0.7), atol=1e-4, rtol=0
    )

    x0, buffer, state = (
        [process.to_x0(b, asked.x, 0.5) for b in rcdm.branches(network, asked)],
        MomentumBuffer(-0.5),
        None,
    )
    for _ in range(2):
        decision = control("apg", w=4, eta=0.2).control(network, asked, state)
        theirs, state = normalized_guidance(*x0, 4, buffer, 0.2, 5.0, use_original_formulation=True), decision.state
        torch.testing.assert_close(process.to_x0(decision.prediction, asked.x, 0.5), theirs, atol=1e-3, rtol=0)


def test_guidance_interval_guides_only_inside_its_window(oracle):
    made = rcdm.sample(oracle, 1, controller=control("guidance-interval", w=3, window=[0.5, 0.6]))
    assert (made.w.sum(), made.evaluations) == (9, 23)
