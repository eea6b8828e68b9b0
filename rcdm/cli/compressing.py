"""`rcdm compress`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rcdm.base import console
from rcdm.base.exceptions import BadInput
from rcdm.base.storage import require_writable, write_bytes
from rcdm.calibration.budget import Budget
from rcdm.cli.estimating import previewed
from rcdm.cli.sources import setting
from rcdm.compression.goal import check_goal
from rcdm.compression.page import page_of
from rcdm.compression.result import free_places
from rcdm.compression.timed import networks_in
from rcdm.runs.placing import Placing
from rcdm.runs.source import open_source
from rcdm.sampling.usage import calls_of
from rcdm.tasks import compressing
from rcdm.tasks.networks import format_for, format_named


def compress(
    source: str,
    bits: float | None,
    size: str | None,
    min_psnr: float | None,
    format: str | None,
    prompts: Path | None,
    out: Path,
    samples: int | None,
    memory: str | None,
    dry_run: bool,
    settings: Sequence[str],
) -> None:
    out = out.expanduser()
    writer = format_named(format) if format else format_for(out)
    check_goal(writer, bits, size, min_psnr)
    budget = Budget.of(samples, size, memory)
    free_places(out, writer, [""])
    require_writable(page := out.with_name(f"{out.name}.html"))
    if page.exists():
        raise BadInput(f"{page} exists; delete it, or choose another --out")
    opened = partial(open_source, source, [*settings, *setting("predictor.prompts", prompts), "error=none"])
    goal: dict[str, Any] = {"format": writer, "bits": bits, "size": size, "min_psnr": min_psnr, "samples": samples}
    if previewed("compress", lambda placing: (*opened(placing), None), dry_run, budget.memory, **goal):
        return
    cell, model = opened(Placing(budget.memory))
    free_places(out, writer, list(networks_in(model.module)))  # several networks have names of their own
    calls = calls_of(model, cell.sampler, cell.controller)
    made = compressing.compress(model, calls, **goal, memory=memory, seed=cell.seed)
    made.save(out)
    write_bytes(page, page_of(made, out.name))
    console.out.print(
        f"{made}\nWrote {out}, and {page} about it. Load it with:\n\n{made.loading_lines(out)}", soft_wrap=True
    )
