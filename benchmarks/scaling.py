"""Ten times the samples, and ten times the cells, through the command line."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import psutil
from measure import Cost, Row


def _cost(samples: int, cells: int) -> Cost:
    sweep = f"sweep=[{{'error.delta'={[(k + 1) / 100 for k in range(cells)]}}}]"
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"--set={s}" for s in (f"evaluate.samples={samples}", "sampler.steps=5", sweep)]
        started = time.perf_counter()
        command = [sys.executable, "-m", "rcdm", "run", "quickstart", "--out", folder, *settings]
        process, peak = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
        while process.poll() is None:  # a child's ru_maxrss would start at this process's own size
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
        if process.returncode:
            raise RuntimeError(f"{command} failed")
        return Cost(time.perf_counter() - started, peak / 1e6)


def compare() -> Iterator[Row]:
    for work, small, large in (
        ("10,000 samples against 1,000", (1000, 1), (10_000, 1)),
        ("50 cells against 5", (250, 5), (250, 50)),
    ):
        ours, peer = _cost(*small), _cost(*large)
        yield Row(f"{work}, ourselves", peer, ours, f"memory × {peer.megabytes / ours.megabytes:.2f}")
