"""Putting the network of a file in the place of a subject's own."""

from pathlib import Path
from typing import Any

import torch
from attrs import evolve
from torch import nn

from rcdm.config.options import component
from rcdm.core.format import Format, installed_formats
from rcdm.core.model import Model
from rcdm.core.replacement import replacements
from rcdm.core.skeleton import skeleton
from rcdm.core.streaming import is_streamed, stream
from rcdm.core.weights import network_in


def format_named(name: str) -> Format:
    return component("format", name, path="format")


def format_for(out: Path) -> Format:
    """The format that the name of an output asks for. A name with no format's suffix is that of a folder."""
    found = (format for format in installed_formats() if format.suffix and out.name.lower().endswith(format.suffix))
    return next(found, None) or format_named("sdnq")


def with_network(subject: Any, path: str | Path) -> Any:
    """A Model or a pipeline that shares all with `subject` but its network, which is the one in `path`.

    Of several networks, the one that the file's weights are most like is replaced. A folder that holds a file or a
    folder named after any of them, such as `transformer_2.gguf`, replaces each of those.
    """
    path = Path(path).expanduser()
    if isinstance(subject, Model):
        inner = network_in(subject.module)
        networks = dict(inner.named_children()) if isinstance(inner, nn.ModuleDict) else {"": subject.module}
        streamed = is_streamed(subject.module)  # the file then waits on the host too, until a task has room for it
        loaded = replacements(path, networks, torch.device("cpu") if streamed else subject.device).values()
        module = skeleton(subject.module, {id(like): network for like, network in loaded})
        inner = network_in(module)
        for network in (inner.children() if len(networks) > 1 else [inner]) if streamed else ():
            stream(network, subject.device)
        return evolve(subject, module=module)
    from rcdm.pipelines.loading.replacement import pipeline_with_network  # it imports diffusers, which is optional

    return pipeline_with_network(subject, path)
