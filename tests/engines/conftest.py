"""What every engine's tests need, besides the fixtures of tests/conftest.py."""

import os

import pytest

from tests.sidecar.processes import SidecarProcess

# Before any engine is imported or started: no usage reports, and nothing beyond loopback.
for name in [name for name in os.environ if name.startswith("LMCACHE_")]:
    del os.environ[name]
os.environ.update(
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    LMCACHE_TRACK_USAGE="false",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)


@pytest.fixture
def run_sidecar(tmp_path, socket_path, folder, cleanup):
    """Starts a sidecar process on the test's socket and disk folder."""

    def run_sidecar(host_size="16MiB", disk_size="64MiB", **settings):
        flags = ["--listen", f"unix:{socket_path}", "--host-size", host_size]
        flags += ["--disk-path", folder, "--disk-size", disk_size] if disk_size else []
        flags += [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        sidecar = SidecarProcess(tmp_path / "sidecar.log", *flags)
        cleanup.callback(sidecar.kill)
        return sidecar

    return run_sidecar
