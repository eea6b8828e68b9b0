"""Fitting the terms inside a network: in closed form first, and then by a few gradient steps."""

from collections.abc import Callable, Sequence
from contextlib import closing

import torch
from torch import Tensor, nn

from rcdm.base import console
from rcdm.base.noise import seeded_torch
from rcdm.base.optimizer import rate_at
from rcdm.base.trees import leaves
from rcdm.calibration.trajectories import Calibration
from rcdm.core.signature import rms
from rcdm.diagnosis.harm import Harm
from rcdm.diagnosis.layers import LayerComparison
from rcdm.diagnosis.probing import Observation, observe, spread_over_time
from rcdm.repairs.effort import Effort
from rcdm.repairs.inside import Inside, Installed
from rcdm.repairs.low_rank import LayerError, exact_patch, is_patchable, layer_errors, patches_within

_SHARE = 0.029  # of the network's parameters; with what watching needs, a repair stays under 3%
_FEWEST_PARAMETERS = 40_000  # a very small network gets more than its share
_PACED_TIMES = 3
_OVERSHOOT = 2.0  # later steps agree less with each other than the first does with itself
_TINY = 1e-20
_WEIGHT_RATE, _BIAS_RATE = 0.015, 0.002  # as shares of the size of the term, and of the layer's error


def fit_inside(comparison: LayerComparison, calibration: Calibration) -> Inside | None:
    """The terms that bring the degraded layers' answers back to the healthy ones."""
    observations = observe(comparison.program, calibration.signature, ask=False)
    module, effort = comparison.program.module, Effort.of(calibration.healthy, calibration.budget.steps)
    assert module is not None
    budget = max(_FEWEST_PARAMETERS, int(_SHARE * sum(x.numel() for x in module.parameters())))
    unaccounted = comparison.unaccounted(observations[len(observations) // 2])
    kept = _kept(comparison, budget // 2)
    budget -= sum(x.numel() for x in leaves(kept))
    patchable = [name for name in comparison.changes if _takes_a_patch(comparison, name)]
    if (
        sum(x.numel() for x in leaves([comparison.changes[name] for name in patchable])) <= budget
        and len(kept) + len(patchable) == len(comparison.changes)
        and not unaccounted
    ):
        return Inside({name: exact_patch(comparison, name) for name in patchable}, kept) if comparison.changes else None
    with seeded_torch("inside", device=comparison.program.device):
        harm = Harm(observations)
        errors = layer_errors(comparison, observations, harm, effort.traced_rows)
        errors = {name: error for name, error in errors.items() if name not in kept}
        inside = Inside(patches_within(budget, comparison, errors), kept)
        if inside.patches and effort.steps:
            with (
                comparison.degraded_copy(unaccounted) as stand_in,
                closing(Installed(inside, module, learning=True)) as terms,
            ):

                def harm_of(seen: Observation) -> Tensor:
                    return harm(terms.around(stand_in.call, seen.query) - seen.healthy, seen)

                _descend(harm_of, _rates(inside, errors), observations, effort)
    return inside if inside.patches or kept else None


def _takes_a_patch(comparison: LayerComparison, name: str) -> bool:
    return (
        name in comparison.leaves
        and is_patchable(comparison.layers[name])
        and all(x.isfinite().all() for x in comparison.changes[name].values())
    )


def _kept(comparison: LayerComparison, budget: int) -> dict[str, dict[str, Tensor]]:
    """The healthy parameters of the changed layers that no patch can mend, the smallest first."""
    others = [name for name in comparison.leaves if name in comparison.changes and not _takes_a_patch(comparison, name)]
    sizes = {name: sum(x.numel() for x in comparison.changes[name].values()) for name in others}
    kept = {}
    for name in sorted(sizes, key=lambda name: sizes[name]):
        if (budget := budget - sizes[name]) >= 0:
            kept[name] = {
                key: comparison.layers[name].get_parameter(key).detach().clone() for key in comparison.changes[name]
            }
    return kept


def _rates(inside: Inside, errors: dict[str, LayerError]) -> list[tuple[Tensor, float]]:
    """Each tensor to learn, with a rate in proportion to the error that it has to make good."""
    rates = []
    for name, patch in inside.patches.items():
        rates.append((patch.bias, _BIAS_RATE * errors[name].size))
        rates += [(x, _WEIGHT_RATE * rms(x)) for x in (patch.down, patch.up) if x is not None and x.numel()]
    return rates


@torch.enable_grad()
def _descend(
    harm_of: Callable[[Observation], Tensor],
    rates: list[tuple[Tensor, float]],
    observations: Sequence[Observation],
    effort: Effort,
) -> None:
    """Adam on the squared harm. Probes are drawn by the harm done at their time, and reweighted."""
    terms = [x.requires_grad_() for x, _ in rates]
    with torch.no_grad():
        at = {seen.query.t: seen[: effort.rows_a_step] for seen in observations}
        measured = {t: rms(harm_of(seen).nan_to_num(0, 0, 0)) + _TINY for t, seen in at.items()}
    harms = torch.tensor([measured[seen.query.t] for seen in observations])
    chances = harms * torch.tensor([len(seen) for seen in observations])
    pace = _OVERSHOOT * min(_pace(harm_of, rates, seen) for seen in spread_over_time(list(at.values()), _PACED_TIMES))
    optimizer = torch.optim.Adam([{"params": [x]} for x in terms], betas=(0.8, 0.98), eps=_TINY)
    with console.progress("Fitting the repair", effort.steps) as update:
        for step, index in enumerate(torch.multinomial(chances, effort.steps, replacement=True).tolist()):
            rows = torch.randperm(len(observations[index]))[: effort.rows_a_step]
            (harm_of(observations[index][rows]).square().mean() / (harms[index] * harms.mean())).backward()
            for group, (_, rate) in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * pace * rate_at(step, effort.steps, warmup=5)
            if nn.utils.get_total_norm([x.grad for x in terms if x.grad is not None]).isfinite():
                optimizer.step()
            optimizer.zero_grad()
            update(step + 1)
    for x in terms:
        x.requires_grad_(False)


def _pace(harm_of: Callable[[Observation], Tensor], rates: list[tuple[Tensor, float]], seen: Observation) -> float:
    """The multiple of the rates at which Adam's first step would just cancel this probe's error.

    That step moves every number by its rate, and the effects add up, so a wide network needs a far lower pace.
    """
    loss = harm_of(seen).square().mean()
    gradients = torch.autograd.grad(loss, [x for x, _ in rates], materialize_grads=True)
    fall = sum(rate * float(gradient.abs().sum()) for (_, rate), gradient in zip(rates, gradients, strict=True))
    return 2 * float(loss.detach()) / fall if fall > 0 else 0.0
