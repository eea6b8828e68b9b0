"""Memory, disk and time of `compress`, `repair` and `diagnose` on random Flux models of growing depth, on a CPU.

    OMP_NUM_THREADS=1 python benchmarks/memory.py

Each task runs in a fresh process, beside its own dry run. It needs Linux and the `dev` extra; see docs/memory.md.
"""

import argparse
import ctypes
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil
import shapes
from accelerate import init_empty_weights

import rcdm
from rcdm.base.devices import keep_freed_memory
from rcdm.calibration.store import Store
from rcdm.core.sketch import stored_bytes
from rcdm.pipelines.calling.hollow import hollow_pipeline
from rcdm.runs.placing import Placing
from rcdm.runs.source import open_source
from rcdm.tasks.networks import with_network

TASKS = ("compress", "repair", "diagnose")
OPTIONS: dict[str, dict[str, Any]] = {
    "compress": {"bits": 4.5, "samples": 4},
    "repair": {"samples": 4, "steps": 8},
    "diagnose": {"samples": 4},
}
FIGURES = {"memory": "Beyond the networks, MB", "host": "Whole process, MB", "disk": "Disk, MB", "seconds": "CPU s"}


def bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def own_memory() -> int:
    """The resident size without mapped files, which are the libraries and the healthy weights."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


@contextmanager
def watched(read: Callable[[], int]) -> Iterator[list[int]]:
    """Yields a list that gains a reading every 10 ms."""
    readings, done = [read()], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            readings.append(read())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield readings
    finally:
        done.set()
        watcher.join()


def one(task: str, folder: Path, side: int) -> dict[str, Any]:
    """The estimate and the measurement of one task, on the pipeline in `folder`. `compress` must come first."""
    keep_freed_memory()  # as the commands do
    scratch, file, disk = Path(tempfile.mkdtemp(dir=folder)), folder / "compressed", [0]
    os.environ["XDG_CACHE_HOME"] = str(scratch)
    given = {
        "prompts": list("abcdefgh"),
        "height": side,
        "width": side,
        "steps": 4,
        "arguments": ["max_sequence_length=16"],
    }
    source, settings = str(folder / "pipeline"), [f"predictor.{key}={json.dumps(x)}" for key, x in given.items()]
    options, network = OPTIONS[task], None if task == "compress" else file
    needs = rcdm.estimate(task, open_source(source, settings, Placing(dry=True))[1], network=network, **options)  # type: ignore[arg-type]

    healthy = open_source(source, settings, Placing())[1]
    degraded, delete = with_network(healthy, network) if network else None, Store.delete

    def deleting(store: Store) -> None:
        disk.append(bytes_in(scratch))  # the calibration shrinks only here
        delete(store)

    ctypes.CDLL(None).malloc_trim(0)
    with watched(own_memory) as memory, mock.patch.object(Store, "delete", deleting):
        started = time.thread_time()
        if task == "compress":
            made = rcdm.compress(healthy, **options)
            made.save(file)
        else:
            getattr(rcdm, task)(degraded, healthy=healthy, **options)
        seconds = time.thread_time() - started
    second = made.bytes if task == "compress" else 0
    measured = {
        "memory": max(memory) - memory[0] - second,
        "host": max(memory) + psutil.Process().memory_info().shared,
        "disk": max(*disk, bytes_in(scratch) + second),
        "seconds": seconds,
    }
    estimated = {"memory": needs.device_memory, "host": needs.host_memory, "disk": needs.disk, "seconds": needs.seconds}
    return {"weights": stored_bytes(healthy.module), "measured": measured, "estimated": estimated}


def save_pipeline(folder: Path, width: int, depth: int) -> None:
    with rcdm.seeded_torch(0):
        shapes.small_flux(width, depth).save_pretrained(folder / "pipeline")


def report(results: dict[str, list[dict[str, Any]]]) -> None:
    print(f"Measured / estimated.\n\n| Task | Weights, MB | {' | '.join(FIGURES.values())} |\n{'|---' * 6}|")
    for task, runs in results.items():
        for run in runs:
            pairs = (
                [run[side][key] / (1 if key == "seconds" else 1e6) for side in ("measured", "estimated")]
                for key in FIGURES
            )
            print(f"| `{task}` | {run['weights'] / 1e6:.0f} | {' | '.join(f'{a:.1f} / {b:.1f}' for a, b in pairs)} |")
    print()
    for task, runs in results.items():
        slope = np.polyfit([run["weights"] for run in runs], [run["measured"]["memory"] for run in runs], 1)[0]
        print(f"`{task}` grows by {slope:.2f} bytes for each byte of weights.")


def report_large() -> None:
    print(f"\n| Model | Task | Device, GB | Least, GB | Host, GB | Disk, GB |\n{'|---' * 6}|")
    for name, (build, precision, steps) in shapes.LARGE.items():
        with init_empty_weights():
            empty = build().to(precision)
        pipeline = hollow_pipeline(empty)  # so that its calls are counted once for all three tasks
        calls = [{"height": 1024, "width": 1024, "num_inference_steps": steps}]
        for task in TASKS:
            with tempfile.NamedTemporaryFile() as file:  # only the size of the degraded network is looked at
                file.truncate(int(4.5 / 8 * rcdm.pipelines.networks_of(pipeline).popitem()[1].num_parameters()))
                options: dict[str, Any] = {"bits": 4.5} if task == "compress" else {"network": file.name}
                needs = rcdm.estimate(task, pipeline, calls=calls, device="cuda", memory="24GB", **options)  # type: ignore[arg-type]
            sizes = needs.device_memory, needs.least_memory, needs.host_memory, needs.disk
            print(f"| {name} | `{task}` | {' | '.join(f'{x / 1e9:.1f}' for x in sizes)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--width", type=int, default=320)
    parser.add_argument("--depths", type=int, nargs="+", default=[2, 4, 6], help="in single blocks")
    parser.add_argument("--side", type=int, default=32, help="of the pictures")
    parser.add_argument("--large", action="store_true", help="only estimate FLUX.1-dev and SDXL, for a GPU of 24 GB")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        return print(json.dumps(one(arguments.one[0], Path(arguments.one[1]), arguments.side)))
    if arguments.large:
        return report_large()
    results: dict[str, list[dict[str, Any]]] = {task: [] for task in TASKS}
    for depth in arguments.depths:
        with tempfile.TemporaryDirectory() as folder:
            save_pipeline(Path(folder), arguments.width, depth)
            for task in TASKS:
                line = [sys.executable, __file__, "--side", str(arguments.side), "--one", task, folder]
                results[task].append(json.loads(subprocess.check_output(line)))
    return report(results)


if __name__ == "__main__":
    main()
