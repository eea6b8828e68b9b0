"""The work that is done on one layer's weights, for a layer of `n` inputs and `m` outputs.

These follow the code that they name. The counts of operations and of passes over memory are rounded from profiles.
"""

from rcdm.calibration.counting import Work
from rcdm.calibration.hollow import Product
from rcdm.calibration.moments import MAIN_DIRECTIONS

FLOAT = 4  # bytes
REPAIR_RANK = 128

_EIGEN_FLOPS, _QR_FLOPS = 30, 20  # for each side³, and each height × width²: both run far below a product's speed
_A_FILE = Work(250)  # writing a small file of tensors and reading it back
_COLUMN_GROUPS, _ROW_GROUPS, _DAMPINGS = 32, 12, 3
_TRIAL_NUMBERS, _TRIAL_ROWS = 2**14, 16
_SEARCH_PASSES, _ROUNDING_PASSES = 150, 1000  # over the weights; a lookup counts as the many that it takes as long as


def passes(count: float, numbers: float, operations: float = 0) -> Work:
    """Reading or writing that many numbers, that many times over."""
    return Work(operations, touched=count * numbers * FLOAT)


def directions(width: int, rows: float = MAIN_DIRECTIONS) -> float:
    return min(width, rows, MAIN_DIRECTIONS)


def tracing(layer: Product, share: float, kept: float, sketch_rows: int) -> Work:
    """`statistics._record`, for a call with that `share` of the layer's positions, of which some are `kept`."""
    width, positions = layer.inputs + layer.outputs, share * layer.positions
    touched = passes(25, share * layer.numbers + positions * layer.outputs) + passes(20, (kept + sketch_rows) * width)
    return touched + Work(130, 4 * positions * sketch_rows * width, sent=2 * (kept + sketch_rows) * width)


def summing(n: int, m: int, rows: float, records: float) -> Work:
    """`statistics._summed`."""
    work = _A_FILE + passes(30, rows * (n + m), 400 + 45 * records)
    for width in (n, m):
        if rows > (side := min(width, MAIN_DIRECTIONS)):
            products = 2 * rows * side * (width if width == side else 2 * width + side)
            work += Work(flops=products + _EIGEN_FLOPS * side**3)
    return work


def _feedback(n: int, m: int, rows: float) -> Work:
    """`rounding.rounders`, for one damping."""
    work = passes(20, n * directions(n, rows) + m * directions(m, rows))
    for width, groups in ((n, _COLUMN_GROUPS), (m, _ROW_GROUPS)):
        side, group = directions(width, rows), 1.3 * width / groups
        products = width * (4 * side**2 + 12 * side * group + 4 * group**2)
        work += Work(35 * min(groups, width), products) + passes(3 * min(groups, width), side**2)
    return work


def _trial(n: int, m: int) -> Work:
    """`LayerWeights.approach`."""
    return passes(_SEARCH_PASSES, min(n * m, max(_TRIAL_NUMBERS, _TRIAL_ROWS * n)), 200)


def trying(n: int, m: int, rows: float, grids: int, ranks: set[int]) -> Work:
    """`LayerWeights.harms`."""
    terms = Work(150 * len(ranks), 12 * n * m * sum(ranks)) + passes(10 * len(ranks) + 3, n * m)
    return 2 * _A_FILE + _DAMPINGS * _feedback(n, m, rows) + grids * _trial(n, m) + terms


def rounding(n: int, m: int, rows: float) -> Work:
    """`Quantiser._rounded`."""
    tiles = min(n, _COLUMN_GROUPS) * (10 * min(m, _ROW_GROUPS) + 25)
    codes = Work(tiles, 4 * n * m * (directions(n, rows) + directions(m, rows))) + passes(_ROUNDING_PASSES, n * m)
    return 8 * _A_FILE + _DAMPINGS * _feedback(n, m, rows) + _trial(n, m) + passes(_SEARCH_PASSES, n * m) + codes


def solving(n: int, m: int, rows: float) -> Work:
    """`low_rank.LayerError.of`."""
    rank, moments = min(REPAIR_RANK, n, m), n * directions(n, rows) + m * directions(m, rows)
    products = 12 * rank * (n * m + moments) + 2 * _QR_FLOPS * m * rank**2 + 2 * _EIGEN_FLOPS * rank**3
    return 3 * _A_FILE + Work(250, products) + passes(20, moments)


def unpacking(numbers: float) -> Work:
    """Reading a quantised layer, which its every call does too."""
    return passes(45, numbers, 50)


def comparing(numbers: float) -> Work:
    """`changed_parameters`."""
    return passes(30, numbers, 60)
