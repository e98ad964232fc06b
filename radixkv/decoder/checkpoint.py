"""Loads a model, its tokenizer and its fingerprint from a hub name or a folder."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import transformers

from radixkv.config.sizes import format_size
from radixkv.core.errors import ModelError
from radixkv.decoder import quantization, wrappers
from radixkv.decoder.attention.interface import ATTENTION_NAME
from radixkv.engine_adapter.families import check_supported
from radixkv.engine_adapter.fingerprint import fingerprint
from radixkv.engine_adapter.hub import folder_of, load_tokenizer, loading

logger = logging.getLogger(__name__)

T = TypeVar("T")

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Checkpoint:
    model: transformers.PreTrainedModel
    tokenizer: transformers.PreTrainedTokenizerBase | None
    fingerprint: str
    tokenizer_source: str | None = None
    """Where another process can load the same tokenizer, whatever its working directory."""

    @property
    def eos_token_ids(self) -> frozenset[int]:
        ids = getattr(self.model.generation_config, "eos_token_id", None)
        return frozenset([ids] if isinstance(ids, int) else ids or ())


class _Source(NamedTuple):
    """How a checkpoint was published."""

    config: transformers.PreTrainedConfig
    """That of the plain text model."""
    is_wrapped: bool
    quantization: dict[str, Any]
    """Its `quantization_config`, which is empty for plain weights."""


def load_checkpoint(
    name: str, dtype: str | torch.dtype, device: str | torch.device | None
) -> Checkpoint:
    """Loads a plain causal LM: out of its multimodal wrapper, and dequantized, where needed."""
    target = _choose_device(device)
    weights_dtype, began_ns = _choose_dtype(dtype, target), time.time_ns()
    source = _read_source(name)
    load = _load_dequantized if source.quantization else _load_text_model
    # A weight that was made in a caller's inference mode could not be given new data.
    with loading(name), torch.inference_mode(False):
        folder = folder_of(name)
        model, report = load(name, source, weights_dtype)
        run_aside(lambda: _take_weights(model, target))
        unmoved = folder_of(name) == folder  # A hub name can move to a new revision meanwhile.
        missing = sorted(report["missing_keys"])
        if source.quantization and folder:
            missing += [f"the scale of {key}" for key in quantization.unscaled_weights(folder)]
    if missing:
        raise ModelError(f"{name!r} lacks {len(missing)} of its weights, such as {missing[0]}")
    if scales := quantization.unapplied_scales(report["unexpected_keys"], model.state_dict()):
        raise ModelError(f"{name!r} is quantized in a way that is not known: it has {scales[0]}")
    tokenizer = load_tokenizer(name)  # First, since fetching it adds files to the folder.
    identity = fingerprint(model, folder if unmoved else None, began_ns)
    location = str(Path(name).absolute()) if Path(name).is_dir() else name
    return Checkpoint(model.eval(), tokenizer, identity, None if tokenizer is None else location)


def load_config(name: str) -> transformers.PreTrainedConfig:
    """The text model's config. Refuses a model that cannot be served, and fetches no weights."""
    return _read_source(name).config


def run_aside(task: Callable[[], T]) -> T:
    """On a thread that ends, so that its OpenMP team does not linger and slow the decoder's."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(task).result()


def _read_source(name: str) -> _Source:
    with loading(name):
        published = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    is_wrapped = wrappers.is_wrapper(published)
    config = wrappers.unwrap(published) if is_wrapped else published
    if settings := getattr(config, "quantization_config", None):
        del config.quantization_config
    check_supported(config)
    if settings and (reason := quantization.objection(settings, config)):
        raise ModelError(f"cannot serve this {published.model_type} model: {reason}")
    config.output_attentions, config.return_dict = False, True
    return _Source(config, is_wrapped, settings or {})


def _load_dequantized(name: str, source: _Source, dtype: torch.dtype | str) -> tuple[Any, Any]:
    config, settings = source.config, source.quantization
    # gpt-oss names no dtype, and stored tensors are no guide to what they stand for.
    chosen: Any = (config.dtype or torch.bfloat16) if dtype == "auto" else dtype
    # Before loading, so that the line is there to explain a process that runs out of memory.
    logger.warning(
        "dequantizing %s from %s to %s, in which its weights take %s",
        name,
        settings["quant_method"],
        str(chosen).removeprefix("torch."),
        format_size(quantization.dequantized_bytes(config, chosen)),
    )
    config.quantization_config = quantization.dequantizing(settings)
    model, report = _load_text_model(name, source, chosen)
    run_aside(lambda: quantization.cast_weights(model, chosen))
    return model, report


def _load_text_model(name: str, source: _Source, dtype: torch.dtype | str) -> tuple[Any, Any]:
    """Returns the model, and transformers' report of missing and unexpected weights."""
    with wrappers.unreported_towers() if source.is_wrapped else nullcontext():
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            config=source.config,
            dtype=dtype,
            attn_implementation=ATTENTION_NAME,
            key_mapping=wrappers.TEXT_WEIGHT_NAMES if source.is_wrapped else None,
            output_loading_info=True,
        )
    model, report = loaded
    if source.is_wrapped:
        # mistral3 claims a tied head by default, and transformers keeps one that is shipped apart.
        # The compiled step builds its model from the config, so that has to tell the truth.
        head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
        model.config.tie_word_embeddings = head.weight is embeddings.weight
    return model, report


def _take_weights(model: torch.nn.Module, device: torch.device) -> None:
    """Copy them out of their mapped files, which could be overwritten under a running decoder."""
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.to(device, copy=True)


def _choose_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(device).partition(":")
    if kind == "cpu":
        return torch.device(kind)
    if kind != "cuda":
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    if (index or "0") not in map(str, range(torch.cuda.device_count())):
        raise ValueError(
            f"there is no device {device}: torch sees {torch.cuda.device_count()} GPUs"
        )
    return torch.device(kind, int(index) if index else torch.cuda.current_device())


def _choose_dtype(dtype: str | torch.dtype, device: torch.device) -> torch.dtype | str:
    if dtype == "auto":  # Most CPUs emulate half precision, slowly.
        return torch.float32 if device.type == "cpu" else "auto"
    if (name := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise ValueError(f"dtype must be auto, {', '.join(DTYPES)}, not {dtype!r}")
    return DTYPES[name]
