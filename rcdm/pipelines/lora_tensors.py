"""A repair's patches as the tensors of a LoRA, and back. PEFT's scale for them is 1, since the file has no alphas."""

import functools
from collections.abc import Mapping

import torch
from attrs import evolve
from torch import Tensor

from rcdm.base.exceptions import BadInput
from rcdm.core.weight_files import safetensors_size
from rcdm.repairs.inside import Patch

METADATA = {"format": "pt"}


def lora_tensors(patches: Mapping[str, Patch], bias: bool, size: int | None = None) -> dict[str, Tensor]:
    """The tensors of a file of at most `size` bytes. PEFT wants a bias on every layer or on none."""
    useful = {name: x for name, x in patches.items() if len(x.down) or bias}
    factored = {name: _factored(x) for name, x in useful.items()}
    if size is None or safetensors_size(_named(factored, bias), METADATA) <= size:
        return _named(factored, bias)
    # Two factors take more room than a whole difference or a lone bias did, and the highest ranks pay for it.
    factored |= {name: _strongest_first(x) for name, x in useful.items() if x.up is None}
    while (excess := safetensors_size(_named(factored, bias), METADATA) - size) > 0:
        while excess > 0:
            name, x = max(factored.items(), key=lambda item: len(item[1].down))
            if len(x.down) == 1:
                raise BadInput(f"a LoRA for these {len(factored)} layers needs {size + excess:,} bytes; raise --size")
            assert x.up is not None
            factored[name] = evolve(x, down=x.down[:-1], up=x.up[:, :-1])
            excess -= x.down[-1].nbytes + x.up[:, -1].nbytes
    return _named(factored, bias)


def patch_in(tensors: Mapping[str, Tensor], name: str, like: Patch) -> Patch:
    """What a loader adds to the layer called `name`."""
    down, up = tensors[f"{name}.lora_A.weight"], tensors[f"{name}.lora_B.weight"].flatten(1)
    return evolve(like, down=down, up=up, bias=tensors.get(f"{name}.lora_B.bias", up.new_zeros(len(up))))


def _factored(patch: Patch) -> Patch:
    """The same term with two factors, of rank 1 or more, in one precision. No number is rounded again."""
    down, up, outputs = patch.down.cpu(), patch.up, len(patch.bias)
    if not len(down):
        down, up = down.new_zeros(1, *down.shape[1:]), down.new_zeros(outputs, 1)
    elif up is None and outputs <= down[0].numel():
        up = torch.eye(outputs, dtype=down.dtype)
    elif up is None:
        down, up = torch.eye(down[0].numel(), dtype=down.dtype).view(-1, *down.shape[1:]), down.flatten(1)
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in (down, up, patch.bias) if x.any()] or [torch.half])
    return evolve(patch, down=down.to(dtype), up=up.to("cpu", dtype), bias=patch.bias.to("cpu", dtype))


def _strongest_first(whole: Patch) -> Patch:
    left, values, right = torch.linalg.svd(whole.down.cpu().flatten(1).float(), full_matrices=False)
    down, dtype = (values[:, None] * right).view(-1, *whole.down.shape[1:]), whole.down.dtype
    return _factored(evolve(whole, down=down.to(dtype), up=left.to(dtype)))


def _named(factored: Mapping[str, Patch], bias: bool) -> dict[str, Tensor]:
    tensors = {}
    for name, x in factored.items():
        assert x.up is not None
        tensors[f"{name}.lora_A.weight"] = x.down
        tensors[f"{name}.lora_B.weight"] = x.up.reshape(*x.up.shape, *[1] * (x.down.ndim - 2))
        if bias:
            tensors[f"{name}.lora_B.bias"] = x.bias
    return tensors
