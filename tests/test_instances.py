"""Recipes written in Python, with components where a file would have names."""

from collections.abc import Callable

import numpy as np
import pytest
import torch
from attrs import frozen
from helpers import ON_MIXTURE, control, fault, stored

import rcdm
from rcdm.registry import get_dataset, get_metric, get_predictor, get_sampler


@frozen(kw_only=True)
class Applied(rcdm.ErrorModel):
    change: Callable
    scale: float = 1.0

    def apply(self, network, query, noise):
        return self.scale * self.change(network(query))


@pytest.mark.slow
def test_instances_give_the_cells_that_tables_do():
    by_table = rcdm.run(ON_MIXTURE | {"error": ["fixed", "gain"], "controller": {"w": 1}}, "out")
    recipe = {
        "predictor": get_predictor("mixture"),
        "sampler": get_sampler("ddim", steps=4),
        "error": (fault("fixed"), fault("gain")),
        "controller": control("constant", w=1),
        "evaluate": ON_MIXTURE["evaluate"] | {"metrics": [get_metric("pixels"), get_metric("psnr")]},
    }
    assert rcdm.run(recipe, "out") == by_table


@pytest.mark.slow
def test_an_instance_may_hold_a_function_and_be_swept():
    def shift(by):
        return Applied(change=lambda x: x + by)

    sweep = [{"error": [fault("fixed", delta=0.3), shift(0.3), shift(0.1)]}, {"error.scale": [2]}]
    cells = rcdm.run(ON_MIXTURE | {"error": shift(0.3), "sweep": sweep}, "out")["cells"]
    fixed, same, smaller, scaled = (stored("out", cell)["images"] for cell in cells)
    assert np.array_equal(fixed, same)
    assert not np.array_equal(same, smaller)
    assert not np.array_equal(same, scaled)
    assert len({cell["labels"]["error"] for cell in cells}) == 4


@pytest.mark.slow
def test_a_class_defined_again_gets_a_new_result():
    def defined(offset):
        scope = {"__name__": "notebook", "rcdm": rcdm}
        exec(f"class Mine(rcdm.ErrorModel):\n def apply(s, net, query, noise): return net(query) + {offset}", scope)
        return rcdm.run(ON_MIXTURE | {"error": scope["Mine"]()}, "out")["cells"][0]["samples"]

    assert defined(0.1) == defined(0.1) != defined(0.2)


class Layer(torch.nn.Conv2d):
    def forward(self, x, t, y):
        return super().forward(x)


@frozen(kw_only=True)
class OneLayer(rcdm.Architecture):
    def build(self, process):
        return Layer(*process.channels[:2], 1)


@pytest.mark.slow
def test_an_architecture_that_is_not_registered_trains_and_is_reused(tiny, capsys):
    recipe = {
        "data": get_dataset("npz", path="data.npz"),
        "predictor": OneLayer(),
        "train": rcdm.Train(steps=2, batch_size=4, probes=8),
        "sampler": {"steps": 2},
        "evaluate": {"samples": 2, "metrics": ["psnr"]},
    }
    assert rcdm.run(recipe, "out") == rcdm.run(recipe, "out")
    assert "Reusing the trained model" in capsys.readouterr().err


def test_a_component_of_the_wrong_kind_is_refused():
    with pytest.raises(rcdm.BadInput, match="controller: expected a controller"):
        rcdm.run(ON_MIXTURE | {"controller": fault("fixed")}, "out")
