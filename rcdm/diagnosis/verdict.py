"""What is wrong with a network, in words, as JSON and in a picture."""

import math
from pathlib import Path
from typing import Any

from attrs import Factory, asdict, frozen

from rcdm.base.storage import write_bytes
from rcdm.diagnosis.pairs import WORTH_SAYING, Pairs
from rcdm.diagnosis.symptoms import Symptom

_BEYOND_REPAIR = ("labels", "overflow", "samples", "changed", "ended")
_LAYERS_SHOWN = 5
_MINOR_SHARE = 0.1  # mending a network that does less of the damage would hardly show
_ITSELF = "Both sides are one and the same, with no fault injected, so it was compared with itself: this shows nothing."


@frozen(kw_only=True)
class ComponentReport:
    """A component of a pipeline that is at fault, or differs from the healthy one.

    Its `share` of the damage, and the PSNR with the healthy component in its place, are None unless they were measured.
    """

    faulty: bool
    differences: tuple[str, ...]
    share: float | None
    psnr_if_replaced: float | None


@frozen(eq=False, kw_only=True)
class Diagnosis:
    """The verdict on a network. Without a signature (`blind`) most faults cannot be seen.

    `pairs` are finished samples beside the healthy ones. `layers` are the shares of the damage, the worst first, if the
    healthy network was at hand. With the layers `keep` left healthy, the PSNR was `psnr_if_kept`. `components` are
    a pipeline's, the worst first, and `network` names the one that denoises. `curves` are errors in the prediction
    against t. One that is `watched` only says whether a repair still fits.
    """

    symptoms: tuple[Symptom, ...]
    blind: bool = False
    watched: bool = False
    repaired: bool = False
    against_itself: bool = False
    pairs: Pairs | None = None
    components: dict[str, ComponentReport] = Factory(dict)
    network: str = ""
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
        return "auto" if self._repairable else None

    @property
    def _repairable(self) -> list[Symptom]:
        if self.blind:
            return [s for s in self.symptoms if s.kind == "fixed"]
        found = [s for s in self.symptoms if not s.component and s.kind not in _BEYOND_REPAIR]
        network, overflows = self.components.get(self.network), any(s.kind == "overflow" for s in self.symptoms)
        if overflows or (network and network.share is not None and network.share < _MINOR_SHARE):
            return [s for s in found if s.kind in ("schedule", "prediction-type")]
        return found

    def as_json(self) -> dict[str, Any]:
        def symptom(s: Symptom) -> dict[str, Any]:
            size = s.size if math.isfinite(s.size) else None
            where = {"times": list(s.times), "branch": s.branch, "component": s.component or None}
            return {"kind": s.kind, "size": size, **where, "text": str(s)}

        return {
            "faulty": self.faulty,
            "symptoms": list(map(symptom, self.symptoms)),
            "psnr": self.psnr,
            "ssim": self.ssim,
            "components": {
                name: asdict(x) | {"differences": list(x.differences)} for name, x in self.components.items()
            },
            "layers": self.layers,
            "keep": list(self.keep),
            "psnr_if_kept": self.psnr_if_kept,
            "blind": self.blind,
            "against_itself": self.against_itself,
            "note": self.note,
        }

    def __str__(self) -> str:
        subject = (
            "pipeline" if any(x.faulty and name != self.network for name, x in self.components.items()) else "network"
        )
        if self.faulty:
            lines = [f"The {subject} is faulty:", *(f"  - {symptom}" for symptom in self.symptoms)]
        elif self.watched:
            lines = ["The network answers as it did when the repair was fitted."]
        else:
            lines = ["No fault was found." if self.blind else "The network is healthy: it differs by rounding at most."]
        if self.pairs:
            ssim = "" if self.ssim is None else f", and the SSIM is {self.ssim:.3f}"
            lines.append(f"Over {len(self.pairs.made)} paired samples the PSNR is {self.psnr:.1f} dB{ssim}.")
            if broken := sum(self.pairs.overflowed):
                lines.append(f"Of these, {broken} are not finite, and count as wholly wrong.")
        lines += self._on_components()
        if any(self.layers.values()):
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
        lines += ["This is the network with its repair applied."] if self.repaired else [self._advice()]
        return "\n".join(filter(None, [*lines, self.note, _ITSELF * self.against_itself]))

    def _on_components(self) -> list[str]:
        faulty = {name: x for name, x in self.components.items() if x.faulty}
        lines = []
        is_news = list(faulty) != [self.network] or any(symptom.component for symptom in self.symptoms)
        for name, x in faulty.items():
            if is_news and x.share is not None:
                helps = x.psnr_if_replaced is not None and x.psnr_if_replaced >= (self.psnr or 0) + WORTH_SAYING
                gain = f": with the healthy one in its place, the PSNR is {x.psnr_if_replaced:.1f} dB" if helps else ""
                lines.append(f"  - {x.share:.0%} {name}{gain}")
        lines[:0] = ["The components' shares of the damage:"] * bool(lines)
        named = {s.detail for s in self.symptoms} | set(self.note.splitlines())
        listed = [(name, text) for name, x in self.components.items() for text in x.differences]
        others = [f"  - the {name} {text}" for name, text in listed if not any(text in said for said in named)]
        return lines + ["Differences from the healthy pipeline:"] * bool(others) + others

    def _advice(self) -> str:
        kinds = {symptom.kind for symptom in self._repairable}
        if not kinds or self.watched:
            return ""
        if self.blind:
            return "Use the controller 'auto'."
        if "weights" in kinds:
            return "Fit a repair inside the network with `rcdm repair`, which needs the healthy network for that."
        if "unknown" in kinds:
            return "`rcdm repair` may help: it keeps a correction only if that brings held-out samples nearer."
        return "Use the controller 'auto', or fit a repair with `rcdm repair`."

    def plot(self, path: str | Path) -> None:
        """Write a PNG of the error against time, and of the worst pairs of samples."""
        from rcdm.diagnosis.plot import picture  # matplotlib is slow to import

        title = ", ".join(dict.fromkeys(symptom.kind for symptom in self.symptoms)) or "no fault found"
        write_bytes(Path(path).expanduser(), picture(title, self.curves, self.pairs))
