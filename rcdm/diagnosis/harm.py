"""How much an error in one prediction moves the finished sample."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from rcdm.core.process.gaussian import GaussianProcess
from rcdm.diagnosis.probing import Observation

_BANDS = 16
_FLOOR = 0.4  # of the data's typical spread: no frequency is free of charge


class Harm:
    """A linear filter on errors. The squared norm of its result is about what the error costs in the finished sample.

    If the data were Gaussian, with spread s at some frequency, a deterministic sampler would carry x_t to the sample
    by the factor s / √(α²s² + σ²). So at high noise only the coarse part of an error matters, and it matters greatly.
    """

    def __init__(self, observations: Sequence[Observation]) -> None:
        times = sorted({0.0, *(seen.query.t for seen in observations)})
        self._next = {t: s for s, t in pairwise(times)}
        self._spectra: dict[torch.Size, Tensor] = {}
        process = observations[0].query.process
        if isinstance(process, GaussianProcess):
            for shape in {seen.healthy.shape[1:] for seen in observations}:
                alike = [seen for seen in observations if seen.healthy.shape[1:] == shape]
                last = min(seen.query.t for seen in alike)
                ends = [process.to_x0(o.healthy, o.query.x, last) for o in alike if o.query.t == last]
                self._spectra[shape] = _spectrum(torch.cat(ends))

    def __call__(self, error: Tensor, seen: Observation) -> Tensor:
        process, t = seen.query.process, seen.query.t
        if not isinstance(process, GaussianProcess):
            return error
        (alpha_t, sigma_t), (alpha_s, sigma_s) = process.scales(t), process.scales(self._next[t])
        step = (alpha_s - alpha_t * sigma_s / sigma_t) * abs(process.conversion(t, process.units, "x0")[0])
        spread = self._spectra[error.shape[1:]]
        carried = step * spread / (alpha_s**2 * spread**2 + sigma_s**2).sqrt()
        if not spread.ndim:
            return carried * error
        return torch.fft.ifft2(carried * torch.fft.fft2(error)).real


def _spectrum(samples: Tensor) -> Tensor:
    """The data's spread at each spatial frequency, averaged in rings. Packed latents have one spread for all."""
    centred = samples - samples.mean()
    typical = centred.square().mean().sqrt().clamp(min=1e-6)
    if samples.ndim < 4:
        return typical
    power = torch.fft.fft2(centred, norm="ortho").abs().square().flatten(0, -3).mean(0)
    down, across = (torch.fft.fftfreq(side, device=samples.device) for side in power.shape)
    rings = (down[:, None].hypot(across) * 2 * max(_BANDS, min(power.shape) // 2)).round().long()
    totals, counts = (torch.bincount(rings.flatten(), weights) for weights in (power.flatten(), None))
    return (totals / counts.clamp(min=1))[rings].sqrt() + _FLOOR * typical
