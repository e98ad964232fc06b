"""1 GiB of Llama-3-8B's KV, between shuffled pages on a GPU and the host tier.

Loads include their lookup, and saves their evictions. Rates count the pages' bytes.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np
import torch

import radixkv
from bench.measure import report, seconds
from bench.sidecar_process import sidecar
from bench.transfer import BLOCK_TOKENS, LAYERS, PAGE, ROUNDS

BLOCK_BYTES = LAYERS * torch.Size(PAGE).numel() * torch.bfloat16.itemsize
TARGET = 0.85


def rates(
    store: radixkv.Store,
    device: torch.device,
    size_bytes: int,
    rounds: int,
    store_dtype: str | None = None,
) -> dict[str, float]:
    """Median GB/s of a load, a save, and a plain copy each way. Every load's bytes are checked."""
    blocks, random = size_bytes // BLOCK_BYTES, np.random.default_rng(0)
    shape, generator = (LAYERS, blocks, *PAGE), torch.Generator(device).manual_seed(0)
    source, target = (torch.zeros(shape, dtype=torch.int16, device=device) for _ in range(2))
    host = torch.zeros(shape, dtype=torch.int16, pin_memory=device.type == "cuda")
    times: dict[str, list[float]] = defaultdict(list)

    def measure(name: str, task: Callable[[], object]) -> None:
        """Each task blocks until its copy has ended."""
        torch.get_device_module(device).synchronize(device)
        times[name].append(seconds(task))

    saver, loader = (
        store.attach(
            list(pool.view(torch.bfloat16)), "llama-3-8b", BLOCK_TOKENS, store_dtype=store_dtype
        )
        for pool in (source, target)
    )
    for _ in range(1 + rounds):  # The first one warms up.
        source.random_(-(2**15), 2**15, generator=generator)
        if store_dtype:  # Values that it keeps exactly: 3 bits of mantissa, within 8 binades.
            source.bitwise_and_(~0x7C0F).bitwise_or_(0x3C00)
        tokens = random.integers(0, 128_000, blocks * BLOCK_TOKENS)
        from_ids, to_ids = random.permutation(blocks), random.permutation(blocks)
        measure("to host", partial(host.copy_, source))
        measure("to device", partial(target.copy_, host))
        measure("save", partial(saver.save, tokens, from_ids))
        target.zero_()
        measure("load", partial(loader.load, tokens, to_ids))
        for saved, loaded in zip(source, target, strict=True):
            assert torch.equal(saved[from_ids], loaded[to_ids]), "the load's bytes differ"
    return {name: source.nbytes / median(each[1:]) / 1e9 for name, each in times.items()}


def main(device: torch.device, size_bytes: int, rounds: int = ROUNDS) -> None:
    def compare(case: str, store: radixkv.Store, store_dtype: str | None = None) -> None:
        rate = rates(store, device, size_bytes, rounds, store_dtype)
        for ours, plain in (("load", "to device"), ("save", "to host")):
            baseline = (f"pinned copy {plain}", rate[plain])
            report(f"{ours}, {case}", rate[ours], "GB/s", baseline, at_least=TARGET)

    with radixkv.open(size_bytes) as store:
        compare("embedded", store)
    with sidecar("--host-size", size_bytes) as (address,), radixkv.connect(address) as store:
        compare("through a sidecar", store)
    with radixkv.open(size_bytes) as store:
        compare("as float8", store, "float8")
