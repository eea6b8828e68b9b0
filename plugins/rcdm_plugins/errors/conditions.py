"""Faults in the class or the prompt. The unconditional branch has none to corrupt."""

import itertools
from abc import ABC, abstractmethod
from typing import ClassVar, Literal, Self

import torch
from attrs import evolve, frozen
from torch import Tensor

from rcdm import BadInput, Condition, ErrorModel, Model, Network, Noise, Query, option, per_sample, runtime
from rcdm.toolkit import leaves, map_tensors


@frozen(kw_only=True)
class ConditionNoise(ErrorModel):
    """Gaussian noise on the one-hot class or on the prompt's embeddings, drawn for every call."""

    drawn: ClassVar[Literal["run", "sample", "call"]] = "call"

    std: float = option(
        0.3, "The standard deviation, where the true class is 1, or an embedding's RMS is.", least=0, shown=True
    )

    @property
    def size(self) -> float:
        return self.std

    def check(self, model: Model) -> None:
        if model.conditions is None and len(model.space.classes) < 2:
            raise BadInput(
                "it corrupts the class or the prompt, and this model has no prompts and fewer than two classes"
            )

    def apply(self, network: Network, query: Query, noise: Noise) -> Tensor:
        y, places = query.y, itertools.count()
        if isinstance(y, Tensor):
            return network(query.given(y + self.std * noise.normal(y.shape[1:]) * query.conditional(y)))

        def noisy(x: Tensor) -> Tensor:
            own, rows = noise.fork(next(places)), x.float().reshape(len(x), -1)
            if x.ndim < 2:
                return x  # a setting, such as a guidance scale
            is_embedding = (rows != rows.round()).any(1)  # masks and sizes are whole numbers
            return x + per_sample(self.std * rows.square().mean(1).sqrt() * is_embedding, x) * own.normal(x.shape[1:])

        return network(query.given(y.map(noisy)))


@frozen(kw_only=True)
class Relabelling(ErrorModel, ABC):
    """A sample is given another of the model's classes or prompts."""

    prompts: Condition | None = runtime(None)

    def check(self, model: Model) -> None:
        if len(model.space.classes) < 2:
            raise BadInput("it exchanges classes or prompts, and this model has fewer than two")

    def on(self, model: Model) -> Self:
        return evolve(self, prompts=model.conditions)

    @abstractmethod
    def instead(self, count: int, noise: Noise) -> Tensor:
        """`(B, count)`: for each row, the class that it is given in place of each class."""

    def apply(self, network: Network, query: Query, noise: Noise) -> Tensor:
        y, prompts = query.y, self.prompts
        if isinstance(y, Tensor):
            return network(query.given(torch.zeros_like(y).scatter_(1, self.instead(y.shape[1], noise), y)))
        if prompts is None or [x.shape[1:] for x in leaves(y.tree)] != [x.shape[1:] for x in leaves(prompts.tree)]:
            raise BadInput(f"error {self.name!r} exchanges the model's own prompts, and this call's have another form")
        own = _nearest(y, prompts)
        other = self.instead(len(prompts), noise).gather(1, own[:, None])[:, 0]
        hit = y.given & (other != own)
        tree = map_tensors(lambda x, new: torch.where(per_sample(hit, x), new, x), y.tree, prompts[other].tree)
        return network(query.given(evolve(y, tree=tree)))


def _nearest(y: Condition, prompts: Condition) -> Tensor:
    """Which of the prompts each row carries."""
    distances = torch.zeros(len(y), len(prompts), device=y.given.device)
    for ours, theirs in zip(leaves(y.tree), leaves(prompts.tree), strict=True):
        distances += torch.cdist(ours.float().reshape(len(y), -1), theirs.float().reshape(len(prompts), -1), p=1)
    return distances.argmin(1)


@frozen(kw_only=True)
class LabelFlip(Relabelling):
    """Some samples are given another class or prompt, drawn once a sample."""

    drawn: ClassVar[Literal["run", "sample", "call"]] = "sample"

    rate: float = option(0.2, "The share of samples hit.", least=0, most=1, shown=True)

    def instead(self, count: int, noise: Noise) -> Tensor:
        hit, which = noise.uniform((2,)).unbind(1)
        shift = (hit < self.rate) * (1 + (which * (count - 1)).long())
        return (torch.arange(count, device=shift.device) + shift[:, None]) % count


@frozen(kw_only=True)
class ClassOrder(Relabelling):
    """The classes or prompts are numbered in another order."""

    order: Literal["shifted", "reversed", "as-text"] | tuple[int, ...] = option(
        "shifted",
        "Each becomes the next, or they are reversed, or sorted as 0, 1, 10, 2; or what each becomes.",
        shown=True,
    )

    def _order(self, count: int) -> list[int]:
        if isinstance(self.order, tuple):
            return list(self.order)
        right = list(range(count))
        return {"shifted": [*right[1:], 0], "reversed": right[::-1], "as-text": sorted(right, key=str)}[self.order]

    def check(self, model: Model) -> None:
        super().check(model)
        right = list(range(len(model.space.classes)))
        order = self._order(len(right))
        if sorted(order) != right or order == right:
            raise BadInput(f"order must put the classes 0 to {right[-1]} in another order, and it gives {order[:12]}")

    def instead(self, count: int, noise: Noise) -> Tensor:
        return torch.tensor(self._order(count), device=noise.ids.device).expand(len(noise.ids), -1)
