"""What is wrong with a network, in words, as JSON and in a picture."""

import math
from pathlib import Path
from typing import Any

from attrs import Factory, frozen

from rcdm.base.storage import write_bytes
from rcdm.diagnosis.pairs import Pairs
from rcdm.diagnosis.symptoms import Symptom

_BEYOND_REPAIR = ("labels", "overflow", "samples", "changed", "ended")
_LAYERS_SHOWN = 5


@frozen(eq=False, kw_only=True)
class Diagnosis:
    """The verdict on a network. Without a signature (`blind`) most faults cannot be seen.

    `pairs` are finished samples beside the healthy ones. `layers` are the shares of the damage, the worst first, if the
    healthy network was at hand. With the layers `keep` left healthy, the PSNR would be `psnr_if_kept`. `curves` are
    errors in the prediction against t. One that is `watched` only says whether a repair still fits.
    """

    symptoms: tuple[Symptom, ...]
    blind: bool = False
    watched: bool = False
    pairs: Pairs | None = None
    layers: dict[str, float] = Factory(dict)
    keep: tuple[str, ...] = ()
    psnr_if_kept: float | None = None
    curves: dict[str, dict[float, float]] = Factory(dict)
    note: str = ""

    @property
    def faulty(self) -> bool:
        return bool(self.symptoms)

    @property
    def psnr(self) -> float | None:
        """In dB, over all the pixels of the paired samples; 100 is identical. None if there are no such samples."""
        return self.pairs.psnr if self.pairs else None

    @property
    def ssim(self) -> float | None:
        return self.pairs.ssim if self.pairs else None

    @property
    def controller(self) -> str | None:
        """The controller to use in a recipe, if any would help."""
        helped = [s for s in self.symptoms if (s.kind == "fixed" if self.blind else s.kind not in _BEYOND_REPAIR)]
        return "auto" if helped else None

    def as_json(self) -> dict[str, Any]:
        def symptom(s: Symptom) -> dict[str, Any]:
            size = s.size if math.isfinite(s.size) else None
            return {"kind": s.kind, "size": size, "times": list(s.times), "branch": s.branch, "text": str(s)}

        return {
            "faulty": self.faulty,
            "symptoms": list(map(symptom, self.symptoms)),
            "psnr": self.psnr,
            "ssim": self.ssim,
            "layers": self.layers,
            "keep": list(self.keep),
            "psnr_if_kept": self.psnr_if_kept,
            "blind": self.blind,
        }

    def __str__(self) -> str:
        if self.faulty:
            lines = ["The network is faulty:", *(f"  - {symptom}" for symptom in self.symptoms)]
        elif self.watched:
            lines = ["The network answers as it did when the repair was fitted."]
        else:
            lines = ["No fault was found." if self.blind else "The network is healthy: it differs by rounding at most."]
        if self.pairs:
            ssim = "" if self.ssim is None else f", and the SSIM is {self.ssim:.3f}"
            lines.append(f"Over {len(self.pairs.made)} paired samples the PSNR is {self.psnr:.1f} dB{ssim}.")
        if self.layers:
            lines.append("The layers that do the most damage:")
            lines += [f"  - {share:.0%} {name}" for name, share in list(self.layers.items())[:_LAYERS_SHOWN]]
        if self.psnr_if_kept is not None:
            lines.append(
                f"With the first {len(self.keep)} kept in high precision, the PSNR is {self.psnr_if_kept:.1f} dB."
            )
        if self.blind:
            lines.append(
                "With no signature, only noise and an offset at the first steps can be seen. "
                "Record one from a healthy copy with `rcdm signature`, and pass it with --signature."
            )
        if self.controller and not self.note:
            lines.append(
                f"Use the controller {self.controller!r}"
                + ("." if self.blind else ", or fit a repair with `rcdm repair`.")
            )
        return "\n".join(filter(None, [*lines, self.note]))

    def plot(self, path: str | Path) -> None:
        """Write a PNG of the error against time, and of the worst pairs of samples."""
        from rcdm.diagnosis.plot import picture  # matplotlib is slow to import

        title = ", ".join(dict.fromkeys(symptom.kind for symptom in self.symptoms)) or "no fault found"
        write_bytes(Path(path).expanduser(), picture(title, self.curves, self.pairs))
