"""What a feature metric keeps of the real data, and which part of it to compare a set of samples with.

Samples take the classes in turn, whatever their sizes in the real data. So both sides are weighted to one mix of
classes. Samples without a class are compared with the data as it is. A reference holds:

| Key | |
|---|---|
| `mean`, `triangle` | the mean of the features and the upper half of their covariance, under the mix |
| `mix`, `class_means` | each class's weight, and the mean of its features |
| `natural/mean`, `natural/triangle` | the unweighted moments, if they differ |
| `features`, `labels` | some real samples, for precision and recall |
| `sizes`, `distinct` | how many samples, and how many different ones, each class has (all the data, if it has none) |

Only the first two rows may be shared. A reference of format 1 has unweighted moments and `features`, and no more.
"""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from attrs import frozen
from torch import Tensor

from rcdm import Data, Reference
from rcdm.toolkit import RunningMoments, nest, under

NEIGHBOURHOOD = 1000
"""Precision and recall compare all pairs, so they use this many samples of each side."""

CROWD = 8
"""A statistic is shared only if it blends at least this many different samples."""

_HALF_WEIGHT = 32
"""A class of this size gets half the weight of a large one, as its few samples say less about it."""

_PRIVATE = ("features", "labels", "sizes", "distinct", "natural/mean", "natural/triangle")


def checksums(samples: Iterable[np.ndarray]) -> np.ndarray:
    return np.array([zlib.crc32(np.ascontiguousarray(sample).data) for sample in samples], np.int64)


class Draw:
    """A choice of `NEIGHBOURHOOD` rows from a stream, by weight. It follows their content, and never their order."""

    def __init__(self) -> None:
        self.features, self.labels = torch.empty(0), torch.empty(0, dtype=torch.int64)
        self._keys = torch.empty(0, dtype=torch.float64)
        self._copies: Counter[int] = Counter()

    def add(self, features: Tensor, labels: Tensor, sums: np.ndarray, weights: Tensor) -> None:
        # The smallest exponential variates, each divided by its weight, are a weighted sample (Efraimidis, 2006).
        uniform = torch.tensor(list(self._uniform(sums)), dtype=torch.float64)
        keys = torch.cat([self._keys, -uniform.log() / weights])
        kept = keys.argsort(stable=True)[:NEIGHBOURHOOD]
        self._keys = keys[kept]
        self.features, self.labels = torch.cat([self.features, features])[kept], torch.cat([self.labels, labels])[kept]

    def _uniform(self, sums: np.ndarray) -> Iterator[float]:
        """Copies of a sample get different numbers, or they would be chosen or left out all together."""
        golden = (5**0.5 - 1) / 2
        for checksum in sums.tolist():
            yield ((checksum + 0.5) / 2**32 + golden * self._copies[checksum]) % 1
            self._copies[checksum] += 1


def _upper(size: int) -> Tensor:
    return torch.ones(size, size, dtype=torch.bool).triu()


def pack(mean: Tensor, covariance: Tensor) -> Reference:
    return {"mean": mean, "triangle": covariance[_upper(len(mean))]}


def unpack(reference: Reference) -> tuple[Tensor, Tensor]:
    mean = reference["mean"]
    half = mean.new_zeros(len(mean), len(mean))
    half[_upper(len(mean))] = reference["triangle"]
    return mean, half + half.triu(1).T


def _class_mix(sizes: Tensor, distinct: Tensor) -> Tensor:
    """Large classes weigh the same, and smaller ones less."""
    mix = sizes.double() / (sizes + _HALF_WEIGHT)
    small = distinct < CROWD
    if distinct[small].sum() < CROWD and not small.all():
        mix[small] = 0  # so few could be told from the rest, by subtracting an average that leaves them out
    return mix / mix.sum()


def summarise(data: Data, features: Iterable[Tensor]) -> Reference:
    """The reference, from the features of all the data, in order."""
    labels, sums = torch.tensor(data.labels), checksums(data.samples)
    labelled = labels >= 0
    has_classes = int(labelled.sum()) > 1
    groups, count = (labels, len(data.space.classes)) if has_classes else (torch.zeros_like(labels), 1)
    different = torch.from_numpy(np.unique(groups.numpy() * 2**32 + sums) // 2**32)
    sizes, distinct = (torch.bincount(x[x >= 0], minlength=count) for x in (groups, different))
    mix = _class_mix(sizes, distinct)
    weights = torch.where(groups >= 0, (mix / sizes.clamp(min=1))[groups], 0)
    uneven = bool(weights.min() < weights.max())

    mixed, natural, draw, totals = RunningMoments(), RunningMoments(), Draw(), None
    for part in features:
        rows = slice(mixed.count, mixed.count + len(part))
        mixed.add(part, weights[rows])
        if uneven:
            natural.add(part)
        draw.add(part, labels[rows], sums[rows], weights[rows])
        totals = part.new_zeros(count, part.shape[1]) if totals is None else totals
        totals.index_add_(0, labels[rows][labelled[rows]].clamp(max=count - 1), part[labelled[rows]])

    reference = pack(mixed.mean, mixed.covariance) | {"features": draw.features, "sizes": sizes, "distinct": distinct}
    if has_classes and totals is not None:
        means = totals * (mix > 0)[:, None] / sizes.clamp(min=1)[:, None]
        reference |= {"mix": mix, "class_means": means, "labels": draw.labels}
    return reference | (nest("natural", pack(natural.mean, natural.covariance)) if uneven else {})


def blended(reference: Reference) -> int:
    """How many different samples are known to stand behind a full reference's moments."""
    if "distinct" not in reference:
        return len(reference["features"].unique(dim=0))
    return int(reference["distinct"][reference["mix"] > 0].sum() if "mix" in reference else reference["distinct"])


def without_samples(reference: Reference) -> Reference:
    """The part of a reference that gives no sample away."""
    if "features" not in reference:
        return reference
    if blended(reference) < CROWD:
        return {}
    shared = {key: x for key, x in reference.items() if key not in _PRIVATE}
    if "mix" in reference and reference["distinct"][reference["mix"] > 0].min() < CROWD:
        del shared["class_means"]  # all of them, as the overall mean would give away any that was left out
    return shared


@frozen(eq=False)
class Real:
    """The real side of one comparison. `features` is None if the reference holds no samples."""

    mean: Tensor
    covariance: Tensor
    features: Tensor | None
    weights: Tensor | None


def spread_over(mix: Tensor, labels: Tensor) -> Tensor:
    """A weight for each label, such that each class's labels together have its weight in `mix`."""
    return mix[labels] / torch.bincount(labels, minlength=len(mix))[labels]


def _moments_of(means: Tensor, mix: Tensor) -> tuple[Tensor, Tensor]:
    means, mix = means[mix > 0].double(), mix[mix > 0] / mix.sum()
    centred = means - mix @ means
    return mix @ means, (centred.T * mix) @ centred


def matching(reference: Reference, sampled: Tensor | None) -> Real:
    """The real side for samples of the classes that `sampled` marks, or for samples without classes."""
    features, labels = reference.get("features"), reference.get("labels")
    if sampled is None:
        mean, covariance = unpack(under("natural", reference) or reference)
        if labels is None:
            return Real(mean, covariance, features, None)
        sizes = torch.cat([(labels < 0).sum()[None], reference["sizes"]]).double()  # the unlabelled come first
        return Real(mean, covariance, features, spread_over(sizes, labels + 1))

    (mean, covariance), mix = unpack(reference), reference["mix"] * sampled
    if "class_means" in reference and not torch.equal(mix, reference["mix"]):
        # Some classes were not sampled. Keep the spread within classes, and take that between them from the rest.
        between_all = _moments_of(reference["class_means"], reference["mix"])[1]
        mean, between = _moments_of(reference["class_means"], mix)
        covariance = covariance - between_all + between
    if features is None or labels is None:
        return Real(mean, covariance, None, None)
    kept = (labels >= 0) & (mix[labels] > 0)
    return Real(mean, covariance, features[kept], spread_over(mix, labels[kept]))
