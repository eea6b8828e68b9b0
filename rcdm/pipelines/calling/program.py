"""A diffusers pipeline, as a program that signatures and repairs can run."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from attrs import Factory, asdict, evolve, frozen
from torch import Tensor, nn

from rcdm.base.devices import Precision
from rcdm.base.noise import Noise
from rcdm.core.condition import Condition
from rcdm.core.model import precision_of
from rcdm.core.process.base import Process
from rcdm.core.process.gaussian import GaussianProcess
from rcdm.core.program import Program, Request, Wrapper
from rcdm.core.query import Network, Query
from rcdm.core.signature import Signature
from rcdm.core.space import Space
from rcdm.pipelines.calling.call_adapter import CallAdapter, Connection, conditional_part
from rcdm.pipelines.calling.calls import NetworkCall, blank, network_for
from rcdm.pipelines.calling.layout import Layout
from rcdm.pipelines.calling.layout_detection import detect_layout
from rcdm.pipelines.calling.networks import network_of
from rcdm.pipelines.calling.prompted import network_inside
from rcdm.pipelines.calling.requests import KIND, Arguments, Typical
from rcdm.pipelines.calling.running import Runner, Stop, on_step
from rcdm.pipelines.comparing.assembly import PipelineAssembly
from rcdm.pipelines.loading.repository import DECODERS
from rcdm.pipelines.schedulers.timing import described, differences, scheduler_for, times_of, timing_of

_LARGEST_BATCH = 2**16  # numbers in a batch of latents: four of Stable Diffusion 1's, and one of anything larger
_MOST_ROWS = 32
_EXAMPLES = 8
_TALLEST_VIDEO = 4096  # pixels of frames, one below another


@frozen(eq=False)
class Opening:
    """The first step of a request: its queries, and the times of all the steps."""

    queries: list[Query]
    times: list[float]

    @property
    def condition(self) -> Condition:
        return conditional_part(self.queries).y


@frozen(kw_only=True, eq=False)
class PipelineProgram(Program):
    """Runs a copy of the pipeline, with its own scheduler, and answers its network's calls.

    `module` is the network, a dict of several, or a Model's module around either. It runs under `autocast` to that
    precision. `examples` keeps the first step's conditions, once they are known. While it is `serving`, other threads
    may be using the network.
    """

    kind: ClassVar[str] = KIND

    process: GaussianProcess
    runner: Runner
    layout: Layout
    scheduler: dict[str, Any]
    typical: Callable[[], Typical]
    autocast: Precision = "fp32"
    serving: bool = False
    intended: dict[str, Any] | None = None
    examples: list[Condition] = Factory(list)

    @property
    def notes(self) -> dict[str, Any]:
        schedulers = {"schedulers": (self.scheduler, self.intended)} if self.intended else {}
        return {"layout": asdict(self.layout)} | schedulers

    @property
    def remark(self) -> str:
        found = differences(self.scheduler, self.intended) if self.intended else []
        return f"a scheduler unlike the healthy pipeline's: it {', and '.join(found)}" if found else ""

    def beside(self, healthy: Program) -> Self:
        """Note the `intended` scheduler, if this one differs."""
        if not (isinstance(healthy, PipelineProgram) and differences(self.scheduler, healthy.scheduler)):
            return self
        return evolve(self, intended=healthy.scheduler)

    @property
    def pictures(self) -> bool:
        return not (self.typical().latent and has_decoder(self.runner.pipeline))

    @functools.cached_property
    def connection(self) -> Connection:
        return Connection(self.runner.network, self.layout, self.process, self.device, self.autocast, self.serving)

    @functools.cached_property
    def assembly(self) -> PipelineAssembly:
        return PipelineAssembly(self)

    @property
    def handovers(self) -> tuple[float, ...]:
        return tuple(lowest for _, lowest in self.layout.stages[:-1])

    @property
    def batch(self) -> int:
        """The most samples to make in one run."""
        return max(1, min(_MOST_ROWS, self.largest_run, _LARGEST_BATCH // math.prod(self.layout.shape)))

    def requests(self, samples: int, held_out: bool = False) -> list[Request]:
        return self.typical().requests(samples, held_out, self.batch, self.scheduler)

    def scheduler_for(self, request: Request) -> Any:
        return scheduler_for(request["scheduler"], self.process)

    def execute(self, request: Request, wrap: Wrapper, scheduler: Any = None) -> Tensor:
        """`scheduler` takes the place of the request's own."""
        adapter = CallAdapter(self.connection)
        scheduler = self.scheduler_for(request) if scheduler is None else scheduler
        output = self._run(request, scheduler, adapter, wrap(adapter.network))
        latent = request["arguments"]["output_type"] == "latent"
        return finished(output, latent)

    def _run(self, request: Request, scheduler: Any, adapter: CallAdapter, answer: Network) -> Any:
        def answered(call: NetworkCall) -> Any:
            if call.inputs.device == self.device:
                return adapter(call, answer)
            from accelerate.utils import send_to_device  # accelerate is slow to import

            # The network has been put on another device than the rest of its pipeline.
            args, kwargs = send_to_device((call.args, call.kwargs), self.device)
            moved = NetworkCall(args, kwargs, call.network)
            return send_to_device(adapter(moved, answer), call.inputs.device)

        return self.runner.run(request, scheduler, answered)

    def call(self, query: Query) -> Tensor:
        if isinstance(query.y, Tensor):
            query = query.given(blank(self.example(), len(query.x)))
        return self.connection(query)

    def network_for(self, query: Query) -> str | None:
        """The name of the network that a query of one branch goes to."""
        return network_for(self.layout, query.t, query.y)

    def opening(self, request: Request) -> Opening:
        """Run a request up to its first step, with no call of the network."""
        adapter, queries, scheduler = CallAdapter(self.connection), list[Query](), self.scheduler_for(request)

        def answer(query: Query) -> Tensor:
            queries.append(query)
            return torch.zeros_like(query.x)

        def stop(step: Callable[..., Any], arguments: inspect.BoundArguments) -> None:
            raise Stop

        on_step(scheduler, stop)
        with torch.no_grad():
            self._run(request, scheduler, adapter, answer)
        return Opening(queries, times_of(scheduler))

    def example(self) -> Condition:
        if not self.examples:
            self.examples.append(self.opening(self.requests(_EXAMPLES)[0]).condition)
        return self.examples[0]

    def first_query(self, rows: int) -> Query:
        y, ids = self.example().to(self.device), torch.arange(rows, device=self.device)
        x = Noise.seeded(self.requests(1)[0]["seed"], ids).normal(self.process.space.shape)
        return Query(self.process.bare, x, 1.0, y[ids % len(y)])

    def matching(self, signature: Signature | None) -> Self:
        """This program, finishing its samples as the signature's were: as pictures, or as latents."""
        if not (recorded := requests_in(signature)):
            return self
        latent, typical = recorded[0]["arguments"]["output_type"] == "latent", self.typical
        return evolve(self, typical=lambda: evolve(typical(), latent=latent))

    def on(self, process: Process) -> Self:
        assert isinstance(process, GaussianProcess)
        return evolve(self, process=process)

    def using(self, module: nn.Module) -> Self:
        return evolve(self, module=module, runner=Runner(self.runner.pipeline, network_inside(module)))


def requests_in(signature: Signature | None) -> list[Request]:
    """One of format 1, or one that was recorded on rcdm's own loop, has no requests for a pipeline."""
    return [run.request for run in signature.runs if run.request["kind"] == KIND] if signature else []


def has_decoder(pipeline: Any) -> bool:
    """Whether the network works on latents, and not on pixels."""
    return any(hasattr(pipeline, name) for name in DECODERS)


def finished(output: Any, latent: bool, tallest: int = _TALLEST_VIDEO) -> Tensor:
    """A pipeline's output as `Program.execute` gives it. A video keeps an even spread of the frames that fit."""
    x = output if isinstance(output, Tensor | np.ndarray) else output[0]
    x = torch.stack(x) if isinstance(x, list) else x
    x = torch.from_numpy(x).movedim(-1, -3) if isinstance(x, np.ndarray) else x
    if x.ndim == 5 and not latent:
        frames = max(1, min(x.shape[1], tallest // x.shape[-2]))
        x = x[:, torch.linspace(0, x.shape[1] - 1, frames).round().long()].transpose(1, 2).flatten(2, 3)
    return x.float()


def program_of(
    pipeline: Any,
    calls: Sequence[Arguments] | None = None,
    signature: Signature | None = None,
    layout: Layout | None = None,
) -> PipelineProgram:
    """A pipeline as a program. `calls` are the keyword arguments of typical requests.

    Without them, the typical requests are those of the signature or else the neutral prompts. Unless the `layout` is
    known, the network is called twice.
    """
    network = network_of(pipeline)
    runner, timing, scheduler = Runner(pipeline, network), timing_of(pipeline.scheduler), described(pipeline.scheduler)
    recorded = requests_in(signature)
    if signature and recorded:
        signature.check(timing.process, network)
    if recorded and calls is None:
        pipeline, calls = runner.playing(recorded[0]), [request["arguments"] for request in recorded]
    typical = functools.cache(lambda: Typical.of(pipeline, calls))
    if layout is None:
        small, larger = (typical().requests(n * len(typical().groups), False, n, scheduler)[0] for n in (1, 2))
        layout = detect_layout(runner, small, larger if typical().groups[0].rows else None, timing)
    shape = layout.shape
    if signature and not recorded and (theirs := signature.setting.options["shape"])[0] == shape[0]:
        shape = theirs  # a signature that holds no requests can be asked only at its own size
    space = Space(shape, bounds=None if has_decoder(pipeline) else (-1.0, 1.0))
    program = PipelineProgram(
        process=timing.process.on(space),
        device=runner.device,
        precision=precision_of(network),
        module=network,
        runner=runner,
        layout=layout,
        scheduler=scheduler,
        typical=typical,
    )
    return program.matching(signature)
