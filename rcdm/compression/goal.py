"""What a user may ask of a compression."""

import math

from rcdm.base.exceptions import BadInput
from rcdm.core.format import Format
from rcdm.core.timed_format import TimedFormat
from rcdm.diagnosis.pairs import IDENTICAL


def check_goal(format: Format, bits: float | None, size: int | str | None, min_psnr: float | None) -> None:
    if format.suffix is None:
        raise BadInput(f"rcdm reads the format {format.name}, but does not write it")
    if sum(goal is not None for goal in (bits, size, min_psnr)) != 1:
        raise BadInput("give one budget: bits, size or min_psnr")
    if bits is not None and not (isinstance(bits, int | float) and 0 < bits < math.inf):
        raise BadInput(f"bits must be a number above 0, got {bits!r}")
    if min_psnr is not None and not (isinstance(min_psnr, int | float) and 0 < min_psnr < IDENTICAL):
        raise BadInput(f"min_psnr must be between 0 and {IDENTICAL:g} dB, got {min_psnr!r}")
    if isinstance(format, TimedFormat) and min_psnr is None:
        raise BadInput(f"the format {format.name} spends time and not bytes, so its budget is min_psnr")
