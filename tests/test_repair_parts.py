"""The parts of a repair as plugins, and how a repair is judged."""

import importlib

import pytest
import torch
from attrs import frozen
from helpers import ROOT, Custom, psnr

import rcdm
from rcdm import testing
from rcdm.config.catalogue import catalogue
from rcdm.parts import RepairPart
from rcdm.repairs.judging import Score
from rcdm.repairs.part import installed_parts

# The y for which y + y³/27 is the healthy prediction
SQUEEZED = Custom(answer=lambda network, query: 6 * ((network(query) / 2).asinh() / 3).sinh())


@pytest.fixture
def example(monkeypatch, fresh_catalogue):
    monkeypatch.syspath_prepend(ROOT / "examples/plugin")
    rcdm.registry.register(importlib.import_module("rcdm_example"))


@pytest.mark.slow
def test_every_part_keeps_the_contract(example):
    assert [part.name for part in installed_parts()] == ["low-rank", "inputs", "affine", "expand", "cache", "refiner"]
    for part in installed_parts():
        testing.check(part)


@pytest.mark.slow
def test_a_third_partys_part_is_fitted_stored_and_served_and_refused_by_name_where_it_is_missing(oracle, example):
    repair = rcdm.repair(oracle, error=SQUEEZED, steps=0)
    assert "stretches the output along a curve" in str(repair)
    repair.save("repair.safetensors")
    runs = [{}, {"error": SQUEEZED}, {"error": SQUEEZED, "repair": "repair.safetensors"}]
    clean, faulty, repaired = (rcdm.sample(oracle, 16, **run).samples for run in runs)
    assert psnr(repaired, clean) > 45 > psnr(faulty, clean)
    catalogue.cache_clear()
    with pytest.raises(rcdm.BadInput, match="has the part 'expand'; install the plugin"):
        rcdm.Repair.load("repair.safetensors")


@pytest.mark.parametrize(
    ("data", "answer", "rule"),
    [
        (lambda evidence: evidence.probes[1].query.x, lambda x: x, "no query"),
        (lambda evidence: {1, 2}, lambda x: x, "storable"),
        (lambda evidence: None, lambda x: x, "fits none"),
        (lambda evidence: 1, lambda x: x - x.mean(0), "batch"),
        (lambda evidence: 1, lambda x: x + torch.randn_like(x), "the same prediction"),
    ],
)
def test_the_checks_of_a_part_can_fail(data, answer, rule):
    @frozen(kw_only=True)
    class Bad(RepairPart):
        def fit(self, evidence):
            return data(evidence)

        def sentence(self, data):
            return "does harm"

        def apply(self, network, query, plan):
            return answer(network(query))

    with pytest.raises(AssertionError, match=rule):
        testing.check(Bad())


@pytest.mark.parametrize("samples", [4, 16, 32])
def test_one_chaotic_picture_neither_wins_nor_loses_the_verdict(samples):
    usual, chaotic = torch.linspace(1e-3, 2e-3, samples), torch.zeros(samples).index_fill(0, torch.tensor(2), 0.5)
    assert Score(usual / 4 + chaotic).beats(Score(usual))
    assert not Score(usual * 1.1).beats(Score(usual + chaotic))
    assert not Score(usual).beats(Score(usual + chaotic))
