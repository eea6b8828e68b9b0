"""What the user allows a task to spend."""

import math
import re
from decimal import Decimal

from attrs import frozen

from rcdm.base.exceptions import BadInput

FEWEST_SAMPLES, MOST_SAMPLES = 4, 4096
_USUAL_SAMPLES, _USUAL_STEPS, _HELD_OUT = (16, 128), (150, 1000), (16, 32)
# A large network or a large picture has many positions to learn from in each sample, and each costs more.
_SAMPLES_BY_PARAMETERS, _SAMPLES_BY_NUMBERS = 2**29, 2**19
_STEPS_A_SAMPLE = 4
_NUMBERS_A_PASS, MOST_ROWS = 2**14, 16
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def bytes_of(size: int | float | str, what: str) -> int:
    """A number of bytes, or text such as "6.5GB" or "512 MiB"."""
    found = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?|\.\d+)\s*((?:[kmgt]i?)?)b?", str(size).strip().lower())
    if not found or (count := int(Decimal(found[1]) * _UNITS[found[2]])) < 1:
        raise BadInput(f"{what} must be a number of bytes, or a size such as 6.5GB or 512MiB, got {size!r}")
    return count


def in_units(size: float) -> str:
    """Three digits, rounded up, so that `bytes_of` gives no less back."""
    step = 10 ** max(3, len(str(math.ceil(size))) - 3)
    size = math.ceil(size / step) * step
    return f"{size / 1e9:g} GB" if size >= 1e9 else f"{size / 1e6:g} MB"


@frozen(kw_only=True)
class Budget:
    """Whatever is None follows the network's size.

    `samples` healthy samples are learned from. `size` is the bytes of the result, and `memory` those of the device
    that the work runs on. `steps` are a repair's gradient steps.

    To stay within `memory`, at most `rows` rows may go back through the network at once, and the degraded network may
    not be `resident` on the device.
    """

    samples: int | None = None
    size: int | None = None
    memory: int | None = None
    steps: int | None = None
    rows: int = MOST_ROWS
    resident: bool = True

    @classmethod
    def of(
        cls,
        samples: int | None = None,
        size: int | str | None = None,
        memory: int | str | None = None,
        steps: int | None = None,
    ) -> "Budget":
        """From a user's arguments."""
        if samples is not None and not (isinstance(samples, int) and FEWEST_SAMPLES <= samples <= MOST_SAMPLES):
            raise BadInput(f"samples must be a whole number from {FEWEST_SAMPLES} to {MOST_SAMPLES:,}, got {samples!r}")
        if steps is not None and steps < 0:
            raise BadInput(f"steps must be at least 0, got {steps}")
        return cls(
            samples=samples,
            size=None if size is None else bytes_of(size, "size"),
            memory=None if memory is None else bytes_of(memory, "memory"),
            steps=steps,
        )


@frozen(kw_only=True)
class Effort:
    """How much work a task is given. It follows from the budget and from shapes, and never from a clock.

    `samples` healthy samples are learned from, and `held_out` judge the result. At most `rows` rows go back through the
    network at once. Each of a repair's `steps` gradient steps takes `rows_a_step` rows.
    """

    samples: int
    held_out: int
    rows: int
    steps: int
    rows_a_step: int

    @classmethod
    def of(cls, budget: Budget, parameters: int, numbers: int) -> "Effort":
        """For a network of that many `parameters`, whose answer for one row has that many `numbers`."""
        usual = min(_SAMPLES_BY_PARAMETERS / max(1, parameters), _SAMPLES_BY_NUMBERS / numbers)
        usual = usual if budget.steps is None else min(usual, budget.steps / _STEPS_A_SAMPLE)
        samples = budget.samples or _within(usual, *_USUAL_SAMPLES)
        rows = _within(_NUMBERS_A_PASS / numbers, 1, budget.rows)
        steps = _within(2 * _STEPS_A_SAMPLE * samples, *_USUAL_STEPS) if budget.steps is None else budget.steps
        return cls(
            samples=samples,
            held_out=_within(samples / 4, min(samples, _HELD_OUT[0]), _HELD_OUT[1]),
            rows=rows,
            steps=steps,
            rows_a_step=_within(samples / 8, min(2, rows), rows),
        )


def _within(value: float, least: int, most: int) -> int:
    return max(least, min(most, round(value)))
