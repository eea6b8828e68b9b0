import json
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import control, fault, final, psnr, stored
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

import rcdm
from rcdm import testing
from rcdm.base import devices
from rcdm.base.cluster import Cluster, cluster
from rcdm.registry import get_predictor, get_process, get_sampler
from rcdm.training.step import Trainer

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def start_two(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    return [
        subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in "01"
    ]


def finish(processes):
    try:
        return [process.communicate()[0] for process in processes]
    finally:
        for process in processes:
            process.kill()


def two_processes(*arguments):
    said = finish(processes := start_two("-m", "rcdm", "run", *arguments))
    assert [process.returncode for process in processes] == [0, 0], said
    return said


@pytest.mark.slow
def test_two_processes_train_sample_and_score_as_one(tiny, tmp_path):
    settings = ["train.batch_size=7", "train.optimizer=adamw", "error=random", "controller=rcdm", "sampler.name=ddpm"]
    main, follower = two_processes(tiny, "--out", "two", *(f"--set={setting}" for setting in settings))
    assert "2 × cpu" in main
    assert "Report:" in main
    assert "Report:" not in follower
    assert "Saved" not in follower

    (two,), (one,) = (
        json.loads((tmp_path / "two/results.json").read_text())["cells"],
        rcdm.run(tiny, "one", settings)["cells"],
    )
    # Six Adam steps move a weight by about the sum of the learning rates, so another schedule would show.
    states = [
        load_file(tmp_path / name / cell["model"] / "state.safetensors") for name, cell in (("one", one), ("two", two))
    ]
    torch.testing.assert_close(*states, atol=2e-6, rtol=1e-3)

    checkpoint = f"predictor={{checkpoint='two/{two['model']}/model.safetensors'}}"
    (same,) = rcdm.run(tiny, "same", [*settings, checkpoint])["cells"]
    images = stored("two", two)["images"]
    assert np.array_equal(images, stored("same", same)["images"])
    assert len(np.unique(images, axis=0)) == 11
    assert two["metrics"] == pytest.approx(same["metrics"], rel=1e-9)
    assert two["evaluations_per_sample"] == same["evaluations_per_sample"]


TRAINING_ON_TWO = """
import os, signal, sys
import rcdm
from rcdm import testing
from rcdm.registry import get_predictor, get_process
from rcdm.training import run, step

step.rows_at_once = lambda process: 3  # so one process makes two passes a step, and the other makes one
run._write_previews = lambda *_: None
advance, follower = step.Trainer.advance, os.environ["RANK"] == "1"

def train(folder, save_seconds, at=None, number=None):
    def signalled(self):
        if self.step == at and (follower or number == signal.SIGKILL):
            os.kill(os.getpid(), number)
        advance(self)

    step.Trainer.advance = signalled
    options = rcdm.Train(steps=12, batch_size=7, precision="fp32", probes=8, save_seconds=save_seconds)
    predictor = get_predictor("unet", widths=[8], dropout=0.1)
    return rcdm.train(testing.oracle().data, predictor, get_process("gaussian"), options, folder).digest

if sys.argv[1] == "first":
    try:
        train("broken", 1000, 3, signal.SIGTERM)
    except KeyboardInterrupt:
        print("stopped", flush=True)
    train("broken", 0 if follower else 1000, 8, signal.SIGKILL)
else:
    print("same:", train("broken", 1000) == train("whole", 1000))
"""


@pytest.mark.slow
def test_two_processes_with_muon_agree_to_stop_and_resume_after_a_kill():
    """Only the follower gets the SIGTERM, and only its clock asks for the later saves."""
    main, follower = finish(start_two("-c", TRAINING_ON_TWO, "first"))
    assert "stopped" in main and "stopped" in follower, main
    assert "Resuming training at step 4" in main
    main, follower = finish(start_two("-c", TRAINING_ON_TWO, "second"))
    assert "Resuming training at step 8" in main
    assert "same: True" in main and "same: True" in follower


def short_training(data=None, folder=None, **options):
    options = rcdm.Train(**{"steps": 2, "batch_size": 8, "precision": "fp32", "probes": 8} | options)
    data = testing.oracle().data if data is None else data
    return rcdm.train(data, get_predictor("unet", widths=[8]), get_process("gaussian"), options, folder)


@pytest.mark.slow
def test_the_weights_are_scanned_only_when_they_are_saved(monkeypatch):
    scanned, next_loss = [], Trainer.next_loss
    monkeypatch.setattr(Trainer, "next_loss", lambda self: scanned.append(self.step) or next_loss(self))
    short_training(steps=25, save_seconds=0)
    assert scanned == [25]


@pytest.mark.slow
def test_a_split_batch_trains_as_a_whole_one(monkeypatch):
    whole = short_training(steps=4, optimizer="adamw", warmup=0)
    monkeypatch.setattr("rcdm.training.step.rows_at_once", lambda process: 3)
    split = short_training(steps=4, optimizer="adamw", warmup=0)
    torch.testing.assert_close(split.module.state_dict(), whole.module.state_dict(), atol=2e-5, rtol=0)


HOST = """
import random, signal
import numpy, torch, rcdm
from accelerate import Accelerator
from accelerate.state import is_initialized
from rcdm import testing
from rcdm.registry import get_predictor, get_process

def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    generators = torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist(), random.getstate()
    return handlers, generators, torch.is_grad_enabled(), torch.get_num_threads()

def train(folder):
    options, before = rcdm.Train(steps=2, batch_size=4, precision="fp32", probes=8), state()
    model = rcdm.train(data, get_predictor("unet", widths=[8], dropout=0.1), get_process("gaussian"), options, folder)
    assert state() == before
    return model.digest

data = testing.oracle().data
signal.signal(signal.SIGTERM, print)
first = train("out")
assert not is_initialized()
host = Accelerator(mixed_precision="bf16")
with torch.inference_mode():
    assert train(None) == first
assert host.mixed_precision == "bf16"
"""


@pytest.mark.slow
def test_training_leaves_its_host_as_it_found_it():
    done = subprocess.run([sys.executable, "-c", HOST], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_hosts_own_handler_gets_its_signal_once_the_state_is_saved(monkeypatch, tmp_path):
    advance, saved = Trainer.advance, []
    monkeypatch.setattr(Trainer, "advance", lambda self: (signal.raise_signal(signal.SIGTERM), advance(self)))
    previous = signal.signal(signal.SIGTERM, lambda *_: saved.extend(tmp_path.glob("out/*/state.safetensors")))
    try:
        with pytest.raises(KeyboardInterrupt):
            short_training(folder="out")
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert len(saved) == 1


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not result.is_meta:
            self.values = max(self.values, result.numel())
        return result


@pytest.mark.slow
def test_fifty_thousand_classes_need_no_table_of_samples_by_classes():
    images = np.random.default_rng(0).integers(0, 256, (50_000, 8, 8, 1), np.uint8)
    data = rcdm.Data(rcdm.Space((1, 8, 8), tuple(map(str, range(50_000)))), images, np.arange(50_000))
    with LargestTensor() as largest:
        model = short_training(data)
    assert largest.values < 30_000_000
    assert model.process.summary.moments.means.shape == (1, 64)


def test_large_pictures_go_through_the_network_a_few_at_a_time():
    images = np.zeros((2, 512, 512, 3), np.uint8)
    data, rows = rcdm.Data(rcdm.Space((3, 512, 512)), images, np.full(2, -1)), []
    process, predictor = get_process("gaussian").on(data.space), get_predictor("unet", widths=[1], patch=8)
    trainer = Trainer(data, predictor, process, rcdm.Train(batch_size=9, precision="fp32"), cluster())
    trainer.module.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    trainer.advance()
    assert rows == [2, 2, 2, 2, 1]


@pytest.mark.parametrize("allocate", [torch.empty, np.empty])
def test_running_out_of_memory_names_the_setting(allocate, monkeypatch):
    monkeypatch.setattr(Trainer, "advance", lambda self: allocate(2**55))
    with pytest.raises(rcdm.RunFailed, match=r"out of memory; lower train\.batch_size"):
        short_training()


def test_other_errors_are_not_taken_for_a_lack_of_memory():
    with pytest.raises(RuntimeError, match="size of tensor"), devices.out_of_memory("anything"):
        torch.ones(2) + torch.ones(3)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine that cannot compile for a GPU")
def test_nothing_is_compiled_where_that_cannot_work():
    assert not devices.worth_compiling(torch.device("cuda"), 10**6)
    with pytest.raises(rcdm.BadInput, match="set compile to false"):
        devices.require_compiler(torch.device("cuda"))


def test_apples_gpu_is_used_if_there_is_no_other(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert Cluster().device.type == "mps"
    assert devices.fastest_precision(torch.device("mps")) == "fp32"


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["ddpm", "dpm-solver++", "heun", "euler-maruyama", "udm"])
@pytest.mark.parametrize("name", ["constant", "rcdm", "pid", "observer", "apg", "cfg-rescale"])
def test_the_step_loop_never_reads_a_value_back(sampler, name):
    """Meta tensors have no values, so anything that would make a GPU wait for the host raises."""
    errors = [fault("random"), fault("label-flip"), fault("drift", branch="conditional")]
    generation = rcdm.Generation(rcdm.load().to("meta"), get_sampler(sampler, steps=2), errors, control(name))
    assert [step.x.device.type for step in generation.steps(range(2))] == ["meta", "meta"]


@cuda
@pytest.mark.parametrize(
    ("precision", "compile", "least"), [("fp32", False, 35), ("bf16", False, 22), ("bf16", True, 22)]
)
def test_a_gpu_gives_the_cpus_samples(mnist, precision, compile, least):
    made = rcdm.sample(rcdm.load().to("cuda"), 20, precision=precision, compile=compile)
    assert psnr(made.samples, rcdm.sample(mnist, 20).samples) > least


@cuda
@pytest.mark.parametrize("name", ["pid", "observer", "auto"])
def test_a_gpu_never_waits_inside_the_step_loop(name):
    steps = rcdm.Generation(rcdm.load().to("cuda"), get_sampler("ddpm"), fault("fixed"), control(name)).steps(range(8))
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(steps)) == 20
    finally:
        torch.cuda.set_sync_debug_mode("default")


@cuda
@pytest.mark.parametrize("compile", [False, True])
def test_a_gpu_trains(compile):
    options = rcdm.Train(steps=200, compile=compile)
    model = rcdm.train(testing.oracle().data, get_predictor("unet"), get_process("gaussian"), options, "out")
    assert model.device.type == "cuda"
    oracle = testing.oracle()
    distances = torch.cdist(final(model, 40).cpu().flatten(1), oracle.predictor.means.flatten(1))
    assert (distances.argmin(1) % 4 == torch.arange(40) % 4).float().mean() > 0.9
