"""A whole pipeline as a Model whose classes are prompts, so that samplers, faults and scores work on it."""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from attrs import evolve
from torch import Tensor, nn

from rcdm.base import limits
from rcdm.base.devices import Precision
from rcdm.base.exceptions import BadInput
from rcdm.base.trees import map_tensors
from rcdm.core.condition import Condition, joined
from rcdm.core.model import Decoder, Model
from rcdm.core.program import Program
from rcdm.core.space import Space
from rcdm.pipelines.calling.calls import silence
from rcdm.pipelines.calling.networks import network_names
from rcdm.pipelines.calling.program import PipelineProgram, finished, program_of
from rcdm.pipelines.calling.prompted import Prompted
from rcdm.pipelines.calling.requests import Arguments, Typical, class_count, default_steps, parameters_of
from rcdm.pipelines.calling.running import on_step, stepped_to
from rcdm.pipelines.loading.prompts import read_prompts
from rcdm.pipelines.schedulers.timing import timing_of

_PROMPTS_AT_ONCE, _LABELS_AT_ONCE = 8, 64  # a large text encoder needs much memory for each prompt
_ANY_GUIDANCE = 2.0
_SCALE = re.compile("(guidance|cfg)_scale$")
_SAME_SCALE = 0.1  # a pipeline that rescales its guidance shows a weight that is only near its scale
_FEWEST_STEPS = 2


def model_of(pipeline: Any, prompts: Sequence[str] | None = None, call: Arguments | None = None) -> Model:
    """`call` holds the other keyword arguments of a request. Without `prompts`, the neutral ones are used."""
    network_names(pipeline)
    name, items = _classes(pipeline, prompts)
    call = default_steps(pipeline) | (call or {}) | ({name: items} if items else {})
    program = program_of(pipeline, [call])
    w, guided, guiding = _own_weight(program, call), program, call
    if not program.layout.guided and "guidance_scale" in call:
        # The user has turned guidance off, and a controller may still want the unconditional branch.
        guiding = call | {"guidance_scale": _ANY_GUIDANCE}
        other = program_of(pipeline, [guiding])
        guided = other if other.layout.guided else program
    conditions = _conditions(guided, name, items)
    space = evolve(program.process.space, classes=tuple(map(str, items)))
    process = evolve(program.process.on(space), spacing=functools.cache(functools.partial(_grid, program)))
    model = Model(nn.Module(), process, conditions.null is not None, conditions=conditions, w=w)
    module = Prompted(program.runner.network, guided.layout, lambda labels: model.condition(labels))

    def followed(model: Model, precision: Precision, usages: Sequence[tuple[int | None, float | None]]) -> Program:
        if not usages:
            return _program(program, model, precision)
        calls = [
            (call if w is None else _at_weight(guided, guiding, w)) | ({"num_inference_steps": steps} if steps else {})
            for steps, w in usages
        ]
        weight = usages[0][1]
        layout = program.layout if weight is None else evolve(guided.layout, w=weight)
        typical = functools.cache(lambda: Typical.of(pipeline, calls))
        return _program(evolve(program, layout=layout, typical=typical), model, precision)

    return evolve(model, module=module, decoder=_decoder(program, space), pipeline=followed)


def _classes(pipeline: Any, prompts: Sequence[str] | None) -> tuple[str, list[Any]]:
    """The argument that tells one sample from another, and its values."""
    if "prompt" in parameters_of(pipeline):
        texts = (
            read_prompts()
            if prompts is None
            else list(dict.fromkeys([prompts] if isinstance(prompts, str) else prompts))
        )
        if not texts:
            raise BadInput("the list of prompts is empty")
        return "prompt", texts
    if prompts is not None:
        raise BadInput(f"{type(pipeline).__name__} takes no prompts")
    return "class_labels", list(range(class_count(pipeline)))


def _nearest_scale(program: PipelineProgram, call: Arguments) -> tuple[str | None, float]:
    """The argument that comes nearest to the guidance scale that the pipeline was seen to use, and its value."""
    defaults = {name: parameter.default for name, parameter in parameters_of(program.runner.pipeline).items()}
    scales = [(name, x) for name, x in (defaults | call).items() if _SCALE.search(name) and isinstance(x, int | float)]
    seen = 1 + program.layout.w
    return min(scales, key=lambda pair: abs(pair[1] - seen), default=(None, seen))


def _own_weight(program: PipelineProgram, call: Arguments) -> float:
    seen, (_, scale) = 1 + program.layout.w, _nearest_scale(program, call)
    return float(scale if abs(scale - seen) < _SAME_SCALE * seen else seen) - 1 if program.layout.guided else 0.0


def _at_weight(program: PipelineProgram, call: Arguments, w: float) -> Arguments:
    """The call, with the pipeline's own guidance set to that weight."""
    (name, scale), own = _nearest_scale(program, call), _own_weight(program, call)
    if w == own:
        return call
    if name is None:
        raise BadInput(f"{type(program.runner.pipeline).__name__} takes no guidance scale, so its w cannot be set")
    return call | {name: scale + w - own}


def _gather(program: PipelineProgram) -> None:
    """Moving a Model moves only its network, so the rest of the pipeline must follow."""
    if program.runner.device != program.device:
        program.runner.pipeline.to(program.runner.device)


def _changed(program: PipelineProgram, rows: int, **arguments: Any) -> dict[str, Any]:
    """A request for `rows` samples, with some other arguments."""
    _gather(program)
    request = program.typical().requests(rows, False, rows, program.scheduler)[0]
    return request | {"arguments": request["arguments"] | arguments}


def _conditions(program: PipelineProgram, name: str, items: list[Any]) -> Condition:
    def encoded(some: list[Any]) -> Condition:
        return program.opening(_changed(program, len(some) or 1, **({name: some} if some else {}))).condition

    most = _PROMPTS_AT_ONCE if name == "prompt" else _LABELS_AT_ONCE
    parts = [encoded(items[first : first + most]) for first in range(0, len(items) or 1, most)]
    if len(parts) == 1:
        return parts[0]
    # A pipeline that pads to its longest prompt must see them all together.
    shapes = [map_tensors(lambda x: x.shape[1:], y.tree) for y in parts]
    ragged = any(a != b for a, b in pairwise(shapes)) or any(form["own"] for y in parts for form in y.shared)
    return encoded(items) if ragged or program.layout.rigid else joined(parts)


def _grid(program: PipelineProgram, steps: int) -> list[float]:
    """The scheduler's own times, as the pipeline sets them for this size."""
    times = [min(t, 1.0) for t in program.opening(_changed(program, 1, num_inference_steps=steps)).times if t > 0]
    times = sorted(set(times), reverse=True)
    if len(times) < steps:
        raise BadInput(f"the pipeline's scheduler gives only {len(times)} distinct timesteps for {steps} steps")
    # A scheduler of second order also lists the times between its steps.
    return [*(times[round(place)] for place in np.linspace(0, len(times) - 1, steps)), 0.0]


def _decoder(program: PipelineProgram, space: Space) -> Decoder | None:
    def pictures(x: Tensor) -> Tensor:
        return torch.cat([_decoded(program, part) for part in x.split(program.batch)])

    shown = evolve(space, shape=pictures(torch.zeros(1, *space.shape)).shape[1:], bounds=(-1.0, 1.0))
    return Decoder(shown, lambda x: shown.decode(2 * pictures(x) - 1)) if shown.is_image else None


@torch.no_grad()
def _decoded(program: PipelineProgram, x: Tensor) -> Tensor:
    """Run the pipeline with no network, and a scheduler that steps straight to `x`. It then decodes as usual."""
    request = _changed(program, len(x), num_inference_steps=_FEWEST_STEPS)
    scheduler = program.scheduler_for(request)

    def step(_: Callable[..., Any], bound: inspect.BoundArguments) -> Any:
        sample = bound.arguments["sample"]
        copies = x.repeat(len(sample) // len(x), *[1] * (x.ndim - 1))
        return stepped_to((timing_of(scheduler).spread * copies).reshape(sample.shape).to(sample), bound)

    on_step(scheduler, step)
    output = program.runner.run(request, scheduler, lambda call: silence(call, program.layout))
    return finished(output, False, limits.IMAGE_SIDE)


def _program(program: PipelineProgram, model: Model, precision: Precision) -> PipelineProgram:
    _gather(program)
    module = model.module
    # A wrapper or a hook on the Model's own module lies outside the network, as an injected fault does.
    altered = not isinstance(module, Prompted) or module._forward_hooks or module._forward_pre_hooks
    return evolve(
        program.on(model.process).matching(model.signature).using(module),
        device=model.device,
        precision=model.precision_at(precision),
        autocast=precision,
        faults=(lambda *_: model.network(precision)) if altered else None,
        examples=[],
    )
