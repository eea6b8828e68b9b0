"""Closeness to the paired clean sample."""

from collections.abc import Iterable
from typing import ClassVar, Literal

import numpy as np
import torch
from attrs import frozen

from rcdm import BadInput, Batch, Metric, Reference, Scorer, Space
from rcdm.toolkit import decibels


@frozen(kw_only=True)
class PSNR(Metric):
    """psnr in dB against the same samples of the clean run, from the mean squared error of all. 100 is identical."""

    needs_data: ClassVar[bool] = False
    needs_clean: ClassVar[bool] = True

    def check(self, space: Space) -> None:
        if not space.is_image:
            raise BadInput("metric 'psnr' scores images, and these samples are not images")

    def judges(self, score: str) -> Literal["psnr"] | None:
        return "psnr" if score == "psnr" else None

    def scorer(self, space: Space, reference: Reference, device: torch.device) -> Scorer:
        return _Scorer()


class _Scorer(Scorer):
    def measure(self, batch: Batch) -> tuple[int, int]:
        differences = (ours.astype(np.int32) - clean for ours, clean in zip(batch.samples, batch.clean, strict=True))
        return sum(int(np.square(x).sum(dtype=np.int64)) for x in differences), batch.samples.size

    def score(self, measurements: Iterable[tuple[int, int]]) -> dict[str, float]:
        squares, count = map(sum, zip(*measurements, strict=True))
        return {"psnr": decibels(squares / count / 255**2)}
