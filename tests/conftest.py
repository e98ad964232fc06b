import os
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import torch

from tests.modes import open_in_mode

# No decoder starts a compiler, in this process or a server's, unless its test asks for one.
os.environ["TORCH_COMPILE_DISABLE"] = "1"

with suppress(ModuleNotFoundError):  # Engines' environments use these fixtures, and lack it.
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_addoption(parser):
    help_text = "where the decoders run, in tests that name no device"
    parser.addoption("--decoder-device", choices=("cpu", "cuda"), default="cpu", help=help_text)


@pytest.fixture
def decoder_device(request):
    return request.config.getoption("--decoder-device")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "kv"


@pytest.fixture
def socket_path(cleanup):
    """pytest's own folders have names too long for a Unix socket."""
    return Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "kv.sock")


@pytest.fixture
def mode():
    """Tests of the store's contract parametrize this with `every_mode`."""
    return "embedded"


@pytest.fixture
def open_store(folder, socket_path, cleanup, mode):
    """Opens stores that share one disk folder, and closes them after the test."""

    def open_store(host_size="4MiB", disk_size="16MiB", **settings):
        settings |= {"host_size": host_size, "disk_size": disk_size}
        settings["disk_path"] = folder if disk_size else None
        return cleanup.enter_context(open_in_mode(mode, socket_path, **settings))

    return open_store


@pytest.fixture(autouse=True)
def private_fingerprints(tmp_path, monkeypatch):
    from radixkv.engine_adapter import fingerprint

    monkeypatch.setattr(fingerprint, "_memo_folder", lambda: tmp_path / "fingerprints")


@pytest.fixture(autouse=True)
def private_state(tmp_path, monkeypatch):
    """A server without a disk tier keeps its dashboard's history there."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def steady_clock(monkeypatch):
    """Each use takes the policy the same time, so that no hit depends on this machine's pauses."""
    monkeypatch.setattr("radixkv.radix.ages.MAX_STEPS", 1)


@pytest.fixture(scope="session")
def byte_model(tmp_path_factory):
    from tests.engine_adapter.models import save_byte_model

    return save_byte_model(tmp_path_factory.mktemp("bytes"))
