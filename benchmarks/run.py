"""Time rcdm beside its peers, and print Markdown tables. It needs the `dev` extra; see docs/speed.md."""

import argparse
from pathlib import Path

import commands
import diagnoses
import file_formats
import frechet
import sampling
import scaling
import torch
import training
from measure import Scale, on_one_core

from rcdm.base.cluster import cluster
from rcdm.base.devices import keep_freed_memory

BESIDE_PEERS = sampling.ROWS | training.ROWS | frechet.ROWS
ROWS = BESIDE_PEERS | commands.ROWS | diagnoses.ROWS | file_formats.ROWS | scaling.ROWS


def machine() -> str:
    device = cluster().device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    clock = "CPU time" if on_one_core() else "wall-clock time"
    return f"{name}, {torch.get_num_threads()} thread(s), torch {torch.__version__}, {clock}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)}; by default all, which takes hours")
    parser.add_argument("--scale", choices=["smoke", "cpu", "gpu"], default="cpu")
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument("--limit", type=float, metavar="SECONDS", help="the longest that one training may take")
    parser.add_argument("--flow", type=Path, metavar="DIR", help="what flow_subject.py wrote")
    parser.add_argument("--data", type=Path, default=Scale("cpu").data, help="where torchvision keeps its data sets")
    parser.add_argument("--cifar10", type=Path, metavar="NPZ", help="read CIFAR-10 from this file")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"no row is named {unknown.pop()!r}")
    flow = arguments.flow and arguments.flow.resolve()
    scale = Scale(arguments.scale, range(arguments.seeds), flow, arguments.data, arguments.cifar10, arguments.limit)

    keep_freed_memory()  # as the command line does; the peers gain from it too
    print(machine(), flush=True)
    header = None
    for name in arguments.rows or ROWS:
        if name.endswith("-flow") and not flow:
            print(f"\n{name} was left out, because it needs --flow.")
            header = None
        for row in ROWS[name](scale):
            if header != row.HEADER:
                print(f"\n{(header := row.HEADER)}")
            print(row, flush=True)


if __name__ == "__main__":
    main()
