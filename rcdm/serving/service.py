"""Applying a repair to a network that is in use, and watching that it still fits."""

import itertools
import math
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from torch import Tensor

from rcdm.base.devices import full_precision
from rcdm.base.exceptions import BadInput
from rcdm.core.program import Program
from rcdm.core.query import Network, Query
from rcdm.diagnosis.examination import wrapped
from rcdm.diagnosis.symptoms import Symptom
from rcdm.diagnosis.verdict import Diagnosis
from rcdm.repairs import format2
from rcdm.repairs.applying import Applied
from rcdm.repairs.fitting import with_canaries
from rcdm.repairs.repair import Repair
from rcdm.serving.inspection import Inspection, Reach, inspect, is_told_by_its_weights
from rcdm.serving.stamp import stamp_of

CALLS_BETWEEN_CHECKS, CALLS_WHILE_OFF = 110, 16
_CANARIES_A_CHECK = 2
_NOTES: dict[Reach, str] = {
    "all": "The repair is still applied, since the weights are those that it was fitted to.",
    "layers": "Only the repair's terms inside the layers are still applied. Fit a new one.",
    "none": "The repair is no longer applied. Fit a new one.",
}
_BACK = "The repair is applied again."
_ADAPTED = "Its weights are what was checked, since an adapter or another precision changes every answer."


class NetworkChanged(UserWarning):
    """A served network no longer is the one that its repair was fitted to, or is so again, or has overflowed."""


class Service:
    """A repair in use. Calling it gives the repaired prediction, from any number of threads.

    It refuses a network whose weights or canaries show it to be another. If it is `watching`, it checks again after
    every `CALLS_BETWEEN_CHECKS` calls, and warns or calls `on_change` whenever the verdict changes. `current(program)`
    brings the program up to date, for a network that its user may move or cast.
    """

    def __init__(
        self,
        repair: Repair,
        program: Program,
        on_change: Callable[[Diagnosis], object] | None = None,
        watching: bool = True,
        current: Callable[[Program], Program] = lambda program: program,
    ) -> None:
        any_shape = program.kind != "loop" or bool(repair.sketch.names)
        repair.setting.check(program.process, "the repair", any_shape=any_shape)
        self.repair, self.on_change, self._watching, self._current = repair, on_change, watching, current
        self.program = program.on(repair.process(program.process))
        self._calls, self._turns = itertools.count(1), itertools.count()
        self._checking, self._summing = threading.RLock(), threading.Lock()
        self._total: Tensor | float = 0.0
        self._overflowed, self._stale = False, True
        self._stamp = stamp_of(program.module) if watching and program.module is not None else None
        self._parts, self._open = Applied([], self.program), ExitStack()
        # The parts must not outlive the service, also where nobody closes it.
        self.close = weakref.finalize(self, self._open.close)
        """Leave the network exactly as it was."""
        try:
            self._found = self._accepted()
        except BaseException:
            self.close()
            raise

    @full_precision()
    def _accepted(self) -> Inspection:
        repair = self.repair
        found = inspect(repair, self.program, self._prepared, self._thorough() if repair.changes else ())
        if found.reach != "all":
            raise BadInput(
                f"the repair is of another network: {'; '.join(map(str, found.symptoms))}. "
                "A repair serves only the degraded network that it was fitted to"
            )
        if not found.is_quiet:
            self._tell(self._diagnosis(found))
        elif found.as_fitted and any(x.of_a_request or format2.is_outline(x) for x in repair.canaries):
            self.repair = with_canaries(repair, self.program, [x.query(self.program) for x in repair.canaries])
        return found

    def _prepared(self) -> Applied:
        if self._stale:
            # The new parts are in place before the old ones go, since other threads may be in the middle of a call.
            self._parts, self._stale = Applied(self.repair.parts, self.program), False
            self._open.close()
            self._open.callback(self._parts.close)
        return self._parts

    def _thorough(self) -> Iterable[int]:
        return self._next_turns(1) if is_told_by_its_weights(self.repair) else range(len(self.repair.canaries))

    def _next_turns(self, count: int) -> list[int]:
        canaries = len(self.repair.canaries)
        return [next(self._turns) % canaries for _ in range(min(count, canaries))]

    def delta(self, t: float) -> float:
        """The fixed error that is being removed from the conditional branch at a time."""
        return self._parts.delta(t) if self._found.reach == "all" else 0.0

    def __call__(self, network: Network, query: Query) -> Tensor:
        reach = self._found.reach
        prediction = network(query) if reach == "none" else self._parts(network, query, layers_only=reach == "layers")
        if self._watching:
            self._watch(prediction, CALLS_BETWEEN_CHECKS if reach == "all" else CALLS_WHILE_OFF)
        return prediction

    def _watch(self, prediction: Tensor, between_checks: int) -> None:
        # The total stays on the device until the next check, so that no step waits for it.
        total = 0 * prediction.detach().sum()
        with self._summing:
            self._total = self._total + total
        if next(self._calls) % between_checks == 0:
            self._look(1)
        elif total.is_cpu and not self._overflowed and math.isnan(total):
            self._look(0)

    def begin(self) -> None:
        """Before a request: check if anything has been done to the network, or if the repair is off."""
        if self._has_been_touched() or self._found.reach != "all":
            self._look(0)

    def _has_been_touched(self) -> bool:
        with self._checking:
            if self._stamp is None or self.program.module is None:
                return False
            self._stamp, before = stamp_of(self.program.module), self._stamp
            if self._stamp != before:
                self.program, self._stale = self._current(self.program), True
            return self._stale

    def check(self) -> Diagnosis:
        """Whether the network still is the one that was repaired, from its weights and a call or two."""
        self._has_been_touched()
        return self._look(_CANARIES_A_CHECK)

    @full_precision()
    def recheck(self, program: Program) -> bool:
        """Put every stored question to the network as it now is, quietly, and say whether nothing has changed."""
        self.program, self._stale = program.on(self.repair.process(program.process)), True
        self._found = inspect(self.repair, self.program, self._prepared, range(len(self.repair.canaries)), self._found)
        return self._found.is_quiet

    @full_precision()
    def _look(self, count: int) -> Diagnosis:
        with self._checking:
            before, had_overflowed = self._found, self._overflowed
            turns = self._thorough() if self._stale or before.reach != "all" else self._next_turns(count)
            self._found = found = inspect(self.repair, self.program, self._prepared, turns, before)
            with self._summing:
                self._overflowed, self._total = math.isnan(self._total), 0.0
            diagnosis = self._diagnosis(found, was_off=before.reach != "all")
            is_news = (found.reach, found.is_quiet) != (before.reach, before.is_quiet)
            is_news |= self._overflowed and not had_overflowed
        if is_news:
            self._tell(diagnosis)
        return diagnosis

    def _diagnosis(self, found: Inspection, was_off: bool = False) -> Diagnosis:
        symptoms = {x.kind: x for x in [*found.symptoms, *[Symptom("overflow", math.inf)] * self._overflowed]}
        notes = [_NOTES[found.reach]] if not found.is_quiet else [_BACK] * was_off
        notes += [_ADAPTED] * (found.is_quiet and self.repair.for_weights and not found.as_fitted)
        return Diagnosis(symptoms=tuple(symptoms.values()), watched=True, note=" ".join(notes * self.repair.changes))

    def _tell(self, diagnosis: Diagnosis) -> None:
        if self.on_change:
            self.on_change(diagnosis)
        else:
            warnings.warn(str(diagnosis), NetworkChanged, stacklevel=2)


@contextmanager
def repaired(program: Program, repair: Repair) -> Iterator[Program]:
    """The program with a repair applied, once the network has been checked. Nothing is watched after that."""
    with closing(Service(repair, program, watching=False)) as service:
        yield wrapped(service.program, lambda network: partial(service, network))
