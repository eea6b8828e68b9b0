"""Ten times the samples, and ten times the cells, through the command line."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from measure import Cost, Row


def _cost(samples: int, cells: int) -> Cost:
    sweep = f"sweep=[{{'error.delta'={[(k + 1) / 100 for k in range(cells)]}}}]"
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"--set={s}" for s in (f"evaluate.samples={samples}", "sampler.steps=5", sweep)]
        started = time.perf_counter()
        command = [sys.executable, "-m", "rcdm", "run", "quickstart", "--out", folder, *settings]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError(f"{command} failed")
        return Cost(time.perf_counter() - started, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3))


def compare() -> Iterator[Row]:
    for work, small, large in (
        ("10,000 samples against 1,000", (1000, 1), (10_000, 1)),
        ("50 cells against 5", (250, 5), (250, 50)),
    ):
        ours, peer = _cost(*small), _cost(*large)
        yield Row(f"{work}, ourselves", peer, ours, f"memory × {peer.megabytes / ours.megabytes:.2f}")
