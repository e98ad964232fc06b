"""Reads the prompts out of a call to `generate`, or says why the call cannot use the store."""

from dataclasses import dataclass
from typing import Any

import torch

from radixkv.engine_adapter.transformers.model import interference

# Lists, not rules: an argument or a mode that a later version adds may change the KV.
_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")
_HARMLESS_ARGUMENTS = (
    "attention_mask",
    "input_ids",
    "logits_processor",
    "negative_prompt_attention_mask",
    "negative_prompt_ids",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "streamer",
    "tokenizer",
)


class Bypass(Exception):
    """Its text is the reason."""


@dataclass(frozen=True)
class Batch:
    ids: torch.Tensor
    mask: torch.Tensor
    padding: list[int]
    """How many columns come before each prompt."""
    copies: int
    """transformers gives each prompt this many rows, for its beams or its several answers."""
    beams: bool

    @property
    def prompts(self) -> list[torch.Tensor]:
        return [row[padding:] for row, padding in zip(self.ids, self.padding, strict=True)]


def read_batch(
    model: Any, inputs: object, positional: tuple[object, ...], options: dict[str, Any]
) -> Batch:
    if positional:
        raise Bypass("arguments after the first are positional")
    config, arguments = model._prepare_generation_config(**{"generation_config": None} | options)
    if reason := _objection(config, arguments) or interference(model):
        raise Bypass(reason)
    given = [ids for ids in (inputs, arguments.get("input_ids")) if ids is not None]
    ids = given[0] if len(given) == 1 else None
    if not (isinstance(ids, torch.Tensor) and ids.ndim == 2 and ids.numel()):
        raise Bypass("the input is not one matrix of token ids")
    mask = arguments.get("attention_mask")
    if mask is None:
        mask = _implied_mask(ids, config)
    if not (isinstance(mask, torch.Tensor) and mask.shape == ids.shape):
        raise Bypass("attention_mask does not have the shape of the token ids")
    padding, columns = (mask == 0).sum(1), torch.arange(ids.shape[1], device=mask.device)
    if not (mask[:, -1].all() and (mask == (columns >= padding[:, None])).all()):
        raise Bypass("attention_mask hides more than padding on the left")
    copies = max(config.num_beams, config.num_return_sequences)
    return Batch(ids, mask, padding.tolist(), copies, beams=config.num_beams > 1)


def _objection(config: Any, arguments: dict[str, Any]) -> str | None:
    for name, value in arguments.items():
        if value is not None and name not in _HARMLESS_ARGUMENTS:
            return f"{name} is given"
    for name in ("cache_implementation", "prefill_chunk_size", "token_healing"):
        if getattr(config, name):
            return f"{name} is set"
    if not config.use_cache:
        return "use_cache is off"
    if (mode := config.get_generation_mode().value) not in _MODES:
        return f"the mode is {mode}"
    return None


def _implied_mask(ids: torch.Tensor, config: Any) -> torch.Tensor:
    """Without a mask, transformers hides the padding token, unless that also ends sequences."""
    ends = torch.as_tensor([] if config.eos_token_id is None else config.eos_token_id)
    if config.pad_token_id is None or config.pad_token_id in ends:
        return torch.ones_like(ids)
    hidden: torch.Tensor = ids == config.pad_token_id
    return (~hidden).long()
