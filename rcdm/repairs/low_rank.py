"""The closed form of a repair inside a network: the low-rank terms that remove the most harm for their size.

A layer that has lost Δ of its weights does the harm tr(G Δ H Δᵀ). So the directions worth correcting are the
eigenvectors of Δ H Δᵀ G, and their eigenvalues say what each further rank saves.
"""

from functools import partial
from itertools import accumulate
from typing import Any

import torch
from attrs import astuple, evolve, frozen
from torch import Tensor, nn

from rcdm.base import console
from rcdm.base.devices import precise
from rcdm.base.noise import Noise
from rcdm.calibration.spending import spend
from rcdm.calibration.statistics import LayerStatistics, Statistics
from rcdm.calibration.store import Store
from rcdm.diagnosis.layers import LayerComparison
from rcdm.repairs.inside import Patch

_HIGHEST_RANK = 128
_ITERATIONS = 2
_INPUT_DAMPING, _OUTPUT_DAMPING = 0.03, 0.01  # of the mean of the diagonal: what was not seen is not thereby harmless
_NOISE = 1e-6  # savings below this share of the first are rounding


@frozen(eq=False)
class LayerError:
    """Correcting the error along `up[:, i]`, as read by `reading[:, i]`, saves `savings[i]` of harm.

    Correcting its value at the `mean` input saves `mean_saving`. `size` is its RMS.
    """

    savings: list[float]
    up: Tensor
    reading: Tensor
    mean: Tensor
    mean_saving: float
    size: float

    @classmethod
    def of(cls, lost: Tensor, lost_bias: Tensor, statistics: LayerStatistics, bias: bool) -> "LayerError":
        """`lost` is `(outputs, inputs)`."""
        inputs, outputs = statistics.input_moment(bias), statistics.outputs
        sizes = [float(x.diagonal.mean()) or 1.0 for x in (inputs, outputs)]
        inputs, outputs = inputs.damped(_INPUT_DAMPING * sizes[0]), outputs.damped(_OUTPUT_DAMPING * sizes[1])

        def weighed(columns: Tensor) -> Tensor:
            return outputs @ columns / sizes[1]

        def spread(columns: Tensor) -> Tensor:
            return lost @ (inputs @ (lost.T @ columns) / sizes[0])

        ids = torch.arange(len(lost), device=lost.device)
        basis = Noise.seeded(0, ids).normal([min(_HIGHEST_RANK, *lost.shape)])
        for _ in range(_ITERATIONS):
            basis = torch.linalg.qr(spread(weighed(basis))).Q
        reading = weighed(basis)
        whitening = torch.linalg.cholesky(precise(basis.T @ reading) + _NOISE * precise(basis.T @ basis)).inverse()
        values, vectors = torch.linalg.eigh(whitening @ precise(reading.T @ spread(reading)) @ whitening.T)
        kept = (values > _NOISE * values[-1].clamp(min=0)).nonzero()[:, 0].flip(0)
        mixture, savings = (whitening.T @ vectors[:, kept]).to(basis), values[kept] * sizes[0] * sizes[1]
        mean = (lost @ statistics.mean + lost_bias)[:, None]
        mean_saving = bias * statistics.mass * float(mean.T @ (outputs @ mean))
        size = float((statistics.x @ lost.T + lost_bias).square().mean().sqrt())
        return cls(savings.tolist(), basis @ mixture, reading @ mixture, statistics.mean, mean_saving, size)


def patch_size(shape: torch.Size, rank: int) -> int:
    """Past some rank it is cheaper to store the whole difference."""
    outputs, inputs = shape[0], shape[1:].numel()
    return outputs + min(rank * (outputs + inputs), outputs * inputs)


def patches_within(
    budget: int, comparison: LayerComparison, statistics: Statistics, names: list[str], store: Store, bias: bool
) -> tuple[dict[str, Patch], dict[str, float]]:
    """Spend that many numbers on these layers, each where it saves the most. Also gives the RMS of each one's error."""

    def measured(name: str) -> tuple[Any, ...]:
        whole = whole_patch(comparison, name)
        return astuple(LayerError.of(whole.down.flatten(1), whole.bias, statistics[name], bias), recurse=False)

    offers, sizes = {}, {}
    with console.progress("Solving the layers", len(names)) as update:
        for name in names:
            error, shape = LayerError(*store.kept(partial(measured, name), name)), comparison.walk.shape(name)
            saved = accumulate(error.savings, initial=error.mean_saving)
            offers[name] = [(0.0, 0.0), *((patch_size(shape, rank), -x) for rank, x in enumerate(saved))]
            sizes[name] = error.size
            update(len(offers))
    ranks = {name: place - 1 for name, place in spend(offers, budget).items() if place}
    errors = ((name, LayerError(*store.kept(partial(measured, name), name))) for name in ranks)
    return {name: _patch(comparison, name, error, ranks[name], bias) for name, error in errors}, sizes


def exact_patch(comparison: LayerComparison, name: str) -> Patch:
    """All that a layer's parameters have lost, in the smallest patch that holds it."""
    whole = whole_patch(comparison, name)
    if "weight" in comparison.changes.get(name, ()):
        return whole
    return evolve(whole, down=whole.down[:0].clone(), up=whole.down.new_zeros(len(whole.down), 0))


def whole_patch(comparison: LayerComparison, name: str) -> Patch:
    layer: Any = comparison.walk.layers[name].module
    healthy, degraded = comparison.walk.weights(name), comparison.degraded_weights(name)
    geometry = () if isinstance(layer, nn.Linear) else (layer.stride, layer.padding, layer.dilation)
    lost = healthy["weight"].float() - degraded.get("weight", healthy["weight"])
    bias = healthy["bias"].float() - degraded["bias"] if "bias" in degraded else lost.new_zeros(len(lost))
    return Patch(lost.contiguous(), None, bias, geometry)


def _patch(comparison: LayerComparison, name: str, error: LayerError, rank: int, bias: bool) -> Patch:
    whole, shape = whole_patch(comparison, name), comparison.walk.shape(name)
    if patch_size(shape, rank) == patch_size(shape, len(whole.down)):
        return whole if bias else evolve(whole, bias=0 * whole.bias)
    lost = whole.down.flatten(1)
    up, reading, mean = (x.to(lost.device) for x in (error.up[:, :rank], error.reading[:, :rank], error.mean))
    lengths = up.norm(dim=0)
    up, down = (up / lengths).contiguous(), lengths[:, None] * reading.T @ lost
    # The low-rank term brings back some of the mean error by itself, which the bias must not do again.
    left = whole.bias + lost @ mean - up @ (down @ mean)
    return Patch(down.view(rank, *whole.down.shape[1:]), up, bias * left, whole.geometry)
