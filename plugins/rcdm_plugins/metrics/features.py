"""Scores in a feature space: the Fréchet distance, precision and recall, and class accuracy."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np
import torch
from attrs import frozen
from torch import Tensor
from torch.nn import functional as F

from rcdm import BadInput, Batch, Cluster, Data, Metric, Reference, Scorer, Space, batches, frechet_distance
from rcdm.toolkit import RunningMoments, precision_recall, progress
from rcdm_plugins.metrics import real

_NUMBERS_AT_ONCE = 2**24
"""Images and features are worked on in pieces of about this many numbers, however large or many they are."""


@frozen
class Features:
    """A feature network. `embed` takes `(B, C, H, W)` in [0, 1]; `classify` takes its features to logits."""

    name: str
    embed: Callable[[Tensor], Tensor]
    classify: Callable[[Tensor], Tensor] | None = None
    distance: str | None = None
    chunk: int = 250


def at_once(space: Space) -> int:
    """How many samples to hold as floats at one time."""
    return max(1, _NUMBERS_AT_ONCE // math.prod(space.shape))


def unit_images(stored: np.ndarray, space: Space, device: torch.device) -> Tensor:
    x = torch.tensor(stored, device=device)
    if not space.is_image:
        return x.float()
    return (x.permute(0, 3, 1, 2) > 127).float() if space.vocabulary else x.permute(0, 3, 1, 2) / 255


def pooled(x: Tensor, height: int, width: int) -> Tensor:
    """Adaptive average pooling, as two matrix products: MPS can pool only by whole factors."""
    if x.shape[2:] == (height, width):
        return x
    rows, columns = (
        F.adaptive_avg_pool1d(torch.eye(old), new).to(x) for old, new in zip(x.shape[2:], (height, width), strict=True)
    )
    return rows.T @ (x @ columns)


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

        def embedded() -> Iterator[Tensor]:
            parts = batches(len(data), 500)
            with progress(f"Reference statistics ({self.name})", len(data)) as update:
                made = cluster.map(lambda rows: scorer.embed(data.samples[rows.start : rows.stop]), parts)
                for rows, features in zip(parts, made, strict=True):
                    yield features
                    update(rows.stop)

        return fitted | real.summarise(data, embedded())

    def shareable(self, reference: Reference) -> Reference:
        return real.without_samples(reference)

    def judges(self, score: str) -> Literal["distance", "higher"] | None:
        if score == "accuracy" or score.startswith(("precision_", "recall_")):
            return "higher"
        return "distance" if score == "fid" or score.startswith("fd_") else None

    def scorer(self, space: Space, reference: Reference, device: torch.device) -> Scorer:
        return FeatureScorer(self.features(space, reference, device), space, reference, device)


class Measured(NamedTuple):
    """A row for each sample. `guesses` are the classes that the network sees, or −1 if it has none."""

    features: Tensor
    labels: Tensor
    guesses: Tensor
    checksums: Tensor


def _blocks(measurements: Iterable[Measured]) -> Iterator[Measured]:
    """The same rows in large blocks, whose bounds do not depend on the batches."""
    waiting: list[Measured] = []
    count = 0
    for part in measurements:
        waiting.append(part)
        count += len(part.labels)
        while count >= (size := _NUMBERS_AT_ONCE // part.features.shape[1]):
            joined = list(map(torch.cat, zip(*waiting, strict=True)))
            yield Measured(*(x[:size] for x in joined))
            waiting, count = [Measured(*(x[size:] for x in joined))], count - size
    if count:
        yield Measured(*map(torch.cat, zip(*waiting, strict=True)))


@frozen
class FeatureScorer(Scorer):
    network: Features
    space: Space
    reference: Reference
    device: torch.device

    @torch.no_grad()
    def embed(self, stored: np.ndarray) -> Tensor:
        parts = batches(len(stored), min(self.network.chunk, at_once(self.space)))
        images = (unit_images(stored[rows.start : rows.stop], self.space, self.device) for rows in parts)
        return torch.cat([self.network.embed(x).float().cpu() for x in images])

    @torch.no_grad()
    def measure(self, batch: Batch) -> Measured:
        features, labels = self.embed(batch.samples), torch.tensor(batch.labels).long()
        classify = self.network.classify
        guesses = classify(features.to(self.device)).argmax(1).cpu() if classify else torch.full_like(labels, -1)
        return Measured(features, labels, guesses, torch.from_numpy(real.checksums(batch.samples)))

    def score(self, measurements: Iterable[Measured]) -> dict[str, float]:
        return self._scores(measurements, neighbours=True)

    def score_only(self, name: str, measurements: Iterable[Measured]) -> float:
        return self._scores(measurements, name.startswith(("precision_", "recall_"))).get(name, math.nan)

    def _scores(self, measurements: Iterable[Measured], neighbours: bool) -> dict[str, float]:
        mix, name = self.reference.get("mix"), self.network.name
        moments, draw, hits, judged = RunningMoments(), real.Draw(), 0, 0
        sampled: Tensor | None = None
        for block in _blocks(measurements):
            weights = torch.ones(len(block.labels), dtype=torch.float64)
            if mix is not None and (block.labels >= 0).all():
                block = Measured(*(x[mix[block.labels] > 0] for x in block))  # the others have nothing to be like
                present = torch.bincount(block.labels, minlength=len(mix)) > 0
                sampled = present if sampled is None else sampled | present
                weights = real.spread_over(mix, block.labels) * len(block.labels) / present.sum()
            moments.add(block.features, weights)
            if neighbours:
                draw.add(block.features, block.labels, block.checksums.numpy(), weights)
            known = (block.labels >= 0) & (block.guesses >= 0)
            hits, judged = hits + int((block.guesses == block.labels)[known].sum()), judged + int(known.sum())

        scores: dict[str, float] = {}
        if moments.count > 1:
            side = real.matching(self.reference, sampled)
            scores |= self._distance(side, moments)
            if neighbours and side.features is not None and len(side.features) > 1:
                theirs = torch.ones(len(side.features)) if side.weights is None else side.weights
                ours = torch.ones(len(draw.labels))
                if mix is not None and sampled is not None:
                    ours = real.spread_over(mix, draw.labels)
                precision, recall = precision_recall(side.features, draw.features, weights=(theirs, ours))
                scores |= {f"precision_{name}": precision, f"recall_{name}": recall}
        return scores | ({"accuracy": hits / judged} if judged else {})

    def _distance(self, side: real.Real, moments: RunningMoments) -> dict[str, float]:
        name, theirs, ours = self.network.distance or f"fd_{self.network.name}", side.covariance, moments.covariance
        if "diagonal" in self.reference:
            name, theirs, ours = f"fd_{self.network.name}_diagonal", theirs.diag().diag(), ours.diag().diag()
        return {name: frechet_distance(side.mean, theirs, moments.mean, ours)}
