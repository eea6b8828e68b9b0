import csv
import html
import unicodedata

import numpy as np
import pytest
from PIL import Image

import rcdm
from rcdm.registry import get_dataset

PICTURE = np.kron(np.array([[0, 255, 85], [170, 255, 0]], np.uint8), np.ones((8, 8), np.uint8))


def loaded(name, tmp_path, **options):
    return get_dataset(name, **options).load(tmp_path / "cache")


def test_every_kind_of_image_file_gives_the_same_picture(tmp_path):
    folder, image = tmp_path / "pictures", Image.fromarray(PICTURE)
    folder.mkdir()
    for mode, name in (("L", "a.png"), ("RGB", "b.PNG"), ("RGBA", "c.png"), ("P", "d.gif"), ("CMYK", "e.TIF")):
        image.convert(mode).save(folder / name)
    Image.fromarray(PICTURE.astype(np.uint16) * 257).save(folder / "f.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save(folder / "g.JPG", exif=exif, quality=100)
    Image.fromarray(np.stack([0 * PICTURE, 255 - PICTURE], -1)).save(folder / "h.png")  # black ink, on nothing
    for junk in (".DS_Store", "._a.png", "Thumbs.db", "notes.txt"):
        (folder / junk).write_bytes(b"\0\5\26\7")
    data = loaded("folder", tmp_path, path=folder)
    assert data.samples.shape == (8, 16, 24, 3)
    assert np.abs(data.samples.astype(int) - PICTURE[..., None]).max() <= 2
    assert isinstance(data.samples, np.memmap)
    assert data.space.classes == ()


def make_classes(folder, names, count=6):
    for label, name in enumerate(names):
        (folder / name).mkdir(parents=True)
        for index in range(count):
            Image.new("L", (8 + index, 9), 40 + 150 * (label % 2) + index).save(folder / name / f"{index}.png")


def test_folders_that_are_broken_or_ambiguous_are_named(tmp_path):
    make_classes(tmp_path / "p", ["a", "b"])
    whole = (tmp_path / "p/a/0.png").read_bytes()
    for name, content, words in (("a/cut.png", whole[:45], r"cut\.png"), ("loose.png", whole, "loose images")):
        (tmp_path / "p" / name).write_bytes(content)
        with pytest.raises(rcdm.BadInput, match=words):
            loaded("folder", tmp_path, path="p")
        (tmp_path / "p" / name).unlink()
    make_classes(tmp_path / "q", ["train", "test"])
    with pytest.raises(rcdm.BadInput, match="splits"):
        loaded("folder", tmp_path, path="q")


def test_a_run_folder_inside_the_data_is_not_data(tmp_path):
    make_classes(tmp_path, ["a", "b"])
    recipe = {"data": {"name": "folder", "path": ".", "size": 8}, "train": {"steps": 1, "batch_size": 2}}
    first, second = (rcdm.run(recipe, None, ["evaluate={samples=2,metrics=[]}"])["cells"] for _ in range(2))
    assert first == second


def test_an_edited_image_is_read_again(tmp_path):
    make_classes(tmp_path / "p", ["a"])
    before = loaded("folder", tmp_path, path="p").digest
    Image.new("L", (8, 9), 3).save(tmp_path / "p/a/0.png")
    assert loaded("folder", tmp_path, path="p").digest != before


def test_from_a_folder_to_a_report_and_pictures_of_one_class(cli, tmp_path):
    names = [unicodedata.normalize("NFD", "café au lait"), "=cmd|<script>$x^$", "..\\.."]
    make_classes(tmp_path / "=photos", names)
    (tmp_path / "mine.toml").write_text(
        """
        data = { name = "folder", path = "=photos", size = 8 }
        predictor = { name = "unet", widths = [8] }
        train = { steps = 5, batch_size = 8 }
        error = { name = "fixed" }
        evaluate = { samples = 6, metrics = [{ name = "classifier", steps = 5 }] }
        sweep = [{ controller = ["constant", "auto"] }]
        """
    )
    assert "fd_classifier" in cli("run", "mine.toml")
    page = (tmp_path / "runs/mine/report.html").read_text()
    assert html.escape(names[1]) in page
    assert "<script" not in page
    with (tmp_path / "runs/mine/results.csv").open() as file:
        assert [row["controller"] for row in csv.DictReader(file)] == ["no control", "auto"]

    cli("sample", "runs/mine", "--class", "café au lait", "--count", 2, "--out", "made")
    cli("sample", "runs/mine", "--count", 3, "--out", "made/all")
    assert sorted(file.name for file in (tmp_path / "made").glob("*.png")) == [
        f"seed0-café_au_lait-0000{i}.png" for i in (0, 1)
    ]
    assert [Image.open(file).size for file in (tmp_path / "made/all").iterdir()] == [(8, 8)] * 3
    assert "did you mean 'café au lait'" in cli("sample", "runs/mine", "--class", "cafe au lait", status=2)
    assert "exists with other content" in cli(
        "sample", "runs/mine", "--out", "made/all", "--set", "error=fixed", status=2
    )


IMAGES = np.random.default_rng(0).integers(0, 256, (6, 5, 7, 3), np.uint8)
LABELS = np.array([0, 1, 2, 0, 1, 2])


@pytest.mark.parametrize(
    "arrays",
    [
        {"x_train": IMAGES, "y_train": LABELS[:, None], "x_test": IMAGES[:2], "y_test": LABELS[:2]},
        {"arr_0": IMAGES.transpose(0, 3, 1, 2), "arr_1": np.eye(3)[LABELS]},
        {"X": IMAGES / 255, "Y": LABELS + 1.0},
        {"pictures": IMAGES / 127.5 - 1, "kinds": np.array(list("abcabc"))},
        {"images": IMAGES.astype(np.uint16) * 257, "labels": LABELS},
    ],
)
def test_npz_layouts_give_the_same_data(tmp_path, arrays):
    np.savez(tmp_path / "d.npz", **arrays)
    data = loaded("npz", tmp_path, path="d.npz")
    assert np.array_equal(data.samples, IMAGES)
    assert np.array_equal(data.labels, LABELS)


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"a": IMAGES, "b": IMAGES}, "data.images"),
        ({"images": IMAGES[:, :3]}, "data.layout"),
        ({"images": IMAGES / 50}, "data.range"),
        ({"images": IMAGES * np.nan}, "data.range"),
        ({"images": IMAGES, "labels": LABELS[:4]}, "each of 6 images"),
        ({"images": np.array([{}], object)}, "never unpickles"),
        ({"images": np.zeros((1, 2000, 2000), np.uint8)}, "limit of 1024"),
    ],
)
def test_an_ambiguous_npz_is_refused(tmp_path, arrays, words):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(rcdm.BadInput, match=words):
        loaded("npz", tmp_path, path="d.npz")


def test_text_as_people_save_it(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffcafe\u0301\r\n\r\n  two words \r\n".encode())
    data = loaded("text", tmp_path, path="a.txt")
    assert data.space.lines(data.samples) == ["café", "two words"]
    (tmp_path / "a.txt").write_bytes("café".encode("utf-16"))
    with pytest.raises(rcdm.BadInput, match="not UTF-8"):
        loaded("text", tmp_path, path="a.txt")


def test_text_samples_are_written_as_text(cli, tmp_path):
    (tmp_path / "a.txt").write_text("<b>\n" * 8)
    recipe = {
        "data": {"name": "text", "path": "a.txt"},
        "predictor": {"name": "uvit", "width": 16, "depth": 1},
        "process": "mask",
    }
    (cell,) = rcdm.run(recipe, "out", ["train={steps=80,batch_size=8,lr=0.02}", "evaluate.samples=3"])["cells"]
    assert (tmp_path / "out" / cell["samples"]).with_suffix(".txt").read_text() == "<b>\n" * 3
    assert "&lt;b&gt;\n&lt;b&gt;" in (tmp_path / "out/report.html").read_text()
    cli("sample", "out", "--count", 2)
    assert (tmp_path / "samples/seed0-00000.txt").read_text() == "<b>\n" * 2
