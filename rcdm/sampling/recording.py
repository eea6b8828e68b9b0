"""Recording a healthy program's runs."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from attrs import evolve
from torch import Tensor

from rcdm.base.devices import full_precision
from rcdm.base.exceptions import BadInput, RunFailed
from rcdm.base.noise import Noise
from rcdm.base.trees import leaves
from rcdm.core.condition import is_given
from rcdm.core.process.base import Process
from rcdm.core.program import Program, Request
from rcdm.core.query import Network, Query
from rcdm.core.setting import Setting
from rcdm.core.signature import RecordedCall, Run, Signature
from rcdm.core.sketch import Sketch
from rcdm.sampling.program import LARGEST_BATCH, Loop, answer_size

FEWEST_PROBES = 4
_FEWEST, _MOST = 8, 40
EVERY_CLASS = 16  # up to this many classes each get a sample
_PROBED_NUMBERS, _JUDGED_NUMBERS = 50_000, 25_000  # in the answers at one time: larger samples come in fewer
MOST_BYTES, _MOST_HELD_OUT_BYTES = 160_000_000, 25_000_000
_OTHER_BRANCH_SHARE = 8  # a branch that the requests leave out gets one part in this many more
_COSTLY_NUMBERS = 2**11
_MOST_LOOP_BYTES = 40_000_000  # such a signature is part of a checkpoint
_HALF_RANGE = 1e4  # float16 overflows at 65,504


def sample_count(process: Process, numbers: int = _JUDGED_NUMBERS) -> int:
    fewest = max(_FEWEST, min(len(process.space.classes), EVERY_CLASS))
    return min(_MOST, max(fewest, numbers // answer_size(process)))


def is_costly(process: Process) -> bool:
    """Whether samples are so large that a few tell as much as many small ones."""
    return answer_size(process) > _COSTLY_NUMBERS


def has_conditions(program: Program) -> bool:
    return bool(is_given(program.first_query(1).y).any())


@full_precision()
def record(program: Program, probes: int | None = None, held_out: int | None = None) -> Signature:
    """Keep every call behind `probes` samples, and `held_out` finished samples besides."""
    if probes is not None and probes < FEWEST_PROBES:
        raise BadInput(f"a signature needs at least {FEWEST_PROBES} probes, got {probes}")
    most = _MOST_LOOP_BYTES if isinstance(program, Loop) else MOST_BYTES
    runs, room = list[Run](), most
    for request in _requests(program, probes or sample_count(program.process, _PROBED_NUMBERS)):
        run = Run(request, _calls(program, request))
        if (size := size_of(run)) > room and runs:
            break
        runs.append(thinned(run, room))
        if (room := room - size) < size:
            break
    if guided := other_branch(program, runs):
        runs.append(thinned(Run(guided, _calls(program, guided)), max(room, most // _OTHER_BRANCH_SHARE)))
    room = _MOST_HELD_OUT_BYTES
    for request in _requests(program, held_out or sample_count(program.process), held_out=True):
        runs.append(Run(request, {}, finish(program, request)))
        size = size_of(runs[-1])
        if (room := room - size) < size:
            break
    return signature_of(program, runs)


def signature_of(program: Program, runs: Sequence[Run]) -> Signature:
    assembly = program.assembly
    profiles = {name: assembly.profile(name) for name in assembly.components} if assembly else {}
    setting, sketch = Setting.of(program.process), Sketch.of(program.module)
    return Signature(setting, sketch, tuple(runs), program.precision_now, components=profiles)


def _requests(program: Program, samples: int, held_out: bool = False) -> list[Request]:
    """Costly samples that differ only in their noise begin with a small run, which is all that a diagnosis needs."""
    if isinstance(program, Loop) or samples <= FEWEST_PROBES or not is_costly(program.process):
        return program.requests(samples, held_out)
    first = program.requests(FEWEST_PROBES, held_out)
    if len(first) > 1 or has_conditions(program):
        return program.requests(samples, held_out)
    return first + [x | {"seed": x["seed"] - 1} for x in program.requests(samples - FEWEST_PROBES, held_out)]


def other_branch(program: Program, runs: Sequence[Run]) -> Request | None:
    """A request that uses the unconditional branch, if guidance could use it and these runs do not."""
    if isinstance(program, Loop) and program.guidable and not any(run.request["w"] for run in runs):
        return program.requests(FEWEST_PROBES)[0]  # the first run to learn from has both branches
    assembly = program.assembly
    return assembly.guided([*program.requests(2)[:1], *(run.request for run in runs)]) if assembly else None


def size_of(run: Run) -> int:
    """In bytes."""
    return sum(x.nbytes for x in leaves([run.request, run.finished, [(c.output, c.x) for c in run.calls.values()]]))


def thinned(run: Run, room: int) -> Run:
    """A run that is too large, as of a video, keeps an even spread of its calls.

    The stride is odd, since many pipelines call the two branches in turn.
    """
    return evolve(run, calls=dict(list(run.calls.items())[:: math.ceil(size_of(run) / room) | 1]))


def finish(program: Program, request: Request) -> Tensor:
    return stored_form(program, program.run(request))


def stored_form(program: Program, samples: Tensor) -> Tensor:
    """Samples as a signature keeps them: pictures are uint8, and a line of text is a checksum.

    A network often writes one of its training lines word for word, and a signature must not pass that on.
    """
    if program.process.space.is_text:
        return (samples.cpu() * Noise.seeded(0, 1).uniform(samples.shape[1:]).view(torch.int32)).sum(1, keepdim=True)
    return (samples.float().nan_to_num(0) * 255).round().byte().cpu() if program.pictures else _compact(samples)


def recorded_run(program: Program, request: Request) -> Run:
    """One run for both ends: its calls, which are kept unrounded so that the run is undisturbed, and its samples."""
    calls: dict[int, RecordedCall] = {}

    def recorded(network: Network, query: Query) -> Tensor:
        prediction = network(query)
        output = query.process.output(prediction, query.x, query.t)
        calls[len(calls)] = RecordedCall(query.t, output.to("cpu", copy=True), query.x.to("cpu", copy=True))
        return prediction

    samples = program.run(request, lambda network: lambda query: recorded(network, query))
    return Run(request, calls, stored_form(program, samples))


def _calls(program: Program, request: Request) -> dict[int, RecordedCall]:
    calls: dict[int, RecordedCall] = {}
    # The loop gives x back from the seed, provided that the run is small enough for all its calls to be kept.
    regenerated = isinstance(program, Loop) and answer_size(program.process) <= LARGEST_BATCH

    def recorded(network: Network, query: Query) -> Tensor:
        if not regenerated:
            query = query.at(_compact(query.x).to(query.x))
        output = query.process.output(network(query), query.x, query.t)
        call = calls[len(calls)] = RecordedCall(query.t, _compact(output), None if regenerated else _compact(query.x))
        # The run goes on from the stored answer, so that playing it again meets the very same inputs.
        return prediction_of(call, query)

    program.run(request, lambda network: lambda query: recorded(network, query))
    return calls


def _compact(x: Tensor) -> Tensor:
    return (x.half() if x.is_floating_point() and x.abs().max() < _HALF_RANGE else x).cpu()


def prediction_of(call: RecordedCall, query: Query) -> Tensor:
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
