"""An ONNX file as a module that stands in for the network that it was made from."""

import inspect
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnxruntime
import torch
from attrs import frozen
from torch import Tensor, nn

from rcdm import BadInput
from rcdm_plugins.formats.onnx_arguments import TIMES, first_of, flat_arguments, matched, numbers_in, tensors_in
from rcdm_plugins.formats.onnx_files import Contents, inspected, quoted, session_of

_DTYPES = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(double)": torch.float64,
    "tensor(int64)": torch.int64,
    "tensor(int32)": torch.int32,
    "tensor(uint8)": torch.uint8,
    "tensor(bool)": torch.bool,
}


@frozen(eq=False)
class Session:
    """A file that is open. `inputs` has each input's type and shape, in which only a number is a fixed size."""

    name: str
    contents: Contents
    runtime: onnxruntime.InferenceSession
    inputs: dict[str, tuple[torch.dtype, list[Any]]]

    @classmethod
    def of(cls, name: str, contents: Contents, model: Path | bytes, threads: int) -> Self:
        try:
            runtime = session_of(model, threads)
        except Exception as error:  # ONNX Runtime's errors have no base class of their own
            raise BadInput(f"ONNX Runtime cannot load {name}: {quoted(error)}") from error
        for end in (*runtime.get_inputs(), *runtime.get_outputs()):
            if end.type not in _DTYPES:
                raise BadInput(f"{name} has {end.name!r} as a {end.type}, which rcdm cannot pass on")
        return cls(name, contents, runtime, {x.name: (_DTYPES[x.type], x.shape) for x in runtime.get_inputs()})

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def run(self, arguments: dict[str, Any]) -> list[Tensor]:
        """Every output, for the arguments of a call by their paths."""
        given = self._taken(arguments)
        time = first_of(TIMES, given)
        latents = next((name for name, x in given.items() if name != time and x.ndim), None)
        if latents is None:
            raise BadInput(f"{self.name} takes no latents, so it is not a denoising network")
        rows, declared = len(given[latents]), (self.inputs[latents][1] or [None])[0]
        fixed = declared if isinstance(declared, int) and declared > 0 else None
        at_once = fixed or rows
        if time and given[time].ndim <= 1:
            given[time] = given[time].expand(rows)
            if self.inputs[time][1] in ([], [1]) and (given[time] != given[time][0]).any():
                at_once = 1  # the file takes one time for all its rows
        size = fixed or at_once
        if size == at_once == rows:
            return self._run(given, time)
        # The rows go in turns, each of which is filled up with copies of its last row.
        shared = [name for name in given if name != time and any(map(_differs, self.inputs[name][1], [size]))]
        by_row = [name for name, x in given.items() if x.shape[:1] == (rows,) and name not in shared]
        answers = []
        for own in torch.arange(rows).split(at_once):
            turn = own[torch.arange(size).clamp(max=len(own) - 1)]
            answers.append([x[: len(own)] for x in self._run(given | {k: given[k][turn] for k in by_row}, time)])
        return [torch.cat(parts) for parts in zip(*answers, strict=True)]

    def _taken(self, arguments: dict[str, Any]) -> dict[str, Tensor]:
        """Each input's tensor, in the order of the call. No argument that could change the answer is dropped."""
        for path, value in numbers_in(arguments).items():
            if (fixed := self.contents.numbers.get(path, value)) != value:
                raise BadInput(f"{self.name} was made with {path} = {fixed}, and this call has {value}")
        tensors = tensors_in(arguments)
        paths = matched(self.inputs, tensors)
        if any(path is None and name in TIMES for name, path in paths.items()):  # a timestep may be a plain number
            tensors |= {path: torch.tensor(x) for path, x in numbers_in(arguments).items() if path in TIMES}
            paths = matched(self.inputs, tensors)
        names = {path: name for name, path in paths.items()}
        if None in names or any(x.numel() and path not in names for path, x in tensors.items()):
            raise BadInput(
                f"{self.name} takes the inputs {', '.join(self.inputs) or '(none)'}, "
                f"and the network is called with {', '.join(tensors)}"
            )
        return {names[path]: x.detach().cpu() for path, x in tensors.items() if path in names}

    def _run(self, given: dict[str, Tensor], time: str | None) -> list[Tensor]:
        feed = {}
        for name, x in given.items():
            dtype, shape = self.inputs[name]
            if name == time and x.ndim == 1 and shape in ([], [1]):
                x = x[:1].reshape(shape)
            if shape and (len(shape) != x.ndim or any(map(_differs, shape, x.shape))):
                wanted = ", ".join(str(size) if isinstance(size, int) else "any" for size in shape)
                raise BadInput(
                    f"{self.name} takes {name} of shape ({wanted}), and this call has {tuple(x.shape)}: "
                    "it was made from another network, or for another size"
                )
            feed[name] = (x.round() if x.is_floating_point() and not dtype.is_floating_point else x).to(dtype).numpy()
        try:
            return [torch.from_numpy(np.asarray(x)) for x in self.runtime.run(None, feed)]
        except Exception as error:
            raise BadInput(f"ONNX Runtime cannot run {self.name} on this call: {quoted(error)}") from error


def _differs(declared: Any, size: int) -> bool:
    return isinstance(declared, int) and declared != size


def open_session(path: Path) -> Session:
    return Session.of(str(path), inspected(path), path, torch.get_num_threads())


class OnnxNetwork(nn.Module):
    """It is called as `like` is, and has its attributes, such as `config`, but none of its layers.

    It computes on the CPU and has no gradients. Its answers have the device and the precision of the latents.
    """

    def __init__(self, session: Session, like: nn.Module) -> None:
        super().__init__()
        self.session, self.signature = session, inspect.signature(like.forward)
        self.output_names = [output.name for output in session.runtime.get_outputs()]
        vars(self)["_like"] = lambda: like  # so that it is neither a child nor copied
        # Whatever tells networks apart by their tensors, as the cache of a sampler's fits does, tells files by this.
        self.register_buffer("file_digest", torch.tensor(list(session.contents.digest.encode()), dtype=torch.uint8))
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.get_buffer("file_digest").device

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in self._buffers:
            return super().__getattr__(name)
        found = getattr(self._like(), name)
        # Pipelines use methods of diffusers' networks to set a call up. Any other method might answer it, in torch.
        if inspect.ismethod(found) and not hasattr(self._like(), "config"):
            raise AttributeError(f"{self.session.name} stands for the network's `forward`, and has no method {name!r}")
        return found

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        arguments = flat_arguments(self.signature.bind(*args, **kwargs))
        latents = next(x for x in tensors_in(arguments).values() if x.ndim > 1)
        dtype = latents.dtype if latents.is_floating_point() else None
        outputs = [x.to(latents.device, dtype if x.is_floating_point() else None) for x in self.session.run(arguments)]
        if wrapping := self.signature.parameters.get("return_dict"):
            if not arguments.get("return_dict", wrapping.default):
                return tuple(outputs)
            from diffusers.models.modeling_outputs import Transformer2DModelOutput

            return Transformer2DModelOutput(sample=outputs[0])
        if self.session.contents.returns == "dict":
            return dict(zip(self.output_names, outputs, strict=True))
        return tuple(outputs) if self.session.contents.returns == "tuple" or len(outputs) > 1 else outputs[0]
