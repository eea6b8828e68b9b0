"""Each published controller, against diffusers' guider or against its equations written out another way."""

import functools
import math
from itertools import pairwise

import attrs
import pytest
import torch
from attrs import evolve
from diffusers.guiders import AutoGuidance, ClassifierFreeZeroStarGuidance
from helpers import Custom, control, fault, final, mixture, psnr, query
from scipy.optimize import minimize_scalar
from tiny_pipelines import add_bias, build, made

import rcdm
from rcdm import pipelines, testing
from rcdm.registry import get_process, get_sampler

RULES = ["guidance-interval", "cfg-rescale", "apg", "cfg++", "cfg-zero-star", "feedback-guidance", "smc-cfg"]
CORRECTORS = ["ptqd", "tac", "iec", "epsilon-scaling"]
OURS = ["constant", "rcdm", "pid"]


def prompted_flow():
    """The mixture's exact velocity on a straight path, called with a tree of tensors in place of classes."""
    process = get_process("gaussian", schedule="rectified-flow", target="flow", time="continuous", shift=2)
    exact = mixture(process)

    def velocity(module, x, t, y):
        return (x - module(x / torch.hypot(t, 1 - t).view(-1, 1, 1, 1), t, y.tree["prompt"])) / t.view(-1, 1, 1, 1)

    inner = evolve(exact.process, target="flow")
    denoiser = type(exact.module)(exact.predictor.means, 0.1, inner)
    model = rcdm.Model.wrap(denoiser, velocity, process, (1, 8, 8), exact.space.classes, bounds=None)
    prompts = rcdm.Condition({"prompt": torch.eye(4)}, {"prompt": torch.zeros(4, 4)}, torch.ones(4, dtype=torch.bool))
    model = evolve(model, conditions=prompts)
    return evolve(model, signature=rcdm.record_signature(model, 8))


@pytest.fixture(scope="module")
def flow():
    return prompted_flow()


def start_and_classes(model, count=6):
    return next(rcdm.Generation(model).steps(range(count))).x_t, model.condition(torch.arange(count) % 4)


def both_branches(model, x, t, y):
    return rcdm.branches(model.network(), rcdm.Query(model.process, x, t, y))


@pytest.mark.parametrize("name", [*RULES, *CORRECTORS, *OURS, "autoguidance"])
def test_it_keeps_the_contract_on_prompts_and_a_flow_network(flow, name):
    testing.check(control(name), flow)


@pytest.mark.parametrize("name", [*RULES, *CORRECTORS, *OURS, "autoguidance"])
def test_every_end_of_a_search_range_is_a_setting_that_runs(oracle, name):
    fields = [field for field in attrs.fields(type(control(name))) if field.metadata.get("search")]
    assert fields or name == "ptqd"
    for end in (0, 1):
        ends = {field.name: field.metadata["search"][end] for field in fields}
        ends = {key: [value, value] if key == "window" else value for key, value in ends.items()}
        assert final(oracle, 2, sampler=get_sampler("ddim", steps=4), controller=control(name, **ends)).isfinite().all()


@pytest.mark.parametrize("name", [*RULES[1:], *CORRECTORS, "pid"])
def test_tokens_are_refused(name):
    model = rcdm.Model(torch.nn.Identity(), get_process("mask").on(testing.SPACES[1]), guidable=True)
    with pytest.raises(rcdm.BadInput, match="process 'mask'"):
        rcdm.Generation(model, controller=control(name))


def test_cfg_plus_plus_steps_with_the_unconditional_noise():
    model = mixture(get_process("gaussian", clip=False))
    x, y = start_and_classes(model)
    for t, s in pairwise(model.process.grid(20)):
        (alpha, sigma), (next_alpha, next_sigma) = model.process.scales(t), model.process.scales(s)
        conditional, unconditional = both_branches(model, x, t, y)
        x0 = (x - sigma * unconditional.lerp(conditional, 0.7)) / alpha
        x = next_alpha * x0 + next_sigma * unconditional
    torch.testing.assert_close(final(model, 6, controller=control("cfg++", scale=0.7)), x, atol=2e-3, rtol=0)


@pytest.mark.parametrize("subject", ["mnist", "flow"])
def test_cfg_zero_star_agrees_with_diffusers(subject, request):
    model = request.getfixturevalue(subject)
    asked = query(model).given(model.condition(torch.arange(8) % 4))
    outputs = [model.process.output(branch, asked.x, 0.5) for branch in rcdm.branches(model.network(), asked)]
    guider, state = ClassifierFreeZeroStarGuidance(guidance_scale=4, zero_init_steps=2), None
    for step in range(3):
        guider.set_state(step, 3, torch.tensor(500))
        decision = control("cfg-zero-star", w=3, zero_steps=2).control(model.network(), asked, state)
        ours, state = model.process.output(decision.prediction, asked.x, 0.5), decision.state
        torch.testing.assert_close(ours, guider.forward(*outputs).pred, atol=1e-4, rtol=0)


def test_autoguidance_agrees_with_diffusers_given_the_same_weak_network(mnist, tmp_path):
    weak = evolve(mnist, module=fault("quantize").weights(mnist.module))
    rcdm.save(weak, tmp_path / "weak.safetensors")
    controller = control("autoguidance", w=1.5, weak=str(tmp_path / "weak.safetensors"))
    step = next(rcdm.Generation(mnist, controller=controller).steps(range(4)))
    asked = rcdm.Query(mnist.process, step.x_t, 1.0, mnist.condition(torch.arange(4)))
    guider = AutoGuidance(guidance_scale=2.5, auto_guidance_layers=[0], dropout=0.1)
    theirs = guider.forward(mnist.network()(asked), rcdm.load(tmp_path / "weak.safetensors").network()(asked)).pred
    torch.testing.assert_close(step.decision.prediction, theirs, atol=1e-5, rtol=0)
    with pytest.raises(rcdm.BadInput, match="other data or another process"):
        rcdm.Generation(mnist, controller=control("autoguidance", weak="builtin:cifar10-unet"))


def test_autoguidance_needs_no_unconditional_branch_and_passes_a_fault_on_once(mnist):
    def first(**run):
        return next(rcdm.Generation(evolve(mnist, guidable=False), **run).steps(range(4))).decision.prediction

    guided = first(controller=control("autoguidance", w=3))
    assert not torch.allclose(guided, first(), atol=1e-4)
    faulty = first(controller=control("autoguidance", w=3), error=fault("fixed", delta=0.3))
    torch.testing.assert_close(faulty, guided + 0.3, atol=1e-4, rtol=0)


def test_feedback_guidance_tracks_the_likelihood_ratio_of_the_reverse_chain():
    model, steps, pi = mixture(get_process("gaussian", clip=False), std=0.4), 10, 0.8
    process, controller = model.process, control("feedback-guidance", pi=pi, t0=0.6, t1=0.4, max_scale=6)
    records = list(rcdm.Generation(model, get_sampler("ddpm", steps=steps), controller=controller).steps(range(6)))

    def level(t):
        return process.scales(t)[1] / process.scales(t)[0]

    def variance(t, s):
        return (level(t) ** 2 - level(s) ** 2) * level(s) ** 2 / level(t) ** 2

    offset = math.log((1 - pi) * 3 / 2) / (0.4 * steps)
    temperature, log_ratio, scales = abs(2 * variance(0.5, 0.4) * offset / 10), torch.zeros(6), []
    for step in records[:-1]:
        share, densities = level(step.s) ** 2 / level(step.t) ** 2, []
        for branch in both_branches(model, step.x_t, step.t, model.condition(torch.arange(6) % 4)):
            mean = process.to_x0(branch, step.x_t, step.t).lerp(step.x_t / process.scales(step.t)[0], share)
            chain = torch.distributions.Normal(mean.double(), variance(step.t, step.s) ** 0.5)
            densities.append(chain.log_prob(step.x.double() / process.scales(step.s)[0]).flatten(1).sum(1))
        log_ratio = (log_ratio + temperature * (densities[0] - densities[1]) + offset).clamp(math.log(0.2 * 6 / 5), 3)
        scales.append(log_ratio.exp() / (log_ratio.exp() - (1 - pi)))
    ours = torch.stack([1 + step.decision.w for step in records[1:]])
    torch.testing.assert_close(ours, torch.stack(scales).float(), atol=0, rtol=0.01)
    assert ours.std(1).max() > 0.05


def test_smc_cfg_switches_on_the_sign_of_the_sliding_surface(flow):
    """By hand, with λ = 2 and K = 0.25. The gaps 1, −1 become 0.75, −0.75; then s = e + e_earlier = −0.25, −0.25."""
    asked = rcdm.Query(flow.process, torch.zeros(1, 2), 0.5, flow.condition(torch.tensor([0])))
    controller, state = control("smc-cfg", w=1, slope=2, gain=0.25), None
    for gap, expected in (([1.0, -1.0], [4.5, 1.5]), ([-1.0, 0.5], [1.5, 4.5])):
        decision = controller.control(lambda _, gap=gap: 3 + torch.tensor([gap, [0, 0]]), asked, state)
        assert decision.prediction.tolist() == [expected]
        state = decision.state


@pytest.mark.parametrize("w", [0, 2])
def test_iec_is_the_fixed_point_iteration_on_the_next_state(w):
    model = mixture(get_process("gaussian", clip=False), std=0.4)
    x, y = start_and_classes(model)
    for t, s in pairwise(model.process.grid(20)):
        (alpha, sigma), (next_alpha, next_sigma) = model.process.scales(t), model.process.scales(s)
        a, b = next_alpha / alpha, next_sigma - next_alpha * sigma / alpha
        landed = a * x + b * rcdm.mix(*both_branches(model, x, t, y), w)
        for _ in range(2):
            landed += 0.4 * (a * x + b * rcdm.mix(*both_branches(model, landed, t, y), w) - landed)
        x = landed
    controller = control("iec", iterations=2, rate=0.4, guidance={"name": "constant", "w": w})
    torch.testing.assert_close(final(model, 6, controller=controller), x, atol=2e-3, rtol=0)


def test_the_gain_of_tac_minimises_its_loss():
    healthy, noise = rcdm.Noise.seeded(0, 16).normal((2, 2, 6, 6)).unbind(1)
    answers = torch.tensor([0.7, 1.3]).view(2, 1, 1) * healthy + 0.3 * noise
    gains = control("tac", relative=0.3, pull=0.05, threshold=0.8).line(answers, healthy)[0].flatten()
    large = healthy.abs() > 0.8 * healthy.abs().mean()

    def loss(gain, channel):
        error = ((gain * answers.double() - healthy) * large)[:, channel]
        return (
            0.7 * error.square().mean() + 0.3 * (error / healthy[:, channel]).square().mean() + 0.05 * (gain - 1) ** 2
        )

    best = [minimize_scalar(lambda gain, c=channel: float(loss(gain, c))).x for channel in (0, 1)]
    assert gains.tolist() == pytest.approx(best, abs=1e-4)


@pytest.mark.parametrize("steps", [20, 13])
@pytest.mark.parametrize(("name", "errors"), [("ptqd", ["gain", "fixed"]), ("tac", ["pattern", "drift"])])
def test_a_line_at_each_step_undoes_the_faults_that_it_models(oracle, name, errors, steps):
    run = {"sampler": get_sampler("ddim", steps=steps)}
    clean, run["error"] = rcdm.sample(oracle, 16, **run).samples, list(map(fault, errors))
    corrected = psnr(clean, rcdm.sample(oracle, 16, controller=control(name), **run).samples)
    assert corrected > psnr(clean, rcdm.sample(oracle, 16, **run).samples) + 10


@pytest.mark.parametrize(("name", "options"), [("ptqd", {}), ("tac", {"pull": 1e3})])
def test_a_line_at_each_step_tells_the_branches_apart(oracle, name, options):
    """tac fits its gain before its bias, so only a strong pull keeps an offset out of the gain."""
    errors = [fault("fixed", delta=0.1, branch="conditional"), fault("fixed", delta=-0.5, branch="unconditional")]
    guided = control("constant", w=2)
    mended = rcdm.sample(oracle, 8, error=errors, controller=control(name, guidance=guided, **options))
    assert psnr(rcdm.sample(oracle, 8, controller=guided).samples, mended.samples) > 40


@functools.cache
def signed_mixture(shape):
    model = mixture(shape=list(shape))
    return evolve(model, signature=rcdm.record_signature(model, 8))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ptqd", "tac"])
@pytest.mark.parametrize(("shape", "axis"), [((12, 3), 2), ((3, 12), 1), ((2, 3, 2, 2), 2), ((3, 2, 2, 2), 1)])
def test_a_line_at_each_step_finds_the_channels(name, shape, axis):
    """Each is given the fault of a channel that it models, and tac a pull so weak that it can undo it."""
    model = signed_mixture(shape)
    each = torch.tensor([-0.3, 0.1, 0.4]).view(-1, *[1] * (len(shape) - axis))
    error = Custom(answer=lambda network, q: network(q) + each if name == "ptqd" else network(q) * (1 + each))
    run = {"controller": control(name, **({"pull": 1e-6} if name == "tac" else {})), "error": error}
    torch.testing.assert_close(final(model, 4, **run), final(model, 4), atol=0.01, rtol=0)


def test_the_bias_of_tac_keeps_a_pattern_and_no_noise():
    healthy, noise = rcdm.Noise.seeded(0, 8).normal((2, 2, 16, 16)).unbind(1)
    pattern, tac = rcdm.Noise.seeded(1, 1).normal((2, 16, 16)), control("tac", pull=1e9)
    assert not tac.line(healthy + noise, healthy)[1].any()
    assert (tac.line(healthy + 0.3 * noise + pattern, healthy)[1] - pattern).std() < 0.12


def test_epsilon_scaling_scales_the_noise_of_a_flow_network(flow):
    asked = query(flow).given(flow.condition(torch.arange(8) % 4))
    velocity = control("epsilon-scaling", factor=1.25).repair(flow.network(), asked, None)[0]
    torch.testing.assert_close(1.25 * (asked.x + 0.5 * velocity), asked.x + 0.5 * flow.network()(asked))


def pid_weights(model, delta):
    return rcdm.sample(model, 8, error=fault("fixed", delta=delta), controller=control("pid")).w


@pytest.mark.parametrize("target", ["epsilon", "flow"])
def test_pid_needs_no_range_and_answers_a_larger_fault_with_more_guidance(flow, oracle, target):
    latent = evolve(oracle, process=evolve(oracle.process, space=evolve(oracle.space, bounds=None)))
    healthy, small, large = (pid_weights(flow if target == "flow" else latent, delta) for delta in (0, 0.5, 3))
    assert healthy.mean() < 0.1 * small.mean() < 0.05 * large.mean()


def test_pid_sees_a_fault_at_the_first_step_of_a_flow_network(flow):
    assert pid_weights(flow, 0)[:, 0].max() == 0 < pid_weights(flow, 1)[:, 0].min()


def test_pid_keeps_guiding_while_a_large_fault_holds_the_sample_out_of_range(mnist):
    assert pid_weights(mnist, 0.3)[:, 8:14].mean() > 20


@pytest.mark.slow
@pytest.mark.parametrize("name", [*RULES, *CORRECTORS, "autoguidance", "pid"])
def test_it_runs_in_a_pipeline(name):
    pipeline, arguments = build("sd3")
    signature = pipelines.record(pipeline, **arguments) if name in ("ptqd", "tac") else None
    add_bias(pipeline.transformer, 1.0)
    before = made(pipeline, arguments)
    with pipelines.attach(pipeline, control(name), signature, calls=[arguments]):
        after = made(pipeline, arguments)
    assert after.isfinite().all()
    assert not torch.equal(before, after)
