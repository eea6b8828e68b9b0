"""A second moment, as its main directions and a diagonal. One of width 15,360 would take a gigabyte in full."""

import torch
from attrs import frozen
from torch import Tensor

from rcdm.base.devices import precise

MAIN_DIRECTIONS = 512
_FAINT = 1e-6  # directions below this share of the largest are float32's own rounding


@frozen(eq=False)
class SecondMoment:
    """The matrix `vectors`ᵀ·`vectors` + diag(`rest`)."""

    vectors: Tensor
    rest: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> "SecondMoment":
        """That of `rows`ᵀ·`rows`. Its diagonal is exact, and so is all of it if it has few enough directions."""
        count, width = rows.shape
        if count <= min(width, MAIN_DIRECTIONS):
            vectors = rows
        elif width <= MAIN_DIRECTIONS:
            values, directions = _eigen(rows.T @ rows)
            vectors = (directions * values.sqrt()).T
        else:
            # Nyström's method, started from some of the rows themselves, which already lean to the main directions.
            start = rows[torch.linspace(0, count - 1, MAIN_DIRECTIONS, device=rows.device).long()]
            projected = rows @ (start / start.norm(dim=1, keepdim=True).clamp(min=1e-30)).T
            values, directions = _eigen(projected.T @ projected)
            vectors = (directions / values.sqrt()).T @ (projected.T @ rows)
        return cls(vectors, (rows.square().sum(0) - vectors.square().sum(0)).clamp(min=0))

    @property
    def diagonal(self) -> Tensor:
        return self.vectors.square().sum(0) + self.rest

    def __matmul__(self, columns: Tensor) -> Tensor:
        return self.vectors.T @ (self.vectors @ columns) + self.rest[:, None] * columns

    def including(self, vector: Tensor) -> "SecondMoment":
        return SecondMoment(torch.cat([self.vectors, vector[None]]), self.rest)

    def damped(self, amount: Tensor | float) -> "SecondMoment":
        return SecondMoment(self.vectors, self.rest + amount)


def _eigen(matrix: Tensor) -> tuple[Tensor, Tensor]:
    values, directions = (x.to(matrix.device, matrix.dtype) for x in torch.linalg.eigh(precise(matrix)))
    kept = values > _FAINT * values[-1]
    return values[kept], directions[:, kept]
