import pytest
from attrs import frozen
from helpers import ON_MIXTURE

import rcdm
from rcdm.runs.recipe import load_recipe

RECIPE = ON_MIXTURE | {"error": {"name": "fixed", "delta": 0.3}, "tune": {"trials": 4, "samples": 8}}


@frozen(kw_only=True)
class Subtract(rcdm.GuidanceController):
    amount: float = rcdm.option(0.0, search=(-1, 1))

    @property
    def guides(self):
        return False

    def control(self, network, query, state):
        return rcdm.Decision(network(query) - self.amount)


@pytest.fixture
def generations(monkeypatch):
    """The controller, seed and faults of every generation that a run starts."""
    started, start = [], rcdm.Generation.__init__

    def noting(self, model, sampler, error, controller, seed, *rest):
        started.append((controller, seed, [fault.name for fault in error]))
        start(self, model, sampler, error, controller, seed, *rest)

    monkeypatch.setattr(rcdm.Generation, "__init__", noting)
    return started


@pytest.mark.slow
def test_tuning_finds_the_known_best_value():
    (cell,) = rcdm.run(RECIPE | {"controller": Subtract}, "out", ["tune.trials=20", "evaluate.metrics=psnr"])["cells"]
    assert cell["config"]["controller"]["amount"] == cell["tuning"]["chosen"]["amount"] == pytest.approx(0.3, abs=0.05)
    assert cell["tuning"]["trials"][0]["options"] == {"amount": 0}


@pytest.mark.slow
def test_each_controller_gets_the_same_trials_on_seeds_that_are_not_reported(generations):
    controllers = ["constant", "guidance-interval", "observer", {"name": "apg", "w": 2}]
    reported = [0, 1_000_000]
    cells = rcdm.run(RECIPE | {"sweep": [{"seed": reported, "controller": controllers}]}, "out")["cells"]
    trials = [
        controller.name for controller, seed, faults in generations if seed not in reported and faults == ["fixed"]
    ]
    assert sorted(trials) == ["apg"] * 4 + ["constant"] * 4 + ["guidance-interval"] * 4
    uncontrolled, constant, _, observer, apg = cells[:5]
    assert (uncontrolled["config"]["controller"]["w"], uncontrolled["labels"]["controller"]) == (0, "no control")
    assert constant["config"]["controller"]["w"] == constant["tuning"]["chosen"]["w"]
    assert "tuning" not in observer
    assert apg["config"]["controller"]["w"] == 2
    assert "w" not in apg["tuning"]["chosen"]
    assert [cell["config"]["controller"] for cell in cells[:5]] == [cell["config"]["controller"] for cell in cells[5:]]


def test_nested_guidance_is_searched_where_the_recipe_names_it():
    def searched(controller):
        return [found.name for found in load_recipe(RECIPE | {"controller": controller}).cells[-1].search]

    assert searched("observer") == []
    assert searched({"name": "observer", "guidance": "constant"}) == ["guidance.w"]
    assert searched({"name": "observer", "guidance": {"name": "cfg-rescale", "w": 1}}) == ["guidance.phi"]
    assert searched(Subtract(amount=0.5)) == []


@pytest.mark.slow
def test_a_stopped_search_resumes_and_ends_as_an_unbroken_one(generations, monkeypatch, capsys):
    recipe, batch = RECIPE | {"controller": Subtract, "tune": {"trials": 8, "samples": 8}}, rcdm.Generation.batch
    unbroken = rcdm.run(recipe, "unbroken")["cells"][0]
    whole = len(generations)

    def stopping(self, *arguments):
        if len(generations) == whole + 8:
            raise KeyboardInterrupt
        return batch(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(rcdm.Generation, "batch", stopping)
        rcdm.run(recipe, "out")
    for _ in range(2):
        resumed = rcdm.run(recipe, "out")["cells"][0]
        assert (resumed["tuning"], resumed["metrics"]) == (unbroken["tuning"], unbroken["metrics"])
        assert len(generations) == 2 * whole + 1
    assert "will be reused" in capsys.readouterr().err


def test_tuning_needs_a_score():
    with pytest.raises(rcdm.BadInput, match="no score to tune for"):
        rcdm.run(RECIPE, "out", ["evaluate.metrics=[]"])
