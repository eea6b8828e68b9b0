import tomllib

import numpy as np
import pytest
import torch
from helpers import ROOT, control, final, mixture, psnr, query, stored

import rcdm
from rcdm.base.cluster import cluster
from rcdm.core import checkpoint
from rcdm.registry import get_predictor, get_process
from rcdm.training.step import Trainer

FLOW = {"target": "flow", "schedule": "rectified-flow", "time": "continuous"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("process", "options"),
    [
        ({"target": "v"}, {}),
        ({"target": "epsilon"}, {"optimizer": "adamw"}),
        ({"target": "x0"}, {"precision": "bf16"}),
        ({"target": "v"}, {"separate": True}),
        (FLOW, {}),
    ],
)
def test_training_approaches_the_exact_denoiser_on_both_branches(process, options):
    process = get_process("gaussian", **process)
    oracle = get_process("gaussian", schedule=process.schedule, time=process.time)
    exact = mixture(oracle, shape=[1, 4, 4], classes=2, components=1)
    settings = rcdm.Train(
        **{"steps": 250, "batch_size": 64, "lr": 0.01, "precision": "fp32", "label_dropout": 0.3} | options
    )
    model = rcdm.train(exact.data, get_predictor("unet", widths=[24]), process, settings)

    t = 0.55 if process.target == "flow" else 0.3  # about as much noise in both
    x0, y = exact.space.encode(exact.data.samples[:64]), exact.space.condition(torch.tensor(exact.data.labels[:64]))
    x_t = model.process.forward(x0, rcdm.Noise.seeded(3, 64).normal(x0.shape[1:]), rcdm.instant(t))

    def denoised(model, y):
        return model.process.to_x0(model.network()(rcdm.Query(model.process, x_t, t, y)), x_t, t)

    # The two branches' exact answers are 0.19 apart, and further still from 0.
    for condition in (y, 0 * y):
        assert rcdm.rms(denoised(model, condition) - denoised(exact, condition)) < 0.11
    centres = exact.predictor.means[torch.arange(40) % 2]
    assert rcdm.rms(final(model, 40) - centres) < (0.5 if process.target == "epsilon" else 0.2)


def test_flow_matching_asks_for_the_straight_paths_velocity():
    process = get_process("gaussian", **FLOW).on(rcdm.Space((2,)))
    x0, eps, t = torch.tensor([[1.0, -2.0]]), torch.tensor([[0.5, 3.0]]), torch.tensor([[0.25]])
    x_t = process.forward(x0, eps, t)
    torch.testing.assert_close(process.inputs(x_t, t), 0.75 * x0 + 0.25 * eps)
    assert process.loss(eps - x0, x0, eps, x_t, t) == 0


def test_the_rate_warms_up_holds_and_falls_and_then_polishes():
    options = rcdm.Train(steps=10, polish=4, warmup=1, decay=0.4, lr=8.0)
    assert [options.rate(step) for step in range(14)] == [4, 8, 8, 8, 8, 8, 8, 6, 4, 2, 1, 1.5, 1, 0.5]


def test_the_kept_weights_are_a_moving_average():
    exact, options = mixture(shape=[1, 4, 4]), rcdm.Train(steps=8, batch_size=4, ema=0.1, warmup=0)
    trainer = Trainer(exact.data, get_predictor("unet", widths=[4]), exact.process, options, cluster())
    average = 0
    for decay in (0, 1 / 21, 2 / 22, 0.1, 0.1):
        trainer.advance()
        average = decay * average + (1 - decay) * trainer.module.patches.project.weight.detach()
    torch.testing.assert_close(trainer.average.patches.project.weight, average)
    assert not torch.allclose(average, trainer.module.patches.project.weight)


@pytest.mark.parametrize("name", ["unet", "uvit"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 7, 13), (5, 33, 9)])
def test_networks_take_any_size_and_channel_count(name, shape):
    module = checkpoint.build(get_predictor(name), get_process("gaussian").on(rcdm.Space(shape, ("a",))))
    assert module(torch.zeros(2, *shape), torch.ones(2), torch.ones(2, 1)).shape == (2, *shape)


@pytest.mark.parametrize("shape", [(8, 24), (24, 8), (8, 4, 3, 3)])
def test_muon_steps_equally_far_along_every_singular_direction(shape):
    weight, bias = torch.nn.Parameter(torch.zeros(shape)), torch.nn.Parameter(torch.zeros(3))
    u, _, v = torch.linalg.svd(rcdm.Noise.seeded(0, shape[0]).normal(shape[1:]).flatten(1), full_matrices=False)
    weight.grad, bias.grad = ((u * torch.logspace(0, -1.5, 8)) @ v).view(shape), torch.tensor([5.0, -0.1, 0.0])
    rcdm.toolkit.Muon([weight, bias], lr=1.0, weight_decay=0.0).step()
    along = -(u.T @ weight.flatten(1) @ v.T) / (0.2 * max(weight.flatten(1).shape) ** 0.5)
    assert (along - torch.eye(8)).abs().max() < 0.35
    assert bias.tolist() == pytest.approx([-1, 1, 0])


@pytest.mark.parametrize("schedule", ["linear", "cosine", "variance-exploding", "rectified-flow"])
def test_training_favours_the_same_noise_levels_on_every_schedule(schedule):
    process = get_process("gaussian", schedule=schedule, time="continuous")
    assert [sigma / alpha for alpha, sigma in map(process.scales, process.focus)] == pytest.approx([0.6, 6], rel=0.12)


@pytest.mark.slow
def test_polish_strengthens_the_class_signal_by_a_quarter():
    exact = mixture(shape=[1, 4, 4], classes=2, components=1)

    def signal(polish):
        settings = rcdm.Train(steps=200, polish=polish, batch_size=64, lr=0.02, precision="fp32", label_dropout=0.3)
        model = rcdm.train(exact.data, get_predictor("unet", widths=[24]), get_process("gaussian"), settings)
        return rcdm.rms(torch.sub(*rcdm.branches(model.network(), query(model, t=0.8, count=64))))

    assert signal(200) / signal(0) == pytest.approx(1.25, abs=0.12)


@pytest.mark.slow
def test_a_run_leaves_a_whole_model_and_its_pictures(tiny, tmp_path):
    (cell,) = rcdm.run(tiny, "out", ["train.half=true", "train.precision=fp16"])["cells"]
    home = tmp_path / "out" / cell["model"]
    assert {"loss.png", "preview.png", "process.png"} <= {file.name for file in home.iterdir()}
    (tmp_path / "data.npz").unlink()
    recipe = {
        "predictor": {"checkpoint": str(home / "model.safetensors")},
        "sampler": {"steps": 3},
        "evaluate": {"samples": 11},
    }
    (again,) = rcdm.run(recipe, "again")["cells"]
    assert psnr(stored("again", again)["images"], stored("out", cell)["images"]) > 55
    assert again["metrics"]["fd_pixels_diagonal"] > 0  # from the part of the reference that a checkpoint may carry


def test_any_module_can_be_wrapped(oracle):
    process = get_process("gaussian", target="x0")
    model = rcdm.Model.wrap(oracle.module, lambda module, x, t, y: module(x, t, y), process, (1, 8, 8), list("0123"))
    assert np.array_equal(*(rcdm.sample(m, 4, controller=control("constant", w=1)).samples for m in (model, oracle)))


@pytest.mark.parametrize("name", ["cifar_unet_ddpm", "cifar_unet_ddim", "cifar_uvit_ddpm", "cifar_uvit_ddim"])
def test_a_recipe_gives_its_networks_size_truly(name):
    text = (ROOT / "recipes" / f"{name}.toml").read_text(encoding="utf-8")
    table = tomllib.loads((ROOT / "recipes" / f"{name.replace('ddim', 'ddpm')}.toml").read_text(encoding="utf-8"))
    process = get_process("gaussian").on(rcdm.Space((3, 32, 32), tuple("0123456789")))
    with torch.device("meta"):
        module = get_predictor(table["predictor"].pop("name"), **table["predictor"]).build(process)
    assert f"of {sum(x.numel() for x in module.parameters()) / 1e6:.0f}M parameters" in text
