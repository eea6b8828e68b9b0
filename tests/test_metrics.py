import functools
import gzip
import hashlib
import http.server
import struct
import tempfile
import threading

import numpy as np
import pytest
import scipy.linalg
import timm
import torch
import torchvision
from PIL import Image
from pytorch_fid import fid_score, inception
from safetensors.torch import save_file
from torchvision.transforms import functional as F

import rcdm
from rcdm import testing
from rcdm.base.cluster import cluster
from rcdm.registry import get_dataset, get_metric
from rcdm_plugins.metrics import pretrained


@pytest.fixture
def their_distance(monkeypatch):
    """pytorch-fid passes `disp`, which newer SciPy refuses."""
    root = scipy.linalg.sqrtm
    monkeypatch.setattr(scipy.linalg, "sqrtm", lambda a, disp=True: root(a) if disp else (root(a), 0))
    return fid_score.calculate_frechet_distance


@pytest.fixture
def server(tmp_path):
    (tmp_path / "served").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}/"
        running.shutdown()


@pytest.fixture(scope="module")
def random_inception(tmp_path_factory):
    path, original = tmp_path_factory.mktemp("weights") / "inception.pth", torchvision.models.Inception3.load_state_dict
    with pytest.MonkeyPatch.context() as patch, rcdm.seeded_torch(0):
        patch.setattr(inception, "load_state_dict_from_url", lambda *_, **__: None)
        patch.setattr(torchvision.models.Inception3, "load_state_dict", lambda *_: None)
        network = inception.fid_inception_v3()
        for module in network.modules():
            if isinstance(module, torch.nn.Conv2d):
                torch.nn.init.kaiming_normal_(module.weight)
    assert torchvision.models.Inception3.load_state_dict is original
    torch.save(network.state_dict(), path)
    return path


def test_the_distance_equals_pytorch_fids(their_distance):
    random = np.random.default_rng(0)
    sets = [random.normal(1e4 + shift, 1, (700, 48)) @ random.normal(size=(48, 48)) for shift in (0, 1)]
    running = [rcdm.toolkit.RunningMoments(), rcdm.toolkit.RunningMoments()]
    for moments, features in zip(running, sets, strict=True):
        for batch in torch.tensor(features).split(33):
            moments.add(batch)
    ours = rcdm.frechet_distance(*(x for moments in running for x in (moments.mean, moments.covariance)))
    assert ours == pytest.approx(their_distance(*(x for f in sets for x in (f.mean(0), np.cov(f.T)))), rel=1e-9)


def test_a_singular_covariance_is_no_trouble():
    x = rcdm.Noise.seeded(0, 5).normal((64,)).double()
    assert rcdm.frechet_distance(x.mean(0), x.T.cov(), x.mean(0) + 1, x.T.cov()) == pytest.approx(64, abs=1e-6)


@pytest.mark.parametrize("count", [100, 900])
def test_the_distance_is_exact_on_wide_features(count):
    a, b = rcdm.Noise.seeded(0, 2 * count).normal((600,)).double().cumsum(1).chunk(2)
    cross = torch.linalg.norm((a - a.mean(0)) @ (b - b.mean(0)).T, "nuc") / (count - 1)
    expected = (a.mean(0) - b.mean(0)).square().sum() + a.var(0).sum() + b.var(0).sum() - 2 * cross
    assert rcdm.frechet_distance(a.mean(0), a.T.cov(), b.mean(0), b.T.cov()) == pytest.approx(float(expected), rel=1e-6)


def test_precision_and_recall_tell_quality_from_diversity():
    real, other = rcdm.Noise.seeded(0, 1000).normal((4,)).chunk(2)
    (sharp, narrow), (blurred, wide) = (
        rcdm.toolkit.precision_recall(real, 0.2 * other),
        rcdm.toolkit.precision_recall(real, 5 * other),
    )
    assert min(sharp, wide) > 0.9
    assert max(narrow, blurred) < 0.2


@pytest.mark.slow
def test_score_agrees_with_pytorch_fid_and_names_other_weights_honestly(cli, tmp_path, random_inception, monkeypatch):
    for seed, name in enumerate("ab"):
        (tmp_path / name).mkdir()
        for index, image in enumerate(
            np.random.default_rng(seed).integers(0, 256 // (1 + seed), (3, 80, 70, 3), np.uint8)
        ):
            Image.fromarray(image).save(tmp_path / name / f"{index}.png")
    said = cli("score", "a", "b", "--set", f"weights={random_inception}")
    name, _, value = said.splitlines()[0].partition(": ")
    assert name.startswith("fd_inception-")
    assert "too few" in said.messages

    monkeypatch.setattr(inception, "load_state_dict_from_url", lambda *_, **__: torch.load(random_inception))
    network = inception.InceptionV3()
    a, b = (fid_score.get_activations(sorted((tmp_path / n).iterdir()), network, 3, num_workers=0) for n in "ab")
    # With 3 samples tr √(AB) is the nuclear norm of a 3×3 matrix, which spares a singular 2048×2048 root.
    cross = np.linalg.norm((a - a.mean(0)) @ (b - b.mean(0)).T, "nuc") / 2
    expected = ((a.mean(0) - b.mean(0)) ** 2).sum() + a.var(0, ddof=1).sum() + b.var(0, ddof=1).sum() - 2 * cross
    assert float(value) == pytest.approx(expected, rel=1e-4)


def test_score_names_a_wrong_path_and_too_few_images(cli, tmp_path):
    (tmp_path / "one").mkdir()
    assert "holds no images" in cli("score", "one", "one", status=2)
    Image.new("L", (8, 8)).save(tmp_path / "one/a.png")
    assert "nowhere: no such folder" in cli("score", "one", "nowhere", status=2)
    assert "only one image" in cli("score", "one", "one", status=2)


@pytest.mark.slow
def test_fid_weights_are_downloaded_and_verified(server, tmp_path, random_inception, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(inception, "FID_WEIGHTS_URL", server + "inception.pth")
    (tmp_path / "served/inception.pth").symlink_to(random_inception)
    with pytest.raises(rcdm.BadInput, match="could not be downloaded"):
        get_metric("fid").features(testing.SPACES[0], {}, "cpu")
    monkeypatch.setattr(pretrained, "FID_SHA256", rcdm.toolkit.file_digest(random_inception)[:8])
    assert get_metric("fid").features(testing.SPACES[0], {}, "cpu").distance == "fid"


def test_missing_weights_stop_a_run_before_training(server, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(inception, "FID_WEIGHTS_URL", server + "absent.pth")
    with pytest.raises(rcdm.BadInput, match="could not be downloaded"):
        rcdm.run(tiny, "out", ["evaluate.metrics=fid"])
    assert not (tmp_path / "out/models").exists()


def test_mnist_is_downloaded(server, tmp_path, monkeypatch):
    resources, images = [], np.arange(3 * 784, dtype=np.uint8)
    for name, _ in torchvision.datasets.MNIST.resources:
        raw = (
            struct.pack(">4i", 2051, 3, 28, 28) + images.tobytes()
            if "images" in name
            else struct.pack(">2i3B", 2049, 3, 7, 0, 4)
        )
        (tmp_path / "served" / name).write_bytes(packed := gzip.compress(raw))
        resources.append((name, hashlib.md5(packed).hexdigest()))
    monkeypatch.setattr(torchvision.datasets.MNIST, "resources", resources)
    monkeypatch.setattr(torchvision.datasets.MNIST, "mirrors", [server + "absent/"])
    with pytest.raises(rcdm.BadInput, match="could not be downloaded"):
        get_dataset("mnist", root="root").load(tmp_path)
    monkeypatch.setattr(torchvision.datasets.MNIST, "mirrors", [server])
    data = get_dataset("mnist", root="root").load(tmp_path)
    assert (data.samples.tobytes(), data.labels.tolist()) == (images.tobytes(), [7, 0, 4])


def test_timm_is_named_after_its_network(tmp_path):
    save_file(timm.create_model("test_resnet").state_dict(), tmp_path / "net.safetensors")
    metric, data = (
        get_metric("timm", model="test_resnet", weights="net.safetensors", size=32),
        testing.toy_data(testing.SPACES[0]),
    )
    testing.check(metric)
    scorer = metric.scorer(data.space, metric.reference(data, cluster()), "cpu")
    name, value = next(
        iter(scorer.score([scorer.measure(rcdm.Batch(data.samples, data.labels, data.samples))]).items())
    )
    assert name.startswith("fd_test_resnet@32-")
    assert value == pytest.approx(0, abs=1e-4)


def test_psnr_and_text_scores(tmp_path):
    images = np.zeros((2, 4, 4, 1), np.uint8)
    scorer = get_metric("psnr").scorer(testing.SPACES[0], {}, "cpu")
    assert scorer.score([scorer.measure(rcdm.Batch(images + 51, np.zeros(2), images))])["psnr"] == pytest.approx(
        13.979, abs=1e-3
    )
    (tmp_path / "lines.txt").write_text("ab cd\ncd ab\n")
    data, metric = get_dataset("text", path="lines.txt").load(tmp_path), get_metric("text")
    scorer = metric.scorer(data.space, metric.reference(data, cluster()), "cpu")
    same, backwards = (
        scorer.score([scorer.measure(rcdm.Batch(x, data.labels, x))]) for x in (data.samples, data.samples[:, ::-1])
    )
    assert same == {"js_trigrams": 0, "known_words": 1}
    assert backwards == pytest.approx({"js_trigrams": 1, "known_words": 0})


@pytest.mark.parametrize(("model", "size"), [("test_resnet", None), ("test_vit", 32)])
def test_timm_sees_images_through_its_own_transform(tmp_path, model, size):
    save_file(timm.create_model(model).state_dict(), tmp_path / "net.safetensors")
    source = {"file": str(tmp_path / "net.safetensors")}
    shape = {"img_size": size} if size else {}
    network = timm.create_model(model, pretrained=True, num_classes=0, pretrained_cfg_overlay=source, **shape).eval()
    config, image = network.pretrained_cfg, np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    side = size or config["input_size"][1]
    scaled = F.resize(
        Image.fromarray(image), int(side / config["crop_pct"]), F.InterpolationMode(config["interpolation"])
    )
    expected = network(F.normalize(F.to_tensor(F.center_crop(scaled, side)), config["mean"], config["std"])[None])
    metric = get_metric("timm", model=model, weights="net.safetensors", size=size)
    found = metric.scorer(rcdm.Space((3, 20, 30)), {}, torch.device("cpu")).embed(image[None])
    assert torch.allclose(found, expected, atol=1e-4)


def test_score_unmaps_its_files_before_it_deletes_them(cli, tmp_path, monkeypatch):
    maps, load, cleanup = [], np.load, tempfile.TemporaryDirectory.cleanup

    def loading(*arguments, **options):
        maps.append((array := load(*arguments, **options)).base)
        return array

    def cleaning(folder):
        assert maps
        assert all(mapped.closed for mapped in maps)
        cleanup(folder)

    monkeypatch.setattr(np, "load", loading)
    monkeypatch.setattr(tempfile.TemporaryDirectory, "cleanup", cleaning)
    (tmp_path / "a").mkdir()
    for index, status in enumerate((2, 0)):
        Image.new("L", (8, 8), index).save(tmp_path / f"a/{index}.png")
        cli("score", "a", "a", "--metric", "pixels", status=status)


def test_a_timm_reference_of_format_1_still_meets_stretched_images(tmp_path):
    network = timm.create_model("test_resnet", num_classes=0).eval()
    save_file(timm.create_model("test_resnet").state_dict() | network.state_dict(), tmp_path / "net.safetensors")
    metric = get_metric("timm", model="test_resnet", weights="net.safetensors", size=32)
    image, config = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8), network.pretrained_cfg
    expected = network(F.normalize(F.resize(F.to_tensor(image), [32, 32]), config["mean"], config["std"])[None])
    scorer = metric.scorer(rcdm.Space((3, 20, 30)), {"mean": expected[0]}, torch.device("cpu"))
    assert torch.allclose(scorer.embed(image[None]), expected, atol=1e-4)
