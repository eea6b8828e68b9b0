"""A new process from F_t and its inverse alone: the image fades to grey as noise grows. Trains in about a minute."""

import sys
from pathlib import Path

from attrs import frozen
from torch import Tensor

import rcdm
from rcdm.registry import get_dataset, get_predictor


@frozen(kw_only=True)
class Fade(rcdm.ContinuousProcess):
    def forward(self, x0: Tensor, eps: Tensor, t: Tensor) -> Tensor:
        return (1 - t) ** 2 * x0 + t * eps

    def invert(self, x0: Tensor, x_t: Tensor, t: Tensor, noise: rcdm.Noise) -> Tensor:
        return (x_t - (1 - t) ** 2 * x0) / t


def main(data: rcdm.Data, steps: int = 600) -> rcdm.Samples:
    model = rcdm.train(data, get_predictor("unet"), Fade(), rcdm.Train(steps=steps), folder="fade")
    return rcdm.sample(model, 100)


if __name__ == "__main__":
    made = main(get_dataset("mnist").load(Path("fade")))
    print(f"{len(made.samples)} samples; the pictures are under fade/", file=sys.stderr)
