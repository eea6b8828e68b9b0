import copy
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from attrs import evolve, frozen
from helpers import ROOT, Custom, control, fault, psnr
from torch import nn

import rcdm
from rcdm.diagnosis.probing import observe, roundoff
from rcdm.registry import get_process, get_sampler
from rcdm.repairs.canaries import canaries_of, questions_like
from rcdm.sampling.injection import Faulty
from rcdm.sampling.program import model_program
from rcdm.serving.service import Service


def closeness(healthy, degraded, count=10, steps=20, **run):
    """The PSNR against the healthy samples, at seeds that no fit has seen."""
    sampler = get_sampler("ddim", steps=steps)
    made = rcdm.sample(degraded, count, sampler=sampler, **run).samples
    return psnr(made, rcdm.sample(healthy, count, sampler=sampler).samples)


def altered(model, error):
    return evolve(model, module=error.weights(model.module))


@pytest.fixture(scope="module")
def quantised(mnist):
    return altered(mnist, fault("quantize", bits=4))


@pytest.fixture(scope="module")
def repair(mnist, quantised):
    return rcdm.repair(quantised, mnist, steps=0, samples=8)


@pytest.mark.slow
def test_the_closed_form_repairs_a_quantised_network_and_changes_neither(mnist, quantised, repair):
    assert closeness(mnist, quantised, 30, repair=repair) > closeness(mnist, quantised, 30) + 8
    healthy = rcdm.load("builtin:mnist-unet")
    for used, fresh in ((mnist, healthy), (quantised, altered(healthy, fault("quantize", bits=4)))):
        torch.testing.assert_close(used.module.state_dict(), fresh.module.state_dict(), atol=0, rtol=0)
        assert list(map(type, used.module.modules())) == list(map(type, fresh.module.modules()))


@pytest.mark.slow
def test_gradient_steps_add_to_the_closed_form():
    healthy = rcdm.load("builtin:cifar10-uvit")
    degraded = altered(healthy, fault("quantize", bits=3))
    closed, stepped = (rcdm.repair(degraded, healthy, steps=steps).psnr[1] for steps in (0, 40))
    assert stepped > closed + 0.5


@pytest.mark.slow
def test_a_repair_keeps_to_its_size_and_can_do_without_biases(mnist, quantised, tmp_path):
    small = rcdm.repair(quantised, mnist, steps=0, samples=4, size="120kB", bias=False)
    small.save("r.safetensors")
    assert 100_000 < (tmp_path / "r.safetensors").stat().st_size <= 120_000
    assert small.inside.patches and not any(patch.bias.any() for patch in small.inside.patches.values())
    noisy = rcdm.repair(mnist, mnist, error=fault("input-noise"), steps=2, samples=4, size="60kB")
    assert noisy.file_bytes <= 60_000 and "A larger size" in noisy.note
    with pytest.raises(rcdm.BadInput, match="before it has any terms"):
        rcdm.repair(quantised, mnist, steps=0, samples=4, size="10kB")
    with pytest.raises(rcdm.BadInput, match="a signature brings its own"):
        rcdm.repair(quantised, mnist.signature, samples=4)


@pytest.mark.slow
def test_a_repair_is_the_same_after_saving(quantised, repair, tmp_path):
    repair.save("r.safetensors")
    assert (tmp_path / "r.safetensors").stat().st_size < 150_000
    loaded = rcdm.Repair.load("r.safetensors")
    assert str(loaded) == str(repair)
    made = [rcdm.sample(quantised, 4, repair=r) for r in (repair, loaded, "r.safetensors")]
    assert all(np.array_equal(made[0].samples, other.samples) for other in made[1:])
    assert made[0].evaluations == 80
    with pytest.raises(rcdm.BadInput, match="is a checkpoint, not a repair"):
        rcdm.Repair.load(rcdm.locate("builtin:mnist-unet"))


def test_another_networks_repair_or_signature_is_refused(mnist, quantised, repair):
    stranger = copy.deepcopy(mnist.module)
    with rcdm.seeded_torch(0):
        for weight in stranger.parameters():
            weight.normal_(0, 0.05)
    others = [evolve(mnist, module=stranger), rcdm.load("builtin:cifar10-unet")]
    for model in (*others, mnist, altered(mnist, fault("quantize", bits=3))):
        with pytest.raises(rcdm.BadInput, match="another network"):
            rcdm.sample(model, 1, repair=repair)
    for model in others:
        for healthy in (mnist, mnist.signature):
            with pytest.raises(rcdm.BadInput, match="another network"):
                rcdm.repair(model, healthy)


@pytest.fixture
def quanto(monkeypatch):
    """optimum-quanto, without the minutes in which it would compile these few shifts as C++."""
    from optimum import quanto
    from optimum.quanto.library.extensions.cpp import ext

    def unpack(packed, bits):
        return torch.cat([(packed >> shift) % 2**bits for shift in range(0, 8, bits)])

    monkeypatch.setattr(ext, "_lib", SimpleNamespace(unpack=unpack))
    return quanto


@pytest.mark.slow
@pytest.mark.parametrize("library", ["quanto", "torchao"])
def test_real_quantised_modules_are_repaired(library, quanto):
    healthy = rcdm.load("builtin:cifar10-uvit")
    module = copy.deepcopy(healthy.module)
    if library == "quanto":
        quanto.quantize(module, weights=quanto.qint4)
        quanto.freeze(module)
    else:
        from torchao import quantization

        quantization.quantize_(module.blocks, quantization.IntxWeightOnlyConfig(weight_dtype=torch.int4))
    degraded = evolve(healthy, module=module)
    fitted = rcdm.repair(degraded, healthy, steps=0, samples=4)
    assert closeness(healthy, degraded, repair=fitted) > closeness(healthy, degraded) + 3
    assert fitted.network_bytes < 4 * fitted.network_parameters


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_an_onnx_network_is_repaired_at_its_output():
    import onnxruntime

    with rcdm.seeded_torch(0):
        module = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, 3, 3, padding=1)).eval()
    torch.onnx.export(module, (torch.zeros(2, 3, 6, 6),), "net.onnx", input_names=["x"], dynamic_shapes=[{0: "rows"}])
    session = onnxruntime.InferenceSession("net.onnx")

    def fed_bgr(_, x, t, y):
        return 0.9 * torch.from_numpy(session.run(None, {"x": x.flip(1).numpy()})[0]) + 0.05

    healthy = rcdm.Model.wrap(module, lambda module, x, t, y: module(x), get_process("gaussian"), (3, 6, 6))
    exported = rcdm.Model.wrap(nn.Identity(), fed_bgr, get_process("gaussian"), (3, 6, 6))
    fitted = rcdm.repair(exported, healthy)
    assert closeness(healthy, exported, repair=fitted) > 45 > closeness(healthy, exported) + 15
    with pytest.raises(rcdm.BadInput, match="another network"):
        rcdm.sample(healthy, 1, repair=fitted)


def inside_the_call(model, change):
    """The model with a mix-up between the sampler and the network, as in a program that calls it wrongly."""

    def call(module, x, t, y):
        return module(*change(x, t, y))

    return rcdm.Model.wrap(model.module, call, model.process, model.space.shape, model.space.classes)


MIXUPS = {
    "prediction-type": lambda m: evolve(m, process=evolve(m.process, target="epsilon")),
    "schedule": lambda m: evolve(m, process=evolve(m.process, schedule="cosine")),
    "timestep/offset": lambda m: inside_the_call(m, lambda x, t, y: (x, t + 0.073, y)),
    "timestep/scale": lambda m: inside_the_call(m, lambda x, t, y: (x, 0.81 * t, y)),
    "timestep/in steps": lambda m: inside_the_call(m, lambda x, t, y: (x, 1000 * t - 1, y)),
    "schedule/warped": lambda m: inside_the_call(m, lambda x, t, y: (x, t**1.3, y)),
    "input-scale": lambda m: inside_the_call(m, lambda x, t, y: (1.17 * x, t, y)),
    "input-offset": lambda m: inside_the_call(m, lambda x, t, y: (x - 0.21, t, y)),
    "class-order": lambda m: inside_the_call(m, lambda x, t, y: (x, t, y[:, [3, 0, 9, 1, 4, 5, 2, 8, 7, 6]])),
    "condition-scale": lambda m: inside_the_call(m, lambda x, t, y: (x, t, 0.6 * y)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MIXUPS)
def test_a_mixed_up_setting_is_named_and_undone(mnist, name):
    degraded = MIXUPS[name](mnist)
    found = rcdm.diagnose(degraded, healthy=mnist.signature)
    assert [symptom.kind for symptom in found.symptoms] == [name.partition("/")[0]]
    fitted = rcdm.fit_repair(model_program(degraded), mnist.signature)
    assert closeness(mnist, degraded, steps=13, repair=fitted) > 40 > closeness(mnist, degraded, steps=13)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["prediction-type", "timestep-offset", "channel-order", "schedule"])
def test_auto_undoes_an_injected_setting(name):
    model = rcdm.load("builtin:cifar10-uvit")
    assert closeness(model, model, 4, error=fault(name), controller=control("auto")) > 40


@pytest.mark.slow
def test_a_step_cache_is_caught_up_with_only_on_the_recorded_steps(mnist):
    cached = {"error": fault("step-cache", interval=3)}
    assert closeness(mnist, mnist, 40, controller=control("auto"), **cached) > closeness(mnist, mnist, 40, **cached) + 3
    assert closeness(mnist, mnist, steps=13, controller=control("auto"), **cached) == closeness(
        mnist, mnist, steps=13, **cached
    )


@pytest.mark.slow
def test_a_cache_does_not_hide_a_bias(mnist):
    cache = fault("step-cache")
    both = {"error": [cache, fault("fixed", delta=0.2)], "controller": control("auto")}
    assert closeness(mnist, mnist, steps=13, **both) > closeness(mnist, mnist, steps=13, error=cache) - 0.5


@pytest.mark.slow
def test_a_small_quantised_layer_is_restored_whole(mnist, quanto):
    module = copy.deepcopy(mnist.module)
    quanto.quantize(module, weights=quanto.qint2, include=["*.film"], exclude=["*.2.film"])
    quanto.freeze(module)
    degraded = evolve(mnist, module=module)
    assert (
        closeness(mnist, degraded, repair=rcdm.repair(degraded, mnist, steps=0, samples=4))
        > 50
        > closeness(mnist, degraded)
    )


@pytest.mark.slow
def test_a_wrong_label_does_not_hide_a_bias(mnist):
    flip, bias = fault("label-flip", rate=0.3), fault("fixed", delta=-0.2, branch="conditional")
    both = rcdm.sample(mnist, 20, error=[flip, bias], controller=control("auto"))
    assert psnr(both.samples, rcdm.sample(mnist, 20, error=flip).samples) > 40


def test_a_repair_that_loses_on_held_out_samples_is_not_kept(oracle):
    """The fault meets only the probes, so undoing it can only harm the samples that judge the repair."""

    def probes_only(network, query):
        return network(query) + 0.2 * any(torch.equal(query.x, x) for x in probed)

    probed = [seen.query.x for seen in rcdm.observe(model_program(oracle), oracle.signature)]
    fitted = rcdm.repair(oracle, error=Custom(answer=probes_only))
    assert "a fixed error of +0.2" in str(fitted)
    assert not fitted.changes


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_healthy_network_comes_through_auto_unchanged(mnist, precision):
    plain, through = (rcdm.sample(mnist, 4, precision=precision, controller=c) for c in (None, control("auto")))
    assert np.array_equal(plain.samples, through.samples)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_healthy_network_is_left_alone_on_any_schedule(seed):
    chance = np.random.default_rng(seed)
    schedule = ["linear", "scaled-linear", "cosine", "variance-exploding", "rectified-flow"][seed % 5]
    options = {"time": chance.choice(["discrete", "continuous"]), "target": ["v", "epsilon", "x0", "flow"][seed % 4]}
    with rcdm.seeded_torch(seed):
        module = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.SiLU(), nn.Conv2d(16, 3, 3, padding=1))
    process = get_process("gaussian", schedule=schedule, **options)
    model = rcdm.Model.wrap(module, lambda module, x, t, y: module(x), process, (3, 6, 6))
    model = evolve(model, signature=rcdm.record_signature(model, 8))
    for precision in ("fp32", "bf16"):
        plain, through = (rcdm.sample(model, 2, precision=precision, controller=c) for c in (None, control("auto")))
        assert np.array_equal(plain.samples, through.samples)


@pytest.mark.slow
def test_tf32_is_rounding_and_not_a_fault(mnist):
    def tf32(x):
        return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)

    module = copy.deepcopy(mnist.module)
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.copy_(tf32(layer.weight))
            layer.register_forward_pre_hook(lambda _, inputs: tf32(inputs[0]))
    assert not rcdm.diagnose(evolve(mnist, module=module)).faulty


@pytest.mark.slow
def test_threads_and_inference_mode_give_the_pictures_of_one_at_a_time(quantised, repair):
    def make(steps, with_repair):
        with torch.inference_mode():
            sampler = get_sampler("ddim", steps=steps)
            made[steps, with_repair] = rcdm.sample(
                quantised, 3, sampler=sampler, repair=repair if with_repair else None
            ).samples

    jobs, made = [(steps, with_repair) for steps in (5, 8, 11) for with_repair in (True, False)], {}
    for job in jobs:
        make(*job)
    alone, made = made, {}
    threads = [threading.Thread(target=make, args=job) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(np.array_equal(made[job], alone[job]) for job in jobs)
    assert not np.array_equal(alone[5, True], alone[5, False])


@pytest.mark.slow
def test_a_repair_works_under_torch_compile(quantised, repair):
    compiled = evolve(quantised, module=torch.compile(copy.deepcopy(quantised.module), backend="eager", fullgraph=True))
    plain = rcdm.sample(compiled, 2).samples
    assert psnr(rcdm.sample(compiled, 2, repair=repair).samples, rcdm.sample(quantised, 2, repair=repair).samples) > 55
    assert np.array_equal(rcdm.sample(compiled, 2).samples, plain)


@pytest.mark.slow
def test_a_fit_works_in_inference_mode(mnist):
    with torch.inference_mode():
        degraded = altered(mnist, fault("quantize", bits=3))
        fitted = rcdm.repair(degraded, mnist, steps=2, samples=4)
        learned = control("calibrated", learn=2)
        assert not rcdm.sample(degraded, 2, controller=learned).diverged.any()
    assert fitted.psnr[1] > fitted.psnr[0] + 5


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [7, 200])
def test_auto_follows_a_fault_that_begins_and_ends(oracle, batch_size):
    error = fault("fixed", delta=0.4, begins=40, ends=110)
    made = rcdm.sample(oracle, 150, batch_size=batch_size, error=error, controller=control("auto"))
    wrong = np.abs(made.samples.astype(int) - rcdm.sample(oracle, 150).samples).max((1, 2, 3)) > 2
    # It looks after every 25 samples of 20 steps.
    assert np.flatnonzero(wrong).tolist() == [*range(40, 50), *range(110, 125)]


class Deployed:
    """A served network whose bias and noise can be changed at any moment."""

    def __init__(self, oracle, bias, noise=0.0):
        self.bias, self.noise, self.calls, self.alarms = bias, noise, 0, []
        self.generator = torch.Generator().manual_seed(0)
        self.program = evolve(
            model_program(oracle), faults=lambda network, _: lambda query: self.answer(network, query)
        )
        fitted = rcdm.fit_repair(self.program, oracle.signature, steps=0)
        self.service, self.query = (
            Service(fitted, self.program, self.alarms.append),
            self.program.first_query(1).when(0.5),
        )
        self.healthy, self.calls = oracle.network()(self.query), 0

    def answer(self, network, query):
        self.calls += 1
        return network(query) + self.bias + self.noise * torch.randn(query.x.shape, generator=self.generator)

    def error(self, calls):
        for _ in range(calls):
            prediction = self.service(self.program.ask, self.query)
        return float((prediction - self.healthy).mean())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after", "kind"), [(0.0, 0.1, "changed"), (0.3, 0.1, "changed"), (0.3, 0.0, "ended")]
)
def test_a_fault_that_starts_changes_or_ends_is_noticed(oracle, before, after, kind):
    deployed = Deployed(oracle, before)
    assert deployed.error(330) == pytest.approx(0, abs=1e-3)
    assert deployed.calls == 333
    assert not deployed.alarms
    deployed.bias = after
    assert deployed.error(200) == pytest.approx(after, abs=1e-3)  # the repair is off
    assert [alarm.symptoms[0].kind for alarm in deployed.alarms] == [kind]
    assert deployed.service.check().faulty
    deployed.bias = before
    assert deployed.error(17) == pytest.approx(0, abs=1e-3)
    assert len(deployed.alarms) == 2 and not deployed.alarms[1].faulty
    assert ("applied again" in str(deployed.alarms[1])) == bool(before)


def test_an_output_that_is_not_finite_is_reported_at_once(oracle):
    deployed = Deployed(oracle, 0.0)
    deployed.service.on_change, deployed.bias = None, float("nan")
    with pytest.warns(rcdm.NetworkChanged, match="not finite"):
        deployed.error(1)


@pytest.mark.slow
def test_noise_on_the_condition_raises_no_false_alarm(mnist):
    healthy, noisy = (Faulty(mnist, errors).program() for errors in ([], [fault("condition-noise")]))
    questions = 25 * questions_like(observe(healthy, mnist.signature, slice(1), ask=False))
    canaries = canaries_of(noisy, questions, healthy)
    assert not any(canary.alarm(noisy, roundoff("fp32")) for canary in 4 * canaries)
    assert all(canary.alarm(healthy, roundoff("fp32")) for canary in canaries if canary.noise)


@pytest.mark.slow
def test_noise_raises_no_false_alarm_and_its_end_is_noticed(oracle):
    deployed = Deployed(oracle, 0.2, noise=0.05)
    assert not any(deployed.service.check().faulty for _ in range(300))
    deployed.noise = 0.0
    assert deployed.service.check().symptoms[0].kind == "ended"


@pytest.mark.slow
def test_the_commands_repair_check_and_sample(cli, tmp_path):
    source = ("builtin:mnist-unet", "--set", "error=quantize")
    said = cli(
        "repair", *source, "--healthy", "builtin:mnist-unet", "--steps", 0, "--samples", 8, "--out", "r.safetensors"
    )
    assert "more bits for each weight" in said
    assert "exists" in cli("repair", *source, "--out", "r.safetensors", status=2)
    assert "cannot write" in cli("repair", "no-such-source", "--out", "r.safetensors/inside", status=2)
    cli("diagnose", *source, "--min-psnr", 24, status=3)
    cli("diagnose", *source, "--repair", "r.safetensors", "--min-psnr", 24)
    cli("sample", *source, "--repair", "r.safetensors", "--count", 2)
    assert len(list(tmp_path.glob("samples/*.png"))) == 2
    assert "another network" in cli("sample", "builtin:mnist-unet", "--repair", "r.safetensors", status=2)


@pytest.mark.slow
def test_a_recipe_shows_that_the_inside_repair_knew_the_healthy_weights(tmp_path):
    recipe = {"error": "quantize", "controller": {"name": "inside", "steps": 0}, "evaluate": {"samples": 10}}
    (cell,) = rcdm.run(recipe, "out")["cells"]
    assert "healthy weights" in cell["knows"]
    assert "healthy weights" in (tmp_path / "out/report.html").read_text()
    assert cell["metrics"]["psnr"] > 24


@pytest.mark.slow
def test_a_signature_of_format_1_still_cancels_a_fault():
    folder = ROOT / "tests/fixtures/format1"
    model = rcdm.load(next(folder.glob("run/models/*/model.safetensors")))
    for signature in (model.signature, rcdm.Signature.load(folder / "signature.safetensors")):
        old = evolve(model, signature=signature)
        assert not rcdm.diagnose(old).faulty
        assert closeness(model, old, error=fault("drift"), controller=control("auto")) > 40
    fitted = rcdm.repair(old, error=fault("random", std=0.5), steps=5)
    probed = [seen.query.x for seen in rcdm.observe(model_program(old), signature)]
    assert not any(torch.equal(canary.x[0], row) for canary in fitted.canaries for x in probed for row in x)
    assert fitted.data_of("refiner")["refiner"]["classes"] == 0  # nor the old checkpoint's class means
    with pytest.raises(rcdm.BadInput, match="may hold training samples"):
        signature.save("leak.safetensors")


@pytest.mark.slow
def test_a_signature_of_large_pictures_keeps_some_calls_and_still_serves():
    with rcdm.seeded_torch(0):
        healthy = rcdm.Model.wrap(nn.Conv2d(3, 3, 1), lambda f, x, t, y: f(x), get_process("gaussian"), (3, 420, 420))
    signature = rcdm.record_signature(healthy, 4)
    assert sum(x.nbytes for x in signature.pack()[1].values()) < 65e6
    assert 0 < len(signature.runs[0].calls) < 23
    biased = Faulty(healthy, fault("fixed", delta=0.2)).program()
    assert all((seen.error - 0.2).abs().max() < 0.01 for seen in rcdm.observe(biased, signature))


def test_a_controller_reaches_nothing_that_it_does_not_declare(mnist):
    handed = []

    @frozen
    class Curious(rcdm.GuidanceController):
        def check(self, model):
            handed.extend([*model.module.parameters(), model.process.summary, model.signature, model.data])

        def start(self, network, briefing):
            handed.extend([briefing.process.summary, briefing.program, briefing.healthy, briefing.signature])

        def control(self, network, query, state):
            handed.extend([query.process.summary, query.process.fitted or None])
            return rcdm.Decision(network(query))

    rcdm.sample(mnist, 1, controller=Curious())
    assert len(handed) > 40
    assert all(item is None for item in handed)
    briefing = rcdm.Generation(mnist, controller=control("auto")).briefing
    assert (briefing.program.module, briefing.healthy) == (None, None)
