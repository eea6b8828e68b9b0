"""Recording a healthy program's runs."""

import itertools
import math
from collections.abc import Callable

import torch
from attrs import evolve
from torch import Tensor

from rcdm.base.exceptions import BadInput, RunFailed
from rcdm.base.noise import Noise
from rcdm.base.trees import Tree, leaves
from rcdm.core.process.base import Process
from rcdm.core.program import Program, Request
from rcdm.core.query import Network, Query
from rcdm.core.setting import Setting
from rcdm.core.signature import Call, Run, Signature
from rcdm.core.sketch import Sketch
from rcdm.sampling.program import LARGEST_BATCH, Loop, answer_size

FEWEST_PROBES = 4
_FEWEST, _MOST = 8, 40
_EVERY_CLASS = 16  # up to this many classes each get a sample
_PROBED_NUMBERS, _JUDGED_NUMBERS = 50_000, 25_000  # in the answers at one time: larger samples come in fewer
_MOST_BYTES, _MOST_HELD_OUT_BYTES = 160_000_000, 25_000_000
_MOST_LOOP_BYTES = 40_000_000  # such a signature is part of a checkpoint
_HALF_RANGE = 1e4  # float16 overflows at 65,504


def sample_count(process: Process, numbers: int = _JUDGED_NUMBERS) -> int:
    fewest = max(_FEWEST, min(len(process.space.classes), _EVERY_CLASS))
    return min(_MOST, max(fewest, numbers // answer_size(process)))


def record(program: Program, probes: int | None = None, held_out: int | None = None) -> Signature:
    """Keep every call behind `probes` samples, and `held_out` finished samples besides."""
    if probes is not None and probes < FEWEST_PROBES:
        raise BadInput(f"a signature needs at least {FEWEST_PROBES} probes, got {probes}")
    runs, room = list[Run](), _MOST_LOOP_BYTES if isinstance(program, Loop) else _MOST_BYTES
    for request in program.requests(probes or sample_count(program.process, _PROBED_NUMBERS)):
        calls = _calls(program, request)
        size = _bytes([request, [(call.output, call.x) for call in calls.values()]])
        if size > room and runs:
            break
        # A single run that is too large, as of a video, keeps an even spread of its calls. The stride is odd, since
        # many pipelines call the two branches in turn.
        runs.append(Run(request, dict(list(calls.items())[:: math.ceil(size / room) | 1])))
        if (room := room - size) < size:
            break
    room = _MOST_HELD_OUT_BYTES
    for request in program.requests(held_out or sample_count(program.process), held_out=True):
        runs.append(Run(request, {}, finish(program, request)))
        size = _bytes([request, runs[-1].finished])
        if (room := room - size) < size:
            break
    return Signature(Setting.of(program.process), Sketch.of(program.module), tuple(runs), program.precision_now)


def _bytes(tree: Tree) -> int:
    return sum(x.nbytes for x in leaves(tree))


def finish(program: Program, request: Request) -> Tensor:
    """A request's samples as a signature keeps them: pictures are uint8, and a line of text is a checksum.

    A network often writes one of its training lines word for word, and a signature must not pass that on.
    """
    samples = program.run(request)
    if program.process.space.is_text:
        return (samples.cpu() * Noise.seeded(0, 1).uniform(samples.shape[1:]).view(torch.int32)).sum(1, keepdim=True)
    return (samples.float().nan_to_num(0) * 255).round().byte().cpu() if program.pictures else _compact(samples)


def _calls(program: Program, request: Request) -> dict[int, Call]:
    calls: dict[int, Call] = {}
    # The loop gives x back from the seed, provided that the run is small enough for all its calls to be kept.
    regenerated = isinstance(program, Loop) and answer_size(program.process) <= LARGEST_BATCH

    def recorded(network: Network, query: Query) -> Tensor:
        if not regenerated:
            query = query.at(_compact(query.x).to(query.x))
        output = query.process.output(network(query), query.x, query.t)
        call = calls[len(calls)] = Call(query.t, _compact(output), None if regenerated else _compact(query.x))
        # The run goes on from the stored answer, so that playing it again meets the very same inputs.
        return prediction_of(call, query)

    program.run(request, lambda network: lambda query: recorded(network, query))
    return calls


def _compact(x: Tensor) -> Tensor:
    return (x.half() if x.is_floating_point() and x.abs().max() < _HALF_RANGE else x).cpu()


def prediction_of(call: Call, query: Query) -> Tensor:
    return query.process.predict(call.output.to(query.x.device, torch.float32), query.x, query.t)


def replay(program: Program, run: Run, visit: Callable[[Network, Query, Tensor], None]) -> None:
    """Lead a program along a recorded run, and call `visit(network, query, healthy prediction)` at each call in turn.

    The program is handed the healthy answers. So whatever it computes from them, such as a ControlNet's residuals, and
    whatever the network caches, is what it would be on the healthy path.
    """
    places = itertools.count()

    def led(network: Network, query: Query) -> Tensor:
        call = run.calls.get(next(places))
        if call is None:
            return network(query)
        if len(call.output) != len(query.x) or (call.x is not None and call.x.shape != query.x.shape):
            raise BadInput("the signature is of another network: the same request calls this one with other shapes")
        if call.x is not None:
            query = evolve(query, x=call.x.to(query.x))
        healthy = prediction_of(call, query)
        visit(network, query, healthy)
        return healthy

    program.run(run.request, lambda network: lambda query: led(network, query))
    if next(places) <= max(run.calls):
        raise RunFailed("the pipeline made fewer network calls than it did when the signature was recorded")
