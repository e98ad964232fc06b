from contextlib import nullcontext

import numpy as np
import pytest
import torch

from radixkv.transfer import pages as pages_module
from radixkv.transfer.streams import CopyStream

BLOCKS = 24


def noise(*shape, dtype=torch.uint8):
    """Every bit pattern, NaNs included."""
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.randint(0, 256, size, dtype=torch.uint8).view(dtype)


def raw(tensor):
    return tensor.cpu().contiguous().view(-1).view(torch.uint8)


LAYOUTS = {
    "bfloat16": lambda: [noise(BLOCKS, 2, 4, 64, dtype=torch.bfloat16) for _ in range(3)],
    "fp8": lambda: [noise(BLOCKS, 4, 33, dtype=torch.float8_e4m3fn)],
    "odd sizes, mixed dtypes": lambda: [
        noise(BLOCKS, 3),
        noise(BLOCKS, 5, dtype=torch.float16),
        noise(BLOCKS, 7, dtype=torch.float64),
        noise(BLOCKS, 2, dtype=torch.complex64),
        noise(BLOCKS, dtype=torch.float32),
    ],
    "K and V outermost": lambda: [noise(2, BLOCKS, 4, 8, dtype=torch.float32).transpose(0, 1)],
    "layers interleaved": lambda: list(noise(BLOCKS, 3, 4, 8, dtype=torch.float16).unbind(1)),
    "strided and permuted": lambda: [
        noise(8, 6, BLOCKS, dtype=torch.int32).permute(2, 1, 0)[:, ::2]
    ],
    "large": lambda: [noise(BLOCKS, 600_001), noise(BLOCKS, 70_000, dtype=torch.float32)],
    "needs grad": lambda: [noise(BLOCKS, 16, dtype=torch.float32).requires_grad_()],
    "made in inference mode": torch.inference_mode()(lambda: [noise(BLOCKS, 16)]),
}


@pytest.fixture(
    params=["cpu", "cuda's path on the cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request, monkeypatch):
    """The middle one runs the torch copies of the CUDA path, with only the stream left out."""
    if request.param == "cuda's path on the cpu":
        as_integers = pages_module._as_integers
        monkeypatch.setattr(
            pages_module, "_as_integers", lambda t: torch.from_numpy(as_integers(t))
        )
        monkeypatch.setattr(CopyStream, "for_device", CopyStream)
        monkeypatch.setattr(CopyStream, "page_lock", lambda *_: None)
        monkeypatch.setattr(CopyStream, "mark", lambda _: None)
        monkeypatch.setattr(CopyStream, "ordered", lambda *_: nullcontext())
        return "cpu"
    return request.param


@pytest.mark.parametrize("mode", ["embedded", "remote"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("scattered_slots", [False, True])
def test_pages_come_back_bit_for_bit(open_store, device, layout, scattered_slots):
    torch.manual_seed(0)
    source, target = ([t.to(device) for t in LAYOUTS[layout]()] for _ in range(2))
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
        before = [raw(t.detach()).view(BLOCKS, -1).clone() for t in target]
        assert store.attach(target, "model", 1).load(tokens, to_ids).by_tier == {tier: 20}
        for saved, loaded, old in zip(source, target, before, strict=True):
            saved, loaded = (raw(t.detach()).view(BLOCKS, -1) for t in (saved, loaded))
            assert torch.equal(loaded[to_ids], saved[from_ids])
            assert torch.equal(loaded[untouched], old[untouched])
        store.close()
        store, target = open_store("32MiB", "64MiB"), [t.to(device) for t in LAYOUTS[layout]()]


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
