"""Opening a repository so that a large pipeline fits: streamed to the device, or with no weights at all."""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import torch
from attrs import asdict, field, frozen

from rcdm.base.devices import Precision
from rcdm.calibration.hollow import hollow
from rcdm.core.streaming import stream
from rcdm.core.weight_files import safetensors_header
from rcdm.pipelines.loading.repository import Repository

_PRECISIONS: dict[str, Precision] = {"F32": "fp32", "F16": "fp16"}
_USUAL: Precision = "bf16"


@frozen
class _Placed(Repository):
    device: torch.device = field(kw_only=True)

    @classmethod
    def of(cls, repository: Repository, device: torch.device) -> Self:
        return cls(**asdict(repository, recurse=False), device=device)


@frozen
class StreamedRepository(_Placed):
    """Its parts stay on the host, and run on `device` a layer at a time."""

    def _module(self, cls: Any, part: str | None) -> Any:
        return stream(super()._module(cls, part), self.device)


@frozen
class HollowRepository(_Placed):
    """Its parts have no weights, and only their configurations are read."""

    def _module(self, cls: Any, part: str | None) -> Any:
        return hollow(self._empty(cls, part).eval(), self.device)


def stored_precision(repository: Repository, part: str) -> Precision:
    """That of most of a part's tensors. It is bf16 for codes, and where there are no weights to look at."""
    kinds = Counter(_stored_types(repository, part))
    return _PRECISIONS.get(kinds.most_common(1)[0][0], _USUAL) if kinds else _USUAL


def _stored_types(repository: Repository, part: str) -> list[str]:
    """Those in the header of the first file that would be loaded."""
    import huggingface_hub as hub  # it comes with diffusers, which is optional

    def first(names: list[str]) -> list[str]:
        own = [name for name in sorted(names) if name.startswith(f"{part}/") and name.endswith(".safetensors")]
        chosen = [name for name in own if f".{repository.variant}" in name] if repository.variant else own
        return sorted(chosen, key=lambda name: name.count("."))[:1]

    name, revision, file = repository.name, repository.revision, repository.checkpoint
    index = Path(name, "model_index.json")
    cached = index if index.exists() else hub.try_to_load_from_cache(name, index.name, revision=revision)
    if not file and isinstance(cached, str | Path):
        folder = Path(cached).parent
        file = next((folder / x for x in first([f"{part}/{x.name}" for x in (folder / part).glob("*")])), None)
    if file:
        return [entry["dtype"] for entry in (safetensors_header(file) or {}).values() if "dtype" in entry]
    with suppress(OSError):
        for remote in [] if index.exists() else first(hub.list_repo_files(name, revision=revision)):
            return [
                x.dtype for x in hub.parse_safetensors_file_metadata(name, remote, revision=revision).tensors.values()
            ]
    return []
