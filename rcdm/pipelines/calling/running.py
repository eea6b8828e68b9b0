"""Running a user's pipeline without changing it."""

import copy
import inspect
import textwrap
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from attrs import frozen
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rcdm.base.devices import autocast, full_precision
from rcdm.base.exceptions import BadInput, RunFailed
from rcdm.base.intercept import Intercept
from rcdm.core.program import Request
from rcdm.pipelines.calling.caches import empty_caches
from rcdm.pipelines.calling.calls import NetworkCall
from rcdm.pipelines.calling.networks import execution_device, member, network_names, offload, unwrapped
from rcdm.pipelines.calling.requests import arguments_of, is_modular

_LONGEST_QUOTE = 400
_MODULAR_OUTPUTS = ("images", "videos", "latents")


class Stop(BaseException):
    """Ends a run early, once it has shown what it was started for. It is no error, and must not be logged as one."""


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
    """`pipeline`, with `network` in the place of its own. Several networks come as a dict."""

    pipeline: Any
    network: nn.Module

    @property
    def device(self) -> torch.device:
        """Where the network computes now."""
        return execution_device(self.network)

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

    def run(self, request: Request, scheduler: Any, answer: Callable[[NetworkCall], Any]) -> Any:
        """The output of a copy of the pipeline whose calls go to `answer`, or None if the run was stopped."""
        twin, noise, calling = copy.copy(self.playing(request)), _SameNoise(), False

        def intercepted(name: str, _: nn.Module, __: Any, /, *args: Any, **kwargs: Any) -> Any:
            nonlocal calling
            calling = True
            with noise.paused(), full_precision():
                result = answer(NetworkCall(args, kwargs, name))
            calling = False
            return result

        # A pipeline finds its device from its parts, and a network in the place of its own would mislead it.
        device, cls = twin._execution_device, type(twin)
        object.__setattr__(twin, "__class__", type(cls.__name__, (cls,), {"_execution_device": device}))
        # Offloading hooks belong to the user's pipeline, which is the one to renew them.
        vars(twin).update(scheduler=scheduler, maybe_free_model_hooks=lambda: None)
        modular = is_modular(twin)
        if not modular:  # there the setting lies in blocks that the user's pipeline shares
            twin.set_progress_bar_config(disable=True)
        with ExitStack() as stack, empty_caches(self.network, lambda: twin.current_timestep), suppress(Stop):
            for name in network_names(twin):
                network = unwrapped(member(self.network, name))
                offload(network)  # the text encoders come first
                intercept = stack.enter_context(closing(Intercept("__call__", partial(intercepted, name))))
                vars(twin)[name] = intercept.twin(network)
            arguments = arguments_of(request, twin, device, getattr(member(self.network), "dtype", torch.float32))
            try:
                with noise, autocast(device, "fp32"):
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


def on_step(scheduler: Any, handle: Callable[[Callable[..., Any], inspect.BoundArguments], Any]) -> None:
    """Have `handle(step, arguments)` take the steps of a scheduler that is our own."""

    def handled(target: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        step = partial(method, target)
        return handle(step, inspect.signature(step).bind(*args, **kwargs))

    Intercept("step", handled).add(scheduler)


def stepped_to(latents: Tensor, arguments: inspect.BoundArguments) -> Any:
    """What a scheduler's step returns, for one that goes to these latents."""
    from diffusers.schedulers.scheduling_ddim import DDIMSchedulerOutput

    return DDIMSchedulerOutput(latents, latents) if arguments.arguments.get("return_dict", True) else (latents, latents)


def refusal(pipeline: Any, error: Exception) -> Exception:
    """A pipeline checks its arguments with whatever error comes to hand, or by failing further on."""
    if isinstance(error, BadInput | RunFailed | MemoryError | torch.OutOfMemoryError):
        return error
    said = textwrap.shorten(f"{type(error).__name__}: {error}", _LONGEST_QUOTE)  # some print whole tensors
    return BadInput(
        f"{type(pipeline).__name__} cannot run this request ({said}). "
        "Give the arguments of a request that it can run: `calls` in Python, or the predictor's options in a recipe"
    )
