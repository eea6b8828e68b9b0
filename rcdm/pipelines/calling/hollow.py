"""A pipeline whose parts have no weights, so that running it shows what a real run would cost."""

import copy
from typing import Any

import torch
from attrs import evolve
from torch import nn

from rcdm.calibration.hollow import hollow
from rcdm.pipelines.calling.networks import network_names
from rcdm.pipelines.calling.program import PipelineProgram
from rcdm.pipelines.calling.running import Runner

_HOST = torch.device("cpu")


def parts_of(pipeline: Any) -> dict[str, nn.Module]:
    return {name: part for name, part in vars(pipeline).items() if isinstance(part, nn.Module)}


def other_parts(pipeline: Any) -> list[nn.Module]:
    """All but the denoising networks: text encoders, the decoder and so on."""
    return [part for name, part in parts_of(pipeline).items() if name not in network_names(pipeline)]


def hollow_pipeline(pipeline: Any) -> Any:
    twin = copy.copy(pipeline)
    vars(twin).update({name: hollow(part, _HOST) for name, part in parts_of(pipeline).items()}, _all_hooks=[])
    return twin


def hollow_program(program: PipelineProgram) -> PipelineProgram:
    network = program.runner.network
    if isinstance(network, nn.ModuleDict):
        network = nn.ModuleDict({name: hollow(member, _HOST) for name, member in network.items()})
    else:
        network = hollow(network, _HOST)
    runner = Runner(hollow_pipeline(program.runner.pipeline), network)
    return evolve(program, runner=runner, module=network, device=_HOST, faults=None, examples=[])
