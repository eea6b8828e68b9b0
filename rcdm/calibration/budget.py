"""What the user allows a task to spend."""

import re

from attrs import frozen

from rcdm.base.exceptions import BadInput

FEWEST_SAMPLES, MOST_SAMPLES = 4, 4096
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def bytes_of(size: int | float | str, what: str) -> int:
    """A number of bytes, or text such as "6.5GB" or "512 MiB"."""
    found = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?|\.\d+)\s*((?:[kmgt]i?)?)b?", str(size).strip().lower())
    if not found or (count := int(float(found[1]) * _UNITS[found[2]])) < 1:
        raise BadInput(f"{what} must be a number of bytes, or a size such as 6.5GB or 512MiB, got {size!r}")
    return count


@frozen(kw_only=True)
class Budget:
    """Whatever is None follows the network's size.

    `samples` healthy samples are learned from. `size` is the bytes of the result, and `memory` those of the device
    that the work runs on. `steps` are a repair's gradient steps.
    """

    samples: int | None = None
    size: int | None = None
    memory: int | None = None
    steps: int | None = None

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
