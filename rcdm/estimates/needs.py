"""What a task will take, and how it is made to fit in the memory that it is allowed."""

import sys
from collections.abc import Iterator
from functools import cached_property

import psutil
import torch
from attrs import Factory, evolve, frozen

from rcdm.base import console
from rcdm.base.exceptions import BadInput
from rcdm.calibration.budget import Budget, in_units
from rcdm.compression.layout import Layout
from rcdm.core.signature import Signature
from rcdm.core.streaming import is_present, room_on
from rcdm.estimates.dry_run import DryRun
from rcdm.estimates.phases import Phase, Phases, Task
from rcdm.estimates.placement import Placement
from rcdm.estimates.speed import Speed
from rcdm.report.wording import counted, listed

_SLACK = 1.15  # an allocator holds more than the tensors that live in it
_ON_A_CPU, _ON_A_GPU = 32_000_000, 600_000_000  # bytes, for libraries' workspaces and a GPU's driver
_WORTH_NAMING = 0.05  # of the time


@frozen(kw_only=True)
class Needs:
    """Sizes are in bytes. `phases` has the seconds of each phase, on this machine.

    `device_memory` is the most that the work takes on `device`. On a CPU, that is the process's memory beyond the
    networks. `least_memory` is the lowest `memory` that the task would accept. `host_memory` is the size of the whole
    process, weights included. `disk` is the most that the calibration and the result take together.
    """

    device: torch.device
    device_memory: int
    least_memory: int
    host_memory: int
    disk: int
    phases: dict[str, float]
    placement: str
    notes: list[str] = Factory(list)

    @property
    def seconds(self) -> float:
        return sum(self.phases.values())

    def __str__(self) -> str:
        longest = sorted(self.phases.items(), key=lambda item: -item[1])
        shares = [f"{x / self.seconds:.0%} {name}" for name, x in longest if x > _WORTH_NAMING * self.seconds]
        where = "on the CPU, beyond the networks" if self.device.type == "cpu" else f"on {self.device}"
        lines = [
            f"Device memory: {in_units(self.device_memory)} {where}. The least is {in_units(self.least_memory)}.",
            f"Host memory: {in_units(self.host_memory)}, with the weights.",
            f"Disk: {in_units(self.disk)}.",
            f"Time: about {console.duration(self.seconds)}, of which {listed(shares, len(shares))}.",
            self.placement,
        ]
        return "\n".join(lines + self.notes)


@frozen(eq=False, slots=False)
class Arrangement:
    """One way to do a job: within this `budget`, in runs of at most `largest_run` samples."""

    job: "Job"
    budget: Budget
    largest_run: int

    @cached_property
    def counted(self) -> Phases:
        job = self.job
        return Phases(job.task, job.dry_run, job.signature, job.placement, self.budget, self.largest_run)

    @cached_property
    def phases(self) -> list[Phase]:
        return self.counted.listed(self.job.layout, self.job.to_psnr)

    @cached_property
    def memory(self) -> int:
        placement = self.job.placement
        if placement.device.type == "cpu":
            return round(_SLACK * max(phase.memory + phase.host for phase in self.phases)) + _ON_A_CPU
        return round(_SLACK * max(phase.memory for phase in self.phases)) + placement.fixed + _ON_A_GPU

    @property
    def run_sizes(self) -> list[int]:
        return [run.samples for run in self.counted.runs]


@frozen(eq=False, slots=False)
class Job:
    """A task on a subject. With a `signature`, there is no healthy network. `layout` and `to_psnr` are for compress."""

    task: Task
    dry_run: DryRun
    placement: Placement
    budget: Budget
    signature: Signature | None = None
    layout: Layout | None = None
    to_psnr: bool = False

    def _plans(self) -> Iterator[Arrangement]:
        """From the quickest to the smallest. Fewer rows cost little, and streaming a network costs much."""
        # Beside a healthy network that is held on another device, a compressed one is always walked.
        walked = self.task == "compress" and self.placement.parts_device != self.placement.device
        for resident in dict.fromkeys([not walked, not self.placement.movable]):
            plan = Arrangement(self, evolve(self.budget, resident=resident), sys.maxsize)
            yield plan
            rows, samples = plan.counted.effort.rows, max(plan.run_sizes)
            while rows > 1 or samples > 1:
                rows, samples = max(1, rows // 2), max(1, samples // 2)
                yield Arrangement(self, evolve(plan.budget, rows=rows), samples)

    @cached_property
    def _least(self) -> Arrangement:
        return Arrangement(self, evolve(self.budget, rows=1, resident=not self.placement.movable), 1)

    def plan(self) -> Arrangement:
        """The quickest that fits the budget's memory, or else the device's. Only the budget can refuse."""
        allowed = room_on(self.placement.device, self.budget.memory)
        if self.budget.memory and self._least.memory > self.budget.memory:
            raise BadInput(
                f"{self.task} cannot be done in {in_units(self.budget.memory)} of memory; "
                f"the least that would do is {in_units(self._least.memory)}"
            )
        return next((plan for plan in self._plans() if allowed is None or plan.memory <= allowed), self._least)

    def needs(self) -> Needs:
        plan, placement = self.plan(), self.placement
        half = next((x.dtype for x in self.dry_run.network.parameters() if x.itemsize == 2), torch.bfloat16)
        # A plan for a GPU that is not here is timed on the CPU.
        here, devices = is_present(placement.device), (placement.device, placement.parts_device)
        speed, parts_speed = (Speed(device if here else torch.device("cpu"), half) for device in devices)
        on_host = plan.memory if placement.device.type == "cpu" else max(phase.host for phase in plan.phases)
        notes = [] if here else [f"There is no {placement.device.type} device here, so the time is this CPU's."]
        if self.task == "compress" and self.layout is None:
            notes.append("This covers the calibration alone, and not the export or the timing of the layers.")
        if plan.memory > (room_on(placement.device, self.budget.memory) or plan.memory):
            notes.append("That is more memory than the device has free.")
        return Needs(
            device=placement.device,
            device_memory=plan.memory,
            least_memory=min(plan.memory, self._least.memory),
            host_memory=psutil.Process().memory_info().rss + placement.unloaded + round(on_host),
            disk=round(max(phase.disk for phase in plan.phases)),
            phases={x.name: speed.seconds(x.work) + parts_speed.seconds(x.parts_work) for x in plan.phases},
            placement=self._described(plan),
            notes=notes,
        )

    def _described(self, plan: Arrangement) -> str:
        placement, second = self.placement, "compressed" if self.task == "compress" else "degraded"
        said = [f"It works from {counted(sum(plan.run_sizes), 'sample')}, at most {max(plan.run_sizes)} in a run."]
        if placement.device.type == "cpu":
            return " ".join([*said, "Everything runs on the CPU."])
        streamed = "stays on the host, and comes to the device a layer or a block at a time"
        if not self.signature:
            said.append(f"The healthy network {streamed if placement.streamed else 'is on the device'}.")
        said.append(f"The {second} network {'is on the device' if plan.budget.resident else streamed}.")
        if len(self.dry_run.others) and placement.parts_device != placement.device:
            said.append("The other parts run on the CPU.")
        elif len(self.dry_run.others) and placement.streamed:
            said.append("The other parts are on the device only while they run.")
        return " ".join(said)
