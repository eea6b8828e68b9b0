"""All that the author of a repair's part needs, beside the names in `rcdm`."""

from rcdm.base.intercept import Intercept
from rcdm.base.trees import Tree
from rcdm.diagnosis.affine import Affine
from rcdm.diagnosis.curve import Curve
from rcdm.diagnosis.examination import Findings, wrapped
from rcdm.diagnosis.input_correction import InputCorrection
from rcdm.diagnosis.probing import is_rounding, observe, rounding_of, roundoff
from rcdm.repairs.canaries import spread_over_run
from rcdm.repairs.inside import Inside, Patch
from rcdm.repairs.inside_fit import fit_inside
from rcdm.repairs.part import Evidence, RepairPart, Stage

__all__ = [
    "Affine",
    "Curve",
    "Evidence",
    "Findings",
    "InputCorrection",
    "Inside",
    "Intercept",
    "Patch",
    "RepairPart",
    "Stage",
    "Tree",
    "fit_inside",
    "is_rounding",
    "observe",
    "rounding_of",
    "roundoff",
    "spread_over_run",
    "wrapped",
]
