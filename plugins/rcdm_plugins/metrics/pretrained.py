"""Scores from pretrained feature networks."""

import pickle
from pathlib import Path
from typing import Any
from unittest import mock

import safetensors
import safetensors.torch
import torch
from attrs import frozen
from torch import Tensor
from torch.nn import functional as F

from rcdm import BadInput, Reference, Space, file_digest, option
from rcdm_plugins.metrics.features import FeatureMetric, Features

FID_SHA256 = "6726825d"
"""How the SHA-256 of the FID Inception weights begins, as their file's name records."""


def _weights(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, KeyError, pickle.UnpicklingError, safetensors.SafetensorError) as error:
        raise BadInput(f"{path} is truncated, or is not a file of plain tensors") from error


def _rgb(x: Tensor) -> Tensor:
    return x.expand(-1, 3, -1, -1)


@frozen(kw_only=True)
class Downloaded(FeatureMetric):
    weights: Path | None = option(None, "A local weights file, instead of a download.")

    def __attrs_post_init__(self) -> None:
        if self.weights and not self.weights.is_file():
            raise BadInput(f"weights: {self.weights}: no such file")


@frozen(kw_only=True)
class FID(Downloaded):
    """fid, precision and recall, on pytorch-fid's Inception. With any other weights the score is not called fid."""

    def _download(self, url: str) -> Path:
        path = Path(torch.hub.get_dir()) / "checkpoints" / url.rpartition("/")[2]  # where pytorch-fid keeps it too
        if not path.exists():
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                torch.hub.download_url_to_file(url, str(path), hash_prefix=FID_SHA256, progress=False)
            except (OSError, RuntimeError) as error:
                raise BadInput(
                    f"the FID Inception weights could not be downloaded from {url} ({error}). Fetch that file by "
                    "other means and give its path as the metric's `weights`, or choose another metric"
                ) from error
        return path

    def features(self, space: Space, fitted: Reference, device: torch.device) -> Features:
        from pytorch_fid import inception  # imports torchvision, which is slow

        path = self.weights or self._download(inception.FID_WEIGHTS_URL)
        state = _weights(path)
        try:
            # InceptionV3 takes no path, and fetches its weights through this one name.
            with mock.patch.object(inception, "load_state_dict_from_url", return_value=state):
                network = inception.InceptionV3().to(device).eval()
        except (RuntimeError, TypeError) as error:
            raise BadInput(f"{path} does not hold the weights of pytorch-fid's Inception") from error
        checksum = file_digest(path)[: len(FID_SHA256)]
        name, distance = ("inception", "fid") if checksum == FID_SHA256 else (f"inception-{checksum}", None)
        return Features(name, lambda x: network(_rgb(x))[0].flatten(1), distance=distance, chunk=50)


@frozen(kw_only=True)
class Timm(Downloaded):
    """fd_MODEL, precision and recall, on the pooled features of any timm model."""

    model: str = option("resnet18.a1_in1k", "The model's name in timm.")
    size: int | None = option(
        None, "The side that images are scaled to; by default the model's own.", least=8, most=1024
    )

    def features(self, space: Space, fitted: Reference, device: torch.device) -> Features:
        import timm  # slow to import

        name = self.model.removeprefix("timm/")
        source: dict[str, Any] = {"state_dict": _weights(self.weights)} if self.weights else {}
        try:
            network = timm.create_model(name, pretrained=True, num_classes=0, pretrained_cfg_overlay=source)
        except Exception as error:  # timm and the hub raise many kinds
            raise BadInput(f"timm model {name!r} could not be loaded: {error}") from error
        network = network.to(device, memory_format=torch.channels_last).eval()
        config = timm.data.resolve_model_data_config(network)
        mean, std = (torch.tensor(config[key], device=device)[:, None, None] for key in ("mean", "std"))
        size = self.size or config["input_size"][1]

        def embed(x: Tensor) -> Tensor:
            scaled = F.interpolate(_rgb(x), (size, size), mode="bilinear", antialias=size < max(x.shape[2:]))
            return network(((scaled - mean) / std).contiguous(memory_format=torch.channels_last))

        suffixes = (f"@{self.size}" if self.size else "", f"-{file_digest(self.weights)[:8]}" if self.weights else "")
        return Features(name + "".join(suffixes), embed, chunk=50)
