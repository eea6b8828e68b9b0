import csv
import html
import json
import struct
import tracemalloc
import unicodedata
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

import rcdm
from rcdm.registry import get_dataset
from rcdm_plugins.datasets import npz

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


def put(root, *files):
    """Each image's pixels are its position among the arguments."""
    for index, file in enumerate(files):
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), index).save(root / file)


def classes_by_image(data):
    names = [*data.space.classes, None]
    return [names[data.labels[row]] for row in np.argsort(data.samples[:, 0, 0, 0])]


@pytest.mark.parametrize(
    ("files", "options", "expected"),
    [
        (["PetImages/cat/1.png", "PetImages/dog/1.png"], {}, ["cat", "dog"]),
        (["seg_train/seg_train/cat/1.png", "seg_train/seg_train/dog/1.png"], {}, ["cat", "dog"]),
        (["img_align/1.png", "img_align/2.png"], {}, [None, None]),
        (["bus/1.png", "train/1.png"], {}, ["bus", "train"]),
        (["n1/images/1.png", "n2/images/1.png"], {}, ["n1", "n2"]),
        (["cat/persian/1.png", "dog/pug/1.png"], {}, ["cat", "dog"]),
        (["train/cat/1.png", "test/dog/1.png"], {"level": 2}, ["cat", "dog"]),
        (["cat/1.png"], {"level": 1}, ["cat"]),
    ],
)
def test_the_classes_are_found_below_wrappers(tmp_path, files, options, expected):
    put(tmp_path / "p", *files)
    assert classes_by_image(loaded("folder", tmp_path, path="p", **options)) == expected


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["Training/cat/1.png", "Validation/cat/1.png"], "splits.*data.path"),
        (["data/train2017/1.png", "data/val2017/1.png", "data/unlabeled/1.png"], "splits"),
        (["Train Set/cat/1.png", "extra/1.png"], "splits"),
        (["2020/cat/1.png", "2020/dog/1.png", "2021/cat/1.png"], "data.level = 1"),
    ],
)
def test_folders_that_may_not_be_classes_are_refused(tmp_path, files, words):
    put(tmp_path / "p", *files)
    with pytest.raises(rcdm.BadInput, match=words):
        loaded("folder", tmp_path, path="p")


def test_numbered_folders_are_in_order_and_meet_a_models_classes(tmp_path):
    numbers = tuple(map(str, range(12)))
    put(tmp_path / "p", *(f"{number}/1.png" for number in numbers))
    data = loaded("folder", tmp_path, path="p")
    assert data.space.classes == numbers
    assert data.labels.tolist() == data.samples[:, 0, 0, 0].tolist()
    as_text = rcdm.Space((1, 4, 4), sorted(numbers))
    assert [as_text.classes[i] for i in data.space.relabel(np.arange(12), as_text)] == list(numbers)


def test_classes_are_matched_by_name_and_then_by_position():
    def matched(ours, theirs):
        return rcdm.Space((2,), ours).relabel(np.array([0, 1, -1]), rcdm.Space((2,), theirs)).tolist()

    assert matched(["01", "03"], "0123") == [1, 3, -1]
    assert matched(["cat", "dog"], ["dog", "ant", "cat"]) == [2, 0, -1]
    assert matched(["cat", "dog"], "01") == matched("12", "01") == [0, 1, -1]
    with pytest.raises(rcdm.BadInput, match="not the model's"):
        matched(["cat", "dog"], ["cat", "cow"])


def test_conditions_are_one_hot_and_zero_for_no_label():
    assert rcdm.Space((2,), "abc").condition(torch.tensor([2, -1])).tolist() == [[0, 0, 1], [0, 0, 0]]
    assert rcdm.Space((2,)).condition(torch.tensor([-1])).shape == (1, 0)


ROWS = [("a.png", "café, black"), ("more/b.png", "tea"), ("more/c.png", None)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", 'file_name,text,label\nmore/b.png,x,tea\na.png,y,"café, black"\nmore/c.png,z,\n'),
        (
            "Metadata.CSV",
            "\ufeffDrinks;\r\n\r\nFile Name;Class\r\nA.PNG; cafe\u0301, black\r\n;\r\nmore\\b.png;tea \r\n./more/c;-1",
        ),
        ("metadata.jsonl", "".join(json.dumps({"file_name": file, "label": label}) + "\n" for file, label in ROWS)),
    ],
)
def test_a_table_gives_the_labels(tmp_path, name, text):
    put(tmp_path / "p/train", *(file for file, _ in ROWS))
    (tmp_path / "p/train" / name).write_bytes(text.encode())
    assert classes_by_image(loaded("folder", tmp_path, path="p")) == [label for _, label in ROWS]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("file_name,label\na.png,10.0\nb.png,2", {}, ("2", "10")),
        ("file_name,text\na.png,a cat\nb.png,a dog", {}, ()),
        ("file_name,species\na.png,x\nb.png,y", {"labels": "species"}, ("x", "y")),
        ("nonsense", {"labels": "none"}, ()),
        ("file_name,species\na.png,x\nb.png,y", {}, "species.*data.labels"),
        ("file_name,label\na.png,x", {}, "no row for 1 of the images, such as 'b.png'"),
        ("file_name,label\na.png,x\nb.png,x\nc.png,x", {}, "line 4 names 'c.png'"),
        ("file_name,label\na.png,x\nb.png,x\na.png,y", {}, "second label"),
        ("file_name,label\na.png,cat\nb.png,Cat", {}, "spell them alike"),
        ("file_name,label\na.png,0.37\nb.png,1", {}, "0.37"),
        ("file_name,label\na.png,x,y\nb.png,x", {}, "more cells"),
    ],
)
def test_a_table_is_read_or_its_fault_is_named(tmp_path, text, options, expected):
    put(tmp_path / "p", "a.png", "b.png")
    (tmp_path / "p/metadata.csv").write_text(text)
    if isinstance(expected, tuple):
        assert loaded("folder", tmp_path, path="p", **options).space.classes == expected
    else:
        with pytest.raises(rcdm.BadInput, match=expected):
            loaded("folder", tmp_path, path="p", **options)


def both_ways(tmp_path, values, **options):
    """Loaders of the same grey values, as TIFF files and as an array."""
    (tmp_path / "p").mkdir(exist_ok=True)
    for index, image in enumerate(values):
        Image.fromarray(image).save(tmp_path / f"p/{index}.tif")
    np.savez(tmp_path / "d.npz", images=values)
    return [get_dataset("folder", path="p", **options), get_dataset("npz", path="d.npz", **options)]


BRIGHT_AND_DARK = np.stack([PICTURE, PICTURE // 17])


@pytest.mark.parametrize(
    ("black", "white", "dtype", "given"),
    [
        *((0, 2**bits - 1, np.uint16, False) for bits in (8, 10, 12, 14, 16)),
        *((black, white, np.float32, False) for black, white in ((0, 1), (-1, 1), (0, 255), (0, 4095))),
        (0, 3000, np.uint16, True),
        (-1000, 400, np.float32, True),
    ],
)
def test_files_and_arrays_share_one_rule_for_ranges(tmp_path, black, white, dtype, given):
    values = black + BRIGHT_AND_DARK / 255 * (white - black)
    values[0, 0, 8] += 0.02 * (white - black) * (dtype is np.float32)  # a white pixel that overshoots
    values = (values if dtype is np.float32 else values.round()).astype(dtype)
    for dataset in both_ways(tmp_path, values, **{"range": [black, white]} if given else {}):
        assert np.array_equal(dataset.load(tmp_path / "cache").samples[..., 0], BRIGHT_AND_DARK)
    for dataset in both_ways(tmp_path, values) if given else ():
        with pytest.raises(rcdm.BadInput, match=r"set data\.range"):
            dataset.load(tmp_path / "cache")


def test_twelve_bits_in_a_colour_png_are_not_black(tmp_path):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    colour = np.stack([PICTURE, 255 - PICTURE, PICTURE // 2], -1)
    rows = b"".join(b"\0" + row.tobytes() for row in (colour * (4095 / 255)).round().astype(">u2"))
    parts = b"IHDR" + struct.pack(">2I5B", 24, 16, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"
    (tmp_path / "p").mkdir()
    (tmp_path / "p/a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts)))
    assert np.array_equal(loaded("folder", tmp_path, path="p").samples[0], colour)


@pytest.mark.parametrize(
    ("suffix", "dtype", "options"),
    [
        ("tif", np.uint8, {}),
        ("tif", np.uint16, {}),
        ("tif", np.float32, {}),
        ("tif", np.uint8, {"compression": "tiff_lzw"}),
        ("png", np.uint16, {}),
    ],
)
def test_all_eight_orientations_are_turned_upright(tmp_path, suffix, dtype, options):
    x = PICTURE.astype(dtype)
    # The TIFF specification says on which sides of the picture the stored row 0 and column 0 lie.
    stored = [x, x[:, ::-1], x[::-1, ::-1], x[::-1], x.T, x[:, ::-1].T, x[::-1, ::-1].T, x[::-1].T]
    (tmp_path / "p").mkdir()
    for orientation, pixels in enumerate(stored, 1):
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.fromarray(np.ascontiguousarray(pixels)).save(f"p/{orientation}.{suffix}", exif=exif, **options)
    assert np.array_equal(loaded("folder", tmp_path, path="p").samples[..., 0], np.stack([PICTURE] * 8))


@pytest.mark.slow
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


@pytest.mark.slow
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
NAMES = np.array([f"p{index}.png" for index in range(6)])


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
        ({"images": IMAGES, "age": LABELS}, "'age'.*data.labels"),
        ({"images": IMAGES, "labels": NAMES}, "file names"),
        ({"images": IMAGES, "labels": LABELS % 2 * 2 - 1}, "-1 and 1.*data.classes"),
        ({"images": IMAGES, "labels": LABELS * -100}, "-200|-100"),
        ({"images": IMAGES, "labels": LABELS / 4}, "0.25|0.5"),
        ({"images": np.array([{}], object)}, "never unpickles"),
        ({"images": np.zeros((1, 2000, 2000), np.uint8)}, "limit of 1024"),
    ],
)
def test_an_ambiguous_npz_is_refused(tmp_path, arrays, words):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(rcdm.BadInput, match=words):
        loaded("npz", tmp_path, path="d.npz")


@pytest.mark.parametrize(
    ("arrays", "options", "classes", "labels"),
    [
        ({"arr_1": NAMES, "ids": np.arange(6), "paths": NAMES.astype(object), "w": LABELS / 7}, {}, "", [-1] * 6),
        ({"filenames": NAMES, "class_ids": LABELS}, {}, "012", LABELS),
        ({"labels": LABELS - 1}, {}, "01", LABELS - 1),
        ({"labels": np.eye(3)[LABELS][:, 1:]}, {"classes": ["a", "b"]}, "ab", LABELS - 1),
        ({"labels": np.where(LABELS, LABELS, np.nan)}, {}, "12", LABELS - 1),
        ({"labels": LABELS % 2 * 2 - 1}, {"classes": ["a", "b"]}, "ab", LABELS % 2),
    ],
)
def test_only_labels_become_classes(tmp_path, arrays, options, classes, labels):
    np.savez(tmp_path / "d.npz", images=IMAGES, **arrays)
    data = loaded("npz", tmp_path, path="d.npz", **options)
    assert (data.space.classes, data.labels.tolist()) == (tuple(classes), list(labels))


def test_large_images_are_converted_a_few_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "_NUMBERS_AT_ONCE", 2**16)
    images = np.full((64, 256, 256), 200, np.uint8)
    np.savez(tmp_path / "d.npz", images=images)
    tracemalloc.start()
    loaded("npz", tmp_path, path="d.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * images.nbytes


def test_text_as_people_save_it(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffcafe\u0301\r\n\r\n  two words \r\n".encode())
    data = loaded("text", tmp_path, path="a.txt")
    assert data.space.lines(data.samples) == ["café", "two words"]
    (tmp_path / "a.txt").write_bytes("café".encode("utf-16"))
    with pytest.raises(rcdm.BadInput, match="not UTF-8"):
        loaded("text", tmp_path, path="a.txt")


@pytest.mark.slow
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
