import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import control, fault, psnr, stored
from safetensors.torch import load_file

import rcdm
from rcdm import testing
from rcdm.registry import get_predictor, get_process, get_sampler

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def two_processes(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "rcdm", "run", *map(str, arguments)],
            env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in "01"
    ]
    said = [process.communicate(timeout=300)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], said
    return said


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
def test_a_gpu_trains():
    model = rcdm.train(testing.oracle().data, get_predictor("uvit"), get_process("gaussian"), rcdm.Train(steps=200))
    assert model.device.type == "cuda"
    assert model.signature.probes(model.process, 10).scale < 0.3
