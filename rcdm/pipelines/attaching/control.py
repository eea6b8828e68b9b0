"""A controller at work in a pipeline's requests."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from attrs import evolve, frozen
from torch import Tensor

from rcdm.base.exceptions import BadInput
from rcdm.base.noise import Noise
from rcdm.core.condition import without
from rcdm.core.controller import Briefing, Corrector, GuidanceController
from rcdm.core.model import Model, precision_of
from rcdm.core.program import Program
from rcdm.core.query import Network, Query
from rcdm.core.signature import Signature
from rcdm.core.sketch import Sketch
from rcdm.diagnosis.examination import wrapped
from rcdm.diagnosis.verdict import Diagnosis
from rcdm.pipelines.calling.call_adapter import CallAdapter, conditional_part
from rcdm.pipelines.calling.calls import Forward, NetworkCall, leading, same
from rcdm.pipelines.calling.program import PipelineProgram
from rcdm.pipelines.schedulers.timing import times_of, timing_of
from rcdm.repairs.synthetic import synthetic_condition
from rcdm.sampling.briefing import brief, check_controller
from rcdm.serving.controllers import Fitted, Repairer
from rcdm.serving.service import Service

_NOISE = 0.15  # the α/σ below which a first step is as good as pure noise; Stable Diffusion's is about 0.08

UNGUIDED = (
    "{} guides, and this request makes no unconditional call. Turn the pipeline's own guidance on, as a rule with a "
    "`guidance_scale` or `true_cfg_scale` above 1; the controller then takes its place"
)


@frozen(eq=False)
class Control:
    """What all requests share: the repair that is served, if any, then the controller and its first state."""

    program: PipelineProgram
    service: Service | None
    controller: GuidanceController
    briefing: Briefing
    state: Any

    @classmethod
    def of(
        cls,
        controller: GuidanceController,
        program: PipelineProgram,
        signature: Signature | None,
        on_change: Callable[[Diagnosis], object] | None,
    ) -> "Control":
        """Fit or calibrate, once."""
        model = Model(program.runner.network, program.process, program.layout.guided, signature=signature)
        if controller.guides and not model.guidable:
            raise BadInput(UNGUIDED.format(controller.label))
        check_controller(controller, model)
        service, served = None, program
        if isinstance(controller, Repairer):
            repair = controller.fit(evolve(brief(controller, model, (), None, program), device=program.device))
            if not isinstance(controller, Fitted):
                repair = evolve(repair, sketch=Sketch.of(program.module))  # the fit was not shown the weights
            service = Service(repair, program, on_change, current=_as_it_is_now)
            program = program.on(service.program.process)
            controller, model = controller.guidance, evolve(model, process=program.process)
            served = wrapped(program, partial(partial, service))  # type: ignore[assignment]
        try:
            # A controller that has no start of its own needs no times, which would take a run to find.
            starts = type(controller).start is not GuidanceController.start
            times = program.opening(program.requests(1)[0]).times if starts else ()
            briefing = evolve(brief(controller, model, times, None, served), device=program.device)
            state = controller.start(served.ask, briefing)
        except BaseException:
            if service:
                service.close()
            raise
        return cls(program.on(controller.process(program.process, state)), service, controller, briefing, state)

    def repaired(self, network: Network) -> Network:
        return partial(self.service, network) if self.service else network

    def state_for(self, first: Query, scheduler: Any = None) -> Any:
        """The state that a run starts from.

        A guidance rule with nothing to calibrate is told the steps of the run's own `scheduler`. A corrector that reads
        pure noise is shown some, where a run starts with less.
        """
        controller, (alpha, sigma) = self.controller, self.program.process.scales(first.t)
        if scheduler is not None and not isinstance(controller, Corrector) and self.briefing.program is None:
            briefing = evolve(self.briefing, process=first.process, times=tuple(times_of(scheduler)))
            return controller.start(self.repaired(self.program.call), briefing)
        if not (isinstance(controller, Corrector) and controller.from_noise) or alpha < _NOISE * sigma or first.t == 1:
            return self.state
        noise = Noise.seeded(0, torch.zeros(len(first.x), dtype=torch.long, device=first.x.device))
        query = first.at(noise.normal(first.x.shape[1:])).when(1.0)
        return controller.repair(self.repaired(self.program.call), query, self.state[0])[1], self.state[1]


def _as_it_is_now(program: Program) -> Program:
    """The user may move or cast a pipeline after attaching to it."""
    assert isinstance(program, PipelineProgram)
    return evolve(program, device=program.runner.device, precision=precision_of(program.runner.network))


class Session:
    """One request, in its own thread.

    A controller that does not guide answers each call. One that guides waits for the scheduler's step, when every
    branch has been called, and its prediction then takes the place of the one that the pipeline mixed.
    """

    def __init__(self, control: Control, scheduler: Any = None) -> None:
        """Without the request's `scheduler`, it belongs to another pipeline that shares the network."""
        self.control, self._guiding = control, scheduler is not None and control.controller.guides
        if control.service:
            control.service.begin()
        self._adapter = CallAdapter(control.program.connection, scheduler)
        self._network = control.repaired(self._adapter.network)
        self._states: dict[int, Any] = {}
        self._answered: list[tuple[Query, Tensor]] = []
        self._last: tuple[torch.Size, float] | None = None

    def follows(self, call: NetworkCall) -> bool:
        """Whether a call can belong to this request, for a caller that does not say where its requests begin."""
        shape, t = call.inputs.shape, call.time(self.control.program.layout)
        last, self._last = self._last, (shape, t)
        return last is None or (shape == last[0] and t <= last[1])

    def answer(self, call: NetworkCall, forward: Forward) -> Any:
        return self._adapter(call, self._predict, forward)

    def _predict(self, query: Query) -> Tensor:
        if not self.control.program.examples:
            self.control.program.examples.append(synthetic_condition(query.y[:1]))
        if not self.control.controller.guides:
            return self._decide(self._network, query, self._adapter.turn)
        prediction = self._network(query)
        if self._guiding:
            self._answered.append((query, prediction))
        return prediction

    def _decide(self, network: Network, query: Query, branch: int, scheduler: Any = None) -> Tensor:
        state = self._states[branch] if branch in self._states else self.control.state_for(query, scheduler)
        decision = self.control.controller.control(network, query, state)
        self._states[branch] = decision.state
        return decision.prediction

    def guide(self, scheduler: Any, arguments: inspect.BoundArguments) -> None:
        """Put the controller's prediction into the arguments of the scheduler's step."""
        answered, self._answered = self._answered, []
        if not answered:
            return
        query = conditional_part([query for query, _ in answered])
        if query.y.null is None:
            if not self._states:
                raise BadInput(UNGUIDED.format(self.control.controller.label))
            return  # the pipeline has ended its guidance early
        network = _remembering(self.control.repaired(self.control.program.call), query, answered)
        output = query.process.output(self._decide(network, query, 0, scheduler), query.x, query.t)
        mixed = arguments.arguments["model_output"]
        # Some pipelines step both copies of their samples, drop an axis of length 1, or keep a variance.
        output = timing_of(scheduler).sign * output.repeat(len(mixed) // len(output), *[1] * (output.ndim - 1))
        output = output.reshape(mixed.shape) if output.numel() == mixed.numel() else output
        shape, mixed = torch.Size(map(min, mixed.shape, output.shape)), mixed.clone()
        leading(mixed, shape).copy_(leading(output, shape))
        arguments.arguments["model_output"] = mixed


def _remembering(network: Network, own: Query, answered: list[tuple[Query, Tensor]]) -> Network:
    """`network`, but the first question about each branch of `own` gets the answer that the pipeline was given."""
    given, rows = torch.cat([query.y.given for query, _ in answered]), len(own.x)
    answers = torch.cat([answer for _, answer in answered])
    unused = [(own.y, answers[given][:rows]), (without(own.y), answers[~given][:rows])]

    def recalled(query: Query) -> Tensor | None:
        for place, (y, answer) in enumerate(unused):
            if same(query.x, own.x) and all(same(x, y.tree[path]) for path, x in query.y.tree.items()):
                del unused[place]
                return answer
        return None

    def ask(query: Query) -> Tensor:
        if query.t != own.t or len(query.x) % rows or not unused:
            return network(query)
        parts = [query[first * rows : (first + 1) * rows] for first in range(math.ceil(len(query.x) / rows))]
        return torch.cat([network(part) if (answer := recalled(part)) is None else answer for part in parts])

    return ask
