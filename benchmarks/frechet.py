"""The Fréchet distance at FID's 2,048 dimensions."""

from collections.abc import Iterator
from unittest import mock

import numpy as np
import scipy.linalg
import torch
from measure import Row, measured
from pytorch_fid.fid_score import calculate_frechet_distance

import rcdm


def compare() -> Iterator[Row]:
    random, moments = np.random.default_rng(0), []
    for shift in (0.0, 0.1):
        features = np.maximum(random.normal(shift, 1, (4096, 2048)) * np.logspace(0, -1, 2048), 0)
        moments += [features.mean(0), np.cov(features.T)]
    root = scipy.linalg.sqrtm
    with mock.patch.object(scipy.linalg, "sqrtm", lambda a, disp: (root(a), 0)):  # newer SciPy refuses `disp`
        peer, theirs = measured(lambda: calculate_frechet_distance(*moments))
    cost, ours = measured(lambda: rcdm.frechet_distance(*map(torch.from_numpy, moments)))
    yield Row("Fréchet distance, against pytorch-fid", peer, cost, f"they differ by {abs(ours - theirs):.0e}")
