import importlib.util
import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from attrs import evolve
from helpers import ROOT, control, fault, final
from scipy import ndimage, stats
from torch import nn

import rcdm
from rcdm import BINARY, Data, Noise, Space, instant, testing
from rcdm.registry import get_predictor, get_process, get_sampler

IMAGES, PIXELS, TEXT = testing.SPACES
PROCESSES = [
    *(
        (get_process("gaussian", schedule=s), IMAGES)
        for s in ("linear", "cosine", "variance-exploding", "rectified-flow")
    ),
    (get_process("blur"), IMAGES),
    (get_process("blur", noise=0), IMAGES),
    (get_process("mask"), TEXT),
    (get_process("replace"), TEXT),
    (get_process("delete"), TEXT),
]


@pytest.mark.parametrize("sigma", [0, 0.6, 1])
@pytest.mark.parametrize(("process", "space"), PROCESSES, ids=lambda x: getattr(x, "label", ""))
def test_marginal_identity(process, space, sigma):
    """With the true x0, correcting a draw of p(x_t | x0) gives a draw of p(x_s | x0)."""
    process, noise = process.on(space), Noise.seeded(0, 4000)
    one = torch.tensor([1, 2, 1, 1, 3, 2, 0, 0]) if space.is_text else Noise.seeded(1, 1).uniform(space.shape)[0]
    x0 = one.expand(4000, *space.shape)
    x_t = process.forward(x0, process.draw(x0, noise.fork("t")), instant(0.7))
    corrected = process.correct(process.solved(x0, x_t, 0.7, noise), x_t, 0.7, 0.3, sigma, noise)
    direct = process.forward(x0, process.draw(x0, noise.fork("s")), instant(0.3))
    if space.is_text:
        for part in (slice(0, 2), slice(2, 4), slice(4, 6)):
            counts = [Counter(map(tuple, x[:, part].tolist())) for x in (corrected, direct)]
            common = [key for key, count in (counts[0] + counts[1]).items() if count > 10]
            assert stats.chi2_contingency([[c[key] for key in common] for c in counts]).pvalue > 1e-4
    else:
        a, b = (
            (x - direct.mean(0)).flatten()[::7] + 1e-4 * noise.normal((64,)).flatten()[::7] for x in (corrected, direct)
        )
        assert stats.ks_2samp(a, b).pvalue > 1e-4


LINES = {"mask": [(1, 1, 2), (2, 3, 3), (1, 3, 2)], "delete": [(1, 2, 0, 0), (2, 1, 1, 0), (3, 0, 0, 0)]}
SHARES = torch.tensor([0.5, 0.3, 0.2])


class Exact(nn.Module):
    """The exact posterior, by enumeration, as the output of an ideal network."""

    def __init__(self, process, lines):
        super().__init__()
        self.process, self.lines = process, torch.tensor(lines)

    def forward(self, inputs, t, y):
        unique, rows = inputs.argmax(1).unique(dim=0, return_inverse=True)
        t, name = float(t[0]), self.process.name
        wanted = torch.stack([self.gaps(x, t) if name == "delete" else self.marginals(x, t) for x in unique])
        logits = wanted.clamp(min=1e-12).log()
        return (logits - self.process.logits(torch.zeros_like(logits), unique, instant(t)))[rows]

    def marginals(self, x, t):
        same = self.lines == x
        likelihood = torch.where(x == 4, 1.0, same.float()) if self.process.name == "mask" else same * (1 - t) + t / 4
        return torch.einsum(
            "n,nlv->vl", SHARES * (likelihood.prod(1) + 1e-9), nn.functional.one_hot(self.lines, 4).float()
        )

    def gaps(self, x, t):
        counts, total = torch.zeros(4, 4), 1e-12
        for line, share in zip(self.lines.tolist(), SHARES, strict=True):
            line = [token for token in line if token]
            for kept in itertools.product((0, 1), repeat=len(line)):
                if list(itertools.compress(line, kept)) == [token for token in x.tolist() if token]:
                    weight = share * t ** (len(line) - sum(kept))  # (1 − t)^kept is common to all
                    total += weight
                    for place, token in enumerate(line):
                        counts[token, sum(kept[:place])] += weight * (1 - kept[place])
        return counts / total


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mask", "replace", "delete"])
def test_an_exact_posterior_reproduces_the_data(name):
    lines = LINES.get(name, LINES["mask"])
    process = get_process(name).on(Space((len(lines[0]),), (), ("", "a", "b", "c"), None))
    x = final(rcdm.Model(Exact(process, lines), process), 3000, sampler=get_sampler("udm", steps=100))
    counts = Counter(map(tuple, x.tolist()))
    assert [counts[line] / 3000 for line in lines] == pytest.approx(SHARES.tolist(), abs=0.035)


def test_delete_restores_a_line_that_is_certain_even_in_few_steps():
    process = get_process("delete").on(Space((4,), (), ("", "a", "b", "c"), None))
    x = final(rcdm.Model(Exact(process, [(1, 2, 3, 0)] * 3), process), 200, sampler=get_sampler("udm", steps=3))
    assert x.unique(dim=0).tolist() == [[1, 2, 3, 0]]


@pytest.mark.parametrize(("truncate", "strays"), [(True, 0), (False, 0.17)])
def test_delete_keeps_the_means_of_what_is_likely(truncate, strays):
    process, means = get_process("delete", truncate=truncate).on(TEXT), torch.full((4000, 4, 8), 1e-9)
    means[:, 1, 0], means[:, 2, 0], means[:, 3, 0], means[:, 3, 1] = 1.2, 0.4, 0.07, 0.1
    x_t = torch.tensor([[2, 0, 0, 0, 0, 0, 0, 0]]).expand(4000, -1)
    x0 = process.estimate(means.log(), x_t, 0.5, Noise.seeded(0, 4000)).x0
    assert [(x0 == token).sum() / 4000 for token in (1, 2, 3)] == pytest.approx([1.2, 1.4, strays], abs=0.025)


def test_blur_is_gaussian_and_reuses_by_the_difference_rule():
    process, noise = get_process("blur", noise=0).on(Space((1, 16, 16))), Noise.seeded(0, 2)
    x0, x_t = noise.uniform((1, 16, 16)), noise.normal((1, 16, 16))

    def blurred(t):
        return process.forward(x0, 0 * x0, instant(t))

    np.testing.assert_allclose(blurred(1.0), ndimage.gaussian_filter(x0, (0, 0, 8, 8), truncate=8), atol=1e-4)
    x_s = process.correct(process.solved(x0, x_t, 0.8, noise), x_t, 0.8, 0.5, 0, noise)
    torch.testing.assert_close(x_s, x_t - blurred(0.8) + blurred(0.5))


def test_replace_always_changes_to_another_token_and_delete_shortens():
    x0 = torch.tensor([[1, 2, 3, 1, 2, 3, 1, 0]]).expand(2000, -1)
    replace, delete = (get_process(name).on(TEXT) for name in ("replace", "delete"))
    eps = replace.draw(x0, Noise.seeded(0, 2000))
    assert torch.equal(replace.forward(x0, eps, instant(0.8)) != x0, eps[:, 0] < 0.6)
    lengths = (delete.forward(x0, delete.draw(x0, Noise.seeded(0, 2000)), instant(0.4)) != 0).sum(1)
    assert lengths.float().mean() == pytest.approx(7 * 0.6, abs=0.1)


def halves(space):
    """Class a is white on top, and class b is white below."""
    images = np.zeros((64, 8, 8, 1), np.uint8)
    images[0::2, :4] = images[1::2, 4:] = 255
    return Data(space, images, np.arange(64) % 2)


def trained(process, space, steps=150):
    options = rcdm.Train(steps=steps, batch_size=32, lr=0.01, precision="fp32")
    return rcdm.train(halves(space), get_predictor("unet", widths=[16, 16]), process, options)


def learned(made):
    return np.abs(made.samples.astype(int) - halves(IMAGES).samples[: len(made.samples)]).mean() < 30


@pytest.mark.slow
@pytest.mark.parametrize(("name", "space"), [("blur", IMAGES), ("mask", PIXELS)])
def test_calibrated_cancels_a_bias_on_other_processes(name, space):
    model, error = trained(get_process(name), space), fault("fixed", delta=30 if space.vocabulary else 0.5)
    clean = rcdm.sample(model, 16)
    assert learned(clean)
    assert learned(rcdm.sample(model, 16, controller=control("constant", w=0.5)))
    for controller, restored in (("constant", False), ("calibrated", True)):
        made = rcdm.sample(model, 16, error=error, controller=control(controller))
        assert (np.abs(made.samples.astype(int) - clean.samples).mean() < 0.5) == restored


@pytest.mark.parametrize("likelihood", ["gaussian", "laplace"])
def test_the_spread_is_the_maximum_likelihood_scale_and_is_drawn_from(likelihood):
    process, noise = get_process("gaussian", likelihood=likelihood).on(IMAGES), Noise.seeded(0, 500)
    law = {"gaussian": stats.norm, "laplace": stats.laplace}[likelihood]
    errors = torch.tensor(law.rvs(0, 0.2, (500, 1, 8, 8), random_state=0)).float()
    process = evolve(process, fitted=process.fit(errors, {0.5: 0 * errors}))
    drawn = process.scatter(rcdm.Estimate(0 * errors, None), errors, 0.5, noise).x0
    assert stats.kstest(drawn.flatten(), law(0, 0.2).cdf).pvalue > 1e-3
    loss = process.loss(errors, 0 * errors, 0 * errors, errors, instant(0.5))
    assert loss == pytest.approx(0.04 if likelihood == "gaussian" else 0.2, rel=0.03)


@pytest.mark.slow
def test_the_variance_option_changes_the_samples():
    model = trained(get_process("gaussian"), IMAGES, steps=5)
    assert not torch.equal(*(final(model, 2, sampler=get_sampler("udm", variance=v)) for v in (False, True)))


@pytest.mark.slow
def test_a_process_needs_only_its_forward_map():
    spec = importlib.util.spec_from_file_location("own_process", ROOT / "examples/own_process.py")
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    testing.check(example.Fade())
    assert learned(rcdm.sample(trained(example.Fade(), IMAGES), 16))

    class OneWay(rcdm.ContinuousProcess):
        forward = example.Fade.forward

    model = trained(OneWay(), IMAGES)
    assert learned(rcdm.sample(model, 16))
    with pytest.raises(rcdm.BadInput, match="needs an inverse"):
        rcdm.sample(model, 1, sampler=get_sampler("udm", correction="reuse"))
    assert example.main(halves(IMAGES), steps=2).samples.shape == (100, 8, 8, 1)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (["process=mask"], "needs tokens"),
        (["data.binarize=true"], "needs real-valued data"),
        (["data.binarize=true", "process=delete"], "needs text"),
        (["process=blur", "sampler.name=ddim"], "derived for Gaussian noise"),
        (["process=blur", "controller=observer"], "relies on Gaussian noise"),
        (["data.binarize=true", "process=mask", "error=input-offset"], "inputs are tokens"),
        (["data.binarize=true", "process=mask", "controller=apg"], "predicts logits"),
        (["train.label_dropout=0", "controller=rcdm"], "no unconditional branch"),
    ],
)
def test_a_pair_with_no_meaning_is_refused_before_any_work(tiny, tmp_path, settings, reason):
    with pytest.raises(rcdm.BadInput, match=reason):
        rcdm.run(tiny, "out", settings)
    assert not (tmp_path / "out").exists()


def test_binary_tokens_round_trip():
    space = Space((1, 8, 8), (), BINARY)
    assert np.array_equal(space.decode(space.encode(halves(space).samples)), halves(space).samples)
