"""A repair is data: tensors and JSON, fitted once, and applied without any state."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import torch
from attrs import Factory, evolve, frozen
from torch import Tensor

from rcdm.base.devices import Precision
from rcdm.base.tensor_files import reading_tensors, write_tensors
from rcdm.base.trees import Tree, leaves, map_tensors, pack_tree, unpack_tree
from rcdm.core.condition import Condition
from rcdm.core.moments import Moments
from rcdm.core.process.base import Process
from rcdm.core.query import Network, Query
from rcdm.core.setting import Setting
from rcdm.core.sketch import Sketch
from rcdm.diagnosis.affine import Affine
from rcdm.diagnosis.curve import Curve
from rcdm.diagnosis.input_correction import InputCorrection
from rcdm.repairs.cache_extrapolation import CacheExtrapolation
from rcdm.repairs.inside import Inside, Patch
from rcdm.repairs.refiner import Refiner, Stage
from rcdm.serving.canaries import Canary


@frozen(eq=False, kw_only=True)
class Repair:
    """What to change in a degraded network's calls. Any part may be absent, and with none it changes nothing.

    `setting` is the process that the network needs, which is put in place if it `resets`. `sketch` and `canaries` are
    of the degraded network, and `notes` of the program that calls it. Up to the time `repeat_below` two calls are
    averaged. `catch_up` needs the run's earlier answers, and so is applied by the `Service`.

    `found` says what was wrong. `psnr` is that of the held-out samples without the repair and with it.
    """

    setting: Setting
    sketch: Sketch
    precision: Precision = "fp32"
    notes: dict[str, Any] = Factory(dict)
    resets: bool = False
    input_correction: InputCorrection | None = None
    inside: Inside | None = None
    affine: Affine | None = None
    refiner: Refiner | None = None
    catch_up: CacheExtrapolation | None = None
    repeat_below: float = 0.0
    canaries: list[Canary] = Factory(list)
    found: list[str] = Factory(list)
    note: str = ""
    psnr: tuple[float, float] | None = None
    network_bytes: int = 0
    network_parameters: int = 0

    @property
    def changes(self) -> bool:
        return bool(
            self.resets
            or self.input_correction
            or self.inside
            or self.affine
            or self.refiner
            or self.catch_up
            or self.repeat_below
        )

    @property
    def parameters(self) -> int:
        """The numbers that are used in serving."""
        return sum(x.numel() for x in leaves(_as_tree([self.input_correction, self.inside, self.affine, self.refiner])))

    @property
    def bytes(self) -> int:
        """The size of its tensors on disk, those for watching included."""
        return sum(x.nbytes for x in pack_tree(_as_tree(self))[1].values())

    def process(self, given: Process) -> Process:
        """The process to sample with."""
        return self.setting.restored(given) if self.resets else given

    def apply(self, network: Network, query: Query) -> Tensor:
        """The repaired prediction, given a network that already has the terms of `inside`."""
        answer = self.input_correction.ask(network, query) if self.input_correction else network(query)
        if query.t <= self.repeat_below:
            answer = answer.lerp(
                self.input_correction.ask(network, query) if self.input_correction else network(query), 0.5
            )
        if self.affine:
            answer = self.affine.undo(answer, query)
        return self.refiner(answer, query) if self.refiner else answer

    def delta(self, t: float) -> float:
        """The fixed error that is removed from the conditional branch at a time."""
        return self.affine.terms(t, torch.device("cpu"))[0].delta if self.affine else 0.0

    def to(self, device: torch.device) -> "Repair":
        """With the parts that act on the device moved there, in float32."""

        def moved(x: Tensor) -> Tensor:
            return x.to(device, torch.float32 if x.is_floating_point() else x.dtype)

        return evolve(self, inside=each_tensor(moved, self.inside), refiner=each_tensor(moved, self.refiner))

    def __str__(self) -> str:
        lines = ["Found:", *(f"  - {line}" for line in self.found)] if self.found else []
        layers = len(self.inside.patches) + len(self.inside.kept) if self.inside else 0
        parts = {
            "puts the schedule and the prediction type right": self.resets,
            "undoes the mixed-up setting": self.input_correction,
            f"adds small terms inside {layers} layer{'s' * (layers != 1)}": self.inside,
            "undoes the output's gain, offset and pattern": self.affine,
            "applies a learned correction to the output": self.refiner,
            "extrapolates a cache's stale answers": self.catch_up,
            "averages two calls at the later steps": self.repeat_below,
        }
        if done := [words for words, part in parts.items() if part]:
            lines.append(f"The repair {', and '.join(done)}.")
        if self.psnr and self.changes:
            lines.append(f"On held-out samples the PSNR goes from {self.psnr[0]:.1f} dB to {self.psnr[1]:.1f} dB.")
        if self.inside and self.network_parameters:
            bits = 8 * self.bytes / self.network_parameters
            lines.append(
                f"It takes {self.bytes / 1e6:.3g} MB beside the network's {self.network_bytes / 1e6:.3g} MB. "
                f"The same bytes would buy {bits:.2f} more bits for each weight."
            )
        return "\n".join(filter(None, [*lines, self.note]))

    def save(self, path: str | Path) -> None:
        header, tensors = pack_tree(_as_tree(self))
        write_tensors(Path(path).expanduser(), "repair", {"repair": header}, tensors)

    @classmethod
    def load(cls, path: str | Path) -> "Repair":
        with reading_tensors(Path(path).expanduser(), "repair") as (header, tensors):
            return _from_tree(unpack_tree(header["repair"], tensors))


_PARTS = (
    Repair,
    Setting,
    Sketch,
    InputCorrection,
    Curve,
    Inside,
    Patch,
    Affine,
    Refiner,
    Stage,
    CacheExtrapolation,
    Moments,
    Canary,
    Condition,
)
_CLASSES = {part.__name__: part for part in _PARTS}
_TAG = "rcdm part"


def _as_tree(value: Any) -> Tree:
    if type(value) in _PARTS:
        return {_TAG: type(value).__name__} | _as_tree(attrs.asdict(value, recurse=False))
    return _each_item(_as_tree, value)


def _from_tree(tree: Tree) -> Any:
    value = _each_item(_from_tree, tree)
    return _CLASSES[value.pop(_TAG)](**value) if isinstance(value, dict) and _TAG in value else value


def _each_item(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: change(item) for key, item in value.items()}
    return type(value)(map(change, value)) if type(value) in (list, tuple) else value


def each_tensor(change: Callable[[Tensor], Tensor], part: Any) -> Any:
    """A part of a repair, with every tensor changed."""
    return _from_tree(map_tensors(change, _as_tree(part)))
