from contextlib import ExitStack

import pytest
import torch
from hypothesis import HealthCheck, settings

import radixkv

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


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
def open_store(folder, cleanup):
    """Opens stores that share one disk folder, and closes them after the test."""

    def open_store(host_size="4MiB", disk_size="16MiB"):
        store = radixkv.open(host_size, folder if disk_size else None, disk_size)
        return cleanup.enter_context(store)

    return open_store


@pytest.fixture(autouse=True)
def private_fingerprints(tmp_path, monkeypatch):
    from radixkv.engine_adapter import fingerprint

    monkeypatch.setattr(fingerprint, "_memo_folder", lambda: tmp_path / "fingerprints")
