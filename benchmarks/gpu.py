"""On one GPU: run the CUDA tests, then every row beside its peer at the paper's network size, and write the figures.

    python benchmarks/gpu.py figures.md

Those take ten minutes at most. The two rows of large.py, on a model of FLUX.1-dev's shape, come last and may take an
hour more. A part that outlasts its time is stopped, and the file says so. Downloads count towards a part's time, so the
first run on a new machine may need repeating. Other options go to run.py.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import torch
from run import BESIDE_PEERS

HERE = Path(__file__).resolve().parent
SECONDS, LARGE_SECONDS = 570, 3600
# Each part may take this share of the time that is left for it and for the parts after it.
WEIGHTS = {"tests": 3.0, "train-mnist": 2.5, "train-cifar10": 2.5, "frechet": 0.7}
SAMPLING_WEIGHT = 7.0


def attempt(line: list[str], seconds: float) -> tuple[bool, str]:
    """Whether the command ended well, and what to write about it."""
    try:
        done = subprocess.run(line, capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired as late:
        return False, f"{(late.stdout or b'').decode()}\nStopped after {seconds:.0f} s."
    failure = f"\nFailed:\n\n```\n{done.stderr.decode()[-2000:]}\n```" if done.returncode else ""
    return not done.returncode, done.stdout.decode() + failure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--smoke", action="store_true", help="tiny sizes on any device, to check that the code runs")
    arguments, others = parser.parse_known_args()
    if not (arguments.smoke or torch.cuda.is_available()):
        parser.error("there is no CUDA GPU here; --smoke runs without one")

    options = ["--scale", "smoke" if arguments.smoke else "gpu", "--seeds", "1", *others]
    parts = {"tests": ["-m", "pytest", "-q", str(HERE.parent / "tests/test_scale.py"), "-k", "a_gpu"]}
    parts |= {name: [str(HERE / "run.py"), name, *options] for name in BESIDE_PEERS}
    each = SAMPLING_WEIGHT / len(parts.keys() - WEIGHTS.keys())
    weights = [WEIGHTS.get(name, each) for name in parts]
    parts["large"] = [str(HERE / "large.py"), *["--smoke"] * arguments.smoke]
    deadline, failed = time.monotonic() + SECONDS, []
    with arguments.out.open("w", encoding="utf-8") as out:
        for index, (name, line) in enumerate(parts.items()):
            print(name, flush=True)
            left = deadline - time.monotonic()
            seconds = LARGE_SECONDS if name == "large" else left * weights[index] / sum(weights[index:])
            well, text = attempt([sys.executable, *line], seconds)
            print(f"## {name}\n\n{text}\n", file=out, flush=True)
            failed += [] if well else [name]
    sys.exit(f"These parts did not finish: {', '.join(failed)}. See {arguments.out}" if failed else 0)


if __name__ == "__main__":
    main()
