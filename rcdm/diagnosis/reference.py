"""The healthy side of a diagnosis, with no more runs than it needs."""

import itertools
from collections.abc import Sequence
from functools import partial

import torch
from attrs import evolve
from torch import Tensor

from rcdm.base.exceptions import BadInput
from rcdm.core.process.base import Process
from rcdm.core.program import Program
from rcdm.core.query import Network, Query
from rcdm.core.signature import Run, Signature
from rcdm.diagnosis.examination import wrapped
from rcdm.diagnosis.pairs import Pairs, held_out_runs, pairs_of
from rcdm.diagnosis.probing import Observation, few_rows_suffice, rounding_of, roundoff
from rcdm.sampling import recording
from rcdm.sampling.program import LAST_TIMES, Loop

_CONDITIONS = 8


def pair_count(process: Process) -> int:
    if recording.is_costly(process):
        return max(recording.FEWEST_PROBES, min(len(process.space.classes), recording.EVERY_CLASS))
    return recording.sample_count(process)


def recorded(healthy: Program, samples: int | None) -> Signature:
    """Each held-out request is run once. Its calls are the probes, and its samples are the healthy ones."""
    runs, room = list[Run](), recording.MOST_BYTES
    for request in healthy.requests(samples or pair_count(healthy.process), held_out=True):
        run = recording.recorded_run(healthy, request)
        size = recording.size_of(run)
        runs.append(evolve(run, calls={}) if runs and size > room else recording.thinned(run, room))
        room -= size
    if guided := recording.other_branch(healthy, runs):
        run = evolve(recording.recorded_run(healthy, guided), finished=None)
        runs.append(recording.thinned(run, recording.MOST_BYTES))
    return recording.signature_of(healthy, runs)


def paired_runs(program: Program, signature: Signature, samples: int | None) -> list[Run]:
    """The held-out runs that give that many samples. By default they are whole runs, and give at least enough."""
    runs, left = list[Run](), samples or pair_count(program.process)
    for run in held_out_runs(program, signature):
        if left > 0 and run.finished is not None:
            runs.append(evolve(run, finished=run.finished[:left]) if samples else run)
            left -= len(run.finished)
    if samples and left > 0:
        raise BadInput(f"the signature holds {samples - left} samples to pair with, and {samples} were asked for")
    return runs


def enough_probes(program: Program, signature: Signature) -> Signature:
    if not few_rows_suffice(program):
        return signature
    runs, rows = list[Run](), 0
    for run in signature.runs:
        if run.calls and rows < recording.FEWEST_PROBES:
            runs.append(run)
            rows += len(next(iter(run.calls.values())).output)
    return evolve(signature, runs=tuple(runs))


class Retracing:
    """Makes the paired samples, and sees on the way whether every answer is the recorded one, to the last bit."""

    def __init__(self, program: Program) -> None:
        self._program, self.exact = program, True

    def pairs(self, runs: Sequence[Run]) -> Pairs:
        return Pairs.joined([pairs_of(self._watched(run), [run]) for run in runs])

    def follow(self, runs: Sequence[Run]) -> bool:
        """Go through further runs, for as long as there is any doubt, and say whether all were retraced."""
        for run in runs:
            if self.exact:
                self._watched(run).run(run.request)
        return self.exact

    def _watched(self, run: Run) -> Program:
        places = itertools.count()

        def watch(network: Network, query: Query) -> Tensor:
            prediction, call = network(query), run.calls.get(next(places))
            if call and self.exact:
                output = query.process.output(prediction, query.x, query.t)
                self.exact = call.t == query.t and torch.equal(output.cpu(), call.output)
            return prediction

        return wrapped(self._program, lambda network: partial(watch, network))


def agrees_elsewhere(program: Program, healthy: Program, seen: Sequence[Observation]) -> bool:
    """Put a few questions to both networks that held-out runs leave out: other conditions, and the very last times."""
    conditional = any(x.given.any() for x in seen)
    queries = [program.first_query(min(_CONDITIONS, program.largest_run))] if conditional else []
    if isinstance(program, Loop):
        last = min(seen, key=lambda x: x.query.t)
        query = last.query[:: max(1, len(last) - 1) if conditional else len(last)]
        queries += [query.when(t) for t in dict.fromkeys(map(program.process.snap, LAST_TIMES))]
    unit = roundoff(program.precision_now, healthy.precision_now)

    def agrees(query: Query) -> bool:
        moved = Query(query.process, query.x.to(healthy.device), query.t, query.y.to(healthy.device))
        expected = healthy.ask(moved).to(query.x.device)
        return Observation(query, expected, program.ask(query), rounding_of(query, expected, unit)).matches

    return all(map(agrees, queries))
