"""A repair is data: a list of fitted parts, and what is needed to recognise the network that they were fitted to."""

import json
from pathlib import Path
from typing import Any

import attrs
from attrs import Factory, evolve, frozen

from rcdm.base import console
from rcdm.base.devices import Precision
from rcdm.base.exceptions import BadInput
from rcdm.base.tensor_files import reading_tensors, write_tensors
from rcdm.base.trees import Tree, leaves, pack_tree, unpack_tree
from rcdm.config.options import component, to_table
from rcdm.core.condition import Condition
from rcdm.core.process.base import Process
from rcdm.core.setting import Setting
from rcdm.core.sketch import Sketch
from rcdm.core.weight_files import safetensors_size
from rcdm.repairs import format2
from rcdm.repairs.canaries import Canary
from rcdm.repairs.inside import Inside
from rcdm.repairs.part import FittedPart

_LOW_RANK = "low-rank"
_CHECKSUM_BYTES = 256


@frozen(eq=False, kw_only=True)
class Repair:
    """What to change in a degraded network's calls. `parts` are applied from the network outwards.

    `setting` is the process that the network needs, which is put in place if it `resets`. `sketch` and `canaries` are
    of the degraded network, and `notes` of the program that calls it. A repair is `for_weights` if the weights are the
    whole fault, and differ from the `healthy_sketch`.

    `found` says what was wrong. `psnr` is that of the held-out samples without the repair and with it.
    """

    setting: Setting
    sketch: Sketch
    healthy_sketch: Sketch | None = None
    for_weights: bool = False
    precision: Precision = "fp32"
    notes: dict[str, Any] = Factory(dict)
    resets: bool = False
    parts: list[FittedPart] = Factory(list)
    canaries: list[Canary] = Factory(list)
    found: list[str] = Factory(list)
    note: str = ""
    psnr: tuple[float, float] | None = None
    network_bytes: int = 0
    network_parameters: int = 0

    @property
    def changes(self) -> bool:
        return self.resets or bool(self.parts)

    def data_of(self, part: str) -> Tree | None:
        """The data of the part of that name, if the repair has it."""
        return next((fitted.data for fitted in self.parts if fitted.part.name == part), None)

    @property
    def inside(self) -> Inside | None:
        """The low-rank terms inside the network, if there are any."""
        data = self.data_of(_LOW_RANK)
        return Inside.read(data) if data else None

    def with_only(self, inside: Inside) -> "Repair":
        """A repair of the same network, whose one part is these terms."""
        return evolve(self, parts=[FittedPart(component("part", _LOW_RANK), attrs.asdict(inside))])

    @property
    def parameters(self) -> int:
        """The numbers that are used in serving."""
        return sum(x.numel() for fitted in self.parts for x in leaves(fitted.data))

    @property
    def bytes(self) -> int:
        """The size of its tensors on disk, those for watching included."""
        return sum(x.nbytes for x in pack_tree(self._tree())[1].values())

    @property
    def file_bytes(self) -> int:
        """At most the size of its file."""
        header, tensors = pack_tree(self._tree())
        return safetensors_size(tensors, {"rcdm": json.dumps(header)}) + _CHECKSUM_BYTES

    @property
    def sees_the_damage(self) -> bool:
        """Whether its sketches tell the degraded weights from the healthy ones."""
        return bool(self.healthy_sketch and self.healthy_sketch.names)

    def process(self, given: Process) -> Process:
        """The process to sample with."""
        return self.setting.restored(given) if self.resets else given

    def __str__(self) -> str:
        lines = ["Found:", *(f"  - {line}" for line in self.found)] if self.found else []
        if done := ["puts the schedule and the prediction type right"] * self.resets + list(map(str, self.parts)):
            lines.append(f"The repair {', and '.join(done)}.")
        if self.psnr and self.changes:
            lines.append(f"On held-out samples the PSNR goes from {self.psnr[0]:.1f} dB to {self.psnr[1]:.1f} dB.")
        if self.network_parameters and any(fitted.part.stage == "layers" for fitted in self.parts):
            size = self.bytes
            lines.append(
                f"It takes {console.size(size)} beside the network's {console.size(self.network_bytes)}. "
                f"The same bytes would buy {8 * size / self.network_parameters:.2f} more bits for each weight."
            )
        return "\n".join(filter(None, [*lines, self.note]))

    def _tree(self) -> dict[str, Any]:
        canaries = [format2.outline(canary) if canary.of_a_request else canary for canary in self.canaries]
        parts = [{"part": to_table(fitted.part), "data": fitted.data} for fitted in self.parts]
        return attrs.asdict(evolve(self, parts=[], canaries=canaries)) | {"parts": parts}

    def save(self, path: str | Path) -> None:
        header, tensors = pack_tree(self._tree())
        write_tensors(Path(path).expanduser(), "repair", {"repair": header}, tensors)

    @classmethod
    def load(cls, path: str | Path) -> "Repair":
        with reading_tensors(Path(path).expanduser(), "repair") as (header, tensors):
            tree = unpack_tree(header["repair"], tensors)
            tree = format2.migrated(tree) if header["format"] == 2 else tree
            built = {
                "setting": Setting(**tree["setting"]),
                "sketch": Sketch(**tree["sketch"]),
                "healthy_sketch": tree["healthy_sketch"] and Sketch(**tree["healthy_sketch"]),
                "parts": [_fitted(stored, path) for stored in tree["parts"]],
                "canaries": list(map(_canary, tree["canaries"])),
            }
            return cls(**tree | built)


def _fitted(stored: dict[str, Any], path: str | Path) -> FittedPart:
    try:
        return FittedPart(component("part", stored["part"]), stored["data"])
    except BadInput as error:
        name = stored["part"]["name"]
        raise BadInput(f"{path} has the part {name!r}; install the plugin that it was fitted with ({error})") from error


def _canary(stored: dict[str, Any]) -> Canary:
    canary = Canary(**stored)
    return evolve(canary, y=Condition(**canary.y)) if isinstance(canary.y, dict) else canary
