"""`rcdm.compress`."""

from pathlib import Path
from typing import Any

import torch

from rcdm.base.devices import full_precision, out_of_memory
from rcdm.calibration.budget import Budget
from rcdm.calibration.trajectories import calibrate
from rcdm.compression.by_size import Compression
from rcdm.compression.goal import check_goal
from rcdm.compression.layout import Layout
from rcdm.compression.result import Compressed
from rcdm.compression.timed import compress_for_time, networks_in
from rcdm.core.format import Format, Original
from rcdm.core.timed_format import TimedFormat
from rcdm.estimates.placement import work_device
from rcdm.pipelines.loading.single_file import checkpoint_of
from rcdm.tasks.estimating import arranged_to_compress, file_size
from rcdm.tasks.networks import format_named
from rcdm.tasks.subjects import Calls, programs_of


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

    With `min_psnr` it is as small as it can be at that PSNR or, in a timed format such as "onnx", as quick. The healthy
    network is left as it is, and where it is. The work runs on `device`, which by default is the network's own unless
    that is the CPU and there is a GPU. `checkpoint` is the single file that the network was loaded from, whose tensor
    names are then kept.
    """
    format, budget = format_named(format) if isinstance(format, str) else format, Budget.of(samples, size, memory)
    check_goal(format, bits, size, min_psnr)
    program, _, _ = programs_of(healthy, None, calls, (), 0, "fp32")
    assert program.module is not None
    device, layout = work_device(program.device, device), None
    if isinstance(format, TimedFormat):
        for network in networks_in(program.module).values():
            format.check(Original(network))
    else:
        layout = Layout(
            program.module, format, lambda x: Path(checkpoint).expanduser() if checkpoint else checkpoint_of(x)
        )
    allowed = file_size(layout, bits, budget, min_psnr)
    with out_of_memory("memory, or the size of the samples"):
        program, budget = arranged_to_compress(healthy, program, device, budget, layout, allowed)
        calibration = calibrate(program, budget, device, seed)
        if layout is None:
            assert isinstance(format, TimedFormat) and min_psnr is not None
            return compress_for_time(calibration, format, min_psnr)
        compression = Compression(calibration, layout)
        return compression.to_size(allowed) if min_psnr is None else compression.to_psnr(min_psnr)
