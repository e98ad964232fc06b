import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.modes import every_mode
from tests.transfer.layouts import BLOCKS, LAYOUTS, make, raw


@every_mode
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("scattered_slots", [False, True])
def test_pages_come_back_bit_for_bit(open_store, device, layout, scattered_slots):
    torch.manual_seed(0)
    source, target = (make(layout, device) for _ in range(2))
    tokens, store = list(range(20)), open_store("32MiB", "64MiB")
    from_ids, to_ids = np.arange(2, 22), np.random.default_rng(0).permutation(BLOCKS)[:20]
    if scattered_slots:
        from_ids, to_ids = to_ids, from_ids
    cache = store.attach(source, "model", 1)
    for blocks in range(1 if scattered_slots else 20, 21):
        assert cache.save(tokens[:blocks], from_ids) == blocks
        if blocks < 12:
            cache.save([100 + blocks], [0])  # Takes the next slot.

    untouched = np.setdiff1d(np.arange(BLOCKS), to_ids)
    for tier in ("host", "disk"):
        before = [raw(t).view(BLOCKS, -1) for t in target]
        assert store.attach(target, "model", 1).load(tokens, to_ids).by_tier == {tier: 20}
        for saved, loaded, old in zip(source, target, before, strict=True):
            saved, loaded = (raw(t).view(BLOCKS, -1) for t in (saved, loaded))
            assert torch.equal(loaded[to_ids], saved[from_ids])
            assert torch.equal(loaded[untouched], old[untouched])
        store.close()
        store, target = open_store("32MiB", "64MiB"), make(layout, device)


def test_another_dtype_of_the_same_width_misses(open_store):
    store, pages = open_store(), torch.ones(4, 8, dtype=torch.float16)
    store.attach([pages], "model", 1).save([1, 2], [0, 1])
    assert store.attach([pages.view(torch.bfloat16)], "model", 1).lookup([1, 2]).tokens == 0
    assert store.attach([pages[:3]], "model", 1).lookup([1, 2]).tokens == 2


@pytest.mark.gpu
def test_a_save_waits_for_the_kernels_queued_before_it(open_store):
    pages = torch.zeros(4, 1 << 16, device="cuda")
    cache = open_store().attach([pages], "model", 1)
    torch.cuda._sleep(10**9)
    pages[0] = 7
    assert cache.start_save([1], [0]).future.result() == 1
    assert cache.load([1], [3]).tokens == 1
    assert (pages[3] == 7).all()


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_copies_for_another_gpu_leave_no_context_on_the_first():
    script = """
import radixkv, torch
with radixkv.open("4MiB") as store:
    cache = store.attach([torch.ones(4, 64, device="cuda:1")], "model", 1)
    assert cache.start_save([1], [0]).future.result() == 1
assert not torch._C._cuda_hasPrimaryContext(0)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
