"""What every engine's tests need, besides the fixtures of tests/conftest.py."""

import pytest

import tests.no_telemetry  # noqa: F401
from tests.processes import ServerProcess


@pytest.fixture
def run_sidecar(tmp_path, socket_path, folder, cleanup):
    """Starts a sidecar process on the test's socket and disk folder."""

    def run_sidecar(host_size="16MiB", disk_size="64MiB", **settings):
        flags = ["--listen", f"unix:{socket_path}", "--host-size", host_size]
        flags += ["--disk-path", folder, "--disk-size", disk_size] if disk_size else []
        flags += [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        sidecar = ServerProcess(tmp_path / "sidecar.log", "sidecar", *flags)
        cleanup.callback(sidecar.kill)
        return sidecar

    return run_sidecar
