"""`rcdm.estimate`, and holding a task within its memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

import torch
from attrs import evolve

from rcdm.base.devices import full_precision
from rcdm.base.exceptions import BadInput
from rcdm.calibration.blocks import BlockWalk
from rcdm.calibration.budget import Budget
from rcdm.compression.goal import check_goal
from rcdm.compression.layout import Layout
from rcdm.core.format import Format
from rcdm.core.model import Model
from rcdm.core.program import Program
from rcdm.core.signature import Signature
from rcdm.core.streaming import is_streamed, resident
from rcdm.core.timed_format import TimedFormat
from rcdm.estimates.dry_run import DryRun, Uncountable
from rcdm.estimates.needs import Job, Needs
from rcdm.estimates.phases import Task
from rcdm.estimates.placement import Placement, Side, work_device
from rcdm.tasks.networks import format_named
from rcdm.tasks.subjects import Calls, programs_of

_BITS_FOR_A_PSNR = 8  # the size of the file is not known beforehand


@torch.inference_mode(False)
@torch.no_grad()
@full_precision()
def estimate(
    task: Task,
    subject: Any,
    healthy: Any = None,
    calls: Calls = None,
    *,
    network: str | Path | None = None,
    format: str | Format = "sdnq",
    bits: float | None = None,
    size: int | str | None = None,
    min_psnr: float | None = None,
    samples: int | None = None,
    memory: int | str | None = None,
    steps: int | None = None,
    device: torch.device | str | None = None,
) -> Needs:
    """The memory, disk and time that "compress", "repair" or "diagnose" would take with these arguments.

    No weight is read and nothing is written. A pipeline's parts may be on the meta device, and are then taken to be
    placed as the commands would place them. `device` may name a GPU that this machine lacks.
    """
    if task not in get_args(Task):
        raise BadInput(f"task must be 'compress', 'repair' or 'diagnose', got {task!r}")
    budget = Budget.of(samples, size, memory, steps)
    healthy = subject if task == "compress" or (network and healthy is None) else healthy
    reference = _hollow(healthy) if _is_a_network(healthy) else None
    program, signature, _ = programs_of(
        reference or _hollow(subject), None if reference else healthy, calls, (), 0, "fp32"
    )
    sides = [Side.of(x) for x in (healthy, subject) if _is_a_network(x)]
    own = sides[-1].device
    device = work_device(own, device) if device or task == "compress" or sides[-1].is_empty else own
    dry_run, placement, layout = DryRun(program), Placement.of(sides, device, budget.memory), None
    if task == "compress":
        format = format_named(format) if isinstance(format, str) else format
        check_goal(format, bits, size, min_psnr)
        if not isinstance(format, TimedFormat):
            layout = Layout(dry_run.network, format, lambda _: None)
        placement = placement.with_file(file_size(layout, bits, budget, min_psnr), movable=True)
    elif network:
        placement = placement.with_file(_bytes_in(Path(network).expanduser()), movable=placement.streamed)
    signature = None if reference else signature or Signature.pending()
    return Job(task, dry_run, placement, budget, signature, layout, min_psnr is not None).needs()


def _is_a_network(subject: Any) -> bool:
    return not (subject is None or isinstance(subject, Signature | str | Path))


def _hollow(subject: Any) -> Any:
    """Making a pipeline's program runs its network, so a pipeline loses its weights first."""
    if isinstance(subject, Model):
        return subject
    from rcdm.pipelines.calling.hollow import hollow_pipeline  # it imports diffusers, which is optional

    return hollow_pipeline(subject)


def _bytes_in(path: Path) -> int:
    if not path.exists():
        raise BadInput(f"{path}: no such file or folder")
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())


def file_size(layout: Layout | None, bits: float | None, budget: Budget, min_psnr: float | None) -> int:
    """The bytes that a compressed network may take. For a PSNR they are a guess."""
    if layout is None:
        return 0
    return layout.size_for(bits, budget.size) if min_psnr is None else _BITS_FOR_A_PSNR * layout.parameters // 8


def arranged_to_compress(
    subject: Any, program: Program, device: torch.device, budget: Budget, layout: Layout | None, size: int
) -> tuple[Program, Budget]:
    """The program and the budget, lowered until the work fits. `size` is that of the file."""
    if not _needs_arranging(program, budget):
        return program, budget
    placement = Placement.of([Side.of(subject, program)], device, budget.memory).with_file(size, movable=True)
    budget, largest_run = _fitted("compress", program, placement, budget, layout=layout)
    return evolve(program, largest_run=largest_run), budget


@contextmanager
def arranged(
    task: Task,
    subjects: tuple[Any, Any],
    programs: tuple[Program, Signature | None, Program | None],
    budget: Budget,
) -> Iterator[tuple[Program, Program | None, Budget]]:
    """The degraded program, the healthy one and the budget, lowered until the work fits.

    `subjects` are what the user gave, the degraded one first, and `programs` are what `programs_of` made of them. A
    streamed network that fits is on the device meanwhile.
    """
    program, signature, healthy = programs
    if _needs_arranging(program, budget):
        sides = [Side.of(subjects[1] or subjects[0], healthy)] if healthy else []
        placement = Placement.of([*sides, Side.of(subjects[0], program)], program.device, budget.memory)
        signature = None if healthy else signature or Signature.pending()
        budget, largest_run = _fitted(task, healthy or program, placement, budget, signature)
        program = evolve(program, largest_run=largest_run)
        healthy = healthy and evolve(healthy, largest_run=largest_run)
    # A repair's calibration does this for itself.
    if task == "diagnose" and healthy and healthy.module and healthy.device.type == "cpu" != program.device.type:
        healthy = BlockWalk(healthy, program.device).program
    module = program.module
    with resident(module.modules() if module and is_streamed(module) and budget.resident else (), program.device):
        yield program, healthy, budget


def _needs_arranging(program: Program, budget: Budget) -> bool:
    return bool(budget.memory) or (program.module is not None and is_streamed(program.module))


@torch.inference_mode(False)
@torch.no_grad()
def _fitted(
    task: Task,
    program: Program,
    placement: Placement,
    budget: Budget,
    signature: Signature | None = None,
    layout: Layout | None = None,
) -> tuple[Budget, int]:
    """The budget, and the most samples in a run. Work whose needs are unknown takes as little as it can."""
    try:
        found = Job(task, DryRun(program), placement, budget, signature, layout).plan()
    except Uncountable:
        if budget.memory:
            raise
        return evolve(budget, rows=1, resident=False), 1
    return found.budget, found.largest_run
