"""A real vLLM engine in the test's own process, so that a test can act between its steps."""

from itertools import count
from typing import NamedTuple

import pytest
from vllm import LLM, SamplingParams

from tests.engines.vllm.models import BLOCK_TOKENS
from tests.helpers import wait_until

CACHED_BY_SOURCE = "vllm:prompt_tokens_cached_by_source"


def connector(socket_path, **changes):
    return {
        "kv_connector": "RadixKVConnector",
        "kv_connector_module_path": "radixkv.engine_adapter.vllm",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"store": f"unix:{socket_path}"},
    } | changes


class Answer(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]
    cached_tokens: int

    def assert_same(self, other):
        """Log probabilities show a wrong block that the greedy tokens might survive."""
        assert self.token_ids == other.token_ids
        assert self.logprobs == pytest.approx(other.logprobs, abs=2e-3)


class Engine:
    def __init__(self, model, **settings):
        defaults = {
            "dtype": "float32",
            "block_size": BLOCK_TOKENS,
            "max_model_len": 512,
            "max_num_seqs": 4,
            "kv_cache_memory_bytes": 4 << 20,
            "enforce_eager": True,
            "skip_tokenizer_init": True,
            "disable_log_stats": False,
        }
        self.llm = LLM(str(model), **defaults | settings)
        self._engine, self._ids = self.llm.llm_engine, map(str, count())
        self.scheduler = self._engine.engine_core.engine_core.scheduler
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self.answers = {}

    def add(self, prompt, max_tokens=3, lora=None, salt=None, media=None, **sampling):
        request_id = next(self._ids)
        inputs = {"prompt_token_ids": prompt, "cache_salt": salt, "multi_modal_data": media}
        params = SamplingParams(
            temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=0, **sampling
        )
        inputs = {name: value for name, value in inputs.items() if value is not None}
        self._engine.add_request(request_id, inputs, params, lora_request=lora)
        return request_id

    def abort(self, request_id):
        self._engine.abort_request([request_id])

    def step_until(self, condition):
        def step():
            for output in self._engine.step():
                if output.finished:
                    ids, logprobs = output.outputs[0].token_ids, output.outputs[0].logprobs
                    chosen = [top[token].logprob for token, top in zip(ids, logprobs, strict=True)]
                    self.answers[output.request_id] = Answer(ids, chosen, output.num_cached_tokens)
            return condition()

        wait_until(step, 120)

    def drain(self):
        """Step until every request and save has ended, when no block may still be held."""
        self.step_until(lambda: not self.scheduler.has_requests())
        assert self.pool.get_usage() == 0

    def generate(self, prompt, **options):
        return self.generate_all([prompt], **options)[0]

    def generate_all(self, prompts, **options):
        """Empties the device's cache first, so that whatever is reused comes from the store."""
        assert self.scheduler.reset_prefix_cache()
        request_ids = [self.add(prompt, **options) for prompt in prompts]
        self.drain()
        return [self.answers[request_id] for request_id in request_ids]

    def cached_by_tier(self):
        """By vLLM's own metrics."""
        metrics = [m for m in self.llm.get_metrics() if m.name == CACHED_BY_SOURCE]
        return {metric.labels["source"]: metric.value for metric in metrics if metric.value}

    def stop(self):
        self._engine.engine_core.shutdown()
