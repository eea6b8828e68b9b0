"""The peers of the format onnx: the plain float32 graph, and ONNX Runtime's own quantiser with some layers spared."""

import inspect
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxruntime import quantization
from torch import Tensor, nn

import rcdm
from rcdm.base.trees import map_tensors
from rcdm.calibration.error_weights import ErrorWeights
from rcdm.core.timed_format import whole_network
from rcdm.sampling.program import model_program
from rcdm_plugins.formats.onnx_arguments import flat_arguments, matched
from rcdm_plugins.formats.onnx_export import OnnxExport
from rcdm_plugins.formats.onnx_network import open_session
from rcdm_plugins.formats.onnx_tracing import plain_layers

# Signed weights have 7 bits, as ONNX Runtime advises for a CPU without VNNI. The share is of the network's products.
SETTINGS = (("int8", 0.97), ("int8", 0.9), ("uint8", 0.9), ("int8", 0.8), ("int8", 0.5), ("uint8", 0.5))
_SMALLEST_SHARE = 1e-3  # of the products: a smaller layer saves nothing, and stays in floats
_TRIED_TIMES = 4


class Peer:
    """It learns from one healthy run of `samples` samples, and tries each layer on `rows` rows at a few times."""

    @torch.no_grad()
    def __init__(self, model: rcdm.Model, samples: int, rows: int) -> None:
        self.program, self.network = model_program(model), whole_network(model.module)
        self.layers, self.rows = plain_layers(self.network), rows
        self.answered, self.calls, self.ranges, self.products = [], [], {}, {}
        hooks = [layer.register_forward_hook(partial(self._measure, name)) for name, layer in self.layers.items()]
        hooks.append(self.network.register_forward_pre_hook(self._keep, with_kwargs=True))
        for request in self.program.requests(samples):
            self.program.run(request, lambda network: partial(self._answer, network))
        for hook in hooks:
            hook.remove()

    def _answer(self, network: rcdm.Network, query: rcdm.Query) -> Tensor:
        self.answered.append((query, network(query)))
        return self.answered[-1][1].clone()

    def _keep(self, _: nn.Module, args: tuple, kwargs: dict) -> None:
        self.calls.append(map_tensors(Tensor.clone, (args, kwargs)))

    def _measure(self, name: str, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        self.products[name] = self.products.get(name, 0) + output.numel() * layer.weight[0].numel()
        for side, x in enumerate((inputs[0], output)):
            low, high = self.ranges.get((name, side), (0.0, 0.0))
            self.ranges[name, side] = min(low, float(x.min())), max(high, float(x.max()))

    def write_floats(self, plain: Path, rewritten: Path) -> None:
        """torch's graph as it is, and with the exact rewrite of upsampling that rcdm's own files have."""
        export = OnnxExport(self.network, self.calls[:1])
        export.write(rewritten, {})
        for layer in export.layers.values():
            layer.doubles = False
        export.write(plain, {})

    @torch.no_grad()
    def ranking(self) -> dict[str, float]:
        """Each layer's share of the products, from the layer that does the least harm for them to the worst.

        One layer at a time is rounded as the quantiser rounds it. Its error is weighed by its effect on the sample.
        """
        weights, total = ErrorWeights(self.answered), sum(self.products.values())
        by_time = sorted(self.answered, key=lambda pair: pair[0].t)
        tried = [by_time[int(len(by_time) * (place + 0.75) / _TRIED_TIMES)] for place in range(_TRIED_TIMES)]
        shares = {name: count / total for name, count in self.products.items() if count > _SMALLEST_SHARE * total}

        def rounded(name: str, side: int, x: Tensor) -> Tensor:
            low, high = self.ranges[name, side]
            return (x * (255 / (high - low))).round() * ((high - low) / 255)

        def harm(name: str) -> float:
            layer = self.layers[name]
            weight = layer.weight.data
            step = weight.abs().amax(list(range(1, weight.ndim)), keepdim=True).clamp(min=1e-12) / 64
            layer.weight.data = (weight / step).round() * step
            with (
                layer.register_forward_pre_hook(lambda _, inputs: rounded(name, 0, inputs[0])),
                layer.register_forward_hook(lambda _, inputs, output: rounded(name, 1, output)),
            ):
                errors = [weights(self.program.call(q[: self.rows]) - own[: self.rows], q) for q, own in tried]
            layer.weight.data = weight
            return sum(float(error.square().sum()) for error in errors)

        return {name: shares[name] for name in sorted(shares, key=lambda name: harm(name) / shares[name])}

    def feeds(self, plain: Path) -> Iterator[dict[str, np.ndarray]]:
        inputs = open_session(plain).inputs
        for args, kwargs in self.calls:
            arguments = flat_arguments(inspect.signature(self.network.forward).bind(*args, **kwargs))
            paths = matched(inputs, arguments)
            yield {name: arguments[path].to(inputs[name][0]).numpy() for name, path in paths.items()}

    def quantise(self, plain: Path, out: Path, ranking: dict[str, float], weights: str, share: float) -> None:
        chosen, left = set(), share
        for name, own in ranking.items():
            if own <= left:
                chosen, left = chosen | {name}, left - own
        nodes = [node for node in onnx.load(plain).graph.node if node.op_type in ("Conv", "MatMul")]
        quantization.quantize_static(
            plain,
            out,
            _Reader(self.feeds(plain)),
            op_types_to_quantize=["Conv", "MatMul"],
            per_channel=True,
            reduce_range=weights == "int8",
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8 if weights == "int8" else quantization.QuantType.QUInt8,
            nodes_to_quantize=[node.name for node in nodes if node.name.partition("/")[0] in chosen],
            calibration_cache_path=plain.with_name("peer-ranges.json"),
        )


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterator[dict[str, np.ndarray]]) -> None:
        self.feeds = feeds

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)
