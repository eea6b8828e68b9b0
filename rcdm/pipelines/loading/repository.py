"""Loading networks and pipelines from a folder or from the Hugging Face hub, with or without a single file."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from attrs import frozen
from torch import nn

from rcdm.base import console
from rcdm.base.devices import Precision
from rcdm.base.exceptions import BadInput
from rcdm.pipelines.loading.single_file import HOW_TO_NAME, network_from, other_part_from, usual_config

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_VARIANTS = (None, "fp16", "bf16")
_LIBRARIES = ("diffusers", "transformers")
_DENOISERS = ("unet", "transformer")
DECODERS = ("vae", "vqvae", "movq", "vqgan")


def _diffusers() -> Any:
    try:
        return importlib.import_module("diffusers")
    except ImportError as error:
        raise BadInput("it needs diffusers: pip install 'rcdm[diffusers]'") from error


@frozen
class Repository:
    """A name on the hub, or a folder. Only safetensors are opened, and no code of its own is run.

    The parts that a single-file `checkpoint` holds are taken from it, and the repository gives the rest.
    """

    name: str
    revision: str | None = None
    variant: str | None = None
    precision: Precision = "fp32"
    checkpoint: Path | None = None

    @classmethod
    def of_file(cls, checkpoint: Path, config: str | None = None, **options: Any) -> "Repository":
        """`config` names the repository. Without it, diffusers tells the family from the checkpoint's tensors."""
        _diffusers()
        found = cls(config or usual_config(checkpoint), checkpoint=checkpoint, **options)
        if not config:
            if not found.index:
                raise BadInput(f"{checkpoint} needs the rest of {found.name}, which cannot be fetched. {HOW_TO_NAME}")
            console.say(f"Taking the configuration of {checkpoint.name} from {found.name}; see predictor.config")
        return found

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
        return self._module(*self._lone_unet())

    def _lone_unet(self) -> tuple[Any, str | None]:
        cls = _diffusers().UNet2DModel
        config, place = self._config(cls, "unet")
        if config.get("_class_name") != cls.__name__ or config.get("class_embed_type"):
            raise BadInput(
                f"{self.name} holds a {config.get('_class_name')} that cannot run alone. Give a plain or "
                "class-embedding UNet2DModel, or a whole pipeline, which has a model_index.json"
            )
        return cls, place

    def scheduler(self) -> Any:
        config, _ = self._config(_diffusers().DDPMScheduler, "scheduler")
        from rcdm.pipelines.schedulers.fitted import stored_scheduler  # it imports diffusers, which is optional

        try:
            return stored_scheduler(config)
        except (ValueError, TypeError, NotImplementedError) as error:
            raise BadInput(f"the scheduler of {self.name} could not be loaded: {error}") from error

    def pipeline(self) -> Any:
        """diffusers would load the networks too, but it fills in missing weights at random and only warns."""
        with self._refusing():
            parts: dict[str, Any] = {part: None for part, (library, _) in self._entries().items() if library is None}
            if self.checkpoint:  # as in diffusers' from_single_file
                parts |= dict.fromkeys(self._entries().keys() & {"safety_checker"})
            parts |= {part: self._module(cls, part) for part, cls in self._module_classes().items()}
            options = {"revision": self.revision, "variant": self.variant, "dtype": _DTYPES[self.precision]}
            # The base class would pass over the parts that are optional to a pipeline, and load them itself.
            cls = getattr(_diffusers(), str(self.index.get("_class_name")), _diffusers().DiffusionPipeline)
            return cls.from_pretrained(self.name, **parts, **options, use_safetensors=True, trust_remote_code=False)

    def empty_parts(self) -> dict[str, nn.Module]:
        """Each part that has weights, on the meta device. Only configurations are read."""
        with self._refusing():
            if not self.index:
                return {"unet": self._empty(*self._lone_unet()).to("meta")}
            return {part: self._empty(cls, part).to("meta") for part, cls in self._module_classes().items()}

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (BadInput, MemoryError):
            raise
        except Exception as error:
            where = f"of {self.checkpoint} and" if self.checkpoint else "in"
            raise BadInput(f"the pipeline {where} {self.name} could not be loaded: {error}") from error

    def _entries(self) -> dict[str, Any]:
        return {part: entry for part, entry in self.index.items() if isinstance(entry, list) and len(entry) == 2}

    def _module_classes(self) -> dict[str, Any]:
        """The denoising network comes first, so that a file of the wrong one is refused before the rest is loaded."""
        entries = sorted(self._entries().items(), key=lambda item: item[0] not in _DENOISERS)
        classes = {part: getattr(importlib.import_module(x), name) for part, (x, name) in entries if x in _LIBRARIES}
        return {part: cls for part, cls in classes.items() if issubclass(cls, nn.Module)}

    def _empty(self, cls: Any, part: str | None) -> nn.Module:
        """With its parameters on the meta device, each in the precision that loading would give it."""
        from accelerate import init_empty_weights  # it is slow to import

        place = {"subfolder": part or "", "revision": self.revision}
        with init_empty_weights():
            if hasattr(cls, "load_config"):
                module = cls.from_config(cls.load_config(self.name, **place))
            else:
                module = cls(cls.config_class.from_pretrained(self.name, **place))
        wide = set(getattr(module, "_keep_in_fp32_modules", None) or ())
        for name, x in module.state_dict(keep_vars=True).items():
            if x.is_floating_point() and wide.isdisjoint(name.split(".")):
                x.data = x.data.to(_DTYPES[self.precision])
        return module

    def _variants(self, part: str | None) -> Sequence[str | None]:
        """Without a `variant`, the full weights if they are there, and else those in half precision."""
        if self.variant:
            return [self.variant]
        files = [file.name for file in Path(self.name, part or "").glob("*.safetensors")]
        present = {next((half for half in _VARIANTS[1:] if f".{half}" in file), None) for file in files}
        return [variant for variant in _VARIANTS if variant in present] or _VARIANTS

    def _module(self, cls: Any, part: str | None) -> Any:
        module = None
        if self.checkpoint and (part is None or part in _DENOISERS):
            module = network_from(self.checkpoint, self._empty(cls, part))
        elif self.checkpoint and part:
            module = other_part_from(self.checkpoint, cls, part, self.name, _DTYPES[self.precision])
        return (self._stored_module(cls, part) if module is None else module).eval().requires_grad_(False)

    def _stored_module(self, cls: Any, part: str | None) -> Any:
        what, problems = f"the {part} of {self.name}" if part else self.name, []
        what += f", which {self.checkpoint.name} does not hold," if self.checkpoint else ""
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
            return module
        raise BadInput(f"{what} could not be loaded; rcdm opens only safetensors weights: {problems[0]}")
