"""Layers that a quantising library has put into a network, and the folders that diffusers saves of them."""

from pathlib import Path
from typing import Any, ClassVar

import torch
from attrs import frozen
from torch import Tensor, nn

from rcdm import BadInput
from rcdm.formats import Format, PlainTensors, is_from, layers_of, network_in, skeleton
from rcdm_plugins.formats import folders

_PROBES_AT_ONCE = 1024


@frozen(kw_only=True)
class _Library(Format):
    """A library that loads its own folders, which diffusers marks with this `quant_method`."""

    method: ClassVar[str]

    def recognises(self, path: Path) -> bool:
        return folders.quantisation_of(path).get("quant_method") == self.method

    def load(self, path: Path, like: nn.Module) -> nn.Module:
        like = network_in(like)
        if not folders.config_of(like):
            raise BadInput(f"{path} does not hold this network, which is not one of diffusers'")
        folders.check_config(path, like)
        try:
            network, missing = self._from_folder(path, like)
        except (BadInput, MemoryError):
            raise
        except Exception as error:  # each library has errors of its own for a file that is damaged
            raise BadInput(f"{path} could not be loaded with {self.name}: {error}") from error
        if missing:
            raise BadInput(f"{path} does not hold this network: it lacks {min(missing)}")
        layers = layers_of(network)
        for name, own in layers_of(like).items():
            if is_from("rcdm", own.module):  # such as a class embedding that takes one-hot rows
                network.set_submodule(name, twin := skeleton(own.module))
                twin.load_state_dict(layers[name].parameters(), assign=True)
        wanted = PlainTensors(like).shapes
        for name, x in PlainTensors(network).shapes.items():
            if name in wanted and x.shape != wanted[name].shape:
                raise BadInput(f"{path} does not hold this network: its {name} has the shape {tuple(x.shape)}")
        return network.eval().requires_grad_(False)

    def _from_folder(self, path: Path, like: Any) -> tuple[nn.Module, list[str]]:
        """The network, and the names of the tensors that the folder lacks."""
        raise NotImplementedError


@frozen(kw_only=True)
class TorchAO(_Library):
    """torchao's tensors: int8, int4, fp8 and the rest."""

    method: ClassVar[str] = "torchao"

    def read(self, layer: nn.Module) -> dict[str, Tensor] | None:
        weight: Any = layer._parameters.get("weight")
        if not is_from("torchao", weight):
            return None
        if hasattr(weight, "get_original_weight"):  # NF4, whose `dequantize` is something else
            values = weight.get_original_weight()
        elif type(weight).dequantize is Tensor.dequantize:
            values = _by_multiplying(weight)
        else:
            input_scale = getattr(weight, "act_pre_scale", None)
            values = weight.dequantize() if input_scale is None else weight.dequantize() * input_scale
        return dict(layer.named_parameters(recurse=False)) | {"weight": values}

    def _from_folder(self, path: Path, like: Any) -> tuple[nn.Module, list[str]]:
        folders.check_index(path)
        options = {"use_safetensors": True, "local_files_only": True, "output_loading_info": True}
        network, report = type(like).from_pretrained(path, dtype=like.dtype, **options)
        return network, report["missing_keys"]


def _by_multiplying(weight: Tensor) -> Tensor:
    """The layouts of int4 are known only to their kernels, which are asked for each column."""
    if weight.device.type == "cpu" and "Opaque" not in type(weight).__name__ and torch.cuda.is_available():
        weight = weight.to("cuda")  # it is offloaded, and its kernel needs the GPU
    columns = torch.arange(weight.shape[1], device=weight.device)
    with torch.autocast(weight.device.type, enabled=False):
        probes = ((some[:, None] == columns).to(weight.dtype) for some in columns.split(_PROBES_AT_ONCE))
        return torch.cat([nn.functional.linear(x, weight) for x in probes]).T


@frozen(kw_only=True)
class Quanto(_Library):
    """optimum-quanto's layers, frozen or not."""

    method: ClassVar[str] = "quanto"
    _MAP: ClassVar[str] = "quanto_qmap.json"  # in a folder that the library saved itself

    def read(self, layer: nn.Module) -> dict[str, Tensor] | None:
        if not is_from("optimum.quanto", layer):
            return None
        own: dict[str, Tensor] = dict(layer.named_parameters(recurse=False))
        weight: Any = layer.qweight
        return own if weight is None else own | {"weight": weight.dequantize()}

    def recognises(self, path: Path) -> bool:
        return super().recognises(path) or (path / self._MAP).is_file()

    def _from_folder(self, path: Path, like: Any) -> tuple[nn.Module, list[str]]:
        from accelerate import init_empty_weights
        from optimum.quanto import requantize

        with init_empty_weights():
            network = type(like).from_config(like.config).to(like.dtype)
        tensors = {name: x.clone() for name, x in folders.folder_tensors(path).items()}
        stored = {name.partition("._")[0] for name in tensors}
        missing = [name for name in network.state_dict() if name not in stored]
        kind = {"weights": f"q{folders.quantisation_of(path).get('weights_dtype')}", "activations": "none"}
        quantised = {name.partition(".weight._")[0]: kind for name in tensors if ".weight._" in name}
        requantize(network, tensors, folders.read_json(path / self._MAP) or quantised, torch.device("cpu"))
        return network, missing


@frozen(kw_only=True)
class Layerwise(Format):
    """diffusers' layerwise casting, which stores a layer in fp8 and casts it for each call."""

    def read(self, layer: nn.Module) -> dict[str, Tensor] | None:
        hook = getattr(vars(layer).get("_diffusers_hook"), "hooks", {}).get("layerwise_casting")
        if hook is None:
            return None
        return {key: x.to(hook.compute_dtype) for key, x in layer.named_parameters(recurse=False)}
