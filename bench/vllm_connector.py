"""The time that a real vLLM engine spends in the connector, step by step, in a burst of requests.

Run `python -m bench.vllm_connector` in an environment that has vLLM. The model is tiny and the
engine is in this process, so both halves of the connector are timed, on the thread that steps it.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from statistics import median
from typing import Any

import tests.no_telemetry  # noqa: F401

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    TRITON_INTERPRET="1",
    CUDA_VISIBLE_DEVICES="",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    OMP_NUM_THREADS="1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_LOGGING_LEVEL="ERROR",
)

import numpy as np
import transformers
from vllm import LLM, SamplingParams

import radixkv
from bench.measure import heading, report, scratch_folder
from radixkv.engine_adapter.vllm import RadixKVConnector

REQUESTS, PROMPT_TOKENS, ANSWER_TOKENS = 64, 8192, 4
BLOCK_TOKENS = 32  # The smallest that vLLM's CPU backend takes.
VOCABULARY = 1000
ARRIVAL_LIMIT_MS, LATER_LIMIT_MS = 15, 1


class Stopwatch:
    """Adds up the time in every hook that the connector defines, elapsed and on the CPU.

    They differ by the waits: for a lookup, for the GIL, and on a busy machine for a core.
    """

    def __init__(self) -> None:
        self._elapsed_s = self._cpu_s = 0.0
        for name, hook in list(vars(RadixKVConnector).items()):
            if callable(hook) and not name.startswith("_"):
                setattr(RadixKVConnector, name, self._timed(hook))

    def lap_ms(self) -> tuple[float, float]:
        lap = self._elapsed_s * 1000, self._cpu_s * 1000
        self._elapsed_s = self._cpu_s = 0.0
        return lap

    def _timed(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(hook)
        def timed(*arguments: Any, **keywords: Any) -> Any:
            cpu_began, began = time.thread_time(), time.perf_counter()
            result = hook(*arguments, **keywords)
            self._elapsed_s += time.perf_counter() - began
            self._cpu_s += time.thread_time() - cpu_began
            return result

        return timed


@contextmanager
def sidecar(address: str, folder: Path) -> Iterator[None]:
    flags = ["--listen", address, "--host-size", "1GiB", "--disk-size", "1GiB"]
    command = [sys.executable, "-m", "radixkv", "sidecar", *flags, "--disk-path", str(folder)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr is not None
            assert any("ready on" in line for line in process.stderr), "the sidecar did not start"
            time.sleep(1)  # For a running engine to reconnect.
            yield
        finally:
            process.terminate()


def start_engine(folder: Path, address: str) -> LLM:
    config = transformers.Qwen3Config(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=32,
    )
    transformers.Qwen3ForCausalLM(config).save_pretrained(folder)
    return LLM(
        str(folder),
        dtype="float32",
        block_size=BLOCK_TOKENS,
        max_model_len=2 * PROMPT_TOKENS,
        max_num_batched_tokens=PROMPT_TOKENS,
        kv_cache_memory_bytes=256 << 20,
        enforce_eager=True,
        skip_tokenizer_init=True,
        kv_transfer_config={
            "kv_connector": "RadixKVConnector",
            "kv_connector_module_path": "radixkv.engine_adapter.vllm",
            "kv_role": "kv_both",
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": {"store": address},
        },
    )


def burst(title: str, llm: LLM, stopwatch: Stopwatch, cached_tokens: int) -> None:
    engine = llm.llm_engine
    scheduler = engine.engine_core.engine_core.scheduler
    assert llm.reset_prefix_cache()
    options = SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS, ignore_eos=True)
    prompts = np.random.default_rng(0).integers(0, VOCABULARY, (REQUESTS, PROMPT_TOKENS))
    stopwatch.lap_ms()
    for number, prompt in enumerate(prompts.tolist()):
        engine.add_request(f"{title} {number}", {"prompt_token_ids": prompt}, options)
    steps_ms, reused = [], []
    while scheduler.has_requests():
        reused += [output.num_cached_tokens for output in engine.step() if output.finished]
        steps_ms.append(stopwatch.lap_ms())
        if not scheduler.running:
            time.sleep(0.001)  # As vLLM's own loop does.
    assert reused == [cached_tokens] * REQUESTS, reused

    heading(f"{title}: {REQUESTS} requests of {PROMPT_TOKENS} tokens, in {len(steps_ms)} steps")
    for clock, (arrival, *later) in zip(("", ", CPU"), zip(*steps_ms, strict=True), strict=True):
        for name, took_ms, limit_ms in (
            ("arrival step", arrival, ARRIVAL_LIMIT_MS),
            ("median later step", median(later), LATER_LIMIT_MS),
            ("slowest later step", max(later), LATER_LIMIT_MS),
        ):
            report(name + clock, took_ms, "ms", ("limit", limit_ms), at_most=1)


def main() -> None:
    stopwatch, reusable = Stopwatch(), PROMPT_TOKENS - BLOCK_TOKENS
    with scratch_folder() as scratch:
        address, disk = f"unix:{scratch}/kv.sock", Path(scratch, "kv")
        with sidecar(address, disk):
            llm = start_engine(Path(scratch, "model"), address)
            burst("Misses, saved", llm, stopwatch, 0)
            burst("Hits in RAM", llm, stopwatch, reusable)
        with sidecar(address, disk), radixkv.connect(address) as store:
            assert store.stats().host.used_bytes == 0
            burst("Hits on disk", llm, stopwatch, reusable)
            llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    main()
