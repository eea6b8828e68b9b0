"""Scores for lines of text."""

import zlib
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from attrs import frozen
from scipy.spatial.distance import jensenshannon

from rcdm import BadInput, Batch, Cluster, Data, Metric, Reference, Scorer, Space, batches

_BUCKETS = 2**16


def _hashes(pieces: Iterable[str]) -> np.ndarray:
    return np.array([zlib.crc32(piece.encode()) for piece in pieces], np.int64)


def _trigrams(lines: Sequence[str]) -> np.ndarray:
    """Counts of hashed trigrams, with a line's two ends marked, so that lengths count too."""
    marked = (f"\n\n{line}\n" for line in lines)
    grams = _hashes(line[i : i + 3] for line in marked for i in range(len(line) - 2))
    return np.bincount(grams % _BUCKETS, minlength=_BUCKETS)


def _words(lines: Sequence[str]) -> np.ndarray:
    return _hashes(word for line in lines for word in line.split())


@frozen(kw_only=True)
class Text(Metric):
    """js_trigrams, the Jensen–Shannon divergence of character trigrams in bits, and the share of known_words."""

    def check(self, space: Space) -> None:
        if not space.is_text:
            raise BadInput("metric 'text' scores text, and these samples are not text")

    def reference(self, data: Data, cluster: Cluster) -> Reference:
        trigrams, words = np.zeros(_BUCKETS, np.int64), np.zeros(0, np.int64)
        for part in batches(len(data), 50_000):
            lines = data.space.lines(data.samples[part.start : part.stop])
            trigrams, words = trigrams + _trigrams(lines), np.union1d(words, _words(lines))
        return {"trigrams": torch.from_numpy(trigrams), "words": torch.from_numpy(words)}

    def scorer(self, space: Space, reference: Reference, device: torch.device) -> Scorer:
        return _Scorer(space, reference["trigrams"].numpy(), reference["words"].numpy())


@frozen
class _Scorer(Scorer):
    space: Space
    trigrams: np.ndarray
    words: np.ndarray

    def measure(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        lines = self.space.lines(batch.samples)
        return _trigrams(lines), np.isin(_words(lines), self.words)

    def score(self, measurements: Iterable[tuple[np.ndarray, np.ndarray]]) -> dict[str, float]:
        trigrams, known, words = np.zeros(_BUCKETS, np.int64), 0, 0
        for counts, found in measurements:
            trigrams, known, words = trigrams + counts, known + int(found.sum()), words + len(found)
        divergence = float(jensenshannon(trigrams, self.trigrams, base=2) ** 2)
        return {"js_trigrams": divergence, "known_words": known / max(words, 1)}
