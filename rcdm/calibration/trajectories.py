"""The healthy network's runs on the user's own requests."""

import importlib.metadata
import itertools
from collections.abc import Iterator
from functools import cached_property, partial

import torch
from attrs import astuple, frozen
from torch import Tensor

from rcdm.base import console
from rcdm.base.storage import digest
from rcdm.base.tensor_files import tensor_digest
from rcdm.base.trees import Tree, leaves, map_tensors
from rcdm.calibration.blocks import BlockWalk
from rcdm.calibration.budget import Budget, Effort
from rcdm.calibration.error_weights import ErrorWeights
from rcdm.calibration.store import Store
from rcdm.core.condition import Condition, is_given
from rcdm.core.process.gaussian import GaussianProcess
from rcdm.core.program import Program, Request
from rcdm.core.query import Network, Query
from rcdm.core.setting import Setting
from rcdm.core.signature import RecordedCall, Run, Signature, rms
from rcdm.core.weights import layers_of, parameter_count
from rcdm.sampling.program import answer_size
from rcdm.sampling.recording import finish, recorded_run, replay, signature_of

_SAME_ANSWER = 1e-3  # another thread count or kernel moves an answer by far less than this share of its size
_SEEDS, _SEED_STRIDE = 199, 5000  # so that no seed reaches those of the held-out runs, a million further on
_LEAST_GUIDANCE = 1.0  # where there are two branches, the result must hold for other weights than the user's too


@frozen(eq=False)
class Example:
    """One call of a run, on the host, with the healthy prediction.

    `sample` says which of the run's samples each row is, and `weight` how much of the row guidance passes on.
    """

    query: Query
    healthy: Tensor
    sample: Tensor
    weight: Tensor

    def __len__(self) -> int:
        return len(self.healthy)

    def __getitem__(self, rows: Tensor | slice) -> "Example":
        return Example(self.query[rows], self.healthy[rows], self.sample[rows], self.weight[rows])

    def to(self, device: torch.device) -> "Example":
        query = Query(self.query.process, self.query.x.to(device), self.query.t, self.query.y.to(device))
        return Example(query, self.healthy.to(device), self.sample, self.weight.to(device))


@frozen(eq=False)
class Calibration:
    """`signature` holds the runs to learn from, and those that are held out. `walk` runs the healthy network.

    `fitted` are the first of those runs again, with their finished samples.
    """

    healthy: Program
    budget: Budget
    effort: Effort
    walk: BlockWalk
    store: Store
    signature: Signature
    fitted: list[Run]

    @property
    def held_out(self) -> list[Run]:
        return [run for run in self.signature.runs if not run.calls]

    @cached_property
    def examples(self) -> list[list[Example]]:
        """The calls of each run that is learned from, in order."""
        return [list(_examples(self.walk.program, run)) for run in self.signature.runs if run.calls]

    @cached_property
    def error_weights(self) -> ErrorWeights:
        return ErrorWeights([(example.query, example.healthy) for run in self.examples for example in run])


def effort_of(healthy: Program, budget: Budget) -> Effort:
    assert healthy.module is not None
    return Effort.of(budget, parameter_count(healthy.module), answer_size(healthy.process))


@torch.no_grad()
def calibrate(healthy: Program, budget: Budget, device: torch.device | None = None, seed: int = 0) -> Calibration:
    """Run the healthy program, with its network on `device`, or take up the runs that an earlier task left."""
    effort, walk = effort_of(healthy, budget), BlockWalk(healthy, device or healthy.device)
    # A network that is where the work is runs as its user has set it up, with any caches and compilation.
    program = healthy if walk.device == healthy.device else walk.program
    learned, held_out = program.requests(effort.samples), program.requests(effort.held_out, held_out=True)
    learned = [x | {"seed": x["seed"] - seed % _SEEDS * _SEED_STRIDE} for x in learned]
    store, runs, fitted = _store_for(program, healthy, learned + held_out), [], []
    with console.progress("Running the healthy network", len(learned + held_out)) as update:
        for index, request in enumerate(learned):
            calls, finished = store.kept(partial(_recorded, program, request), "run", index)
            runs.append(Run(request, {place: RecordedCall(*call) for place, call in calls.items()}))
            fitted.append(Run(request, {}, finished))
            update(len(runs))
        for index, request in enumerate(held_out):
            runs.append(Run(request, {}, store.kept(partial(finish, program, request), "held out", index)))
            update(len(runs))
    return Calibration(healthy, budget, effort, walk, store, signature_of(healthy, runs), fitted)


def _recorded(program: Program, request: Request) -> Tree:
    run = recorded_run(program, request)
    return {place: astuple(call, recurse=False) for place, call in run.calls.items()}, run.finished


def _store_for(program: Program, healthy: Program, requests: list[Request]) -> Store:
    """It is filed under the weights and the requests.

    Hooks, text encoders and decoders escape that, so a short run must also still give what was stored with it.
    """
    assert healthy.module is not None
    weights = [tensor_digest(layer.parameters()) for layer in layers_of(healthy.module).values()]
    setting = Setting.of(healthy.process)
    given = [requests, setting.options, setting.table, healthy.precision_now, importlib.metadata.version("rcdm")]
    described = repr(map_tensors(lambda x: tensor_digest({"": x}), given))
    name, witness = digest(weights, described), _witness(program)
    for attempt in itertools.count():
        store = Store.named(f"{name}-{attempt}")
        stored = store.kept(lambda: witness, "witness")
        pairs = list(zip(witness, stored, strict=True)) if len(stored) == len(witness) else None
        if pairs and all(a.shape == b.shape and rms(a - b) <= _SAME_ANSWER * rms(b) for a, b in pairs):
            break
    return store


def _witness(program: Program) -> list[Tensor]:
    """The first step's answers, and the sample that is finished from their x̂0 with no further call."""
    first: list[tuple[Query, Tensor]] = []

    def answer(network: Network, query: Query) -> Tensor:
        process = query.process
        if not first or query.t == first[0][0].t:
            first.append((query, network(query)))
            return first[-1][1]
        asked, prediction = first[0]
        if not (isinstance(process, GaussianProcess) and asked.x.shape == query.x.shape):
            return network(query)
        return process.from_x0(process.to_x0(prediction, asked.x, asked.t).tanh(), query.x, query.t)

    finished = program.run(program.requests(1)[0], lambda network: partial(answer, network))
    return [x.float().nan_to_num(0, 0, 0).cpu() for x in (finished, *(prediction for _, prediction in first))]


def _examples(program: Program, run: Run) -> Iterator[Example]:
    answered: list[tuple[Query, Tensor]] = []
    on_the_host: dict[int, tuple[Tensor, Tensor]] = {}

    def host(x: Tensor) -> Tensor:
        """Every step of a run has the same prompts, which are moved once."""
        if id(x) not in on_the_host:
            on_the_host[id(x)] = x, x.cpu()
        return on_the_host[id(x)][1]

    def keep(_: Network, query: Query, healthy: Tensor) -> None:
        y = query.y
        y = host(y) if isinstance(y, Tensor) else Condition(*map_tensors(host, astuple(y, recurse=False)))
        if all(x.isfinite().all() for x in leaves([healthy, query.x])):
            answered.append((Query(query.process, query.x.cpu(), query.t, y), healthy.cpu()))

    replay(program, run, keep)
    branches = {bool(given) for query, _ in answered for given in is_given(query.y)}
    w = run.request.get("w", program.notes.get("layout", {}).get("w", 0.0))
    w = max(w, _LEAST_GUIDANCE) if len(branches) == 2 else 0.0
    for query, healthy in answered:
        given = is_given(query.y)
        weight = torch.where(given, 1 + w, -w) if w else torch.ones(len(given))
        yield Example(query, healthy, torch.arange(len(given)) % (int(given.sum()) or len(given)), weight)
