"""What can be measured with no signature: a fixed error, where x is so noisy that ε is known without a network."""

import math

import torch
from torch import Tensor

from rcdm.core.data import Summary
from rcdm.core.process.gaussian import GaussianProcess
from rcdm.core.program import Program
from rcdm.core.query import Query
from rcdm.diagnosis.statistics import STANDARD_ERRORS

PROBES = 8
_TIMES = (1.0, 0.975, 0.95)
_OWN_BIAS = 0.01  # a healthy network's bias is no larger than this, nor than its other errors
_LATENT_MEAN = 1.0  # latents are scaled to about unit variance, so their mean lies within this
_MOST_UNCERTAIN = 0.1  # beyond this, subtracting what was measured could do more harm than good
_MOST_SPREAD = 0.5  # a network this far from the ε that is known says nothing by its mean
_STEADY = 0.1
_STEADY_FLOOR = 0.002


def uncertainty(query: Query, data: Summary | None) -> float:
    """How far an unknown data mean could move the prediction. A fixed error below this cannot be told from it."""
    process, bounds = query.process, query.process.space.bounds
    assert isinstance(process, GaussianProcess)
    if data and data.moments and isinstance(query.y, Tensor):
        return 0.0
    reach = (bounds[1] - bounds[0]) / 2 if bounds else _LATENT_MEAN
    return abs(process.conversion(query.t, "x0", process.units)[0]) * reach


def blind_offset(prediction: Tensor, query: Query, data: Summary | None) -> Tensor:
    """Each row's fixed error, from one prediction at a time so noisy that x̂0 can only be the data's mean μ.

    There ε ≈ (x − α·μ)/σ. An offset that a healthy network could have is reported as 0.
    """
    process, bounds = query.process, query.process.space.bounds or (-1.0, 1.0)
    assert isinstance(process, GaussianProcess)
    moments = data.moments if data and isinstance(query.y, Tensor) else None
    mean = moments.mean(query.y).view_as(query.x) if moments else torch.full_like(query.x, sum(bounds) / 2)
    spread, offset = torch.std_mean((prediction - process.from_x0(mean, query.x, query.t)).flatten(1), 1)
    dead = spread.clamp(max=_OWN_BIAS) + STANDARD_ERRORS * spread / math.sqrt(query.x[0].numel())
    unknown = uncertainty(query, data)
    return offset * (offset.abs() > dead + unknown) * (spread < _MOST_SPREAD) * (unknown <= _MOST_UNCERTAIN)


def blind_offsets(program: Program, data: Summary | None) -> dict[float, float]:
    """`blind_offset` of a few probes at the three noisiest times."""
    process, first, offsets = program.process, program.first_query(PROBES), {}
    assert isinstance(process, GaussianProcess)
    for t in dict.fromkeys(map(process.snap, _TIMES)):
        query = first.when(t).at(first.x * (math.hypot(*process.scales(t)) / math.hypot(*process.scales(1.0))))
        if t == 1 or uncertainty(query, data) <= _MOST_UNCERTAIN:
            offsets[t] = float(blind_offset(program.ask(query), query, data).median())
    return offsets


def limits_of(program: Program, data: Summary | None) -> str:
    """A sentence on what a blind measurement cannot see in this network, if there is anything to say."""
    query = program.first_query(PROBES)
    assert isinstance(query.process, GaussianProcess)
    unknown, known = uncertainty(query, data), query.process.from_x0(torch.zeros_like(query.x), query.x, 1.0)
    if unknown > _MOST_UNCERTAIN:
        return "On this schedule a fixed error looks just like the data's own mean, so it cannot be measured."
    if (program.ask(query) - known).flatten(1).std(1).median() >= _MOST_SPREAD:
        return "This network's first answers are too far from the known noise, so a fixed error cannot be measured."
    return f"On this schedule a fixed error cannot be measured to better than {unknown:.2g}." * (unknown > _OWN_BIAS)


def is_steady(offsets: dict[float, float]) -> bool:
    """Whether blind offsets look like one fixed error, as far as they reach."""
    values = list(offsets.values())
    return max(values) - min(values) <= _STEADY_FLOOR + _STEADY * abs(values[0])
