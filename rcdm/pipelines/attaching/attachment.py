"""A controller or a repair, in a pipeline that its user goes on calling as before."""

import inspect
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from attrs import evolve

from rcdm.base import console
from rcdm.base.devices import full_precision
from rcdm.base.exceptions import BadInput
from rcdm.base.intercept import Intercept, original_of
from rcdm.core.controller import GuidanceController
from rcdm.core.signature import Signature
from rcdm.diagnosis.verdict import Diagnosis
from rcdm.pipelines.attaching.control import Control, Session
from rcdm.pipelines.calling.calls import NetworkCall
from rcdm.pipelines.calling.layout import Layout
from rcdm.pipelines.calling.networks import StandIn, network_names, unwrapped
from rcdm.pipelines.calling.program import PipelineProgram, program_of, requests_in
from rcdm.pipelines.calling.requests import Arguments, Typical, named, takes_conditions
from rcdm.pipelines.schedulers.timing import described, differences, is_set_to, scheduler_for, timing_of
from rcdm.registry import get_controller
from rcdm.repairs.repair import Repair
from rcdm.repairs.synthetic import synthetic_condition
from rcdm.serving.controllers import Fitted, Repairer

OnChange = Callable[[Diagnosis], object]


class _Thread(threading.local):
    """`active` while rcdm itself is calling, and the `session` of the request that the thread is making."""

    def __init__(self) -> None:
        self.active = False
        self.session: Session | None = None
        self.stray: Session | None = None


def _theirs(network: Any) -> Any:
    """The user's own object, where a program of ours is running the pipeline."""
    network = original_of(network)
    return network.network if isinstance(network, StandIn) else network


@contextmanager
def _forgotten_afterwards(program: PipelineProgram) -> Iterator[PipelineProgram]:
    """The program, which knows its typical requests only within the block. One of them may be a live user's."""
    known = [program.typical]

    def typical() -> Typical:
        if not known:
            raise BadInput("an attachment keeps no request, so a controller can run the pipeline only in `start`")
        return known[0]()

    program = evolve(program, typical=typical)
    try:
        yield program
    finally:
        known.clear()
        program.examples[:] = map(synthetic_condition, program.examples)


class Attachment:
    """What `attach` returns. `detach()` leaves the pipeline as it was, and so does leaving a `with` block."""

    def __init__(
        self,
        pipeline: Any,
        controller: GuidanceController,
        signature: Signature | None = None,
        calls: Sequence[Arguments] | None = None,
        on_change: OnChange | None = None,
    ) -> None:
        networks = {name: getattr(pipeline, name) for name in network_names(pipeline)}
        self._networks = {name: unwrapped(network) for name, network in networks.items()}
        if any(map(Intercept.holds, (pipeline, *networks.values(), *self._networks.values()))):
            raise BadInput("this pipeline, or its network, already has an attachment; call detach() on that one first")
        timing_of(pipeline.scheduler)
        self._pipeline, self._controller = pipeline, controller
        self._signature, self._on_change = signature, on_change
        self._control: Control | None = None
        self._resets = False
        self._thread, self._lock, self._attached = _Thread(), threading.Lock(), True
        self._replaced: weakref.WeakKeyDictionary[Any, tuple[Any, Any]] = weakref.WeakKeyDictionary()
        self._requests = Intercept("__call__", self._request, self._thread)
        self._calls = Intercept("__call__", torch.compiler.disable(self._call), self._thread)
        self._steps = Intercept("step", self._step, self._thread)
        try:
            self._requests.add(pipeline)
            for network in (*networks.values(), *self._networks.values()):
                self._calls.add(network)
            if calls is not None or self._needs_no_request():
                self._prepare(calls)
                self._put_right(pipeline)
            else:
                console.say(str(self))
        except BaseException:
            self.detach()
            raise

    @property
    def repair(self) -> Repair | None:
        """The repair that is being served. It is None until one has been fitted, and for other controllers."""
        return self._control.service.repair if self._control and self._control.service else None

    def check(self) -> Diagnosis:
        """Whether the network still is the one that was repaired, from its weights and a call or two."""
        if not self._attached:
            raise BadInput("this attachment has been detached")
        if not isinstance(self._controller, Repairer):
            raise BadInput(f"only a repair keeps answers to check against, and {self._controller.label} fits none")
        if self._control is None or self._control.service is None:
            raise BadInput("nothing has been measured yet: call the pipeline once, or give `calls` to attach")
        self._follow(self._pipeline)
        with self._passing():
            return self._control.service.check()

    def detach(self) -> None:
        self._attached = False
        for intercept in (self._requests, self._calls, self._steps):
            intercept.close()
        if self._control and self._control.service:
            self._control.service.close()
        while self._replaced:
            pipeline, (theirs, ours) = self._replaced.popitem()
            if pipeline.scheduler is ours:
                vars(pipeline)["scheduler"] = theirs

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()

    def __str__(self) -> str:
        what = "a repair" if isinstance(self._controller, Fitted) else self._controller.label
        lines = [f"Attached {what} to the {' and the '.join(self._networks)} of {type(self._pipeline).__name__}."]
        if self._control is None:
            lines.append("It will look at the network when the pipeline is first called.")
        if self._controller.guides:
            lines.append("Its w takes the place of the pipeline's own guidance, whose scale is 1 + w.")
        return "\n".join([*lines, *([str(self.repair)] if self.repair else [])])

    def _needs_no_request(self) -> bool:
        """Whether the pipeline can be run, or need not be, before its user has shown how."""
        if not takes_conditions(self._pipeline):
            return True
        recorded = requests_in(self._signature)
        repair = self._controller.fitted if isinstance(self._controller, Fitted) else None
        # Canaries that come of a format 1 signature have no conditions, and take the form of those from a request.
        served = repair and self._layout() and not any(isinstance(x.y, torch.Tensor) for x in repair.canaries)
        return bool(recorded or served) and not self._controller.guides

    def _layout(self) -> Layout | None:
        """A repair brings the layout that it was fitted with, which saves a call of the network."""
        repair = self._controller.fitted if isinstance(self._controller, Fitted) else None
        if repair is None or self._controller.guides:
            return None
        if "layout" in repair.notes:
            return Layout.read(repair.notes["layout"])
        if takes_conditions(self._pipeline):
            return None
        return Layout.plain(timing_of(self._pipeline.scheduler), repair.setting.options["shape"])

    def _prepare(self, calls: Sequence[Arguments] | None) -> None:
        with self._passing(), full_precision(), torch.inference_mode(False), torch.no_grad():
            program = evolve(program_of(self._pipeline, calls, self._signature, self._layout()), serving=True)
            with _forgotten_afterwards(program) as program:
                self._control = Control.of(self._controller, program, self._signature, self._on_change)
        self._resets = not is_set_to(self._pipeline.scheduler, self._control.program.process)
        console.say(str(self))

    def _put_right(self, pipeline: Any) -> None:
        """Give a pipeline a scheduler with the settings that its network needs, if they were found to be wrong."""
        wrong, intended = (self.repair.notes if self.repair else {}).get("schedulers", (None, None))
        if self._control is None or not (self._resets or wrong):
            return
        given, process = described(pipeline.scheduler), self._control.program.process
        restepped = wrong and not differences(given, wrong)
        if restepped or (self._resets and not is_set_to(pipeline.scheduler, process)):
            right = scheduler_for(intended if restepped else given, process)
            self._replaced[pipeline], vars(pipeline)["scheduler"] = (pipeline.scheduler, right), right

    def _follow(self, pipeline: Any) -> bool:
        """Whether a pipeline has our networks. One may have been compiled since, and is intercepted outside that."""
        for name, ours in self._networks.items():
            network = _theirs(getattr(pipeline, name))
            if unwrapped(network) is ours:
                self._calls.add(network)
            elif pipeline is self._pipeline:
                raise BadInput(
                    f"the pipeline's {name} was replaced after attach, which knows only the earlier one; "
                    "call detach(), then attach again"
                )
            else:
                return False
        return True

    @contextmanager
    def _passing(self) -> Iterator[None]:
        before, self._thread.active = self._thread.active, True
        try:
            yield
        finally:
            self._thread.active = before

    def _request(self, pipeline: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._follow(pipeline):
            return run(pipeline, *args, **kwargs)
        with self._lock:
            if self._control is None:
                self._prepare([named(pipeline, args, kwargs)])
            self._put_right(pipeline)
        assert self._control is not None
        if self._controller.guides:
            self._steps.add(pipeline.scheduler)
        before, self._thread.stray = self._thread.session, None
        with self._passing():
            self._thread.session = Session(self._control, pipeline.scheduler)
        try:
            return run(pipeline, *args, **kwargs)
        finally:
            self._thread.session = before

    def _call(self, network: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        name = next((name for name, ours in self._networks.items() if ours is unwrapped(network)), None)
        if name is None:  # a copy
            return run(network, *args, **kwargs)
        if self._control is None:
            warnings.warn("the network is not corrected until the attached pipeline has been called", stacklevel=2)
            return run(network, *args, **kwargs)
        call, thread = NetworkCall(args, kwargs, name), self._thread
        with self._passing():
            session = thread.session
            if session is None:  # another pipeline shares the network
                if thread.stray is None or not thread.stray.follows(call):
                    thread.stray = Session(self._control)
                    thread.stray.follows(call)
                session = thread.stray
            return session.answer(call, partial(run, network))

    def _step(self, scheduler: Any, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(step).bind(scheduler, *args, **kwargs)
        if self._thread.session:
            with self._passing():
                self._thread.session.guide(scheduler, arguments)
        return step(*arguments.args, **arguments.kwargs)


def attach(
    pipeline: Any,
    controller: str | GuidanceController = "auto",
    signature: Signature | str | Path | None = None,
    *,
    repair: Repair | str | Path | None = None,
    calls: Sequence[Arguments] | None = None,
    on_change: OnChange | None = None,
) -> Attachment:
    """Put a controller or a `repair` into a pipeline, until `detach()` is called on the result.

    `calls` are the keyword arguments of typical requests, for a fit that would otherwise wait for the first one.
    `on_change(diagnosis)` is called, in place of a warning, when the network stops being the one that was repaired,
    and when it is that one again.
    """
    controller = get_controller(controller) if isinstance(controller, str) else controller
    if not isinstance(controller, GuidanceController):
        raise BadInput(
            f"expected a controller or its name, got a {type(controller).__name__}; a repair goes in repair="
        )
    if repair is not None:
        fitted = repair if isinstance(repair, Repair) else Repair.load(repair)
        controller = Fitted(
            fitted=fitted, guidance=controller.guidance if isinstance(controller, Repairer) else controller
        )
    known = Signature.load(signature) if isinstance(signature, str | Path) else signature
    return Attachment(pipeline, controller, known, calls, on_change)
