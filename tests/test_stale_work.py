"""A change that can alter a result gives a new one, and no other change discards work."""

import importlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from attrs import frozen
from helpers import ON_MIXTURE, ROOT

import rcdm
from rcdm.config import code, fingerprints
from rcdm.config.fingerprints import fingerprint, training_fingerprint
from rcdm.registry import get_predictor

FILES = {
    "mine/__init__.py": "",
    "mine/parts.py": """
import rcdm
from attrs import frozen
from .layers import Layer, unused

@frozen(kw_only=True)
class Net(rcdm.Architecture):
    "A network."
    def build(self, process):
        return Layer(1, 1)

@frozen(kw_only=True)
class Steer(rcdm.GuidanceController):
    def control(self, network, query, state):
        import sibling
        return rcdm.Decision(network(query) * 1.5 + sibling.OFFSET)
""",
    "mine/layers.py": """
from torch import nn
from mine import sizes

class Layer(nn.Linear):
    def forward(self, x, t, y):
        return x * sizes.SCALES["x"] + 1

def unused():
    return 7
""",
    "mine/sizes.py": 'SCALES = {}\nSCALES["x"] = 2\n',
    "mine/table.json": "[3]",
    "sibling.py": "OFFSET = 4\n",
}


@pytest.mark.parametrize(
    ("file", "old", "new", "new_cell", "new_training"),
    [
        ("mine/parts.py", "import rcdm", "# A comment.\n\nimport rcdm", False, False),
        ("mine/parts.py", "A network.", "Another docstring.", False, False),
        ("mine/parts.py", "1.5", "2.5", True, False),
        ("mine/parts.py", "Layer(1, 1)", "Layer(1, 2)", True, True),
        ("mine/layers.py", "+ 1", "- 1", True, True),
        ("mine/layers.py", "return 7", "return 8", True, False),
        ("mine/sizes.py", "= 2", "= 3", True, True),
        ("mine/table.json", "3", "4", True, False),
        ("sibling.py", "4", "5", True, False),
    ],
)
def test_an_edit_to_a_plugin(file, old, new, new_cell, new_training, tmp_path, monkeypatch):
    def identities():
        importlib.invalidate_caches()
        parts = importlib.import_module("mine.parts")
        found = fingerprint(parts.Steer()), training_fingerprint(parts.Net())
        for name in [name for name in sys.modules if name.partition(".")[0] == "mine"]:
            del sys.modules[name]
        return found

    (tmp_path / "mine").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    before = identities()
    (tmp_path / file).write_text(FILES[file].replace(old, new))
    assert [a != b for a, b in zip(before, identities(), strict=True)] == [new_cell, new_training]


@pytest.mark.slow
def test_an_edit_to_rcdm_gives_new_cells_and_keeps_the_training(tiny, tmp_path):
    for package in ("rcdm", "plugins/rcdm_plugins"):
        shutil.copytree(ROOT / package, Path(package).name)
    with Path("rcdm/config/options.py").open("a") as file:
        file.write("# A comment.\n")
    before = rcdm.run(tiny, "out")["cells"][0]

    def again():
        done = subprocess.run(
            [sys.executable, "-m", "rcdm", "run", tiny, "--out", "out"], capture_output=True, text=True
        )
        assert "Reusing the trained model" in done.stderr, done.stderr
        return json.loads(Path("out/results.json").read_text())["cells"][0]["samples"]

    assert again() == before["samples"]
    with Path("rcdm/sampling/loop.py").open("a") as file:
        file.write("torch.set_flush_denormal(True)\n")
    assert again() != before["samples"]


def test_a_library_version_gives_new_cells(monkeypatch):
    before, version_of = fingerprints.own_code.__wrapped__(), code.version_of
    monkeypatch.setattr(code, "version_of", lambda name: "99" if name == "torch" else version_of(name))
    assert fingerprints.own_code.__wrapped__() != before


def test_a_new_option_at_its_default_leaves_a_training_as_it_is():
    later = frozen(
        type("Train", (rcdm.Train,), {"__module__": rcdm.Train.__module__, "__annotations__": {"new": int}, "new": 1})
    )
    assert training_fingerprint(later(lr=0.1)) == training_fingerprint(rcdm.Train(lr=0.1, save_seconds=1))
    assert training_fingerprint(later(lr=0.1, new=2)) != training_fingerprint(rcdm.Train(lr=0.1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "change"),
    [("unet/config.json", {"act_fn": "relu"}), ("scheduler/scheduler_config.json", {"beta_end": 0.01})],
)
def test_a_changed_diffusers_configuration_gets_a_new_result(file, change):
    config = shutil.copytree(ROOT / "tests/fixtures/format1/pipeline", Path("net")) / file
    recipe = {"predictor": {"name": "diffusers", "model": "net"}, "error": "fixed", "evaluate": {"samples": 2}}
    before = rcdm.run(recipe, "out")["cells"][0]
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    after = rcdm.run(recipe, "out")["cells"][0]
    assert after["samples"] != before["samples"]
    assert after["metrics"] != before["metrics"]


def test_a_hub_branch_that_has_moved_gets_a_new_result(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    branch, seen = tmp_path / "models--lab--net/refs/main", []
    branch.parent.mkdir(parents=True)
    for commit in ("a" * 40, "b" * 40):
        branch.write_text(commit)
        seen.append(fingerprint(get_predictor("diffusers", model="lab/net")))
    assert seen[0] != seen[1]


@pytest.mark.slow
def test_a_rerun_says_what_it_reused(capsys):
    rcdm.run(ON_MIXTURE, "out")
    assert "eused" not in capsys.readouterr().err
    rcdm.run(ON_MIXTURE | {"error": "fixed"}, "out")
    assert "Reused 1 of 2 sets of samples" in capsys.readouterr().err
