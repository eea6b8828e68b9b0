"""`rcdm.compress`."""

import math
from pathlib import Path
from typing import Any

import torch

from rcdm.base.devices import default_device, full_precision, out_of_memory
from rcdm.base.exceptions import BadInput
from rcdm.calibration.budget import Budget
from rcdm.calibration.trajectories import calibrate
from rcdm.compression.by_size import Compression
from rcdm.compression.layout import Layout
from rcdm.compression.result import Compressed
from rcdm.compression.timed import compress_for_time, networks_in
from rcdm.core.format import Format, Original
from rcdm.core.timed_format import TimedFormat
from rcdm.diagnosis.pairs import IDENTICAL
from rcdm.pipelines.loading.single_file import checkpoint_of
from rcdm.tasks.networks import format_named
from rcdm.tasks.subjects import Calls, programs_of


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


@torch.inference_mode(False)
@torch.no_grad()
@full_precision()
def compress(
    healthy: Any,
    calls: Calls = None,
    *,
    format: str | Format = "sdnq",
    bits: float | None = None,
    size: int | str | None = None,
    min_psnr: float | None = None,
    samples: int | None = None,
    memory: int | str | None = None,
    seed: int = 0,
    checkpoint: str | Path | None = None,
    device: torch.device | str | None = None,
) -> Compressed:
    """The network of a Model or a pipeline, as faithful as it can be in `bits` a parameter or in `size` bytes.

    With `min_psnr` it is as small as it can be at that PSNR. The healthy network is left as it is, and where it is.
    The work runs on `device`, which by default is the network's own or else a GPU. `checkpoint` is the single file that
    the network was loaded from, whose tensor names are then kept.
    """
    format, budget = format_named(format) if isinstance(format, str) else format, Budget.of(samples, size, memory)
    check_goal(format, bits, size, min_psnr)
    program, _, _ = programs_of(healthy, None, calls, (), 0, "fp32")
    assert program.module is not None
    # A tensor's device has the index that "cuda" alone leaves out.
    device = torch.empty(
        0, device=device or (default_device() if program.device.type == "cpu" else program.device)
    ).device
    with out_of_memory("memory, or the size of the samples"):
        if isinstance(format, TimedFormat):
            assert min_psnr is not None
            for network in networks_in(program.module).values():
                format.check(Original(network))
            return compress_for_time(calibrate(program, budget, device, seed), format, min_psnr)
        layout = Layout(
            program.module, format, lambda x: Path(checkpoint).expanduser() if checkpoint else checkpoint_of(x)
        )
        if min_psnr is not None:
            return Compression(calibrate(program, budget, device, seed), layout).to_psnr(min_psnr)
        allowed = layout.size_for(bits, budget.size)
        return Compression(calibrate(program, budget, device, seed), layout).to_size(allowed)
