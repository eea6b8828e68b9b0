"""`--network`: a file or a folder in the place of a subject's own network."""

import copy
import json
import pickle
from functools import partial
from pathlib import Path

import diffusers
import pytest
import torch
from pretend_gpu import pretend_gpu
from safetensors.torch import save_file
from test_reading import LIBRARIES
from tiny_pipelines import build, made, off, plain_unet

import rcdm
from rcdm import pipelines
from rcdm.formats import Original
from rcdm.registry import get_format
from rcdm.tasks.networks import format_for, with_network


@pytest.fixture
def flux():
    return build("flux")


def altered(network):
    twin = copy.deepcopy(network)
    for x in twin.parameters():
        x.data = (x * 16).round() / 16
    return twin


def using(pipeline, network, name="transformer"):
    twin = copy.copy(pipeline)
    vars(twin)[name] = network
    return twin


SAVERS = {
    "file": lambda network, path: save_file(network.state_dict(), path),
    "folder": lambda network, path: network.save_pretrained(path),
    "shards": lambda network, path: network.save_pretrained(path, max_shard_size="20KB"),
    "variant": lambda network, path: network.save_pretrained(path, variant="fp16"),
}


@pytest.mark.parametrize("kind", SAVERS)
def test_a_plain_network_takes_the_place_of_the_pipeline_s_own(flux, tmp_path, kind):
    pipeline, call = flux
    before, other = made(pipeline, call), altered(pipeline.transformer)
    SAVERS[kind](other, tmp_path / "shipped")
    loaded = with_network(pipeline, tmp_path / "shipped")
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        file.write_bytes(bytes(file.stat().st_size))
    assert torch.equal(made(loaded, call), made(using(pipeline, other), call))
    assert torch.equal(made(pipeline, call), before)


def test_a_file_in_fp8_stays_small_and_one_with_scales_is_refused(flux, tmp_path):
    pipeline, call = flux
    tensors = {name: x.to(torch.float8_e4m3fn) for name, x in pipeline.transformer.state_dict().items()}
    save_file(tensors, file := tmp_path / "fp8.safetensors")
    loaded, other = with_network(pipeline, file), copy.deepcopy(pipeline.transformer)
    other.load_state_dict(tensors)
    assert torch.equal(made(loaded, call), made(using(pipeline, other), call))
    assert sum(x.nbytes for x in loaded.transformer.state_dict().values()) < file.stat().st_size
    save_file(tensors | {"x_embedder.scale_weight": torch.ones(())}, file)
    with pytest.raises(rcdm.BadInput, match="scales beside"):
        with_network(pipeline, file)


def through_diffusers(config, network, folder):
    network.save_pretrained(folder.with_name("plain"))
    theirs = type(network).from_pretrained(folder.with_name("plain"), quantization_config=config, dtype=torch.float32)
    theirs.save_pretrained(folder)
    return theirs


def by_torchao(network, folder):
    from torchao.quantization import Int8WeightOnlyConfig

    return through_diffusers(diffusers.TorchAoConfig(Int8WeightOnlyConfig()), network, folder)


def by_quanto(network, folder):
    return through_diffusers(diffusers.QuantoConfig("int8"), network, folder)


def by_quanto_itself(network, folder):
    from optimum.quanto import QuantizedDiffusersModel

    class Quantised(QuantizedDiffusersModel):
        base_class = type(network)

    Quantised.quantize(network, weights="qint8").save_pretrained(folder)
    return network


def by_bitsandbytes(kind, network, folder):
    """diffusers would want a GPU to do the same."""
    LIBRARIES[kind](network)
    network.register_to_config(quantization_config=diffusers.BitsAndBytesConfig(load_in_4bit=True))
    network.save_pretrained(folder)
    return network


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "write",
    [
        by_torchao,
        by_quanto,
        by_quanto_itself,
        *(partial(by_bitsandbytes, x) for x in ("nf4", "fp4")),
    ],
)
def test_a_folder_that_a_library_quantised(flux, tmp_path, write):
    pipeline, call = flux
    expected = made(using(pipeline, write(copy.deepcopy(pipeline.transformer), tmp_path / "theirs")), call)
    assert off(made(with_network(pipeline, tmp_path / "theirs"), call), expected) < 0.1 * off(
        made(pipeline, call), expected
    )


def test_an_index_cannot_lead_a_library_to_a_pickle(flux, tmp_path):
    network = flux[0].transformer
    network.register_to_config(quantization_config={"quant_method": "torchao"})
    network.save_pretrained(tmp_path)
    (tmp_path / "diffusion_pytorch_model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "a.bin"}}))
    with pytest.raises(rcdm.BadInput, match="other than the safetensors"):
        with_network(flux[0], tmp_path)


def test_int8_activations_are_rounded_as_in_bitsandbytes(tmp_path):
    """On one layer, since over several a last digit decides which way an activation is rounded."""
    import bitsandbytes

    torch.manual_seed(0)
    like, x = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.Identity()), 3 * torch.randn(8, 64)
    theirs = bitsandbytes.nn.Linear8bitLt(64, 32, has_fp16_weights=False, threshold=6.0)
    theirs.load_state_dict(like[0].state_dict())
    save_file(theirs.to("cpu").eval().state_dict(prefix="0."), tmp_path / "weights.safetensors")
    with torch.no_grad():
        assert off(get_format("bitsandbytes").load(tmp_path, like)(x), theirs(x)) < 0.01 * off(like(x), theirs(x))


def header(entries):
    text = json.dumps(entries).encode()
    return len(text).to_bytes(8, "little") + text


def test_bad_files_are_refused_with_the_reason(flux, tmp_path):
    pipeline, _ = flux
    tensors, file = pipeline.transformer.state_dict(), tmp_path / "bad.safetensors"

    def refused(path, reason):
        with pytest.raises(rcdm.BadInput, match=reason):
            with_network(pipeline, path)

    refused(file, "no such file")
    for other, reason in [
        (plain_unet().state_dict(), "does not hold this network: it lacks"),
        (tensors | {"proj_out.bias": torch.ones(3)}, r"proj_out.bias has the shape \(3,\)"),
        (tensors | {"proj_out.weight": tensors["proj_out.weight"].char()}, "torch.int8"),
        (tensors | {"proj_out.more": torch.ones(3)}, "no place for its proj_out.more"),
        ({name: torch.randn_like(x) for name, x in tensors.items()}, "unrelated weights"),
    ]:
        save_file(other, file)
        refused(file, reason)
    absurd = header({"a": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}})
    for content in (file.read_bytes()[:-1], file.read_bytes()[:40], b"", absurd, b"\xff" * 64):
        file.write_bytes(content)
        refused(file, "truncated or damaged")
    (pickled := tmp_path / "weights.bin").write_bytes(pickle.dumps({}))
    refused(pickled, "never opens pickled")
    pipeline.transformer.save_pretrained(folder := tmp_path / "folder", safe_serialization=False)
    refused(folder, "pickles are never opened")
    config = json.loads((folder / "config.json").read_text())
    for change, reason in [
        ({"num_layers": 10**9}, "num_layers"),
        ({"quantization_config": {"quant_method": "x"}}, "'x'"),
    ]:
        (folder / "config.json").write_text(json.dumps(config | change))
        refused(folder, reason)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transformer", "transformer_2"])
def test_of_two_related_networks_the_nearer_is_replaced(tmp_path, name):
    pipeline, _ = build("wan_pair")
    for first, second in zip(pipeline.transformer.parameters(), pipeline.transformer_2.parameters(), strict=True):
        second.data = first + 0.3 * first.std() * torch.randn_like(first)
    altered(getattr(pipeline, name)).save_pretrained(tmp_path / "both" / name)
    own = pipelines.networks_of(pipeline)
    for path in (tmp_path / "both", tmp_path / "both" / name):
        networks = pipelines.networks_of(with_network(pipeline, path))
        assert [key for key in own if networks[key] is not own[key]] == [name]


@pytest.mark.slow
@pytest.mark.parametrize("offload", ["enable_model_cpu_offload", "enable_sequential_cpu_offload"])
def test_an_offloaded_pipeline_takes_another_network(flux, tmp_path, offload):
    pipeline, call = flux
    (other := altered(pipeline.transformer)).save_pretrained(tmp_path / "other")
    expected, before = made(using(pipeline, other), call), made(pipeline, call)
    with pretend_gpu():
        getattr(pipeline, offload)(device="cuda")
        call = {key: x.to("cuda") if torch.is_tensor(x) else x for key, x in call.items()}
        assert torch.equal(made(with_network(pipeline, tmp_path / "other"), call).cpu(), expected)
        assert torch.equal(made(pipeline, call).cpu(), before)


@pytest.mark.slow
def test_a_class_embedding_is_written_and_loaded_as_diffusers_has_it(tmp_path):
    unet = plain_unet(num_class_embeds=4).eval()
    other = altered(unet)
    other.save_pretrained(tmp_path / "other")
    model, expected = (pipelines.unet_model(x, diffusers.DDIMScheduler(), 1) for x in (copy.deepcopy(unet), other))
    arguments = torch.randn(4, *model.space.shape), torch.full((4,), 0.5), torch.eye(4)[:, :3]
    assert torch.equal(with_network(model, tmp_path / "other").module(*arguments), expected.module(*arguments))
    get_format("sdnq").write(tmp_path / "ours", Original(model.module), {})
    with torch.compiler.set_stance("force_eager"):
        written = diffusers.UNet2DModel.from_pretrained(tmp_path / "ours")
    assert torch.equal(written.class_embedding.weight, unet.class_embedding.weight)


@pytest.mark.slow
def test_sample_uses_the_network_and_checks_its_output_first(cli, mnist, tmp_path):
    save_file({name: x.contiguous() for name, x in altered(mnist.module).state_dict().items()}, "other.safetensors")
    command = ("sample", "builtin:mnist-unet", "--count", 1, "--set", "sampler.steps=2", "--out")
    cli(*command, "own")
    cli(*command, "other", "--network", "other.safetensors")
    (own,), (other,) = (list((tmp_path / name).iterdir()) for name in ("own", "other"))
    assert own.read_bytes() != other.read_bytes()
    assert "cannot write" in cli("sample", "missing.safetensors", "--out", own / "inside", status=2)
    assert "cannot write" in cli("signature", "missing.safetensors", "--out", own / "inside", status=2)


def test_the_name_of_an_output_chooses_its_format(tmp_path):
    names = ["a.GGUF", "a.safetensors", "flux-4.5", "small"]
    assert [format_for(tmp_path / name).name for name in names] == ["gguf", "comfy", "sdnq", "sdnq"]
