"""bitsandbytes' layers, and the folders that diffusers saves of them, which it loads only on a GPU."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
from attrs import frozen
from torch import Tensor, nn

from rcdm.formats import Format, Packed, is_from
from rcdm_plugins.formats import folders

_INT8 = torch.iinfo(torch.int8).max
_USUAL_THRESHOLD = 6.0
_LARGEST_BLOCK = 4096
_CPU_BLOCK = 32  # the rows that the library interleaves for a CPU with bfloat16 instructions
_TABLES = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_STATES = ("quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4")


@frozen(kw_only=True)
class Bitsandbytes(Format):
    """bitsandbytes' NF4, FP4 and int8."""

    def read(self, layer: Any) -> dict[str, Tensor] | None:
        weight: Any = layer._parameters.get("weight")
        if not is_from("bitsandbytes", weight):
            return None
        from bitsandbytes import functional

        values = weight.data.as_subclass(Tensor)
        if hasattr(weight, "SCB"):
            # A layer's first call moves the scales to its state, and one that keeps floats rounds them at each call.
            codes, scales = values, weight.SCB
            if values.is_floating_point():
                codes, scales, _ = functional.int8_vectorwise_quant(values.half())
            scales = layer.state.SCB if scales is None else scales
            values = _from_int8({"weight": codes, "SCB": scales.to(codes.device)}, torch.float32)
        elif getattr(state := weight.quant_state or layer.quant_state, "packing_format_for_cpu", False):
            values = _from_cpu_layout(values, state)
        else:
            values = functional.dequantize_4bit(values.to(state.absmax.device), state)
        return dict(layer.named_parameters(recurse=False)) | {"weight": values}

    def recognises(self, path: Path) -> bool:
        return folders.quantisation_of(path).get("quant_method") == "bitsandbytes"

    def load(self, path: Path, like: nn.Module) -> nn.Module:
        threshold = folders.quantisation_of(path).get("llm_int8_threshold", _USUAL_THRESHOLD)
        return folders.unpacked_folder(path, like, partial(_packed, threshold))


def _packed(threshold: float, prefix: str, tensors: dict[str, Tensor], wanted: Tensor) -> Packed | None:
    if f"{prefix}SCB" in tensors:
        if tensors.pop(f"{prefix}weight_format", torch.zeros(())).any():
            raise ValueError("its rows are in the order of one kind of GPU; save it with a newer bitsandbytes")
        own = {key: tensors.pop(prefix + key) for key in ("weight", "SCB")}
        return Packed(tuple(own["weight"].shape), own, _from_int8, partial(_rounded_inputs, float(threshold)))
    for name in _STATES:
        if (text := tensors.pop(f"{prefix}weight.{name}", None)) is not None:
            state = json.loads(text.numpy().tobytes())
            own = {key: tensors.pop(f"{prefix}weight.{key}") for key in _TABLES if f"{prefix}weight.{key}" in tensors}
            own["weight"] = tensors.pop(f"{prefix}weight").view(torch.uint8)
            return Packed(tuple(state["shape"]), own, partial(_from_4bit, state))
    return None


def _from_int8(tensors: dict[str, Tensor], _: torch.dtype) -> Tensor:
    return tensors["weight"] * (tensors["SCB"].float()[:, None] / _INT8)


def _rounded_inputs(threshold: float, x: Tensor) -> Tensor:
    """LLM.int8: each row is rounded to its own range, apart from the columns that hold an outlier."""
    rows = x.reshape(-1, x.shape[-1]).half()
    outliers = rows.abs() >= (threshold or torch.inf)
    largest = rows.masked_fill(outliers, 0).abs().amax(1, keepdim=True).float()
    rounded = (rows * (_INT8 / largest)).nan_to_num().round() * (largest / _INT8)
    return torch.where(outliers.any(0), x, rounded.view(x.shape))


def _from_4bit(state: dict[str, Any], tensors: dict[str, Tensor], _: torch.dtype) -> Tensor:
    scales = tensors["absmax"]
    if "nested_absmax" in tensors:
        levels = tensors["nested_quant_map"][scales.int()]
        scales = _scaled(levels, tensors["nested_absmax"], state["nested_blocksize"]) + state["nested_offset"]
    pairs = tensors["weight"].flatten()
    codes = torch.stack([pairs >> 4, pairs & 15], 1).flatten()[: torch.Size(state["shape"]).numel()]
    return _scaled(tensors["quant_map"][codes.int()], scales, state["blocksize"])


def _scaled(levels: Tensor, scales: Tensor, block: int) -> Tensor:
    """The last block may be short."""
    if not 0 < block <= _LARGEST_BLOCK or len(scales) != -(-len(levels) // block):
        raise ValueError(f"it has {len(scales)} scales for {len(levels)} values in blocks of {block}")
    return levels * scales.repeat_interleave(block)[: len(levels)]


def _from_cpu_layout(packed: Tensor, state: Any) -> Tensor:
    """On some CPUs a 4-bit layer's first call rearranges its codes and scales, which `dequantize_4bit` cannot undo."""
    outputs, inputs = state.shape
    halves = packed.view(torch.uint8).reshape(-1, _CPU_BLOCK)
    codes = torch.cat([halves & 15, halves >> 4], 1).view(-1, inputs // 2, _CPU_BLOCK, 2).transpose(1, 2)
    levels = state.code.float()[codes.int()].reshape(outputs, -1, state.blocksize)
    return (levels * state.absmax.T[..., None]).reshape(outputs, inputs)
