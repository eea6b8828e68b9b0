"""The `RepairPart` interface: one kind of correction, with its fit, its use and its words."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, Literal, get_args

from attrs import frozen
from torch import Tensor

from rcdm.base.console import say
from rcdm.base.exceptions import BadInput
from rcdm.base.trees import Tree, map_tensors
from rcdm.calibration.trajectories import Calibration
from rcdm.config.catalogue import catalogue
from rcdm.config.options import Component, component
from rcdm.core.data import Summary
from rcdm.core.program import Program
from rcdm.core.query import Network, Query
from rcdm.core.signature import Signature
from rcdm.diagnosis.examination import Findings
from rcdm.diagnosis.layers import LayerComparison
from rcdm.diagnosis.probing import Observation

Stage = Literal["layers", "exact", "learned"]


@frozen(eq=False, kw_only=True)
class Evidence:
    """What a part is fitted from. `program` runs the degraded network, with the `earlier` parts applied.

    `comparison` and `calibration` exist only where the healthy network is at hand. `steps` are the gradient steps that
    the user asked for, if any. `repeat` allows second calls of the network, and `bias` biases inside it.
    """

    program: Program
    signature: Signature
    examine: Callable[[], Findings]
    observe: Callable[[], list[Observation]]
    earlier: tuple[str, ...] = ()
    comparison: LayerComparison | None = None
    calibration: Calibration | None = None
    data: Summary | None = None
    steps: int | None = None
    repeat: bool = False
    bias: bool = True

    @property
    def findings(self) -> Findings:
        """What a diagnosis finds at the input and the output, once the layers are repaired."""
        return self.examine()

    @cached_property
    def probes(self) -> list[Observation]:
        """The calls of the healthy runs, in order, each with the answer of `program`."""
        return self.observe()


@frozen(kw_only=True)
class RepairPart(Component, ABC):
    """Write `fit`, `apply` and `sentence`. A fit tries each installed part whose stage could mend what it found.

    Parts are fitted and applied from the network outwards, by `stage` and then by `order`:

    - "layers" changes what layers compute, and is served for as long as the weights last.
    - "exact" undoes what a diagnosis has measured. Later parts build on it, even if it does not win alone.
    - "learned" is kept only if it brings the held-out samples nearer to the healthy ones.

    Where the exact parts leave an error, what they measured may be a side of some other fault. So a learned part is
    `also_tried_alone`.
    """

    kind: ClassVar[str] = "part"
    stage: ClassVar[Stage] = "learned"
    order: ClassVar[float] = 0
    also_tried_alone: ClassVar[bool] = True

    @abstractmethod
    def fit(self, evidence: Evidence) -> Tree | None:
        """The part's data, as tensors, numbers and text in lists, tuples and dicts. None if it has nothing to correct.

        The data goes into a file that is handed round, so it must hold nothing of any query or answer.
        """

    @abstractmethod
    def sentence(self, data: Tree) -> str:
        """What it does, to follow "The repair": for example "removes a fixed error"."""

    def prepare(self, data: Tree, program: Program) -> Any:
        """The `plan` that `apply` is given: by default the data, on the program's device.

        It is made again when the network changes. `program` has the earlier parts applied.
        """
        return map_tensors(lambda x: x.to(program.device), data)

    @abstractmethod
    def apply(self, network: Network, query: Query, plan: Any) -> Tensor:
        """The corrected prediction. Many threads call it at once, and it should never wait for the device."""

    def problem(self, plan: Any) -> str | None:
        """Why the part does not work on this network, going by the calls since it was last asked."""
        return None

    def delta(self, t: float, plan: Any) -> float:
        """The fixed error that it removes from the conditional branch at a time, for a run's records."""
        return 0.0

    def close(self, plan: Any) -> None:
        """Undo whatever `prepare` did to the network."""


def installed_parts() -> list[RepairPart]:
    """Those that work, in the order in which they are fitted and applied."""
    parts = []
    for entry in (entry for entry in catalogue().entries if entry.kind == "part"):
        try:
            entry.load()
        except BadInput as error:
            say(f"A part is left out: {error}")
        else:
            parts.append(component("part", entry.name))
    return sorted(parts, key=lambda part: (get_args(Stage).index(part.stage), part.order, part.name))


@frozen(eq=False)
class FittedPart:
    """A part, with the data that its `fit` gave."""

    part: RepairPart
    data: Tree

    def __str__(self) -> str:
        return self.part.sentence(self.data)
