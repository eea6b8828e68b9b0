"""How much an error in one prediction moves the finished sample."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from rcdm.core.process.gaussian import GaussianProcess
from rcdm.core.query import Query

_BANDS = 16
_FLOOR = 0.4  # of the data's typical spread: no frequency is free of charge


class ErrorWeights:
    """A linear filter on errors. The squared norm of its result is about what the error costs in the finished sample.

    If the data were Gaussian, with spread s at some frequency, a deterministic sampler would carry x_t to the sample
    by the factor s / √(α²s² + σ²). So at high noise only the coarse part of an error matters, and it matters greatly.
    It is made from the queries of some runs, each with the healthy prediction.
    """

    def __init__(self, answered: Sequence[tuple[Query, Tensor]]) -> None:
        times = sorted({0.0, *(query.t for query, _ in answered)})
        self.next_time = {t: s for s, t in pairwise(times)}
        self._spectra: dict[torch.Size, Tensor] = {}
        process = answered[0][0].process
        if isinstance(process, GaussianProcess):
            for shape in {healthy.shape[1:] for _, healthy in answered}:
                alike = [(query, healthy) for query, healthy in answered if healthy.shape[1:] == shape]
                last = min(query.t for query, _ in alike)
                ends = [process.to_x0(healthy, query.x, last) for query, healthy in alike if query.t == last]
                self._spectra[shape] = _spectrum(torch.cat(ends).nan_to_num(0, 0, 0).cpu())

    def __call__(self, error: Tensor, query: Query, until: float | None = None) -> Tensor:
        """For an error that lasts `until` a later time, by default that of the next step."""
        if not isinstance(query.process, GaussianProcess):
            return error
        gains = self._gains(query, error.shape[1:], until).to(error.device)
        return torch.fft.ifft2(gains * torch.fft.fft2(error)).real if gains.ndim else gains * error

    def size(self, query: Query) -> float:
        """The RMS that the filter gives to white noise of unit size."""
        if not isinstance(query.process, GaussianProcess):
            return 1.0
        return float(self._gains(query, query.x.shape[1:]).square().mean().sqrt())

    def _gains(self, query: Query, shape: torch.Size, s: float | None = None) -> Tensor:
        process, t, spread = query.process, query.t, self._spectra[shape]
        assert isinstance(process, GaussianProcess)
        s = self.next_time.get(t, 0.0) if s is None else s
        (alpha_t, sigma_t), (alpha_s, sigma_s) = process.scales(t), process.scales(s)
        if not sigma_t:  # a last call on the finished sample
            return 0 * spread
        step = (alpha_s - alpha_t * sigma_s / sigma_t) * abs(process.conversion(t, process.units, "x0")[0])
        return step * spread / (alpha_s**2 * spread**2 + sigma_s**2).sqrt()


def _spectrum(samples: Tensor) -> Tensor:
    """The data's spread at each spatial frequency, averaged in rings. Packed latents have one spread for all."""
    centred = samples - samples.mean()
    typical = centred.square().mean().sqrt().clamp(min=1e-6)
    if samples.ndim < 4:
        return typical
    power = torch.fft.fft2(centred, norm="ortho").abs().square().flatten(0, -3).mean(0)
    down, across = (torch.fft.fftfreq(side) for side in power.shape)
    rings = (down[:, None].hypot(across) * 2 * max(_BANDS, min(power.shape) // 2)).round().long()
    totals, counts = (torch.bincount(rings.flatten(), weights) for weights in (power.flatten(), None))
    return (totals / counts.clamp(min=1))[rings].sqrt() + _FLOOR * typical
