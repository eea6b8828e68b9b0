"""Which few layers to keep in high precision, and what doing so was measured to give."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from rcdm.core.weights import Layer, is_plain, layers_of
from rcdm.diagnosis.borrowing import layer_in_place_of
from rcdm.diagnosis.pairs import WORTH_SAYING, pairs_of
from rcdm.diagnosis.trials import Trials

_KEPT_SHARE, _MOST_KEPT = 0.8, 5


def worth_keeping(shares: dict[str, float], trials: Trials) -> tuple[list[str], float | None]:
    """The worst layers, and the PSNR of the subject as it runs with the healthy ones in their places, if that helps."""
    degraded, healthy = trials.program.module, trials.healthy and trials.healthy.module
    if not (trials.pairs and isinstance(degraded, nn.Module) and isinstance(healthy, nn.Module)):
        return [], None
    keep: list[str] = []
    while len(keep) < min(_MOST_KEPT, len(shares)) and sum(map(shares.__getitem__, keep)) < _KEPT_SHARE:
        keep.append(list(shares)[len(keep)])
    ours, theirs = layers_of(degraded), layers_of(healthy)
    pairs = [(ours[name], theirs[name]) for name in keep]
    if not all(_is_whole(*pair) or all(map(is_plain, pair[0].module.parameters(False))) for pair in pairs):
        return [], None
    with _replaced(degraded, pairs), torch.compiler.set_stance("force_eager"):
        psnr = pairs_of(trials.program, trials.runs).psnr
    return (keep, psnr) if psnr >= trials.pairs.psnr + WORTH_SAYING else ([], None)


def _is_whole(ours: Layer, theirs: Layer) -> bool:
    """Whether one module can stand in for the other: neither is part of a fused one, and it holds no other layers."""
    return ours.rows == theirs.rows == slice(None) and not list(theirs.module.children())


@contextmanager
def _replaced(network: nn.Module, pairs: Sequence[tuple[Layer, Layer]]) -> Iterator[None]:
    with ExitStack() as undo:
        for ours, theirs in pairs:
            if _is_whole(ours, theirs):
                for name in [name for name, x in network.named_modules(remove_duplicate=False) if x is ours.module]:
                    undo.callback(network.set_submodule, name, ours.module)
                    network.set_submodule(name, layer_in_place_of(ours.module, theirs.module))
                continue
            for key, values in theirs.parameters().items():
                parameter = ours.module.get_parameter(key)
                mended = parameter.detach().clone()
                mended[ours.rows if mended.ndim else ()] = values.to(mended)
                undo.callback(setattr, ours.module, key, parameter)
                setattr(ours.module, key, nn.Parameter(mended, requires_grad=False))
        yield
