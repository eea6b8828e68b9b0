"""What a healthy network answered while it made a few samples, kept so that a faulty copy can be compared with it."""

from pathlib import Path
from typing import Any

from attrs import Factory, asdict, astuple, frozen
from torch import Tensor, nn

from rcdm.base.devices import Precision
from rcdm.base.exceptions import BadInput
from rcdm.base.tensor_files import Tensors, nest, reading_tensors, under, write_tensors
from rcdm.base.trees import pack_tree, unpack_tree
from rcdm.core.components import Profile
from rcdm.core.knots import Knots
from rcdm.core.process.base import Process
from rcdm.core.program import Request
from rcdm.core.setting import Setting
from rcdm.core.sketch import Sketch


def rms(x: Tensor) -> float:
    return float(x.square().mean().sqrt())


@frozen(eq=False)
class RecordedCall:
    """One call of a run, and the network's raw output. `x` is None where running the request again gives it back."""

    t: float
    output: Tensor
    x: Tensor | None


@frozen(eq=False)
class Run:
    """A request, its calls by their place in the run, and its finished samples.

    In a signature, a run that is held out has no calls, and serves only to judge. Any other has no samples.
    """

    request: Request
    calls: dict[int, RecordedCall]
    finished: Tensor | None = None


@frozen(eq=False)
class Signature:
    """The runs of a healthy network, with the process and the precision that it ran in.

    A signature of format 1 has `knots` in place of runs. From format 3 on, a pipeline's has its `components`.
    """

    setting: Setting
    sketch: Sketch
    runs: tuple[Run, ...] = ()
    precision: Precision = "fp32"
    knots: Knots | None = None
    components: dict[str, Profile] = Factory(dict)

    @classmethod
    def pending(cls) -> "Signature":
        """Stands for a signature that is yet to be recorded, while a recipe is checked."""
        return cls(Setting({}), Sketch.of(None))

    def check(self, process: Process, module: nn.Module | None = None) -> None:
        """Refuse the signature of another network. A pipeline's serves every size, and is told by its weights."""
        self.setting.check(process, "the signature", any_shape=any(run.request["kind"] != "loop" for run in self.runs))
        if self.sketch.is_foreign(module):
            raise BadInput("the signature is of another network: the two have no weights in common")

    def pack(self) -> tuple[dict[str, Any], Tensors]:
        if self.knots:
            tensors = asdict(self.knots)
            header = {"setting": self.setting.options, "times": tensors.pop("times")}
        else:
            profiles = {name: asdict(profile) for name, profile in self.components.items()}
            header, tensors = pack_tree(
                {
                    "setting": astuple(self.setting, recurse=False),
                    "sketch": astuple(self.sketch, recurse=False),
                    "runs": [_packed(run) for run in self.runs],
                    "precision": self.precision,
                }
                | ({"components": profiles} if profiles else {})
            )
        return {"signature": header}, nest("signature", tensors)

    @classmethod
    def unpack(cls, header: dict[str, Any], tensors: Tensors) -> "Signature | None":
        part, tensors = header.get("signature"), under("signature", tensors)
        if not part:
            return None
        if "times" in part:
            return cls(Setting(part["setting"]), Sketch.of(None), knots=Knots(tuple(part["times"]), **tensors))
        tree = unpack_tree(part, tensors)
        runs = tuple(
            Run(request, {place: RecordedCall(*call) for place, call in calls.items()}, finished)
            for request, calls, finished in tree["runs"]
        )
        profiles = {
            name: Profile(**fields | {"sketch": Sketch(**fields["sketch"])})
            for name, fields in tree.get("components", {}).items()
        }
        return cls(Setting(*tree["setting"]), Sketch(*tree["sketch"]), runs, tree["precision"], components=profiles)

    def save(self, path: str | Path) -> None:
        if self.knots:
            raise BadInput(
                "this signature is of format 1, and may hold training samples; "
                "record a new one from the healthy network with rcdm.record_signature, and save that"
            )
        write_tensors(Path(path).expanduser(), "signature", *self.pack())

    @classmethod
    def load(cls, path: str | Path) -> "Signature":
        """Read a signature file, or the signature inside a checkpoint."""
        with reading_tensors(Path(path).expanduser(), "signature", "checkpoint") as (header, tensors):
            signature = cls.unpack(header, tensors)
        if signature is None:
            raise BadInput(f"{path} holds no signature")
        return signature


def _packed(run: Run) -> tuple[Any, ...]:
    return run.request, {place: astuple(call, recurse=False) for place, call in run.calls.items()}, run.finished
