"""The interface of a format that computes in integers, and so saves time where other formats save bytes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from attrs import frozen
from torch import Tensor, nn

from rcdm.core.format import Format, Original

LARGEST_ACTIVATION = 255
"""Activations are whole numbers from 0 to this."""

CallArguments = tuple[tuple[Any, ...], dict[str, Any]]
"""The positional and the keyword arguments of one call of a network."""


@frozen
class IntegerType:
    """A way to run a layer in integers. The codes of its weights run from −`largest` to `largest`."""

    name: str
    largest: int


@frozen(eq=False)
class IntegerLayer:
    """A layer that computes scale · (codes @ (q − zero)) + bias, where q = round(x / step) + zero, clipped to 0..255.

    `codes` are `(outputs, inputs)`, as `weight.flatten(1)` is. `step` has an entry for each input channel, and
    `scale` and `bias` one for each output. A layer that rounds its output too does so to `output_step`, with the code
    `output_zero` for 0, both for each output.
    """

    type: IntegerType
    codes: Tensor
    scale: Tensor
    bias: Tensor
    step: Tensor
    zero: int
    output_step: Tensor
    output_zero: Tensor


class TimedLayer(ABC):
    """A linear layer or a convolution, as an exported network runs it."""

    types: Sequence[IntegerType]
    rounds_output: bool

    @abstractmethod
    def seconds(self, type: IntegerType | None) -> float:
        """Measure its share of a call, with the rounding that the type needs around it. None stands for floats."""

    def reach(self, weight: Tensor) -> Tensor:
        """`(outputs,)`: the size that each row's largest code must stand for. `weight` is shaped as the layer's is."""
        return weight.flatten(1).abs().amax(1)


class Export(ABC):
    """A network that is ready to be written with any of its `layers` in integers."""

    layers: Mapping[str, TimedLayer]

    @abstractmethod
    def write(self, path: Path, layers: Mapping[str, IntegerLayer]) -> None:
        """Write one file, in which every other layer is in floats."""

    @abstractmethod
    def seconds(self, layers: Mapping[str, IntegerLayer]) -> float:
        """Measure a whole call of that file."""


@frozen(kw_only=True)
class TimedFormat(Format):
    """Write `check`, `export` and `load` for `compress`. Its budget is a PSNR, and it spends measured time."""

    spends: ClassVar[str] = "time"

    def check(self, original: Original) -> None:
        """Refuse, before any work, a network that the format cannot hold."""

    def export(self, network: nn.Module, calls: Sequence[CallArguments]) -> Export:
        """`calls` are examples of all that the file must answer. The first has several rows, and is the one to time."""
        raise NotImplementedError


def whole_network(module: nn.Module) -> nn.Module:
    """What such a file stands for. It holds a network's code as well as its weights, so unlike `network_in` this looks
    only through the wrappers of rcdm and of torch.compile."""
    while type(module).__module__.startswith(("rcdm.", "torch._dynamo.")):
        children = list(module.children())
        if len(children) != 1 or isinstance(children[0], nn.ModuleList):
            break
        module = children[0]
    return module
