"""Faults in the weights."""

import copy
from typing import Literal

import torch
from attrs import frozen
from torch import nn

from rcdm import ErrorModel, option


@frozen(kw_only=True)
class Quantize(ErrorModel):
    """Every weight matrix and kernel is rounded to the nearest of 2^bits − 1 levels, symmetric about zero."""

    bits: int = option(4, "Bits a weight.", least=2, most=16, shown=True)
    scale: Literal["channel", "tensor"] = option("channel", "One scale for each output channel, or for each tensor.")

    @torch.no_grad()
    def weights(self, module: nn.Module) -> nn.Module:
        rounded = copy.deepcopy(module)
        for weight in rounded.parameters():
            if weight.ndim > 1 and weight.numel():
                axes = tuple(range(self.scale == "channel", weight.ndim))
                step = weight.abs().amax(axes, keepdim=True).clamp(min=1e-12) / (2 ** (self.bits - 1) - 1)
                weight.copy_((weight / step).round() * step)
        return rounded
