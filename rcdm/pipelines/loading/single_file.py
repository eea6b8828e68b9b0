"""Single-file checkpoints, which hold a pipeline's network and sometimes its decoder and text encoders."""

from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from rcdm.base.exceptions import BadInput
from rcdm.core.assembly import PlainTensors, assembled
from rcdm.core.format import format_of
from rcdm.core.weight_files import safetensors_header
from rcdm.core.weights import network_in

HOW_TO_NAME = "Name the folder or hub repository of its pipeline with --set predictor.config=PIPELINE"

_LOADED_FROM = "_rcdm_checkpoint"


def is_single_file(path: Path) -> bool:
    """Whether it is a file of weights that is not one of rcdm's own checkpoints."""
    header = safetensors_header(path)
    return "rcdm" not in header.get("__metadata__", {}) if header else path.suffix == ".gguf" and path.is_file()


def checkpoint_of(network: nn.Module) -> Path | None:
    """The single file that rcdm loaded this network from."""
    return vars(network_in(network)).get(_LOADED_FROM)


def _mapped(path: Path) -> dict[str, Tensor]:
    """Nothing is read until it is used. A file of another kind holds a network alone."""
    try:
        return safetensors.torch.load_file(path) if safetensors_header(path) else {}
    except safetensors.SafetensorError as error:
        raise BadInput(f"{path} is truncated or damaged ({error})") from error


def usual_config(path: Path) -> str:
    """The pipeline on the hub that diffusers takes such a checkpoint to belong to."""
    from diffusers.loaders import single_file_utils as known

    tensors = _mapped(path)
    try:
        kind = known.infer_diffusers_model_type(tensors)
    except (LookupError, ValueError):
        kind = None
    if kind is None or (kind == "v1" and known.CHECKPOINT_KEY_NAMES["v1"] not in tensors):  # its answer for all else
        raise BadInput(f"{path} was not written by rcdm, and its family is not known. {HOW_TO_NAME}")
    return known.DIFFUSERS_DEFAULT_PIPELINE_PATHS[kind]["pretrained_model_name_or_path"]


def network_from(path: Path, empty: nn.Module) -> nn.Module:
    """Floats of any width, such as fp8, become those of `empty`. A quantised format's layers stay as they are."""
    format = format_of(path)
    network = format.load(path, empty)
    if format.general:
        network = assembled(empty, PlainTensors(network), path)
        vars(network)[_LOADED_FROM] = path
    return network


def other_part_from(path: Path, cls: Any, part: str, config: str, dtype: torch.dtype) -> nn.Module | None:
    """A decoder or a text encoder, or None if the file does not hold it."""
    from diffusers.loaders import single_file_utils as known

    tensors, options = _mapped(path), {"config": config, "subfolder": part, "torch_dtype": dtype}
    if part == "vae" and any(name.startswith(tuple(known.LDM_VAE_KEYS)) for name in tensors):
        module = cls.from_single_file(tensors, **options)
    elif known.is_clip_model_in_single_file(cls, tensors):
        module = known.create_diffusers_clip_model_from_ldm(cls, tensors, **options)
    elif cls.__name__.startswith("T5") and known.is_t5_in_single_file(tensors):
        module = known.create_diffusers_t5_model_from_checkpoint(cls, tensors, **options)
    else:
        return None
    if missing := [name for name, x in module.named_parameters() if x.is_meta]:
        raise BadInput(f"the {part} in {path} lacks {len(missing)} of its weights, such as {missing[0]}")
    return module
