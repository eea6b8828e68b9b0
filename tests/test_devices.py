"""Every task on a pretend GPU: wholly on it, and under each kind of offloading, with the healthy side on the CPU."""

import copy
import functools

import diffusers as d
import pytest
import torch
from pretend_gpu import CPU, GPU, PLACEMENTS, on_device, place, pretend_gpu
from tiny_pipelines import SD_BETAS, add_bias, build, made, off

import rcdm
from rcdm import pipelines
from rcdm.base.devices import full_precision
from rcdm.pipelines.calling.call_adapter import CallAdapter
from rcdm.registry import get_error_model, get_sampler
from rcdm.sampling import fitting

pytestmark = [pytest.mark.filterwarnings("ignore:::diffusers"), pytest.mark.slow]

placements = pytest.mark.parametrize("placement", PLACEMENTS)


def small():
    """Every operation is slow on the pretend device, so this Flux has one block and no decoder, and takes two steps."""
    pipeline, arguments = build("flux")
    with rcdm.seeded_torch(0):
        network = d.FluxTransformer2DModel.from_config(pipeline.transformer.config, num_layers=0, guidance_embeds=False)
    pipeline.transformer, pipeline.vae = network.eval().requires_grad_(False), None
    return pipeline, arguments | {"num_inference_steps": 2, "output_type": "latent"}


def coarsened(pipeline):
    degraded = copy.deepcopy(pipeline)
    weight = degraded.transformer.proj_out.weight
    weight.copy_((4 * weight).round() / 4)
    return degraded


@functools.cache
def signature():
    pipeline, arguments = small()
    return pipelines.record(pipeline, **arguments)


@placements
def test_a_signature_from_the_device_is_that_from_the_cpu(placement):
    pipeline, arguments = small()
    with pretend_gpu():
        recorded = pipelines.record(place(pipeline, placement), **on_device(arguments))
        recorded.save("healthy.safetensors")
    for ours, theirs in zip(rcdm.Signature.load("healthy.safetensors").runs, signature().runs, strict=True):
        torch.testing.assert_close(ours.finished, theirs.finished, atol=0.002, rtol=0)
        torch.testing.assert_close(*([call.output for call in run.calls.values()] for run in (ours, theirs)))


@placements
def test_a_lone_call_is_answered_where_it_was_asked(placement):
    pipeline, arguments = small()
    program = pipelines.program_of(pipeline, [arguments])
    query = program.first_query(2).when(0.5)
    expected = program.call(query)
    with pretend_gpu():
        placed = pipelines.program_of(place(copy.deepcopy(pipeline), placement), [arguments])
        there = placed.first_query(2).when(0.5)
        answers = [placed.call(query), placed.call(query), placed.call(there), program.call(there)]
        assert placed.device == GPU and [answer.device for answer in answers] == [CPU, CPU, GPU, GPU]
        torch.testing.assert_close([answer.cpu() for answer in answers], [expected] * 4)


def test_model_offloading_keeps_one_of_two_networks_on_the_device():
    pipeline, arguments = build("wan_pair")
    layout = pipelines.program_of(pipeline, [arguments]).layout
    with pretend_gpu():
        program = pipelines.program_of(place(pipeline, "model offload"), [arguments], layout=layout)
        for t, devices in ((0.5, [CPU, GPU]), (1.0, [GPU, CPU])):
            program.call(program.first_query(1).when(t))
            assert [network.device for network in program.module.values()] == devices


@placements
def test_a_bias_is_diagnosed_repaired_and_served(placement):
    pipeline, arguments = small()
    clean, healthy = made(pipeline, arguments), signature()
    add_bias(pipeline.transformer)
    with pretend_gpu():
        place(pipeline, placement)
        assert "+0.3" in str(rcdm.diagnose(pipeline, healthy=healthy))
        rcdm.repair(pipeline, healthy).save("repair.safetensors")
        with pipelines.attach(pipeline, repair="repair.safetensors") as attached:
            assert off(made(pipeline, on_device(arguments)).cpu(), clean) < 0.001
            assert not attached.check().faulty


@placements
def test_weights_are_diagnosed_and_repaired_against_a_network_on_the_cpu(placement):
    healthy, arguments = small()
    degraded = coarsened(healthy)
    clean, faulty = made(healthy, arguments), made(degraded, arguments)
    with pretend_gpu():
        place(degraded, placement)
        assert next(iter(rcdm.diagnose(degraded, healthy=healthy, calls=[arguments]).layers)) == "proj_out"
        with pipelines.attach(degraded, repair=rcdm.repair(degraded, healthy, [arguments], steps=1)) as attached:
            assert off(made(degraded, on_device(arguments)).cpu(), clean) < 0.2 * off(faulty, clean)
            assert not attached.check().faulty
        assert healthy.transformer.device == CPU


@placements
def test_a_network_is_compressed(placement):
    pipeline, arguments = small()
    with pretend_gpu():
        compressed = rcdm.compress(place(pipeline, placement), [arguments], bits=24, samples=4)
        compressed.save("compressed")
    assert compressed.psnr > 30


@placements
def test_a_scheduler_is_fitted(placement, monkeypatch):
    monkeypatch.setattr(fitting, "_SAMPLES", (6, 6))
    monkeypatch.setattr(fitting, "_LONG_STEPS", 4)
    pipeline, arguments = small()
    with pretend_gpu():
        pipeline.scheduler = pipelines.fit_scheduler(place(pipeline, placement), 2, [arguments])
        assert made(pipeline, on_device(arguments)).isfinite().all()


@placements
def test_a_pipelines_model_samples(placement):
    pipeline, run = build("dit")[0], {"sampler": get_sampler("ddim", steps=2), "error": get_error_model("fixed")}
    pipeline.transformer.register_to_config(num_embeds_ada_norm=2)
    pipeline.transformer._supports_group_offloading = True  # DiT says that it is untried, and is the cheapest here
    expected = rcdm.sample(pipelines.model_of(pipeline), 1, **run).samples
    with pretend_gpu():
        model = pipelines.model_of(place(pipeline, placement))
        assert model.device == GPU
        assert abs(rcdm.sample(model, 1, **run).samples.astype(int) - expected).max() <= 1


@pytest.mark.parametrize(
    ("name", "scheduler"),
    [
        ("sdxl", None),
        ("img2img", d.PNDMScheduler(**SD_BETAS, skip_prk_steps=True)),
        ("img2img", d.HeunDiscreteScheduler(**SD_BETAS)),
        ("flux_guided", None),
        ("lumina2", None),
    ],
)
def test_after_its_first_step_a_request_is_followed_without_waiting(name, scheduler):
    pipeline, arguments = build(name)
    pipeline.scheduler = scheduler or pipeline.scheduler
    program = pipelines.program_of(pipeline, [arguments | {"output_type": "latent"}])
    request = program.requests(2)[0]

    def followed(count_waits):
        scheduler, seen = program.scheduler_for(request), []
        adapter = CallAdapter(program.connection, scheduler)

        def answer(query):
            seen.append((query.t, adapter.turn, query.y.given, count_waits()))
            return torch.ones_like(query.x)

        with torch.no_grad():
            program.runner.run(request, scheduler, lambda call: adapter(call, answer))
        return [(t, turn, given.tolist(), waits) for t, turn, given, waits in seen]

    expected = followed(int)
    with pretend_gpu() as gpu:
        place(pipeline, "device")
        seen = followed(lambda: sum(n for line, n in gpu.waits.items() if "requests.py" not in line))
    assert [call[:3] for call in seen] == [(pytest.approx(t, abs=1e-6), turn, given) for t, turn, given, _ in expected]
    assert seen[-1][3] == seen[len(program.layout.branches)][3] <= 3, gpu.waits


def test_autocast_reaches_the_network_and_neither_the_noise_nor_our_arithmetic():
    pipeline, _ = build("worded")
    program, kinds = pipelines.program_of(pipeline, [{"prompt": "a cat", "num_inference_steps": 1}]), []
    pipeline.unet.conv_in.register_forward_hook(lambda module, inputs, output: kinds.append(output.dtype))
    request = program.requests(1)[0]

    def noting(network):
        return lambda query: kinds.append((query.x @ query.x).dtype) or network(query)

    plain = program.opening(request).queries[0]
    with torch.autocast("cpu", torch.bfloat16), full_precision():
        program.run(request, noting)
        program.call(plain)
        assert off(program.opening(request).queries[0].x, plain.x) < 0.005
    assert kinds == [torch.float32, torch.bfloat16, torch.bfloat16]


def test_a_lone_call_passes_compiled_blocks_by_and_leaves_the_stance_alone(monkeypatch):
    pipeline, arguments = small()
    monkeypatch.delattr(torch.compiler, "set_stance")
    pipeline.transformer.compile_repeated_blocks(backend=lambda *_: pytest.fail("it was compiled"))
    pipeline.transformer = torch.compile(pipeline.transformer, backend=lambda *_: pytest.fail("it was compiled"))
    program, plain = (pipelines.program_of(subject, [arguments]) for subject in (pipeline, small()[0]))
    assert torch.equal(program.call(program.first_query(1)), plain.call(plain.first_query(1)))
