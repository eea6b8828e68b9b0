"""A network together with everything needed to sample from it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from attrs import Factory, asdict, evolve, frozen
from torch import Tensor, nn

from rcdm.base.devices import Precision, autocast
from rcdm.base.storage import digest
from rcdm.base.tensor_files import Tensors, nest, tensor_digest
from rcdm.base.trees import leaves, map_tensors
from rcdm.config.options import to_table
from rcdm.core.condition import Condition, Conditions
from rcdm.core.data import Data
from rcdm.core.metric import Metric, Reference
from rcdm.core.predictor import NoisePredictor
from rcdm.core.process.base import Process, instant
from rcdm.core.process.gaussian import GaussianProcess
from rcdm.core.program import Program
from rcdm.core.query import Network, Query, per_sample
from rcdm.core.signature import Signature
from rcdm.core.space import Space


@frozen(eq=False)
class Decoder:
    """`decode` takes a batch of finished latents to the stored form of `space`."""

    space: Space
    decode: Callable[[Tensor], np.ndarray]


@frozen(eq=False)
class Model:
    """`module(inputs, t, y)`, on a process that knows the data's space.

    `guidable` says that it has both branches. `metrics` are its default scores, and `references` their statistics of
    the real data. `data` is for a model that can make its own, as a known distribution can.

    A model that came from a pipeline has its prompts as classes, and `conditions` has a row for each. Its `decoder`
    turns finished latents into pictures, and `pipeline(model, precision, usages)` is the program that it came from,
    with requests at each (steps, w) of `usages`, where None leaves the pipeline its own. `w` is its own guidance
    weight, which applies under any controller that does no guiding.
    """

    module: nn.Module
    process: Process
    guidable: bool = False
    predictor: NoisePredictor | None = None
    signature: Signature | None = None
    metrics: tuple[Metric, ...] = ()
    references: dict[str, Reference] = Factory(dict)
    data: Data | None = None
    provenance: dict[str, Any] = Factory(dict)
    conditions: Condition | None = None
    w: float = 0.0
    decoder: Decoder | None = None
    pipeline: Callable[["Model", Precision, Sequence[tuple[int | None, float | None]]], Program] | None = None

    @classmethod
    def wrap(
        cls,
        module: nn.Module,
        call: Callable[[Any, Tensor, Tensor, Tensor], Tensor],
        process: Process,
        shape: Sequence[int],
        classes: Sequence[str] = (),
        bounds: tuple[float, float] | None = (-1.0, 1.0),
    ) -> "Model":
        """Adopt any module. `call(module, x, t, y)` gets t in (0, 1] and one-hot y, with zeros for no class."""
        space = Space(tuple(shape), tuple(classes), bounds=bounds)
        return cls(_Adapter(module, call).eval(), process.on(space), guidable=bool(classes))

    @property
    def space(self) -> Space:
        return self.process.space

    @property
    def shown(self) -> Space:
        """The space of the samples as they are stored, scored and pictured."""
        return self.decoder.space if self.decoder else self.space

    def decode(self, x: Tensor) -> np.ndarray:
        return self.decoder.decode(x) if self.decoder else self.space.decode(x)

    def condition(self, labels: Tensor) -> Conditions:
        """The conditions for these classes or prompts. Label −1 asks for the unconditional branch."""
        if self.conditions is None:
            return self.space.condition(labels)
        y, given = self.conditions[labels.clamp(min=0)], labels >= 0
        if y.null is None:
            return y
        tree = map_tensors(lambda x, null: torch.where(per_sample(given, x), x, null), y.tree, y.null)
        return evolve(y, tree=tree, given=given)

    def precision_at(self, asked: Precision) -> Precision:
        """The precision that the network really runs in: that of its weights, if it is coarser."""
        return precision_of(self.module) if asked == "fp32" else asked

    @property
    def device(self) -> torch.device:
        """Where the network computes. A module whose weights may be offloaded says so itself."""
        if stated := getattr(self.module, "execution_device", None):
            return stated
        return next((x.device for x in (*self.module.parameters(), *self.module.buffers())), torch.device("cpu"))

    def to(self, device: torch.device | str) -> "Model":
        """The model on a device. As in torch, the module is moved in place."""
        device, summary = torch.device(device), self.process.summary
        process = evolve(self.process, summary=summary and summary.to(device))
        conditions = None if self.conditions is None else self.conditions.to(device)
        return evolve(self, module=self.module.to(device), process=process, conditions=conditions)

    def network(self, precision: Precision = "fp32", module: Callable[..., Tensor] | None = None) -> Network:
        """The predictor: run the module, or a stand-in for it, and convert its output in float32."""
        run = self.module if module is None else module

        def predict(query: Query) -> Tensor:
            x, t = query.x, query.t
            with autocast(x.device, precision):
                output = run(self.process.inputs(x, instant(t)), torch.full((len(x),), t, device=x.device), query.y)
            return self.process.predict(output.float(), x, t)

        return predict

    def pack(self) -> tuple[dict[str, Any], Tensors]:
        """All that decides the samples, as JSON and tensors."""
        header = {
            "predictor": to_table(self.predictor),
            "process": to_table(self.process),
            "space": asdict(self.space),
            "guidable": self.guidable,
        }
        tensors = nest("weights", self.module.state_dict()) | nest("process", self.process.fitted)
        if summary := self.process.summary:
            tensors |= summary.pack(self.space)
        if self.signature:
            extra, probes = self.signature.pack()
            header, tensors = header | extra, tensors | probes
        return header, tensors

    @cached_property
    def digest(self) -> str:
        header, tensors = self.pack()
        table = self.process.table if isinstance(self.process, GaussianProcess) else None
        told = self.conditions
        others = leaves([table, None if told is None else [told.tree, told.null, told.shared]])
        return digest(header, tensor_digest(tensors | {f"others/{index}": x for index, x in enumerate(others)}))


@frozen(kw_only=True)
class Pretrained(NoisePredictor, ABC):
    """A network that needs no training."""

    @abstractmethod
    def load(self, process: Process) -> Model:
        """The model. `process` is the recipe's; a network with its own schedule brings its own instead."""


def precision_of(module: nn.Module) -> Precision:
    kinds = {x.dtype for x in module.parameters()}
    return "bf16" if torch.bfloat16 in kinds else "fp16" if torch.float16 in kinds else "fp32"


class _Adapter(nn.Module):
    def __init__(self, module: nn.Module, call: Callable[[Any, Tensor, Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.module, self.call = module, call

    def forward(self, x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        return self.call(self.module, x, t, y)
