"""The components of a pipeline, as signatures and diagnoses see them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from attrs import frozen

from rcdm.core.sketch import Sketch

if TYPE_CHECKING:
    from rcdm.core.program import Program, Request


@frozen(eq=False, kw_only=True)
class Profile:
    """A component as plain data that a signature can hold. Every setting is text.

    `kind` is its class, and is empty if the pipeline lacks it. `processors` are those of its attention layers, by
    layer. `adapters` says of each, by name, how it is applied.
    """

    kind: str
    settings: dict[str, str]
    precision: str
    processors: dict[str, str]
    adapters: dict[str, str]
    sketch: Sketch


class Assembly(ABC):
    """The components that a program is made of. Its scheduler is not among them, since each request names one."""

    @property
    @abstractmethod
    def components(self) -> dict[str, Any]:
        """By name, with None for any that the pipeline does without."""

    @property
    @abstractmethod
    def network(self) -> str:
        """The name of the denoising network."""

    @property
    @abstractmethod
    def decoders(self) -> list[str]:
        """The names of those that turn finished latents into pictures."""

    @abstractmethod
    def profile(self, name: str) -> Profile:
        """Of a component, which may be one that the pipeline lacks."""

    @abstractmethod
    def borrowing(self, other: Assembly, names: Collection[str]) -> Program:
        """The program with these components of `other` in place of its own. Neither pipeline is changed."""

    @abstractmethod
    def with_own_scheduler(self, request: Request) -> Request:
        """The request as this pipeline would run it for its user."""

    @abstractmethod
    def scheduler_differences(self, request: Request) -> list[str]:
        """How the pipeline's scheduler steps otherwise than the request's, in words."""

    @abstractmethod
    def guided(self, requests: Sequence[Request]) -> Request | None:
        """One of the requests with guidance turned on, if none of them uses the unconditional branch and it can."""
