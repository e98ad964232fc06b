"""Loads and saves through a sidecar, beside embedded ones: the worst of several runs.

The blocks are Llama-3-8B's. Each run has a new sidecar and a new embedded store, which take turns.
"""

from collections import defaultdict
from statistics import median

import numpy as np

import radixkv
from bench.measure import heading, report, seconds
from bench.sidecar_process import sidecar
from bench.transfer import BLOCK_TOKENS, BLOCKS, SIZE, Workload

RUNS, ROUNDS = 4, 11
PROMPT_TOKENS = (512, 2048, 8192)


def save_and_load(workload: Workload, store: radixkv.Store, length: int) -> dict[str, float]:
    source, target = (
        store.attach(pages, "llama-3-8b", BLOCK_TOKENS, count_loads=False)
        for pages in (workload.source, workload.target)
    )
    tokens, ids, results = workload.new_tokens()[:length], workload.from_ids, []
    times = {
        "save": seconds(lambda: results.append(source.save(tokens, ids))),
        "load": seconds(lambda: results.append(target.load(tokens, ids).tokens)),
    }
    assert results == [length, length], results
    return times


def run(workload: Workload) -> dict[tuple[str, int], np.ndarray]:
    """The median seconds through a sidecar, and embedded, for each kind and length."""
    times = defaultdict(lambda: ([], []))
    with (
        sidecar("--host-size", SIZE) as (address,),
        radixkv.connect(address) as near,
        radixkv.open(SIZE) as embedded,
    ):
        for store in (near, embedded):  # Touches each arena, and fills it so that saves evict.
            save_and_load(workload, store, BLOCKS * BLOCK_TOKENS)
        for length in PROMPT_TOKENS:
            for _ in range(ROUNDS):
                for side, store in enumerate((near, embedded)):
                    for kind, took in save_and_load(workload, store, length).items():
                        times[kind, length][side].append(took)
    return {case: np.array(list(map(median, sides))) for case, sides in times.items()}


if __name__ == "__main__":
    heading(f"Through a sidecar (the worst of {RUNS} runs, each the median of {ROUNDS})")
    workload = Workload()
    runs = [run(workload) for _ in range(RUNS)]
    for kind, length in runs[0]:
        gigabytes = SIZE * length / (BLOCKS * BLOCK_TOKENS) / 1e9
        rates = [gigabytes / each[kind, length] for each in runs]
        ours, embedded = min(rates, key=lambda pair: pair[0] / pair[1])
        report(f"{kind} of {length} tokens", ours, "GB/s", ("embedded", embedded), at_least=0.9)
