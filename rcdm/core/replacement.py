"""Loading a file in the place of one of a subject's networks."""

import statistics
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from rcdm.base.exceptions import BadInput
from rcdm.core.format import format_of
from rcdm.core.timed_format import TimedFormat, whole_network
from rcdm.core.weights import Layer, layers_of, network_in

_COMPARED_LAYERS = 16
_COMPARED_WEIGHTS = 2**16
_LEAST_LIKENESS = 0.3  # that of unrelated weights is near 0, and that of 2-bit or heavily pruned ones above 0.5


@torch.inference_mode(False)
def replacements(
    path: Path, networks: Mapping[str, nn.Module], device: torch.device
) -> dict[str, tuple[nn.Module, nn.Module]]:
    """For each of the `networks` that `path` holds, the module inside its wrappers, and what takes that one's place."""
    named = [x for x in sorted(path.glob("*")) if x.stem in networks] if path.is_dir() and len(networks) > 1 else []
    found = {}
    for place, candidates in [(x, {x.stem: networks[x.stem]}) for x in named] or [(path, dict(networks))]:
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
