"""How a pipeline calls its network."""

from typing import Any

from attrs import frozen

from rcdm.pipelines.schedulers.timing import Timing

Cut = tuple[int, int, int]
"""An axis, how much of it is the latent, and its whole length."""


@frozen
class Layout:
    """What one look at a running pipeline shows, as plain data that a repair can carry.

    The network's timestep is `slope`·t + `offset`, which some networks need to be `whole`. Its output times `sign` is
    the process's target. `shape` is that of one latent. `inputs` and `outputs` say where the network takes or gives
    more than the latent, such as a mask or a variance.

    `branches` has an entry for each call of a step, which says for each copy of the samples in that call whether it is
    conditional. `w` is the pipeline's own guidance weight. `shared` names the arguments that have no row for each
    sample, whatever their length. A `rigid` network answers only a whole batch, with each row in its own place.

    Where several networks take over from one another, `stages` has the name of each, in order, and its lowest t.
    """

    slope: float
    offset: float
    shape: tuple[int, ...]
    sign: float = 1.0
    whole: bool = False
    inputs: Cut | None = None
    outputs: Cut | None = None
    branches: tuple[tuple[bool, ...], ...] = ((True,),)
    w: float = 0.0
    shared: tuple[str, ...] = ()
    rigid: bool = False
    stages: tuple[tuple[str, float], ...] = ()

    @classmethod
    def plain(cls, timing: Timing, shape: tuple[int, ...]) -> "Layout":
        """That of a network which is called just as its scheduler expects."""
        return cls(timing.slope, timing.offset, tuple(shape), timing.sign)

    @classmethod
    def read(cls, notes: dict[str, Any]) -> "Layout":
        """The inverse of `attrs.asdict`, after a trip through JSON."""
        return cls(**{key: _tuples(value) for key, value in notes.items()})

    @property
    def guided(self) -> bool:
        return not all(given for call in self.branches for given in call)

    def network_at(self, t: float) -> str | None:
        """The network that the pipeline calls at this time, if the time decides."""
        return next((name for name, lowest in self.stages if t >= lowest), None)

    def given(self, turn: int, copies: int) -> tuple[bool, ...]:
        """Which copies are conditional, in the call of a step that comes at this `turn`."""
        if self.guided and turn < len(self.branches) and len(self.branches[turn]) == copies:
            return self.branches[turn]
        # Nearly all pipelines put the unconditional rows first in a batch, and the unconditional call second.
        return (turn == 0,) if copies == 1 else tuple(copy == 1 for copy in range(copies))


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value
