"""Weights that no quantiser has packed: one safetensors file, or a network's own folder."""

from pathlib import Path
from typing import ClassVar

import torch
from attrs import frozen
from torch import Tensor, nn

from rcdm import BadInput
from rcdm.formats import Format, Packed, assembled, network_in, read_safetensors, safetensors_header
from rcdm.toolkit import reading_tensors, under
from rcdm_plugins.formats import folders
from rcdm_plugins.formats.checkpoint_names import converted


@frozen(kw_only=True)
class Safetensors(Format):
    """One file of floats, fp8 among them, under the network's own names or those of its original checkpoint."""

    general: ClassVar[bool] = True

    def recognises(self, path: Path) -> bool:
        return path.is_file() and (path.suffix.lower() == ".safetensors" or safetensors_header(path) is not None)

    def load(self, path: Path, like: nn.Module) -> nn.Module:
        if "rcdm" in (safetensors_header(path) or {}).get("__metadata__", {}):
            with reading_tensors(path, "checkpoint") as (_, stored):
                tensors = under("weights", stored)
        else:
            tensors = read_safetensors(path, mapped=True)
        # A converter would drop the scales in silence, and leave weights that are far too large.
        small = [name.removesuffix("weight") for name, x in tensors.items() if _is_fp8(x)]
        for name in (layer + key for layer in small for key in ("scale_weight", "weight_scale", "weight_scale_inv")):
            if name in tensors:
                raise BadInput(
                    f"{path} holds scales beside its weights, such as {name}, that no installed format reads"
                )
        return assembled(like, _kept_small(converted(tensors, network_in(like))), path)


@frozen(kw_only=True)
class Folder(Format):
    """A folder of floats, as `save_pretrained` writes it."""

    general: ClassVar[bool] = True

    def recognises(self, path: Path) -> bool:
        return path.is_dir()

    def load(self, path: Path, like: nn.Module) -> nn.Module:
        if quantisation := folders.quantisation_of(path):
            method = quantisation.get("quant_method")
            raise BadInput(f"{path} was quantised by {method!r:.60}, whose folders no installed format loads")
        folders.check_config(path, like)
        tensors = folders.folder_tensors(path)
        if rename := getattr(network_in(like), "_fix_state_dict_keys_on_load", None):  # older names of attention
            rename(tensors)
        return assembled(like, _kept_small(tensors), path)


def _is_fp8(x: Tensor) -> bool:
    return x.is_floating_point() and x.itemsize == 1


def _kept_small(tensors: dict[str, Tensor]) -> dict[str, Tensor | Packed]:
    """Weights of 8 bits stay so, and are cast for each call."""
    return {
        name: Packed(tuple(x.shape), {"values": x}, _cast)
        if _is_fp8(x) and x.ndim > 1 and name.endswith(".weight")
        else x
        for name, x in tensors.items()
    }


def _cast(tensors: dict[str, Tensor], dtype: torch.dtype) -> Tensor:
    return tensors["values"].to(dtype)
