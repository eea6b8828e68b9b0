"""Time and peak memory."""

import statistics
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, ClassVar

import psutil
import torch
from attrs import frozen


@frozen
class Cost:
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.3g} s, {self.megabytes:,.0f} MB"


@frozen
class Row:
    HEADER: ClassVar[str] = "| Work | Peer | Ours | Peer ÷ ours | Note |\n|---|---|---|---|---|"

    work: str
    peer: Cost
    ours: Cost
    note: str = ""

    def __str__(self) -> str:
        return (
            f"| {self.work} | {self.peer} | {self.ours} | {self.peer.seconds / self.ours.seconds:.2f} | {self.note} |"
        )


def log(message: str) -> None:
    print(f"  {message}", file=sys.stderr, flush=True)


def measured(work: Callable[[], Any]) -> tuple[Cost, Any]:
    """Memory is the GPU's peak if there is one, and otherwise the peak resident size of this process."""
    gpu, process, done, sizes = torch.cuda.is_available(), psutil.Process(), threading.Event(), []

    def watch() -> None:
        while True:
            sizes.append(process.memory_info().rss)
            if done.wait(0.05):
                return

    if gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    started = time.perf_counter()
    result = work()
    if gpu:
        torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    done.set()
    watcher.join()
    return Cost(seconds, (torch.cuda.max_memory_allocated() if gpu else max(sizes)) / 1e6), result


def alternated(works: list[Callable[[], Any]], rounds: int) -> list[Cost]:
    """The median cost of each, taking turns so that all meet the same noise. The first round warms up."""
    costs = [[measured(work)[0] for work in works] for _ in range(rounds + 1)][1:]
    return [
        Cost(statistics.median(c.seconds for c in own), max(c.megabytes for c in own))
        for own in zip(*costs, strict=True)
    ]
