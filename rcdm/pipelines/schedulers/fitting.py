"""Fitting a scheduler to a pipeline, by running the pipeline itself."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rcdm.base.devices import full_precision
from rcdm.base.exceptions import BadInput
from rcdm.base.storage import FORMAT
from rcdm.pipelines.calling.networks import network_names
from rcdm.pipelines.calling.program import program_of
from rcdm.pipelines.calling.requests import Arguments, parameters_of
from rcdm.pipelines.loading.replacement import pipeline_with_network
from rcdm.pipelines.schedulers.timing import described
from rcdm.sampling.fitting import MOST_STEPS, fit_rule, usual_samples

if TYPE_CHECKING:
    from rcdm.pipelines.schedulers.fitted import FittedScheduler


@full_precision()
def fit_scheduler(
    pipeline: Any, steps: int = 8, calls: Sequence[Arguments] | None = None, *, network: str | Path | None = None
) -> "FittedScheduler":
    """A scheduler that comes near a long run in `steps` steps. The pipeline is left as it is.

    `calls` are the keyword arguments of typical requests, with the guidance that will be used. Whatever is attached to
    the pipeline takes part in the fit. `network` is a compressed copy of the pipeline's network. The steps are then
    fitted on that copy, to come near the long runs of the pipeline's own.
    """
    # diffusers is an optional dependency, and these classes derive from its own.
    from rcdm.pipelines.schedulers.fitted import FittedScheduler
    from rcdm.pipelines.schedulers.trials import PipelineTrial

    network_names(pipeline)
    if isinstance(steps, bool) or not isinstance(steps, int) or not 1 <= steps <= MOST_STEPS:
        raise BadInput(f"steps must be a whole number from 1 to {MOST_STEPS}, got {steps!r}")
    if "num_inference_steps" not in parameters_of(pipeline):
        raise BadInput(f"{type(pipeline).__name__} takes no num_inference_steps, so its steps cannot be chosen")
    original = described(pipeline.scheduler)
    _check(original)
    program = program_of(pipeline, calls)
    assert program.module is not None
    shipped = program
    if network is not None:
        shipped = program_of(pipeline_with_network(pipeline, Path(network).expanduser()), calls)
    fit = {"format": FORMAT, "original": original["name"], "set": original.get("set", {}), "steps": steps, "plan": None}
    config = original["config"] | {"fit": fit}
    counts = usual_samples(program.process, program.module)
    trials, held_out = (
        [
            PipelineTrial(shipped, request | {"scheduler": original}, config, program)
            for request in program.requests(count, spare)
        ]
        for count, spare in zip(counts, (False, True), strict=True)
    )
    # Pipelines hand their noise straight to the network, so the first call cannot be saved.
    plan = fit_rule(trials[0].solver(steps), trials, held_out, "noise")
    return FittedScheduler(**config | {"fit": fit | {"plan": plan and plan.pack()}})


def _check(scheduler: dict[str, Any]) -> None:
    if scheduler["config"].get("thresholding"):
        raise BadInput("a fitted scheduler has no dynamic thresholding; give the pipeline a scheduler without it")
    if "original_inference_steps" in scheduler["config"] or "LCM" in scheduler["name"]:
        raise BadInput(f"{scheduler['name']} is for distilled networks, whose long runs are no better than short ones")
