"""Gradient steps on a repair's terms, which let the layers make up for each other."""

import time
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rcdm.base import console
from rcdm.base.optimizer import rate_at
from rcdm.calibration.blocks import BlockWalk
from rcdm.calibration.store import Store
from rcdm.calibration.trajectories import Calibration, Example
from rcdm.core.query import per_sample
from rcdm.core.signature import rms
from rcdm.core.weights import Layer
from rcdm.repairs.inside import Patch

SAVE_SECONDS = 60.0
_PACED_TIMES = 3
_FIRST_STEP, _STEPS_AT_PACE = (0.7, 2.0), 250  # the first step would cancel this share of the error: more in a long fit
_TINY = 1e-20
_WEIGHT_RATE, _BIAS_RATE = 0.015, 0.002  # as shares of the size of the term, and of the layer's error
_EACH_BRANCH = 0.5  # the weight of each branch's own error beside the guided one, for other guidance weights

Step = list[Example]
"""The calls of one run at one time."""


def descend(
    walk: BlockWalk,
    patches: Mapping[str, Patch],
    fixed: Collection[str],
    errors: Mapping[str, float],
    calibration: Calibration,
    store: Store,
) -> None:
    """Change the patches in place, by Adam on the squared harm. `errors` has the RMS error of each layer with a bias.

    The `fixed` layers' patches stay as they are. Steps are drawn by the harm done at their time, and reweighted.
    """
    learned = {name: patch for name, patch in patches.items() if name not in fixed}
    rates = [(patch.bias, _BIAS_RATE * errors[name]) for name, patch in learned.items() if name in errors]
    factors = [x for patch in learned.values() for x in (patch.down, patch.up) if x is not None and x.numel()]
    rates += [(x, _WEIGHT_RATE * rms(x)) for x in factors]
    terms, effort = [x.requires_grad_() for x, _ in rates], calibration.effort
    steps = [list(calls) for run in calibration.examples for _, calls in groupby(run, lambda x: x.query.t)]
    objective, generator = _Objective(walk, calibration, terms), torch.Generator().manual_seed(0)
    optimizer = torch.optim.Adam([{"params": [x]} for x in terms], betas=(0.8, 0.98), eps=_TINY)

    def patched(layer: Layer, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        return output + _term(patches[layer.name], (*args, *kwargs.values())[0].float()).to(output.dtype)

    with walk.hooking(patches, patched), console.progress("Fitting the repair", effort.steps) as update:
        harm_at, pace = store.kept(lambda: _measured(objective, steps, [rate for _, rate in rates]), "#pace")
        pace *= min(max(effort.steps / _STEPS_AT_PACE, _FIRST_STEP[0]), _FIRST_STEP[1])
        harms = torch.tensor([harm_at[step[0].query.t] for step in steps])
        chances = harms * torch.tensor([_samples(step) for step in steps])
        done, saved = _resumed(store, terms, optimizer), time.monotonic()
        for count, index in enumerate(torch.multinomial(chances, effort.steps, True, generator=generator).tolist()):
            order = torch.randperm(_samples(steps[index]), generator=generator)
            if count < done:
                continue
            _, gradients = objective.slope(steps[index], order)
            for x, gradient, group, (_, rate) in zip(terms, gradients, optimizer.param_groups, rates, strict=True):
                x.grad = gradient.div_(float(harms[index] * harms.mean()))
                group["lr"] = rate * pace * rate_at(count, effort.steps, warmup=5)
            if nn.utils.get_total_norm(gradients).isfinite():
                optimizer.step()
            optimizer.zero_grad()
            if time.monotonic() - saved > SAVE_SECONDS:
                store.put((count + 1, terms, optimizer.state_dict()), "#state")
                saved = time.monotonic()
            update(count + 1)
    for x in terms:
        x.requires_grad_(False)


def _term(patch: Patch, x: Tensor) -> Tensor:
    """In float32, in which the terms' gradients neither overflow nor vanish."""
    apply, kernel = getattr(F, f"conv{patch.down.ndim - 2}d", F.linear), [1] * (patch.down.ndim - 2)
    if not len(patch.down):
        return patch.bias.view(-1, *kernel)
    if patch.up is None:
        return apply(x, patch.down, patch.bias, *patch.geometry)
    return apply(apply(x, patch.down, None, *patch.geometry), patch.up.view(*patch.up.shape, *kernel), patch.bias)


def _samples(step: Step) -> int:
    return int(step[0].sample.max()) + 1


class _Objective:
    """The mean squared harm that some samples' guided predictions do at one step."""

    def __init__(self, walk: BlockWalk, calibration: Calibration, terms: list[Tensor]) -> None:
        self._walk, self._calibration, self._terms = walk, calibration, terms

    def loss(self, step: Step, order: Tensor) -> tuple[Tensor, list[Tensor]]:
        """For the first few samples in `order`. Also gives the predictions."""
        chosen = order[: max(1, self._calibration.effort.rows_a_step * len(order) // sum(map(len, step)))]
        calls = [x[torch.isin(x.sample, chosen).nonzero()[:, 0]].to(self._walk.program.device) for x in step]
        predictions = [self._walk.program.call(x.query) for x in calls]
        errors = [
            self._calibration.error_weights(p - x.healthy, x.query) for p, x in zip(predictions, calls, strict=True)
        ]
        # Each call holds whole copies of the samples.
        weighted = torch.cat([per_sample(x.weight, error) * error for x, error in zip(calls, errors, strict=True)])
        guided = weighted.unflatten(0, (-1, len(chosen))).sum(0)
        return guided.square().mean() + _EACH_BRANCH * torch.cat(errors).square().mean(), predictions

    @torch.enable_grad()
    def slope(self, step: Step, order: Tensor) -> tuple[float, list[Tensor]]:
        """The loss and its gradients. What goes back through the network has unit size, so float16 can hold it."""
        loss, predictions = self.loss(step, order)
        if not loss.requires_grad:  # this step's network has no terms
            return 0.0, [torch.zeros_like(x) for x in self._terms]
        directions = torch.autograd.grad(loss, predictions)
        size = max(map(rms, directions)) or 1.0
        gradients = torch.autograd.grad(
            predictions, self._terms, [x / size for x in directions], materialize_grads=True
        )
        return float(loss.detach()), [gradient * size for gradient in gradients]


def _measured(objective: _Objective, steps: Sequence[Step], rates: list[float]) -> tuple[dict[float, float], float]:
    """The RMS harm at each time, and the multiple of the rates at which Adam's first step would just cancel it.

    That step moves every number by its rate, and the effects add up, so a wide network needs a far lower pace.
    """
    at = {step[0].query.t: step for step in steps}
    with torch.no_grad():
        losses = {t: objective.loss(step, torch.arange(_samples(step)))[0] for t, step in at.items()}
    times, paces = sorted(at), []
    for t in {times[int((k + 0.5) * len(times) / _PACED_TIMES)] for k in range(_PACED_TIMES)}:
        loss, gradients = objective.slope(at[t], torch.arange(_samples(at[t])))
        fall = sum(rate * float(gradient.abs().sum()) for rate, gradient in zip(rates, gradients, strict=True))
        paces += [2 * loss / fall] if fall > 0 and loss > 0 else []
    harms = {t: float(loss.nan_to_num(0, 0, 0).sqrt()) + _TINY for t, loss in losses.items()}
    return harms, min(paces, default=0.0)


@torch.no_grad()
def _resumed(store: Store, terms: list[Tensor], optimizer: torch.optim.Optimizer) -> int:
    """Take up the state of a fit that was stopped, and return the steps that it had taken."""
    if (state := store.get("#state")) is None:
        return 0
    done, values, moments = state
    for x, value in zip(terms, values, strict=True):
        x.copy_(value)
    optimizer.load_state_dict(moments)
    console.say(f"Carrying on from gradient step {done}.")
    return done
