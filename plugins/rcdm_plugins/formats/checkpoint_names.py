"""A checkpoint's original tensor names, which diffusers' own converters map to those of a network."""

import bisect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from attrs import frozen
from torch import Tensor, nn

from rcdm import BadInput
from rcdm.formats import PlainTensors

_PREFIX = "model.diffusion_model."  # of the network's tensors, in a checkpoint that holds other parts too
_THIN = 2  # entries along each axis of a row are enough to show whether a converter moves columns


@frozen(eq=False)
class Entry:
    """A tensor of a file: the rows of the network's tensors `parts`, stacked and then put in `order`."""

    shape: tuple[int, ...]
    parts: tuple[str, ...]
    order: Tensor | None = None

    def stacked(self, rows: Sequence[Tensor]) -> Tensor:
        whole = rows[0] if len(rows) == 1 else torch.cat(list(rows))
        return whole if self.order is None else whole[self.order.to(whole.device)]

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        return self.stacked([x.reshape(-1, *self.shape[1:]) for x in parts]).reshape(self.shape)


def converter_of(network: nn.Module) -> Callable[..., dict[str, Tensor]] | None:
    """What `from_single_file` converts a checkpoint with, or None if it does not take this network."""
    if not hasattr(network, "from_single_file"):
        return None
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES as known

    names = [cls.__name__ for cls in type(network).__mro__]
    return next((known[name]["checkpoint_mapping_fn"] for name in names if name in known), None)


def converted(tensors: Mapping[str, Tensor], like: nn.Module) -> dict[str, Tensor]:
    """A file's tensors under the names that `like` has for them. Those of another network keep their own."""
    own = {name: x for name, x in tensors.items() if name.startswith(_PREFIX)} or dict(tensors)
    bare = {name.removeprefix(_PREFIX): x for name, x in own.items()}
    convert = converter_of(like)
    if convert is None or bare.keys() <= PlainTensors(like).shapes.keys():
        return bare
    config: Any = like.config
    try:
        return convert(checkpoint=own, config=dict(config)) or bare
    except (LookupError, ValueError, RuntimeError, TypeError):  # the caller finds what is missing, and names it
        return bare


def entries_of(checkpoint: Mapping[str, Sequence[int]], own: Mapping[str, Tensor], like: nn.Module) -> dict[str, Entry]:
    """How a checkpoint of these shapes holds the network's `own` tensors, of which only the shapes are read.

    The converter is run on tensors of indices that have every row but few columns, so that any size is cheap.
    """
    names = list(checkpoint)
    thin = [(*shape[:1], *(min(side, _THIN) for side in shape[1:])) for shape in checkpoint.values()]
    starts = [0, *itertools.accumulate(map(math.prod, thin))]
    indices = {name: torch.arange(*starts[at : at + 2]).view(thin[at]) for at, name in enumerate(names)}
    moved = converted(indices, like)
    taken: dict[int, dict[str, Tensor]] = {}
    for part, x in own.items():
        if part not in moved or moved[part].dtype != torch.int64:
            raise _untraceable(part)
        at = bisect.bisect(starts, int(moved[part].min()), 1, len(names)) - 1
        found, width = moved[part].flatten() - starts[at], math.prod(thin[at][1:])
        rows = found[::width] // width
        whole_rows = torch.equal(found, (rows[:, None] * width + torch.arange(width)).flatten())
        if not whole_rows or len(rows) * math.prod(checkpoint[names[at]][1:]) != x.numel():
            raise _untraceable(part)
        taken.setdefault(at, {})[part] = rows
    return {names[at]: _entry(tuple(checkpoint[names[at]]), taken[at]) for at in sorted(taken)}


def _entry(shape: tuple[int, ...], taken: dict[str, Tensor]) -> Entry:
    parts = sorted(taken, key=lambda part: int(taken[part].min()))
    rows, order = torch.cat([taken[part] for part in parts]).sort()
    if not torch.equal(rows, torch.arange(math.prod(shape[:1]))):
        raise _untraceable(parts[0])
    return Entry(shape, tuple(parts), None if torch.equal(order, rows) else order)


def _untraceable(part: str) -> BadInput:
    return BadInput(
        f"the checkpoint's own names cannot be written, since {part} is not made of whole rows of one of its tensors. "
        "Give a diffusers folder as the source, and the file will have diffusers' names"
    )
