"""Small terms for a degraded network's layers, as data."""

from typing import Any

from attrs import Factory, frozen
from torch import Tensor


@frozen(eq=False)
class Patch:
    """y ← y + up·down·x + bias, for a linear layer or a convolution.

    `down` is `(rank, inputs, *kernel)` and `up` is `(outputs, rank)`. Without `up`, `down` has the weight's own shape.
    `geometry` is a convolution's stride, padding and dilation.
    """

    down: Tensor
    up: Tensor | None
    bias: Tensor
    geometry: tuple[Any, ...] = ()


@frozen(eq=False)
class Inside:
    """A patch for each named layer. `kept` holds the healthy parameters of small layers that are restored whole."""

    patches: dict[str, Patch]
    kept: dict[str, dict[str, Tensor]] = Factory(dict)

    @classmethod
    def read(cls, data: dict[str, Any]) -> "Inside":
        """The inverse of `attrs.asdict`."""
        return cls({name: Patch(**patch) for name, patch in data["patches"].items()}, data["kept"])
