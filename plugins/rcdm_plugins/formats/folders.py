"""A network's own folder, as `save_pretrained` leaves it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rcdm import BadInput
from rcdm.formats import Packed, PlainTensors, assembled, network_in, read_safetensors

CONFIG = "config.json"
WEIGHTS = "diffusion_pytorch_model.safetensors"
QUANTISATION = "quantization_config"

_LARGEST_CONFIG = 20_000_000  # bytes


def read_json(path: Path) -> dict[str, Any]:
    """An empty table if there is no such file."""
    if not path.is_file():
        return {}
    if path.stat().st_size > _LARGEST_CONFIG:
        raise BadInput(f"{path} is past the limit of {_LARGEST_CONFIG:,} bytes for a configuration")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is truncated or damaged ({error})") from error
    if not isinstance(content, dict):
        raise BadInput(f"{path} is not a configuration")
    return content


def quantisation_of(folder: Path) -> dict[str, Any]:
    found = read_json(folder / CONFIG).get(QUANTISATION) or read_json(folder / f"{QUANTISATION}.json")
    if not isinstance(found, dict):
        raise BadInput(f"the {QUANTISATION} of {folder} is damaged")
    return found


def config_of(network: Any) -> dict[str, Any]:
    """What `from_pretrained` builds the network from, without where it came from. Empty unless it is diffusers'."""
    config = json.loads(network.to_json_string()) if hasattr(network, "to_json_string") else {}
    public = ("_class_name", "_diffusers_version")
    return {key: x for key, x in config.items() if key in public or not (key.startswith("_") or key == QUANTISATION)}


def check_config(folder: Path, like: nn.Module) -> None:
    """Refuse a folder from which `from_pretrained` would build another network than `like`."""
    own, theirs = config_of(network_in(like)), read_json(folder / CONFIG)
    for key in sorted(own.keys() & theirs.keys() - {"_diffusers_version"}):
        if own[key] != theirs[key]:
            problem = f"its {key} is {theirs[key]!r:.60}, and the network's is {own[key]!r}"
            raise BadInput(f"{folder} does not hold this network: {problem}")


def check_index(folder: Path) -> None:
    """Before a library opens a folder: it follows an index to any file, and unpickles one that is not safetensors."""
    files = {file.name for file in weight_files(folder)}
    for index in folder.glob(f"{WEIGHTS}.index.json"):
        shards = read_json(index).get("weight_map")
        if not isinstance(shards, dict) or not set(map(str, shards.values())) <= files:
            raise BadInput(f"{index} names files other than the safetensors files beside it")


def weight_files(folder: Path) -> list[Path]:
    """The one file or the shards of a folder: those of the full weights if it also has a variant, such as fp16."""
    files = sorted(folder.glob("*.safetensors"))
    if not files:
        hint = (
            "give the folder of its network" if (folder / "model_index.json").exists() else "pickles are never opened"
        )
        raise BadInput(f"{folder} holds no safetensors file; {hint}")
    plainest = min(file.name.count(".") for file in files)
    files = [file for file in files if file.name.count(".") == plainest]
    return [folder / WEIGHTS] if folder / WEIGHTS in files else files


def folder_tensors(folder: Path) -> dict[str, Tensor]:
    """They are mapped from the files, and not yet read."""
    tensors: dict[str, Tensor] = {}
    for file in weight_files(folder):
        shard = read_safetensors(file, mapped=True)
        if not shard.keys().isdisjoint(tensors):
            raise BadInput(f"{folder} holds more than one set of weights; name the file to load")
        tensors |= shard
    return tensors


def unpacked_folder(
    folder: Path, like: nn.Module, packed: Callable[[str, dict[str, Tensor], Tensor], Packed | None]
) -> nn.Module:
    """The network of a folder in which some weights are packed.

    `packed(prefix, tensors, plain weight's shape)` takes those of one layer out of `tensors`, if it is such a layer.
    """
    check_config(folder, like)
    tensors, weights = folder_tensors(folder), dict[str, Tensor | Packed]()
    shapes = PlainTensors(like).shapes
    plain = {name: tensors.pop(name) for name in shapes if name in tensors and not name.endswith(".weight")}
    for name in shapes:
        if name in tensors:
            try:
                if weight := packed(name.removesuffix("weight"), tensors, shapes[name]):
                    # Unpacking with no data checks that the tensors fit each other.
                    empty = {key: x.to("meta") for key, x in weight.tensors.items()}
                    weight.unpack(empty, torch.float32).reshape(weight.shape)
                    weights[name] = weight
            except (ValueError, TypeError, RuntimeError, LookupError, AttributeError, ArithmeticError) as error:
                raise BadInput(
                    f"{folder} does not hold this network's {name} in a way that can be read: {error}"
                ) from error
    return assembled(like, weights | plain | tensors, folder)
