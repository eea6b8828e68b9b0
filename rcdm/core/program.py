"""Whatever calls a network until samples are finished: rcdm's own loop, or a diffusers pipeline."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from attrs import frozen
from torch import Tensor, nn

from rcdm.base.devices import Precision, ambient_precision
from rcdm.core.components import Assembly
from rcdm.core.process.base import Process
from rcdm.core.query import Network, Query

Request = dict[str, Any]
"""One run of a program, as a tree that can be stored. It has at least `kind` and `seed`, and fixes all the noise."""

Wrapper = Callable[[Network], Network]


@frozen(kw_only=True, eq=False)
class Program(ABC):
    """Signatures, diagnoses and repairs know a network only through this.

    `process` gives the units of queries and answers. `module` is None where the weights may not be looked at.
    `faults(network, seed)` wraps the network in injected faults for one run, or for one lone call if `seed` is None.
    None of its `requests` makes more than `largest_run` samples, where it has the choice.
    """

    kind: ClassVar[str]

    process: Process
    device: torch.device
    precision: Precision = "fp32"
    module: nn.Module | None = None
    faults: Callable[[Network, int | None], Network] | None = None
    largest_run: int = sys.maxsize

    @abstractmethod
    def requests(self, samples: int, held_out: bool = False) -> list[Request]:
        """Typical requests for at least that many samples, always the same ones.

        Those that are `held_out` share no seed with the others, and no prompt if there are prompts to spare.
        """

    @abstractmethod
    def execute(self, request: Request, wrap: Wrapper) -> Tensor:
        """Make the request's samples, answering every query with `wrap(network)`, which is built once.

        Pictures come back as `(B, C, H, W)` from 0 to 1, with a video's frames one below another. Anything else comes
        back as the process leaves it.
        """

    @abstractmethod
    def call(self, query: Query) -> Tensor:
        """The prediction for a query from an earlier run, or a changed copy, outside any run. Gradients may flow."""

    @abstractmethod
    def first_query(self, rows: int) -> Query:
        """Pure noise at t = 1, under typical conditions."""

    @abstractmethod
    def on(self, process: Process) -> Self:
        """The same program, set to another schedule or prediction type."""

    @abstractmethod
    def using(self, module: nn.Module) -> Self:
        """The same program, calling another module. This one is left as it is."""

    @property
    def precision_now(self) -> Precision:
        """The precision in force in this thread: that of a surrounding `torch.autocast`, if it is the coarser."""
        ambient = ambient_precision(self.device.type)
        return self.precision if self.precision == "bf16" or ambient == "fp32" else ambient

    @property
    def notes(self) -> dict[str, Any]:
        """What was learned of how the network is called, as JSON. A repair carries it, and so needs no probe."""
        return {}

    @property
    def assembly(self) -> Assembly | None:
        """The components around the network, if the program has any."""
        return None

    @property
    def handovers(self) -> tuple[float, ...]:
        """The times at which one network takes over from another."""
        return ()

    @property
    def pictures(self) -> bool:
        """Whether finished samples are pictures."""
        return self.process.space.is_image

    @property
    def remark(self) -> str:
        """How this program steps otherwise than the one that it was put `beside`, if it does."""
        return ""

    def beside(self, healthy: "Program") -> Self:
        """This program, knowing how the healthy one steps."""
        return self

    def run(self, request: Request, wrap: Wrapper = lambda network: network) -> Tensor:
        """`execute`, under the injected faults."""
        with torch.no_grad():
            return self.execute(request, lambda network: wrap(self._faulty(network, request["seed"])))

    def ask(self, query: Query) -> Tensor:
        """`call`, under the injected faults."""
        return self._faulty(self.call, None)(query)

    def _faulty(self, network: Network, seed: int | None) -> Network:
        return self.faults(network, seed) if self.faults else network
