import ast
import importlib
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from attrs import frozen
from helpers import ROOT, mixture
from PIL import Image

import rcdm
from rcdm import testing
from rcdm.config.catalogue import catalogue
from rcdm.config.options import component
from rcdm.formats import layers_of
from rcdm.registry import get_controller, get_dataset, get_metric
from rcdm.repairs.part import installed_parts

# These need files or downloads, and are checked beside the tests that make them.
ELSEWHERE = {"diffusers", "fid", "timm", "mnist", "repair"}
BUILT_IN = [
    e
    for e in catalogue().entries
    if e.kind not in ("data", "part") and e.name not in ELSEWHERE and "rcdm " in e.provider
]


@pytest.mark.slow
@pytest.mark.parametrize("entry", BUILT_IN, ids=lambda entry: f"{entry.kind}-{entry.name}")
def test_built_ins_keep_the_contract(entry):
    options = {"classifier": {"steps": 3}}.get(entry.name, {})
    if entry.name == "channel-order":  # it needs channels to reorder
        return testing.check(component(entry.kind, entry.name), mixture(shape=[3, 4, 4]))
    return testing.check(component(entry.kind, {"name": entry.name, **options}))


def test_built_ins_that_need_files_keep_the_contract(tiny, tmp_path, mnist):
    (tmp_path / "lines.txt").write_text("one\ntwo\n")
    Image.new("RGB", (9, 7)).save(tmp_path / "a.png")
    for name, path in (("npz", "data.npz"), ("text", "lines.txt"), ("folder", ".")):
        testing.check(get_dataset(name, path=path))
    testing.check(get_metric("mnist"), mnist)


@pytest.mark.parametrize(
    ("spoil", "rule"), [(lambda x: x + 0.1 * torch.randn_like(x), "draw only from"), (lambda x: x - x.mean(0), "batch")]
)
def test_the_contract_checks_can_fail(spoil, rule):
    @frozen
    class Bad(rcdm.GuidanceController):
        def control(self, network, query, state):
            return rcdm.Decision(spoil(network(query)))

    with pytest.raises(AssertionError, match=rule):
        testing.check(Bad())


@pytest.fixture
def rows8(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/plugin")
    return importlib.import_module("rcdm_example.format").Rows8


def test_a_third_party_s_format_keeps_the_contract(rows8):
    testing.check(rows8())


@pytest.mark.parametrize(
    ("method", "spoil", "rule"),
    [
        ("file_size", lambda size: size - 1, "no larger"),
        ("recognises", lambda _: True, "files of others"),
        ("load", lambda network: network.apply(lambda x: [y.mul_(1.1) for y in x.parameters(False)]), "was written"),
    ],
)
def test_the_checks_of_a_format_can_fail(rows8, monkeypatch, method, spoil, rule):
    right = getattr(rows8, method)
    monkeypatch.setattr(rows8, method, lambda *arguments: spoil(right(*arguments)))
    with pytest.raises(AssertionError, match=rule):
        testing.check(rows8())


def test_a_format_or_a_part_that_fails_to_import_stops_no_other(fresh_catalogue, mnist):
    parts = installed_parts()

    class Broken:
        @rcdm.hookimpl
        def rcdm_formats(self):
            return {"broken": "no_such_module:Format"}

        @rcdm.hookimpl
        def rcdm_repair_parts(self):
            return {"broken": "no_such_module:Part"}

    rcdm.registry.register(Broken())
    assert installed_parts() == parts
    assert all(layer.parameters() for layer in layers_of(mnist.module).values())


@pytest.mark.slow
def test_the_example_package_installs_and_runs(tmp_path):
    source = shutil.copytree(ROOT / "examples/plugin", tmp_path / "source")
    pip = ["-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation", "--target", "site", source]
    subprocess.run([sys.executable, *pip], check=True)
    run = ["-m", "rcdm", "run", source / "recipe.toml", "--out", "out", "--set", "evaluate.samples=10"]
    settings = ["--set", "controller=ramp"]
    subprocess.run([sys.executable, *run, *settings], check=True, env=os.environ | {"PYTHONPATH": "site"})
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert results["versions"]["rcdm-example"] == "0.1.0"
    assert results["cells"][0]["trace"]["w"][:2] == pytest.approx([4, 3.8])
    assert results["cells"][0]["config"]["error"]["name"] == "saturate"


def install(folder, name, code, version="1.0"):
    info = folder / f"{name}-1.0.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(f"[rcdm]\n{name} = {name}\n")
    (folder / f"{name}.py").write_text(code)


def offering(name, target="rcdm_plugins.controllers.constant:Constant"):
    return f"import rcdm\n@rcdm.hookimpl\ndef rcdm_controllers():\n    return {{'{name}': '{target}'}}"


def test_a_broken_plugin_is_named_and_a_clash_names_both(cli, tmp_path, monkeypatch, fresh_catalogue):
    install(tmp_path, "broken", "raise ImportError('no such library')")
    install(tmp_path, "rival", offering("pid"))
    install(tmp_path, "lazy", offering("late", "absent_module:Late"))
    monkeypatch.syspath_prepend(tmp_path)
    said = cli("plugins", "controller")
    assert all(words in said for words in ("'broken' from broken 1.0", "no such library", "clashes with rival 1.0"))
    assert get_controller("constant").w == 0
    with pytest.raises(rcdm.BadInput, match=r"(?=.*rival 1\.0)(?=.*rcdm \d)"):
        get_controller("pid")
    with pytest.raises(rcdm.BadInput, match=r"from lazy 1\.0 failed to import"):
        get_controller("late")


@pytest.mark.slow
def test_a_new_plugin_version_never_gets_the_old_result(tmp_path, monkeypatch, fresh_catalogue):
    code = (
        offering("mine", "mine:Mine")
        + "\nfrom rcdm_plugins.controllers.constant import Constant\nclass Mine(Constant): pass"
    )
    monkeypatch.syspath_prepend(tmp_path)
    folders = set()
    for version in ("1.0", "1.1"):
        install(tmp_path, "mine", code, version)
        catalogue.cache_clear()
        folders.add(rcdm.run({"controller": "mine", "evaluate": {"samples": 2}}, "out")["cells"][0]["samples"])
    del sys.modules["mine"]
    assert len(folders) == 2


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["--help"], ["plugins"], ["recipes"]])
def test_listings_import_no_torch(arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "rcdm", *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0
    assert "click" in done.stderr
    assert not {"torch", "numpy"} & {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_options_are_listed(cli):
    assert "The balancing factor." in cli("plugins", "controller", "rcdm")
    assert "did you mean 'controller'" in cli("plugins", "controler", status=2)


def imports(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.ImportFrom | ast.Import):
            yield from [node.module] if isinstance(node, ast.ImportFrom) else (alias.name for alias in node.names)


@pytest.mark.slow
def test_the_core_imports_no_plugin():
    assert not [name for file in (ROOT / "rcdm").rglob("*.py") for name in imports(file) if "rcdm_plugins" in name]


def test_a_plugin_imports_only_public_names_and_no_other_plugin():
    used = {name for file in (ROOT / "plugins").rglob("*.py") for name in imports(file)}
    public = {f"rcdm.{name}" for name in ("registry", "pipelines", "theory", "toolkit", "formats", "parts")}
    assert {name for name in used if name.startswith("rcdm.")} <= public
    assert not used & {entry.reference.partition(":")[0] for entry in catalogue().entries}
