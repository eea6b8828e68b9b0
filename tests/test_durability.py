import errno
import json
import multiprocessing
import os
import random
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ON_MIXTURE
from safetensors.torch import load_file, save_file

import rcdm
from rcdm.base import tensor_files
from rcdm.cli import main
from rcdm.runs.folder import claimed
from rcdm.training.step import Trainer


def contents(folder, *patterns):
    files = (file for pattern in patterns for file in Path(folder).glob(pattern))
    return {file.relative_to(folder): rcdm.toolkit.file_digest(file) for file in files}


def outcome(folder):
    cells = json.loads((Path(folder) / "results.json").read_text())["cells"]
    return contents(folder, "models/*/*.safetensors", "cells/*/samples.npz"), [cell["metrics"] for cell in cells]


def command(arguments, started):
    started.set()
    main(arguments)


@pytest.mark.slow
def test_thirty_kills_end_bit_identical(tiny):
    """Each process is forked with torch already imported, so that the kills land in the work and not in start-up.

    The clock only spreads the kills over the run. The outcome must be the same wherever they land.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "rcdm.api", "rcdm.cli.runs", "rcdm.training.previews", __name__])
    sweep = 'sweep=[{error=["random"],"controller.w"=[0,1]}]'
    settings = ["train.steps=45", "predictor.dropout=0.1", "evaluate.samples=200", "sampler.name=ddpm", sweep]

    def launch(folder, *more):
        arguments = ["run", str(tiny), "--out", str(tiny.parent / folder), *(f"--set={s}" for s in (*settings, *more))]
        process = context.Process(target=command, args=(arguments, started := context.Event()))
        process.start()
        while not started.wait(1):
            assert process.is_alive() or started.is_set()
        return process, time.monotonic()

    process, began = launch("unbroken", "train.save_seconds=1e9")
    process.join()
    assert process.exitcode == 0
    seconds, chance, kills, rounds = time.monotonic() - began, random.Random(0), 0, 0
    while kills < 30:
        rounds, patience, earlier = rounds + 1, 0.3, kills
        while True:
            process, _ = launch(f"broken{rounds}", "train.save_seconds=0.05")
            process.join(chance.uniform(0.05, patience) * seconds)
            if process.exitcode is None:
                with suppress(ProcessLookupError):  # it may have ended since
                    os.kill(process.pid, [signal.SIGKILL, signal.SIGTERM, signal.SIGINT][kills % 3])
                kills, patience = kills + 1, patience * 1.2
                process.join()
            else:
                assert process.exitcode == 0
                break
        assert outcome(f"broken{rounds}") == outcome("unbroken")
        assert not list(Path(f"broken{rounds}").rglob("*.partial"))
        if kills == earlier:  # the machine was slower when the run was timed
            seconds /= 2


def test_finished_cells_are_reused_and_a_long_cell_resumes(monkeypatch):
    made, batch = [], rcdm.Generation.batch

    def counted(self, indices, label=None):
        made.append(indices.start)
        if made == [0, 10, 20]:
            raise KeyboardInterrupt
        return batch(self, indices, label)

    monkeypatch.setattr(rcdm.Generation, "batch", counted)
    with pytest.raises(KeyboardInterrupt):
        rcdm.run(ON_MIXTURE, "out")
    rcdm.run(ON_MIXTURE, "out")
    assert made == [0, 10, 20, 20]
    rcdm.run(ON_MIXTURE | {"sweep": [{"error": ["none", "fixed", "gain"]}]}, "out")
    assert made[4:] == [0, 10, 20] * 2  # one clean run serves all three


@pytest.mark.slow
def test_a_change_gets_new_results_and_keeps_the_old(tiny, tmp_path):
    first = rcdm.run(tiny, "out")["cells"][0]
    before = contents("out", "models/*/*", "cells/*/*")
    with np.load("data.npz") as file:
        np.savez("other.npz", images=255 - file["images"], labels=file["labels"])
    changed = [
        rcdm.run(tiny, "out", [setting])["cells"][0] for setting in ("train.lr=0.01", "seed=1", "sampler.steps=4")
    ]
    (tmp_path / "other.npz").replace("data.npz")
    changed.append(rcdm.run(tiny, "out")["cells"][0])
    assert len({cell["metrics"]["fd_pixels"] for cell in (first, *changed)}) == 5
    assert before.items() <= contents("out", "models/*/*", "cells/*/*").items()
    kept = [json.loads(file.read_text())["cells"][0] for file in tmp_path.glob("out/history/*/results.json")]
    assert first["metrics"] in [cell["metrics"] for cell in kept]

    folders = set()
    for cell in (first, changed[0]):
        shutil.copy(tmp_path / "out" / cell["model"] / "model.safetensors", "same-name.safetensors")
        recipe = {"predictor": {"checkpoint": "same-name.safetensors"}, "evaluate": {"samples": 8}}
        folders.add(rcdm.run(recipe, "out")["cells"][0]["samples"])
    assert len(folders) == 2


def test_a_folder_takes_one_run_at_a_time_and_no_strangers_files(tmp_path):
    with claimed(tmp_path / "out"), pytest.raises(rcdm.RunFailed, match="another run is using"):
        rcdm.run(ON_MIXTURE, "out")
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(rcdm.BadInput, match="not a run folder"):
        rcdm.run(ON_MIXTURE, ".")
    assert (tmp_path / "report.html").read_text() == "mine"


def test_a_full_disk_stops_clearly_and_the_run_carries_on(cli, tiny, monkeypatch):
    calls, fsync = [], os.fsync

    def filling(descriptor):
        calls.append(descriptor)
        if list(Path("out").glob("models/*/state.safetensors")):
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", filling)
        assert "No space left on device" in cli("run", tiny, "--out", "out", "--set", "train.save_seconds=0", status=1)
    assert "Resuming training at step 1" in cli("run", tiny, "--out", "out").messages
    rcdm.run(tiny, "unbroken")
    assert outcome("out") == outcome("unbroken")


def test_a_non_finite_loss_keeps_the_last_good_state(cli, tiny, monkeypatch):
    advance = Trainer.advance

    def spoiled(self):
        if self.step == 2:
            next(self.module.parameters()).data.fill_(torch.inf)
        advance(self)

    monkeypatch.setattr(Trainer, "advance", spoiled)
    assert "from step 2 is kept" in cli("run", tiny, "--out", "out", "--set", "train.save_seconds=0", status=1)
    assert all(x.isfinite().all() for x in load_file(next(Path("out").glob("models/*/state.safetensors"))).values())


@pytest.mark.parametrize(
    "wild",
    [
        {"process.clip": [False], "controller.w": [5000]},
        {"evaluate.precision": ["fp16"], "error": [{"name": "input-offset", "delta": 1e6}]},
    ],
)
def test_a_diverged_cell_is_not_scored_and_the_sweep_goes_on(tmp_path, wild):
    recipe = {"sampler": {"steps": 10}, "evaluate": {"samples": 2}, "sweep": [wild, {"controller.w": [1]}]}
    diverged, fine = rcdm.run(recipe, "out")["cells"]
    assert (diverged["status"], diverged["metrics"], fine["status"]) == ("diverged", {}, "ok")
    assert "diverged: 2 samples" in (tmp_path / "out/report.html").read_text()


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize("load", [rcdm.load, rcdm.Signature.load])
def test_truncated_foreign_and_newer_files_are_named(load, tmp_path, monkeypatch):
    whole = rcdm.locate("builtin:mnist-unet").read_bytes()
    (tmp_path / "truncated").write_bytes(whole[:-100])
    (tmp_path / "checksum").write_bytes(whole[:-100] + bytes(100))
    torch.save(Trap(), "pickled")
    save_file({"x": torch.zeros(1)}, "not written by rcdm")
    with monkeypatch.context() as patch:
        patch.setattr(tensor_files, "FORMAT", tensor_files.FORMAT + 1)
        rcdm.toolkit.write_tensors(tmp_path / "newer", "checkpoint", {}, {})
    for name in ("truncated", "checksum", "pickled", "not written by rcdm", "newer"):
        with pytest.raises(rcdm.BadInput, match=f"{name} .*{name}"):
            load(name)
    assert not (tmp_path / "sprung").exists()
