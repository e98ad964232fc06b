"""Steps of static shapes, replayed as CUDA graphs.

A step is padded up to the next bucket of tokens. It may have several tokens of one sequence, so the
short rest of a prompt that hit is replayed too.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from radixkv.decoder.attention.spans import MIN_SAVED_READS, Span
from radixkv.decoder.step.forward import AttentionKernel, Forward, KernelStep
from radixkv.decoder.step.inputs import (
    TASK_FIELDS,
    Described,
    InputBuffer,
    Inputs,
    Paging,
    count_parts,
)

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
"""Larger steps keep a GPU busy for about as long as their launches take, and are not captured."""
NESTING = 4
"""A bucket has room for this many shared prefixes within one another."""

Capture = Callable[[Callable[[], object]], Callable[[], object]]
"""Records the device's work in a function, and returns a function that replays it."""


class _Bucket(NamedTuple):
    parts: int
    inputs: InputBuffer
    replay: Callable[[], object]


class GraphStep:
    """A step that fits no bucket runs on the kernels, uncaptured."""

    def __init__(
        self,
        uncaptured: KernelStep,
        forward: Forward,
        sizes: Sequence[int],
        vocabulary: int,
        capture: Capture,
    ) -> None:
        self._uncaptured, self._forward = uncaptured, forward
        self._logits = torch.empty((max(sizes), vocabulary), device=uncaptured.pool.device)
        # The largest first, so that the others reuse its memory.
        self._buckets = [self._capture(size, capture) for size in sorted(sizes, reverse=True)][::-1]

    def __call__(self, spans: Sequence[Span], token_ids: Sequence[int]) -> Tensor:
        inputs = self._uncaptured.describe(spans, token_ids)
        if (bucket := self._bucket_for(inputs)) is None:
            return self._uncaptured.run(inputs)
        bucket.inputs.fill(inputs)
        bucket.replay()
        return self._logits[: len(inputs.logit_tokens)]

    def without_replay(self, spans: Sequence[Span], token_ids: Sequence[int]) -> Tensor:
        """The work of a graph, padding and all, launched afresh to check the graph against."""
        step = self._uncaptured
        inputs = step.describe(spans, token_ids)
        bucket = self._bucket_for(inputs)
        assert bucket is not None
        buffer = InputBuffer(bucket.inputs.sizes, self._logits.device)
        buffer.fill(inputs)
        return self._forward(buffer.tensors, bucket.parts, step.pool)[: len(inputs.logit_tokens)]

    def _bucket_for(self, inputs: Described) -> _Bucket | None:
        parts = count_parts(inputs)
        return next((b for b in self._buckets if parts <= b.parts and b.inputs.fits(inputs)), None)

    def _capture(self, tokens: int, capture: Capture) -> _Bucket:
        pool, kernels = self._uncaptured.pool, self._uncaptured.kernels
        full, full_parts = _room(kernels.full, pool.full, tokens, None)
        window_tokens = kernels.shape.window and kernels.shape.window.window_tokens
        window, window_parts = _room(kernels.window, pool.window, tokens, window_tokens)
        states, parts = tokens if pool.conv else 0, max(full_parts, window_parts)
        sizes = Inputs(tokens, tokens, tokens, states, states, states, window, full)
        buffer, logits = InputBuffer(sizes, pool.device), self._logits[:tokens]
        buffer.fill(sizes.map(lambda _: ()))  # All padding, which leaves the pool as it is.
        replay = capture(lambda: logits.copy_(self._forward(buffer.tensors, parts, pool)))
        return _Bucket(parts, buffer, replay)


def _room(
    kernel: AttentionKernel | None, layers: list[Tensor], tokens: int, window: int | None
) -> tuple[Paging[int], int]:
    """Enough of a group's inputs, and of parts, for nearly any step of `tokens`."""
    if kernel is None:
        return Paging(0, 0, 0, 0), 0
    (group, task_rows, splits), (blocks, block_tokens) = kernel.tiling, layers[0].shape[:2]
    # Rounding can double the splits. Besides, each sequence and each prefix has its own tasks.
    tasks = 2 * splits + 2 * tokens + NESTING * (tokens * group // task_rows)
    parts = 2 * splits * min(tokens, task_rows // group + 1) + (NESTING + 1) * tokens
    # A prefix that is too short to be read once stands in the table of each of its sequences.
    tables = blocks + tokens * (MIN_SAVED_READS // block_tokens + 1)
    if window:
        tables = tokens * (window // block_tokens + 2)
    return Paging(tokens, tasks * TASK_FIELDS, tokens + 1, tables), parts


class CudaCapture:
    """Its graphs share their working memory, so only one may run at a time."""

    def __init__(self) -> None:
        self._stream, self._memory = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def __call__(self, work: Callable[[], object]) -> Callable[[], object]:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()  # Compiling a kernel or setting up cuBLAS cannot be captured.
        self._stream.synchronize()
        graph = torch.cuda.CUDAGraph()
        # Thread-local, since the store's threads may be copying or page-locking meanwhile.
        with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
            work()
        return graph.replay
