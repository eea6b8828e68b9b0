"""All that the author of a format needs."""

from rcdm.core.assembly import PlainTensors, assembled
from rcdm.core.format import Format, Original, format_of, is_from
from rcdm.core.grids import Floats, Grid, Lattice, Quantised, best_ranges, nearest_level
from rcdm.core.packed import Packed
from rcdm.core.skeleton import skeleton
from rcdm.core.timed_format import CallArguments, Export, IntegerLayer, IntegerType, TimedFormat, TimedLayer
from rcdm.core.weight_files import read_safetensors, safetensors_header, safetensors_size, write_safetensors
from rcdm.core.weights import Layer, Unreadable, is_plain, layers_of, network_in

__all__ = [
    "CallArguments",
    "Export",
    "Floats",
    "Format",
    "Grid",
    "IntegerLayer",
    "IntegerType",
    "Lattice",
    "Layer",
    "Original",
    "Packed",
    "PlainTensors",
    "Quantised",
    "TimedFormat",
    "TimedLayer",
    "Unreadable",
    "assembled",
    "best_ranges",
    "format_of",
    "is_from",
    "is_plain",
    "layers_of",
    "nearest_level",
    "network_in",
    "read_safetensors",
    "safetensors_header",
    "safetensors_size",
    "skeleton",
    "write_safetensors",
]
