import subprocess
import sys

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
print(peak() - before)
"""


def test_ten_times_the_budget_written_stays_within_it(folder):
    grown = int(subprocess.check_output([sys.executable, "-c", WORKLOAD, folder]))
    assert 64 << 20 <= grown <= 1.1 * (64 << 20) + (64 << 20)
