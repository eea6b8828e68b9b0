"""The healthy network's runs on the user's own requests."""

from attrs import frozen

from rcdm.calibration.budget import Budget
from rcdm.core.program import Program
from rcdm.core.signature import Signature
from rcdm.sampling.recording import record


@frozen(eq=False)
class Calibration:
    """`signature` holds the runs to learn from, and those that are held out."""

    healthy: Program
    budget: Budget
    signature: Signature


def calibrate(healthy: Program, budget: Budget) -> Calibration:
    return Calibration(healthy, budget, record(healthy, budget.samples))
