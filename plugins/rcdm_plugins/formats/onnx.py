"""ONNX files, which ONNX Runtime runs on a CPU."""

import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from attrs import frozen
from torch import nn

from rcdm import BadInput
from rcdm.formats import CallArguments, Export, Original, TimedFormat

_LARGEST_FILE = 2**31 - 2**24  # protobuf's limit, less room for the graph itself
_LIBRARIES = ("onnx", "onnxruntime", "onnxscript")


@frozen(kw_only=True)
class ONNX(TimedFormat):
    """int8 weights and activations for ONNX Runtime, wherever they save time. Needs the `onnx` extra."""

    suffix: ClassVar[str] = ".onnx"

    def recognises(self, path: Path) -> bool:
        return path.suffix.lower() == self.suffix and path.is_file()

    def load(self, path: Path, like: nn.Module) -> nn.Module:
        _require_libraries()
        from rcdm_plugins.formats.onnx_network import OnnxNetwork, open_session

        return OnnxNetwork(open_session(path), like)

    def check(self, original: Original) -> None:
        _require_libraries()
        size = 4 * sum(x.numel() for x in (*original.network.parameters(), *original.network.buffers()))
        if size > _LARGEST_FILE:
            raise BadInput(
                f"an ONNX file holds at most 2 GB, and this network takes {size / 1e9:.1f} GB in float32, in which any "
                "layer may have to stay; choose another format"
            )

    def export(self, network: nn.Module, calls: Sequence[CallArguments]) -> Export:
        from rcdm_plugins.formats.onnx_export import OnnxExport

        return OnnxExport(network, calls)

    def loading_lines(self, name: str, original: Original) -> str:
        return f"import onnxruntime\nsession = onnxruntime.InferenceSession({name!r})"


def _require_libraries() -> None:
    if not all(map(importlib.util.find_spec, _LIBRARIES)):
        raise BadInput("ONNX files need the `onnx` extra: pip install 'rcdm[onnx]'")
    # Otherwise ONNX Runtime keeps an identifier in the user's cache, and reports each network to its makers.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
