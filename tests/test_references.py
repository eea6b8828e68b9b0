"""What a metric keeps of the real data: nothing that gives a sample away, and enough to compare like with like."""

from pathlib import Path

import numpy as np
import pytest
import torch
from attrs import frozen

import rcdm
from rcdm.base.cluster import cluster
from rcdm.registry import get_metric
from rcdm_plugins.metrics import features, real

PIXELS, TEXT = get_metric("pixels"), get_metric("text")
FORMAT_1 = Path(__file__).parent / "fixtures/format1"


def images(labels, seed=0, classes=4):
    """Class k is noise about the brightness 40 + 50·k."""
    labels = np.asarray(labels)
    pixels = 40 + 50 * labels[:, None, None, None] + np.random.default_rng(seed).normal(0, 8, (len(labels), 3, 3, 1))
    return rcdm.Data(rcdm.Space((1, 3, 3), map(str, range(classes))), pixels.round().astype(np.uint8), labels)


def sized(*sizes):
    return images(np.repeat(range(len(sizes)), sizes))


def unlabelled(samples):
    return rcdm.Data(rcdm.Space((1, *samples.shape[1:3])), samples, np.full(len(samples), -1))


def lines(*texts):
    space = rcdm.Space((max(map(len, texts)) + 1,), (), ("", *sorted(set("".join(texts)))), None)
    tokens = [
        [space.vocabulary.index(letter) for letter in text] + [0] * (space.shape[0] - len(text)) for text in texts
    ]
    return rcdm.Data(space, np.array(tokens, np.int32), np.full(len(texts), -1))


def scores(reference, made, metric=PIXELS, labels=None):
    scorer = metric.scorer(made.space, reference, torch.device("cpu"))
    batch = rcdm.Batch(made.samples, made.labels if labels is None else labels, made.samples)
    return scorer.score([scorer.measure(batch)])


def full(data, metric=PIXELS):
    return metric.reference(data, cluster())


def shared(data, metric=PIXELS):
    return metric.shareable(full(data, metric))


@pytest.mark.parametrize("sizes", [(900, 30, 30, 30), (600, 0, 100, 0), (500, 1, 0, 0), (200, 200, 200, 200)])
@pytest.mark.parametrize("count", [402, 4000])
def test_right_samples_score_well_whatever_the_classes_sizes(sizes, count):
    data, made = sized(*sizes), images(np.arange(count) % 4, seed=1)
    darker = rcdm.Data(made.space, made.samples - 10, made.labels)
    found = scores(full(data), made)
    assert found["fd_pixels"] < 0.002  # a mix that is off by one class in four costs 0.02 or more
    assert min(found["precision_pixels"], found["recall_pixels"]) > 0.75
    assert scores(full(data), darker)["fd_pixels"] == pytest.approx(9 * (10 / 255) ** 2, rel=0.2)
    assert scores(shared(data), made) == {"fd_pixels": found["fd_pixels"]}


def test_classes_that_were_not_sampled_are_left_out_of_the_real_side():
    data, made = sized(100, 100, 100, 100), images(np.arange(400) % 2, seed=1)
    assert scores(shared(data), made)["fd_pixels"] < 0.002
    assert scores(full(data), made)["recall_pixels"] > 0.75


def test_samples_without_classes_are_compared_with_the_data_as_it_is():
    reference, none = full(sized(900, 100)), np.full(1000, -1)
    assert scores(reference, images([0] * 900 + [1] * 100, seed=1), labels=none)["fd_pixels"] < 0.002
    assert scores(reference, images([0, 1] * 500, seed=1), labels=none)["fd_pixels"] > 0.02


def test_scores_survive_being_taken_in_blocks(monkeypatch):
    reference, made = full(sized(300, 30, 30, 30)), images(np.arange(1000) % 4, seed=1)
    whole = scores(reference, made)
    monkeypatch.setattr(features, "_NUMBERS_AT_ONCE", 9 * 120)
    assert scores(reference, made) == pytest.approx(whole)


@pytest.mark.slow
def test_the_classifier_learns_rare_classes_as_well_as_common_ones():
    random, labels = np.random.default_rng(0), np.repeat([0, 1], [2000, 10])
    pixels = random.integers(0, 200, (2010, 4, 4, 1)) + 40 * labels[:, None, None, None]
    data = rcdm.Data(rcdm.Space((1, 4, 4), "ab"), pixels.astype(np.uint8), labels)
    metric = get_metric("classifier", steps=80)
    rare = rcdm.Data(data.space, data.samples[-10:], labels[-10:])
    assert scores(full(data, metric), rare, metric)["accuracy"] >= 0.9


def test_weighted_moments_are_numpys():
    x, w = np.random.default_rng(0).normal(size=(50, 3)), np.arange(50.0)
    moments = rcdm.toolkit.RunningMoments()
    for rows in np.split(np.arange(50), 5):
        moments.add(torch.tensor(x[rows]), torch.tensor(w[rows]))
    assert np.allclose(moments.mean, np.average(x, 0, w))
    assert np.allclose(moments.covariance, np.cov(x.T, aweights=w))


def test_precision_and_recall_do_not_depend_on_the_order():
    samples = sized(700, 700, 700, 700).samples
    others, reference = images(np.repeat(range(4), 700), seed=1).samples, full(unlabelled(samples))
    assert scores(reference, unlabelled(samples))["recall_pixels"] == 1
    assert scores(reference, unlabelled(others)) == pytest.approx(scores(reference, unlabelled(others[::-1].copy())))


def test_copies_of_a_sample_are_drawn_in_proportion():
    draw, sums = real.Draw(), np.concatenate([np.full(3000, 12345), np.random.default_rng(0).integers(0, 2**32, 3000)])
    draw.add(torch.zeros(6000, 1), torch.arange(6000), sums, torch.ones(6000))
    assert 450 < (draw.labels < 3000).sum() < 550


def test_a_class_of_one_leaves_no_trace_in_what_is_shared():
    one, other = sized(100, 100, 1), sized(100, 100, 1)
    other.samples[-1] = 255
    first, second = shared(one), shared(other)
    assert first.keys() == second.keys() == {"mean", "triangle", "mix", "class_means"}
    assert all(torch.allclose(first[key], second[key], rtol=0, atol=1e-12) for key in first)


def test_the_means_of_small_classes_are_not_shared():
    assert shared(sized(100, 1, 6, 6)).keys() == {"mean", "triangle", "mix"}


def test_nothing_is_shared_of_a_few_samples_or_of_copies():
    assert shared(sized(3, 3)) == shared(unlabelled(sized(2).samples.repeat(100, 0))) == {}


def test_the_covariance_does_not_draw_a_sample_that_stands_alone():
    samples = sized(100).samples
    samples[:, 0, 0] = 0
    samples[7, 0, 0] = 255

    def likeness(reference):
        mean, covariance = real.unpack(reference)
        return np.abs(covariance[0, 1:].numpy() * 99 + mean[1:].numpy() - samples[7].flatten()[1:] / 255).max()

    assert likeness(full(unlabelled(samples))) < 1e-6
    assert likeness(shared(unlabelled(samples))) > 0.01


def test_fewer_samples_than_pixels_share_only_variances():
    data = unlabelled(np.random.default_rng(0).integers(0, 256, (20, 8, 8, 1), np.uint8))
    covariance = real.unpack(shared(data))[1]
    assert torch.equal(covariance, covariance.diag().diag())
    assert scores(shared(data), data) == pytest.approx({"fd_pixels_diagonal": 0}, abs=1e-9)


def test_a_line_leaves_no_word_or_trigram_of_its_own():
    usual = [f"the {a} {b}" for a in "abcdefgh" for b in "abcdefgh"]
    first, second = (lines(*usual, *[secret] * 20) for secret in ("the xyzzy", "the zyxxy"))
    ours, theirs = shared(first, TEXT), shared(second, TEXT)
    assert all(torch.equal(ours[key], theirs[key]) for key in ours | theirs)
    assert scores(ours, first, TEXT) == pytest.approx({"js_trigrams": 0, "common_words": 1 - 20 / 232}, abs=1e-9)
    assert scores(shared(lines(*usual), TEXT), lines(*usual), TEXT)["known_words"] == 1
    assert shared(lines("one secret", "another"), TEXT) == {}


@pytest.mark.parametrize("name", ["run", "blur", "text"])
def test_references_of_format_1_score_and_can_be_stripped(name):
    (file,) = (FORMAT_1 / name / "references").iterdir()
    with rcdm.toolkit.reading_tensors(file, "reference") as (header, reference):
        metric = get_metric(header["metric"])
        stripped = metric.shareable(reference)
    assert not stripped.keys() & {"features", "words"}
    assert metric.shareable(stripped).keys() == stripped.keys()
    if name == "run":
        (cell, *_) = (file.parents[1] / "cells").glob("*/samples.npz")
        made = unlabelled(np.load(cell)["images"])
        ours = made.samples.reshape(len(made), -1) / 255
        mean, covariance = real.unpack(reference)
        expected = rcdm.frechet_distance(mean, covariance, torch.tensor(ours.mean(0)), torch.tensor(np.cov(ours.T)))
        assert scores(reference, made)["fd_pixels"] == pytest.approx(expected, rel=1e-4)


def test_a_plugin_that_says_nothing_shares_only_a_few_numbers_and_still_ranks():
    @frozen(kw_only=True)
    class Theirs(rcdm.Metric):
        def scorer(self, space, reference, device):
            raise NotImplementedError

    assert Theirs().shareable({"mean": torch.ones(3)}).keys() == {"mean"}
    assert Theirs().shareable({"mean": torch.ones(3), "bank": torch.ones(4, 64)}) == {}
    assert [Theirs().judges(name) for name in ("fd_mine", "js_mine", "sharpness")] == ["distance", "distance", None]
