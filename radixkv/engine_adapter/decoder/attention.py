"""Paged attention for one packed step, behind transformers' cache and attention interfaces."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from radixkv.engine_adapter.decoder.kernels import CausalMask, attention

ATTENTION_NAME = "radixkv"


class Span(NamedTuple):
    """The positions of one sequence that a step computes, and that sequence's blocks."""

    start: int
    stop: int
    blocks: Sequence[int]


class _View(NamedTuple):
    """What a span attends to, in the layers that have a given window."""

    blocks: Tensor
    tokens: slice
    """Which of the tokens in `blocks`."""
    mask: CausalMask


class PagedStep(transformers.Cache):
    """Stands in for a model's cache during one forward pass over `spans`, packed end to end.

    `pool` is [layer, block, token, head, width].
    """

    def __init__(self, pool: Tensor, spans: Sequence[Span], *, latent: bool) -> None:
        super().__init__(layers=[])
        self._pool, self._spans, self._latent = pool, spans, latent
        self._block_tokens = size = pool.shape[2]
        places = [s.blocks[at // size] * size + at % size for s in spans for at in range(*s[:2])]
        self._places = torch.tensor(places, device=pool.device)
        self._views: dict[int | None, list[_View]] = {}
        longest = max(-(-span.stop // size) for span in spans)
        self._gathered = pool.new_empty((longest, *pool.shape[2:]))

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Put the new tokens' KV in the pool, which is where `attend` reads it."""
        entries = torch.cat((key_states, value_states), dim=-1)[0].transpose(0, 1)
        self._pool[layer_idx].flatten(0, 1).index_copy_(0, self._places, entries)
        # What is returned goes unused, and a latent model would expand all of it.
        return key_states[:, :, :1], value_states[:, :, :1]

    def attend(
        self, module: Any, query: Tensor, scale: float, window: int | None, softcap: float | None
    ) -> Tensor:
        """Take queries as [head, token, width], and return the outputs in the same form."""
        if not self._latent:
            return self._attend_spans(module.layer_idx, query, scale, window, softcap)
        # Fold the projection that would expand the latents into the queries and the outputs.
        up = module.kv_b_proj.weight.view(len(query), -1, module.kv_lora_rank)
        key_up, value_up = up.split((module.qk_nope_head_dim, module.v_head_dim), dim=1)
        plain, rotary = query.split((module.qk_nope_head_dim, module.qk_rope_head_dim), dim=-1)
        query = torch.cat((plain @ key_up, rotary), dim=-1)
        mixed = self._attend_spans(module.layer_idx, query, scale, window, softcap)
        return torch.matmul(mixed[..., : module.kv_lora_rank], value_up.mT)

    def _attend_spans(
        self, layer: int, query: Tensor, scale: float, window: int | None, softcap: float | None
    ) -> Tensor:
        if window not in self._views:
            self._views[window] = [self._view(span, window) for span in self._spans]
        kv_heads = self._pool.shape[3]
        grouped = query.unflatten(0, (kv_heads, -1))
        queries = grouped.split([span.stop - span.start for span in self._spans], dim=2)
        outputs = []
        for part, (blocks, tokens, mask) in zip(queries, self._views[window], strict=True):
            kv = torch.index_select(self._pool[layer], 0, blocks, out=self._gathered[: len(blocks)])
            kv = kv.flatten(0, 1)[tokens].transpose(0, 1)[:, None]
            key, value = (kv, kv) if self._latent else kv.chunk(2, dim=-1)
            outputs.append(attention(part, key, value, mask, scale, softcap))
        return torch.cat(outputs, dim=2).flatten(0, 1)

    def _view(self, span: Span, window: int | None) -> _View:
        size, device = self._block_tokens, self._pool.device
        first = max(span.start - window + 1, 0) if window else 0
        blocks = torch.tensor(span.blocks[first // size : -(-span.stop // size)], device=device)
        tokens = slice(first % size, first % size + span.stop - first)
        return _View(blocks, tokens, CausalMask(span.stop - span.start, span.stop - first, window))


def _paged_attention(
    module: torch.nn.Module,
    query: Tensor,
    *_key_value_and_mask: Tensor | None,
    paged_step: PagedStep,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    output = paged_step.attend(module, query[0], scaling, sliding_window, softcap)
    return output.transpose(0, 1)[None], None


transformers.AttentionInterface.register(ATTENTION_NAME, _paged_attention)
