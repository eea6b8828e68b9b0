"""Checksums, digests, and places that cannot be written to."""

import errno
import hashlib
import json
import os
from pathlib import Path

import pytest
import torch
from helpers import ON_MIXTURE
from safetensors import safe_open

import rcdm
from rcdm.base import storage, tensor_files
from rcdm.base.tensor_files import read_header, reading_tensors, tensor_digest, write_tensors

HEADER = {"steps": 1000, "scales": [0.5, 1e-7], "name": "é", "by": {1: None, 10: True, 2: (3,)}}
TENSORS = {"a": torch.arange(3.0), "b": torch.ones(1, 2, dtype=torch.int16), "c": torch.zeros(0)}


def flipped(whole):
    for at in range(len(whole)):
        for bit in range(8):
            yield whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :]


def tensor_file(path):
    with reading_tensors(path, "thing") as (header, tensors):
        return header, {name: (x.dtype, x.tolist()) for name, x in tensors.items()}


@pytest.mark.slow
@pytest.mark.parametrize("read", [tensor_file, lambda path: read_header(path, "thing"), storage.read_json])
def test_no_flipped_bit_changes_what_is_read(read):
    """A flip may be harmless, as in the case of an exponent's e."""
    path = Path("file")
    if read is storage.read_json:
        storage.write_json(path, HEADER)
    else:
        write_tensors(path, "thing", HEADER, TENSORS)
    wanted, refused = read(path), 0
    with path.open("r+b", buffering=0) as file:
        for damaged in flipped(path.read_bytes()):
            file.seek(0)
            file.write(damaged)
            try:
                assert read(path) == wanted
            except rcdm.BadInput:
                refused += 1
    assert refused > 6 * path.stat().st_size


def test_spacing_and_the_order_of_keys_do_not_count():
    storage.write_json(path := Path("file"), HEADER)
    wanted = storage.read_json(path)
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True, ensure_ascii=False), "utf-8")
    assert storage.read_json(path) == wanted == {"format": 3, **json.loads(json.dumps(HEADER))}


def test_a_header_that_was_read_can_be_written_again():
    write_tensors(Path("first"), "other", HEADER, {})
    write_tensors(Path("second"), "thing", read_header(Path("first"), "other"), TENSORS)
    assert tensor_file(Path("second"))[0]["steps"] == 1000
    assert json.loads(safe_open("second", "pt").metadata()["rcdm"])["format"] == 3


@pytest.mark.parametrize("name", ["results.json", "rcdm.json", "cells/*/cell.json", "cells/*/scores-*.json"])
def test_a_run_folders_changed_json_is_named(name):
    recipe = ON_MIXTURE | {"evaluate": {"samples": 2, "metrics": ["psnr"]}}
    rcdm.run(recipe, "out")
    (file,) = Path("out").glob(name)
    file.write_text(file.read_text().replace('"format": 3', '"format": 2'))
    with pytest.raises(rcdm.BadInput, match=f"{file.name} is damaged"):
        rcdm.run(recipe, "out")


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int64, torch.float8_e4m3fn, torch.bfloat16, torch.float64, torch.complex64]
)
def test_a_digest_is_that_of_the_values_in_order(dtype, monkeypatch):
    monkeypatch.setattr(tensor_files, "_NUMBERS_AT_ONCE", 7)
    x = (torch.arange(60.0).view(3, 4, 5) % 7).to(dtype)
    for view in (x, x.permute(2, 0, 1), x[:, ::2], x[1, 2, 3], x[1, 2::4, 3], x[:0], x[:1].expand(2, 4, 5), x.conj()):
        ordered = torch.empty(view.numel(), dtype=dtype).copy_(view.flatten())
        content = f"x{tuple(view.shape)}{dtype}".encode() + bytes(ordered.untyped_storage().tolist())
        assert tensor_digest({"x": view}) == hashlib.sha256(content).hexdigest()


def test_a_digest_reads_a_tensors_own_memory():
    weight = torch.nn.Parameter(torch.zeros(4, 4))
    (piece,) = tensor_files._stored_bytes(weight)
    weight.data[0, 0] = 1
    assert any(piece)


def test_a_digest_sees_the_scales_of_a_packed_weight():
    from optimum.quanto import qint8, quantize_weight

    codes = torch.arange(-8.0, 8).view(4, 4)
    a, b, c = (quantize_weight(k * codes, qint8, 0, torch.full((4, 1), k)) for k in (1.0, 1.0, 2.0))
    assert tensor_digest({"": a}) == tensor_digest({"": b}) != tensor_digest({"": c})


@pytest.mark.parametrize("folder", [False, True])
@pytest.mark.parametrize(
    "name", ["file/under", "file/far/under", "dangling/under", "new/" + "n" * 300, "n" * 300 + "/x"]
)
def test_a_place_that_cannot_be_written_is_refused(name, folder):
    Path("file").touch()
    Path("dangling").symlink_to("nowhere")
    with pytest.raises(rcdm.BadInput, match="cannot write"):
        storage.require_writable(Path(name), folder)
    assert sorted(map(str, Path().iterdir())) == ["dangling", "file"]


def test_a_file_and_a_folder_are_told_apart_and_nothing_is_left():
    Path("file").touch()
    Path("folder").mkdir()
    for name, folder in (("file", False), ("folder", True), (".", True), ("new/deep", False), ("new/../up", True)):
        storage.require_writable(Path(name), folder)
    for name, folder in (("file", True), ("folder", False), ("n" * 250, False)):
        with pytest.raises(rcdm.BadInput, match="cannot write"):
            storage.require_writable(Path(name), folder)
    assert sorted(map(str, Path().rglob("*"))) == ["file", "folder"]


def test_a_read_only_run_folder_or_export_is_refused_before_the_work(cli, monkeypatch):
    """Permission bits do not stop root, so the system's refusal is played."""
    recipe, mkdir = ON_MIXTURE | {"evaluate": {"samples": 2, "metrics": ["psnr"]}}, os.mkdir
    rcdm.run(recipe, "out")
    Path("out/report.html").unlink()
    Path("locked").mkdir()

    def read_only(path, *arguments):
        if "locked" in Path(path).parts:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        mkdir(path, *arguments)

    monkeypatch.setattr(os, "mkdir", read_only)
    assert "cannot write locked" in cli("report", "out", "--export", "locked", status=2)
    assert not Path("out/report.html").exists()
    assert "cannot write locked" in cli("run", "out/recipe.toml", "--out", "locked", status=2)
