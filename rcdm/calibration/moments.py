"""A second moment, as its main directions and a diagonal. One of width 15,360 would take a gigabyte in full."""

from collections.abc import Sequence

import torch
from attrs import evolve, frozen
from torch import Tensor
from torch.nn import functional as F

from rcdm.base.devices import precise

MAIN_DIRECTIONS = 512
_FEWEST_PARTS, _UNSEEN = 4, 128
_FAINT = 1e-6  # directions below this share of the largest are float32's own rounding


@frozen(eq=False)
class SecondMoment:
    """The matrix `vectors`ᵀ·`vectors` + diag(`rest`). `unseen` are rows of the same kind that it was not made from."""

    vectors: Tensor
    rest: Tensor
    unseen: Tensor | None = None

    @classmethod
    def of_parts(cls, parts: Sequence[Tensor]) -> "SecondMoment":
        """That of all these rows together, estimated without the last part, which can then show any overfitting."""
        if len(parts) < _FEWEST_PARTS:
            return cls.of(torch.cat(list(parts)))
        rows, last = torch.cat(list(parts[:-1])), parts[-1]
        energies = last.square().sum(1)
        # Rows are drawn by their size, which leaves each with the same.
        places = (torch.arange(_UNSEEN, device=last.device) + 0.5) / _UNSEEN * energies.sum()
        drawn = last[torch.searchsorted(energies.cumsum(0), places).clamp(max=len(last) - 1)]
        moment = cls.of(rows.mul_((1 + energies.sum() / rows.square().sum()).nan_to_num(1, 1).sqrt()))
        return evolve(moment, unseen=F.normalize(drawn, dim=1, eps=1e-30) if energies.any() else None)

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
        return evolve(self, vectors=torch.cat([self.vectors, vector[None]]))

    def scaled(self, sizes: Tensor) -> "SecondMoment":
        """That of the same rows, with each column multiplied by its size."""
        scaled = SecondMoment(self.vectors * sizes, self.rest * sizes.square())
        if self.unseen is None:
            return scaled
        unseen = self.unseen * sizes
        return evolve(scaled, unseen=unseen / unseen.square().sum(1).mean().sqrt().clamp(min=1e-30))

    def damped(self, amount: Tensor | float) -> "SecondMoment":
        return evolve(self, rest=self.rest + amount)


def _eigen(matrix: Tensor) -> tuple[Tensor, Tensor]:
    values, directions = (x.to(matrix.device, matrix.dtype) for x in torch.linalg.eigh(precise(matrix)))
    kept = values > _FAINT * values[-1]
    return values[kept], directions[:, kept]
