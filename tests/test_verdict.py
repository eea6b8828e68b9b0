"""The verdict and its intervals, on made-up scores whose right reading is known."""

import itertools
import shutil

import numpy as np
import pytest
from helpers import ON_MIXTURE

import rcdm
from rcdm.report.comparison import cases_of
from rcdm.report.verdict import verdict


def cell(fault, controller, distance, clean=1.0, calls=1, seed=0, training=0, effects=(), healthy=None):
    def run(value, effects=()):
        return {
            "status": "ok" if value else "diverged",
            "metrics": {"d": value} if value else {},
            "influence": {"d": list(effects)},
            "samples": "absent.npz",
        }

    return {
        "config": {
            "seed": seed,
            "train": {"seed": training},
            "error": {"name": fault},
            "controller": {"name": controller},
            "evaluate": {"clean": {"name": "off"}, "samples": 100},
        },
        "labels": {"error": fault, "controller": controller, "train": f"seed={training}"},
        "faulty": fault != "none",
        "judgements": {"d": "distance"},
        "diverged": 0 if distance else 1,
        "knows": [],
        "evaluations_per_sample": calls,
        "trace": {"t": [1.0], "w": [0.0]},
        "clean": run(clean),
        **run(distance, effects),
        **({"unfaulted": run(healthy)} if healthy else {}),
    }


def table(**faults):
    return [cell(fault, name, value) for fault, scores in faults.items() for name, value in scores.items()]


def headline(cells):
    return verdict(cases_of(cells))[0]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (table(f={"off": 11, "a": 3.5, "b": 6}), "Use a: it recovered 75% of the damage."),
        (table(f={"off": 11, "a": 15, "b": 11}), "No controller helped."),
        (table(f={"off": 1.01, "a": 1.0, "b": 0.5}), "The fault did no measurable damage."),
        (table(f={"off": 0.7, "a": 1.0}), "The fault did no measurable damage."),
        (
            table(f={"off": 11, "a": 1.9}, g={"off": 5, "a": 5}, h={"off": 5, "a": 6}),
            "Use a: it recovered 91% of the damage in 1 of 3 cases.",
        ),
        (
            table(f={"off": 11, "a": 1.9}, g={"off": 1, "a": 1}, h={"off": 1, "a": 1.2}),
            "Use a: it recovered 91% of the damage.",
        ),
        (table(f={"off": 11, "a": 2, "b": 2.02}), "Use a (a tie with b): it recovered 90% of the damage."),
        (table(f={"off": None, "a": 2}), "Use a: it left the distance to real data at 2.00 times the clean one."),
        (table(f={"off": None, "a": None}), "No controller can be recommended."),
        (table(f={"a": 2}), "Only one controller was tried: a."),
        (table(none={"off": 1, "a": 2}), "No fault was injected."),
    ],
)
def test_the_headline(cells, expected):
    assert headline(cells) == expected


def test_the_order_of_the_cells_never_changes_the_verdict():
    random = np.random.default_rng(0)
    for _ in range(40):
        pairs = itertools.product("fg", ["off", "a", "b", "c"])
        cells = [cell(*pair, random.choice([1, 1.03, 2, 2.06, 5]), calls=random.choice([1, 2])) for pair in pairs]
        assert len({verdict(cases_of(list(random.permutation(cells)))) for _ in range(4)}) == 1


def test_of_equals_the_cheaper_is_named_first():
    cells = [cell("f", "off", 11), cell("f", "a", 2, calls=2), cell("f", "b", 2.02)]
    assert headline(cells).startswith("Use b (a tie with a)")


def test_ordinary_guidance_is_not_recovery():
    def share(**guided):
        (case,) = cases_of([cell("f", "off", 1.5), cell("f", "guided", **guided)])
        return case.recovered(case.entries[1]).value

    assert share(distance=0.7, healthy=0.2) == pytest.approx(0)  # all of the damage is still there
    assert share(distance=0.7, healthy=0.45) == pytest.approx(0.5)
    assert share(distance=1.4, healthy=1.4) == pytest.approx(0.2)  # harming a healthy network earns nothing
    assert share(distance=0.7) == 1


@pytest.mark.slow
@pytest.mark.parametrize("controller", [{"w": 2}, {"name": "autoguidance", "dropout": 0.3}])
def test_a_guiding_controller_is_also_run_without_the_fault(controller):
    recipe = ON_MIXTURE | {"controller": controller, "sweep": [{"error": ["none", "fixed"]}]}
    healthy, faulty = rcdm.run(recipe, "out")["cells"]
    assert faulty["unfaulted"]["metrics"] == healthy["metrics"] != faulty["clean"]["metrics"]


def measured(name, blocks, **more):
    """A cell whose score is the mean of its blocks."""
    return cell("f", name, blocks.mean(), effects=blocks / blocks.mean() - 1, **more)


@pytest.mark.slow
@pytest.mark.parametrize(("seeds", "trainings", "between"), [(1, 1, 0), (3, 1, 0), (2, 8, 0.5)])
def test_intervals_cover_the_true_difference(seeds, trainings, between):
    random, covered, gap = np.random.default_rng(0), 0, 0.3
    for _ in range(200):
        luck, cells = 2 * random.normal(size=(seeds, 20)), []
        for name, training in itertools.product("ab", range(trainings)):
            level = 20 + gap * (name == "b") + between * random.normal()
            blocks = level + luck + 0.5 * random.normal(size=luck.shape)
            cells += [measured(name, blocks[seed], seed=seed, training=training) for seed in range(seeds)]
        (case,) = cases_of(cells)
        found = case.difference(*case.entries[::-1])
        covered += found.low <= gap <= found.high
        if not between:  # unpaired, the luck that the two share would make it 2.6 wide at one seed
            assert found.high - found.low < 1.3
    assert covered >= 180


def test_a_difference_within_the_noise_is_a_tie():
    swing = np.resize([1.0, -1.0], 20)
    clear = [measured("off", 20 + swing), measured("a", 5 + 3 * swing), measured("b", 5.5 + 3 * swing)]
    assert headline(clear) == "Use a: it recovered 79% of the damage."
    assert headline([*clear[:2], measured("b", 5.5 - 3 * swing)]).startswith("Use a (a tie with b)")
    assert headline([measured("off", 6 - 5 * swing), clear[1]]).startswith("A tie between a and no control")


@pytest.mark.slow
def test_one_seeds_interval_is_as_wide_as_the_scores_vary_between_seeds():
    recipe = ON_MIXTURE | {"error": "random", "sweep": [{"seed": list(range(12))}]}
    cells = rcdm.run(recipe, "out", ["evaluate.samples=160", "evaluate.batch_size=160", "evaluate.metrics=psnr"])[
        "cells"
    ]
    estimates = [case.estimate(case.damage) for (case,) in (cases_of([one]) for one in cells)]
    spread = np.std([estimate.value for estimate in estimates], ddof=1)
    assert np.mean([estimate.high - estimate.low for estimate in estimates]) / 4.2 == pytest.approx(spread, rel=0.5)


@pytest.mark.slow
def test_labels_name_a_default_that_is_being_compared():
    controllers = ["constant", "apg", {"name": "apg", "radius": 9}, "observer"]
    controllers += [{"name": "observer", "guidance": {"name": "constant", "w": 1}}]
    errors = ["fixed", {"name": "fixed", "branch": "conditional"}]
    recipe = ON_MIXTURE | {"sweep": [{"controller": controllers}, {"error": errors}]}
    labels = [cell["labels"] for cell in rcdm.run(recipe, "out", ["evaluate.samples=2"])["cells"]]
    assert labels[0]["controller"] == "no control"
    assert "radius=5" in labels[1]["controller"]
    assert "w=0" in labels[3]["controller"]
    assert "branch=both" in labels[5]["error"]


@pytest.mark.parametrize(("judgement", "scores"), [("psnr", (100, 10, 20, 13)), ("higher", (1, 0.5, 0.95, 0.6))])
def test_a_metric_says_how_its_scores_rank(judgement, scores):
    clean, *others = scores
    cells = [cell("f", name, value, clean) for name, value in zip(("off", "a", "b"), others, strict=True)]
    cells = [one | {"judgements": {"d": judgement}} for one in cells]
    assert headline(cells) == "Use a: it recovered 90% of the damage."
    (case,) = cases_of(cells)
    assert case.difference(case.entries[2], case.entries[1]).value == pytest.approx(others[1] - others[2])


@pytest.mark.slow
def test_checkpoints_of_one_name_are_told_apart(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        shutil.copy(rcdm.locate("builtin:mnist-unet"), f"{folder}/net.safetensors")
    recipe = {"sweep": [{"predictor.checkpoint": ["a/net.safetensors", "b/net.safetensors"]}]}
    cells = rcdm.run(recipe, "out", ["evaluate.samples=2", "sampler.steps=2"])["cells"]
    assert len({case.title for case in cases_of(cells)}) == 2
