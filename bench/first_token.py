"""Time to the first token after a 4,096-token prefix and 32 new tokens, on the CPU."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
import torch
import transformers

import radixkv
from bench.measure import drop_page_cache, heading, report, scratch_folder, seconds

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREFIX_TOKENS, NEW_TOKENS = 4096, 32
PROMPT_BYTES = (PREFIX_TOKENS + NEW_TOKENS) * 46_080
"""A tier of this size holds exactly one prompt, so using one prefix evicts the other."""
COLD_ROUNDS, WARM_ROUNDS = 3, 9

random = np.random.default_rng(0)
PREFIXES = random.integers(3, 49_000, (COLD_ROUNDS, PREFIX_TOKENS)).tolist()


def new_tokens() -> list[int]:
    return random.integers(3, 49_000, NEW_TOKENS).tolist()


@torch.inference_mode()
def plain_transformers() -> tuple[float, float]:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def first_token(tokens: list[int], cache: transformers.DynamicCache) -> float:
        ids = torch.tensor([tokens])
        return seconds(lambda: model(ids, cache=cache, logits_to_keep=1).logits.argmax())

    first_token(new_tokens(), transformers.DynamicCache())
    cold, warm = [], []
    for prefix in PREFIXES:
        cold.append(first_token(prefix + new_tokens(), cache := transformers.DynamicCache()))
    for _ in range(WARM_ROUNDS):
        cache.crop(-NEW_TOKENS)
        warm.append(first_token(new_tokens(), cache))
    return median(cold), median(warm)


class Timer:
    def __init__(self, store: radixkv.Store, folder: str) -> None:
        self._store, self._slots = store, Path(folder, "radixkv.slots")
        self.decoder = radixkv.Decoder.from_pretrained(
            MODEL, store, PROMPT_BYTES, "float32", device="cpu"
        )
        self.decoder.generate([new_tokens()], max_tokens=1)

    def __call__(self, prefix: list[int], tier: str | None) -> float:
        self._store.flush()
        drop_page_cache(self._slots)
        prompts, results = [prefix + new_tokens()], []
        elapsed = seconds(lambda: results.extend(self.decoder.generate(prompts, max_tokens=1)))
        assert results[0].cached.by_tier == ({tier: PREFIX_TOKENS} if tier else {}), results
        return elapsed


def decoder_times(folder: str) -> dict[str, float]:
    times: dict[str, list[float]] = {"device": [], "host": [], "disk": [], "beside disk": []}
    with radixkv.open("1GiB", folder, "1GiB") as store, (timer := Timer(store, folder)).decoder:
        times["cold"] = [timer(prefix, None) for prefix in PREFIXES]
        for turn in range(WARM_ROUNDS):
            times["host"].append(timer(PREFIXES[turn % 2], "host"))
            times["device"].append(timer(PREFIXES[turn % 2], "device"))
    with radixkv.open(PROMPT_BYTES, folder) as store, (timer := Timer(store, folder)).decoder:
        for turn in range(WARM_ROUNDS):
            times["disk"].append(timer(PREFIXES[turn % 2], "disk"))
            times["beside disk"].append(timer(PREFIXES[turn % 2], "device"))
    return {name: median(values) for name, values in times.items()}


if __name__ == "__main__":
    heading(f"First token, {MODEL} (medians of {COLD_ROUNDS} cold and {WARM_ROUNDS} warm)")
    transformers.logging.disable_progress_bar()
    # A second team of OpenMP threads slows both, so the baseline's ends with its own thread.
    with ThreadPoolExecutor(1) as thread:
        cold, in_place = thread.submit(plain_transformers).result()
    with scratch_folder() as folder:
        ours = decoder_times(folder)
    device = ours["device"]
    report("cold, with the store saving", ours["cold"], "s", ("transformers", cold), at_most=1.1)
    report("transformers cold", cold, "s", ("device hit", device), at_least=35)
    report("device hit", device, "s", ("transformers, cache in place", in_place), at_most=1.15)
    report("host hit", ours["host"], "s", ("device hit", device), at_most=1.15)
    report(
        "disk hit",
        ours["disk"],
        "s",
        ("device hits between these", ours["beside disk"]),
        at_most=1.4,
    )
