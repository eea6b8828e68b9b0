"""A linear layer or a convolution, seen as one matrix that is applied at many positions."""

from typing import Any

from attrs import frozen
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn import grad


@frozen(eq=False)
class Positions:
    """One call's inputs. A convolution's patches are never all laid out, which would take nine times the memory."""

    layer: Any
    x: Tensor

    @classmethod
    def of(cls, layer: Any, x: Tensor) -> "Positions":
        if isinstance(layer, nn.Linear):
            return cls(layer, x.reshape(-1, x.shape[-1]))
        x = x if x.ndim == len(layer.stride) + 2 else x[None]
        return cls(layer, F.pad(x, layer._reversed_padding_repeated_twice))

    def by_position(self, y: Tensor) -> Tensor:
        """Anything that is shaped as the layer's output, as `(positions, channels)`."""
        y = y if isinstance(self.layer, nn.Linear) else y.movedim(-1 - len(self.layer.stride), -1)
        return y.reshape(-1, y.shape[-1])

    def times(self, matrix: Tensor) -> Tensor:
        """`(positions, rows)`, for a matrix of `(rows, inputs)`."""
        if isinstance(self.layer, nn.Linear):
            return self.x @ matrix.T
        return self._convolved(self.x, matrix.view(len(matrix), -1, *self.layer.kernel_size))

    def squared_lengths(self) -> Tensor:
        squares = self.x.square().sum(1, keepdim=True)
        if isinstance(self.layer, nn.Linear):
            return squares[:, 0]
        return self._convolved(squares, squares.new_ones(1, 1, *self.layer.kernel_size))[:, 0]

    def weighted_sums(self, weights: Tensor) -> Tensor:
        """`(rows, inputs)`: the sums over the positions, for `weights` of `(positions, rows)`."""
        if isinstance(self.layer, nn.Linear):
            return weights.T @ self.x
        layer, patches = self.layer, self._patches()
        gradient = weights.view(*patches.shape[: self.x.ndim - 1], -1).movedim(-1, 1)
        kernel_gradient = getattr(grad, f"conv{len(layer.stride)}d_weight")
        shape = (weights.shape[1], self.x.shape[1], *layer.kernel_size)
        return kernel_gradient(self.x, shape, gradient, layer.stride, 0, layer.dilation).flatten(1)

    def at(self, places: Tensor) -> Tensor:
        """`(places, inputs)`."""
        if isinstance(self.layer, nn.Linear):
            return self.x[places]
        patches, indices = self._patches(), list[Tensor]()
        for size in reversed(patches.shape[: self.x.ndim - 1]):
            indices, places = [places % size, *indices], places // size
        return patches[tuple(indices)].flatten(1)

    def _patches(self) -> Tensor:
        """A view of `(batch, *grid, channels, *kernel)`."""
        x, layer = self.x, self.layer
        for axis, (size, stride, gap) in enumerate(zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)):
            x = x.unfold(2 + axis, gap * (size - 1) + 1, stride)[..., ::gap]
        return x.movedim(1, self.x.ndim - 1)

    def _convolved(self, x: Tensor, kernel: Tensor) -> Tensor:
        convolve = getattr(F, f"conv{len(self.layer.stride)}d")
        return self.by_position(convolve(x, kernel, None, self.layer.stride, 0, self.layer.dilation))
