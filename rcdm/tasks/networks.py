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
from rcdm.core.timed_format import TimedFormat, whole_network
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

    Of several networks, the one that the file's weights are most like is replaced. A folder that holds a file or a
    folder named after any of them, such as `transformer_2.gguf`, replaces each of those.
    """
    path = Path(path).expanduser()
    if isinstance(subject, Model):
        inner = network_in(subject.module)
        networks = dict(inner.named_children()) if isinstance(inner, nn.ModuleDict) else {"": subject.module}
        loaded = _replacements(path, networks, subject.device).values()
        return evolve(subject, module=skeleton(subject.module, {id(like): network for like, network in loaded}))
    from rcdm.pipelines import networks_of  # it imports diffusers, which is optional

    networks, twin, device = networks_of(subject), copy.copy(subject), subject._execution_device
    for name, (like, network) in _replacements(path, networks, device).items():
        vars(twin)[name] = skeleton(networks[name], {id(like): network})
        if hasattr(networks[name], "_hf_hook"):
            from accelerate import cpu_offload_with_hook

            # An offloaded pipeline asks each part's hook for the device, and must not renew the hooks that it shares.
            cpu_offload_with_hook(vars(twin)[name], device)
            vars(twin)["maybe_free_model_hooks"] = subject.maybe_free_model_hooks
    return twin


@torch.inference_mode(False)
def _replacements(
    path: Path, networks: Mapping[str, nn.Module], device: torch.device
) -> dict[str, tuple[nn.Module, nn.Module]]:
    """For each of the `networks` that `path` holds, the module inside its wrappers, and what takes that one's place."""
    named = [x for x in sorted(path.glob("*")) if x.stem in networks] if path.is_dir() and len(networks) > 1 else []
    found = {}
    for place, candidates in [(x, {x.stem: networks[x.stem]}) for x in named] or [(path, networks)]:
        name, like, network = _loaded(place, candidates)
        if name in found:
            raise BadInput(f"{path} holds more than one {name}")
        found[name] = like, nn.Module.to(network, device)  # diffusers' own `to` refuses some quantised networks
    return found


def _loaded(path: Path, networks: Mapping[str, nn.Module]) -> tuple[str, nn.Module, nn.Module]:
    format, refusals, best = format_of(path), list[BadInput](), None
    for name, wrapped in networks.items():
        like = whole_network(wrapped) if isinstance(format, TimedFormat) else network_in(wrapped)
        try:
            network = format.load(path, like)
        except BadInput as refusal:
            refusals.append(refusal)
            continue
        likeness = _likeness(network, like)
        if likeness is None and len(networks) > 1:
            raise BadInput(f"{path} could be any of {', '.join(networks)}; give a folder that has it under its name")
        if likeness is not None and likeness < _LEAST_LIKENESS:
            refusals.append(BadInput(f"{path} does not hold this network: it has its shapes, and unrelated weights"))
        elif best is None or (likeness or 0) > best[0]:
            best = likeness or 0, (name, like, network)
    if best is None:
        raise refusals[0]
    return best[1]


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
