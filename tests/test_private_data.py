"""No checkpoint holds a training sample, or a statistic that gives one away."""

import numpy as np
import pytest
import torch
from helpers import ROOT, control, fault, psnr
from safetensors.torch import load_file

import rcdm
from rcdm.registry import get_dataset, get_predictor, get_process
from rcdm.training.sharing import save

FORMAT_1 = ROOT / "tests/fixtures/format1"
RANDOM = np.random.default_rng(0)
SECRET = RANDOM.integers(0, 256, (1, 12, 12, 1))
CHANCE = 0.6  # two unrelated pictures of 144 values correlate by about 0.08, and a mean of 16 with a member by 0.25


def dataset(*classes):
    images = np.concatenate(classes).clip(0, 255).astype(np.uint8)
    labels = np.concatenate([np.full(len(part), label) for label, part in enumerate(classes)])
    space = rcdm.Space((1, *images.shape[1:3]), tuple(map(str, range(len(classes)))))
    return rcdm.Data(space, images, labels)


def crowd(count, top=256):
    return RANDOM.integers(0, top, (count, 12, 12, 1))


def best_likeness(rows, picture):
    """The highest correlation with `picture` that any linear combination of `rows` reaches."""
    rows, picture = rows.double().flatten(1), torch.tensor(picture).double().flatten()
    rows, picture = rows - rows.mean(1, keepdim=True), picture - picture.mean()
    _, sizes, directions = torch.linalg.svd(rows, full_matrices=False)
    return float((directions[sizes > 1e-5] @ picture).norm() / picture.norm())


@pytest.mark.parametrize(
    "classes",
    [
        pytest.param([crowd(100), SECRET], id="a class of one"),
        pytest.param([crowd(100), crowd(60), np.concatenate([SECRET, crowd(1)])], id="a class of two"),
        pytest.param([crowd(100), SECRET.repeat(60, 0)], id="a class of copies"),
        pytest.param([crowd(100), SECRET + RANDOM.integers(-8, 9, (60, 12, 12, 1))], id="near copies"),
        pytest.param([np.concatenate([crowd(40), SECRET.repeat(60, 0)])], id="mostly copies"),
        pytest.param([SECRET + RANDOM.integers(-8, 9, (100, 12, 12, 1))], id="nothing but near copies"),
        pytest.param([np.concatenate([crowd(200, top=8), SECRET])], id="an outlier"),
        pytest.param([np.concatenate([crowd(20, top=2), SECRET])], id="an outlier among few"),
        pytest.param([SECRET], id="one sample"),
        pytest.param([SECRET, crowd(2)], id="three samples"),
    ],
)
def test_no_combination_of_the_moments_is_a_sample(classes):
    data = dataset(*classes)
    moments = rcdm.Moments.anonymous(data.space.encode(data.samples), torch.from_numpy(data.labels))
    assert best_likeness(torch.cat([moments.means, moments.basis]), SECRET) < CHANCE


def test_the_plain_fit_would_fail_that_test():
    data = dataset(np.concatenate([crowd(200, top=8), SECRET]))
    moments = rcdm.Moments.fit(data.space.encode(data.samples), torch.ones(len(data), 1), rank=4)
    assert best_likeness(moments.basis, SECRET) > 0.95


def test_subtracting_the_means_from_the_mean_of_all_the_data_gives_no_sample():
    data = dataset(crowd(100), SECRET)
    everything = data.space.encode(data.samples).flatten(1).mean(0, keepdim=True)
    assert best_likeness(torch.cat([rcdm.Summary.of(data).moments.means, everything]), SECRET) < CHANCE


def test_the_moments_of_ordinary_data_are_its_own():
    means, direction = RANDOM.uniform(90, 160, (2, 12, 12, 1)), RANDOM.choice([-1.0, 1.0], (12, 12, 1))
    parts = [mean + 20 * RANDOM.normal(size=(800, 1, 1, 1)) * direction + crowd(800, 60) - 29 for mean in means]
    moments = rcdm.Summary.of(dataset(*parts)).moments
    assert (moments.mean(torch.eye(2)) - torch.tensor(means / 127.5 - 1).flatten(1)).abs().max() < 0.04
    assert abs(moments.basis[0].double() @ torch.tensor(direction).flatten()) / 12 > 0.99
    assert moments.variances[0] == pytest.approx(144 * (20 / 127.5) ** 2, rel=0.15)
    assert moments.variances[-1] == pytest.approx(60**2 / 12 / 127.5**2, rel=0.2)


def stored_rows(path, size):
    """Every run of `size` values in the file that could be a sample."""
    tensors = {name: x for name, x in load_file(path).items() if not name.startswith("weights/")}
    return torch.cat([x.float().reshape(-1, size) for x in tensors.values() if x.numel() and x.numel() % size == 0])


def holds_a_likeness(path, images):
    images = torch.tensor(images).float()
    rows = stored_rows(path, images[0].numel())
    layouts = torch.cat([images.flatten(1), images.permute(0, 3, 1, 2).flatten(1)])
    return torch.corrcoef(torch.cat([layouts, rows]))[: len(layouts), len(layouts) :].nan_to_num().abs().max() > 0.97


@pytest.mark.slow
@pytest.mark.parametrize("process", ["gaussian", "blur"])
def test_a_new_checkpoint_holds_no_training_picture(process):
    data = dataset(crowd(40), SECRET)
    model = rcdm.train(data, get_predictor("unet", widths=[8]), get_process(process), rcdm.Train(steps=2, batch_size=8))
    save(model, "model.safetensors")
    assert not holds_a_likeness("model.safetensors", data.samples)
    loaded = rcdm.load("model.safetensors")
    assert np.array_equal(rcdm.sample(loaded, 4).samples, rcdm.sample(model, 4).samples)


@pytest.mark.slow
def test_lines_that_were_learned_by_heart_are_not_kept(tmp_path):
    lines = ["abcd", "dcba"]
    (tmp_path / "lines.txt").write_text("\n".join(lines * 4))
    data = get_dataset("text", path=tmp_path / "lines.txt").load(tmp_path)
    predictor = get_predictor("uvit", width=16, depth=1, heads=1)
    model = rcdm.train(data, predictor, get_process("mask"), rcdm.Train(steps=80, batch_size=16, lr=0.03, warmup=5))
    assert np.isin(data.space.lines(rcdm.sample(model, 20).samples), lines).mean() > 0.5
    kept = data.space.lines(data.space.decode(model.process.summary.examples))
    assert kept and not set(kept) & set(lines)


@pytest.mark.slow
@pytest.mark.parametrize("run", ["run", "blur"])
def test_saving_a_checkpoint_of_format_1_leaves_its_samples_out(run):
    (path,) = FORMAT_1.glob(f"{run}/models/*/model.safetensors")
    real, old = load_file(path)["summary/examples"].numpy(), rcdm.load(path)
    save(old, "new.safetensors")
    assert holds_a_likeness(path, real) and not holds_a_likeness("new.safetensors", real)
    new = rcdm.load("new.safetensors")
    torch.testing.assert_close(new.module.state_dict(), old.module.state_dict())
    assert new.process.summary.generated and not rcdm.diagnose(new).faulty


def test_the_observer_needs_no_more_than_the_moments_of_a_small_data_set(oracle):
    few = rcdm.Summary.of(oracle.data.subset(5))
    model = rcdm.Model(oracle.module, oracle.process.on(oracle.space, few), guidable=True)
    repaired = rcdm.sample(model, 8, error=fault("fixed", delta=0.3), controller=control("observer"))
    assert psnr(repaired.samples, rcdm.sample(model, 8).samples) > 35


def test_the_blur_prior_keeps_the_brightness_of_classes_whose_means_are_withheld():
    data = dataset(SECRET.repeat(40, 0) // 4, 190 + SECRET.repeat(40, 0) // 4)
    process = get_process("blur").on(data.space, rcdm.Summary.of(data))
    x_1 = process.prior(torch.eye(2), rcdm.Noise.seeded(0, 2))
    assert x_1.flatten(1).mean(1).tolist() == pytest.approx([-0.75, 0.74], abs=0.08)
