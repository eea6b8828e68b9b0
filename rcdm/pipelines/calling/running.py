"""Running a user's pipeline without changing it."""

import copy
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from attrs import frozen
from torch import nn
from torch.overrides import TorchFunctionMode

from rcdm.base.exceptions import BadInput, RunFailed
from rcdm.core.program import Request
from rcdm.pipelines.calling.caches import empty_caches
from rcdm.pipelines.calling.calls import Call
from rcdm.pipelines.calling.requests import arguments_of, is_modular

Intercept = Callable[[Call], Any]

_LONGEST_QUOTE = 400
_MODULAR_OUTPUTS = ("images", "videos", "latents")


class Stop(BaseException):
    """Ends a run early, once it has shown what it was started for. It is no error, and must not be logged as one."""


def network_name(pipeline: Any) -> str:
    """The attribute that holds a pipeline's denoising network."""
    kind = type(pipeline).__name__
    if not callable(pipeline) or getattr(pipeline, "scheduler", None) is None:
        raise BadInput(f"expected a diffusers pipeline with a scheduler, got a {kind}")
    modules = (name for name, value in vars(pipeline).items() if callable(value))
    names = [name for name in modules if {"unet", "transformer"} & set(name.split("_"))]
    if not names:
        raise BadInput(f"{kind} has neither a `unet` nor a `transformer`")
    if len(names) > 1:
        raise BadInput(f"{kind} samples with {len(names)} networks ({', '.join(names)}), and rcdm works on one")
    return names[0]


class StandIn(nn.Module):
    """A module that looks like `network`, and hands its calls to `answer`."""

    def __init__(self, network: Any, answer: Callable[..., Any]) -> None:
        super().__init__()
        self.network, self.answer, self.forward = network, answer, getattr(network, "forward", network)

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if name == "network" else getattr(self.network, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.answer(*args, **kwargs)


def network_of(pipeline: Any) -> nn.Module:
    """The network as a module, also where it is some other object that can be called, such as an ONNX session's."""
    network = getattr(pipeline, network_name(pipeline))
    if isinstance(network, nn.Module):
        return network
    module = StandIn(network, network)
    vars(module)["device"] = pipeline.device  # a pipeline asks each of its modules for this
    return module


class _SameNoise(TorchFunctionMode):
    """Draws in float32 and then rounds, so that a seed gives the same noise in every precision."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.randn and kwargs.get("dtype"):
            return func(*args, **kwargs | {"dtype": torch.float32}).to(kwargs["dtype"])
        return func(*args, **kwargs)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """A mode slows every operation, and makes a compiled network compile again."""
        self.__exit__(None, None, None)
        try:
            yield
        finally:
            self.__enter__()


@frozen(eq=False)
class Runner:
    """`pipeline`, with `network` in the place of its own."""

    pipeline: Any
    network: nn.Module

    @property
    def device(self) -> torch.device:
        """Where arguments belong. Under offloading that is the CPU, and hooks move them on."""
        device = next((x.device for x in self.network.parameters()), torch.device("cpu"))
        return torch.device("cpu") if device.type == "meta" else device

    def playing(self, request: Request) -> Any:
        """The pipeline or, for a request to another kind that its parts can make, one of that kind.

        So a signature that was recorded on text-to-image also serves img2img on the same network.
        """
        import diffusers

        pipeline, name = self.pipeline, request.get("pipeline")
        cls = None if name in (None, type(pipeline).__name__) else getattr(diffusers, str(name), None)
        if not (isinstance(cls, type) and issubclass(cls, diffusers.DiffusionPipeline)):
            return pipeline
        parameters, parts = inspect.signature(cls).parameters, dict(pipeline.config) | pipeline.components
        if any(key not in parts and parameter.default is parameter.empty for key, parameter in parameters.items()):
            raise BadInput(f"the signature was recorded on a {name}, and {type(pipeline).__name__} lacks parts of one")
        # Some pipelines correct their scheduler's configuration when they are built.
        parts["scheduler"] = copy.deepcopy(pipeline.scheduler)
        return cls(**{key: part for key, part in parts.items() if key in parameters})

    def run(self, request: Request, scheduler: Any, intercept: Intercept) -> Any:
        """The output of a copy of the pipeline, or None if the run was stopped."""
        twin, noise, calling = copy.copy(self.playing(request)), _SameNoise(), False

        def intercepted(*args: Any, **kwargs: Any) -> Any:
            nonlocal calling
            calling = True
            with noise.paused():
                result = intercept(Call(args, kwargs))
            calling = False
            return result

        # Offloading hooks belong to the user's pipeline, which is the one to renew them.
        own = {"scheduler": scheduler, "maybe_free_model_hooks": lambda: None}
        vars(twin).update(own, **{network_name(twin): StandIn(self.network, intercepted)})
        modular = is_modular(twin)
        if not modular:  # there the setting lies in blocks that the user's pipeline shares
            twin.set_progress_bar_config(disable=True)
        arguments = arguments_of(request, twin, self.device, getattr(self.network, "dtype", torch.float32))
        with empty_caches(self.network, lambda: twin.current_timestep), suppress(Stop):
            try:
                with noise:
                    output = twin(**arguments)
                return [next(x for x in map(output.get, _MODULAR_OUTPUTS) if x is not None)] if modular else output
            except Exception as error:
                if calling:
                    raise
                raise refusal(self.pipeline, error) from error
            finally:
                if not modular:
                    self.pipeline.maybe_free_model_hooks()
        return None


def refusal(pipeline: Any, error: Exception) -> Exception:
    """A pipeline checks its arguments with whatever error comes to hand, or by failing further on."""
    if isinstance(error, BadInput | RunFailed | MemoryError | torch.OutOfMemoryError):
        return error
    said = textwrap.shorten(f"{type(error).__name__}: {error}", _LONGEST_QUOTE)  # some print whole tensors
    return BadInput(
        f"{type(pipeline).__name__} cannot run this request ({said}). "
        "Give the arguments of a request that it can run: `calls` in Python, or the predictor's options in a recipe"
    )


def on_step(scheduler: Any, handle: Callable[[Callable[..., Any], inspect.BoundArguments], Any]) -> None:
    """Have `handle(step, arguments)` take the steps of a scheduler that is our own."""
    step = scheduler.step
    signature = inspect.signature(step)

    @functools.wraps(step)
    def handled(*args: Any, **kwargs: Any) -> Any:
        return handle(step, signature.bind(*args, **kwargs))

    scheduler.step = handled
