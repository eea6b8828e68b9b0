"""Scores from pretrained feature networks."""

import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from attrs import frozen
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from rcdm import BadInput, Data, Reference, Space, option, seeded_torch
from rcdm.toolkit import file_digest
from rcdm_plugins.metrics.features import FeatureMetric, Features

FID_SHA256 = "6726825d"
"""How the SHA-256 of the FID Inception weights begins, as their file's name records."""

_OWN_TRANSFORM = "own_transform"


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


def _inception() -> nn.Module:
    """pytorch-fid's network up to its pooled features. Its own constructor takes no file, and always downloads."""
    import torchvision  # slow to import
    from pytorch_fid import inception

    network = torchvision.models.Inception3(1008, aux_logits=False, init_weights=False)
    network.Mixed_5b = inception.FIDInceptionA(192, 32)
    network.Mixed_5c = inception.FIDInceptionA(256, 64)
    network.Mixed_5d = inception.FIDInceptionA(288, 64)
    for block, width in zip("bcde", (128, 160, 160, 192), strict=True):
        network.add_module(f"Mixed_6{block}", inception.FIDInceptionC(768, width))
    network.Mixed_7b = inception.FIDInceptionE_1(1280)
    network.Mixed_7c = inception.FIDInceptionE_2(2048)
    return network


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
        with seeded_torch("inception"):
            network = _inception()
        try:
            network.load_state_dict(state)
        except (RuntimeError, TypeError) as error:
            raise BadInput(f"{path} does not hold the weights of pytorch-fid's Inception") from error
        checksum = file_digest(path)[: len(FID_SHA256)]
        name, distance = ("inception", "fid") if checksum == FID_SHA256 else (f"inception-{checksum}", None)
        network.fc = nn.Identity()
        network.to(device).eval()

        def embed(x: Tensor) -> Tensor:
            return network(2 * F.interpolate(_rgb(x), (299, 299), mode="bilinear") - 1)

        return Features(name, embed, distance=distance, chunk=50)


@frozen(kw_only=True)
class Timm(Downloaded):
    """fd_MODEL, precision and recall, on the pooled features of any timm model."""

    model: str = option("resnet18.a1_in1k", "The model's name in timm.")
    size: int | None = option(
        None, "The side that images are scaled to; by default the model's own.", least=8, most=1024
    )

    def fit(self, data: Data, device: torch.device) -> Reference:
        return {_OWN_TRANSFORM: torch.ones(())}

    def _network(self, name: str) -> nn.Module:
        import timm  # slow to import

        source: dict[str, Any] = {"state_dict": _weights(self.weights)} if self.weights else {}
        create = partial(timm.create_model, name, pretrained=True, num_classes=0, pretrained_cfg_overlay=source)
        try:
            with seeded_torch("timm"):
                network = create()
                # A transformer is built for one size, and timm resamples its position embeddings for another.
                return (
                    create(img_size=self.size)
                    if self.size and network.pretrained_cfg.get("fixed_input_size")
                    else network
                )
        except Exception as error:  # timm and the hub raise many kinds
            raise BadInput(f"timm model {name!r} could not be loaded: {error}") from error

    def features(self, space: Space, fitted: Reference, device: torch.device) -> Features:
        import timm.data

        name = self.model.removeprefix("timm/")
        network = self._network(name).to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        config = timm.data.resolve_model_data_config(network)
        if self.size:
            config["input_size"] = (3, self.size, self.size)
        of_format_1 = "mean" in fitted and _OWN_TRANSFORM not in fitted
        prepare = (
            partial(_stretched, config) if of_format_1 else partial(_transformed, timm.data.create_transform(**config))
        )

        def embed(x: Tensor) -> Tensor:
            return network(prepare(_rgb(x)).to(device, memory_format=torch.channels_last))

        try:
            with torch.no_grad():
                embed(torch.zeros(1, *space.shape, device=device))
        except (RuntimeError, AssertionError) as error:
            side = config["input_size"][1]
            raise BadInput(f"timm model {name!r} cannot take a side of {side} ({error}); set another size") from error
        suffixes = (f"@{self.size}" if self.size else "", f"-{file_digest(self.weights)[:8]}" if self.weights else "")
        return Features(name + "".join(suffixes), embed, chunk=50)


def _transformed(transform: Callable[[Image.Image], Tensor], x: Tensor) -> Tensor:
    """Images as the model saw them when it was evaluated: its own interpolation, crop and normalisation."""
    pixels = (255 * x).round().byte().permute(0, 2, 3, 1).cpu().numpy()
    return torch.stack([transform(Image.fromarray(image)) for image in pixels])


def _stretched(config: dict[str, Any], x: Tensor) -> Tensor:
    """Images as the references of format 1 saw them. Samples must be prepared as their reference was."""
    side = config["input_size"][1]
    mean, std = (x.new_tensor(config[key])[:, None, None] for key in ("mean", "std"))
    return (F.interpolate(x, (side, side), mode="bilinear", antialias=side < max(x.shape[2:])) - mean) / std
