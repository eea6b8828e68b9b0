import copy
import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from attrs import evolve
from helpers import ROOT, final, mixture
from onnx import helper, numpy_helper
from tiny_pipelines import build, made, off
from torch import nn
from torch.nn import functional as F

import rcdm
from rcdm import pipelines
from rcdm.compression.timed import quick_plan
from rcdm.formats import IntegerLayer
from rcdm.registry import get_process, get_sampler
from rcdm_plugins.formats.onnx import ONNX
from rcdm_plugins.formats.onnx_export import OnnxExport
from rcdm_plugins.formats.onnx_files import session_of
from rcdm_plugins.formats.onnx_layers import IR_VERSION, OPSETS, SIGNED, UNSIGNED, Nodes, OnnxLayer

FLOAT = onnx.TensorProto.FLOAT
CALLS = [{"steps": 3}]


class Small(nn.Module):
    """It has every form of layer, a `len`, and channels whose sizes differ a hundredfold."""

    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(3, 16, 3, 2, 1), nn.Conv2d(16, 3, 3, padding=1)
        self.norm, self.mix = nn.LayerNorm(16), nn.Linear(16, 16, bias=False)
        self.norm.weight.data = torch.logspace(-1, 1, 16)
        self.mix.weight.data /= self.norm.weight.data

    def forward(self, x, t, gain=1.0):
        h = F.silu(self.down(x) + t.view(len(x), 1, 1, 1))
        h = self.mix(self.norm(h.movedim(1, -1))).movedim(-1, 1)
        return gain * self.up(F.interpolate(h, scale_factor=2.0))


def wrapped(network, call=lambda network, x, t, y: network(x, t, gain=0.5)):
    return rcdm.Model.wrap(network, call, get_process("gaussian", target="v"), (3, 8, 8))


@pytest.fixture(scope="module")
def fixed_times():
    """What is chosen must not depend on this machine's speed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OnnxLayer, "seconds", lambda _, type: {None: 1.0, UNSIGNED: 0.75, SIGNED: 0.5}[type])
        yield


@pytest.fixture(scope="module")
def small(fixed_times, tmp_path_factory):
    """The model, its export, its result at a PSNR that every layer can keep, and that file."""
    with rcdm.seeded_torch(0):
        model, exports, path = wrapped(Small()), [], tmp_path_factory.mktemp("onnx") / "small.onnx"

    def export_once(_, network, calls):
        exports[:] = exports or [OnnxExport(network, calls)]
        return exports[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ONNX, "export", export_once)
        result = rcdm.compress(model, CALLS, format="onnx", min_psnr=20, samples=8)
        result.save(path)
        stricter = rcdm.compress(model, CALLS, format="onnx", min_psnr=result.psnr + 4, samples=8)
    return model, exports[0], result, path, stricter


def graph_file(nodes, inputs, constants=(), name="foreign.onnx"):
    """A file as another exporter might write it. Its output is `out`."""
    inputs = [helper.make_tensor_value_info(*one) for one in inputs]
    graph = helper.make_graph(nodes, "g", inputs, [helper.make_tensor_value_info("out", FLOAT, None)], constants)
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(helper.make_model(graph, opset_imports=OPSETS, ir_version=IR_VERSION).SerializeToString())
    return Path(name)


def scaling(name="foreign.onnx", location=None, inputs=(("x", FLOAT, ["n", 3, 8, 8]), ("t", FLOAT, ["n"]))):
    """Answers x times 2, with that number in the file at `location`, if there is one."""
    two = numpy_helper.from_array(np.float32([2]), "two")
    if location:
        onnx.external_data_helper.set_external_data(two, location)
        two.ClearField("raw_data")
    return graph_file([helper.make_node("Mul", [inputs[0][0], "two"], ["out"])], inputs, [two], name)


@pytest.mark.parametrize("type", [SIGNED, UNSIGNED], ids=lambda type: type.name)
@pytest.mark.parametrize(
    ("layer", "shape", "doubles"),
    [
        (nn.Linear(32, 16), (2, 5, 32), False),
        (nn.Conv1d(8, 16, 3, dilation=2), (2, 8, 9), False),
        (nn.Conv2d(16, 16, 3, 2, 1), (2, 16, 6, 6), False),
        (nn.Conv2d(16, 16, 3, padding=1), (2, 16, 6, 4), True),
    ],
)
def test_an_integer_layer_computes_its_formula_even_at_the_largest_codes(layer, shape, doubles, type):
    with rcdm.seeded_torch(0):
        outputs, channels, *kernel = layer.weight.shape
        largest = type.largest // 4 if doubles else type.largest
        codes = torch.randint(-largest, largest + 1, layer.weight.shape)
        codes[0] = largest  # with the largest inputs, this is what would saturate a CPU without VNNI
        step, scale, bias = torch.rand(channels) + 0.1, (torch.rand(outputs) + 1) / 1000, torch.randn(outputs)
        q = torch.randint(0, 256, (*shape[:2], shape[2] // 2, shape[3] // 2) if doubles else shape) - 20.0
        q[0] = 235
    each_channel = (-1, *[1] * len(kernel))
    weights = {"weight": codes * scale.view(-1, 1, *[1] * len(kernel)), "bias": bias}
    wanted = torch.func.functional_call(layer, weights, F.interpolate(q, scale_factor=2.0) if doubles else q)
    output_step, zeros = wanted.abs().max() / 100 * (1 + torch.arange(outputs) / outputs), torch.arange(outputs) + 110.0
    graph = Nodes()
    integers = IntegerLayer(type, codes.flatten(1), scale, bias, step, 20, output_step, zeros)
    OnnxLayer(layer, [shape], doubles, {}).write(graph, "x", integers)
    graph.nodes[-1].output[0] = "out"
    session = session_of(graph_file(graph.nodes, [("x", FLOAT, q.shape)], graph.constants.values()), 1)
    (found,) = session.run(None, {"x": (q * step.view(each_channel)).numpy()})
    assert (
        (torch.from_numpy(found) - wanted).abs() <= (0.51 * output_step.view(each_channel) if kernel else 1e-3)
    ).all()


@pytest.mark.parametrize(("saving", "taken"), [(0.1, 0), (1.0, 1)])
def test_a_harmful_layer_stays_in_floats_unless_it_saves_real_time(saving, taken):
    offers = {"large": [(0, 10), (1, 4)], "harmful": [(0, 2), (8, 2 - saving)]}
    assert quick_plan(offers, most_harm=10) == {"large": 1, "harmful": taken}
    assert quick_plan(offers, most_harm=5) == {"large": 1, "harmful": 0}


@pytest.mark.slow
def test_the_file_runs_in_stock_onnx_runtime_at_any_batch_size(small):
    model, export, result, path, _ = small
    assert result.layers == {"down": "int8", "up": "int8", "mix": "int8"} and result.bytes == path.stat().st_size
    onnx.checker.check_model(path)
    export.write(Path("floats.onnx"), {})
    for file, error in ((path, 0.04), ("floats.onnx", 1e-5)):
        session = onnxruntime.InferenceSession(file)
        assert [(x.name, x.shape) for x in session.get_inputs()] == [("x", ["batch", 3, 8, 8]), ("t", ["batch"])]
        for rows in (1, 7):
            x, t = rcdm.Noise.seeded(1, rows).normal((3, 8, 8)), torch.linspace(0.1, 0.9, rows)
            (found,) = session.run(None, {"x": x.numpy(), "t": t.numpy()})
            assert off(torch.from_numpy(found), model.module(x, t, None).detach()) < error
    assert not any(text.encode() in path.read_bytes() for text in (str(ROOT), ".py", "site-packages"))


@pytest.mark.slow
def test_onnx_runtime_never_rounds_by_channel_along_the_last_axis(small):
    """That is fifty times slower, and its optimiser would make it so if the graph let it."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "optimised.onnx", 3
    onnxruntime.InferenceSession(small[3], options)
    nodes = onnx.load("optimised.onnx").graph.node
    convolutions = [x for x in nodes if x.op_type.endswith("uantizeLinear") and not x.name.startswith("mix/")]
    assert [next(a.i for a in x.attribute if a.name == "axis") for x in convolutions] == [1] * 4
    assert not {"Resize", "Conv", "MatMul"} & {x.op_type for x in nodes}


@pytest.mark.slow
def test_the_reported_psnr_holds_for_other_seeds_and_a_higher_one_spares_layers(small):
    model, _, result, path, stricter = small
    ours, healthy = (
        final(x, 64, sampler=get_sampler("ddim", steps=3)) for x in (rcdm.with_network(model, path), model)
    )
    assert float(10 * (4 / (ours - healthy).square().mean()).log10()) == pytest.approx(result.psnr, abs=2)
    assert stricter.psnr >= result.psnr + 4 and set(stricter.layers.values()) != {"int8"}


@pytest.mark.slow
def test_a_call_that_the_file_would_answer_wrongly_is_refused(small):
    network = rcdm.with_network(small[0], small[3]).module.module
    x, t = torch.zeros(2, 3, 8, 8), torch.ones(2)
    assert torch.equal(copy.deepcopy(network)(x, t, 0.5), network(x, t, gain=0.5))
    with pytest.raises(rcdm.BadInput, match=r"made with gain = 0\.5, and this call has 2"):
        network(x, t, gain=2.0)
    with pytest.raises(rcdm.BadInput, match="is called with x, t, gain"):
        network(x, t, gain=torch.ones(()))
    with pytest.raises(rcdm.BadInput, match=r"takes x of shape \(any, 3, 8, 8\), and this call has \(2, 3, 4, 4\)"):
        network(x[..., :4, :4], t, gain=0.5)


@pytest.mark.slow
def test_a_pipeline_is_compressed_sampled_and_diagnosed(fixed_times):
    pipeline, arguments = build("dit")
    result = rcdm.compress(pipeline, [arguments], format="onnx", min_psnr=20, samples=4)
    result.save("dit.onnx")
    inputs = onnxruntime.InferenceSession("dit.onnx").get_inputs()
    assert [x.name for x in inputs] == [
        "hidden_states",
        "timestep",
        "class_labels",
    ] and "int8" in result.layers.values()
    shipped = rcdm.with_network(pipeline, "dit.onnx")
    assert 0 < off(made(shipped, arguments), made(pipeline, arguments)) < 0.1
    diagnosis = rcdm.diagnose(shipped, healthy=pipeline, calls=[arguments])
    assert diagnosis.faulty and 20 < diagnosis.psnr < 100


@pytest.mark.parametrize("rows", ["n", 1, 2])
@pytest.mark.parametrize("clock", [[], [1], None])
def test_another_exporters_file_is_matched_by_name_at_its_own_batch_size(rows, clock):
    nodes = [
        helper.make_node("Cast", ["timesteps"], ["real"], to=FLOAT),
        helper.make_node("Reshape", ["real", "shape"], ["column"]),
        helper.make_node("Mul", ["latent_model_input", "column"], ["out"]),
    ]
    timesteps = ("timesteps", onnx.TensorProto.INT64, [rows] if clock is None else clock)
    shape = numpy_helper.from_array(np.int64([-1, 1, 1, 1]), "shape")
    path = graph_file(nodes, [timesteps, ("latent_model_input", FLOAT, [rows, 3, 8, 8])], [shape])
    pipeline = build("ddim")[0]
    unet, x = rcdm.with_network(pipeline, path).unet, torch.randn(3, 3, 8, 8)
    assert (unet.config, unet.dtype, unet.device) == (pipeline.unet.config, torch.float32, torch.device("cpu"))
    assert torch.equal(unet(x, 7).sample, 7 * x)
    t = torch.tensor([1.0, 2.0, 3.0])
    assert torch.equal(unet(x, timestep=t, return_dict=False)[0], t.view(3, 1, 1, 1) * x)


def test_external_weights_are_read_from_the_files_own_folder_alone():
    model, x = wrapped(Small(), lambda network, x, t, y: network(x, t)), torch.ones(1, 3, 8, 8)
    Path("inside").mkdir()
    for file in ("inside/two.bin", "outside.bin"):
        np.float32([2]).tofile(file)
    Path("inside/link.bin").symlink_to(Path("outside.bin").resolve())
    loaded = rcdm.with_network(model, scaling("inside/net.onnx", "two.bin"))
    assert torch.equal(loaded.module(x, torch.ones(1), None), 2 * x)
    np.float32([3]).tofile("inside/two.bin")
    assert rcdm.with_network(model, "inside/net.onnx").digest != loaded.digest
    for location in ("../outside.bin", str(Path("outside.bin").resolve()), "link.bin"):
        with pytest.raises(rcdm.BadInput, match="outside its own folder"):
            rcdm.with_network(model, scaling("inside/net.onnx", location))
    with pytest.raises(rcdm.BadInput, match="which is missing"):
        rcdm.with_network(model, scaling("inside/net.onnx", "gone.bin"))


def test_onnx_runtimes_telemetry_is_turned_off(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    ONNX().load(scaling(), Small())
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_broken_and_unrelated_files_are_refused():
    model, whole = wrapped(Small(), lambda network, x, t, y: network(x, t)), scaling().read_bytes()
    for content in (b"", b"some text", whole[:40], whole[:-25]):
        Path("broken.onnx").write_bytes(content)
        with pytest.raises(rcdm.BadInput, match="not an ONNX file, or is cut short"):
            rcdm.with_network(model, "broken.onnx")
    with pytest.raises(rcdm.BadInput, match="ONNX Runtime cannot load"):
        rcdm.with_network(model, graph_file([helper.make_node("Mine", ["x"], ["out"])], [("x", FLOAT, [1])]))
    with pytest.raises(rcdm.BadInput, match="takes the inputs pixels, and the network is called with x, t"):
        rcdm.sample(rcdm.with_network(model, scaling(inputs=[("pixels", FLOAT, ["n", 3, 8, 8])])), 1)


def test_what_the_format_cannot_hold_is_refused_before_the_network_runs():
    network = Small()
    network.register_forward_hook(lambda *_: pytest.fail("the network ran"))
    with pytest.raises(rcdm.BadInput, match="its budget is min_psnr"):
        rcdm.compress(wrapped(network), format="onnx", bits=8)
    network.table = nn.Parameter(torch.zeros(1).expand(600_000_000))
    with pytest.raises(rcdm.BadInput, match=r"at most 2 GB, and this network takes 2\.4 GB"):
        rcdm.compress(wrapped(network), format="onnx", min_psnr=40)


@pytest.mark.slow
def test_a_sampler_that_is_fitted_on_a_copy_aims_at_the_healthy_samples():
    healthy = mixture()
    copied = evolve(healthy, module=rcdm.formats.skeleton(healthy.module))
    copied.module.register_forward_hook(lambda module, inputs, output: output + 0.2)
    wanted, sampler = final(healthy, 16, sampler=get_sampler("dpm-solver++", steps=40)), get_sampler("fitted", steps=5)
    alone, guided = (off(final(copied, 16, sampler=sampler, healthy=x), wanted) for x in (None, healthy))
    assert guided < alone / 2


@pytest.mark.slow
def test_a_scheduler_that_is_fitted_on_a_file_aims_at_the_pipelines_own_samples(monkeypatch):
    monkeypatch.setattr("rcdm.sampling.fitting._SAMPLES", (6, 6))
    pipeline, arguments = build("ddim")
    pipeline.scheduler.register_to_config(clip_sample=False)
    pipeline.unet.register_forward_hook(lambda module, inputs, output: type(output)(sample=inputs[0].clone()))
    shipped = rcdm.with_network(pipeline, path := scaling())
    wanted, errors = made(pipeline, arguments, num_inference_steps=50), []
    for fitted in (pipelines.fit_scheduler(shipped, 3), pipelines.fit_scheduler(pipeline, 3, network=path)):
        shipped.scheduler = fitted
        errors.append(off(made(shipped, arguments), wanted))
    assert errors[1] < errors[0] / 4
