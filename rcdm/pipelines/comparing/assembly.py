"""A pipeline's components, and copies of the pipeline that borrow some from another."""

from __future__ import annotations

import copy
import re
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from attrs import evolve
from torch import nn

from rcdm.base.exceptions import BadInput
from rcdm.core.components import Assembly, Profile
from rcdm.core.program import Program, Request
from rcdm.diagnosis.borrowing import in_place_of
from rcdm.pipelines.calling.networks import member, network_names
from rcdm.pipelines.calling.requests import parameters_of
from rcdm.pipelines.comparing.profiles import profile_of
from rcdm.pipelines.loading.repository import DECODERS
from rcdm.pipelines.schedulers.timing import differences

if TYPE_CHECKING:
    from rcdm.pipelines.calling.program import PipelineProgram

_ITSELF = "pipeline"  # stands for the pipeline's own settings, such as `force_zeros_for_empty_prompt`
_GUIDANCE = re.compile("guidance_scale|true_cfg_scale")
_ANY_GUIDANCE = 2.0


class PipelineAssembly(Assembly):
    def __init__(self, program: PipelineProgram) -> None:
        self._program, self._pipeline = program, program.runner.pipeline

    @cached_property
    def components(self) -> dict[str, Any]:
        pipeline, apart = self._pipeline, ("scheduler", *network_names(self._pipeline))
        registered = {name for name, entry in pipeline.config.items() if isinstance(entry, list | tuple)}
        parts = {name: x for name, x in vars(pipeline).items() if name in registered and name not in apart}
        own = {key: x for key, x in pipeline.config.items() if isinstance(x, int | float | str) and key[0] != "_"}
        return {self.network: self._program.module} | parts | {_ITSELF: own}

    @property
    def network(self) -> str:
        return "+".join(network_names(self._pipeline))

    @property
    def decoders(self) -> list[str]:
        return [name for name in DECODERS if self.components.get(name) is not None]

    def profile(self, name: str) -> Profile:
        return profile_of(self.components.get(name))

    def borrowing(self, other: Assembly, names: Collection[str]) -> Program:
        assert isinstance(other, PipelineAssembly)
        twin, program = copy.copy(self._pipeline), self._program
        for name in names:
            own, part = self.components.get(name), other.components.get(name)
            if name == _ITSELF:
                vars(twin)["_internal_dict"] = type(twin.config)({**twin.config, **other.components[name]})
            elif isinstance(part, nn.Module):
                # A pipeline computes in the precision of its encoders, and decides by a decoder's whether to upcast it.
                like = own if isinstance(own, nn.Module) else member(program.runner.network)
                vars(twin)[name] = in_place_of(like, part, disguised=name not in DECODERS)
            else:
                vars(twin)[name] = part

        def free_hooks() -> None:
            """Offloading hooks belong to the two real pipelines, which are the ones to renew them."""
            self._pipeline.maybe_free_model_hooks()
            other._pipeline.maybe_free_model_hooks()

        vars(twin)["maybe_free_model_hooks"] = free_hooks
        return evolve(program, runner=evolve(program.runner, pipeline=twin), examples=[])

    def with_own_scheduler(self, request: Request) -> Request:
        return request | {"scheduler": self._program.scheduler}

    def scheduler_differences(self, request: Request) -> list[str]:
        return differences(self._program.scheduler, request["scheduler"])

    def guided(self, requests: Sequence[Request]) -> Request | None:
        parameters, given = parameters_of(self._pipeline), requests[0]["arguments"]
        scales = {name: given.get(name, x.default) for name, x in parameters.items() if _GUIDANCE.fullmatch(name)}
        changes: dict[str, Any] = {n: _ANY_GUIDANCE for n, x in scales.items() if isinstance(x, int | float) and x <= 1}
        if "true_cfg_scale" in scales and "prompt" in given and given.get("negative_prompt") is None:
            prompts = given["prompt"]  # such a pipeline guides only if it is given a negative prompt
            changes["negative_prompt"] = "" if isinstance(prompts, str) else [""] * len(prompts)
        if not changes or any(map(self._asks_both, requests)):
            return None
        request = requests[0] | {"arguments": given | changes}
        try:
            return request if self._asks_both(request) else None
        except BadInput:  # as with embeddings, and no encoder to make the negative ones
            return None

    def _asks_both(self, request: Request) -> bool:
        queries = self._program.opening(request).queries
        return len({given for query in queries for given in query.y.given.tolist()}) > 1
