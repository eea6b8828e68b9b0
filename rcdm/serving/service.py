"""Applying a repair to a network that is in use, and watching that it still fits."""

import itertools
import math
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

import torch
from torch import Tensor

from rcdm.base.exceptions import BadInput
from rcdm.core.program import Program
from rcdm.core.query import Network, Query
from rcdm.diagnosis.examination import wrapped
from rcdm.diagnosis.probing import roundoff
from rcdm.diagnosis.symptoms import Symptom
from rcdm.diagnosis.verdict import Diagnosis
from rcdm.repairs.cache_extrapolation import Trail
from rcdm.repairs.inside import Installed
from rcdm.repairs.repair import Repair

CALLS_BETWEEN_CHECKS = 110
_CANARIES_A_CHECK = 2


class NetworkChanged(UserWarning):
    """A served network no longer is the one that its repair was fitted to, or its output is not finite."""


class Service:
    """A repair in use. Calling it gives the repaired prediction, from any number of threads.

    If it is `watching`, it asks one stored question after every `CALLS_BETWEEN_CHECKS` calls. When the answer has
    changed it stops applying the repair, and warns or calls `on_change`. It starts again if all answers come back.
    """

    def __init__(
        self,
        repair: Repair,
        program: Program,
        on_change: Callable[[Diagnosis], object] | None = None,
        watching: bool = True,
    ) -> None:
        _refuse_another_network(repair, program)
        self.repair, self.on_change, self._watching = repair, on_change, watching
        self._applied, self.program = repair.to(program.device), program.on(repair.process(program.process))
        self._installed = None
        if self._applied.inside:
            if program.module is None:
                raise BadInput("this repair works inside the network, whose layers cannot be reached here")
            self._installed = Installed(self._applied.inside, program.module)
        # The terms must not outlive the service, also where nobody closes it.
        self._release = weakref.finalize(self, self._installed.close if self._installed else lambda: None)
        self._calls, self._turns, self._lock = itertools.count(1), itertools.count(), threading.Lock()
        self._alarms: dict[int, Symptom] = {}
        self._total: Tensor | float = 0.0
        self._overflowed, self._trail = False, Trail()

    @property
    def active(self) -> bool:
        """Whether the repair still fits, and so is being applied."""
        return not self._alarms

    def __call__(self, network: Network, query: Query) -> Tensor:
        if self._alarms:
            prediction = network(query)
        elif self._installed:
            prediction = self._applied.apply(partial(self._installed.around, network), query)
        else:
            prediction = self._applied.apply(network, query)
        if self.repair.catch_up and not self._alarms:
            prediction = self.repair.catch_up(prediction, query, self._trail)
        if self._watching:
            self._watch(prediction)
        return prediction

    def _watch(self, prediction: Tensor) -> None:
        # The total stays on the device until the next check, so that no step waits for it.
        total = 0 * prediction.detach().sum()
        with self._lock:
            self._total = self._total + total
        if next(self._calls) % CALLS_BETWEEN_CHECKS == 0:
            self._look(1)
        elif total.device.type == "cpu" and not self._overflowed and math.isnan(total):
            self._look(0)

    def check(self) -> Diagnosis:
        """Whether the network still is the one that was repaired, from a call or two."""
        return self._look(_CANARIES_A_CHECK)

    def recheck(self, program: Program) -> bool:
        """Put every stored question to the network as it now is, quietly, and say whether the repair fits."""
        self.program, unit = program.on(self.repair.process(program.process)), roundoff(self.repair.precision)
        alarms = enumerate(canary.alarm(self.program, unit) for canary in self.repair.canaries)
        self._alarms = {index: alarm for index, alarm in alarms if alarm}
        return self.active

    def _look(self, count: int) -> Diagnosis:
        canaries, unit = self.repair.canaries, roundoff(self.repair.precision)
        turns = [next(self._turns) % len(canaries) for _ in range(min(count, len(canaries)))]
        answers = {index: canaries[index].alarm(self.program, unit) for index in turns}
        with self._lock:
            was_active, had_overflowed = self.active, self._overflowed
            self._alarms = {index: alarm for index, alarm in (self._alarms | answers).items() if alarm}
            self._overflowed, self._total = math.isnan(self._total), 0.0
            symptoms = [*list(self._alarms.values())[:1], *[Symptom("overflow", math.inf)] * self._overflowed]
            is_news = (was_active and not self.active) or (self._overflowed and not had_overflowed)
        note = "" if self.active or not self.repair.changes else "The repair is no longer applied. Fit a new one."
        found = Diagnosis(
            symptoms=tuple({symptom.kind: symptom for symptom in symptoms}.values()), watched=True, note=note
        )
        if is_news and self.on_change:
            self.on_change(found)
        elif is_news:
            warnings.warn(str(found), NetworkChanged, stacklevel=2)
        return found

    def close(self) -> None:
        """Leave the network exactly as it was."""
        self._release()


def _refuse_another_network(repair: Repair, program: Program) -> None:
    repair.setting.check(program.process, "the repair", any_shape=program.kind != "loop" or bool(repair.sketch.names))
    if not repair.sketch.names and repair.changes and repair.canaries:
        # A network with no weights to read can be told only by an answer.
        on_its_process = program.on(repair.process(program.process))
        if repair.canaries[0].alarm(on_its_process, roundoff(repair.precision)):
            raise BadInput("the repair is of another network: this one does not answer as that one did")
    elif repair.sketch.names and program.module is not None:
        if repair.sketch.is_foreign(program.module) or not repair.sketch.overlaps(program.module):
            raise BadInput("the repair is of another network: the two have no weights in common")
        if changed := repair.sketch.first_change(program.module):
            raise BadInput(
                f"the repair is of another network: {changed} is not what it was when the repair was fitted. "
                "A repair serves only the degraded network that it was fitted to"
            )


@contextmanager
def repaired(program: Program, repair: Repair) -> Iterator[Program]:
    """The program with a repair applied, and nothing watched."""
    with closing(Service(repair, program, watching=False)) as service, torch.compiler.set_stance("force_eager"):
        yield wrapped(service.program, lambda network: partial(service, network))
