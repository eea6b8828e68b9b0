"""Messages and progress bars. They go to standard error, and only from the main process."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console, RenderableType

_follower = os.environ.get("RANK", "0") != "0"
out = Console(markup=False, highlight=False, emoji=False, quiet=_follower)
err = Console(stderr=True, markup=False, highlight=False, emoji=False, quiet=_follower)
_spoke = time.monotonic()  # shared, so that a sweep of short cells is heard from too


def show(content: RenderableType) -> None:
    """Print a table. A file or a pipe has no width to wrap it to."""
    wide = out if out.is_terminal else Console(markup=False, highlight=False, emoji=False, quiet=_follower, width=240)
    wide.print(content)


def say(message: str) -> None:
    err.print(message, soft_wrap=True)


def duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{max(1, seconds):.0f} s"


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `update(done, note="")`. A terminal gets a bar, and a log gets a line every half minute."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    text = TextColumn("{task.description}", markup=False)
    columns = (text, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    started = time.monotonic()
    with Progress(*columns, console=err, transient=True, disable=not err.is_terminal) as bar:
        task = bar.add_task(title, total=total, completed=done)

        def update(count: int, note: str = "") -> None:
            global _spoke
            bar.update(task, completed=count, description=f"{title} {note}")
            if not err.is_terminal and (now := time.monotonic()) - _spoke > 30 and count > done:
                left = (now - started) * (total - count) / (count - done)
                say(f"{title} {note} {count}/{total}, about {duration(left)} left")
                _spoke = now

        yield update


def size(count: float) -> str:
    """Bytes, to three digits."""
    return f"{count / 1e9:.3g} GB" if count >= 999.5e6 else f"{count / 1e6:.3g} MB"
