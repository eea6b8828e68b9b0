import atexit
import gc
import os
import shutil
import socket
import tempfile

# Tests see what a new machine has: an empty home, no caches, and no way out except to servers on this machine.
_HOME = tempfile.mkdtemp(prefix="rcdm-tests-")
atexit.register(shutil.rmtree, _HOME, ignore_errors=True)
for _name in [name for name in os.environ if name.startswith(("HF_", "XDG_", "TORCH_HOME"))]:
    del os.environ[_name]
os.environ.update(HOME=_HOME, USERPROFILE=_HOME, HF_HUB_OFFLINE="1", ORT_DISABLE_TELEMETRY="1")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run in parallel, and bit-for-bit checks need one thread count

import numpy as np
import pytest
from click.testing import CliRunner

import rcdm
from rcdm import testing
from rcdm.cli import main
from rcdm.config import catalogue


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all that torch and diffusers have imported


@pytest.fixture(autouse=True)
def _no_outside_hosts(monkeypatch):
    look_up = socket.getaddrinfo

    def local_only(host, *arguments, **options):
        if host not in (None, "localhost", "127.0.0.1", "::1"):
            raise OSError(f"tests may not reach {host}")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", local_only)


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def brief_rehearsals(monkeypatch):
    """For a dry run whose estimate is not looked at."""
    monkeypatch.setattr("rcdm.runs.timing._LONGEST_PIECE", 1.0)
    monkeypatch.setattr("rcdm.runs.timing._ALL_PIECES", 1.0)


@pytest.fixture(scope="session")
def oracle():
    return testing.oracle()


@pytest.fixture(scope="session")
def mnist():
    return rcdm.load("builtin:mnist-unet")


class Printed(str):
    """A command's result. Standard error is kept apart in `messages`: a slow machine adds lines of progress to it.

    `words in printed` looks in both, as a reader at the terminal would.
    """

    messages: str

    def __contains__(self, words):
        return super().__contains__(words) or words in self.messages


@pytest.fixture
def cli():
    """Runs a command, and gives its standard output or, if it fails with status 1 or 2, its standard error."""

    def call(*arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        printed = Printed(result.stderr if status in (1, 2) else result.stdout)
        printed.messages = result.stderr
        return printed

    return call


@pytest.fixture
def fresh_catalogue():
    catalogue.catalogue.cache_clear()
    yield
    catalogue.catalogue.cache_clear()


@pytest.fixture
def tiny(tmp_path):
    """A recipe that trains on 50 small images of two classes in a second or so."""
    random, labels = np.random.default_rng(0), np.arange(50) % 2
    np.savez(
        tmp_path / "data.npz",
        images=(random.integers(0, 100, (50, 8, 8)) + 150 * labels[:, None, None]).astype(np.uint8),
        labels=labels,
    )
    (tmp_path / "tiny.toml").write_text(
        """
        data = { name = "npz", path = "data.npz" }
        predictor = { name = "unet", widths = [8] }
        train = { steps = 6, batch_size = 8, precision = "fp32", probes = 8 }
        sampler = { steps = 3 }
        evaluate = { samples = 11, batch_size = 4, metrics = ["pixels", "psnr"] }
        """
    )
    return tmp_path / "tiny.toml"
