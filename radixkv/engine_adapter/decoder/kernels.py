"""Causal attention for the last tokens of one sequence.

Tensors are [KV head, group, token, width]. Keys and values have a group of one.
"""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

# What `scaled_dot_product_attention` runs on a CPU. Called directly, it also gives the log-sum-exp.
_cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


class CausalMask:
    """The queries are the last of the keys. The matrix is built only if a kernel needs it."""

    def __init__(self, queries: int, keys: int, window: int | None) -> None:
        self.queries, self.keys = queries, keys
        self.window = window if window and window < keys else None
        self._bias: Tensor | None = None

    def bias(self, like: Tensor) -> Tensor | None:
        if self._bias is None and (self.queries > 1 or self.window):
            keys = torch.arange(self.keys, device=like.device)
            age = keys[-self.queries :, None] - keys
            hidden = (age < 0) | (age >= (self.window or self.keys))
            self._bias = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return self._bias


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: CausalMask, scale: float, softcap: float | None
) -> Tensor:
    if softcap is not None:
        scores = torch.tanh(query @ key.mT * (scale / softcap)) * softcap
        if (bias := mask.bias(query)) is not None:
            scores += bias
        return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
    key, value = (part.expand(-1, query.shape[1], -1, -1) for part in (key, value))
    if mask.window is None and mask.queries == mask.keys:
        return scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)
    if mask.window is None and mask.queries > 1 and query.is_cpu:
        return _attend_in_two_parts(query, key, value, scale)
    return scaled_dot_product_attention(query, key, value, mask.bias(query), scale=scale)


def _attend_in_two_parts(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Attend to the earlier tokens and to the new ones apart, so that neither needs a mask."""
    heads, group, new, width = query.shape
    rows = query.reshape(heads, 1, group * new, width)
    old, old_lse = _cpu_attention(rows, key[:, :1, :-new], value[:, :1, :-new], scale=scale)
    own, own_lse = _cpu_attention(
        query, key[:, :, -new:], value[:, :, -new:], is_causal=True, scale=scale
    )
    share = torch.sigmoid(old_lse.reshape(own_lse.shape) - own_lse)[..., None]
    return torch.lerp(own.float(), old.reshape(own.shape).float(), share).to(query.dtype)
