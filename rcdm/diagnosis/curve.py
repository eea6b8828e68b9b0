"""Numbers that change with time."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
import torch
from attrs import frozen
from torch import Tensor

_POINTS_BETWEEN = 8


@frozen(eq=False)
class Curve:
    """A row of `values` at each of the rising `times`, joined by straight lines, and level beyond both ends."""

    times: list[float]
    values: Tensor

    def at(self, t: float) -> Tensor:
        above = bisect_left(self.times, t)
        if above in (0, len(self.times)):
            return self.values[min(above, len(self.times) - 1)]
        low, high = self.times[above - 1], self.times[above]
        return self.values[above - 1].lerp(self.values[above], (t - low) / (high - low))

    def smoothed(self) -> "Curve":
        """With further points from a cubic spline, for values that were measured exactly."""
        from scipy.interpolate import CubicSpline  # slow to import

        if len(self.times) < 4:
            return self
        places = np.arange((len(self.times) - 1) * _POINTS_BETWEEN + 1) / _POINTS_BETWEEN
        times = np.interp(places, np.arange(len(self.times)), self.times)
        return Curve(times.tolist(), torch.from_numpy(CubicSpline(self.times, self.values.numpy())(times)).float())

    @classmethod
    def joined(cls, parts: Sequence["Curve"]) -> "Curve":
        return cls([t for part in parts for t in part.times], torch.cat([part.values for part in parts]))
