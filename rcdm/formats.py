"""All that the author of a format needs."""

from rcdm.core.format import Format, Original
from rcdm.core.grids import Floats, Grid, Lattice, Quantised, best_ranges, nearest_level
from rcdm.core.skeleton import skeleton
from rcdm.core.weights import Layer, Unreadable, is_plain, layers_of, network_in

__all__ = [
    "Floats",
    "Format",
    "Grid",
    "Lattice",
    "Layer",
    "Original",
    "Quantised",
    "Unreadable",
    "best_ranges",
    "is_plain",
    "layers_of",
    "nearest_level",
    "network_in",
    "skeleton",
]
