"""Choosing a layer's codes so that their errors cancel in the finished sample.

As in GPTQ (Frantar et al., 2023), columns are rounded in turn, and those to come make up for the errors so far. As in
YAQA (Tseng et al., 2025), so are the rows within them. Both go in a few dozen groups, which loses little and keeps
Python out of the inner loop.
"""

from itertools import pairwise, product

import torch
from attrs import evolve, frozen
from torch import Tensor

from rcdm.base.noise import Noise
from rcdm.calibration.moments import SecondMoment
from rcdm.calibration.statistics import LayerStatistics
from rcdm.core.grids import Lattice, nearest_level

_COLUMN_GROUPS, _ROW_GROUPS = 32, 12
_GROWTH = 1.6  # the first groups matter most, and are the smallest
_INPUT_DAMPINGS, _OUTPUT_DAMPINGS = (0.02, 0.15, 1.0), (0.004, 0.04, 0.4)  # of the mean of the diagonal
_MEAN_DAMPING = 0.005  # of the mean input's own size, since other requests have other means
_SIMULATED = 32
_LEAST_DOUBT, _FEW_POSITIONS = 0.2, 1024
_CONSTANT = 1e-3  # an input that varies by less than this share of its square was the same in every request


@frozen(eq=False)
class Feedback:
    """One side of a layer, in the `order` in which it is rounded.

    The errors so far, times `vectors`, and then times a group's `gains`, are what that group should add to its weights.
    `cost` is that of a squared error in each place once the later groups have made up for it, in the layer's own order.
    """

    order: Tensor
    groups: list[slice]
    vectors: Tensor
    gains: Tensor
    cost: Tensor
    amplification: float
    """The variance of the changes to the weights, for rounding errors of unit variance."""

    @classmethod
    def of(cls, moment: SecondMoment, damping: Tensor | float, count: int, doubt: float = 0.0) -> "Feedback":
        """A block LDL factorisation, by a Kalman filter over the groups from the last to the first.

        `doubt` is the share of the damping that counts as cost even where unseen rows show none.
        """
        moment = moment.damped(damping)
        size = moment.diagonal.mean().clamp(min=torch.finfo().tiny)
        order = moment.diagonal.argsort(descending=True)
        vectors, rest = moment.vectors[:, order] / size.sqrt(), (moment.rest[order] / size).clamp(min=1e-6)
        edges = sorted({round(len(order) * (k / count) ** _GROWTH) for k in range(count + 1)})
        groups = [slice(*pair) for pair in pairwise(edges)]
        uncorrected = torch.eye(len(vectors), device=order.device)
        gains, cost = torch.empty_like(vectors), torch.empty_like(rest)
        for group in reversed(groups):
            spread = uncorrected @ vectors[:, group]
            left = vectors[:, group].T @ spread + rest[group].diag()
            gains[:, group], cost[order[group]] = torch.linalg.solve(left, spread.T).T, left.diagonal()
            uncorrected.addmm_(gains[:, group], spread.T, alpha=-1)
        # Rounding is simulated by white errors, to see how large the changes grow, and what they cost on unseen rows.
        changes = Noise.seeded(0, torch.arange(_SIMULATED, device=order.device)).normal([len(order)])
        carried = changes.new_zeros(_SIMULATED, len(vectors))
        for group in groups:
            changes[:, group] -= carried @ gains[:, group]
            carried.addmm_(changes[:, group], vectors[:, group].T)
        cost = cost.clamp(min=1e-9) * size
        if moment.unseen is not None:
            left = (changes @ moment.unseen[:, order].T).square().mean() * (
                moment.diagonal.sum() - damping * len(order)
            )
            cost *= ((left + doubt * damping * len(order)) / cost.sum()).clamp(min=1e-3)
        return cls(order, groups, vectors, gains, cost, max(1.0, float(changes.square().mean())))


@frozen(eq=False)
class Rounder:
    """`mean` is the input whose error the layer's bias makes good, if it has a bias."""

    columns: Feedback
    rows: Feedback
    mean: Tensor
    cost: float
    """That of rounding errors whose RMS is the size of their row."""

    @classmethod
    def of(cls, statistics: LayerStatistics, has_bias: bool) -> "Rounder":
        """The best one for a fine grid."""
        return min(rounders(statistics, has_bias), key=lambda rounder: rounder.cost)

    @property
    def feedback(self) -> float:
        """The variance that a weight is handed by those before it, as a multiple of its own rounding error's."""
        return self.columns.amplification * self.rows.amplification - 1

    def codes(self, weight: Tensor, lattice: Lattice) -> Tensor:
        """For a float32 weight of `(outputs, inputs)`."""
        columns, rows, levels = self.columns, self.rows, lattice.levels
        scales, offsets = lattice.scale[rows.order], lattice.offset[rows.order]
        codes = torch.empty(weight.shape, dtype=torch.uint8, device=weight.device)
        carried = weight.new_zeros(len(weight), len(columns.vectors))
        row_gains, row_vectors = (
            [x[:, group].contiguous() for group in rows.groups] for x in (rows.gains, rows.vectors)
        )
        sizes = [group.stop - group.start for group in rows.groups]
        for group in columns.groups:
            places = columns.order[group]
            own = weight[:, places][rows.order]
            scale, offset = scales[:, lattice.group[places]], offsets[:, lattice.group[places]]
            wanted = own.addmm(carried, columns.gains[:, group]) - offset
            inverse = torch.where(scale == 0, 0, 1 / scale)
            passed, found = weight.new_zeros(len(rows.vectors), len(places)), []
            tiles = (x.split(sizes) for x in (wanted, scale, inverse))
            for gains, vectors, target, step, per_step in zip(row_gains, row_vectors, *tiles, strict=True):
                found.append(nearest_level(target.addmm(gains.T, passed).mul_(per_step), levels))
                passed.addmm_(vectors, target.addcmul(levels[found[-1]], step, value=-1))
            chosen = torch.cat(found)
            carried.addmm_(own - offset.addcmul(levels[chosen], scale), columns.vectors[:, group].T)
            codes[:, group] = chosen.byte()
        return codes[rows.order.argsort()][:, columns.order.argsort()]

    def bias(self, bias: Tensor, weight: Tensor, rounded: Tensor) -> Tensor:
        return bias + (weight - rounded) @ self.mean


def rounders(statistics: LayerStatistics, has_bias: bool, row_sizes: Tensor | None = None) -> list[Rounder]:
    """One for each damping of the two sides. More damping passes less on, and trusts the statistics less.

    A row's rounding errors, and the room that it has for those of others, are in proportion to its `row_sizes`.
    """
    sizes = torch.ones_like(statistics.outputs.rest) if row_sizes is None else row_sizes
    inputs, outputs = statistics.input_moment(has_bias), statistics.outputs.scaled(sizes)
    varying, steady = statistics.inputs.diagonal.mean(), statistics.mass * statistics.mean.square().mean()
    # A layer that sees only the guidance scale, say, must not be fitted to the one value that it saw.
    if is_constant := bool(varying < _CONSTANT * steady):
        inputs = evolve(inputs, unseen=None)
    least = (1.0 if is_constant else _MEAN_DAMPING) * steady
    # One that sees only the timestep has a single position in each row. So few say little, and so do the unseen ones.
    caution = max(1.0, _FEW_POSITIONS / statistics.positions)
    doubt = min(1.0, _LEAST_DOUBT * caution)
    columns = [
        Feedback.of(inputs, caution * share * varying + least, _COLUMN_GROUPS, doubt) for share in _INPUT_DAMPINGS
    ]
    rows = [
        Feedback.of(outputs, caution * share * outputs.diagonal.mean(), _ROW_GROUPS, doubt)
        for share in _OUTPUT_DAMPINGS
    ]
    rows = [
        evolve(x, vectors=x.vectors / sizes[x.order], gains=x.gains * sizes[x.order], cost=x.cost / sizes.square())
        for x in rows
    ]
    return [
        Rounder(a, b, statistics.mean, float(a.cost.double().sum() * (b.cost * sizes.square()).double().sum()))
        for a, b in product(columns, rows)
    ]
