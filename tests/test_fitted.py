"""The fitted sampler, and the scheduler that shares its fit."""

import copy
import functools
import statistics
import subprocess
import sys

import diffusers
import pytest
import tiny_pipelines
import torch
from attrs import evolve
from helpers import control, fault, final, mixture, psnr
from tiny_pipelines import add_bias, build, made

import rcdm
from rcdm import pipelines
from rcdm.registry import get_process, get_sampler
from rcdm.sampling import bands, fitting


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(fitting, "_SAMPLES", (8, 8))


def fitted(steps=5):
    return get_sampler("fitted", steps=steps)


def nearness(model, sampler, wanted, **run):
    samples = rcdm.sample(model, len(wanted), sampler=sampler, seed=3, **run).samples
    return statistics.median(map(psnr, wanted, samples))


def long_run(model, **run):
    return rcdm.sample(model, 12, sampler=get_sampler("dpm-solver++", steps=100), seed=3, **run).samples


@pytest.mark.parametrize("shape", [(2, 3, 6, 9), (2, 4, 3, 5, 5), (2, 7, 4), (2, 5)])
def test_the_bands_split_a_samples_energy(shape):
    x = rcdm.Noise.seeded(0, shape[0]).normal(shape[1:])
    torch.testing.assert_close(bands.spectrum(bands.spectrum(x), inverse=True), x)
    assert float(bands.products([bands.spectrum(x)]).sum()) == pytest.approx(float(x.square().sum()), rel=1e-5)
    assert bands.products([bands.spectrum(torch.ones(shape))])[1:].abs().max() < 1e-6


def test_products_are_taken_within_each_band_however_the_rows_are_split(monkeypatch):
    a, b = (rcdm.Noise.seeded(seed, 5).normal((3, 6, 9)) for seed in (0, 1))
    wanted = torch.stack([(a * b)[:, bands.band_of(a) == band].sum() for band in range(bands.COUNT)])
    monkeypatch.setattr(bands, "_NUMBERS_AT_ONCE", 700)
    torch.testing.assert_close(bands.products([a, b])[:, 0, 1].float(), wanted)


@pytest.mark.slow
@pytest.mark.parametrize("w", [0, 2])
def test_five_fitted_calls_beat_seven_of_dpm_solver(mnist, w, monkeypatch):
    monkeypatch.setattr(fitting, "_SAMPLES", (20, 20))
    run = {"controller": control("constant", w=w)}
    wanted = long_run(mnist, **run)
    assert nearness(mnist, fitted(), wanted, **run) > nearness(
        mnist, get_sampler("dpm-solver++", steps=7), wanted, **run
    )
    assert rcdm.sample(mnist, 3, sampler=fitted(), **run).evaluations == 3 * 5 * (2 if w else 1)


@pytest.mark.slow
def test_a_single_call_comes_late_and_still_draws_each_class(mnist, monkeypatch):
    monkeypatch.setattr(fitting, "_SAMPLES", (30, 30))
    generation = rcdm.Generation(mnist, fitted(1))
    assert generation.briefing.times[0] < 0.6
    scorer = mnist.metrics[0].scorer(mnist.space, next(filter(None, mnist.references.values())), mnist.device)
    for batch in (generation.batch(range(40)), rcdm.sample(mnist, 40, label=7, sampler=fitted(1))):
        assert scorer.score([scorer.measure(rcdm.Batch(batch.samples, batch.labels, batch.samples))])["accuracy"] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("delta", [0, 0.3])
@pytest.mark.parametrize(
    "controller", [{"name": "auto"}, {"name": "observer"}, {"name": "auto", "guidance": {"name": "observer"}}]
)
def test_a_corrector_does_as_well_as_on_a_long_run(controller, delta):
    """`observer` would take a picture's own brightness for an error, if its first call came late."""
    model = rcdm.load("builtin:cifar10-unet")
    run = {"error": fault("fixed", delta=delta), "controller": control(**controller)}
    assert nearness(model, fitted(), cifar_long_run(), **run) > 34


@functools.cache
def cifar_long_run():
    return long_run(rcdm.load("builtin:cifar10-unet"))


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["cosine", "variance-exploding", "rectified-flow"])
def test_it_fits_any_schedule(schedule):
    model = mixture(get_process("gaussian", schedule=schedule, time="continuous"), std=0.3)
    wanted = long_run(model)
    assert nearness(model, fitted(), wanted) > nearness(model, get_sampler("dpm-solver++", steps=5), wanted) + 3


@pytest.mark.slow
def test_it_fits_on_top_of_a_repair(mnist):
    degraded = copy.deepcopy(mnist)
    degraded.module.register_forward_hook(lambda module, inputs, output: output + 0.2)
    wanted, repair = long_run(mnist), rcdm.repair(degraded, mnist.signature)
    broken, repaired = (nearness(degraded, fitted(), wanted, repair=given) for given in (None, repair))
    assert repaired > max(broken + 5, nearness(mnist, fitted(), wanted) - 1)


def rows_to_fit(model, **run):
    return rcdm.Generation(model, fitted(), **run).calibration_evaluations


def test_the_fit_is_kept_and_gives_the_same_samples():
    first = final(mixture(), 4, sampler=fitted())
    assert rows_to_fit(mixture(), seed=1) == 5
    assert torch.equal(final(mixture(), 4, sampler=fitted()), first)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error", "controller", "shared"),
    [
        (fault("fixed"), "constant", True),
        (fault("gain"), "auto", True),
        (fault("fixed"), "feedback-guidance", True),
        (fault("pattern", std=1e-4, window=[0.2, 0.6]), "constant", False),
        (fault("label-flip"), "constant", False),
    ],
)
def test_seeds_share_a_fit_unless_the_fault_depends_on_them(oracle, error, controller, shared, tmp_path, capsys):
    for seed in (0, 1):
        rcdm.Generation(oracle, fitted(2), error, control(controller), seed)
    assert capsys.readouterr().err.count("Sampling in 2 steps by") == shared
    assert len(list(tmp_path.rglob("*.safetensors"))) == 2 - shared


def test_a_users_autocast_does_not_reach_the_fit(tmp_path, monkeypatch):
    """The mixture's own arithmetic is kept in float32, so that any difference is the fit's."""
    model = mixture()
    model.module.forward = torch.autocast("cpu", enabled=False)(model.module.forward)
    wanted = rcdm.sample(model, 2, sampler=fitted(2)).samples
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    with torch.autocast("cpu", torch.bfloat16):
        assert psnr(rcdm.sample(model, 2, sampler=fitted(2)).samples, wanted) > 60


@pytest.mark.slow
def test_any_change_gets_a_new_fit():
    model = mixture()
    assert rows_to_fit(model) > 100
    assert rows_to_fit(model, error=fault("fixed")) > 100
    assert rows_to_fit(model, controller=control("constant", w=1)) > 100
    assert rows_to_fit(evolve(model, process=evolve(model.process, clip=False))) > 100
    model.module.means[3] += 0.1  # of a class that the stored sample does not have
    assert rows_to_fit(model) > 100
    model.module.register_forward_hook(lambda module, inputs, output: 0.9 * output)
    assert rows_to_fit(model) > 100
    assert rows_to_fit(model) == 5


@pytest.mark.slow
def test_a_damaged_or_unwritable_cache_costs_only_time(tmp_path, monkeypatch, capfd):
    first = final(mixture(), 4, sampler=fitted())
    (file,) = (tmp_path / "cache").rglob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-9])
    assert torch.equal(final(mixture(), 4, sampler=fitted()), first)
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    assert torch.equal(final(mixture(), 4, sampler=fitted()), first)
    assert "could not be kept" in capfd.readouterr().err


def test_a_fit_that_loses_gives_way_to_dpm_solver(oracle, monkeypatch, capfd):
    monkeypatch.setattr(fitting, "_RIDGE", 1.0)
    for said in ("no nearer a long run than dpm-solver++", "an earlier fit did not beat"):
        assert torch.equal(*(final(oracle, 4, sampler=get_sampler(n, steps=5)) for n in ("fitted", "dpm-solver++")))
        assert said in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "timesteps"), [(1, 1000), (2, 1000), (30, 1000), (6, 6), (3, 6)])
def test_steps_counts_network_calls(steps, timesteps):
    model = mixture(get_process("gaussian", schedule="cosine", timesteps=timesteps), shape=[4])
    result = rcdm.sample(model, 2, sampler=fitted(steps))
    assert (result.evaluations, result.diverged.any()) == (2 * steps, False)


def distance(a, b):
    return float((a - b).norm() / b.norm())


def fit(pipeline, arguments):
    """The pipeline's long run and its own short one, and then the pipeline with a fitted scheduler."""
    own = [made(pipeline, arguments, num_inference_steps=steps) for steps in (50, 4)]
    scheduler = pipelines.fit_scheduler(pipeline, steps=4, calls=[arguments])
    assert scheduler is not pipeline.scheduler
    pipeline.scheduler = scheduler
    return own


@pytest.mark.slow
@pytest.mark.parametrize("family", ["sdxl", "edm", "sd3", "flux", "pixart"])
def test_a_fitted_scheduler_comes_nearer_the_long_run_than_the_pipelines_own(family):
    pipeline, arguments = build(family)
    long, short = fit(pipeline, arguments)
    calls = []
    tiny_pipelines.network_of(pipeline).register_forward_hook(lambda *_: calls.append(1))
    assert distance(made(pipeline, arguments, num_inference_steps=4), long) < 0.5 * distance(short, long)
    assert len(calls) == 4


@pytest.fixture(scope="module")
def worded():
    pipeline, arguments = build("worded")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitting, "_SAMPLES", (8, 8))
        fit(pipeline, arguments)
    return pipeline, arguments | {"num_inference_steps": 4}


@pytest.mark.slow
def test_it_is_saved_and_loaded_alone_and_in_its_pipeline(worded, tmp_path):
    pipeline, arguments = worded
    pipeline.scheduler.save_pretrained(tmp_path / "scheduler")
    pipeline.save_pretrained(tmp_path / "whole")
    twin = copy.copy(pipeline)
    vars(twin)["scheduler"] = type(pipeline.scheduler).from_pretrained(tmp_path / "scheduler")
    for loaded in (twin, diffusers.DiffusionPipeline.from_pretrained(tmp_path / "whole")):
        assert torch.equal(made(loaded, arguments), made(pipeline, arguments))
    load = "from rcdm import pipelines; import diffusers; diffusers.DiffusionPipeline.from_pretrained('whole')"
    subprocess.run([sys.executable, "-c", load], cwd=tmp_path, check=True)
    back = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config)
    assert torch.equal(back.alphas_cumprod, build("worded")[0].scheduler.alphas_cumprod)


@pytest.mark.slow
def test_it_serves_other_prompts_and_sizes_and_says_when_it_cannot(worded):
    pipeline, arguments = worded
    other = arguments | {"prompt": "something else", "height": 32, "width": 24}
    with pytest.warns(UserWarning, match="fitted for num_inference_steps=4"):
        long, five = (made(pipeline, other, num_inference_steps=steps) for steps in (500, 5))
    assert distance(made(pipeline, other), long) < 0.25 * distance(five, long)


@pytest.mark.slow
def test_a_run_from_a_picture_is_served_but_not_fitted_to():
    pipeline, arguments = build("img2img")
    with pytest.raises(rcdm.BadInput, match="starts from a picture"):
        pipelines.fit_scheduler(pipeline, steps=4, calls=[arguments])
    own = made(pipeline, arguments, num_inference_steps=30, strength=0.3)
    pipeline.scheduler = pipelines.fit_scheduler(pipeline, steps=4, calls=[arguments | {"strength": 1.0}])
    with pytest.warns(UserWarning, match="fitted for"):
        assert distance(made(pipeline, arguments, num_inference_steps=30, strength=0.3), own) < 0.05
    assert made(pipeline, arguments, num_inference_steps=4, strength=0.5).isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("attached", ["repair", "guidance"])
def test_what_is_attached_takes_part_in_the_fit(attached):
    (pipeline, arguments), (healthy, _) = build("sd3"), build("sd3")
    if attached == "repair":
        add_bias(pipeline.transformer)
        how = {"repair": rcdm.repair(pipeline, pipelines.record(healthy, **arguments), calls=[arguments])}
    else:
        how = {"controller": control("constant", w=12), "calls": [arguments]}
    with pipelines.attach(pipeline, **how):
        long, short = fit(pipeline, arguments)
        assert distance(made(pipeline, arguments, num_inference_steps=4), long) < 0.5 * distance(short, long)


@pytest.mark.parametrize("steps", [0, 2.5, 51])
def test_bad_steps_are_refused(steps):
    with pytest.raises(rcdm.BadInput, match="steps must be"):
        pipelines.fit_scheduler(build("ddpm")[0], steps=steps)
