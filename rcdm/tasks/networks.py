"""Putting the network of a file in the place of a subject's own."""

import copy
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from attrs import evolve
from torch import Tensor, nn

from rcdm.base.exceptions import BadInput
from rcdm.config.options import component
from rcdm.core.format import Format, format_of, installed_formats
from rcdm.core.model import Model
from rcdm.core.skeleton import skeleton
from rcdm.core.weights import Layer, layers_of, network_in

_COMPARED_LAYERS = 16
_COMPARED_WEIGHTS = 2**16
_LEAST_LIKENESS = 0.3  # that of unrelated weights is near 0, and that of 2-bit or heavily pruned ones above 0.5


def format_named(name: str) -> Format:
    return component("format", name, path="format")


def format_for(out: Path) -> Format:
    """The format that the name of an output asks for. A name with no format's suffix is that of a folder."""
    found = (format for format in installed_formats() if format.suffix and out.name.lower().endswith(format.suffix))
    return next(found, None) or format_named("sdnq")


def with_network(subject: Any, path: str | Path) -> Any:
    """A Model or a pipeline that shares all with `subject` but its network, which is the one in `path`.

    Of several networks, the one that the file's weights are most like is replaced.
    """
    path = Path(path).expanduser()
    if isinstance(subject, Model):
        inner = network_in(subject.module)
        networks = dict(inner.named_children()) if isinstance(inner, nn.ModuleDict) else {"": inner}
        name, network = _loaded(path, networks, subject.device)
        return evolve(subject, module=skeleton(subject.module, {id(networks[name]): network}))
    from rcdm.pipelines import networks_of  # it imports diffusers, which is optional

    networks, twin, device = networks_of(subject), copy.copy(subject), subject._execution_device
    name, network = _loaded(path, networks, device)
    vars(twin)[name] = network
    if hasattr(networks[name], "_hf_hook"):
        from accelerate import cpu_offload_with_hook

        # An offloaded pipeline asks each part's hook for the device, and must not renew the hooks that it shares.
        cpu_offload_with_hook(network, device)
        vars(twin)["maybe_free_model_hooks"] = subject.maybe_free_model_hooks
    return twin


@torch.inference_mode(False)
def _loaded(path: Path, networks: Mapping[str, nn.Module], device: torch.device) -> tuple[str, nn.Module]:
    """The network in `path`, and the name of the one whose place it takes."""
    format, refusals, best = format_of(path), list[BadInput](), None
    for name, like in networks.items():
        try:
            network = format.load(path, network_in(like))
        except BadInput as refusal:
            refusals.append(refusal)
            continue
        likeness = _likeness(network, like)
        if likeness is None and len(networks) > 1:
            raise BadInput(f"{path} has no weights to compare, so it could be any of {', '.join(networks)}")
        if likeness is not None and likeness < _LEAST_LIKENESS:
            refusals.append(BadInput(f"{path} does not hold this network: it has its shapes, and unrelated weights"))
        elif best is None or (likeness or 0) > best[0]:
            best = likeness or 0, name, network
    if best is None:
        raise refusals[0]
    return best[1], nn.Module.to(best[2], device)  # diffusers' own `to` refuses some quantised networks


def _likeness(network: nn.Module, like: nn.Module) -> float | None:
    """The median cosine between the weights of some of their layers. None if they have none in common."""
    theirs = layers_of(network)
    shared = (layer for name, layer in layers_of(like).items() if name in theirs)
    own = [layer for layer in shared if any(x.ndim > 1 for key, x in layer.shapes().items() if key == "weight")]
    cosines = []
    for layer in own[:: len(own) // _COMPARED_LAYERS + 1]:
        a, b = _some_weights(layer), _some_weights(theirs[layer.name])
        if a.any() and b.any():
            cosines.append(float(torch.cosine_similarity(a, b, dim=0)))
    return statistics.median(cosines) if cosines else None


def _some_weights(layer: Layer) -> Tensor:
    return layer.parameters()["weight"].flatten()[:_COMPARED_WEIGHTS].cpu().double().nan_to_num(0, 0, 0)
