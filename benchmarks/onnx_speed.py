"""Time the format onnx beside ONNX Runtime in float32, its own quantiser, and the best tuned solver on each.

`prepare` is long, and may share the machine. `time` is short, and should have the machine to itself.
"""

import argparse
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import onnxruntime
import torch
from measure import Row, alternated
from onnx_preparation import MIN_PSNR, NEAR_LONG_RUN, SIZES, STEPS, TEST_SEED, Bench, Preparation
from run import machine

from rcdm.base.devices import keep_freed_memory

_CALL_ROUNDS, _SAMPLING_ROUNDS = 7, 3


def has_vnni() -> bool:
    return any(present for name, present in torch.cpu.get_capabilities().items() if "vnni" in name)


@torch.no_grad()
def rows(bench: Bench) -> Iterator[Row]:
    found, batch = json.loads((bench.folder / "calls.json").read_text()), bench.sizes.batch
    networks = ("torch", "fp32", "rewritten", found["peer"], "ours")
    call = dict(zip(networks, alternated([bench.call(name) for name in networks], _CALL_ROUNDS), strict=True))
    speed = {name: call["fp32"].seconds / cost.seconds for name, cost in call.items()}
    types, own = list(found["compression"]["layers"].values()), found["our psnr"]
    yield Row(
        f"`{bench.name}`: a call of {batch} rows, against ONNX Runtime in fp32",
        call["fp32"],
        call["ours"],
        f"{own:.1f} dB at {STEPS} steps of DDIM; `min_psnr` {MIN_PSNR:g} gave {found['compression']['psnr']:.1f} dB in "
        f"{found['compression']['seconds']:.0f} CPU s, with {len(types) - types.count('float32')} of {len(types)} "
        f"layers in integers. Our file in floats has {speed['rewritten']:.2f} of the peer's speed, and torch "
        f"{speed['torch']:.2f}.",
    )
    yield Row(
        "The same, against ONNX Runtime's quantiser",
        call[found["peer"]],
        call["ours"],
        f"Its file ({found['peer']}) is {speed[found['peer']]:.2f} times as fast as fp32, at {found['peer psnr']:.1f} "
        f"dB. Ours has {own - found['peer psnr']:.1f} dB more.",
    )
    if not (bench.folder / "sampling.json").exists():
        print(f"| The sampling rows of `{bench.name}` have not been prepared. | | | | |")
        return
    found = json.loads((bench.folder / "sampling.json").read_text())
    quickest, (steps, reached) = max(("torch", "fp32"), key=speed.get), found["fitted"]["ours"]
    peers = {"in fp32": [quickest, *found["solver"]]}
    peers |= {"on that quantiser's best file": found["peer solver"]} if found["peer solver"] else {}
    alone, reached_alone = found["fitted"]["fp32"]
    sides = [("ours", bench.fitted_solver("ours", steps), steps), (quickest, bench.fitted_solver("fp32", alone), alone)]
    sides += [(network, bench.solvers[label], calls) for network, label, calls, _ in peers.values()]
    works = [partial(bench.subject(name).by_peer, solver, calls, TEST_SEED, batch) for name, solver, calls in sides]
    ours, in_floats, *theirs = alternated(works, _SAMPLING_ROUNDS)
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
