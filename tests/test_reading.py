"""Reading the weights that a network computes with, whatever library has quantised, wrapped or offloaded it."""

import copy

import accelerate
import diffusers
import pytest
import torch
from tiny_pipelines import build, made, network_of
from torch import nn

import rcdm
from rcdm import pipelines
from rcdm.formats import Unreadable, layers_of

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _nothing_is_compiled():
    torch.manual_seed(0)
    with torch.compiler.set_stance("force_eager"):
        yield


def off(a, b):
    return float((a.float() - b.float()).norm() / b.float().norm())


def linears(network):
    return [(name, layer) for name, layer in network.named_modules() if type(layer) is nn.Linear]


def bitsandbytes(kind, **options):
    def quantise(network):
        import bitsandbytes

        for name, layer in linears(network):
            packed = getattr(bitsandbytes.nn, kind)(
                layer.in_features, layer.out_features, layer.bias is not None, **options
            )
            packed.load_state_dict(layer.state_dict())
            packed.support_avx512bf16_for_cpu = False  # the kernel for such CPUs cannot take layers this small
            network.set_submodule(name, packed.to("cpu").eval().requires_grad_(False))

    return quantise


def torchao_int8(network):
    from torchao import quantization

    quantization.quantize_(network, quantization.Int8WeightOnlyConfig())


def torchao_int4(network):
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
    from torchao.quantization import quantize_

    def fits(layer, _):
        return type(layer) is nn.Linear and layer.in_features % 32 == layer.out_features % 16 == 0

    quantize_(network, PrototypeInt4WeightOnlyConfig(group_size=32, set_inductor_config=False), fits)


def quanto(weights, frozen):
    def quantise(network):
        from optimum import quanto

        quanto.quantize(network, weights=weights)
        if frozen:
            quanto.freeze(network)

    return quantise


def sdnq(network):
    import sdnq

    sdnq.sdnq_post_load_quant(network, weights_dtype="uint4", minimum_allowed_numel=0, add_skip_keys=False)


def layerwise(network):
    diffusers.hooks.apply_layerwise_casting(network, torch.float8_e4m3fn, torch.float32)


LIBRARIES = {
    "nf4": bitsandbytes("Linear4bit", compute_dtype=torch.float32, quant_type="nf4"),
    "fp4": bitsandbytes("Linear4bit", compute_dtype=torch.float32, quant_type="fp4", compress_statistics=False),
    "bitsandbytes-int8": bitsandbytes("Linear8bitLt", has_fp16_weights=False),
    "torchao-int8": torchao_int8,
    "torchao-int4": torchao_int4,
    "quanto-frozen": quanto("qint8", frozen=True),
    "quanto-unfrozen": quanto("qfloat8", frozen=False),
    "sdnq": sdnq,
    "layerwise": layerwise,
}


def small():
    return nn.Sequential(nn.Linear(64, 32), nn.LayerNorm(32), nn.Linear(32, 32)).requires_grad_(False)


def weights(network):
    return {(name, key): x for name, layer in layers_of(network).items() for key, x in layer.parameters().items()}


def same(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


@pytest.mark.parametrize("library", LIBRARIES)
def test_what_is_read_is_what_the_layer_multiplies_by(library):
    network = small()
    healthy = network[0].weight.clone()
    LIBRARIES[library](network)
    before = layers_of(network)["0"].parameters()
    used = (network[0](torch.eye(64)) - before["bias"]).T
    assert before.keys() == {"weight", "bias"}
    assert off(before["weight"], used) < 0.1 * off(healthy, used)
    assert off(layers_of(network)["0"].parameters()["weight"], before["weight"]) < 0.005  # a first call may repack it


def left_after_repair(degraded, healthy, call):
    with pipelines.attach(degraded, repair=rcdm.repair(degraded, healthy, calls=[call], steps=0)):
        return off(made(degraded, call), made(healthy, call))


def test_every_library_s_layers_are_named_and_repaired_as_plain_ones_are():
    """Each library gets a layer of one network, whose weights are first made coarse, so that every layer matters."""
    (healthy, call), (degraded, _), (plain, _) = (build("sd3") for _ in range(3))
    network = degraded.transformer
    names = [name for name, _ in linears(network) if name.startswith("transformer_blocks.0.") and ".net.2" not in name]
    others = [quantise for quantise in LIBRARIES.values() if quantise is not torchao_int4]
    chosen = dict(zip(names, others, strict=False)) | {"transformer_blocks.0.ff.net.2": torchao_int4}
    assert len(chosen) == len(LIBRARIES)
    for name, quantise in chosen.items():
        layer = network.get_submodule(name)
        layer.weight.data = (layer.weight * 8).round() / 8
        quantise(holder := nn.Sequential(layer))
        network.set_submodule(name, holder[0])
    for (name, key), x in weights(network).items():
        plain.transformer.get_parameter(f"{name}.{key}").copy_(x)
    assert set(rcdm.diagnose(degraded, healthy=healthy, calls=[call]).layers) == set(chosen)
    before = off(made(degraded, call), made(healthy, call))
    kernels = off(made(degraded, call), made(plain, call))  # their own rounding, which no change of weights undoes
    left = left_after_repair(degraded, healthy, call)
    assert left < 1.5 * (left_after_repair(plain, healthy, call) + kernels) < before / 10


def test_nf4_that_a_cpu_has_repacked_is_read():
    from bitsandbytes.functional import _convert_weight_packed_for_cpu

    LIBRARIES["nf4"](network := nn.Sequential(nn.Linear(128, 64), nn.Identity()))
    before, weight = weights(network), network[0].weight
    weight.data, _ = _convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    assert off(weights(network)["0", "weight"], before["0", "weight"]) < 0.005  # its scales are now bfloat16


class Secret(torch.Tensor):
    pass


def with_weight(weight, **buffers):
    layer = nn.Linear(8, 4)
    layer.weight = None if weight is None else nn.Parameter(weight, requires_grad=False)
    for key, x in buffers.items():
        layer.register_buffer(key, x)
    return layer


def in_buffers():
    layer = nn.Module()
    layer.register_buffer("codes", torch.ones(4, 4, dtype=torch.uint8))
    layer.register_buffer("scales", torch.ones(4))
    return layer


@pytest.mark.parametrize(
    "layer, reason",
    [
        (lambda: with_weight(torch.ones(4, 8).as_subclass(Secret)), "is a Secret"),
        (lambda: with_weight(torch.ones(4, 8, dtype=torch.int8)), "torch.int8"),
        (lambda: with_weight(torch.ones(4, 8).to(torch.float8_e4m3fn)), "float8"),
        (lambda: with_weight(torch.ones(4, 2)), r"shape \(4, 2\)"),
        (lambda: with_weight(torch.ones(4, 8), weight_scale=torch.ones(4)), "weight_scale beside"),
        (lambda: with_weight(torch.ones(4, 8, device="meta")), "meta device"),
        (lambda: with_weight(None, qweight=torch.ones(4, 1, dtype=torch.int32)), "buffer qweight"),
        (in_buffers, "buffer codes"),
    ],
)
def test_a_layer_that_no_format_reads_is_named(layer, reason):
    layers = layers_of(nn.ModuleDict({"plain": nn.Linear(8, 4), "odd": layer()}))
    assert layers["plain"].parameters().keys() == {"weight", "bias"}
    with pytest.raises(Unreadable, match=f"layer odd .*{reason}"):
        layers["odd"].parameters()


CPU = torch.device("cpu")
CHANGES = {
    "model": lambda network, _: accelerate.cpu_offload_with_hook(network, CPU),
    "sequential": lambda network, _: accelerate.cpu_offload(network, CPU, offload_buffers=True),
    "blocks": lambda network, _: accelerate.cpu_offload(network, CPU, preload_module_classes=["FeedForward"]),
    "disk": lambda network, folder: accelerate.disk_offload(network, folder, CPU, offload_buffers=True),
    "groups": lambda network, _: network.enable_group_offload(CPU, offload_type="leaf_level"),
    "groups-on-disk": lambda network, folder: network.enable_group_offload(
        CPU, num_blocks_per_group=1, offload_to_disk_path=str(folder)
    ),
    "compiled-blocks": lambda network, _: network.transformer_blocks.insert(
        0, torch.compile(network.transformer_blocks.pop(0))
    ),
    "lora": lambda network, _: network.add_adapter(__import__("peft").LoraConfig(r=2, target_modules=["to_q"])),
}


@pytest.mark.parametrize("change", CHANGES)
def test_weights_are_found_wherever_they_lie(change, tmp_path):
    network = network_of(build("sd3")[0])
    expected, positions = copy.deepcopy(weights(network)), network.pos_embed.pos_embed.clone()
    CHANGES[change](network, tmp_path)
    assert same(weights(torch.compile(network)), expected)
    assert torch.equal(layers_of(network, with_buffers=True)["pos_embed"].buffers()["pos_embed"], positions)


@pytest.mark.parametrize("library", ["bitsandbytes-int8", "layerwise", "sdnq"])
def test_quantised_weights_are_read_under_sequential_offloading(library):
    LIBRARIES[library](network := small())
    expected = copy.deepcopy(weights(network))
    accelerate.cpu_offload(network, CPU)
    assert network[0].weight.is_meta
    assert same(weights(network), expected)


@pytest.mark.parametrize("family", ["sd3", "flux", "wan"])
def test_fused_projections_are_read_from_what_runs(family):
    network = network_of(build(family)[0])
    expected = copy.deepcopy(weights(network))
    network.fuse_qkv_projections()
    assert same(weights(network), expected)
    name = next(name for name, _ in network.named_modules() if name.endswith("to_qkv"))
    network.get_submodule(name).weight.data.zero_()
    assert not weights(network)[name.replace("to_qkv", "to_v"), "weight"].any()
    network.unfuse_qkv_projections()
    assert same(weights(network), expected)
