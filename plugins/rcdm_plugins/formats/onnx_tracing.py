"""Tracing a network into an ONNX graph in which each linear layer and convolution is one placeholder."""

import builtins
import functools
import inspect
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from rcdm import BadInput
from rcdm.formats import CallArguments, Layer, skeleton
from rcdm.toolkit import leaves, map_tensors
from rcdm_plugins.formats.onnx_arguments import LATENTS, TIMES, first_of, flat_arguments, input_names, tensors_in
from rcdm_plugins.formats.onnx_files import quoted

OPSET = 20
PLACEHOLDERS = "rcdm"
"""The domain of the placeholders. Each has one input, one output, and its layer's name as its one attribute."""

_PLAIN_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def float_copy(network: nn.Module) -> nn.Module:
    """The network on the CPU in float32. It shares every tensor that is so already."""
    copies: dict[int, nn.Module] = {}
    twin = skeleton(network, copies).eval()
    for module in network.modules():
        if id(module) in copies:
            own, layer = copies[id(module)], Layer("", module)
            own._parameters.update({key: nn.Parameter(_float(x), False) for key, x in layer.parameters().items()})
            own._buffers.update(map_tensors(_float, layer.buffers()))
    return twin


def _float(x: Tensor) -> Tensor:
    return x.detach().to("cpu", torch.float32 if x.is_floating_point() else None).contiguous()


def plain_layers(network: nn.Module) -> dict[str, nn.Module]:
    """The layers whose whole computation is known, by the names that their weights have."""
    return {
        name.removesuffix(".base_layer"): layer
        for name, layer in network.named_modules()
        if any(type(layer).forward is kind.forward for kind in _PLAIN_LAYERS)
        and getattr(layer, "padding_mode", "zeros") == "zeros"
        and not isinstance(getattr(layer, "padding", ()), str)
        and "weight" in layer._parameters
    }


def prepared(network: nn.Module, call: CallArguments) -> inspect.BoundArguments:
    """A call for the float copy, which asks for a plain result."""
    args, kwargs = map_tensors(lambda x: _float(x).clone(), call)
    bound = inspect.signature(network.forward).bind(*args, **kwargs)
    if "return_dict" in bound.signature.parameters:
        bound.arguments["return_dict"] = False
    return bound


def answer(network: nn.Module, bound: inspect.BoundArguments) -> Any:
    """Some networks empty the lists that they are given, so they get new ones."""
    args, kwargs = map_tensors(lambda x: x, (bound.args, bound.kwargs))
    return network(*args, **kwargs)


def _free_timestep(network: nn.Module, bound: inspect.BoundArguments) -> None:
    """Make the timestep a real number for each row, as other samplers give it, unless the network cannot take one."""
    name, rows = first_of(TIMES, bound.arguments), len(_latents(tensors_in(flat_arguments(bound)))[1])
    if name is None or (given := torch.as_tensor(own := bound.arguments[name])).ndim > 1:
        return
    try:
        bound.arguments[name] = given.float().expand(rows).clone()
        answer(network, bound)
    except (RuntimeError, IndexError, TypeError, ValueError):  # it looks the timestep up in a table
        bound.arguments[name] = own


def _latents(tensors: dict[str, Tensor]) -> tuple[str, Tensor]:
    path = first_of(LATENTS, tensors) or next(path for path, x in tensors.items() if x.ndim > 1)
    return path, tensors[path]


class _Flat(nn.Module):
    """The network, called with one example's tensors alone."""

    def __init__(self, network: nn.Module, example: inspect.BoundArguments) -> None:
        super().__init__()
        self.network, self.filled = network, functools.partial(_filled, example)

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        with _symbolic_len():
            return leaves(answer(self.network, self.filled(tensors)))


def _filled(example: inspect.BoundArguments, tensors: Sequence[Tensor]) -> inspect.BoundArguments:
    rest = iter(tensors)
    return inspect.BoundArguments(example.signature, map_tensors(lambda _: next(rest), dict(example.arguments)))


@contextmanager
def _symbolic_len() -> Iterator[None]:
    """Python's `len` turns a symbolic size into a number, so one `len(x)` in a network would fix its batch size."""
    own = builtins.len
    builtins.len = lambda x: x.shape[0] if isinstance(x, Tensor) and x.ndim else own(x)
    try:
        yield
    finally:
        builtins.len = own


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own workings, and prints whole graphs when it fails."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def _placeholder(name: str, layer: nn.Module, x: Tensor) -> Tensor:
    shape = type(layer).forward(layer, x).shape
    return torch.onnx.ops.symbolic(f"{PLACEHOLDERS}::Layer", [x], {"name": name}, dtype=x.dtype, shape=shape, version=1)


def traced(network: nn.Module, examples: Sequence[inspect.BoundArguments], outputs: list[str]) -> onnx.ModelProto:
    """The graph of the first example. Every size is free that the network leaves free, except those of the latents
    on which all the examples agree: the ranges are calibrated for that size, and the graph is quicker for it."""
    twin, example = skeleton(network), _filled(examples[0], leaves(dict(examples[0].arguments)))
    _free_timestep(network, example)
    for name, layer in plain_layers(twin).items():
        layer.forward = functools.partial(_placeholder, name, layer)
    tensors = tensors_in(flat_arguments(example))
    free = {path: dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for path, x in tensors.items()}
    latents = _latents(tensors)[0]
    for axis, sizes in enumerate(zip(*(flat_arguments(x)[latents].shape for x in examples), strict=True)):
        if axis and len(set(sizes)) == 1:
            del free[latents][axis]
    names = input_names(tensors)
    try:
        with _quiet():
            program = torch.export.export(
                _Flat(twin, example), tuple(tensors.values()), dynamic_shapes=(tuple(free.values()),)
            )
            exported = torch.onnx.export(
                program, input_names=list(names.values()), output_names=outputs, opset_version=OPSET, verbose=False
            )
    except Exception as error:  # whatever the network's own code raises on symbolic sizes, too
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise BadInput(f"torch cannot export {type(network).__name__} to ONNX: {quoted(cause)}") from error
    assert exported is not None
    return _cleaned(exported.model_proto, names[latents], type(network).__name__)


def _cleaned(model: onnx.ModelProto, latents: str, kind: str) -> onnx.ModelProto:
    """Give the free sizes plain names, and drop the exporter's notes, which hold paths and stack traces."""
    graph = model.graph
    batch = next(x for x in graph.input if x.name == latents).type.tensor_type.shape.dim[0].dim_param
    if not batch.isidentifier():
        raise BadInput(f"{kind} cannot be exported to ONNX for any batch size: its code handles the rows one by one")
    plain = {batch: "batch"}
    for value in graph.input:
        for axis, size in enumerate(value.type.tensor_type.shape.dim):
            if size.dim_param.isidentifier():
                plain.setdefault(size.dim_param, re.sub(r"\W", "_", f"{value.name}_{axis}"))
    for value in (*graph.input, *graph.output, *graph.value_info):
        for size in value.type.tensor_type.shape.dim:
            if size.dim_param.isdecimal():
                size.dim_value = int(size.dim_param)
            elif size.dim_param:
                size.dim_param = re.sub(r"\w+", lambda word: plain.get(word[0], word[0]), size.dim_param)
    _drop_notes(model)
    return model


def _drop_notes(message: Any) -> None:
    for field in message.DESCRIPTOR.fields:
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
    if not isinstance(message, onnx.TensorProto):
        for field, value in message.ListFields():
            if field.message_type:
                for part in [value] if hasattr(value, "ListFields") else value:
                    _drop_notes(part)
