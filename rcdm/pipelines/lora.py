"""A repair as a LoRA, which diffusers loads without rcdm."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from attrs import frozen
from torch import Tensor, nn

from rcdm.base import console
from rcdm.base.exceptions import BadInput
from rcdm.core.program import Program
from rcdm.core.signature import Run
from rcdm.core.weight_files import read_safetensors, safetensors_size, write_safetensors
from rcdm.core.weights import network_in
from rcdm.diagnosis.pairs import pairs_of
from rcdm.pipelines.calling.networks import networks_of, unwrapped
from rcdm.pipelines.calling.program import PipelineProgram
from rcdm.pipelines.lora_tensors import METADATA, lora_tensors, patch_in
from rcdm.repairs.applying import applied
from rcdm.repairs.inside import Inside
from rcdm.repairs.repair import Repair

_MOST_LOSS = 0.5  # dB, to what a LoRA has no place for
_FAITHFUL = 60.0  # dB; above it, pictures differ by one level in a few pixels
_INSTEAD = "Write an ordinary repair, and attach it"


@frozen(eq=False, kw_only=True)
class Lora:
    """`psnr` is that of the held-out samples without it and with it. `found` says what was wrong.

    `loaders` are the lines that load it, with `{path}` for its file.
    """

    tensors: dict[str, Tensor]
    psnr: tuple[float, float]
    found: list[str]
    loaders: list[str]

    @property
    def bytes(self) -> int:
        """The size of its file."""
        return safetensors_size(self.tensors, METADATA)

    def loading_lines(self, path: str | Path) -> str:
        """The Python that loads it into `pipeline`, without rcdm."""
        return "\n".join(line.format(path=repr(str(path))) for line in self.loaders)

    def save(self, path: str | Path) -> None:
        check_name(Path(path))
        _write(Path(path).expanduser(), self.tensors)

    def __str__(self) -> str:
        layers = sum(name.endswith(".lora_A.weight") for name in self.tensors)
        lines = ["Found:", *(f"  - {line}" for line in self.found)] if self.found else []
        lines.append(f"The LoRA changes {layers} layer{'s' * (layers != 1)}, and takes {console.size(self.bytes)}.")
        lines.append(f"On held-out samples the PSNR goes from {self.psnr[0]:.1f} dB to {self.psnr[1]:.1f} dB.")
        return "\n".join(lines)


def _write(path: Path, tensors: dict[str, Tensor]) -> None:
    write_safetensors(path, tensors, METADATA, tensors.items())


def check_name(path: Path) -> None:
    if path.suffix != ".safetensors":
        raise BadInput(f"{path}: the name of a LoRA must end in .safetensors, or diffusers takes it for a pickle")


def check_lora(program: Program, healthy: Program | None) -> None:
    """Refuse what can be known before the fit."""
    if healthy is None:
        raise BadInput(f"a LoRA is fitted from the healthy network's layers, and a signature has none. {_INSTEAD}")
    if remark := program.beside(healthy).remark:
        raise BadInput(f"a LoRA cannot mend {remark}. Put the scheduler right first")


def lora_of(
    repair: Repair, program: Program, held_out: Sequence[Run], bias: bool = True, size: int | None = None
) -> Lora:
    """The terms that a repair adds to layers, in a file of at most `size` bytes, judged on the `held_out` runs."""
    inside, unheld = repair.inside or Inside({}), _unheld(repair)
    places = _places(program)
    prefix = "" if len(places) > 1 else f"{next(iter(places))}."  # with several networks, a layer's name has its own
    patches = {prefix + name: patch for name, patch in inside.patches.items()}
    tensors = lora_tensors(patches, bias, size)
    if not tensors or repair.psnr is None:
        raise BadInput(_cannot_hold(repair, unheld) if unheld else f"there is no LoRA to write. {repair.note}")
    with tempfile.TemporaryDirectory() as folder:
        _write(path := Path(folder, "lora.safetensors"), tensors)
        written = read_safetensors(path)
    names = [name.removesuffix(".lora_A.weight") for name in written if name.endswith(".lora_A.weight")]
    loaded = Inside({name.removeprefix(prefix): patch_in(written, name, patches[name]) for name in names})
    with applied(repair.with_only(loaded).parts, program) as repaired:
        psnr = pairs_of(repaired, held_out).psnr
    before, whole = repair.psnr
    if unheld and psnr < min(whole - _MOST_LOSS, _FAITHFUL):
        raise BadInput(_cannot_hold(repair, unheld, f", and reaches {whole:.1f} dB where a LoRA reaches {psnr:.1f}"))
    used = {place: network for place, network in places.items() if any(x.startswith(f"{place}.") for x in names)}
    return Lora(tensors=tensors, psnr=(before, psnr), found=repair.found, loaders=_loaders(program, used))


def _unheld(repair: Repair) -> list[str]:
    """What the repair does besides adding terms to linear layers and convolutions."""
    inside = repair.inside
    terms = repair.with_only(inside).parts[0].part.name if inside else None
    done = ["puts the schedule and the prediction type right"] * repair.resets
    if inside and inside.kept:
        done.append(
            f"restores norms, embeddings or other layers whole ({len(inside.kept)}, such as {min(inside.kept)})"
        )
    return done + [str(fitted) for fitted in repair.parts if fitted.part.name != terms]


def _cannot_hold(repair: Repair, unheld: list[str], figures: str = "") -> str:
    found = f" ({'; '.join(repair.found)})" if repair.found else ""
    return f"a LoRA cannot hold the repair of this fault{found}. It {', and '.join(unheld)}{figures}. {_INSTEAD}"


def _places(program: Program) -> dict[str, nn.Module]:
    """Each network, by the attribute of a pipeline that holds it."""
    if isinstance(program, PipelineProgram):
        return {name: unwrapped(network) for name, network in networks_of(program.runner.pipeline).items()}
    assert program.module is not None
    return {"unet": network_in(program.module)}


def _loaders(program: Program, networks: dict[str, nn.Module]) -> list[str]:
    pipeline, lines = program.runner.pipeline if isinstance(program, PipelineProgram) else None, []
    for place, network in networks.items():
        if hasattr(pipeline, "load_lora_weights") and place in ("unet", "transformer"):
            lines.append('pipeline.load_lora_weights({path}, adapter_name="repair")')
            continue
        if not hasattr(network, "load_lora_adapter"):
            lines += [
                "from diffusers.loaders import PeftAdapterMixin",
                f"plain = type(pipeline.{place})",
                f"pipeline.{place}.__class__ = type(plain.__name__, (plain, PeftAdapterMixin), dict())",
            ]
        lines.append(f'pipeline.{place}.load_lora_adapter({{path}}, prefix="{place}", adapter_name="repair")')
    return lines
