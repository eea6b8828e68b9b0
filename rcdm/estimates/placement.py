"""Where a task's weights lie, or would lie once a command had loaded them."""

from collections.abc import Sequence
from typing import Any

import torch
from attrs import evolve, frozen
from torch import nn

from rcdm.base.devices import default_device
from rcdm.base.trees import leaves
from rcdm.core.model import Model
from rcdm.core.program import Program
from rcdm.core.sketch import stored_bytes, stored_tensors
from rcdm.core.streaming import is_present, is_streamed, needs_streaming
from rcdm.core.weights import is_plain
from rcdm.sampling.program import model_program


@frozen(eq=False)
class Side:
    """A subject's `network`, which computes on `device`, and its `others` parts. A Model holds `conditions` bytes.

    The commands stream only a network that is `in_a_pipeline`.
    """

    network: nn.Module
    others: Sequence[nn.Module]
    device: torch.device
    conditions: int = 0
    in_a_pipeline: bool = True

    @classmethod
    def of(cls, subject: Any, program: Program | None = None) -> "Side":
        """`program` is the subject's, if that has been made."""
        conditions = subject.conditions if isinstance(subject, Model) else None
        held = 0 if conditions is None else sum(x.nbytes for x in leaves([conditions.tree, conditions.null]))
        own: Any = program or (model_program(subject) if isinstance(subject, Model) else None)
        if own and not own.assembly:
            return cls(own.module, [], own.device, held, in_a_pipeline=False)
        from rcdm.pipelines.calling.hollow import other_parts  # these import diffusers, which is optional
        from rcdm.pipelines.calling.networks import execution_device, network_of

        if own:
            return cls(own.module, other_parts(own.runner.pipeline), own.device, held)
        return cls(network := network_of(subject), other_parts(subject), execution_device(network))

    @property
    def is_empty(self) -> bool:
        """Whether it has no weights yet. Those that are offloaded may be on the meta device too."""
        offloaded = any("_hf_hook" in vars(module) for module in self.network.modules())
        return not offloaded and any(x.is_meta for x in self.network.parameters())

    def is_whole_on(self, device: torch.device, memory: int | None) -> bool:
        if self.is_empty:
            return not (self.in_a_pipeline and needs_streaming(sum(map(stored_bytes, self.modules)), device, memory))
        # Under model offloading, a network comes whole.
        hooks = {type(vars(module).get("_hf_hook")).__name__ for module in self.network.modules()}
        return "CpuOffload" in hooks or all(x.device == device for x in self.network.parameters())

    @property
    def modules(self) -> list[nn.Module]:
        return [self.network, *self.others]

    @property
    def is_packed(self) -> bool:
        tensors = (x for module in self.network.modules() for x in stored_tensors(module))
        return any(x.itemsize == 1 for x in tensors) or not all(map(is_plain, self.network.parameters()))


@frozen(kw_only=True)
class Placement:
    """`device` holds `fixed` bytes of weights throughout, and the host has yet to load `unloaded` bytes.

    The healthy network is `streamed` if it comes to the device a block at a time. The degraded one, or the compressed
    file, takes `second` bytes, and is `packed` if each call unpacks it. It is `movable` if it need not stay on the
    device. The other parts run on `parts_device`.
    """

    device: torch.device
    parts_device: torch.device
    fixed: int
    unloaded: int
    streamed: bool
    second: int
    packed: bool
    movable: bool

    @classmethod
    def of(cls, sides: Sequence[Side], device: torch.device, memory: int | None) -> "Placement":
        """The healthy side comes first and the degraded one last. There may be only one."""
        first, last = sides[0], sides[-1]
        whole = {module for side in sides if side.is_whole_on(device, memory) for module in side.modules}
        empty = {module for side in sides if side.is_empty for module in side.modules}
        conditions = {tuple(side.others): side.conditions for side in sides}
        return cls(
            device=device,
            parts_device=device if first.is_empty else first.device,
            fixed=sum(map(stored_bytes, whole)) + sum(conditions.values()),
            unloaded=sum(map(stored_bytes, empty)),
            streamed=first.network not in whole,
            second=stored_bytes(last.network),
            packed=last.is_packed,
            movable=last.network not in whole and (last.is_empty or is_streamed(last.network)),
        )

    def with_file(self, size: int, movable: bool) -> "Placement":
        """With the network of a file that is still to be loaded as the second one."""
        movable = movable and self.device.type != "cpu"
        fixed, unloaded = self.fixed + size * (not movable), self.unloaded + size
        return evolve(self, fixed=fixed, unloaded=unloaded, second=size, packed=True, movable=movable)


def work_device(own: torch.device, chosen: torch.device | str | None = None) -> torch.device:
    """For a network that may be on the CPU while the work is not: the `chosen` device, its `own`, or else a GPU."""
    device = torch.device(chosen or (default_device() if own.type in ("cpu", "meta") else own))
    if device.index is None and device.type != "cpu":
        return torch.device(device.type, torch.accelerator.current_device_index() if is_present(device) else 0)
    return device
