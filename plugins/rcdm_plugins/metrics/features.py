"""Scores in a feature space: the Fréchet distance, precision and recall, and class accuracy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

import numpy as np
import torch
from attrs import frozen
from torch import Tensor
from torch.nn import functional as F

from rcdm import (
    BadInput,
    Batch,
    Cluster,
    Data,
    Metric,
    Reference,
    RunningMoments,
    Scorer,
    Space,
    batches,
    frechet_distance,
    precision_recall,
    progress,
)

NEIGHBOURHOOD = 1000
"""Precision and recall compare all pairs, so they use this many samples of each side."""


@frozen
class Features:
    """A feature network. `embed` takes `(B, C, H, W)` in [0, 1]; `classify` takes its features to logits."""

    name: str
    embed: Callable[[Tensor], Tensor]
    classify: Callable[[Tensor], Tensor] | None = None
    distance: str | None = None
    chunk: int = 250


def _upper(size: int) -> Tensor:
    return torch.ones(size, size, dtype=torch.bool).triu()


def unit_images(stored: np.ndarray, space: Space, device: torch.device) -> Tensor:
    x = torch.tensor(stored, device=device)
    if not space.is_image:
        return x
    return (x.permute(0, 3, 1, 2) > 127).float() if space.vocabulary else x.permute(0, 3, 1, 2) / 255


@frozen(kw_only=True)
class FeatureMetric(Metric, ABC):
    """Write `features`, and `fit` if the feature network is made from the data."""

    def check(self, space: Space) -> None:
        if not space.is_image:
            raise BadInput(f"metric {self.name!r} scores images, and these samples are not images")

    def fit(self, data: Data, device: torch.device) -> Reference:
        return {}

    @abstractmethod
    def features(self, space: Space, fitted: Reference, device: torch.device) -> Features: ...

    def reference(self, data: Data, cluster: Cluster) -> Reference:
        if len(data) < 2:
            raise BadInput(f"metric {self.name!r} needs at least 2 real samples, got {len(data)}")
        fitted = cluster.on_main(lambda: self.fit(data, cluster.device))
        scorer = FeatureScorer(self.features(data.space, fitted, cluster.device), data.space, {}, cluster.device)
        moments = RunningMoments()
        with progress(f"Reference statistics ({self.name})", len(data)) as update:
            for part in cluster.map(lambda i: scorer.embed(data.samples[i.start : i.stop]), batches(len(data), 500)):
                moments.add(part)
                update(moments.count)
        some = scorer.embed(data.subset(NEIGHBOURHOOD).samples).half()
        triangle = moments.covariance[_upper(len(moments.mean))]  # half the size in a checkpoint
        return fitted | {"mean": moments.mean, "triangle": triangle, "features": some}

    def scorer(self, space: Space, reference: Reference, device: torch.device) -> Scorer:
        return FeatureScorer(self.features(space, reference, device), space, reference, device)


@frozen
class FeatureScorer(Scorer):
    network: Features
    space: Space
    reference: Reference
    device: torch.device

    @torch.no_grad()
    def embed(self, stored: np.ndarray) -> Tensor:
        chunks = unit_images(stored, self.space, self.device).split(self.network.chunk)
        return torch.cat([self.network.embed(chunk).float().cpu() for chunk in chunks])

    @torch.no_grad()
    def measure(self, batch: Batch) -> tuple[Tensor, int | None]:
        features, classify = self.embed(batch.samples), self.network.classify
        if classify is None or (batch.labels < 0).any():
            return features, None
        return features, int((classify(features.to(self.device)).argmax(1).cpu().numpy() == batch.labels).sum())

    def score(self, measurements: Iterable[tuple[Tensor, int | None]]) -> dict[str, float]:
        moments, first, hits, name = RunningMoments(), [], [], self.network.name
        for features, right in measurements:
            if moments.count < NEIGHBOURHOOD:
                first.append(features[: NEIGHBOURHOOD - moments.count])
            moments.add(features)
            hits += [] if right is None else [right]
        scores = {}
        if moments.count > 1:
            mean, half = self.reference["mean"], torch.zeros_like(moments.covariance)
            half[_upper(len(mean))] = self.reference["triangle"]
            real = mean, half + half.triu(1).T
            scores[self.network.distance or f"fd_{name}"] = frechet_distance(*real, moments.mean, moments.covariance)
            precision, recall = precision_recall(self.reference["features"], torch.cat(first))
            scores |= {f"precision_{name}": precision, f"recall_{name}": recall}
        return scores | ({"accuracy": sum(hits) / moments.count} if hits else {})


@frozen(kw_only=True)
class Pixels(FeatureMetric):
    """fd_pixels, precision and recall on images shrunk to 12×12. It needs no network, and sees no fine detail."""

    def check(self, space: Space) -> None:
        if space.is_text or (not space.is_image and np.prod(space.shape) > 4096):
            raise BadInput("metric 'pixels' scores images, or arrays of up to 4,096 numbers")

    def features(self, space: Space, fitted: Reference, device: torch.device) -> Features:
        size = tuple(min(12, side) for side in space.shape[1:])
        return Features("pixels", lambda x: (F.interpolate(x, size, mode="area") if space.is_image else x).flatten(1))
