"""A plain UNet2DModel as a Model, which runs on rcdm's own loop with no pipeline."""

from typing import Any

import torch
from torch import Tensor, nn

from rcdm.base.exceptions import BadInput
from rcdm.core.model import Model
from rcdm.core.space import Space
from rcdm.pipelines.calling.calls import WHOLE, counts_steps
from rcdm.pipelines.schedulers.timing import timing_of


def unet_model(unet: Any, scheduler: Any, null_class: int | None = None, latent: bool = False) -> Model:
    """A class embedding is replaced, in `unet` itself, by one that takes one-hot rows."""
    config, timing = unet.config, timing_of(scheduler)
    channels, size, rows = config.in_channels, config.sample_size, config.num_class_embeds or 0
    if size is None:
        raise BadInput("the network does not state its sample_size")
    if config.out_channels not in (channels, 2 * channels):
        raise BadInput(
            f"the network takes {channels} channels and gives {config.out_channels}, so it needs inputs besides noise; "
            "run it in its pipeline, with rcdm.pipelines.attach"
        )
    if null_class is not None and null_class >= rows:
        raise BadInput(f"null_class is {null_class}, but the network has {rows} class embeddings")
    classes = [index for index in range(rows) if index != null_class]
    if rows:
        unet.class_embedding = _OneHot(unet.class_embedding.weight, null_class)
    shape = (channels, *((size, size) if isinstance(size, int) else size))
    halvings = 2 ** (len(config.block_out_channels) - 1)
    if any(side % halvings for side in shape[1:]):
        raise BadInput(
            f"the network's sample_size is {shape[1]}×{shape[2]}, and it can take only multiples of {halvings}"
        )
    reach = 1 / timing.spread
    space = Space(shape, tuple(map(str, classes)), bounds=None if latent or channels not in (1, 3) else (-reach, reach))
    module = _Called(unet, timing.slope, timing.offset, timing.sign).eval().requires_grad_(False)
    return Model(module, timing.process.on(space), null_class is not None)


class _OneHot(nn.Module):
    """A class embedding that takes one-hot rows, with zeros for the null class. Its weight is the embedding's own."""

    def __init__(self, weight: nn.Parameter, null: int | None) -> None:
        super().__init__()
        self.weight, self.null = weight, null

    def forward(self, y: Tensor) -> Tensor:
        if self.null is not None:
            y = torch.cat([y[:, : self.null], ~y.any(1, keepdim=True), y[:, self.null :]], 1)
        return y.to(self.weight) @ self.weight


class _Called(nn.Module):
    def __init__(self, unet: Any, slope: float, offset: float, sign: float) -> None:
        super().__init__()
        self.unet, self.slope, self.offset, self.sign = unet, slope, offset, sign
        self.rounds = counts_steps(unet)

    def forward(self, x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        timestep = self.slope * t + self.offset
        if self.rounds:
            timestep = timestep.round().clamp(0, self.slope + self.offset).long()
        else:
            timestep = torch.where((timestep - timestep.round()).abs() < WHOLE, timestep.round(), timestep)
        inputs = x.to(self.unet.dtype)
        output = self.unet(inputs, timestep, y if y.shape[1] else None, return_dict=False)[0]
        output = output[:, : x.shape[1]]  # any further channels are a learned variance
        return output if self.sign > 0 else -output
