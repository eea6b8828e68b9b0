"""One layer's weights: the harm of each way to store them, and how boldly to round them."""

from functools import cached_property

import torch
from attrs import frozen
from torch import Tensor

from rcdm.base.noise import seeded_torch
from rcdm.calibration.statistics import LayerStatistics
from rcdm.compression.layout import Stored
from rcdm.compression.rounding import Rounder, rounders
from rcdm.core.grids import Floats, Grid, Lattice

_TRIAL_NUMBERS, _FEWEST_TRIAL_ROWS = 2**14, 16  # of a layer's weights, on which each type is tried
_SMALLEST_ROW = 0.01  # of the typical row
_RUNAWAY = 2.0  # times the variance that the changes to the weights should have
_TERM_TYPE = torch.bfloat16
# What is passed on to a weight can push it out of its grid's range. As its variance grows, as a share of the weights'
# own, the error grows by `_OVERLOAD` times that share, and past `_MOST_PASSED_ON` it runs away.
_OVERLOAD, _MOST_PASSED_ON = 3.0, 0.3
_WIDEN = 2.0  # the range that is searched grows in variance by this many times that share


@frozen(eq=False)
class Approach:
    """How to round to one grid: by which `rounder`, over a range that is `wider` than the weights', at what `harm`."""

    rounder: Rounder | None
    wider: float
    harm: float


@frozen(eq=False, slots=False)
class LayerWeights:
    """`weight` is `(outputs, inputs)`. A layer that never ran has no `statistics`, and is rounded to the nearest."""

    weight: Tensor
    bias: Tensor | None
    statistics: LayerStatistics | None

    @cached_property
    def _rounders(self) -> list[Rounder]:
        """The best for a fine grid comes first."""
        sizes = relative(self.weight.abs().amax(1)).clamp(min=_SMALLEST_ROW)
        found = rounders(self.statistics, self.bias is not None, sizes) if self.statistics else []
        return sorted(found, key=lambda rounder: rounder.cost)

    def costs(self) -> tuple[Tensor, Tensor]:
        """The harm of a squared error in a weight is that of its row, times that of its column."""
        if self._rounders:
            return self._rounders[0].rows.cost, self._rounders[0].columns.cost
        return self.weight.new_ones(len(self.weight)), self.weight.new_ones(self.weight.shape[1])

    @cached_property
    def _trial(self) -> tuple[Tensor, Tensor]:
        """A few rows, drawn by their cost, and how many rows each stands for."""
        weight = self.weight
        count = min(len(weight), max(_FEWEST_TRIAL_ROWS, _TRIAL_NUMBERS // weight.shape[1]))
        shares = (relative(self.costs()[0]) * weight.square().mean(1)).clamp(min=torch.finfo().tiny)
        shares, places = shares / shares.sum(), (torch.arange(count, device=weight.device) + 0.5) / count
        tried = torch.searchsorted(shares.cumsum(0), places).clamp(max=len(weight) - 1)
        return tried, 1 / (count * shares[tried])

    def _harm(self, errors: Tensor) -> float:
        """That of the whole layer, from errors in the rows of the trial."""
        (rows, columns), (tried, counts) = self.costs(), self._trial
        return float((rows[tried] * counts) @ errors.square() @ columns)

    def approach(self, grid: Grid, shape: torch.Size) -> Approach:
        some = self.weight[self._trial[0]]
        lattice = grid.lattice(some, relative(self.costs()[1]), shape)
        errors = lattice.values(lattice.nearest(some)) - some
        harm = self._harm(errors)
        share, ways = harm / (self._harm(some) or 1.0), []
        for rounder in self._rounders:
            passed_on = share * rounder.feedback
            overload = 1 + _OVERLOAD * passed_on + (passed_on / _MOST_PASSED_ON) ** 2
            own = harm * rounder.cost / (self._rounders[0].cost or 1.0)
            ways.append(Approach(rounder, (1 + _WIDEN * passed_on) ** 0.5, own * overload))
        return min(ways, key=lambda way: way.harm, default=Approach(None, 1.0, harm))

    def codes(self, weight: Tensor, lattice: Lattice, rounder: Rounder | None) -> tuple[Tensor, float]:
        """The codes for what is left of the weight, and their harm.

        Weights that are pushed out of range pass on ever larger errors. Then less is passed on, until that stops.
        """
        nearest = lattice.nearest(weight)
        if self.statistics is None or rounder is None:
            return nearest, 0.0
        tried, least = [], float((lattice.values(nearest) - weight).square().sum())
        while True:
            codes = rounder.codes(weight, lattice) if rounder else nearest
            change = lattice.values(codes) - weight
            tried.append((codes, self.statistics.harm(change, self.bias is not None)))
            if rounder is None or change.square().sum() <= _RUNAWAY * (1 + rounder.feedback) * least:
                return min(tried, key=lambda pair: pair[1])
            half = rounder.feedback / 2
            rounder = next((x for x in self._rounders if x.feedback < half), None)

    def low_rank(self, rank: int) -> tuple[Tensor, Tensor]:
        """The term that leaves the least to be rounded."""
        rows, columns = (relative(cost).sqrt() for cost in self.costs())
        with seeded_torch("low rank", device=self.weight.device):
            left, values, right = torch.svd_lowrank(rows[:, None] * self.weight * columns, q=rank, niter=2)
        up, down = left * values.sqrt() / rows[:, None], (right * values.sqrt()).T / columns
        return up.to(_TERM_TYPE).float(), down.to(_TERM_TYPE).float()

    def harms(self, stored: Stored) -> list[float]:
        """That of each of the tensor's choices."""
        tried = self._trial[0]
        some, of_weights, of_inputs = self.weight[tried], dict[str, float](), dict[str, float]()
        for name, kind in {choice.type.name: choice.type for choice in stored.choices}.items():
            if isinstance(kind, Floats):
                of_weights[name], of_inputs[name] = self._harm(some.to(kind.dtype).float() - some), 0.0
            else:
                of_weights[name], of_inputs[name] = self.approach(kind, stored.shape).harm, self._harm_of_inputs(kind)
        left = {0: 1.0}
        for rank in {choice.rank for choice in stored.choices} - {0}:
            up, down = self.low_rank(rank)
            left[rank] = self._harm(some - up[tried] @ down) / (self._harm(some) or 1.0)
        harms = [of_weights[x.type.name] * left[x.rank] + of_inputs[x.type.name] for x in stored.choices]
        return torch.tensor(harms, dtype=torch.float64).nan_to_num(torch.finfo().max, torch.finfo().max).tolist()

    def _harm_of_inputs(self, grid: Grid) -> float:
        if self.statistics is None or (rounded := grid.round_inputs(self.statistics.x)) is None:
            return 0.0
        errors = (rounded - self.statistics.x) @ self.weight.T
        # An error's direction is as good as random, which spares the estimate the luck of a few products.
        return float((errors.square() * self.statistics.gradients.square()).sum())


def relative(costs: Tensor) -> Tensor:
    return (costs / costs.mean()).nan_to_num(1.0).clamp(min=1e-6)
