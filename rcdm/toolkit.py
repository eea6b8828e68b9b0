"""Helpers for the authors of plugins. The interfaces themselves are in `rcdm`."""

from rcdm.base.console import progress
from rcdm.base.devices import out_of_memory, precise, rows_in_a_pass
from rcdm.base.exceptions import suggest
from rcdm.base.optimizer import Muon, rate_at
from rcdm.base.storage import digest, file_digest, replacing
from rcdm.base.tensor_files import nest, reading_tensors, under, write_tensors
from rcdm.base.trees import leaves, map_tensors
from rcdm.core.frechet import RunningMoments, precision_recall
from rcdm.core.sketch import plain
from rcdm.diagnosis.blind import blind_offset
from rcdm.diagnosis.pairs import decibels
from rcdm.diagnosis.statistics import agreed, row_rms
from rcdm.sampling.briefing import brief
from rcdm.sampling.fit_cache import fitted_rule
from rcdm.sampling.fitting import MOST_STEPS, calls_to_fit, long_times, usual_samples
from rcdm.sampling.rules import Rule, second_order_step

__all__ = [
    "MOST_STEPS",
    "Muon",
    "Rule",
    "RunningMoments",
    "agreed",
    "blind_offset",
    "brief",
    "calls_to_fit",
    "decibels",
    "digest",
    "file_digest",
    "fitted_rule",
    "leaves",
    "long_times",
    "map_tensors",
    "nest",
    "out_of_memory",
    "plain",
    "precise",
    "precision_recall",
    "progress",
    "rate_at",
    "reading_tensors",
    "replacing",
    "row_rms",
    "rows_in_a_pass",
    "second_order_step",
    "suggest",
    "under",
    "usual_samples",
    "write_tensors",
]
