"""Loading networks and pipelines from a folder or from the Hugging Face hub."""

import importlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from attrs import frozen
from torch import nn

from rcdm.base.devices import Precision
from rcdm.base.exceptions import BadInput
from rcdm.pipelines.schedulers.timing import scheduler_class

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_VARIANTS = (None, "fp16", "bf16")
_LIBRARIES = ("diffusers", "transformers")
DECODERS = ("vae", "vqvae", "movq", "vqgan")


def _diffusers() -> Any:
    try:
        return importlib.import_module("diffusers")
    except ImportError as error:
        raise BadInput("it needs diffusers: pip install 'rcdm[diffusers]'") from error


@frozen
class Repository:
    """A name on the hub, or a folder. Only safetensors are opened, and no code of its own is run."""

    name: str
    revision: str | None = None
    variant: str | None = None
    precision: Precision = "fp32"

    @cached_property
    def index(self) -> dict[str, Any]:
        """What its pipeline is made of. A lone network has no such index."""
        pipeline = _diffusers().DiffusionPipeline
        with suppress(OSError, ValueError):
            return dict(pipeline.load_config(self.name, revision=self.revision))
        return {}

    @property
    def is_plain(self) -> bool:
        """Whether it is one UNet2DModel and its scheduler, with no decoder."""
        return not self.index or (
            self._class_name("unet") == "UNet2DModel" and not any(map(self._class_name, DECODERS))
        )

    def _class_name(self, part: str) -> str | None:
        return (self.index.get(part) or (None, None))[1]

    def _config(self, cls: Any, subfolder: str) -> tuple[dict[str, Any], str | None]:
        """A part's configuration lies at the top of the repository, or in a pipeline's subfolder."""
        for place in (None, subfolder):
            try:
                return cls.load_config(self.name, subfolder=place, revision=self.revision), place
            except (OSError, ValueError) as error:
                problem = error
        raise BadInput(f"{self.name} has no {cls.config_name}, at its top or in {subfolder}/: {problem}")

    def unet(self) -> Any:
        cls = _diffusers().UNet2DModel
        config, place = self._config(cls, "unet")
        if config.get("_class_name") != cls.__name__ or config.get("class_embed_type"):
            raise BadInput(
                f"{self.name} holds a {config.get('_class_name')} that cannot run alone. Give a plain or "
                "class-embedding UNet2DModel, or a whole pipeline, which has a model_index.json"
            )
        return self._module(cls, place)

    def scheduler(self) -> Any:
        config, _ = self._config(_diffusers().DDPMScheduler, "scheduler")
        try:
            return scheduler_class(config.get("_class_name", "DDPMScheduler")).from_config(config)
        except (ValueError, TypeError, NotImplementedError) as error:
            raise BadInput(f"the scheduler of {self.name} could not be loaded: {error}") from error

    def pipeline(self) -> Any:
        """diffusers would load the networks too, but it fills in missing weights at random and only warns."""
        try:
            entries = {part: entry for part, entry in self.index.items() if isinstance(entry, list) and len(entry) == 2}
            parts: dict[str, Any] = {part: None for part, (library, _) in entries.items() if library is None}
            for part, (library, name) in entries.items():
                cls = getattr(importlib.import_module(library), name) if library in _LIBRARIES else object
                if issubclass(cls, nn.Module):
                    parts[part] = self._module(cls, part)
            options = {"revision": self.revision, "variant": self.variant, "dtype": _DTYPES[self.precision]}
            return _diffusers().DiffusionPipeline.from_pretrained(
                self.name, **parts, **options, use_safetensors=True, trust_remote_code=False
            )
        except (BadInput, MemoryError):
            raise
        except Exception as error:
            raise BadInput(f"the pipeline in {self.name} could not be loaded: {error}") from error

    def _variants(self, part: str | None) -> Sequence[str | None]:
        """Without a `variant`, the full weights if they are there, and else those in half precision."""
        if self.variant:
            return [self.variant]
        files = [file.name for file in Path(self.name, part or "").glob("*.safetensors")]
        present = {next((half for half in _VARIANTS[1:] if f".{half}" in file), None) for file in files}
        return [variant for variant in _VARIANTS if variant in present] or _VARIANTS

    def _module(self, cls: Any, part: str | None) -> Any:
        what, problems = f"the {part} of {self.name}" if part else self.name, []
        options = {"subfolder": part or "", "revision": self.revision, "dtype": _DTYPES[self.precision]}
        for variant in self._variants(part):
            try:
                module, found = cls.from_pretrained(
                    self.name, **options, variant=variant, use_safetensors=True, output_loading_info=True
                )
            except MemoryError:
                raise
            except Exception as error:  # each library has errors of its own for a file that is absent or damaged
                problems.append(error)
                continue
            if missing := sorted(found["missing_keys"]):
                raise BadInput(f"{what} lacks {len(missing)} of its weights, such as {missing[0]}")
            return module.eval().requires_grad_(False)
        raise BadInput(f"{what} could not be loaded; rcdm opens only safetensors weights: {problems[0]}")
