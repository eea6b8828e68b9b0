"""The names that a network's arguments have as the inputs of an ONNX file."""

import inspect
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

# What exporters and networks call the two arguments that every call has.
LATENTS = ("sample", "hidden_states", "x", "latent_model_input", "latents", "latent", "inputs", "input")
TIMES = ("timestep", "timesteps", "t", "time")


def flat_arguments(bound: inspect.BoundArguments) -> dict[str, Any]:
    """Every value of a call, in order, under a path such as `added_cond_kwargs.text_embeds` or `residuals.0`."""
    return {path: x for name, value in bound.arguments.items() for path, x in _flat(name, value)}


def _flat(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) or type(value) in (list, tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flat(f"{path}.{key}", item)
    else:
        yield path, value


def tensors_in(arguments: dict[str, Any]) -> dict[str, Tensor]:
    return {path: x for path, x in arguments.items() if isinstance(x, Tensor)}


def numbers_in(arguments: dict[str, Any]) -> dict[str, float]:
    """The plain numbers and switches of a call. An export fixes their values."""
    return {path: x for path, x in arguments.items() if isinstance(x, int | float) and path != "return_dict"}


def input_names(paths: Iterable[str]) -> dict[str, str]:
    """A value in a dict goes by its own key, as other exporters name it, unless two would then share a name."""
    short = {path: key if (key := path.rpartition(".")[2]).isidentifier() else path for path in paths}
    uses = Counter(short.values())
    return {path: name if uses[name] == 1 else path for path, name in short.items()}


def first_of(names: Iterable[str], among: Iterable[str]) -> str | None:
    present = set(among)
    return next((name for name in names if name in present), None)


def matched(inputs: Iterable[str], paths: Iterable[str]) -> dict[str, str | None]:
    """The path of the argument that each of a file's inputs takes, or None if there is no such argument."""
    own = input_names(paths)
    known = {path: path for path in own} | {name: path for path, name in own.items()}
    found = {name: known.get(name) for name in inputs}
    for synonyms in (LATENTS, TIMES):
        name = first_of(synonyms, (name for name, path in found.items() if path is None))
        if name:
            found[name] = first_of(synonyms, own.keys() - found.values())
    return found
