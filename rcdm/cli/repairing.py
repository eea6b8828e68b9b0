"""`rcdm repair`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from rcdm.base import console
from rcdm.base.exceptions import BadInput
from rcdm.base.storage import require_writable
from rcdm.calibration.budget import Budget
from rcdm.cli.estimating import previewed
from rcdm.cli.sources import with_reference
from rcdm.runs.placing import Placing
from rcdm.sampling.usage import calls_of
from rcdm.tasks import repairing


def repair(
    source: str,
    signature: str | None,
    healthy: str | None,
    prompts: Path | None,
    network: Path | None,
    format: repairing.RepairFormat,
    no_bias: bool,
    size: str | None,
    samples: int | None,
    memory: str | None,
    dry_run: bool,
    out: Path,
    steps: int | None,
    settings: Sequence[str],
) -> None:
    out = out.expanduser()
    if out.exists():
        raise BadInput(f"{out} exists; delete it, or choose another --out")
    if format == "lora":
        from rcdm.pipelines import lora  # it imports diffusers, which is optional

        lora.check_name(out)
    require_writable(out)
    budget = Budget.of(samples, size, memory, steps)
    opened = partial(with_reference, source, signature, healthy, prompts, settings, network)
    if previewed("repair", opened, dry_run, budget.memory, network=network, samples=samples, size=size, steps=steps):
        return
    cell, model, original = opened(Placing(budget.memory))
    fitted = repairing.repair(
        model,
        original,
        calls_of(model, cell.sampler, cell.controller),
        format=format,
        bias=not no_bias,
        samples=samples,
        size=size,
        memory=memory,
        steps=steps,
        error=cell.error,
        seed=cell.seed,
        precision=cell.evaluate.precision,
    )
    fitted.save(out)
    console.out.print(f"{fitted}\nWrote {out}", soft_wrap=True)
    if format == "lora":
        console.out.print(f"Load it with:\n{fitted.loading_lines(out)}", soft_wrap=True)
