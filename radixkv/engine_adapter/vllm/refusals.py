"""What the connector cannot cache exactly. docs/vllm.md gives the reasons at more length."""

from collections.abc import Iterator

from vllm.config import VllmConfig
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.prefix_lm_scheduler import PrefixLMScheduler
from vllm.v1.kv_cache_interface import KVCacheConfig

from radixkv.core.errors import ModelError

MIN_BLOCK_TOKENS = 8
"""A block's tokens must have room for a hash of 256 bits. See `key_tokens`."""

_FILE_FORMATS = (
    "auto",
    "fastsafetensors",
    "hf",
    "instanttensor",
    "mistral",
    "pt",
    "runai_streamer",
    "safetensors",
    "sharded_state",
)
_MANAGERS = (managers.FullAttentionManager, managers.SlidingWindowManager)


def check_engine(config: VllmConfig) -> None:
    _refuse(config, _engine_problems(config))


def check_kv_cache(config: VllmConfig, kv_cache: KVCacheConfig) -> None:
    _refuse(config, _kv_cache_problems(kv_cache))


def _refuse(config: VllmConfig, problems: Iterator[str]) -> None:
    if found := "; ".join(problems):
        model = config.model_config
        raise ModelError(
            f"RadixKVConnector cannot cache {model.model} ({model.architecture}) exactly: {found}"
        )


def _engine_problems(config: VllmConfig) -> Iterator[str]:
    model, parallel = config.model_config, config.parallel_config
    if model.is_hybrid or model.is_attention_free:
        yield "it has recurrent state"
    elif model.is_encoder_decoder:
        yield "it is an encoder-decoder"
    elif not model.is_prefix_caching_supported or model.is_diffusion:
        yield "its attention or pooling does not allow prefix caching"
    elif issubclass(config.scheduler_config.get_scheduler_cls(), PrefixLMScheduler):
        yield "it attends to its prefix in both directions"

    if config.num_lookahead_tokens or config.num_hash_lookahead_tokens:
        yield f"speculative decoding by {config.speculative_config.method} keeps a drafter's KV"
    for kind in ("pipeline", "prefill_context", "decode_context"):
        if getattr(parallel, f"{kind}_parallel_size") > 1:
            yield f"{kind}_parallel_size is above 1, and only tensor parallel slices are kept"

    if config.weight_transfer_config is not None:
        yield "weight_transfer_config lets the weights change after they are fingerprinted"
    if (load_format := config.load_config.load_format) not in _FILE_FORMATS:
        yield f"load_format {load_format!r} does not take the weights from the model's files"
    if model.model_weights:
        yield f"the weights are streamed from {model.model_weights}, so they cannot be hashed"

    media = model.multimodal_config
    if media and not (media.mm_processor_cache_gb or config.cache_config.enable_prefix_caching):
        yield "without prefix caching or mm_processor_cache_gb, vLLM does not hash media"


def _kv_cache_problems(kv_cache: KVCacheConfig) -> Iterator[str]:
    if (count := len(kv_cache.kv_cache_groups)) != 1:
        yield f"it has {count} KV cache groups, not one"
    for group in kv_cache.kv_cache_groups:
        if group.manager_cls not in _MANAGERS:
            yield f"its blocks are managed by {group.manager_cls.__name__}"
        elif group.prefix_replay_tokens or not group.prefix_cacheable:
            yield "its sliding window is left out of prefix caching"
        if group.block_size < MIN_BLOCK_TOKENS:
            yield f"block_size is {group.block_size}, below {MIN_BLOCK_TOKENS}"
