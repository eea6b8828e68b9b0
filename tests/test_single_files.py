"""The `gguf` and `comfy` formats, against the libraries that read their files."""

import copy
import struct
from pathlib import Path

import diffusers as d
import gguf
import numpy as np
import pytest
import tiny_pipelines
import torch
from attrs import evolve
from comfy_kitchen.tensor import QuantizedTensor
from safetensors.torch import load_file, save_file
from tiny_checkpoints import PREFIX, WIDTH, rounded, sd3_checkpoint, sd3_pipeline
from tiny_pipelines import off

import rcdm
from rcdm import testing
from rcdm.formats import Original, layers_of
from rcdm_plugins.formats import comfy_grids, gguf_grids
from rcdm_plugins.formats.checkpoint_names import entries_of
from rcdm_plugins.formats.comfy import Comfy
from rcdm_plugins.formats.gguf import GGUF

FORMATS = {
    "gguf": (GGUF(), [*(x.name for x in gguf_grids.GRIDS), "F16", "BF16"]),
    "comfy": (Comfy(), ["nvfp4", "fp8", "int8", "bf16"]),
}


def by_name(grid):
    return grid.name


def weights(rows=8, columns=512):
    """Heavy tails, with a row of zeros and a row that is positive throughout."""
    with rcdm.seeded_torch(0):
        weight = 0.05 * torch.randn(rows, columns) * torch.rand(rows, columns)
        importance = torch.rand(columns) ** 4
    weight[0], weight[1] = 0, weight[1].abs() + 0.1
    return weight, importance


def nearest_values(grid, weight, importance):
    lattice = grid.lattice(weight, importance, weight.shape)
    return lattice.values(lattice.nearest(weight))


def harm(values, weight, importance):
    return float(((values - weight).square() * importance).sum())


@pytest.mark.parametrize("grid", gguf_grids.GRIDS, ids=by_name)
def test_every_gguf_code_has_the_value_that_the_gguf_package_gives_it(grid):
    weight, importance = weights()
    lattice = grid.lattice(weight, importance, weight.shape)
    codes = torch.randint(len(lattice.levels), weight.shape, generator=torch.Generator().manual_seed(0)).byte()
    packed = grid.packed(codes, lattice)
    assert packed.nbytes == grid.size(weight.shape)
    read = gguf.dequantize(packed.numpy(), gguf.GGMLQuantizationType[grid.name])
    assert np.array_equal(read, lattice.values(codes).numpy())


@pytest.mark.parametrize("grid", gguf_grids.GRIDS, ids=by_name)
def test_gguf_scales_beat_plain_ranges_and_follow_the_importance(grid):
    weight, importance = weights(32)
    ours = harm(nearest_values(grid, weight, importance), weight, importance)
    assert ours < harm(nearest_values(grid, weight, torch.ones(512)), weight, importance)
    if grid.steps:
        groups = weight.view(32, -1, grid.group)
        low, high = groups.aminmax(dim=-1, keepdim=True)
        start, span = (
            (0, groups.abs().amax(-1, keepdim=True)) if grid.lowest else (low.clamp(max=0), high - low.clamp(max=0))
        )
        step = (span / grid.highest).clamp(min=1e-9)  # unrounded, as no file could hold it
        assert ours < harm((((groups - start) / step).round() * step + start).flatten(1), weight, importance)
    else:
        kind = gguf.GGMLQuantizationType[grid.name]
        assert ours < harm(torch.tensor(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)), weight, importance)


@pytest.mark.parametrize("grid", [*gguf_grids.GRIDS, *comfy_grids.GRIDS], ids=by_name)
def test_weights_of_zero_and_inputs_that_were_never_used_give_numbers(grid):
    weight, importance = weights(16)
    assert not nearest_values(grid, 0 * weight, importance).any()
    assert off(nearest_values(grid, weight, 0 * importance), weight) < 0.4


@pytest.mark.parametrize(("name", "layout"), [("nvfp4", "TensorCoreNVFP4Layout"), ("fp8", "TensorCoreFP8Layout")])
def test_inputs_are_rounded_as_comfy_kitchen_rounds_them(name, layout):
    grid, x = {x.name: x for x in comfy_grids.GRIDS}[name], weights(16)[0].bfloat16()
    theirs = QuantizedTensor.from_float(x, layout, scale=grid.input_scale(x.abs().max()))
    assert torch.equal(grid.round_inputs(x), theirs.dequantize())


@pytest.mark.parametrize("grid", comfy_grids.GRIDS, ids=by_name)
def test_a_comfy_layer_computes_what_its_grid_foretells_even_on_zeros(grid):
    x = weights(16)[0].bfloat16()
    with rcdm.seeded_torch(0):
        healthy = torch.nn.Sequential(torch.nn.Linear(512, 16, bias=False))
    original = Original(healthy)
    layer = evolve(rounded(Comfy(), original, [grid.name])["0"], largest_input=float(x.abs().max()))
    loaded = Comfy().load(Comfy().write(Path("a.safetensors"), original, {"0": layer}), healthy)
    foretold = grid.round_inputs(x).float() @ layer.weight().T
    assert off(loaded(x), foretold) < 0.01 and not loaded(0 * x).any()


def test_nvfp4_scales_beat_those_of_comfy_kitchen():
    weight, importance = weights(16)
    theirs = QuantizedTensor.from_float(weight, "TensorCoreNVFP4Layout").dequantize()
    ours = nearest_values(comfy_grids.NvFp4(), weight, importance)
    assert harm(ours, weight, importance) < 0.7 * harm(theirs, weight, importance)


def sd3():
    inputs = {"hidden_states": torch.randn(2, 4, 8, 8), "encoder_hidden_states": torch.randn(2, 3, WIDTH)}
    return sd3_pipeline()[0].transformer, inputs | {"pooled_projections": torch.randn(2, 4)}


def flux():
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 32, "num_attention_heads": 1}
    network = d.FluxTransformer2DModel(
        **sizes, joint_attention_dim=8, pooled_projection_dim=4, axes_dims_rope=(8, 12, 12)
    )
    inputs = {"hidden_states": torch.randn(2, 4, 64), "encoder_hidden_states": torch.randn(2, 3, 8)}
    places = {"img_ids": torch.zeros(4, 3), "txt_ids": torch.zeros(3, 3)}
    return network, inputs | places | {"pooled_projections": torch.randn(2, 4)}


def wan():
    """It keeps some layers in float32, and has a convolution with five axes."""
    sizes = {"num_attention_heads": 1, "attention_head_dim": 32, "in_channels": 4, "out_channels": 4, "num_layers": 1}
    network = d.WanTransformer3DModel(**sizes, text_dim=8, freq_dim=32, ffn_dim=256, rope_max_seq_len=8)
    return network, {"hidden_states": torch.randn(2, 4, 1, 4, 4), "encoder_hidden_states": torch.randn(2, 3, 8)}


def cogview4():
    """diffusers does not list it for `from_single_file`."""
    network = d.CogView4Transformer2DModel(2, 4, 4, 1, 16, 2, 32, 32, 4, rope_axes_dim=(8, 8))
    sizes = dict.fromkeys(("original_size", "target_size", "crop_coords"), torch.ones(2, 2))
    return network, {"hidden_states": torch.randn(2, 4, 4, 4), "encoder_hidden_states": torch.randn(2, 3, 32)} | sizes


def unet():
    network = tiny_pipelines.prompted_unet(block_out_channels=(32, 32))
    return network, {"sample": torch.randn(2, 4, 4, 4), "encoder_hidden_states": torch.randn(2, 3, 8)}


def built(family):
    with rcdm.seeded_torch(0):
        network, inputs = family()
    network.save_config(Path("source", "unet" if family is unet else "transformer"))
    return network.eval().requires_grad_(False), inputs


def output(network, inputs, dtype=torch.float32):
    with torch.no_grad():
        return network(**{key: x.to(dtype) for key, x in inputs.items()}, timestep=torch.tensor([0.5, 2.0])).sample


def by_its_lines(format, name, original, **given):
    scope = {"SOURCE": "source", **given}
    exec(format.loading_lines(name, original), scope)
    return scope["network"]


def written(name, original):
    format, wanted = FORMATS[name]
    layers = rounded(format, original, wanted)
    path = format.write(Path(f"small{format.suffix}"), original, layers)
    return format, layers, path


def assert_holds(network, layers):
    read = layers_of(network)
    for name, layer in layers.items():
        values = read[name].parameters()
        # diffusers unpacks GGUF in float16, and int8 is scaled in bfloat16.
        assert off(values["weight"].float(), layer.weight()) <= (0 if "fp" in layer.type.name else 4e-3), name
        assert layer.bias is None or off(values["bias"].float(), layer.bias) < 1e-3, name


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("family", [sd3, flux, wan, cogview4, unet])
def test_stock_diffusers_loads_a_file_and_computes_as_our_loader_does(name, family):
    healthy, inputs = built(family)
    original, before = Original(healthy), output(healthy, inputs)
    format, layers, path = written(name, original)
    promised = format.file_size(original, {name: (x.type, 0) for name, x in layers.items()})
    assert path.stat().st_size == promised
    stock, ours = by_its_lines(format, path.name, original), format.load(path, healthy)
    assert format.recognises(path) and ours.dtype == torch.float32
    assert_holds(stock, layers), assert_holds(ours, layers)
    inputs = {key: x.bfloat16().float() for key, x in inputs.items()} if name == "comfy" else inputs
    theirs = output(stock, inputs, torch.bfloat16 if name == "comfy" else torch.float32)
    assert torch.equal(output(ours, inputs), theirs.float())
    assert 0 < off(theirs.float(), before) < 0.3
    assert torch.equal(output(healthy, built(family)[1]), before)


@pytest.mark.parametrize("name", FORMATS)
def test_a_network_in_bf16_is_written_and_loaded(name):
    healthy, inputs = built(sd3)
    original = Original(healthy.bfloat16())
    format, layers, path = written(name, original)
    assert {"BF16", "bf16"} & {x.type.name for x in layers.values()}
    stock, ours = by_its_lines(format, path.name, original), format.load(path, healthy)
    assert torch.equal(output(ours, inputs, torch.bfloat16), output(stock, inputs, torch.bfloat16))


@pytest.mark.parametrize("name", FORMATS)
def test_a_network_that_is_not_of_diffusers_gets_lines_that_work(name):
    healthy = torch.nn.Sequential(torch.nn.Linear(32, 16), torch.nn.LayerNorm(16), torch.nn.Linear(16, 3))
    original = Original(healthy)
    format, layers, path = written(name, original)
    assert_holds(by_its_lines(format, path.name, original, network=copy.deepcopy(healthy)), layers)
    assert format.load(path, healthy)(torch.ones(2, 32)).dtype == torch.float32


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_a_checkpoint_keeps_its_own_names_and_its_fused_tensors(name):
    built(sd3)
    tensors, checkpoint = sd3_checkpoint("whole.safetensors"), Path("whole.safetensors")
    healthy = d.SD3Transformer2DModel.from_single_file(str(checkpoint), config="source", subfolder="transformer")
    original = Original(healthy, checkpoint)
    format, layers, path = written(name, original)
    assert [f"transformer_blocks.0.attn.to_{x}" for x in "qkv"] in format.tied(original)
    if name == "gguf":
        stored = {x.name: torch.tensor(gguf.dequantize(x.data, x.tensor_type)) for x in gguf.GGUFReader(path).tensors}
        assert stored.keys() == tensors.keys()
        assert all(off(stored[key], x) < 0.35 for key, x in tensors.items())
    else:
        assert tensors.keys() <= load_file(path).keys()
    assert_holds(by_its_lines(format, path.name, original), layers)
    assert_holds(format.load(path, healthy), layers)


def test_names_are_traced_from_shapes_alone():
    """This network would take 20 GB."""
    with torch.device("meta"):
        sizes = {"attention_head_dim": 64, "num_attention_heads": 128, "caption_projection_dim": 8192}
        conditions = {"joint_attention_dim": 8192, "pooled_projection_dim": 4}
        network = d.SD3Transformer2DModel(8, 2, 4, 2, **sizes, **conditions, pos_embed_max_size=4, out_channels=4)
    shapes = {
        name: [side * 256 if side % WIDTH == 0 and side != 256 else side for side in x.shape]
        for name, x in sd3_checkpoint("whole.safetensors").items()
    }
    entries = entries_of(shapes, network.state_dict(), network)
    swapped = entries[f"{PREFIX}final_layer.adaLN_modulation.1.weight"]
    assert swapped.parts == ("norm_out.linear.weight",)
    assert torch.equal(swapped.order, torch.arange(2 * 8192).roll(8192))
    shapes[f"{PREFIX}final_layer.linear.weight"][1] += 1
    with pytest.raises(rcdm.BadInput, match=r"proj_out\.weight is not made of whole rows"):
        entries_of(shapes, network.state_dict(), network)


@pytest.mark.parametrize("format", [GGUF(), Comfy()], ids=by_name)
def test_the_contract_of_a_format_is_kept(format):
    testing.check_format(format)


def test_a_comfy_file_is_never_of_floats_alone():
    healthy, _ = built(sd3)
    original = Original(healthy)
    offered = [Comfy().types(name, x.module, original) for name, x in layers_of(healthy).items()]
    assert sum(bool(types) and "bf16" not in map(by_name, types) for types in offered) == 1


def foreign_gguf(network, path="theirs.gguf"):
    """As other converters write: a vocabulary of text, norms in BF16, and a convolution reshaped into blocks."""
    writer, values = gguf.GGUFWriter(path, "sd3"), {}
    writer.add_array("words", ["a", "bc"])
    for name, x in network.state_dict().items():
        kind, data = gguf.GGMLQuantizationType.BF16, x.squeeze(0).numpy()
        if x.ndim == 4:
            writer.add_array(f"comfy.gguf.orig_shape.{name}", list(x.shape))
            data = data.reshape(-1, 32)
        if data.ndim == 2 and data.shape[1] % 32 == 0:
            kind = gguf.GGMLQuantizationType["TQ2_0" if data.shape[1] == 256 else "Q5_1"]
        writer.add_tensor(name, packed := gguf.quantize(data, kind), raw_dtype=kind)
        values[name] = torch.tensor(gguf.dequantize(packed, kind)).view(x.shape)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return Path(path), values


def test_a_gguf_file_of_another_writer_is_loaded():
    healthy, inputs = built(sd3)
    path, values = foreign_gguf(healthy)
    plain = copy.deepcopy(healthy)
    plain.load_state_dict(values)
    assert off(output(GGUF().load(path, healthy), inputs), output(plain, inputs)) < 2e-3


def test_a_comfy_file_of_another_writer_is_loaded_and_read():
    """Its markers are in the header, its rows are padded, and it scales its inputs first."""
    healthy, scale = torch.nn.Sequential(torch.nn.Linear(32, 5, bias=False)), torch.linspace(0.5, 2, 32)
    weight = QuantizedTensor.from_float((healthy[0].weight.detach() / scale).bfloat16(), "TensorCoreNVFP4Layout")
    metadata = {"_quantization_metadata": '{"layers": {"0": {"format": "nvfp4"}}}'}
    save_file(weight.state_dict("0.weight") | {"0.pre_quant_scale": scale}, "theirs.safetensors", metadata)
    path = Path("theirs.safetensors")
    assert Comfy().recognises(path)
    loaded = Comfy().load(path, healthy)
    assert off(Comfy().read(loaded[0])["weight"].float(), weight.dequantize() * scale) < 0.01
    assert off(loaded(torch.eye(32)).T, healthy[0].weight.detach()) < 0.2


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_that_is_cut_short_or_of_another_network_is_refused(name):
    healthy, _ = built(sd3)
    format, _, path = written(name, Original(healthy))
    with pytest.raises(rcdm.BadInput, match="does not hold this network"):
        format.load(path, built(flux)[0])
    whole = path.read_bytes()
    for kept in (10, 30, 500, len(whole) // 2, len(whole) - 40):
        Path("cut").write_bytes(whole[:kept])
        with pytest.raises(rcdm.BadInput, match="truncated"):
            format.load(Path("cut"), healthy)


def test_comfy_scales_of_the_wrong_shape_are_refused():
    healthy = torch.nn.Sequential(torch.nn.Linear(32, 16))
    original = Original(healthy)
    tensors = load_file(Comfy().write(Path("a.safetensors"), original, rounded(Comfy(), original, ["nvfp4"])))
    save_file(tensors | {"0.weight_scale": tensors["0.weight_scale"][:3].clone()}, "b.safetensors")
    with pytest.raises(rcdm.BadInput, match="scales do not fit"):
        Comfy().load(Path("b.safetensors"), healthy)


def header(tensors=0, keys=0, rest=b"", version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys) + rest + bytes(256)


def listed(*shape, kind=0, name=b"w"):
    return struct.pack(f"<Q1sI{len(shape)}QIQ", 1, name, len(shape), *shape, kind, 0)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"PK\3\4", "not a GGUF file"),
        (header(version=3 << 24), "little-endian"),
        (header(tensors=2**60), "at most 1,000,000"),
        (header(keys=1, rest=struct.pack("<Q", 2**50)), "a name of"),
        (header(keys=1, rest=struct.pack("<Q1sIIQ", 1, b"k", 9, 4, 2**50)), "past the end"),
        (header(keys=1, rest=struct.pack("<Q1sIIQ", 1, b"k", 9, 8, 2**50)), "at most 1,000,000"),
        (header(1, rest=struct.pack("<Q1sI", 1, b"w", 2**31)), "axes"),
        (header(1, rest=listed(2**40, 2**40)), "w ends at byte"),
        (header(1, rest=listed(5, kind=2)), "whole blocks of Q4_0"),
        (header(1, rest=listed(32, kind=999)), "type 999"),
        (header(2, rest=listed(8) + listed(8, name=b"v")), "overlaps"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_an_absurd_gguf_header_is_refused(content, said):
    Path("odd.gguf").write_bytes(content)
    with pytest.raises(rcdm.BadInput, match=said):
        GGUF().load(Path("odd.gguf"), torch.nn.Linear(2, 2))


def test_a_write_that_fails_leaves_no_file():
    healthy = torch.nn.Sequential(torch.nn.Linear(32, 16), torch.nn.LayerNorm(16))
    healthy[1].bias.data[0] = 1e6
    with pytest.raises(rcdm.BadInput, match=r"1\.bias has values that are too large"):
        written("gguf", Original(healthy))
    assert not list(Path().iterdir())
