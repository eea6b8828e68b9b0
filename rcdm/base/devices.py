"""Devices, precision, compilation and memory."""

import ctypes
import functools
import os
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Literal

import torch
from torch import Tensor, nn

from rcdm.base.exceptions import BadInput, RunFailed

Precision = Literal["fp32", "bf16", "fp16"]

_AUTOCASTING = ("cpu", "cuda", "mps")
_set_aside: ContextVar[dict[str, Precision]] = ContextVar("autocast")

# Compiling takes about a minute and mainly saves kernel launches, so it is the number of calls that repays it.
CALLS_TO_COMPILE = 10_000

# A network's activations are some hundreds of times its input, so this many input values take a few gigabytes.
_VALUES_IN_A_PASS = 2**21

# Only CUDA's allocator has an exception class. The CPU's, MPS's and the libraries' are known by their words.
_ALLOCATION_FAILURE = re.compile(
    "out of memory|can't allocate memory|not enough memory|bad_alloc|ALLOC_FAILED|Invalid buffer size"
    "|could not (create|execute) a primitive$"
)


def default_device() -> torch.device:
    """A CUDA GPU, Apple's GPU or the CPU, in that order. `accelerate launch --cpu` asks for the CPU."""
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"):
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def precise(x: Tensor) -> Tensor:
    """`x` in float64. Apple's GPU has no such type, so from there the result is on the CPU."""
    return (x.cpu() if x.device.type == "mps" else x).double()


def fastest_precision(device: torch.device) -> Precision:
    """The quickest precision that this hardware trains in natively."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"


def autocast(device: torch.device, precision: Precision) -> AbstractContextManager[Any]:
    """What a network runs under: this precision or, at "fp32", whatever autocast the user has put around the task."""
    users = _set_aside.get({})
    precision = users.get(device.type, precision) if precision == "fp32" else precision
    if precision == "fp32":
        return nullcontext()
    # Inside the user's block torch would keep its casts of weights that a fit goes on to change.
    return torch.autocast(
        device.type, torch.bfloat16 if precision == "bf16" else torch.float16, cache_enabled=not users
    )


def ambient_precision(kind: str) -> Precision:
    """That of the user's own `torch.autocast` on this kind of device, also while it is set aside."""
    if not torch.is_autocast_enabled(kind):
        return _set_aside.get({}).get(kind, "fp32")
    return "bf16" if torch.get_autocast_dtype(kind) == torch.bfloat16 else "fp16"


@contextmanager
def full_precision() -> Iterator[None]:
    """Set the user's `torch.autocast` aside, so that rcdm's own arithmetic is in float32. It is also a decorator.

    Networks and pipelines still run under the user's, since they are called inside `autocast`.
    """
    with ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, _AUTOCASTING):
            stack.callback(_set_aside.reset, _set_aside.set(_set_aside.get({}) | {kind: ambient_precision(kind)}))
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def keep_freed_memory() -> None:
    """glibc returns each freed activation to the system, and faulting it in again is a quarter of a CPU's work.

    This changes the whole process for good, so only a program's entry point may call it.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**29)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def rows_in_a_pass(values: int) -> int:
    """How many samples of this many values each to give a network at once, so that memory stays bounded."""
    return max(1, _VALUES_IN_A_PASS // values)


@contextmanager
def out_of_memory(setting: str) -> Iterator[None]:
    """Report a failed allocation on any device as a `RunFailed` that names the setting to lower."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        certain = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if isinstance(error, RunFailed) or not (certain or _ALLOCATION_FAILURE.search(str(error))):
            raise
        raise RunFailed(f"ran out of memory; lower {setting}") from error


@functools.cache
def _compiler_failure(device: torch.device) -> str | None:
    """Why a trivial function does not compile here: no Triton, no C compiler, too old a GPU, and so on."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # each missing piece raises a class of its own
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return None


def require_compiler(device: torch.device) -> None:
    if failure := _compiler_failure(device):
        raise BadInput(f"torch.compile does not work on this machine ({failure}); set compile to false")


def worth_compiling(device: torch.device, calls: int) -> bool:
    return device.type == "cuda" and calls >= CALLS_TO_COMPILE and not _compiler_failure(device)


def graphed(module: nn.Module) -> Callable[..., Tensor]:
    """`module` compiled for inference, with CUDA graphs on a GPU."""
    require_compiler(next((weight.device for weight in module.parameters()), torch.device("cpu")))
    compiled = torch.compile(module, mode="reduce-overhead", dynamic=False)

    def call(*inputs: Any) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(*inputs).clone()  # the graph's next replay overwrites its output

    return call
