"""A network that is traced once, and can then be written with any of its layers in integers."""

import copy
import inspect
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from rcdm import BadInput
from rcdm.formats import CallArguments, Export, IntegerLayer, skeleton
from rcdm.toolkit import leaves, replacing
from rcdm_plugins.formats.onnx_arguments import TIMES, flat_arguments, numbers_in, tensors_in
from rcdm_plugins.formats.onnx_files import NOTES, Contents
from rcdm_plugins.formats.onnx_layers import IR_VERSION, OPSETS, Nodes, OnnxLayer, balance, least_seconds
from rcdm_plugins.formats.onnx_network import Session
from rcdm_plugins.formats.onnx_tracing import PLACEHOLDERS, answer, float_copy, plain_layers, prepared, traced

_SAME_ANSWER = 1e-3  # of the answer's size: other kernels round differently, by far less than this


class OnnxExport(Export):
    layers: dict[str, OnnxLayer]

    @torch.no_grad()
    def __init__(self, network: nn.Module, calls: Sequence[CallArguments]) -> None:
        network = float_copy(network)
        examples = [prepared(network, call) for call in calls]
        _check_one_form(examples)
        result, shapes = _watched(network, examples[0])
        returns, outputs = _outputs_of(result)
        numbers = [{k: x for k, x in numbers_in(flat_arguments(one)).items() if k not in TIMES} for one in examples]
        fixed = {path: x for path, x in numbers[0].items() if all(own.get(path, x) == x for own in numbers)}
        self._notes = {"numbers": fixed, "returns": returns}
        self._model, self._typical = traced(network, examples, outputs), flat_arguments(examples[0])
        self._small, self._norms = _doubled_pictures(self._model.graph), _private_norms(self._model.graph)
        inputs, times = defaultdict(list), dict[Any, float]()
        for node in self._model.graph.node:
            if node.domain == PLACEHOLDERS:
                inputs[_layer_of(node)].append(node.input[0])
        self.layers = {
            name: OnnxLayer(layer, shapes[name], _is_plain_3x3(layer) and set(inputs[name]) <= set(self._small), times)
            for name, layer in plain_layers(network).items()
            if name in inputs
        }
        self._check_answers(network, examples)

    def _check_answers(self, network: nn.Module, examples: Sequence[inspect.BoundArguments]) -> None:
        """A trace follows one path through the network's code, which another call may not take."""
        session = self._session({})
        for example in examples:
            answers = session.run(flat_arguments(example)), leaves(answer(network, example))
            for made, wanted in zip(*answers, strict=True):
                alike = made.shape == wanted.shape
                if not (alike and (made.float() - wanted.float()).norm() <= _SAME_ANSWER * wanted.float().norm()):
                    raise BadInput(
                        f"{type(network).__name__} cannot be exported to ONNX: its graph does not answer as it does. "
                        "Its code may draw noise, keep a state, or branch on its arguments"
                    )

    def _session(self, layers: Mapping[str, IntegerLayer]) -> Session:
        return Session.of("the exported network", Contents("", {}, None), self._serialised(layers), threads=1)

    def seconds(self, layers: Mapping[str, IntegerLayer]) -> float:
        session = self._session(layers)
        return least_seconds(lambda: session.run(self._typical))

    def write(self, path: Path, layers: Mapping[str, IntegerLayer]) -> None:
        with replacing(path) as file:
            file.write(self._serialised(layers))

    def _serialised(self, integers: Mapping[str, IntegerLayer]) -> bytes:
        source, graph = self._model.graph, Nodes()
        for node in source.node:
            if node.domain != PLACEHOLDERS:
                graph.nodes.append(node)
                continue
            graph.layer = _layer_of(node)
            layer, x = self.layers[graph.layer], node.input[0]
            own = integers.get(graph.layer)
            balanced = own is not None and isinstance(layer.module, nn.Linear) and x in self._norms
            if own and balanced:
                _scale_norm(graph, x, self._norms[x], balance(own))
            layer.write(graph, self._small[x] if layer.doubles else x, own, balanced)
            graph.nodes[-1].output[0] = node.output[0]
        # A resizing that a convolution has taken over is left with no reader, and then so are its constants.
        nodes, results = graph.nodes, {output.name for output in source.output}
        while len(needed := _needed(nodes, read := results | set(_reads(nodes)))) < len(nodes):
            nodes = needed
        constants = [x for x in (*source.initializer, *graph.constants.values()) if x.name in read]
        shapes = [value for value in source.value_info if value.name in read]
        whole = helper.make_graph(nodes, "network", source.input, source.output, constants, value_info=shapes)
        model = helper.make_model(whole, opset_imports=OPSETS, ir_version=IR_VERSION, producer_name="rcdm")
        helper.set_model_props(model, {NOTES: json.dumps(self._notes)})
        return model.SerializeToString()


def _check_one_form(examples: Sequence[inspect.BoundArguments]) -> None:
    first, *others = (list(tensors_in(flat_arguments(example))) for example in examples)
    for other in others:
        if set(other) != set(first):
            raise BadInput(
                f"an ONNX file has one set of inputs, and the network is called both with {', '.join(first)} "
                f"and with {', '.join(other)}"
            )


def _watched(network: nn.Module, example: inspect.BoundArguments) -> tuple[Any, dict[str, list[torch.Size]]]:
    """The network's answer, and the shapes of each layer's inputs."""
    twin, shapes = skeleton(network), defaultdict[str, list[Any]](list)
    for name, layer in plain_layers(twin).items():
        layer.register_forward_pre_hook(lambda _, inputs, name=name: shapes[name].extend(x.shape for x in inputs))
    return answer(twin, example), shapes


def _outputs_of(result: Any) -> tuple[str, list[str]]:
    """How the network wraps its answer, and the names of the file's outputs."""
    if isinstance(result, Tensor):
        return "tensor", ["output"]
    if type(result) is dict and all(isinstance(x, Tensor) for x in result.values()):
        return "dict", list(map(str, result))
    if type(result) in (list, tuple) and all(isinstance(x, Tensor) for x in result):
        return "tuple", [f"output_{place}" if place else "output" for place in range(len(result))]
    raise BadInput("a network that is exported to ONNX must return a tensor, or a plain tuple or dict of tensors")


def _layer_of(placeholder: onnx.NodeProto) -> str:
    return placeholder.attribute[0].s.decode()


def _is_plain_3x3(layer: Any) -> bool:
    sizes = ("kernel_size", "padding", "stride", "dilation")
    return [getattr(layer, size, None) for size in sizes] == [(3, 3), (1, 1), (1, 1), (1, 1)]


def _doubled_pictures(graph: onnx.GraphProto) -> dict[str, str]:
    """For each value that is a picture with its pixels repeated 2×2, that picture."""
    values = (*graph.input, *graph.value_info)
    shapes = {x.name: [size.dim_value for size in x.type.tensor_type.shape.dim[1:]] for x in values}
    repeating = {"mode": b"nearest", "coordinate_transformation_mode": b"asymmetric", "nearest_mode": b"floor"}
    found = {}
    for node in graph.node:
        if node.op_type == "Resize" and repeating.items() <= {x.name: x.s for x in node.attribute}.items():
            small, large = shapes.get(node.input[0], []), shapes.get(node.output[0])
            if len(small) == 3 and all(small) and large == [small[0], 2 * small[1], 2 * small[2]]:
                found[node.output[0]] = node.input[0]
    return found


def _needed(nodes: list[onnx.NodeProto], read: set[str]) -> list[onnx.NodeProto]:
    return [node for node in nodes if read.intersection(node.output)]


def _reads(nodes: Iterable[onnx.NodeProto]) -> Iterator[str]:
    """The name of a value for each time that it is read, also inside branches and loops."""
    for node in nodes:
        yield from node.input
        for attribute in node.attribute:
            yield from _reads(attribute.g.node)


def _private_norms(graph: onnx.GraphProto) -> dict[str, list[onnx.TensorProto]]:
    """For each result of a LayerNorm that is read only once, the norm's weight and bias."""
    uses = Counter([*_reads(graph.node), *(output.name for output in graph.output)])
    constants = {constant.name: constant for constant in graph.initializer}
    return {
        node.output[0]: [constants[name] for name in node.input[1:]]
        for node in graph.node
        if node.op_type == "LayerNormalization" and uses[node.output[0]] == 1 and set(node.input[1:]) <= set(constants)
    }


def _scale_norm(graph: Nodes, result: str, parameters: list[onnx.TensorProto], factors: Tensor) -> None:
    """Have the norm that gives `result` multiply it by `factors`, which saves a pass over it."""
    place = next(place for place in reversed(range(len(graph.nodes))) if result in graph.nodes[place].output)
    norm = graph.nodes[place] = copy.deepcopy(graph.nodes[place])
    scaled = [numpy_helper.to_array(x) * factors.numpy() for x in parameters]
    norm.input[1:] = [graph.constant(f"norm{place}_{index}", x) for index, x in enumerate(scaled)]
