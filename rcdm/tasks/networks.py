"""Putting the network of a file in the place of a subject's own."""

import copy
from pathlib import Path
from typing import Any

import torch
from attrs import evolve
from torch import nn

from rcdm.base.exceptions import BadInput
from rcdm.config.options import component
from rcdm.core.format import Format, installed_formats
from rcdm.core.model import Model
from rcdm.core.skeleton import skeleton
from rcdm.core.weights import network_in


def format_named(name: str) -> Format:
    return component("format", name, path="format")


def format_for(out: Path) -> Format:
    """The format that the name of an output asks for. A name with no format's suffix is that of a folder."""
    writers = [format for format in installed_formats() if format.suffix is not None]
    found = [format for format in writers if format.suffix and out.name.lower().endswith(format.suffix)]
    return (found or [format for format in writers if not format.suffix])[0]


def format_of(path: Path) -> Format:
    """The format of a file or folder that exists."""
    if not path.exists():
        raise BadInput(f"{path}: no such file or folder")
    formats = sorted(installed_formats(), key=lambda format: format.general)
    found = next((format for format in formats if format.recognises(path)), None)
    if found is None:
        raise BadInput(f"{path} is in none of the installed formats; rcdm never opens pickled weights")
    return found


def with_network(subject: Any, path: str | Path) -> Any:
    """A Model or a pipeline that shares all with `subject` but its network, which is the one in `path`."""
    path = Path(path).expanduser()
    if isinstance(subject, Model):
        own = network_in(subject.module)
        return evolve(subject, module=skeleton(subject.module, {id(own): _loaded(path, own)}))
    from rcdm.pipelines.calling.running import network_name  # it imports diffusers, which is optional

    twin, name = copy.copy(subject), network_name(subject)
    vars(twin)[name] = _loaded(path, network_in(getattr(subject, name)))
    return twin


def _loaded(path: Path, like: nn.Module) -> nn.Module:
    device = next((x.device for x in like.parameters() if not x.is_meta), torch.device("cpu"))
    with torch.inference_mode(False):
        return format_of(path).load(path, like).to(device)
