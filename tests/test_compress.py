"""`rcdm compress`, with every file read by its stock loader."""

import copy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from attrs import evolve
from helpers import control, fault, psnr
from tiny_checkpoints import sd3_pipeline
from tiny_pipelines import build

import rcdm
from rcdm.calibration import statistics
from rcdm.calibration.moments import SecondMoment
from rcdm.calibration.statistics import LayerStatistics
from rcdm.compression.rounding import Feedback, Rounder
from rcdm.formats import Lattice
from rcdm.registry import get_sampler
from rcdm.tasks import compressing
from rcdm.tasks.networks import with_network


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def correlated(width, seed):
    return normal(400, 4, seed=seed) @ normal(4, width, seed=seed + 1) + 0.2 * normal(400, width, seed=seed + 2)


def test_the_cost_of_each_column_is_that_of_a_cholesky_factor():
    moment = SecondMoment.of(correlated(12, 0))
    feedback, whole = Feedback.of(moment, 1.0, 1000), moment.damped(1.0) @ torch.eye(12)
    backwards = feedback.order.flip(0)
    expected = torch.linalg.cholesky(whole[backwards][:, backwards].double()).diagonal().square()
    torch.testing.assert_close(feedback.cost[backwards].double(), expected, rtol=1e-2, atol=0)


def test_codes_cancel_each_others_errors_on_both_sides_as_predicted():
    x, g, weight = correlated(96, 0), correlated(48, 10), normal(48, 96, seed=20)
    lattice = Lattice(torch.arange(-16.0, 16), torch.full((48, 1), 0.3), torch.zeros(48, 1), torch.zeros(96).long())

    def rounder(gradients):
        moments = SecondMoment.of(x), SecondMoment.of(gradients)
        return Rounder.of(LayerStatistics(moments[0], torch.zeros(96), 1.0, moments[1], x, g, 1.0), False)

    def harm(codes):
        return float((g @ (lattice.values(codes) - weight) @ x.T).square().sum())

    both, one_sided = rounder(g), rounder(torch.eye(48))
    harms = [harm(codes) for codes in (lattice.nearest(weight), *(r.codes(weight, lattice) for r in (one_sided, both)))]
    assert harms[0] > 5 * harms[1] > 25 * harms[2]
    assert harms[2] < 0.3**2 / 12 * both.cost  # the prediction is on the safe side
    changes = lattice.values(both.codes(weight, lattice)) - weight
    assert float(changes.square().mean()) == pytest.approx((1 + both.feedback) * 0.3**2 / 12, rel=0.25)


def pictures(pipeline, call, network=None, **changes):
    """At a seed of the test's own."""
    pipeline, call = copy.copy(pipeline), call | changes
    if network is not None:
        pipeline.transformer = network
        network.register_forward_pre_hook(lambda _, args, kwargs: (args, cast(kwargs, network.dtype)), with_kwargs=True)
        network.register_forward_hook(lambda module, args, output: (output[0].float(),))
    call = {name: x.expand(8, *x.shape[1:]) if torch.is_tensor(x) else x for name, x in call.items()}
    with torch.compiler.set_stance("force_eager"):  # sdnq would compile its own unpacking
        return pipeline(**call, generator=torch.Generator().manual_seed(5), output_type="pt").images


def cast(arguments, dtype):
    return {name: x.to(dtype) if torch.is_tensor(x) and name != "timestep" else x for name, x in arguments.items()}


def decibels(a, b):
    return float(-10 * (((255 * a).round() - (255 * b).round()) / 255).square().mean().log10())


@pytest.fixture(scope="module")
def subject():
    return sd3_pipeline()


def loaded_without_rcdm(made, pipeline, name):
    """By the very lines that the user is given."""
    pipeline.save_pretrained("source")
    made.save(name)
    scope = {"SOURCE": "source"}
    assert "rcdm" not in made.loading_lines(name)
    exec(made.loading_lines(name), scope)
    return scope["network"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "name", "bits"), [("sdnq", "out", 9), ("gguf", "o.gguf", 8), ("comfy", "o.safetensors", 9)]
)
def test_a_file_keeps_its_budget_and_its_figure_in_the_stock_loader(subject, format, name, bits):
    pipeline, call = subject
    before = copy.deepcopy(pipeline.transformer.state_dict())
    made = rcdm.compress(pipeline, calls=[call], format=format, bits=bits, samples=8)
    network = loaded_without_rcdm(made, pipeline, name)
    file = next(Path(name).glob("*.safetensors")) if format == "sdnq" else Path(name)
    assert file.stat().st_size == made.bytes
    assert bits - 0.5 < 8 * made.bytes / pipeline.transformer.num_parameters() <= bits
    assert len(set(made.layers.values())) > 1
    assert decibels(pictures(pipeline, call, network), pictures(pipeline, call)) == pytest.approx(made.psnr, abs=3)
    torch.testing.assert_close(pipeline.transformer.state_dict(), before, atol=0, rtol=0)
    with pytest.raises(rcdm.BadInput, match="exists"):
        made.save(name)


@pytest.mark.slow
def test_a_trained_network_beats_nearest_rounding_also_at_other_steps_and_guidance(mnist):
    made = rcdm.compress(mnist, bits=4.9, samples=8)
    made.save("small")
    ours, nearest = with_network(mnist, "small"), evolve(mnist, module=fault("quantize", bits=4).weights(mnist.module))
    for steps, w in ((20, 0.0), (7, 0.0), (25, 3.0)):
        run = {"sampler": get_sampler("ddim", steps=steps), "controller": control("constant", w=w), "seed": 3}
        healthy, *others = (rcdm.sample(model, 15, **run).samples for model in (mnist, ours, nearest))
        # Under guidance a few digits take another turn, and which ones do depends on the CPU's rounding.
        typical, rounded = (np.median(list(map(psnr, samples, healthy))) for samples in others)
        assert typical > max(made.psnr - 8, rounded + 8)


@pytest.mark.slow
def test_a_layer_that_saw_one_guidance_scale_holds_at_another():
    pipeline, call = build("flux")
    made = rcdm.compress(pipeline, calls=[call | {"guidance_scale": 3.5}], bits=18, samples=8)
    network = loaded_without_rcdm(made, pipeline, "out")
    for changes in ({"guidance_scale": 1.3}, {"num_inference_steps": 7}, {"height": 32, "width": 24}):
        assert (
            decibels(pictures(pipeline, call, network, **changes), pictures(pipeline, call, **changes)) > made.psnr - 6
        )


@pytest.mark.slow
def test_a_least_psnr_is_kept_in_few_bytes_and_a_second_budget_traces_nothing(subject, monkeypatch):
    pipeline, call = subject
    first = rcdm.compress(pipeline, calls=[call], bits=9, samples=8)
    monkeypatch.setattr(statistics, "trace_run", None)
    made = rcdm.compress(pipeline, calls=[call], min_psnr=first.psnr - 6, samples=8)
    assert first.psnr - 6 <= made.psnr < first.psnr
    assert made.bytes < first.bytes
    with pytest.raises(rcdm.RunFailed, match="cannot keep 99 dB"):
        rcdm.compress(pipeline, calls=[call], format="comfy", min_psnr=99, samples=8)


@pytest.mark.parametrize(
    ("budget", "words"),
    [
        ({"bits": 1}, r"reaches from \d+\.\d\d to .* bytes"),
        ({"bits": 64}, "reaches from"),
        ({"size": "1kB"}, "cannot make this network in 1,000 bytes"),
        ({}, "one budget"),
        ({"bits": 8, "min_psnr": 30}, "one budget"),
        ({"bits": float("nan")}, "above 0"),
        ({"min_psnr": 100}, "between 0 and 100"),
        ({"bits": 8, "format": "ggfu"}, "did you mean 'gguf'"),
        ({"bits": 8, "format": "onnx"}, "its budget is min_psnr"),
    ],
)
def test_a_budget_that_cannot_be_kept_is_refused_before_any_work(subject, budget, words, monkeypatch):
    monkeypatch.setattr(compressing, "calibrate", None)
    with pytest.raises(rcdm.BadInput, match=words):
        rcdm.compress(subject[0], calls=[subject[1]], **budget)


@pytest.mark.slow
def test_a_failed_write_leaves_nothing(subject, monkeypatch, tmp_path):
    made = rcdm.compress(subject[0], calls=[subject[1]], format="gguf", bits=8, samples=8)

    def full_disk(source, target):
        Path(target).write_bytes(b"GGUF")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", full_disk)
    with pytest.raises(rcdm.RunFailed, match="No space left"):
        made.save("out.gguf")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_command_writes_a_folder_and_a_page_that_hold_no_prompt_or_path(cli, tmp_path):
    build("worded")[0].save_pretrained("secretfolder")
    Path("prompts.txt").write_text("a secretprompt\nanother one\n")
    source = (tmp_path / "secretfolder", "--prompts", "prompts.txt", "--set", "predictor.steps=2", "--samples", 4)
    said = cli("compress", *source, "--bits", 28, "--out", "<b>small")
    assert "bits a parameter" in said
    assert not [file for file in (*Path("<b>small").iterdir(), Path("<b>small.html")) if b"secret" in file.read_bytes()]
    page = Path("<b>small.html").read_text()
    assert "<b>" not in page and "conv_in" in page and "from_pretrained" in page and page.count("<img") == 9
    assert "exists" in cli("compress", *source, "--bits", 28, "--out", "<b>small", status=2)
    assert "ends in .gguf" in cli("compress", *source, "--bits", 28, "--format", "gguf", "--out", "x.bin", status=2)


@pytest.mark.slow
def test_each_of_two_networks_has_its_own_name_and_loading_lines():
    pipeline, arguments = build("wan_pair")
    made = rcdm.compress(pipeline, [arguments], format="comfy", bits=30, samples=4)
    assert made.bits <= 30
    lines = made.loading_lines("out/wan.safetensors")
    assert "'out/wan-transformer_2.safetensors'" in lines and 'subfolder="transformer_2"' in lines
