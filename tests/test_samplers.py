import math

import numpy as np
import pytest
import torch
from attrs import evolve
from diffusers import DDIMScheduler, DDPMScheduler, DPMSolverMultistepScheduler
from helpers import control, fault, final, mixture
from scipy.integrate import solve_ivp

import rcdm
from rcdm.registry import get_process, get_sampler

SCHEDULES = ["linear", "scaled-linear", "cosine", "variance-exploding", "rectified-flow"]


def with_diffusers(model, scheduler, steps, monkeypatch, **options):
    """Ours and theirs from the same x_T and the same fresh noise."""
    records = list(rcdm.Generation(model, steps).steps(range(8)))
    x, y = records[0].x_t, model.space.condition(torch.arange(8) % 4)
    scheduler.set_timesteps(steps.steps)
    for index, k in enumerate(scheduler.timesteps):
        fresh = rcdm.Noise.seeded(0, 8).fork("sampling").fork(index).fork("fresh").normal(x.shape[1:])
        monkeypatch.setattr(f"{type(scheduler).__module__}.randn_tensor", lambda *_, fresh=fresh, **__: fresh)
        eps = model.network()(rcdm.Query(model.process, x, (int(k) + 1) / 1000, y))
        x = scheduler.step(eps, k, x, **options).prev_sample
    return (records[-1].x - x).abs().max()


@pytest.mark.parametrize("steps", [1, 20, 50])
@pytest.mark.parametrize(("ours", "theirs"), [("linear", "linear"), ("scaled-linear", "scaled_linear")])
def test_ddpm_and_ddim_agree_with_diffusers(ours, theirs, steps, monkeypatch):
    model = mixture(get_process("gaussian", schedule=ours), std=0.4)
    config = {"timestep_spacing": "trailing", "beta_schedule": theirs}
    tolerance = 1e-4 if steps > 1 else 2e-3  # one step divides float32 rounding by α_T = 0.006
    assert with_diffusers(model, DDPMScheduler(**config), get_sampler("ddpm", steps=steps), monkeypatch) < tolerance
    for eta in (0.0, 0.5):
        sampler, options = get_sampler("ddim", steps=steps, eta=eta), {"eta": eta, "use_clipped_model_output": True}
        assert with_diffusers(model, DDIMScheduler(**config), sampler, monkeypatch, **options) < tolerance


def test_dpm_solver_agrees_with_diffusers(monkeypatch):
    model = mixture(get_process("gaussian", clip=False))
    scheduler = DPMSolverMultistepScheduler(timestep_spacing="trailing")
    assert with_diffusers(model, scheduler, get_sampler("dpm-solver++", steps=20), monkeypatch) < 1e-4


def test_cosine_table_is_that_of_diffusers():
    process, theirs = get_process("gaussian", schedule="cosine"), DDPMScheduler(beta_schedule="squaredcos_cap_v2")
    ours = [process.scales((k + 1) / 1000)[0] ** 2 for k in range(1000)]
    np.testing.assert_allclose(ours, theirs.alphas_cumprod, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddpm", "ddim", "euler-maruyama"])
def test_samplers_reproduce_the_mixtures_moments(name):
    model = mixture(get_process("gaussian", clip=False), shape=[2], classes=2, std=0.2)
    x, means = final(model, 6000, sampler=get_sampler(name, steps=400)), model.predictor.means
    for label in (0, 1):
        own = means[label::2]
        torch.testing.assert_close(x[label::2].mean(0), own.mean(0), atol=0.025, rtol=0)
        torch.testing.assert_close(x[label::2].var(0), own.var(0, correction=0) + 0.04, atol=0, rtol=0.12)


@pytest.mark.slow
@pytest.mark.parametrize("time", ["discrete", "continuous"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_schedule_samples_the_mixture(schedule, time):
    model = mixture(get_process("gaussian", schedule=schedule, time=time), shape=[4], classes=1, components=1, std=0.1)
    x = final(model, 1000, sampler=get_sampler("heun", steps=250))
    torch.testing.assert_close(x.mean(0), model.predictor.means[0], atol=0.02, rtol=0)
    assert x.std(0).mean() == pytest.approx(0.1, rel=0.15)


@pytest.mark.parametrize(("options", "known"), [({"sigma": "ddpm"}, "ddpm"), ({"correction": "reuse"}, "ddim")])
def test_udm_recovers_ddpm_and_ddim(oracle, options, known):
    assert torch.equal(*(final(oracle, 8, sampler=s) for s in (get_sampler("udm", **options), get_sampler(known))))


def one_gaussian():
    process = get_process("gaussian", schedule="cosine", time="continuous", clip=False)
    return mixture(process, shape=[2], classes=1, components=2, std=0.5)


@pytest.mark.parametrize(("name", "order"), [("ddim", 1), ("heun", 2)])
def test_ode_solvers_converge_at_their_order(name, order):
    model = one_gaussian()
    start, y = next(rcdm.Generation(model).steps(range(16))).x_t, torch.ones(16, 1)
    rate = math.acos(0.005)

    def flow(t, flat):
        x = torch.tensor(flat, dtype=torch.float32).view_as(start)
        x0, (alpha, sigma) = model.module(x, torch.full((16,), t), y), model.process.scales(t)
        return (rate * (-sigma * x0 + alpha * (x - alpha * x0) / sigma)).flatten().numpy()

    exact = solve_ivp(flow, (1, 0.25), start.flatten().double().numpy(), rtol=1e-7, atol=1e-7).y[:, -1]

    def error(steps):
        records = rcdm.Generation(model, get_sampler(name, steps=steps)).steps(range(16))
        return np.abs(next(r.x for r in records if r.s == 0.25).flatten().numpy() - exact).mean()

    assert math.log2(error(24) / error(48)) == pytest.approx(order, abs=0.25)


@pytest.mark.slow
def test_euler_maruyama_converges_at_first_order():
    """The weak order: the error of the variance halves with the step."""
    process = get_process("gaussian", time="continuous", clip=False)
    model = mixture(process, shape=[256], classes=1, components=1, std=0.5)
    alpha, sigma = model.process.scales(0.2)

    def error(steps):
        records = rcdm.Generation(model, get_sampler("euler-maruyama", steps=steps)).steps(range(4000))
        return abs(float(next(r.x for r in records if r.s == 0.2).var(0).mean()) - (alpha**2 * 0.25 + sigma**2))

    assert math.log2(error(10) / error(20)) == pytest.approx(1, abs=0.35)


@pytest.mark.parametrize("steps", [1, 2, 61, 999, 1000])
def test_any_step_count_gives_that_many_distinct_steps(steps):
    grid = get_process("gaussian").grid(steps)
    assert (len(set(grid)), grid[0], grid[-1]) == (steps + 1, 1, 0)


@pytest.mark.parametrize("name", ["random", "label-flip", "pattern"])
def test_a_sample_depends_on_its_index_alone(oracle, name):
    run = {"sampler": get_sampler("ddpm", steps=5), "error": fault(name), "controller": control("constant", w=1)}
    whole, parts = (rcdm.sample(oracle, count, batch_size=size, **run) for count, size in ((9, 9), (7, 2)))
    assert np.array_equal(whole.samples[:7], parts.samples)
    assert not np.array_equal(whole.samples, rcdm.sample(oracle, 9, seed=1, **run).samples)


def test_noise_is_normal_and_never_collides():
    x = rcdm.Noise.seeded(0, 100_000).normal((4,))
    assert len(x.unique(dim=0)) == 100_000
    assert [x.mean(), x.var(), (x**4).mean()] == pytest.approx([0, 1, 3], abs=0.05)
    assert (x.T.corrcoef() - torch.eye(4)).abs().max() < 0.015


def test_the_unconditional_branch_costs_a_call_only_when_guiding(oracle):
    assert [rcdm.sample(oracle, 3, controller=control("constant", w=w)).evaluations for w in (0, 2)] == [60, 120]


def from_zero_signal(kind, shift):
    """A network whose α is 0 at t = 1, and its data's exact mean. The data is one Gaussian, of deviation 0.3."""
    options = {"time": "continuous", "shift": shift, "clip": False}
    if kind == "flow":
        process = get_process("gaussian", schedule="rectified-flow", target="flow", **options)
    else:
        table = DDIMScheduler(rescale_betas_zero_snr=True).alphas_cumprod
        process = evolve(get_process("gaussian", target="v", **options), table=table)

    def exact(module, x, t, y):
        t = float(t[0])
        alpha, sigma = process.scales(t)
        x0 = 0.5 + alpha * 0.09 / (alpha**2 * 0.09 + sigma**2) * (x - alpha * 0.5)
        return process.convert(x0, x, t, "x0", process.target)

    assert process.scales(1.0)[0] == 0
    return rcdm.Model.wrap(torch.nn.Identity(), exact, process, (64,), bounds=None)


@pytest.mark.slow
@pytest.mark.parametrize("shift", [None, 3])
@pytest.mark.parametrize("kind", ["flow", "zero terminal SNR"])
@pytest.mark.parametrize("name", ["ddpm", "ddim", "dpm-solver++", "heun", "euler-maruyama", "udm", "fitted"])
def test_every_sampler_starts_from_zero_signal(name, kind, shift, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    x = final(from_zero_signal(kind, shift), 100, sampler=get_sampler(name, steps=4 if name == "fitted" else 600))
    assert [float(x.mean()), float(x.std())] == pytest.approx([0.5, 0.3], abs=0.03)
