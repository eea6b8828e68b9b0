"""A pretend CUDA device, for machines that have none.

    with pretend_gpu() as gpu:
        place(pipeline, "model offload")
        ...
        assert not gpu.waits

Tensors stay on the CPU, and the storage of those that are "on the device" carries a mark. Mixing the two kinds raises,
as it does on a GPU. This shows where tensors lie and who waits for them, and nothing of kernels, memory or speed.
"""

import collections
import contextlib
import sys
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, is_traceable_wrapper_subclass

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
PLACEMENTS = ("device", "model offload", "group offload", "sequential offload")

aten = torch.ops.aten
_ROOT = Path(__file__).parents[1]
_OURS = (str(_ROOT / "rcdm"), str(_ROOT / "plugins"))
_MEMORY = 24 * 2**30

_PLAIN = (Tensor, torch.nn.Parameter)
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_BOOKKEEPING = {aten._has_compatible_shallow_copy_type, aten.set_}
_NO_HOST_SCALARS = {aten.cat, aten.stack, aten.equal}  # other operations take a 0-d tensor from the CPU
# The host needs the result of these, or at least its shape.
_WAITING = {aten._local_scalar_dense, aten.equal, aten.is_nonzero, aten.nonzero, aten.masked_select, aten._unique2}
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


def _wraps_tensors(x):
    return type(x) not in _PLAIN and is_traceable_wrapper_subclass(x)


def _storages(x):
    if _wraps_tensors(x):
        return [storage for name in x.__tensor_flatten__()[0] for storage in _storages(getattr(x, name))]
    with torch._C.DisableTorchFunction():
        return [x.untyped_storage()]


def _on_gpu(x):
    """Each operation asks this several times. The modes are off meanwhile, so a plain tensor needs no more care."""
    return getattr(x.untyped_storage() if type(x) in _PLAIN else _storages(x)[0], "on_gpu", False)


def _marked(x, on_gpu):
    for storage in _storages(x):
        storage.on_gpu = on_gpu
    return x


def _tensors(*values):
    """Those among the values, and inside any that are lists."""
    found = []
    for value in values:
        if type(value) in _PLAIN or isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += _tensors(*value)
    return found


def _passes_on(frame):
    """Whether this code only carries out an operation for its caller."""
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package in ("torch", __name__) or frame.f_code.co_name == "__torch_function__"


def _mixed(what):
    return RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu ({what})")


class PretendGpu:
    """`waits` counts the times that the host would have waited for the device, by the innermost line of rcdm.

    A wait is a read of a value, an operation whose shape depends on values, or a blocking copy either way. Those made
    inside another library that rcdm called, such as a pipeline's own, are counted in `other_waits`.
    """

    device = GPU

    def __init__(self):
        self.waits, self.other_waits = collections.Counter(), collections.Counter()
        self.within_gpu_call = False

    def wait(self):
        frame = sys._getframe()
        while _passes_on(frame):
            frame = frame.f_back
        file = frame.f_code.co_filename
        (self.waits if file.startswith(_OURS) else self.other_waits)[f"{file}:{frame.f_lineno}"] += 1


class _Operations(TorchDispatchMode):
    """Checks the inputs of each of torch's operations, also in a backward pass, and marks its outputs."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and torch's guard against that is slow

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs, operation = _tensors(*args, *kwargs.values()), func.overloadpacket
        if any(map(_wraps_tensors, inputs)):
            return NotImplemented  # it comes back as operations on the plain tensors inside
        # torch makes helper tensors where the arguments of the outer call lie, out of sight of `_Functions`.
        on_gpu = any(map(_on_gpu, inputs)) if inputs else self.gpu.within_gpu_call
        if not on_gpu or operation in _BOOKKEEPING:
            return func(*args, **kwargs)
        if kwargs.get("generator") is not None:
            raise _mixed("a generator on the CPU")
        if operation in _INDEXING:
            self._check_indexing(args[0], _tensors(args[1]), _tensors(*args[2:3]))
        elif operation is aten.copy_:
            if _on_gpu(args[0]) != _on_gpu(args[1]) and not any(args[2:]):
                self.gpu.wait()
        else:
            self._check(func, inputs)
        result = func(*args, **kwargs)
        if not func._schema.is_mutable and (operation not in _INDEXING or _on_gpu(args[0])):
            for output in _tensors(result):
                _marked(output, not output.is_meta)
        return result

    def _check(self, func, inputs):
        on_host = [x for x in inputs if not _on_gpu(x) and x.shape != (0,)]
        if any(x.ndim or func.overloadpacket in _NO_HOST_SCALARS for x in on_host):
            raise _mixed(func)
        if func._schema.is_mutable and not _on_gpu(inputs[0]):
            raise _mixed(func)
        if func.overloadpacket in _WAITING:
            self.gpu.wait()

    def _check_indexing(self, x, indices, values):
        """A tensor on the device takes indices from either side, and one on the CPU only from its own."""
        if not _on_gpu(x) and any(_on_gpu(index) and index.ndim for index in indices):
            raise _mixed("indices on the device for a tensor on the CPU")
        if any(_on_gpu(value) != _on_gpu(x) and value.numel() > 1 for value in values):
            raise _mixed("an assignment by indices")
        if any(index.dtype == torch.bool or _on_gpu(index) != _on_gpu(x) for index in indices):
            self.gpu.wait()


class _Transfer(torch.autograd.Function):
    """A copy to the other side, whose gradient comes back."""

    @staticmethod
    def forward(ctx, x):
        ctx.from_gpu = _on_gpu(x)
        return _marked(x.clone(), not ctx.from_gpu)

    @staticmethod
    def backward(ctx, gradient):
        return _marked(gradient.clone(), ctx.from_gpu)


class _Functions(TorchFunctionMode):
    """Answers for torch wherever Python code names a device, or asks for one."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            answers = {"device": GPU, "is_cuda": True, "is_cpu": False}
            asked = getattr(func.__self__, "__name__", "")
            return answers[asked] if asked in answers and _on_gpu(args[0]) else func(*args)
        if func in (torch.device, torch._C._nn._parse_to):
            return func(*args, **kwargs)
        if func in (Tensor.cpu, Tensor.cuda):
            return self._to(args[0], GPU if func is Tensor.cuda else CPU)
        if func in (Tensor.to, Tensor.type_as):
            return self._to(*args, **kwargs)
        if func is Tensor.pin_memory:
            return args[0].clone()
        if name in ("numpy", "__array__", "tolist", "__repr__") and _on_gpu(args[0]):
            if name in ("numpy", "__array__") and not kwargs.get("force"):
                raise TypeError("can't convert cuda:0 device type tensor to numpy")
            self.gpu.wait()
            with _disable_current_modes():
                return func(*args, **kwargs)
        if name == "__deepcopy__":
            return _marked(func(*args, **kwargs), _on_gpu(args[0]))
        if kwargs.get("device") is not None or func is Tensor.new_tensor:
            return self._made(func, args, kwargs)
        return self._within(any(map(_on_gpu, _tensors(*args, *kwargs.values()))), func, args, kwargs)

    def _within(self, on_gpu, func, args, kwargs):
        before, self.gpu.within_gpu_call = self.gpu.within_gpu_call, on_gpu
        try:
            return func(*args, **kwargs)
        finally:
            self.gpu.within_gpu_call = before

    def _to(self, x, *args, copy=False, memory_format=torch.preserve_format, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if x.is_meta or (device and device.type == "meta"):
            return x.to(CPU if device and device.type == "cuda" else device, dtype, copy=copy)
        others = _tensors(*args, *kwargs.values())
        on_gpu = _on_gpu(others[0]) if others else device.type == "cuda" if device else _on_gpu(x)
        if on_gpu != _on_gpu(x):
            x = _Transfer.apply(x)
            if not non_blocking:
                self.gpu.wait()
        return x.to(dtype=dtype or x.dtype, copy=copy, memory_format=memory_format)

    def _made(self, func, args, kwargs):
        """A new tensor on a stated device."""
        device = torch.device(kwargs.get("device") or (GPU if _on_gpu(args[0]) else CPU))
        on_gpu = device.type == "cuda"
        kwargs |= {"device": CPU if on_gpu else device, **({"pin_memory": False} if "pin_memory" in kwargs else {})}
        if func in _FROM_DATA:
            made = self._within(False, func, args, kwargs)
            if kwargs.get("requires_grad"):
                return self._to(made.detach(), device).requires_grad_()
            return self._to(made, device)
        made = self._within(on_gpu, func, args, kwargs)
        return _marked(made, on_gpu) if isinstance(made, Tensor) else made


@contextlib.contextmanager
def pretend_gpu():
    """Inside this block, and in this thread, "cuda" is a device. Yields a `PretendGpu`."""
    gpu, run_backward = PretendGpu(), torch.autograd._engine_run_backward

    def backward(*args, **kwargs):
        """torch leaves a mode while it is inside a call, but hooks and recomputation run there."""
        with _Functions(gpu):
            return run_backward(*args, **kwargs)

    idle = ("empty_cache", "get_rng_state", "manual_seed", "set_rng_state")
    answers = {name: lambda *_, **__: None for name in idle}
    answers |= {"synchronize": lambda *_: gpu.wait(), "mem_get_info": lambda *_: (_MEMORY, _MEMORY)}
    with (
        mock.patch.multiple(torch.cuda, **answers),
        mock.patch.object(torch.accelerator, "current_accelerator", lambda **_: GPU),
        mock.patch.object(torch.autograd, "_engine_run_backward", backward),
        # A checkpoint notes its tensors' devices where the pretence does not reach.
        mock.patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=lambda x: (x.shape, x.dtype)),
        _Operations(gpu),
        _Functions(gpu),
    ):
        yield gpu


def place(pipeline, placement):
    """Put a diffusers pipeline on the device in one of the `PLACEMENTS`."""
    {
        "device": lambda: pipeline.to(GPU),
        "model offload": lambda: pipeline.enable_model_cpu_offload(device=GPU),
        "group offload": lambda: pipeline.enable_group_offload(GPU, offload_type="leaf_level"),
        "sequential offload": lambda: pipeline.enable_sequential_cpu_offload(device=GPU),
    }[placement]()
    return pipeline


def on_device(arguments):
    """The arguments of a request, with their tensors on the device."""
    return {name: x.to(GPU) if isinstance(x, Tensor) else x for name, x in arguments.items()}
