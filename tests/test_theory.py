import numpy as np
import pytest
from scipy import integrate, stats

from rcdm import theory

BETAS = np.linspace(1e-4, 0.02, 1000)


def test_accumulated_error_is_the_open_loop_drift_of_algorithm_2():
    x, alpha_bar = 0.0, np.cumprod(1 - BETAS)
    for beta, bar in zip(BETAS[::-1], alpha_bar[::-1], strict=True):
        x = (x - beta / np.sqrt(1 - bar) * 0.3) / np.sqrt(1 - beta)
    assert theory.accumulated_error(BETAS, 0.3) == pytest.approx(x)
    assert x < theory.leading_error(BETAS, 0.3) < 0


def test_moments_match_simulation():
    conditional, unconditional = np.random.default_rng(0).normal([[0.1 + 0.3], [-0.2 + 0.3]], 1, (2, 400_000))
    guided = 3 * conditional - 2 * unconditional
    assert theory.control_moments(2, 0.3, 0.1, -0.2) == pytest.approx((guided.mean(), guided.var()), rel=0.02)


@pytest.mark.parametrize("w", [0, 0.5, 5])
def test_overlaps_match_integration(w):
    d, variance = theory.control_moments(w, 3, 0.1, -0.2)
    x = np.linspace(-80, 80, 400_001)
    ideal, moved = stats.norm.pdf(x, 0, variance**0.5), stats.norm.pdf(x, d, variance**0.5)
    assert theory.overlap(w, 3, 0.1, -0.2) == pytest.approx(integrate.trapezoid(np.minimum(ideal, moved), x), abs=1e-6)
    assert theory.paper_overlap(w, 3, 0.1, -0.2) == pytest.approx(integrate.trapezoid(np.sqrt(ideal * moved), x))
    assert theory.paper_overlap(w, 3, 0.1, -0.2) > theory.overlap(w, 3, 0.1, -0.2)


@pytest.mark.parametrize("delta", [3, -3])
def test_overlap_grows_throughout_the_monotonic_range(delta):
    own = np.linspace(-theory.C, theory.C, 21)

    def grows(end):
        return (
            np.diff(theory.overlap(np.linspace(0, end, 400), delta, own[:, None, None], own[:, None])) > -1e-12
        ).all()

    assert grows(theory.monotonic_range(delta)[1])
    assert not grows(1.1 * theory.monotonic_range(delta)[1])
    assert theory.monotonic_range(0.3) is None


@pytest.mark.parametrize("w", [0, 0.5, 4])
def test_density_matches_simulation(w):
    first, second = np.random.default_rng(0).uniform(-0.55, 0.55, (2, 1_000_000))
    heights, edges = np.histogram((1 + w) * first - w * second + 0.3, 30, density=True)
    np.testing.assert_allclose(theory.offset_density((edges[1:] + edges[:-1]) / 2, w, 0.3), heights, atol=0.02)


def test_the_filter_gives_the_papers_weights():
    assert [theory.filter_weight(d) for d in (0.03, -0.3, 3)] == pytest.approx([5, 50, 500], rel=0.1)
    assert (theory.filter_weight(0), theory.filter_weight(0, base=2)) == (0, 2)
