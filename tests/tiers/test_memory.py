import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import radixkv
from tests.processes import ServerProcess

BUDGET = 64 << 20
LIMIT = 1.1 * BUDGET + (64 << 20)

WORKLOAD = """
import re, sys, numpy as np, torch, radixkv
def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
pages = [torch.ones(32, 1 << 18, dtype=torch.uint8) for _ in range(2)]
before = peak()
with radixkv.open("64MiB", sys.argv[1], "128MiB") as store:
    cache = store.attach(pages, "model")
    for seed in range(40):
        tokens = np.arange(32 * 16) + seed
        assert cache.save(tokens, range(32)) == len(tokens)
        assert seed < 3 or cache.load(tokens - 3, np.arange(32)[::-1]).tokens == len(tokens)
    assert "/dev/shm" not in open("/proc/self/maps").read()
print(peak() - before)
"""


def test_ten_times_the_budget_written_stays_within_it(folder):
    grown = int(subprocess.check_output([sys.executable, "-c", WORKLOAD, folder]))
    assert BUDGET <= grown <= LIMIT


@pytest.mark.parametrize("mode", ["local", pytest.param("remote", marks=pytest.mark.long)])
def test_so_does_a_sidecar(mode, folder, socket_path, tmp_path, cleanup):
    def peak():
        return int(re.search(r"VmHWM:\s+(\d+)", (process / "status").read_text())[1]) << 10

    listen = f"unix:{socket_path}" if mode == "local" else "127.0.0.1:0"
    sizes = ("--host-size", BUDGET, "--disk-size", 2 * BUDGET)
    flags = ("--listen", listen, "--disk-path", folder, *sizes)
    sidecar = ServerProcess(tmp_path / "log", "sidecar", *flags)
    cleanup.callback(sidecar.kill)
    process = Path(f"/proc/{sidecar.process.pid}")
    before = peak()
    with radixkv.connect(sidecar.addresses[0], timeout_s=20) as store:
        cache = store.attach([torch.ones(32, 1 << 19, dtype=torch.uint8)], "model")
        for seed in range(40):
            tokens = np.arange(32 * 16) + seed
            assert cache.save(tokens, range(32)) == len(tokens)
            assert seed % 8 < 7 or cache.load(tokens - 3, range(32)).tokens == len(tokens)
        assert peak() - before <= LIMIT
        assert "/dev/shm" not in (process / "maps").read_text()
