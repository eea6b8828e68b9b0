"""The fit of a generation's sampler, kept on disk so that it is made once."""

import math
import os
from contextlib import suppress
from pathlib import Path

import torch
from attrs import frozen
from torch import Tensor

from rcdm.base.console import say
from rcdm.base.exceptions import BadInput, RunFailed
from rcdm.base.storage import digest
from rcdm.base.tensor_files import reading_tensors, write_tensors
from rcdm.core.process.gaussian import GaussianProcess
from rcdm.core.sampler import Denoiser, Trials
from rcdm.core.signature import rms
from rcdm.sampling.fitting import Trace, Trial, fit_rule, usual_samples
from rcdm.sampling.generation import batches
from rcdm.sampling.rules import Plan, Rule, Solver

_KIND = "sampler fit"
_LARGEST_BATCH = 2**16  # numbers in a batch of samples
_MOST_CLASSES = 200  # each costs a call in the fit, and a picture in its file
_SAME_SAMPLE = 1e-3  # another thread count or kernel moves a sample by far less than this share of its size


@frozen(eq=False)
class _Batch(Trial):
    trials: Trials
    indices: range

    def denoiser(self) -> Denoiser:
        return self.trials.start(self.indices)[2]

    def healthy(self) -> Trial:
        return _Batch(self.trials.healthy or self.trials, self.indices)

    def follow(self, rule: Rule) -> Trace:
        noise, labels, denoise = self.trials.start(self.indices)
        x, memory = rule.begin(noise, labels)
        trace = Trace(noise, [x], [], labels)
        for index, t in enumerate(rule.times):
            trace.estimates.append(denoise(x, t))
            x, memory = rule.step(index, x, trace.estimates[-1], memory)
            trace.states.append(x)
        return trace


def fitted_rule(trials: Trials, steps: int) -> Rule:
    """The fitted rule of that many calls, or DPM-Solver++ where that is better. An earlier fit is used if it holds.

    A fit is filed under the weights, the faults and the controller. Hooks and closures escape that, so it must also
    still make the one sample that was stored with it.
    """
    process = trials.process
    assert isinstance(process, GaussianProcess)
    rival = Solver(process, tuple(process.grid(steps)[:-1]))
    identities = [own.identity() for own in (trials, trials.healthy) if own]
    file = _folder() / f"{digest(*identities, rival.times)}.safetensors"

    def witness(rule: Rule) -> Tensor:
        return _Batch(trials, range(1)).follow(rule).states[-1].nan_to_num(0, 0, 0).cpu()

    with suppress(BadInput), reading_tensors(file, _KIND) as (header, tensors):  # a missing or damaged fit is made anew
        rule: Rule = rival if header["plan"] is None else Plan.unpack(process, header["plan"], tensors.get("typical"))
        if rms(witness(rule) - tensors["witness"]) <= _SAME_SAMPLE * rms(tensors["witness"]):
            kept = "the fit that was kept" if header["plan"] else "dpm-solver++, which an earlier fit did not beat"
            say(f"Sampling in {steps} steps by {kept}.")
            return rule
    fitted, judged = usual_samples(process, (trials.healthy or trials).module)
    typical = _typical(trials)
    fitting, held_out = _batches(trials, 0, fitted), _batches(trials, fitted, fitted + judged)
    plan = fit_rule(rival, fitting, held_out, "at one" if trials.from_noise else "fitted", typical)
    tensors = {"witness": witness(plan or rival)} | ({} if typical is None else {"typical": typical})
    try:
        write_tensors(file, _KIND, {"plan": plan and plan.pack()}, tensors)
    except RunFailed as error:
        say(f"The fit could not be kept, and will be made again next time: {error}")
    return plan or rival


def _batches(trials: Trials, start: int, end: int) -> list[_Batch]:
    size = max(1, _LARGEST_BATCH // math.prod(trials.process.space.shape))
    return [_Batch(trials, indices) for indices in batches(end, size, start)]


def _typical(trials: Trials) -> Tensor | None:
    """x̂0 for each class or prompt from no noise. It tells a run what to draw, so the first call can come later."""
    classes, rows = len(trials.process.space.classes), []
    if classes > _MOST_CLASSES:
        return None
    for batch in _batches(trials, 0, max(1, classes)):
        noise, _, denoise = trials.start(batch.indices)
        rows.append(denoise(torch.zeros_like(noise), 1.0))
    return torch.cat(rows).nan_to_num(0, 0, 0)


def _folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rcdm" / "samplers"
