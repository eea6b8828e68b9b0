"""Time the format onnx beside ONNX Runtime in float32, its own quantiser, and the best tuned solver on each.

`prepare` is long, and may share the machine. `time` is short, and should have the machine to itself.
"""

import argparse
import json
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from measure import Cost, Row, alternated
from onnx_preparation import NEAR_LONG_RUN, OURS, SIZES, STEPS, TEST_SEED, Bench, Preparation
from run import machine

from rcdm.base.devices import keep_freed_memory

_ROUNDS = 5
_LEAST_SECONDS = 0.4  # of one timing, so that waking and parking threads counts for little


def has_vnni() -> bool:
    return any(present for name, present in torch.cpu.get_capabilities().items() if "vnni" in name)


def timed(works: list[Callable[[], Any]]) -> list[Cost]:
    """The cost of one go at each. Short ones are timed many times in a row."""
    repeats = math.ceil(_LEAST_SECONDS / min(cost.seconds for cost in alternated(works, 1)))
    costs = alternated([lambda work=work: [work() for _ in range(repeats)] for work in works], _ROUNDS)
    return [Cost(x.seconds / repeats, x.megabytes, (x.spread[0] / repeats, x.spread[1] / repeats)) for x in costs]


@torch.no_grad()
def rows(bench: Bench) -> Iterator[Row]:
    psnrs, batch = json.loads((bench.folder / "calls.json").read_text()), bench.sizes.batch
    notes = {"torch": "The healthy network in torch.", "rewritten": "Our file with every layer in floats."}
    for name, psnr in psnrs.items():
        notes[name] = f"{psnr:.1f} dB at {STEPS} steps of DDIM, by ONNX Runtime's quantiser."
        if name in OURS:
            made = json.loads((bench.folder / f"{name}.json").read_text())
            integers = sum(type != "float32" for type in made["layers"].values())
            notes[name] = (
                f"{psnr:.1f} dB at {STEPS} steps of DDIM. `min_psnr` {OURS[name]:g} gave {made['psnr']:.1f} dB, with "
                f"{integers} of {len(made['layers'])} layers in integers."
            )
    networks = ["fp32", *notes]
    call = dict(zip(networks, timed([bench.call(name) for name in networks]), strict=True))
    for name, note in notes.items():
        yield Row(f"`{bench.name}`: a call of {batch} rows, {name} against fp32", call["fp32"], call[name], note)
    if not (bench.folder / "sampling.json").exists():
        print(f"| The sampling rows of `{bench.name}` have not been prepared. | | | | |")
        return
    found = json.loads((bench.folder / "sampling.json").read_text())
    quickest, (steps, reached) = min(("torch", "fp32"), key=lambda name: call[name].seconds), found["fitted"]["ours"]
    peers = {"in fp32": [quickest, *found["solver"]]}
    peers |= {f"on that quantiser's {one[0]}": one for one in found["peer solvers"]}
    alone, reached_alone = found["fitted"]["fp32"]
    sides = [("ours", bench.fitted_solver("ours", steps), steps), (quickest, bench.fitted_solver("fp32", alone), alone)]
    sides += [(network, bench.solvers[label], calls) for network, label, calls, _ in peers.values()]
    works = [partial(bench.subject(name).by_peer, solver, calls, TEST_SEED, batch) for name, solver, calls in sides]
    ours, in_floats, *theirs = timed(works)
    for (runtime, (network, label, calls, nearness)), cost in zip(peers.items(), theirs, strict=True):
        yield Row(
            f"{batch} samples at {NEAR_LONG_RUN:g} dB of a long run, against the best solver {runtime}",
            cost,
            ours,
            f"{calls} calls of {label} ({network}): {nearness:.1f} dB. {steps} fitted calls: {reached:.1f} dB.",
        )
    yield Row(
        "The fitted sampler alone, with both sides in fp32",
        theirs[0],
        in_floats,
        f"{alone} fitted calls: {reached_alone:.1f} dB.",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["prepare", "time"])
    parser.add_argument("folder", type=Path, help="where the prepared files are kept")
    parser.add_argument("subjects", nargs="*", metavar="SUBJECT", help=f"{', '.join(SIZES)}; by default all")
    parser.add_argument("--flow", type=Path, metavar="DIR", help="what flow_subject.py wrote")
    arguments = parser.parse_args()
    names = arguments.subjects or [name for name in SIZES if name != "flow" or arguments.flow]
    if unknown := set(names) - set(SIZES):
        parser.error(f"no subject is named {unknown.pop()!r}")
    if "flow" in names and not arguments.flow:
        parser.error("the subject flow needs --flow")
    keep_freed_memory()  # as the command line does; the peers gain from it too
    if arguments.stage == "prepare":
        for name in names:
            Preparation(name, arguments.folder, arguments.flow).run()
        return
    print(f"{machine()}, ONNX Runtime {onnxruntime.__version__}, {'with' if has_vnni() else 'without'} VNNI")
    print(f"\n{Row.HEADER}")
    for name in names:
        for row in rows(Bench(name, arguments.folder, arguments.flow)):
            print(row, flush=True)


if __name__ == "__main__":
    main()
