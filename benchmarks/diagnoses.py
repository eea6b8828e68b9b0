"""The time of `diagnose` under each kind of fault, counted in pictures that the same network could have sampled."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import ClassVar

from attrs import evolve, frozen
from commands import LARGE_NETWORK
from few_calls import pretrained
from measure import Scale, measured

import rcdm
from rcdm.registry import get_error_model

FAULTS = (
    *("none", "fixed", "quantize", "quantize-activations"),
    *("prediction-type", "timestep-scale", "schedule", "input-offset", "quantize + input-offset"),
)
_PICTURES = 8


@frozen
class Verdict:
    HEADER: ClassVar[str] = "| Fault | Found | Seconds | Pictures |\n|---|---|---|---|"

    fault: str
    found: list[str]
    seconds: float
    pictures: float

    def __str__(self) -> str:
        return f"| `{self.fault}` | {', '.join(self.found) or 'nothing'} | {self.seconds:.0f} | {self.pictures:.1f} |"


def compare(scale: Scale) -> Iterator[Verdict]:
    healthy = rcdm.load("builtin:mnist-unet") if scale.name == "smoke" else pretrained(LARGE_NETWORK)
    a_picture = measured(partial(rcdm.sample, healthy, _PICTURES))[0].seconds / _PICTURES
    for name in FAULTS[:2] if scale.name == "smoke" else FAULTS:
        # Quantised weights are a network of their own, as a user's would be. The other faults are injected.
        faults = {part: get_error_model(part) for part in name.split(" + ")}
        copied = faults.pop("quantize").weights if "quantize" in faults else copy.deepcopy
        degraded = evolve(healthy, module=copied(healthy.module))
        cost, found = measured(partial(rcdm.diagnose, degraded, list(faults.values()), healthy=healthy))
        yield Verdict(name, [symptom.kind for symptom in found.symptoms], cost.seconds, cost.seconds / a_picture)


ROWS = {"diagnoses": compare}
