"""All of the ONNX benchmark that needs no idle machine: files, fits, reference samples and PSNRs.

Each result is kept in a folder as soon as it is made, so a run that was stopped carries on.
"""

import json
import math
import os
import time
from collections.abc import Callable
from functools import cache, cached_property, partial
from itertools import accumulate, product
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from attrs import evolve, frozen
from few_calls import LONG_CALLS, TUNING_SEED, Subject, by_us, pretrained, psnr
from measure import log
from onnx_peer import SETTINGS, Peer
from solvers import Denoiser, Solver, exact_solver, solvers
from torch import Tensor, nn

import rcdm
from rcdm.base.storage import write_bytes
from rcdm.base.tensor_files import tensor_digest
from rcdm.core.condition import is_given
from rcdm.registry import get_sampler
from rcdm.sampling.rules import Plan
from rcdm.tasks.networks import with_network

OURS = {"ours": 42.0, "careful": 47.0}
"""The `min_psnr` of each of our files. The first is the one that is sampled from in few calls."""
NEAR_LONG_RUN = 35.0
TEST_SEED = 0
STEPS = 20
FINALISTS = 3
TIMED_FILES = 2
MOST_CALLS = 24


@frozen
class Sizes:
    """Both quantisers learn from `learned` samples.

    Settings are chosen on `tuning` samples, PSNRs are of `test` others, and `batch` are timed. The search for the
    fewest calls starts from `calls` for the solvers, and from `steps` for the fitted sampler.
    """

    learned: int
    tuning: int
    test: int
    batch: int
    calls: int
    steps: int


SIZES = {
    "ddpm-cifar10-32": Sizes(16, 6, 16, 4, 10, 6),
    "mnist-unet": Sizes(32, 16, 60, 32, 6, 4),
    "cifar10-unet": Sizes(32, 16, 60, 32, 6, 4),
    "cifar10-uvit": Sizes(32, 16, 60, 32, 6, 4),
    "flow": Sizes(32, 16, 40, 16, 6, 4),
}


def model_named(name: str, flow: Path | None, prompts: str = "unseen.txt") -> rcdm.Model:
    if name == "flow":
        return pretrained(str(flow / "pipeline"), prompts=flow / prompts, guidance_scale=2.0).to("cpu")
    return (pretrained(f"google/{name}") if name.startswith("ddpm") else rcdm.load(f"builtin:{name}")).to("cpu")


def pooled_psnr(made: Tensor, wanted: Tensor) -> float:
    """Over all pixels of all samples, as `compress` gives it. One bad sample counts for more than in `psnr`."""
    return psnr(made.flatten()[None], wanted.flatten()[None])


class _Remembering(nn.Module):
    """Fits of different lengths have the same long runs."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.answers = module, {}

    def forward(self, x: Tensor, t: Tensor, y: Any) -> Tensor:
        if (key := tensor_digest({"x": x, "t": t, "given": is_given(y)})) not in self.answers:
            self.answers[key] = self.module(x, t, y)
        return self.answers[key].clone()


class Bench:
    """A network's files, by their names in `folder`. The name "torch" stands for the healthy network itself."""

    def __init__(self, name: str, folder: Path, flow: Path | None) -> None:
        self.name, self.folder, self.flow, self.sizes = name, folder / name, flow, SIZES[name]
        self.model, self.subject = model_named(name, flow), cache(self._subject)
        self.solvers = solvers(self.model.process)

    def _subject(self, network: str) -> Subject:
        model = self.model if network == "torch" else with_network(self.model, self.file(network))
        return Subject(self.name, model, self.sizes.test, self.sizes.batch)

    def file(self, network: str) -> Path:
        return self.folder / f"{network}.onnx"

    def kept(self, name: str, make: Callable[[], Any]) -> Any:
        """JSON, or a tensor."""
        file = self.folder / f"{name}.json"
        if not file.exists():
            value = make()
            write_bytes(file, json.dumps({"tensor": value.tolist()} if isinstance(value, Tensor) else value).encode())
            log(f"{self.name}, {name}" + (f": {value:.4g}" if isinstance(value, float) else ""))
        value = json.loads(file.read_text())
        return torch.tensor(value["tensor"]) if isinstance(value, dict) and "tensor" in value else value

    def fitted_solver(self, network: str, steps: int) -> Solver:
        """The fitted rule, in the same loop as the peers' solvers."""
        packed = json.loads((self.folder / f"fit of {steps} on {network}.json").read_text())
        plan = Plan.unpack(self.model.process, packed["plan"], torch.tensor(packed["typical"]))

        def solve(denoise: Denoiser, noise: Tensor, _: int) -> Tensor:
            ids, classes = torch.arange(len(noise)), len(self.model.space.classes)
            x, memory = plan.begin(noise, ids % classes if classes else 0 * ids - 1)
            for index, t in enumerate(plan.times):
                x, memory = plan.step(index, x, denoise(x, t), memory)
            return x

        return solve

    @torch.no_grad()
    def call(self, network: str) -> Callable[[], Tensor]:
        """One call of the network, on a batch."""
        subject = self.subject(network)
        x, y = subject.start(TEST_SEED, self.sizes.batch)
        return partial(subject.model.network(), rcdm.Query(self.model.process, x, 0.5, y))


class Preparation(Bench):
    def run(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(self.folder / "cache")), torch.no_grad():
            if not self.file("fp32").exists():
                self._peer.write_floats(self.file("fp32"), self.file("rewritten"))
            self.kept("calls", self._calls)
            self.kept("sampling", self._sampling)

    def _calls(self) -> dict[str, Any]:
        """The PSNRs of our files, and of each of the peer's that no other is both quicker and better than."""
        for name, min_psnr in OURS.items():
            self.kept(name, partial(self._compressed, name, min_psnr))
        peers = self._peers()
        by_time = sorted(peers, key=self._seconds)
        best = dict.fromkeys(accumulate(by_time, partial(max, key=peers.get)))
        return {name: self._step_psnr(name, TEST_SEED) for name in (*OURS, *best)}

    def _sampling(self) -> dict[str, Any]:
        fitted = {name: self._fewest(partial(self._fitted_psnr, name), self.sizes.steps) for name in ("fp32", "ours")}
        solver = self._tuned()
        return {"fitted": fitted, "solver": solver, "peer solvers": self._best_for_solver(*solver[:2])}

    @cached_property
    def _learned_from(self) -> rcdm.Model:
        """A pipeline is compressed on some prompts, and judged on others."""
        return model_named(self.name, self.flow, "prompts.txt") if self.name == "flow" else self.model

    def _compressed(self, name: str, min_psnr: float) -> dict[str, Any]:
        made = rcdm.compress(self._learned_from, format="onnx", min_psnr=min_psnr, samples=self.sizes.learned)
        self.file(name).unlink(missing_ok=True)
        made.save(self.file(name))
        return {"psnr": made.psnr, "layers": made.layers}

    @cached_property
    def _peer(self) -> Peer:
        return Peer(self._learned_from, self.sizes.learned, max(1, self.sizes.tuning // 4))

    def _peers(self) -> dict[str, float]:
        """The PSNR on the tuning samples of each file that ONNX Runtime's quantiser makes."""
        ranking, found = self.kept("ranking", lambda: self._peer.ranking()), {}
        for weights, share in SETTINGS:
            name = f"{weights} for {share:.0%}"
            if not self.file(name).exists():
                self._peer.quantise(self.file("fp32"), self.file(name), ranking, weights, share)
            found[name] = self._step_psnr(name, TUNING_SEED)
        return found

    def _seconds(self, network: str) -> float:
        """CPU time, which only chooses among the peer's files."""

        def once(call: Callable[[], Tensor]) -> float:
            started = time.process_time()
            call()
            return time.process_time() - started

        return self.kept(f"seconds of {network}", lambda: min(map(once, [self.call(network)] * 5)))

    def _count(self, seed: int) -> int:
        return self.sizes.test if seed == TEST_SEED else self.sizes.tuning

    def _step_psnr(self, network: str, seed: int) -> float:
        """Against the healthy network, with DDIM at the same steps."""

        def samples(name: str) -> Tensor:
            generation = rcdm.Generation(self.subject(name).model, get_sampler("ddim", steps=STEPS), seed=seed)
            return by_us(generation, self._count(seed))

        wanted = self.kept(f"healthy, seed {seed}", partial(samples, "torch"))
        return self.kept(f"psnr of {network}, seed {seed}", lambda: pooled_psnr(samples(network), wanted))

    def _nearness(self, network: str, label: str, solver: Solver, calls: int, seed: int, count: int = 0) -> float:
        """The mean PSNR against a long run in float32."""
        exact, count = exact_solver(self.model.process), count or self._count(seed)
        long = partial(self.subject("fp32").by_peer, exact, LONG_CALLS, seed, self._count(seed))
        made = partial(self.subject(network).by_peer, solver, calls, seed, count)
        name = f"nearness/{network}, {calls} calls of {label}, {count} of seed {seed}"
        return self.kept(name, lambda: psnr(made(), self.kept(f"long run, seed {seed}", long)[:count]))

    def _fewest(self, nearness: Callable[[int], float], start: int) -> list[Any]:
        """The fewest calls that come near enough, and their PSNR. The search stops at MOST_CALLS."""
        calls, nearness = start, cache(nearness)
        while nearness(calls) < NEAR_LONG_RUN and calls < MOST_CALLS:
            calls += 1
        while calls > 2 and nearness(calls - 1) >= NEAR_LONG_RUN:
            calls -= 1
        return [calls, nearness(calls)]

    @cached_property
    def _healthy(self) -> rcdm.Model:
        return evolve(self.model, module=_Remembering(self.model.module))

    def _fitted_psnr(self, network: str, steps: int) -> float:
        def fit() -> dict[str, Any]:
            sampler = get_sampler("fitted", steps=steps)
            plan = rcdm.Generation(self.subject(network).model, sampler, healthy=self._healthy).sampler.rule
            return {"plan": plan.pack(), "typical": plan.typical.tolist()}

        self.kept(f"fit of {steps} on {network}", fit)
        return self._nearness(network, "the fit", self.fitted_solver(network, steps), steps, TEST_SEED)

    def _tuned(self) -> list[Any]:
        """The best solver in float32, its fewest calls, and their PSNR.

        Every setting is tried on a quarter of the tuning samples, and the best few on them all at each number of calls.
        """

        def tuning(calls: int, count: int, label: str) -> float:
            return self._nearness("fp32", label, self.solvers[label], calls, TUNING_SEED, count)

        first_round = partial(tuning, self.sizes.calls, math.ceil(self.sizes.tuning / 4))
        finalists = sorted(self.solvers, key=first_round)[-FINALISTS:]

        def best(calls: int) -> str:
            return max(finalists, key=partial(tuning, calls, 0))

        def tested(calls: int) -> float:
            return self._nearness("fp32", best(calls), self.solvers[best(calls)], calls, TEST_SEED)

        calls, reached = self._fewest(tested, self.sizes.calls)
        return [best(calls), calls, reached]

    def _best_for_solver(self, label: str, fewest: int) -> list[list[Any]]:
        """The peer's files on which the solver is soonest near enough, each with its calls and their PSNR.

        They are chosen on the test samples themselves, which can only favour the peer.
        """
        options = sorted(product(self._peers(), range(fewest, 2 * fewest)), key=lambda x: x[1] * self._seconds(x[0]))
        found: dict[str, list[Any]] = {}
        for name, calls in (x for x in options if x[0] not in found and len(found) < TIMED_FILES):
            if (reached := self._nearness(name, label, self.solvers[label], calls, TEST_SEED)) >= NEAR_LONG_RUN:
                found[name] = [name, label, calls, reached]
        return list(found.values())
