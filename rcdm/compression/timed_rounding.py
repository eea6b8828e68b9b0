"""One layer in integers: the steps of its activations, the codes of its weights, and the harm that they do.

Each input channel has its own step. A finer step for a channel is the same as scaling it up in the norm before the
layer, and its weights down, so it is paid for in the precision of those weights. The predicted harm decides.
"""

import torch
from attrs import frozen
from torch import Tensor

from rcdm.calibration.statistics import LayerStatistics
from rcdm.compression.rounding import Rounder
from rcdm.compression.timed_ranges import Range
from rcdm.core.grids import Lattice
from rcdm.core.timed_format import LARGEST_ACTIVATION, IntegerLayer, IntegerType, TimedLayer

# At 0 all channels have the widest one's step, and at 1 each has its own. A channel that was all but silent in the
# calibration may not be so for another prompt, so 1 is not offered.
BALANCES = (0.0, 0.25, 0.5, 0.7, 0.9)
_ZEROS = (0, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 160, 192, 255)
_NARROWEST = 1e-3  # of the widest channel's range
_FINEST_SCALE = 1e-6  # of the output's step, which keeps the bias within 32 bits
_TINY = 1e-20


@frozen(eq=False)
class Steps:
    """How a layer's input is rounded, with the scale of each row of its weights, and the harm of it all."""

    step: Tensor
    zero: int
    scale: Tensor
    harm: float


class LayerRounding:
    def __init__(
        self, layer: TimedLayer, weights: dict[str, Tensor], statistics: LayerStatistics, inputs: Range, outputs: Range
    ) -> None:
        self._layer, self._inputs, self._weight = layer, inputs, weights["weight"].float()
        self._bias = weights["bias"].float() if "bias" in weights else self._weight.new_zeros(len(self._weight))
        # An integer layer always has a bias, also where the healthy one has none.
        self._rounder = Rounder.of(statistics, has_bias=True)
        # What a squared error costs in each channel of the input, and of the output.
        self._input_costs = self._by_channel((statistics.gradients @ self._weight.flatten(1)).square().sum(0))
        self._output_costs = statistics.gradients.square().sum(0)
        width = _floored(outputs.high - outputs.low)
        self._output_step = outputs.headroom * width / LARGEST_ACTIVATION
        lowest = outputs.low - (outputs.headroom - 1) / 2 * width
        self._output_zero = (-lowest / self._output_step).round().clamp(0, LARGEST_ACTIVATION)

    def _by_channel(self, by_column: Tensor) -> Tensor:
        return by_column.view(self._weight.shape[1], -1).sum(1)

    def steps(self, type: IntegerType) -> Steps:
        """Padding has one code in all channels, so they share their zero."""
        needed = {zero: step for zero in _ZEROS if (step := self._needed(zero)).isfinite().all()}
        zero = min(needed, key=lambda zero: float(self._input_costs @ needed[zero].square()))
        own, widest = needed[zero], needed[zero].max()
        options = [self._steps(type, widest * (own / widest) ** balance, zero) for balance in BALANCES]
        return min(options, key=lambda option: option.harm)

    def _needed(self, zero: int) -> Tensor:
        """The least step that holds each channel's range, which is infinite if that `zero` leaves it no codes."""
        below, above = -self._inputs.low / zero, self._inputs.high / (LARGEST_ACTIVATION - zero)
        needed = below.nan_to_num(0, torch.inf).maximum(above.nan_to_num(0, torch.inf))
        return self._inputs.headroom * _floored(needed)

    def _steps(self, type: IntegerType, step: Tensor, zero: int) -> Steps:
        """Rounding to a step s adds noise of variance s²/12."""
        scaled = self._weight * step.view(-1, *[1] * (self._weight.ndim - 2))
        scale = (self._layer.reach(scaled) / type.largest).maximum(_FINEST_SCALE * self._output_step)
        rows, columns = self._rounder.rows.cost.double(), self._by_channel(self._rounder.columns.cost).double()
        harm = (rows @ scale.double().square()) * (columns @ step.double() ** -2) + self._input_costs @ step.square()
        if self._layer.rounds_output:
            harm += self._output_costs @ self._output_step.square()
        return Steps(step, zero, scale, float(harm.nan_to_num(torch.inf, torch.inf)) / 12)

    def rounded(self, type: IntegerType) -> IntegerLayer:
        steps, weight = self.steps(type), self._weight.flatten(1)
        levels, scale = torch.arange(-type.largest, type.largest + 1).to(weight), steps.scale[:, None] / steps.step
        channel = torch.arange(weight.shape[1], device=weight.device) // (weight.shape[1] // len(steps.step))
        lattice = Lattice(levels, scale, torch.zeros_like(scale), channel)
        codes = self._rounder.codes(weight, lattice)
        return IntegerLayer(
            type=type,
            codes=levels[codes.long()].to("cpu", torch.int8),
            scale=steps.scale.cpu(),
            bias=self._rounder.bias(self._bias, weight, lattice.values(codes)).cpu(),
            step=steps.step.cpu(),
            zero=steps.zero,
            output_step=self._output_step.cpu(),
            output_zero=self._output_zero.cpu(),
        )


def _floored(widths: Tensor) -> Tensor:
    return widths.maximum(_NARROWEST * widths.max()).clamp(min=_TINY)
