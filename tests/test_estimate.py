"""A dry run's estimate. The clock counts network rows, so that nothing here depends on the machine or its load."""

import re
import time

import pytest
from attrs import frozen
from helpers import ON_MIXTURE, query

import rcdm
from rcdm.runs.estimate import announce
from rcdm.runs.recipe import load_recipe
from rcdm.runs.runner import check

ROW = 0.002


@frozen(kw_only=True)
class Probing(rcdm.GuidanceController):
    """It calibrates at length, and does not declare it."""

    w: float = rcdm.option(1.0, search=(0.5, 2))

    def start(self, network, briefing):
        network(query(rcdm.testing.oracle(), count=4000))

    def control(self, network, query, state):
        return rcdm.Decision(rcdm.guide(network, query, self.w), self.w)


@pytest.fixture
def clock(monkeypatch, oracle):
    now, forward = [0.0], type(oracle.module).forward

    def ticking(self, x, *rest):
        now[0] += ROW * len(x)
        return forward(self, x, *rest)

    monkeypatch.setattr(type(oracle.module), "forward", ticking)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return now


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"tune": {"trials": 4, "samples": 100}}])
def test_the_estimate_counts_calibration_and_tuning_and_not_finished_work(more, clock, tmp_path, capsys):
    def estimated_and_taken(recipe):
        loaded = load_recipe(recipe)
        capsys.readouterr()
        announce(loaded, check(loaded, tmp_path / "out"), startup=0.0)
        estimate, started = int(re.search(r"about (\d+) s", capsys.readouterr().err)[1]), clock[0]
        rcdm.run(recipe, "out")
        return estimate, clock[0] - started

    recipe = (
        ON_MIXTURE | more | {"error": "fixed", "controller": Probing, "evaluate": {"samples": 500, "metrics": "psnr"}}
    )
    for seeds in ([0], [0, 1]):
        estimate, taken = estimated_and_taken(recipe | {"sweep": [{"seed": seeds}]})
        assert estimate == pytest.approx(taken, rel=0.1)
