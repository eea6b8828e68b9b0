"""`rcdm.compress` beside other quantisers, at the same bytes of the whole weights file.

    python benchmarks/flow_subject.py flow && python benchmarks/flow_subject.py wide --wide
    python benchmarks/compress.py RESULTS --unet --flow flow --flow wide

Each result is kept in RESULTS as it is made, and a second run makes only what is missing. `--rows` and `--cases` run a
part, and `--rows none` only prints. Delete RESULTS/*/*/rcdm-* to measure rcdm again. It needs rcdm's `dev` extra,
`pip install nvidia-modelopt auto-round`, and facebook/dinov2-small and google/ddpm-cifar10-32 from the hub.

rcdm's file is loaded by diffusers alone, and sampled at seeds and prompts that no side has seen. Its figures are means
over calibration seeds. The Fréchet distance and the paired distance are in DINOv2's features, against the healthy
pictures of the same seeds; on so few pictures the first is good only for comparing rows.

The peers learn from the calls that rcdm's requests make at the first calibration seed: a random 160 rows of them on
the U-Net, and 384 on a flow pipeline. Each peer's settings are chosen on tuning pictures of other seeds. Peers round
only weights and run in float32, while a `comfy` file also rounds activations and runs in bf16. compress_plans.py says
how their bytes are counted. Model-Optimizer's GPTQ, AWQ and SVDQuant and auto-round leave convolutions alone, so
`plain-gptq`, which is written here, stands in for them on the U-Net. `auto_quantize` does take convolutions.
"""

import argparse
import contextlib
import io
import json
import os
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from attrs import frozen
from compress_files import SUFFIXES, load, weights_file, write_nvfp4, write_q4_0
from compress_peers import PEERS, Unreachable
from compress_plans import Candidate
from compress_subjects import Subject, described, kept
from measure import clock, log

import rcdm
from rcdm.base.storage import digest

Result = dict[str, Any]

OURS, STOCK = "rcdm", "stock"
_STOCK_SETTINGS = {"gguf": "the gguf package's Q4_0", "comfy": "comfy-kitchen's nvfp4, first and last layers kept"}


@frozen(eq=False)
class Case:
    subject: Subject
    name: str
    format: str
    budget: int

    @property
    def folder(self) -> Path:
        return self.subject.folder / self.name

    def bits(self, size: float) -> float:
        return 8 * size / self.subject.network.num_parameters()


def cases_of(subject: Subject, scratch: Path) -> Iterator[Case]:
    for bits in (4.5,) if subject.prompts else (4.5, 3.25):
        yield Case(subject, f"sdnq-{bits}", "sdnq", int(bits * subject.network.num_parameters() / 8))
    if subject.prompts:
        yield Case(subject, "gguf", "gguf", write_q4_0(subject.network, scratch / "size").stat().st_size)
        nvfp4 = write_nvfp4(subject.network, scratch / "size", keep_ends=False).stat().st_size
        yield Case(subject, "comfy", "comfy", int(1.1 * nvfp4))


def of_file(case: Case, path: Path) -> Result:
    size = weights_file(path).stat().st_size
    assert size <= case.budget, f"{size} bytes are over the budget of {case.budget}"
    return {"bytes": size} | case.subject.scores(load(case.subject, case.format, path), with_variants=True)


def stock(case: Case, scratch: Path) -> Result:
    write = write_q4_0 if case.format == "gguf" else partial(write_nvfp4, keep_ends=True)
    path = write(case.subject.network, scratch / f"stock{SUFFIXES[case.format]}")
    return {"setting": _STOCK_SETTINGS[case.format]} | of_file(case, path)


def ours(case: Case, seed: int, scratch: Path) -> Result:
    """The cases of one subject and seed share a calibration, which the first of them makes."""
    subject, cache = case.subject, scratch / f"cache-{seed}"
    pipeline, reused, path = subject.pipeline, cache.exists(), scratch / f"{case.name}-{seed}{SUFFIXES[case.format]}"
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(cache)):
        started = clock()
        made = rcdm.compress(pipeline, subject.calls, format=case.format, size=case.budget, seed=seed)
        made.save(path)
        pictures = (clock() - started) / subject.seconds_a_picture
    return {"reported": made.psnr, "pictures": pictures, "reused": reused} | of_file(case, path)


def peer(case: Case, name: str, count: int) -> Result:
    subject = case.subject

    def judge(candidate: Candidate) -> float:
        def tried() -> Result:
            return {"setting": candidate.name, "bytes": candidate.bytes, "merit": subject.merit(candidate.build())}

        return kept(subject.folder / "tried" / f"{digest(candidate.name)}.json", tried)["merit"]

    try:
        with contextlib.redirect_stdout(io.StringIO()):  # the peers print as they work
            best = PEERS[name](subject, case.budget, judge)
            scored = subject.folder / "scored" / f"{digest(best.name, count)}.json"
            scores = kept(scored, lambda: subject.scores(best.build(), with_variants=False, count=count))
    except Unreachable as reason:
        return {"setting": f"cannot reach the budget: {reason}"}
    assert best.bytes <= case.budget
    return {"setting": best.name, "bytes": best.bytes} | scores


def run(subject: Subject, cases: list[Case], rows: list[str], seeds: list[int], count: int, scratch: Path) -> None:
    for row in rows:
        for case in cases:
            if row == OURS:
                works = {f"{OURS}-{seed}": partial(ours, case, seed, scratch) for seed in seeds}
            elif row == STOCK:
                works = {row: partial(stock, case, scratch)} if case.format in _STOCK_SETTINGS else {}
            else:
                works, path = {row: partial(peer, case, row, count)}, case.folder / f"{row}.json"
                if path.exists() and json.loads(path.read_text()).get("samples", count) < count:
                    path.unlink()
            for name, work in works.items():
                started = clock()
                kept(case.folder / f"{name}.json", work)
                log(f"{subject.folder.name}, {case.name}, {name}: {clock() - started:.0f} s")


def _summary(seeds: list[Result]) -> Result:
    """The means over rcdm's calibration seeds."""
    means = {key: statistics.mean(x[key] for x in seeds) for key in seeds[0]}
    notes = [
        f"PSNR by seed {', '.join(format(x['psnr'], '.1f') for x in seeds)}",
        f"it reports {means['reported']:.1f} dB",
    ]
    for reused, words in ((False, "from nothing"), (True, "with its calibration reused")):
        if times := [x["pictures"] for x in seeds if x["reused"] == reused]:
            notes.append(f"takes the time of {statistics.mean(times):,.0f} pictures {words}")
    return means | {"setting": "; ".join(notes)}


def table(case: Case) -> str:
    found = {path.stem: json.loads(path.read_text()) for path in sorted(case.folder.glob("*.json"))}
    others = {name: found[name] for name in (STOCK, *PEERS) if name in found}
    seeds = [result for name, result in found.items() if name.startswith(OURS)]
    rows = ({OURS: _summary(seeds)} if seeds else {}) | others
    columns = {"psnr": "PSNR", "frechet": "Fréchet", "paired": "Paired"}
    columns |= {described(x): f"PSNR at {described(x)}" for x in case.subject.variants}
    lines = [
        f"### {case.subject.folder.name}, {case.name}: {case.budget:,} bytes, {case.bits(case.budget):.2f} bits\n",
        f"| Quantiser | Bits | Samples | {' | '.join(columns.values())} | Setting |",
        "|---" * (len(columns) + 4) + "|",
    ]
    for name, row in rows.items():
        cells = [f"{case.bits(row['bytes']):.2f}", f"{row['samples']:.0f}"] if "bytes" in row else ["", ""]
        cells += [f"{row[key]:.1f}" if key in row else "" for key in columns]
        lines.append(f"| {name} | {' | '.join(cells)} | {row['setting']} |")
    psnrs = {name: row["psnr"] for name, row in others.items() if "psnr" in row}
    if seeds and psnrs:
        best = max(psnrs, key=psnrs.__getitem__)
        ratio = 10 ** ((psnrs[best] - rows[OURS]["psnr"]) / 20)
        lines.append(f"\nrcdm's RMS error is {ratio:.2f} times that of the best other row, {best}.")
    return "\n".join(lines) + "\n"


@torch.no_grad()
def main() -> None:
    everything = [STOCK, *PEERS, OURS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--unet", action="store_true", help="google/ddpm-cifar10-32")
    parser.add_argument("--flow", type=Path, action="append", default=[], help="a folder that flow_subject.py wrote")
    parser.add_argument("--rows", nargs="+", choices=[*everything, "none"], default=everything)
    parser.add_argument("--cases", nargs="+", choices=["sdnq-4.5", "sdnq-3.25", "gguf", "comfy"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="of rcdm's calibration")
    parser.add_argument("--peer-samples", type=int, help="score peers on fewer pictures, until a later run scores more")
    arguments = parser.parse_args()
    subjects = [Subject.unet(arguments.results / "unet")] if arguments.unet else []
    subjects += [Subject.flow(folder, arguments.results / folder.resolve().name) for folder in arguments.flow]
    for subject in subjects:
        with tempfile.TemporaryDirectory() as scratch:
            cases = [x for x in cases_of(subject, Path(scratch)) if not arguments.cases or x.name in arguments.cases]
            count = min(subject.samples, arguments.peer_samples or subject.samples)
            run(subject, cases, [row for row in arguments.rows if row != "none"], arguments.seeds, count, Path(scratch))
        for case in cases:
            print(table(case), flush=True)


if __name__ == "__main__":
    main()
