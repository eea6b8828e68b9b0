"""Fitting the terms inside a network: in closed form first, and then by a few gradient steps."""

import torch
from torch import Tensor

from rcdm.base.trees import leaves
from rcdm.calibration.blocks import is_matrix
from rcdm.calibration.statistics import layer_statistics
from rcdm.calibration.trajectories import Calibration
from rcdm.core.weights import parameter_count
from rcdm.diagnosis.layers import LayerComparison
from rcdm.diagnosis.probing import Observation, rounding_of
from rcdm.repairs.descent import descend
from rcdm.repairs.inside import Inside
from rcdm.repairs.low_rank import exact_patch, patch_size, patches_within

_SHARE = 0.029  # of the network's parameters
_FEWEST_PARAMETERS = 40_000  # a very small network gets more than its share
_BYTES_A_NUMBER = 2
_DIGITS = 4  # to which the sizes of the layers' changes name the degraded network


def numbers_allowed(parameters: int, size: int | None) -> int:
    return max(_FEWEST_PARAMETERS, int(_SHARE * parameters)) if size is None else size // _BYTES_A_NUMBER


def fit_inside(comparison: LayerComparison, calibration: Calibration, bias: bool = True) -> Inside | None:
    """The terms that bring the degraded layers' answers back to the healthy ones."""
    walk, changes = comparison.walk, comparison.changes
    assert walk.program.module is not None
    budget = numbers_allowed(parameter_count(walk.program.module), calibration.budget.size)
    unaccounted = comparison.unaccounted(_probe(comparison, calibration))
    patchable = [name for name in {**changes, **unaccounted} if _takes_a_patch(comparison, name)]
    kept = _kept(comparison, [name for name in comparison.leaves if name in changes.keys() - patchable], budget // 2)
    budget -= 2 * sum(x.numel() for x in leaves(kept))  # they are stored in float32
    ranks = {name: walk.shape(name)[0] * ("weight" in changes.get(name, ())) for name in patchable}
    if not unaccounted and sum(patch_size(walk.shape(name), rank) for name, rank in ranks.items()) <= budget:
        patches = {name: exact_patch(comparison, name) for name in patchable}
        if bias or not any(patch.bias.any() for patch in patches.values()):
            return Inside(patches, kept) if patches or kept else None
    named = {name: {key: f"{size:.{_DIGITS}g}" for key, size in own.items()} for name, own in changes.items()}
    store = calibration.store.part("repair", named, sorted(unaccounted), budget, bias, calibration.effort.steps)
    statistics = layer_statistics(calibration)
    # Where weights are not the whole story, only the gradient steps can find a bias.
    blind = [name for name in patchable if name in unaccounted and bias and calibration.effort.steps]
    budget -= sum(patch_size(walk.shape(name), 0) for name in blind if name not in changes)
    solved = [name for name in patchable if name in changes and name in statistics]
    patches, sizes = patches_within(max(0, budget), comparison, statistics, solved, store, bias)
    patches |= {name: exact_patch(comparison, name) for name in blind if name not in changes and budget >= 0}
    if patches.keys() - statistics.revealing and calibration.effort.steps:
        with comparison.degraded_copy(unaccounted.keys() - kept.keys(), spared=kept):
            descend(walk, patches, statistics.revealing, unaccounted | sizes if bias else {}, calibration, store)
    store.delete()
    return Inside(patches, kept) if patches or kept else None


def _probe(comparison: LayerComparison, calibration: Calibration) -> Observation:
    run = calibration.examples[0]
    example = run[len(run) // 2][:1].to(comparison.degraded.device)
    rounding = rounding_of(example.query, example.healthy, comparison.unit)
    return Observation(example.query, example.healthy, comparison.degraded.call(example.query), rounding)


def _takes_a_patch(comparison: LayerComparison, name: str) -> bool:
    is_finite = all(x.isfinite().all() for x in comparison.degraded_weights(name).values())
    return is_matrix(comparison.walk.layers[name].module) and is_finite


def _kept(comparison: LayerComparison, names: list[str], budget: int) -> dict[str, dict[str, Tensor]]:
    """The healthy parameters of changed layers that no patch can mend, the smallest first."""
    sizes = {name: sum(x.numel() for x in comparison.degraded_weights(name).values()) for name in names}
    kept = {}
    for name in sorted(sizes, key=lambda name: sizes[name]):
        if (budget := budget - sizes[name]) >= 0:
            healthy = comparison.walk.weights(name)
            kept[name] = {key: healthy[key].to(torch.float32, copy=True) for key in comparison.changes[name]}
    return kept
