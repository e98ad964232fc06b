"""The connector's half in vLLM's scheduler: it decides what to load and save, and moves nothing."""

from dataclasses import dataclass, field

from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock, null_head_len
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from radixkv.core.hit import Hit
from radixkv.engine_adapter.vllm.identity import Labeller
from radixkv.engine_adapter.vllm.keys import is_cacheable, key_tokens
from radixkv.engine_adapter.vllm.lookups import Lookup, Lookups
from radixkv.engine_adapter.vllm.messages import Labels, Move, Orders
from radixkv.engine_adapter.vllm.saves import Saves
from radixkv.tiers.index import Index

MAX_FAILED_LOADS = 2
"""For one request. The second try gets the blocks before one that was damaged or evicted."""
LOAD_BLOCKS_PER_STEP = 2048
"""Past this, further loads start in the next step, which keeps a step's bookkeeping short."""
ANSWER_SAVE_TOKENS = 256
"""An answer is saved in runs of this many tokens, since each save carries its whole prefix."""


@dataclass(slots=True)
class _Progress:
    """What is known about one request."""

    request: Request
    lookup: Lookup | None
    """For its next admission. vLLM admits it again after a preemption or a failed load."""
    labels: Labels | None = None
    """Set at admission, if it is cached at all."""
    device_tokens: int = 0
    saved_blocks: int = 0
    loading: bool = False
    failed_loads: int = 0
    loaded: Hit = field(default_factory=Hit)


class Scheduler:
    def __init__(self, index: Index, config: VllmConfig, manager: KVCacheManager) -> None:
        self.identity, self._block_tokens = index.identity, index.block_tokens
        self._manager, self._role = manager, config.kv_transfer_config
        self._labeller = Labeller(config)
        self._lookups = Lookups(index, self._labeller)
        self.saves = Saves(manager.block_pool, index.identity.ranks)
        self._requests: dict[str, _Progress] = {}
        self._loads: dict[str, Move] = {}
        self._load_blocks = 0
        self._may_load, self._may_save = self._role.is_kv_consumer, self._role.is_kv_producer
        (group,) = manager.kv_cache_config.kv_cache_groups
        # vLLM frees the blocks behind a sliding window, so those cannot wait for a full run.
        self._run_blocks = (
            1 if group.sliding_window_reach else ANSWER_SAVE_TOKENS // group.block_size
        )

    def add(self, request: Request) -> None:
        if is_cacheable(request):
            self._requests[request.request_id] = _Progress(request, self._look_up(request))

    def offer(self, request: Request, device_tokens: int) -> int | None:
        """How many tokens to load after those on the device, or None to be asked again."""
        if (progress := self._requests.get(request.request_id)) is None:
            return 0
        progress.device_tokens = device_tokens
        lookup = progress.lookup = progress.lookup or self._look_up(request)
        if lookup.pending:
            self._lookups.send_and_wait_briefly()
        if lookup.pending:
            return None
        tokens = self._tokens_to_load(progress, lookup.hit)
        return None if tokens and self._load_blocks >= LOAD_BLOCKS_PER_STEP else tokens

    def admit(self, request: Request, load_tokens: int) -> None:
        """vLLM has given the request blocks. It says so again when a load has ended."""
        progress = self._requests.get(request.request_id)
        if progress is None or (lookup := progress.lookup) is None:
            return
        progress.lookup, progress.labels = None, lookup.labels
        progress.saved_blocks = lookup.hit.tokens // self._block_tokens
        progress.loaded = _slice(lookup.hit, progress.device_tokens, load_tokens)
        if load_tokens:
            start = progress.device_tokens // self._block_tokens
            move, _ = self._move(progress, start, start + cdiv(load_tokens, self._block_tokens))
            self._loads[request.request_id] = move
            self._load_blocks += len(move.block_ids)
            progress.loading = True

    def planned_hit(self, request: Request) -> Hit:
        return self._requests[request.request_id].loaded

    def end_step(self, step: SchedulerOutput) -> Orders:
        for request_id, new_tokens in step.num_scheduled_tokens.items():
            if progress := self._requests.get(request_id):
                request = progress.request
                # Drafts, and tokens that are still being sampled, may run ahead of the known ones.
                computed = min(request.num_computed_tokens + new_tokens, request.num_tokens)
                in_prompt = request.num_computed_tokens < request.num_prompt_tokens
                self._save(progress, computed, 1 if in_prompt else self._run_blocks)
        self._lookups.end_step()
        loads, self._loads, self._load_blocks = self._loads, {}, 0
        return Orders(loads, self.saves.take_unsent())

    def take_in(self, output: KVConnectorOutput) -> None:
        if receipts := output.kv_connector_worker_meta:
            for number in receipts.saves:
                self.saves.end_on_one_rank(number)
        for request_id in output.finished_recving or ():
            if progress := self._requests.get(request_id):
                progress.loading = False
                progress.failed_loads += request_id in output.failed_recving

    def finish(self, request: Request) -> None:
        progress = self._requests.pop(request.request_id, None)
        if progress and not progress.loading:  # vLLM counts a load's tokens before they arrive.
            computed = request.num_computed_tokens - request.num_in_flight_tokens
            self._save(progress, min(computed, request.num_tokens - 1), 1)

    def reset(self) -> None:
        """vLLM asks for this when its weights may change, after which the fingerprint is void."""
        self._labeller.secede()
        for progress in self._requests.values():
            progress.lookup = progress.labels = None

    def close(self) -> None:
        self._lookups.close()

    def _look_up(self, request: Request) -> Lookup:
        tokens = key_tokens(request, request.num_tokens, self._block_tokens)
        return self._lookups.add(Lookup(tokens, request.cache_salt or None, request.lora_request))

    def _tokens_to_load(self, progress: _Progress, found: Hit) -> int:
        """The one place that decides how much of what was found is worth loading."""
        request = progress.request
        if not self._may_load or progress.failed_loads >= MAX_FAILED_LOADS:
            return 0
        usable = min(found.tokens, request.get_max_cache_hit_length())
        return max(0, usable - usable % self._block_tokens - progress.device_tokens)

    def _save(self, progress: _Progress, computed_tokens: int, min_blocks: int) -> None:
        start, stop = progress.saved_blocks, computed_tokens // self._block_tokens
        if stop - start < max(min_blocks, 1) or progress.labels is None:
            return
        if self._may_save and not self.saves.full:
            progress.saved_blocks = stop
            move, blocks = self._move(progress, start, stop)
            if blocks:
                self.saves.add(move, blocks)

    def _move(self, progress: _Progress, start: int, stop: int) -> tuple[Move, list[KVCacheBlock]]:
        assert progress.labels is not None
        (table,) = self._manager.get_blocks(progress.request.request_id).blocks
        start = max(start, null_head_len(table))  # Blocks behind a sliding window have no pages.
        tokens = key_tokens(progress.request, stop * self._block_tokens, self._block_tokens)
        blocks = table[start:stop]
        return Move(tokens, [block.block_id for block in blocks], start, progress.labels), blocks


def _slice(hit: Hit, start: int, count: int) -> Hit:
    """The tiers of `count` tokens from `start` on. A hit lists its tiers in the prefix's order."""
    by_tier, at = {}, 0
    for tier, tokens in hit.by_tier.items():
        if (overlap := min(at + tokens, start + count) - max(at, start)) > 0:
            by_tier[tier] = overlap
        at += tokens
    return Hit(by_tier)
