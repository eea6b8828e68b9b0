"""The signature of a pipeline."""

from collections.abc import Sequence
from typing import Any

from rcdm.base.devices import full_precision, out_of_memory
from rcdm.base.exceptions import BadInput
from rcdm.core.signature import Signature
from rcdm.pipelines.calling.networks import network_names
from rcdm.pipelines.calling.program import program_of
from rcdm.pipelines.calling.requests import Arguments, named
from rcdm.sampling import recording

_UNBATCHED_PROBES = 8  # each takes a run of its own


@full_precision()
def record(pipeline: Any, *args: Any, calls: Sequence[Arguments] | None = None, **kwargs: Any) -> Signature:
    """The signature of a healthy pipeline.

    Give the arguments of one typical request, as to the pipeline itself, or of several as `calls`. With neither, the
    neutral prompts are used. rcdm supplies the seeds.
    """
    network_names(pipeline)
    if args or kwargs:
        if calls is not None:
            raise BadInput("give either `calls` or the arguments of one request, not both")
        calls = [named(pipeline, args, kwargs)]
    with out_of_memory("the height and the width of the requests"):
        program = program_of(pipeline, calls)
        probes = None if program.typical().batched else _UNBATCHED_PROBES
        return recording.record(program, probes, probes)
