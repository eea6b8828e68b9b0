"""The requests of a program follow the user's sampler, steps and guidance."""

import pytest
import torch
from attrs import evolve, frozen
from helpers import control
from tiny_pipelines import build

import rcdm
from rcdm import pipelines
from rcdm.registry import get_predictor, get_sampler
from rcdm.sampling.program import model_program, spread_order
from rcdm.sampling.recording import record, replay
from rcdm.sampling.usage import calls_of

pytestmark = pytest.mark.filterwarnings("ignore:::diffusers")


def asked(program, request):
    queries = []
    program.run(request, lambda network: lambda query: queries.append(query) or network(query))
    return queries


@pytest.mark.parametrize("name", ["heun", "dpm-solver++"])
def test_a_held_out_run_is_what_the_users_sampler_makes_of_its_noise(oracle, name):
    program = model_program(oracle, calls=[{"sampler": name, "steps": 3, "w": 2}])
    request = program.requests(4, held_out=True)[0]
    queries = asked(program, request)

    @frozen(kw_only=True)
    class FromThere(type(get_sampler(name))):
        def begin(self, prior, labels):
            return queries[0].x[:4], None

    labels, sampler = torch.tensor(request["labels"]), FromThere(steps=3)
    start = (None, labels, oracle.condition(labels), rcdm.Noise.seeded(0, 4))
    *_, last = rcdm.reverse(oracle.network(), oracle.process, sampler, control("constant", w=2), *start)
    assert len(queries) == sampler.calls
    assert torch.equal(queries[-1].x[:4], last.x_t)


def test_a_stored_signature_replays_the_users_sampler_without_being_told_it(oracle):
    program, seen = model_program(oracle, calls=[{"sampler": "ddpm", "steps": 3}]), []
    record(program, 8).save("healthy.safetensors")
    run = rcdm.Signature.load("healthy.safetensors").runs[1]
    replay(model_program(oracle), run, lambda network, query, healthy: seen.append((network(query), healthy)))
    assert len(seen) == 3
    torch.testing.assert_close(*zip(*seen, strict=True), atol=0.005, rtol=0)


def test_more_samples_add_to_the_requests_of_fewer(oracle):
    loop = model_program(oracle, calls=[{"steps": 2}, {"steps": 3, "w": 1.5}])
    few, many = loop.requests(16), loop.requests(100)
    assert few == many[: len(few)] and sum(len(request["labels"]) for request in many) == 100
    assert {(len(x["times"]), x["w"]) for x in loop.requests(8, held_out=True)} == {(2, 0), (3, 1.5)}
    pipeline, _ = build("worded")
    program = pipelines.program_of(pipeline, [{"prompt": list("abcdefghijklmnopqrstuvwxyz"), "num_inference_steps": 1}])
    few, many = ([p for x in program.requests(n) for p in x["arguments"]["prompt"]] for n in (4, 40))
    assert few == many[:4] == list("angu")


def test_an_order_is_whole_and_every_beginning_of_it_is_spread():
    for count in range(70):
        order = spread_order(count)
        assert sorted(order) == list(range(count))
        assert count < 4 or sorted(order[:4]) == [quarter * count // 4 for quarter in range(4)]


@pytest.mark.parametrize("name", ["sd", "img2img"])
def test_one_prompt_gives_as_many_different_samples_as_are_asked_for(name):
    pipeline, arguments = build(name)
    program = pipelines.program_of(pipeline, [arguments])
    count = program.batch + 1 if name == "sd" else 3
    requests = program.requests(count) + program.requests(2, held_out=True)
    starts = torch.cat([program.opening(request).queries[0].x for request in requests])
    assert len(starts.unique(dim=0)) == count + 2


def test_a_pipelines_model_follows_the_steps_and_the_weight():
    model = pipelines.model_of(build("worded")[0], ["a cat"], {"guidance_scale": 1.0})
    program = model_program(model, calls=calls_of(model, get_sampler("ddim", steps=2), control("constant", w=2)))
    request = program.requests(1)[0]
    assert request["arguments"]["guidance_scale"] == 3
    assert [query.y.given.tolist() for query in asked(program, request)] == [[False, True]] * 2
    own = evolve(model, predictor=get_predictor("diffusers", model="net", steps=5))
    assert calls_of(own, get_sampler("ddim", steps=2), control("auto")) is None


def test_the_defaults_of_a_recipe_are_no_calls(oracle):
    assert calls_of(oracle, get_sampler("ddim"), control("auto")) is None
    assert calls_of(oracle, get_sampler("ddim"), control("auto", guidance=control("apg", w=3))) == [{"w": 3}]


@pytest.mark.parametrize(
    ("calls", "words"),
    [
        ({"steps": 8}, "is a list"),
        ([{"step": 8}], "did you mean 'steps'"),
        ([{"steps": 0}], "steps"),
        ([{"w": "high"}], "w"),
        ([{"sampler": "ddimm"}], "did you mean 'ddim'"),
    ],
)
def test_calls_that_a_model_cannot_follow_are_refused(oracle, calls, words):
    with pytest.raises(rcdm.BadInput, match=words):
        model_program(oracle, calls=calls)
