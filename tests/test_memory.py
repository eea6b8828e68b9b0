"""The dry run, `--memory`, where the commands put a large model, and how memory grows with the network."""

import copy
import re
import runpy
from pathlib import Path

import diffusers as d
import pretend_gpu as pretending
import pytest
import torch
from accelerate import init_empty_weights
from helpers import ROOT
from tiny_pipelines import build, made
from torch.utils.flop_counter import FlopCounterMode

import rcdm
from rcdm.base.cluster import cluster
from rcdm.calibration import blocks, hollow, statistics, store
from rcdm.calibration.budget import bytes_of, in_units
from rcdm.calibration.counting import LiveBytes
from rcdm.compression import rounding
from rcdm.core.sketch import stored_bytes
from rcdm.core.streaming import stream
from rcdm.estimates import needs, phases
from rcdm.pipelines.calling.hollow import hollow_pipeline
from rcdm.runs import placing
from rcdm.runs.source import open_source
from rcdm.tasks import repairing
from rcdm_plugins.formats import sdnq_types

pytestmark = pytest.mark.filterwarnings("ignore:::diffusers")

HOST = torch.device("cpu")
REQUEST = ("--set", "predictor.steps=2", "--set", "predictor.prompts=['a cat']")


def flux(depth, width=128):
    """With `depth` single blocks and no decoder, and the arguments of a request to it."""
    pipeline, arguments = build("flux")
    sizes = {"num_layers": 0, "num_single_layers": depth, "num_attention_heads": width // 8}
    with rcdm.seeded_torch(0):
        network = d.FluxTransformer2DModel.from_config(pipeline.transformer.config, **sizes, guidance_embeds=False)
    pipeline.transformer, pipeline.vae = network.eval().requires_grad_(False), None
    return pipeline, arguments | {"num_inference_steps": 1, "output_type": "latent", "height": 32, "width": 32}


def coarsened(pipeline):
    degraded = copy.deepcopy(pipeline)
    for x in degraded.transformer.parameters():
        x.copy_((32 * x).round() / 32) if x.ndim > 1 else None
    return degraded


@pytest.fixture
def by_blocks(monkeypatch, tmp_path):
    """Even a tiny network is walked a block at a time, and is rounded in few operations."""
    for module in (blocks, hollow, phases):
        monkeypatch.setattr(module, "SMALL_NETWORK", 0)
    for module in (statistics, phases):
        monkeypatch.setattr(module, "POSITIONS", 256)
    monkeypatch.setattr(rounding, "_COLUMN_GROUPS", 2)
    monkeypatch.setattr(rounding, "_ROW_GROUPS", 1)
    monkeypatch.setattr(sdnq_types, "_BITS", (4,))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_a_hollow_network_counts_what_the_real_one_does():
    with rcdm.seeded_torch(0):
        network = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.SiLU(), torch.nn.Linear(64, 8))
    twin, x = hollow.hollow(network, HOST), torch.ones(100, 8)
    with torch.no_grad(), FlopCounterMode(display=False) as real:
        network(x)
    assert torch.equal(twin(x), torch.zeros(100, 8)) and not network[0].weight.is_meta
    (counted,) = hollow.passes_of(twin)
    assert counted.work.flops == real.get_total_flops()
    assert counted.peak == 2 * 100 * 64 * 4
    assert counted.saved == 100 * (8 + 2 * 64) * 4


@pytest.mark.parametrize("size", [1000, 999_001, 123_456_789, 999_999_999, 24 * 10**9 + 1, 1234 * 10**9])
def test_a_printed_size_is_never_less_than_the_size(size):
    assert size <= bytes_of(in_units(size), "size") <= 1.01 * size


@pytest.mark.slow
@pytest.mark.parametrize("task", ["diagnose", "repair", "compress"])
def test_memory_beyond_the_networks_grows_slowly_and_is_foreseen(task, by_blocks):
    weights, peaks = [], []
    for depth in (1, 4):
        healthy, arguments = flux(depth)
        options = {"calls": [arguments], "samples": 4}
        options |= {"bits": 6} if task == "compress" else {"healthy": healthy}
        options |= {"steps": 1} if task == "repair" else {}
        subject = healthy if task == "compress" else coarsened(healthy)
        with LiveBytes() as live:
            result = getattr(rcdm, task)(subject, **options)
        weights.append(stored_bytes(healthy.transformer))
        peaks.append(live.peak - (result.bytes if task == "compress" else 0))
    assert peaks[1] - peaks[0] <= 0.3 * (weights[1] - weights[0])
    assert peaks[1] <= rcdm.estimate(task, subject, **options).device_memory


@pytest.mark.slow
@pytest.mark.parametrize(("name", "parameters", "most"), [("FLUX.1-dev", 11.9e9, 24e9), ("SDXL", 2.567e9, 12e9)])
def test_the_large_models_fit_their_cards(name, parameters, most):
    builder, precision, steps = runpy.run_path(ROOT / "benchmarks" / "shapes.py")["LARGE"][name]
    with init_empty_weights():
        pipeline = builder().to(precision)
    (network,) = rcdm.pipelines.networks_of(pipeline).values()
    assert network.num_parameters() == pytest.approx(parameters, rel=0.001)
    with Path("four bits").open("wb") as file:
        file.truncate(network.num_parameters() // 2)
    counted, calls = hollow_pipeline(pipeline), [{"height": 1024, "width": 1024, "num_inference_steps": steps}]
    for task, options in (("compress", {"bits": 4.5}), ("repair", {"network": "four bits"})):
        found = rcdm.estimate(task, counted, calls=calls, device="cuda", **options)
        assert network.num_parameters() / 2 < found.device_memory < most
        assert found.host_memory > stored_bytes(network) and "healthy network stays on the host" in found.placement


@pytest.fixture
def folder():
    build("worded")[0].save_pretrained("base")
    return Path("base")


@pytest.mark.slow
def test_a_dry_run_needs_no_weights_and_writes_nothing(cli, folder, by_blocks):
    for file in folder.rglob("*.safetensors"):
        file.unlink()
    before = set(Path().rglob("*"))
    for command in (
        ["compress", folder, "--bits", 20, "--samples", 4, "--out", "small"],
        ["repair", folder, "--network", folder / "unet", "--samples", 4, "--out", "repair.safetensors"],
        ["diagnose", folder, "--healthy", folder, "--samples", 4],
    ):
        printed = cli(*command, *REQUEST, "--dry-run")
        assert all(line in printed for line in ("Device memory:", "Host memory:", "Disk:", "Time:", "On a GPU of"))
    assert "the least that would do is" in cli(*command, *REQUEST, "--memory", "1kB", status=2)
    assert "no verdict" in cli(*command, *REQUEST, "--dry-run", "--check", status=2)
    assert set(Path().rglob("*")) == before


@pytest.mark.slow
@pytest.mark.parametrize("task", ["repair", "diagnose"])
def test_the_least_memory_does_and_is_kept_to(task, by_blocks, monkeypatch):
    monkeypatch.setattr(needs, "_ON_A_CPU", 0)
    healthy, arguments = flux(1, width=32)
    options = {"healthy": healthy, "calls": [arguments | {"height": 40, "width": 40}], "samples": 8}
    options |= {"steps": 1} if task == "repair" else {}
    degraded, run = coarsened(healthy), getattr(rcdm, task)
    with pytest.raises(rcdm.BadInput, match="the least that would do") as refusal:
        run(degraded, **options, memory=1000)
    assert not store.root().exists()
    least = bytes_of(re.search("would do is (.*)", str(refusal.value))[1], "size")
    with LiveBytes() as bounded:
        run(degraded, **options, memory=least)
    assert bounded.peak <= least
    if task == "diagnose":  # so small a repair needs the most for its layers' statistics, which no limit lowers
        with LiveBytes() as free:
            run(degraded, **options)
        assert free.peak > least


@pytest.mark.slow
def test_only_a_large_model_stays_in_its_stored_precision(cli, monkeypatch):
    build("worded")[0].to(torch.float16).save_pretrained("half")
    request = ["predictor.prompts=['a cat']", "predictor.steps=2"]

    def precision(*settings):
        return open_source("half", [*request, *settings], placing.Placing(dry=True))[1].module.network.dtype

    assert precision() == torch.float32
    monkeypatch.setattr(placing, "_is_large", lambda *_: True)
    assert (precision(), precision("predictor.weights=fp32")) == (torch.float16, torch.float32)
    for command in (["sample", "--count", 1], ["signature"]):
        assert "Holding this large model in fp16" in cli(*command, "half", *(f"--set={x}" for x in request))


@pytest.fixture
def device_bytes(monkeypatch):
    """Counts the storage that the pretend device marks as its own."""
    live, marked = LiveBytes(), pretending._marked

    def counted(x, on_gpu):
        for storage in pretending._storages(x) if on_gpu else ():
            live.add(storage)
        return marked(x, on_gpu)

    monkeypatch.setattr(pretending, "_marked", counted)
    return live


@pytest.mark.slow
def test_a_streamed_network_gives_the_same_samples_from_a_fraction_of_its_weights(device_bytes):
    pipeline, arguments = flux(4)
    arguments |= {"height": 16, "width": 16}
    expected, weights = made(pipeline, arguments), list(pipeline.transformer.parameters())
    with pretending.pretend_gpu():
        stream(pipeline.transformer, pretending.GPU)
        twin = copy.deepcopy(pipeline)
        samples = made(twin, pretending.on_device(arguments))
        assert samples.device == pretending.GPU and torch.equal(samples.cpu(), expected)
        assert all(x.device == HOST for x in [*weights, *twin.transformer.parameters()])
    assert 0 < device_bytes.peak < stored_bytes(pipeline.transformer) / 4


@pytest.mark.slow
def test_a_command_streams_a_model_that_would_not_fit(cli, by_blocks, monkeypatch):
    pipeline = runpy.run_path(ROOT / "benchmarks" / "shapes.py")["small_flux"](64, 1)
    pipeline.save_pretrained("base")
    pipeline.transformer.proj_out.weight.data.mul_(16).round_().div_(16)
    pipeline.transformer.save_pretrained("coarse")
    sizes = ["height=4", "width=4", "steps=1", "prompts=['a']", "arguments=['max_sequence_length=3']"]
    request = [x for size in sizes for x in ("--set", f"predictor.{size}")]
    places, fit = [], repairing.fit

    def watched(program, signature, healthy, *others, **options):
        places.extend({x.device for x in side.module.parameters()} for side in (program, healthy))
        places.append({x.device for x in healthy.runner.pipeline.text_encoder_2.parameters()})
        assert program.device == healthy.device == pretending.GPU
        return fit(program, signature, healthy, *others, **options)

    monkeypatch.setattr(repairing, "fit", watched)
    monkeypatch.setattr(placing, "needs_streaming", lambda *_: True)
    monkeypatch.setattr(cluster(), "device", pretending.GPU)
    with pretending.pretend_gpu():
        printed = cli("repair", "base", "--network", "coarse", "--samples", 4, "--out", "repair.safetensors", *request)
    assert places == [{pretending.GPU}, {HOST}, {HOST}] and "inside 1 layer" in printed
