"""A compressed network that has been written and measured, and waits to be saved."""

import os
import shutil
from pathlib import Path

from attrs import Factory, frozen
from torch import nn

from rcdm.base import console
from rcdm.base.exceptions import BadInput, RunFailed
from rcdm.base.storage import PARTIAL, require_writable
from rcdm.calibration.blocks import BlockWalk
from rcdm.calibration.store import Store
from rcdm.calibration.trajectories import Calibration
from rcdm.core.format import Format, Original
from rcdm.core.program import Program
from rcdm.core.skeleton import skeleton
from rcdm.diagnosis.pairs import Pairs


@frozen(eq=False, kw_only=True)
class Compressed:
    """`bytes` is the size of the weights file, and `layers` has each layer's type.

    `pairs` are held-out samples from that very file, beside the healthy ones. `curve` has the PSNR that is predicted
    for other sizes in bytes. `files` has what was written for each network, by its prefix, and lies in `folder`.
    """

    format: Format
    originals: dict[str, Original]
    folder: Store
    files: dict[str, Path]
    bytes: int
    parameters: int
    layers: dict[str, str]
    pairs: Pairs
    curve: dict[int, float] = Factory(dict)
    note: str = ""

    @property
    def psnr(self) -> float:
        return self.pairs.psnr

    @property
    def bits(self) -> float:
        return 8 * self.bytes / self.parameters

    def __str__(self) -> str:
        lines = [
            f"The {self.format.name} file takes {console.size(self.bytes)}, which is {self.bits:.2f} bits a parameter.",
            f"On {len(self.pairs.made)} held-out samples its PSNR against the healthy network is {self.psnr:.1f} dB.",
        ]
        return "\n".join(filter(None, [*lines, self.note]))

    def loading_lines(self, path: str | Path) -> str:
        """The Python that loads what `save(path)` writes, without rcdm."""
        places = places_of(Path(path), self.format, list(self.files))
        return "\n\n".join(self.format.loading_lines(str(x), self.originals[key]) for key, x in places.items())

    def save(self, path: str | Path) -> None:
        """Write the network alone, whole or not at all. Each of several networks gets its own name added to `path`."""
        for prefix, target in free_places(Path(path).expanduser(), self.format, list(self.files)).items():
            partial, source = target.with_name(f".{target.name}.{os.getpid()}{PARTIAL}"), self.files[prefix]
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
                (shutil.copytree if source.is_dir() else shutil.copyfile)(source, partial)
                partial.replace(target)
            except OSError as error:
                raise RunFailed(f"cannot write {target}: {error.strerror or error}. Nothing was changed") from error
            finally:
                shutil.rmtree(partial) if partial.is_dir() else partial.unlink(missing_ok=True)


def places_of(path: Path, format: Format, prefixes: list[str]) -> dict[str, Path]:
    suffix = path.suffix if format.suffix else ""
    stem = path.name.removesuffix(suffix)
    return {key: path.with_name(f"{stem}-{key.removesuffix('.')}{suffix}") if key else path for key in prefixes}


def free_places(path: Path, format: Format, prefixes: list[str]) -> dict[str, Path]:
    """Where each network goes. Nothing of the user's is replaced: it could be the only copy of a network."""
    if not path.name or (format.suffix and not path.name.lower().endswith(format.suffix)):
        raise BadInput(
            f"{path}: the format {format.name} needs a name{format.suffix and ' that ends in '}{format.suffix}"
        )
    places = places_of(path, format, prefixes)
    for place in places.values():
        require_writable(place, folder=not format.suffix)
        if place.exists() and (not place.is_dir() or any(place.iterdir())):
            raise BadInput(f"{place} exists; delete it, or choose another name")
    return places


def program_from(calibration: Calibration, loaded: dict[int, nn.Module]) -> Program:
    """The healthy program, with each of these networks in the place of the one that has that `id`."""
    healthy, device = calibration.healthy, calibration.walk.device
    assert healthy.module is not None
    if device == healthy.device and calibration.budget.resident:
        return healthy.using(skeleton(healthy.module, {key: x.to(device) for key, x in loaded.items()}))
    return BlockWalk(healthy.using(skeleton(healthy.module, dict(loaded))), device).program
