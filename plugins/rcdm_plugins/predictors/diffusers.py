"""Other people's networks, through diffusers."""

from typing import Any

import torch
from attrs import evolve, frozen
from torch import Tensor, nn

from rcdm import BadInput, GaussianProcess, Model, Pretrained, Process, Source, Space, option
from rcdm.pipelines import process_of
from rcdm.registry import get_metric

_NOT_PRESERVING = ("ScoreSde", "KarrasVe", "FlowMatch", "EDM", "CMStochastic")


@frozen(kw_only=True)
class Diffusers(Pretrained):
    """A diffusers UNet2DModel, with its own schedule and prediction type. Needs the `diffusers` extra."""

    model: Source = option(doc="A name on the Hugging Face hub, or a folder. The weights must be safetensors.")
    null_class: int | None = option(None, "The class index that was trained as 'no class'. Guidance needs it.", least=0)
    latent: bool = option(False, "The samples are latents, with no range to clip to. Assumed unless 1 or 3 channels.")

    def _config(self, cls: Any, subfolder: str) -> tuple[dict[str, Any], str | None]:
        """A part's configuration lies at the top of the repository, or in a pipeline's subfolder."""
        for place in (None, subfolder):
            try:
                return cls.load_config(self.model, subfolder=place), place
            except (OSError, ValueError) as error:
                problem = error
        raise BadInput(f"{self.model} has no {cls.config_name}, at its top or in {subfolder}/: {problem}")

    def load(self, process: Process) -> Model:
        try:
            from diffusers import DDPMScheduler, UNet2DModel
        except ImportError as error:
            raise BadInput("it needs diffusers: pip install diffusers") from error
        if not isinstance(process, GaussianProcess):
            raise BadInput(f"a diffusers network brings its own Gaussian process, not {process.name!r}")
        (config, place), (schedule, _) = self._config(UNet2DModel, "unet"), self._config(DDPMScheduler, "scheduler")
        if config.get("_class_name") != "UNet2DModel" or config.get("class_embed_type"):
            raise BadInput(f"{self.model} is not a plain or class-embedding UNet2DModel; use rcdm.pipelines.attach")
        if schedule.get("_class_name", "").startswith(_NOT_PRESERVING):
            raise BadInput(f"{self.model} uses {schedule['_class_name']}, which is not a variance-preserving schedule")
        try:
            unet = UNet2DModel.from_pretrained(self.model, subfolder=place, use_safetensors=True)
        except (OSError, ValueError, RuntimeError) as error:
            raise BadInput(f"{self.model} could not be loaded; rcdm opens only safetensors weights: {error}") from error

        channels, size, rows = unet.config.in_channels, unet.config.sample_size, unet.config.num_class_embeds or 0
        if size is None:
            raise BadInput(f"{self.model} does not state its sample_size")
        if self.null_class is not None and self.null_class >= rows:
            raise BadInput(f"null_class is {self.null_class}, but the network has {rows} class embeddings")
        classes = [index for index in range(rows) if index != self.null_class]
        if rows:
            unet.class_embedding = _OneHot(unet.class_embedding.weight, classes, self.null_class)
        shape = (channels, *((size, size) if isinstance(size, int) else size))
        bounds = None if self.latent or channels not in (1, 3) else (-1.0, 1.0)
        space = Space(shape, tuple(map(str, classes)), bounds=bounds)
        own = evolve(process_of(DDPMScheduler.from_config(schedule)), clip=process.clip).on(space)
        module = _Called(unet, own.timesteps).eval().requires_grad_(False)
        return Model(module, own, self.null_class is not None, self, metrics=(get_metric("psnr"),) * space.is_image)


class _OneHot(nn.Module):
    """A class embedding that takes one-hot rows, with zeros for the null class."""

    def __init__(self, weight: Tensor, classes: list[int], null: int | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.detach()[classes])
        self.null = nn.Parameter(torch.zeros_like(weight[0]) if null is None else weight.detach()[null].clone())

    def forward(self, y: Tensor) -> Tensor:
        return y @ self.weight + ~y.any(1, keepdim=True) * self.null


class _Called(nn.Module):
    def __init__(self, unet: nn.Module, timesteps: int) -> None:
        super().__init__()
        self.unet, self.timesteps = unet, timesteps

    def forward(self, x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        output = self.unet(x, (t * self.timesteps - 1).round().long(), y if y.shape[1] else None, return_dict=False)[0]
        return output[:, : x.shape[1]]  # any further channels are a learned variance
