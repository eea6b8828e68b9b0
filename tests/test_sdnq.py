"""SDNQ's folders, with the real library as the other reader and the other writer."""

import copy
import itertools
import json

import diffusers
import pytest
import torch
from diffusers.configuration_utils import ConfigMixin, register_to_config
from tiny_pipelines import build, made
from torch import nn

import rcdm
from rcdm.formats import Floats, Original, Quantised, layers_of
from rcdm.registry import get_format, get_predictor
from rcdm.tasks.networks import with_network

pytestmark = pytest.mark.slow

SDNQ = get_format("sdnq")
EVERYTHING = {"quant_conv": True, "add_skip_keys": False, "minimum_allowed_numel": 0, "minimum_allowed_channel_size": 0}


@pytest.fixture(autouse=True)
def _quick():
    """sdnq would compile its own unpacking."""
    torch.manual_seed(0)
    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        yield


class Layers(diffusers.ModelMixin, ConfigMixin):
    @register_to_config
    def __init__(self, width=256):
        super().__init__()
        self.linear, self.bare = nn.Linear(width, 32), nn.Linear(width, 8, bias=False)
        self.line, self.plane = nn.Conv1d(width, 4, 3), nn.Conv2d(width, 4, 3, groups=2)
        self.volume = nn.Conv3d(width, 4, (1, 2, 2))

    def forward(self, x):
        rows = x.flatten(2).mT
        parts = self.linear(rows), self.bare(rows), self.line(x.flatten(2)), self.plane(x), self.volume(x[:, :, None])
        return torch.cat([part.flatten() for part in parts])


def off(a, b):
    return float((a.float() - b.float()).norm() / b.float().norm())


def rounded(network, choose):
    """Each layer in the type and rank that `choose(its types)` gives, and the plain network with those weights."""
    layers, plain = {}, copy.deepcopy(network)
    for name, layer in plain.named_modules():
        if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd):
            kind, rank = choose(SDNQ.types(name, network.get_submodule(name), Original(network)))
            weight, bias = layer.weight.float().flatten(1), None if layer.bias is None else layer.bias + 0.01
            if isinstance(kind, Floats):
                layers[name] = Quantised(kind, weight.to(kind.dtype), bias=bias)
            else:
                lattice = kind.lattice(weight, torch.ones(weight.shape[1]), layer.weight.shape)
                term = [
                    0.05 * torch.randn(*shape).bfloat16() for shape in [(len(weight), rank), (rank, weight.shape[1])]
                ]
                layers[name] = Quantised(kind, lattice.nearest(weight), lattice, bias, tuple(term) if rank else None)
            layer.weight.copy_(layers[name].weight().view_as(layer.weight))
            if bias is not None:
                layer.bias.copy_(bias)
    return layers, plain


def written(path, network, layers):
    file = SDNQ.write(path, Original(network), layers)
    types = {name: (x.type, len(x.low_rank[1]) if x.low_rank else 0) for name, x in layers.items()}
    assert file.stat().st_size == SDNQ.file_size(Original(network), types)
    return path


def test_every_type_loads_as_it_was_chosen(tmp_path):
    network, x = Layers(), torch.randn(2, 256, 3, 3)
    count = len(SDNQ.types("linear", network.linear, Original(network)))
    for index in range(count):
        layers, plain = rounded(network, lambda types, i=index: (types[i % len(types)], i % 3))
        folder = written(tmp_path / str(index), network, layers)
        for loaded in (Layers.from_pretrained(folder), SDNQ.load(folder, network)):
            assert off(loaded(x), plain(x)) < 1e-5
            for name, layer in layers_of(loaded).items():
                assert off(layer.parameters()["weight"].flatten(1), layers[name].weight()) < 1e-6


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize("family, part", [("ddim", "unet"), ("flux", "transformer"), ("wan", "transformer")])
def test_mixed_types_and_ranks_load_with_no_rcdm(tmp_path, family, part, dtype, tolerance):
    pipeline, _ = build(family)
    network, turn = getattr(pipeline, part).to(dtype), itertools.count()
    network.register_to_config(_name_or_path="/home/someone/private")
    layers, plain = rounded(network, lambda types: (types[(i := next(turn)) % len(types)], i % 3))
    folder = written(tmp_path / "out", network, layers)
    assert "private" not in (folder / "config.json").read_text()
    found = {}
    exec(SDNQ.loading_lines(str(folder), Original(network)), found)
    assert found["network"].dtype == dtype or family == "wan"
    arguments = []
    hook = network.register_forward_pre_hook(lambda _, *given: arguments.append(given), with_kwargs=True)
    made(
        pipeline,
        {key: x.to(dtype) if torch.is_tensor(x) else x for key, x in build(family)[1].items()},
        **LATENT[family],
    )
    hook.remove()
    args, kwargs = arguments[0]
    for loaded in (found["network"], getattr(with_network(pipeline, folder), part)):
        assert off(loaded(*args, **kwargs)[0], plain(*args, **kwargs)[0]) < tolerance


LATENT = {"ddim": {}, "flux": {"output_type": "latent"}, "wan": {"output_type": "latent"}}


@pytest.mark.parametrize(
    "options",
    [
        *({"weights_dtype": f"{'u' * (bits % 2)}int{bits}", "group_size": 16} for bits in range(1, 17)),
        *({"weights_dtype": name} for name in ("float4_e2m1fn", "float6_e3m3fnu", "float8_e3m4fn", "float8_e4m3fn")),
        {"weights_dtype": "uint4", "use_svd": True, "svd_rank": 2, "use_hadamard": True},
        {"weights_dtype": "uint3", "group_size": -2},
        {"weights_dtype": "uint4", "use_codebook": True},
        {"weights_dtype": "uint2", "use_codebook": True, "group_size": 16, "scale_dtype": "uint6"},
        {"weights_dtype": "uint4", "group_size": 16, "scale_dtype": "uint4", "zero_point_dtype": "uint8"},
        {"weights_dtype": "int4", "group_size": 16, "scale_dtype": "uint4", "use_codebook_scale": True},
        {"weights_dtype": "int2", "use_dynamic_quantization": True, "dynamic_loss_threshold": 0.01},
        {"weights_dtype": "uint2", "modules_dtype_dict": {"int5": [".li"], "minimum_4bit": ["p*e"], "int7": ["bare"]}},
        {"weights_dtype": "int8", "use_quantized_matmul": True},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_what_the_library_writes_is_loaded_and_read(tmp_path, options):
    network, x = Layers(64), torch.randn(4, 64, 3, 3)
    theirs = quantised(network, tmp_path, options)
    ours = SDNQ.load(tmp_path / "theirs", network)
    assert off(ours(x), theirs(x)) < 1e-5 < off(network(x), theirs(x))
    for name, layer in layers_of(theirs).items():
        assert off(layer.parameters()["weight"], ours.get_submodule(name).weight) < 1e-6


def quantised(network, folder, options):
    network.save_pretrained(folder / "plain")
    config = diffusers.SDNQConfig(**EVERYTHING | options)
    theirs = Layers.from_pretrained(folder / "plain", quantization_config=config)
    theirs.save_pretrained(folder / "theirs")
    return theirs


@pytest.mark.parametrize("name", ["int8", "uint8", "int6"])
def test_activations_that_only_the_library_rounds_are_not_guessed_at(tmp_path, name):
    network, x = Layers(64), torch.randn(4, 64)
    theirs = quantised(
        network, tmp_path, {"weights_dtype": name, "use_quantized_matmul": True, "use_svd": True, "svd_rank": 2}
    )
    assert off(nn.functional.linear(x, **layers_of(theirs)["linear"].parameters()), theirs.linear(x)) < 1e-5
    with pytest.raises(rcdm.BadInput, match="rounds activations"):
        SDNQ.load(tmp_path / "theirs", network)


@pytest.mark.parametrize("change", [{"weights_dtype": "int3"}, {"weights_dtype": "int99"}, {"modules_dtype_dict": [1]}])
def test_a_configuration_that_does_not_fit_the_tensors_is_refused(tmp_path, change):
    network = Layers(64)
    quantised(network, tmp_path, {"weights_dtype": "int4"})
    config = json.loads((file := tmp_path / "theirs/config.json").read_text())
    config["quantization_config"] |= change
    file.write_text(json.dumps(config))
    with pytest.raises(rcdm.BadInput, match=r"linear\.weight"):
        SDNQ.load(tmp_path / "theirs", network)


def test_a_layer_whose_weight_is_looked_at_stays_in_floats():
    class Looking(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = nn.Linear(8, 8), *(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in "bc")

        def forward(self, x):
            return self.a(x.to(self.b[1].weight.dtype).to(next(self.c.parameters()).dtype))

    network = Looking()
    types = {name: SDNQ.types(name, x.module, Original(network)) for name, x in layers_of(network).items()}
    assert [name for name, own in types.items() if all(isinstance(x, Floats) for x in own)] == ["b.1", "c.0"]


def test_a_network_that_is_not_diffusers_comes_back(tmp_path, mnist):
    process = mnist.process
    model = rcdm.Model(get_predictor("unet", widths=[16]).build(process).eval(), process)
    for x in model.module.parameters():
        x.add_(torch.randn_like(x), alpha=0.02)
    layers, plain = rounded(model.module, lambda types: (types[len(types) // 2], 1))
    loaded = with_network(model, written(tmp_path / "out", model.module, layers))
    arguments = torch.randn(2, *mnist.space.shape), torch.rand(2), torch.eye(10)[:2]
    assert off(loaded.module(*arguments), plain(*arguments)) < 1e-5
    held = sum(x.nbytes for x in loaded.module.state_dict().values())
    assert held < (tmp_path / "out/diffusion_pytorch_model.safetensors").stat().st_size
