"""The engine under repairs and compression, against direct computations."""

import copy
import itertools
import os

import numpy as np
import pytest
import torch
from tiny_pipelines import build
from torch import nn

import rcdm
from rcdm import pipelines
from rcdm.calibration import blocks, error_weights, statistics, store
from rcdm.calibration.blocks import BlockWalk, blocks_of
from rcdm.calibration.budget import Budget, bytes_of
from rcdm.calibration.error_weights import ErrorWeights
from rcdm.calibration.moments import MAIN_DIRECTIONS, SecondMoment
from rcdm.calibration.positions import Positions
from rcdm.calibration.spending import spend, totals
from rcdm.calibration.tracing import trace
from rcdm.calibration.trajectories import calibrate
from rcdm.registry import get_process
from rcdm.repairs import descent, inside_fit

CPU = torch.device("cpu")


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def coarsened(pipeline, levels=3):
    degraded = copy.deepcopy(pipeline)
    for layer in degraded.transformer.modules():
        if isinstance(layer, nn.Linear):
            step = layer.weight.abs().amax(1, keepdim=True) / levels
            layer.weight.data = (layer.weight / step).round() * step
    return degraded


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(inside_fit, "_FEWEST_PARAMETERS", 1500)  # or these tiny networks would simply be restored


@pytest.mark.parametrize("seed", range(20))
def test_the_spender_comes_near_the_best_choice_and_keeps_to_the_budget(seed):
    chance = np.random.default_rng(seed)
    sizes, harms = chance.integers(1, 6, 6), chance.lognormal(0, 2, 6)
    offers = {
        key: [(sizes[key] * b, harms[key] * 2.0**-b) for b in chance.permutation([2, 3, 4, 6])] for key in range(6)
    }
    budget = chance.uniform(2.2, 5.8) * sizes.sum()
    every = (np.sum(choice, 0) for choice in itertools.product(*offers.values()))
    cost, harm = totals(offers, spend(offers, budget))
    assert cost <= budget
    assert harm <= 1.25 * min(harm for cost, harm in every if cost <= budget)


def test_the_spender_buys_nothing_that_does_not_help():
    offers = {"a": [(1, 5.0), (2, 5.0), (3, 7.0)], "b": [(4, 0.0), (1, 9.0), (2, 8.9)]}
    assert spend(offers, 100) == {"a": 0, "b": 0}
    assert spend(offers, 3) == {"a": 0, "b": 2}
    assert spend(offers, 0) == {"a": 0, "b": 1}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"schedule": "rectified-flow", "target": "flow", "time": "continuous"}])
def test_an_errors_weight_is_how_far_it_moves_the_finished_sample(options, monkeypatch):
    """On Gaussian data, whose exact denoiser is known, with far more spread at the low frequencies."""
    process = get_process("gaussian", clip=False, **options).on(rcdm.Space((1, 16, 16), bounds=None))
    monkeypatch.setattr(error_weights, "_FLOOR", 0.0)  # the margin for data that is not Gaussian
    frequency = torch.fft.fftfreq(16)
    spread = 0.3 / (0.1 + frequency[:, None].hypot(frequency))
    times, answered = [k / 100 for k in range(100, -1, -1)], []

    def filtered(gains, x):
        return torch.fft.ifft2(gains * torch.fft.fft2(x)).real

    def finish(at=None, error=0.0):
        x = normal(64, 1, 16, 16)
        for t, s in itertools.pairwise(times):
            alpha, sigma = process.scales(t)
            prediction = process.from_x0(filtered(alpha * spread**2 / (alpha**2 * spread**2 + sigma**2), x), x, t)
            answered.append((rcdm.Query(process, x, t, torch.zeros(64, 0)), prediction))
            x0, eps = (
                process.convert(prediction + (t == at) * error, x, t, process.units, u) for u in ("x0", "epsilon")
            )
            x = process.forward(x0, eps, rcdm.instant(s))
        return x

    clean, weights = finish(), ErrorWeights(answered)
    coarse, fine = (
        torch.ones(64, 1, 16, 16),
        (-1.0) ** torch.arange(16).add(torch.arange(16)[:, None]).expand(64, 1, 16, 16),
    )
    for (query, _), error in itertools.product(answered[10:100:35], (coarse, fine)):
        moved = rcdm.rms(finish(query.t, error) - clean)
        assert 0.75 < rcdm.rms(weights(error, query)) / moved < 1.25
    noisy = answered[10][0]
    assert rcdm.rms(weights(coarse, noisy)) > 2 * rcdm.rms(weights(fine, noisy))


LAYERS = {
    "linear": (lambda: nn.Linear(5, 3), (2, 4, 5)),
    "strided": (lambda: nn.Conv2d(2, 3, (3, 2), stride=(2, 1), padding=(1, 0)), (2, 2, 7, 5)),
    "dilated": (lambda: nn.Conv1d(2, 3, 3, dilation=2, padding="same"), (3, 2, 9)),
    "video": (lambda: nn.Conv3d(2, 3, (1, 2, 2), stride=(1, 2, 2)), (1, 2, 3, 4, 4)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_one_matrix_at_each_position(name):
    layer, x = LAYERS[name][0](), normal(*LAYERS[name][1])
    positions, weight = Positions.of(layer, x), layer.weight.detach().flatten(1)
    output = positions.by_position(layer(x).detach()) - layer.bias.detach()
    patches = positions.at(torch.arange(len(output)))
    torch.testing.assert_close(patches @ weight.T, output)
    torch.testing.assert_close(positions.times(weight), output)
    torch.testing.assert_close(positions.squared_lengths(), patches.square().sum(1))
    torch.testing.assert_close(positions.weighted_sums(output), output.T @ patches)


@pytest.mark.parametrize("shape", [(20, 40), (300, 40), (900, MAIN_DIRECTIONS + 100)])
def test_a_second_moment_keeps_the_diagonal_and_the_main_directions(shape):
    rows = normal(shape[0], 10) @ normal(10, shape[1], seed=1) + 0.3 * normal(*shape, seed=2)
    moment, whole = SecondMoment.of(rows), rows.T @ rows
    torch.testing.assert_close(moment.diagonal, whole.diagonal(), rtol=1e-3, atol=1e-3)
    assert (moment @ torch.eye(shape[1]) - whole).norm() < 0.005 * whole.norm()


def test_blocks_are_the_innermost_lists_of_like_modules():
    flux, unet = build("flux")[0].transformer, build("sd")[0].unet
    assert blocks_of(flux) == [*flux.transformer_blocks, *flux.single_transformer_blocks]
    assert {type(block).__name__ for block in blocks_of(unet)} >= {"ResnetBlock2D", "BasicTransformerBlock"}
    assert not set(blocks_of(unet)) & {*unet.down_blocks, *unet.up_blocks}


@pytest.mark.parametrize("name", ["flux", "sd"])
def test_a_block_at_a_time_gives_autograds_own_gradients_and_copies_no_weight(name, monkeypatch):
    monkeypatch.setattr(blocks, "SMALL_NETWORK", 0)
    pipeline, arguments = build(name)
    program, found = pipelines.program_of(pipeline, [arguments]), {}
    walk, query = BlockWalk(program, CPU), program.first_query(2).when(0.5)
    direction = normal(*query.x.shape)

    def visit(name, x, gradient):
        positions = Positions.of(walk.layers[name].module, x)
        found[name] = found.get(name, 0) + positions.weighted_sums(positions.by_position(gradient))

    slope = trace(walk, query, direction, [n for n, x in walk.layers.items() if blocks.is_matrix(x.module)], visit)
    assert {x.data_ptr() for x in walk.program.module.parameters()} == {
        x.data_ptr() for x in program.module.parameters()
    }
    program.module.requires_grad_()
    x = query.x.clone().requires_grad_()
    program.call(query.at(x)).backward(direction)
    torch.testing.assert_close(slope, x.grad, atol=1e-3, rtol=1e-3)
    assert len(found) > 10
    for name, gradient in found.items():
        torch.testing.assert_close(
            gradient, program.module.get_submodule(name).weight.grad.flatten(1), atol=1e-3, rtol=1e-3
        )


def counted(network):
    calls = []
    network.register_forward_hook(lambda *_: calls.append(1))
    return calls


@pytest.mark.slow
def test_calibration_is_reused_until_anything_that_decides_it_changes():
    pipeline, arguments = build("worded")
    calls, others = counted(pipeline.unet), []

    def folder(**changes):
        calibration = calibrate(pipelines.program_of(pipeline, [arguments | changes]), Budget.of(4))
        if not changes and not others:
            statistics.layer_statistics(calibration)
        return calibration.store.folder

    first, cold = folder(), len(calls)
    assert folder() == first
    assert len(calls) - cold <= 3 < cold / 5
    assert first.stat().st_mode & 0o077 == 0
    others.append(folder(guidance_scale=2.0))
    for part in (pipeline.text_encoder, pipeline.vae.decoder, pipeline.unet):
        next(part.parameters()).mul_(1.5)
        others.append(folder())
    assert len({first, *others}) == 5


class Killed(BaseException):
    pass


def dying(monkeypatch, owner, name, after):
    real, calls = getattr(owner, name), itertools.count(1)

    def counted(*args, **kwargs):
        if next(calls) == after:
            raise Killed
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, counted)
    return calls


@pytest.mark.slow
def test_a_fit_goes_on_after_a_kill_and_ends_as_an_unbroken_one(monkeypatch, tmp_path):
    healthy, arguments = build("sd3")
    degraded = coarsened(healthy)

    def fit():
        return rcdm.repair(degraded, healthy, [arguments], steps=12, samples=4).inside.patches

    unbroken = fit()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another"))
    monkeypatch.setattr(descent, "SAVE_SECONDS", 0.0)
    groups, steps = dying(monkeypatch, statistics, "_traced", 3), dying(monkeypatch, descent._Objective, "slope", 10)
    for _ in range(2):
        with pytest.raises(Killed):
            fit()
    resumed = fit()
    assert (next(groups), next(steps)) == (4 + 2, 3 + 12 + 2)  # nothing was done twice but what was cut short
    assert all(torch.equal(resumed[name].down, patch.down) for name, patch in unbroken.items())


@pytest.mark.slow
def test_a_fit_in_float16_learns(tmp_path):
    healthy, arguments = build("sd3")
    degraded = coarsened(healthy).to(torch.float16)
    closed, stepped = (
        rcdm.repair(degraded, healthy.to(torch.float16), [arguments], steps=n, samples=8) for n in (0, 30)
    )
    assert stepped.psnr[1] > closed.psnr[1] + 0.5


@pytest.mark.slow
def test_no_bias_can_be_solved_for_a_lone_prompt():
    healthy, arguments = build("sd3")
    degraded = coarsened(healthy)
    patches = rcdm.repair(degraded, healthy, [arguments], steps=4, samples=4).inside.patches
    assert any(patch.bias.any() for patch in patches.values())
    for name in ("context_embedder", "time_text_embed.text_embedder.linear_1"):
        assert name not in patches or not patches[name].bias.any()


def test_old_calibration_is_deleted_and_an_unwritable_cache_is_done_without(tmp_path, monkeypatch):
    old, recent = store.Store.named("old").folder, store.Store.named("recent").folder
    os.utime(old, (0, 0))
    store.Store.named("new")
    assert (old.exists(), recent.exists()) == (False, True)
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert store.Store.named("new").kept(lambda: [1], "key") == [1]


@pytest.mark.parametrize(
    ("text", "count"), [("6.5GB", 6_500_000_000), ("512 MiB", 2**29), ("20g", 2 * 10**10), (1e6, 10**6)]
)
def test_sizes_are_read(text, count):
    assert bytes_of(text, "size") == count


@pytest.mark.parametrize("text", ["", "GB", "-1", "0", "6,5GB", "3 apples", float("nan")])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(rcdm.BadInput, match=r"such as 6\.5GB"):
        bytes_of(text, "size")
