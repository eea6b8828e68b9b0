"""The nodes that compute one linear layer or convolution, in floats or in integers."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from attrs import Factory, define, frozen
from onnx import helper, numpy_helper
from torch import Tensor, nn

from rcdm.formats import IntegerLayer, IntegerType, TimedLayer
from rcdm_plugins.formats.onnx_files import session_of
from rcdm_plugins.formats.onnx_tracing import OPSET

# Without VNNI, a CPU adds pairs of products of signed weights in 16 bits. 2 · 255 · 64 fits, and larger codes would
# saturate. Unsigned weights are summed in 32 bits, which is slower. Both give the same sums on every CPU.
SIGNED, UNSIGNED = IntegerType("int8", 64), IntegerType("uint8", 127)
OPSETS = [helper.make_opsetid("", OPSET), helper.make_opsetid("com.microsoft", 1)]
IR_VERSION = 10

_MIDDLE = 128
_FEWEST_TIMINGS, _LEAST_SECONDS = 4, 0.005
_SUM_MARGIN = 1.08  # a sum of four codes, each of which was rounded, can pass the sum of the weights


@define
class Nodes:
    """A part of a graph that is being written. Everything in it is named after `layer`."""

    layer: str = ""
    nodes: list[onnx.NodeProto] = Factory(list)
    constants: dict[str, onnx.TensorProto] = Factory(dict)

    def constant(self, name: str, value: Tensor | np.generic | np.ndarray) -> str:
        """A layer that is called several times has its constants once."""
        name = f"{self.layer}.{name}"
        if name not in self.constants:
            self.constants[name] = numpy_helper.from_array(np.asarray(value), name)
        return name

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self.layer}/{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name


@frozen
class _Form:
    """All that decides a layer's time. Layers of one form are timed once."""

    description: str
    shapes: tuple[tuple[int, ...], ...]
    doubles: bool


class OnnxLayer(TimedLayer):
    """`shapes` are those of its inputs in one call of the network.

    A layer that `doubles` is a 3×3 convolution of a picture whose pixels were each repeated 2×2. It is given the small
    picture, and computes the same by four 2×2 convolutions, one for each place in a repeat, in 4/9 of the products.
    """

    def __init__(self, module: Any, shapes: Sequence[Sequence[int]], doubles: bool, times: dict[Any, float]) -> None:
        self.module, self.doubles, self._times = module, doubles, times
        self.rounds_output = not isinstance(module, nn.Linear)
        self.types = (SIGNED, UNSIGNED) if getattr(module, "groups", 1) == 1 and module.weight.numel() else ()
        small = [(*shape[:2], shape[2] // 2, shape[3] // 2) if doubles else tuple(shape) for shape in shapes]
        self._form = _Form(repr(module), tuple(small), doubles)

    def reach(self, weight: Tensor) -> Tensor:
        if not self.doubles:
            return super().reach(weight)
        return _SUM_MARGIN * super().reach(torch.cat([kernel for kernel, _ in self._kernels(weight)], 1))

    def _kernels(self, weight: Tensor) -> list[tuple[Tensor, list[int]]]:
        """The weight and the padding of each convolution to run."""
        if not self.doubles:
            return [(weight, [*self.module.padding] * 2)]
        # Which of the three taps fall on each of two small pixels, for an even and for an odd large pixel.
        taps = torch.tensor([[[1, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]], dtype=weight.dtype)
        return [
            (taps[down] @ weight @ taps[across].T, [1 - down, 1 - across, down, across])
            for down, across in itertools.product((0, 1), repeat=2)
        ]

    def write(self, graph: Nodes, x: str, integers: IntegerLayer | None, balanced: bool = False) -> None:
        """Add its nodes, of which the last gives the result. A `balanced` x has been multiplied by `balance`."""
        is_linear = isinstance(self.module, nn.Linear)
        if integers and is_linear:
            self._integer_product(graph, x, integers, balanced)
        elif integers:
            self._integer_convolution(graph, x, integers)
        elif is_linear:
            self._product(graph, x)
        else:
            self._convolution(graph, x)

    def _bias(self, graph: Nodes) -> list[str]:
        return [] if self.module.bias is None else [graph.constant("bias", self.module.bias)]

    def _product(self, graph: Nodes, x: str) -> None:
        y = graph.add("MatMul", x, graph.constant("weight", self.module.weight.T))
        for bias in self._bias(graph):
            graph.add("Add", y, bias)

    def _integer_product(self, graph: Nodes, x: str, layer: IntegerLayer, balanced: bool) -> None:
        if not balanced:
            x = graph.add("Mul", x, graph.constant("balance", balance(layer)))
        zero, one = graph.constant("zero", np.uint8(layer.zero)), graph.constant("one", np.float32(1))
        q = graph.add("QuantizeLinear", x, graph.constant("step", layer.step.max()), zero)
        codes, middle = _stored(graph, "weight", layer.codes.T, layer)
        scale, bias = graph.constant("scale", layer.scale), graph.constant("bias", layer.bias)
        graph.add("MatMulIntegerToFloat", q, codes, one, scale, zero, middle, bias, domain="com.microsoft")

    def _convolve(self, graph: Nodes, operator: str, parts: list[tuple[list[str], list[int]]]) -> str:
        sizes = {"strides": self.module.stride, "dilations": self.module.dilation, "group": self.module.groups}
        outputs = [graph.add(operator, *inputs, pads=pads, **sizes) for inputs, pads in parts]
        if not self.doubles:
            return outputs[0]
        return graph.add("DepthToSpace", graph.add("Concat", *outputs, axis=1), blocksize=2)

    def _convolution(self, graph: Nodes, x: str) -> None:
        parts = [
            ([x, graph.constant(f"weight{place or ''}", kernel), *self._bias(graph)], pads)
            for place, (kernel, pads) in enumerate(self._kernels(self.module.weight))
        ]
        self._convolve(graph, "Conv", parts)

    def _integer_convolution(self, graph: Nodes, x: str, layer: IntegerLayer) -> None:
        """QLinearConv has one range for its input and one for its output. It is told that both have steps of 1, and
        each channel's true step goes into the rounding around it, the weights' scales and the bias, at no cost."""
        one, zero = graph.constant("one", np.float32(1)), graph.constant("zero", np.uint8(layer.zero))
        zeros = graph.constant("zeros", np.full(len(layer.step), layer.zero, np.uint8))
        q = self._by_channel(graph, "QuantizeLinear", x, graph.constant("step", layer.step), zeros)
        shifted = layer.bias.double() + layer.output_step * (layer.output_zero - _MIDDLE)
        bias = graph.constant("bias", (shifted / layer.scale).round().int())
        scale, parts = graph.constant("scale", layer.scale / layer.output_step), []
        for place, (kernel, pads) in enumerate(self._kernels(layer.codes.float().view(self.module.weight.shape))):
            codes, middle = _stored(graph, f"weight{place or ''}", kernel, layer)
            output_middle = graph.constant("output_middle", np.uint8(_MIDDLE))
            parts.append(([q, one, zero, codes, scale, middle, one, output_middle, bias], pads))
        y, step = self._convolve(graph, "QLinearConv", parts), graph.constant("output_step", layer.output_step)
        self._by_channel(graph, "DequantizeLinear", y, step, graph.constant("output_zero", layer.output_zero.byte()))

    def _by_channel(self, graph: Nodes, operator: str, x: str, step: str, zero: str) -> str:
        """ONNX Runtime convolves integers with the channels last. It would move its transposes past this operator,
        which is fifty times slower on a last axis, but it moves none past a change of rank, which copies nothing."""
        same_shape = np.zeros(self.module.weight.ndim, np.int64)
        x = graph.add("Reshape", x, graph.constant("longer_shape", np.append(same_shape, 1)))
        return graph.add("Reshape", graph.add(operator, x, step, zero, axis=1), graph.constant("shape", same_shape))

    def seconds(self, type: IntegerType | None) -> float:
        if (self._form, type) not in self._times:
            shapes = self._form.shapes
            self._times[self._form, type] = sum(shapes.count(x) * self._timed(x, type) for x in set(shapes))
        return self._times[self._form, type]

    def _timed(self, shape: Sequence[int], type: IntegerType | None) -> float:
        graph = Nodes()
        self.write(graph, "x", self._any_codes(type) if type else None)
        inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)]
        outputs = [helper.make_tensor_value_info(graph.nodes[-1].output[0], onnx.TensorProto.FLOAT, None)]
        alone = helper.make_graph(graph.nodes, "layer", inputs, outputs, graph.constants.values())
        model = helper.make_model(alone, opset_imports=OPSETS, ir_version=IR_VERSION)
        session, feed = session_of(model.SerializeToString(), threads=1), {"x": np.ones(shape, np.float32)}
        return least_seconds(lambda: session.run(None, feed))

    def _any_codes(self, type: IntegerType) -> IntegerLayer:
        weight = self.module.weight
        ones, step = torch.ones(len(weight)), torch.linspace(1, 2, weight.shape[1])
        return IntegerLayer(type, torch.ones_like(weight).flatten(1), ones, ones, step, _MIDDLE, ones, ones)


def least_seconds(run: Callable[[], Any]) -> float:
    """The least CPU time of a few runs on this thread, which other work on the machine disturbs little."""
    times: list[float] = []
    while len(times) < _FEWEST_TIMINGS or sum(times) < _LEAST_SECONDS:
        started = time.thread_time()
        run()
        times.append(time.thread_time() - started)
    return min(times)


def balance(layer: IntegerLayer) -> Tensor:
    """What gives all of a linear layer's inputs one step. ONNX Runtime is slow to round a last axis by several."""
    return layer.step.max() / layer.step


def _stored(graph: Nodes, name: str, codes: Tensor, layer: IntegerLayer) -> tuple[str, str]:
    """The codes as a constant, and the code that stands for 0."""
    codes = codes.int().clamp(-layer.type.largest, layer.type.largest)
    middle, dtype = (0, torch.int8) if layer.type == SIGNED else (_MIDDLE, torch.uint8)
    middles = torch.full((len(layer.scale),), middle, dtype=dtype)
    return graph.constant(name, (codes + middle).to(dtype)), graph.constant("weight_zero", middles)
