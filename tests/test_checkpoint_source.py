"""A single-file checkpoint as the source of a command."""

import shutil
from pathlib import Path

import diffusers as d
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_checkpoints import PREFIX, rounded, sd3_checkpoint, sd3_pipeline
from tiny_pipelines import build

import rcdm
from rcdm.formats import Original
from rcdm.pipelines import Repository
from rcdm.pipelines.loading.single_file import checkpoint_of
from rcdm.runs.source import open_source
from rcdm_plugins.formats.gguf import GGUF

FILE = Path("tuned.safetensors")


def same(a, b):
    ours, theirs = a.state_dict(), b.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(x, theirs[name]) for name, x in ours.items())


@pytest.fixture
def base():
    """A pipeline's folder with no weights for its network, and a checkpoint of that network."""
    pipeline, _ = sd3_pipeline()
    pipeline.save_pretrained("base")
    Path("base/transformer/diffusion_pytorch_model.safetensors").unlink()
    sd3_checkpoint(FILE)
    return pipeline


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
def test_the_network_is_the_one_that_diffusers_loads_and_the_rest_comes_from_the_folder(base, precision, dtype):
    loaded = Repository.of_file(FILE, "base", precision=precision).pipeline()
    stock = d.SD3Transformer2DModel.from_single_file(str(FILE), config="base", subfolder="transformer", dtype=dtype)
    assert same(loaded.transformer, stock) and loaded.transformer.dtype == dtype
    assert same(loaded.vae, base.vae.to(dtype))
    assert checkpoint_of(loaded.transformer) == FILE and checkpoint_of(base.transformer) is None


def test_a_checkpoint_in_fp8_gives_plain_layers(base):
    save_file({name: x.to(torch.float8_e4m3fn) for name, x in sd3_checkpoint(FILE).items()}, FILE)
    stock = d.SD3Transformer2DModel.from_single_file(str(FILE), config="base", subfolder="transformer")
    assert same(Repository.of_file(FILE, "base").pipeline().transformer, stock)


def test_a_text_encoder_in_the_file_is_used():
    pipeline, _ = build("worded")
    pipeline.save_pretrained("base")
    tuned = {name: x + 1 for name, x in pipeline.text_encoder.state_dict().items()}
    tensors = {f"cond_stage_model.transformer.text_model.{name}": x for name, x in tuned.items()}
    tensors |= {PREFIX + name: x for name, x in pipeline.unet.state_dict().items()}
    save_file(tensors, FILE)
    pipeline.text_encoder.load_state_dict(tuned)
    assert same(Repository.of_file(FILE, "base").pipeline().text_encoder, pipeline.text_encoder)
    save_file({name: x for name, x in tensors.items() if "final_layer_norm.bias" not in name}, FILE)
    with pytest.raises(rcdm.BadInput, match=r"text_encoder in tuned\.safetensors lacks 1 of its weights"):
        Repository.of_file(FILE, "base").pipeline()


def test_a_network_that_is_optional_to_its_pipeline_comes_from_the_file():
    pipeline, _ = build("wan")
    pipeline.vae = None
    pipeline.save_pretrained("base")
    save_file({name: x + 1 for name, x in pipeline.transformer.state_dict().items()}, FILE)
    loaded = Repository.of_file(FILE, "base").pipeline().transformer
    assert torch.equal(loaded.proj_out.bias, pipeline.transformer.proj_out.bias + 1)


def test_a_part_that_neither_holds_is_named(base):
    Path("base/vae/diffusion_pytorch_model.safetensors").unlink()
    with pytest.raises(rcdm.BadInput, match=r"the vae of base, which tuned\.safetensors does not hold"):
        Repository.of_file(FILE, "base").pipeline()


def test_a_checkpoint_that_lacks_a_weight_or_is_cut_short_is_refused(base):
    whole = FILE.read_bytes()
    save_file(
        {name: x.clone() for name, x in load_file(FILE).items() if "mlp.fc2.bias" not in name}, "less.safetensors"
    )
    with pytest.raises(rcdm.BadInput, match="does not hold this network"):
        Repository.of_file(Path("less.safetensors"), "base").pipeline()
    FILE.write_bytes(whole[:-50])
    for config in ("base", None):
        with pytest.raises(rcdm.BadInput, match="truncated"):
            Repository.of_file(FILE, config).pipeline()


def test_a_configuration_that_cannot_be_found_is_asked_for(base, cli):
    save_file({"x": torch.zeros(1)}, "unknown.safetensors")
    for name in ("unknown.safetensors", FILE):
        assert "--set predictor.config=" in cli("sample", name, status=2)


@pytest.mark.slow
def test_commands_take_a_single_file(cli):
    build("worded")[0].save_pretrained("healthy")
    shutil.copytree("healthy", "base")
    shutil.move("base/unet/diffusion_pytorch_model.safetensors", FILE)
    settings = [x for key in ("config=base", "steps=2") for x in ("--set", f"predictor.{key}")]
    cli("diagnose", FILE, *settings, "--healthy", "healthy", "--check")
    _, model = open_source(str(FILE), settings[1::2])
    assert checkpoint_of(model.module) == FILE.resolve()


def test_a_gguf_file_may_be_the_source(base):
    original = Original(base.transformer)
    path = GGUF().write(Path("small.gguf"), original, rounded(GGUF(), original, ["Q8_0"]))
    network = Repository.of_file(path, "base").pipeline().transformer
    assert type(network.context_embedder).__name__ == "GGUFLinear"


def test_parts_are_built_from_their_configurations_alone():
    pipeline, _ = build("worded")
    pipeline.save_pretrained("base")
    for file in Path("base").rglob("*.safetensors"):
        file.unlink()
    parts = Repository("base", precision="bf16").empty_parts()
    assert parts.keys() == {"unet", "vae", "text_encoder"}
    for name, part in parts.items():
        assert [x.shape for x in part.parameters()] == [x.shape for x in getattr(pipeline, name).parameters()]
        assert all(x.is_meta and x.dtype == torch.bfloat16 for x in part.parameters())
