"""The closed form of a repair inside a network: the low-rank terms that remove the most harm for their size.

To first order, a layer's error δ reaches the finished sample as g·δ, with g a gradient. So the part of δ worth
correcting is given by the SVD of E[g gᵀ]^½ · E[δ δᵀ]^½, and its singular values say what each further rank saves.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from attrs import evolve, frozen
from torch import Tensor, nn

from rcdm.core.signature import rms
from rcdm.diagnosis.harm import Harm
from rcdm.diagnosis.layers import LayerComparison
from rcdm.diagnosis.probing import Observation, spread_over_time
from rcdm.repairs.inside import PLAIN_FORWARDS, Patch

_TIMES = 10
_ROWS = 2048  # of each layer's errors and gradients
_HIGHEST_RANK = 96
_WHOLE_SAMPLE = 0.5  # the weight of a sample's summed gradient, which stands for errors that are alike everywhere
_DAMPING = 0.1
_NOISE = 1e-4  # singular values below this share of the first are rounding


def is_patchable(layer: nn.Module) -> bool:
    ordinary = getattr(layer, "groups", 1) == 1 and getattr(layer, "padding_mode", "zeros") == "zeros"
    return type(layer).forward in PLAIN_FORWARDS and ordinary


@frozen(eq=False)
class LayerError:
    """Correcting the error along `up[:, i]`, as read by `reading[:, i]`, saves `savings[i]` of harm.

    Correcting its `mean` saves `mean_saving`. `size` is its RMS.
    """

    savings: list[float]
    up: Tensor
    reading: Tensor
    mean: Tensor
    mean_saving: float
    size: float

    @classmethod
    def of(cls, errors: Tensor, gradients: Tensor) -> "LayerError":
        mean, width = errors.mean(0), errors.shape[1]
        if width <= _ROWS:  # directions that no gradient happened to touch are not thereby harmless
            gradients = torch.cat([gradients, _DAMPING * gradients.norm() / math.sqrt(width) * torch.eye(width)])
        gradients, centred = (torch.linalg.qr(x, mode="r").R for x in (gradients, (errors - mean) / len(errors) ** 0.5))
        product = gradients @ centred.T
        left, values, right = torch.svd_lowrank(product, q=min(_HIGHEST_RANK, *product.shape), niter=2)
        left, right, values = (x[..., values > _NOISE * values[0]] for x in (left, right, values))
        saving = float((gradients @ mean).square().sum())
        return cls(values.square().tolist(), centred.T @ right / values, gradients.T @ left, mean, saving, rms(errors))


def layer_errors(
    comparison: LayerComparison, observations: Sequence[Observation], harm: Harm, rows: int
) -> dict[str, LayerError]:
    """Run a few probes, and keep a sample of each layer's errors and of how the finished sample depends on them."""
    errors, gradients = (defaultdict[str, list[Tensor]](list) for _ in range(2))
    picked = spread_over_time(observations, _TIMES)
    for seen in picked:
        seen = seen[torch.randperm(len(seen))[:rows]]
        for name, error, gradient in comparison.trace(seen, harm(torch.randn_like(seen.healthy), seen)):
            if name in comparison.leaves and is_patchable(layer := comparison.layers[name]):
                error, gradient = (_by_position(x.nan_to_num(0, 0, 0), layer) for x in (error, gradient))
                some = torch.randperm(len(error))[: _ROWS // len(picked)]
                summed = gradient.view(1 if len(error) % len(seen) else len(seen), -1, error.shape[1]).sum(1)
                gradients[name].append(
                    torch.cat([gradient[some] * (len(error) / len(some)) ** 0.5, _WHOLE_SAMPLE * summed]).cpu()
                )
                errors[name].append(error[some].cpu())
    return {name: LayerError.of(torch.cat(errors[name]), torch.cat(gradients[name])) for name in errors}


def _by_position(x: Tensor, layer: nn.Module) -> Tensor:
    """`(positions, channels)`."""
    return (x if isinstance(layer, nn.Linear) else x.movedim(1, -1)).unsqueeze(0).flatten(0, -2)


def patches_within(budget: int, comparison: LayerComparison, errors: dict[str, LayerError]) -> dict[str, Patch]:
    """Spend that many parameters, each where it saves the most."""
    offers = []
    for name, error in errors.items():
        weight: Any = comparison.layers[name].weight
        price = len(weight) + weight[0].numel()
        offers.append((error.mean_saving / len(weight), name, 0))
        if "weight" in comparison.changes.get(name, {}):
            offers += [(saving / price, name, rank) for rank, saving in enumerate(error.savings, 1)]
    ranks: dict[str, int] = {}
    for _, name, rank in sorted(offers, reverse=True):
        layer = comparison.layers[name]
        extra = _size(layer, rank) - (_size(layer, ranks[name]) if name in ranks else 0)
        if rank >= ranks.get(name, 0) and extra <= budget:
            budget, ranks[name] = budget - extra, rank
    return {name: _patch(comparison, name, errors[name], rank) for name, rank in ranks.items()}


def _size(layer: Any, rank: int) -> int:
    """Past some rank it is cheaper to store the whole difference."""
    outputs, inputs = len(layer.weight), layer.weight[0].numel()
    return outputs + min(rank * (outputs + inputs), outputs * inputs)


def exact_patch(comparison: LayerComparison, name: str) -> Patch:
    """All that a layer's parameters have lost, in the smallest patch that holds it."""
    whole = _whole_patch(comparison, name)
    if "weight" in comparison.changes[name]:
        return whole
    return evolve(whole, down=whole.down[:0], up=whole.down.new_zeros(len(whole.down), 0))


def _whole_patch(comparison: LayerComparison, name: str) -> Patch:
    layer: Any = comparison.layers[name]
    changes = comparison.changes.get(name, {})
    geometry = () if isinstance(layer, nn.Linear) else (layer.stride, layer.padding, layer.dilation)
    lost = layer.weight.float() - changes.get("weight", layer.weight)
    bias = layer.bias.float() - changes["bias"] if "bias" in changes else lost.new_zeros(len(lost))
    return Patch(lost, None, bias, geometry)


def _patch(comparison: LayerComparison, name: str, error: LayerError, rank: int) -> Patch:
    whole, layer = _whole_patch(comparison, name), comparison.layers[name]
    lost, lost_bias, device = whole.down, whole.bias, whole.down.device
    if _size(layer, rank) == _size(layer, len(lost)):
        return whole
    up, reading, mean = (x.to(device) for x in (error.up[:, :rank], error.reading[:, :rank], error.mean))
    # The low-rank term brings back some of the mean error by itself, which the bias must not do again.
    bias = (mean + lost_bias) @ reading @ up.T - mean
    lengths = up.norm(dim=0)
    down = (lengths[:, None] * reading.T @ lost.flatten(1)).view(rank, *lost.shape[1:])
    return Patch(down, (up / lengths).contiguous(), bias, whole.geometry)
