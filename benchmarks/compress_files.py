"""Files as users load them, with no rcdm, and the files that each format's own library writes."""

import json
import os
from pathlib import Path

import gguf
import torch
from compress_plans import layers_in
from compress_subjects import Subject
from diffusers import ComfyQuantizationConfig, GGUFQuantizationConfig
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES, FromOriginalModelMixin
from safetensors.torch import save_file
from torch import nn

SUFFIXES = {"sdnq": "", "gguf": ".gguf", "comfy": ".safetensors"}
_Q4_BLOCK = 32

os.environ.setdefault("SDNQ_USE_TORCH_COMPILE", "0")  # it would compile anew for every setting and shape


def weights_file(path: Path) -> Path:
    return path / "diffusion_pytorch_model.safetensors" if path.is_dir() else path


def load(subject: Subject, format: str, path: Path) -> nn.Module:
    cls = type(subject.network)
    if format == "sdnq":
        return cls.from_pretrained(path, torch_dtype=torch.float32)
    config = GGUFQuantizationConfig if format == "gguf" else ComfyQuantizationConfig
    dtype = torch.float32 if format == "gguf" else torch.bfloat16
    # diffusers does not list this class for from_single_file. The file has its own names, so nothing is converted.
    SINGLE_FILE_LOADABLE_CLASSES[cls.__name__] = {"checkpoint_mapping_fn": lambda checkpoint, **_: checkpoint}
    return FromOriginalModelMixin.from_single_file.__func__(
        cls,
        str(path),
        config=subject.source,
        subfolder=subject.part,
        quantization_config=config(compute_dtype=dtype),
        dtype=dtype,
    )


def write_q4_0(network: nn.Module, path: Path) -> Path:
    """Every matrix whose rows Q4_0 takes, by the `gguf` package. All else is F16."""
    writer, kind = gguf.GGUFWriter(path, "diffusion"), gguf.GGMLQuantizationType.Q4_0
    for name, x in network.state_dict().items():
        if x.ndim == 2 and x.shape[1] % _Q4_BLOCK == 0:
            writer.add_tensor(name, gguf.quantize(x.numpy(), kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, x.half().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_nvfp4(network: nn.Module, path: Path, keep_ends: bool) -> Path:
    """Every linear layer by comfy-kitchen, or all but the first and the last. All else is bf16."""
    from comfy_kitchen.tensor import TensorCoreNVFP4Layout

    tensors, names = {name: x.bfloat16() for name, x in network.state_dict().items()}, list(layers_in(network))
    for name in names[1:-1] if keep_ends else names:
        own = TensorCoreNVFP4Layout.state_dict_tensors(*TensorCoreNVFP4Layout.quantize(tensors[f"{name}.weight"]))
        tensors |= {f"{name}.weight{suffix}": x.contiguous() for suffix, x in own.items()}
        tensors[f"{name}.comfy_quant"] = torch.tensor(list(json.dumps({"format": "nvfp4"}).encode()), dtype=torch.uint8)
    save_file(tensors, path)
    return path
