"""Counting torch's operations, and the bytes of the tensors that they make."""

import operator
import weakref
from typing import Any

import torch
from attrs import frozen
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from rcdm.base.trees import leaves, map_tensors

aten = torch.ops.aten


@frozen
class Work:
    """What takes time: starting `operations`, the arithmetic of matrix products, and moving bytes.

    `flops` are in float32 and `half_flops` in 16 bits. `touched` bytes are read or written on the device, and `sent`
    ones go between it and the host.
    """

    operations: float = 0.0
    flops: float = 0.0
    half_flops: float = 0.0
    touched: float = 0.0
    sent: float = 0.0

    def __add__(self, other: "Work") -> "Work":
        return Work(*map(operator.add, self._amounts, other._amounts))

    def __rmul__(self, times: float) -> "Work":
        return Work(*(times * x for x in self._amounts))

    @property
    def _amounts(self) -> tuple[float, ...]:
        return self.operations, self.flops, self.half_flops, self.touched, self.sent

    @classmethod
    def of_product(cls, flops: float, dtype: torch.dtype) -> "Work":
        return cls(half_flops=flops) if dtype.itemsize < 4 else cls(flops=flops)


class LiveBytes(TorchDispatchMode):
    """Inside this block, `now` is the bytes of the tensors that it has made and that still live. `peak` is the most."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._known = weakref.WeakSet[torch.UntypedStorage]()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and torch's guard against that is slow

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.run(func, args, kwargs or {})
        if not (func.is_view or func._schema.is_mutable or func is aten._unsafe_view.default):
            for x in filter(self.counts, leaves(result)):
                self.add(x.untyped_storage())
        return result

    def counts(self, x: Tensor) -> bool:
        return not x.is_meta

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def add(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._known:
            self._known.add(storage)
            self.now += storage.nbytes()
            self.peak = max(self.peak, self.now)
            weakref.finalize(storage, self._freed, storage.nbytes())

    def _freed(self, size: int) -> None:
        self.now -= size


class Counting(LiveBytes):
    """Also counts the `work`, and lets real tensors meet those on the meta device.

    Whatever has met one has only a shape. The rest, such as masks and lengths, keeps its values.
    """

    def __init__(self) -> None:
        super().__init__()
        self.work = Work()
        self._seen: dict[Any, tuple[Work, torch.Size, tuple[int, ...], torch.dtype]] = {}

    def counts(self, x: Tensor) -> bool:
        return True

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Working out a shape is slow, and a network's blocks repeat each other."""
        if func.is_view or func._schema.is_mutable or func in (aten.index.Tensor, aten._unsafe_view.default):
            return self._run(func, args, kwargs)
        key = func, repr(map_tensors(lambda x: (x.shape, x.stride(), x.dtype, x.is_meta), (args, kwargs)))
        if key in self._seen:
            work, shape, stride, dtype = self._seen[key]
            self.work += work
            return torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        before, self.work = self.work, Work()
        if isinstance(result := self._run(func, args, kwargs), Tensor) and result.is_meta:
            self._seen[key] = self.work, result.shape, result.stride(), result.dtype
        self.work += before
        return result

    def _run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = leaves((args, kwargs))
        if not any(x.is_meta for x in inputs):
            stays = func is aten._to_copy.default and kwargs.get("device") == torch.device("meta")
            result = func(*args, **kwargs | ({"device": args[0].device} if stays else {}))
        elif func is aten._local_scalar_dense.default:
            return torch.zeros((), dtype=args[0].dtype).item()
        elif func._schema.is_mutable and not inputs[0].is_meta:
            result = args[0]
        elif func is aten.index.Tensor:  # the shape of its result follows the values of a mask
            result = func(_shape_of(args[0]), *args[1:])
        else:
            args, kwargs = map_tensors(_shape_of, (args, kwargs))
            result = func(*args, **kwargs | ({"device": torch.device("meta")} if "device" in kwargs else {}))
        self.work += _work_of(func, args, kwargs, result)
        return result


def _shape_of(x: Tensor) -> Tensor:
    return x if x.is_meta else torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _work_of(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Work:
    if func.is_view:
        return Work(1)
    # A lookup reads only the rows that it gives.
    tensors = leaves(result if func is aten.embedding.default else (args, kwargs, result))
    work = Work(1, touched=sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors))
    if formula := flop_registry.get(func.overloadpacket):
        work += Work.of_product(formula(*args, **kwargs, out_val=result), tensors[0].dtype)
    return work
