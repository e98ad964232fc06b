"""Copies between pages on a GPU and slots in host memory, through a buffer on the GPU."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from radixkv.core.slots import Bytes, Offsets, Page, contiguous_runs, slot_rows, slot_size
from radixkv.transfer import staging
from radixkv.transfer.float8 import Float8Codec
from radixkv.transfer.segments import Segments
from radixkv.transfer.streams import CopyStream, Marker

if TYPE_CHECKING:
    from radixkv.transfer.float8_kernel import Float8Kernel
    from radixkv.transfer.kernel import PageKernel

logger = logging.getLogger(__name__)


class _Batch(NamedTuple):
    """A row of bytes for each block. Without a codec, the two are one."""

    stored: torch.Tensor
    exact: torch.Tensor


class DeviceCopier:
    """Lines blocks up as their slots hold them, so that a run of slots is one DMA."""

    def __init__(
        self, pages: Sequence[Page], stream: CopyStream, codec: Float8Codec | None = None
    ) -> None:
        self._pages, self._stream, self._codec = pages, stream, codec
        exact_bytes = pages[-1].span.stop
        self._block_bytes = codec.block_bytes if codec else exact_bytes
        self._slot_bytes = slot_size(self._block_bytes)
        # A codec converts on the GPU, so the buffer holds each block in both of its forms.
        self._buffered_bytes = self._slot_bytes + (slot_size(exact_bytes) if codec else 0)
        self._staging = staging.staging_on(stream.device)
        self._kernel: PageKernel | None = None
        self._float8_kernel: Float8Kernel | None = None
        if segments := Segments.of(pages):
            with stream.ordered(stream.mark()), self._or_fall_back():
                self._compile_kernels(segments)

    def copy(
        self, ids: Offsets, slots: Offsets, memory: Bytes, after: Marker, to_pages: bool
    ) -> None:
        """Half goes on each of two streams, so that one's DMA runs during the other's kernel."""
        step = max(1, staging.BUFFER_BYTES // self._buffered_bytes)
        if self._codec and not self._float8_kernel:
            step = min(step, self._codec.batch_blocks)
        lanes, size_bytes = 2 if len(ids) > step else 1, step * self._buffered_bytes
        # Nothing is waited for until all is queued.
        with self._staging.borrow(lanes, size_bytes) as buffers, ExitStack() as streams:
            shares = (np.array_split(each, len(buffers)) for each in (ids, slots))
            for lane, (buffer, some_ids, some_slots) in enumerate(
                zip(buffers, *shares, strict=True)
            ):
                streams.enter_context(self._stream.ordered(after, lane))
                self._queue(some_ids, some_slots, memory, self._divide(buffer, step), to_pages)

    def _compile_kernels(self, segments: Segments) -> None:
        """Now, so that no load waits for the compiler."""
        from radixkv.transfer import float8_kernel, kernel  # They alone need Triton.

        self._kernel = kernel.PageKernel(segments, self._stream.device)
        self._kernel.compile()
        if self._codec:
            self._float8_kernel = float8_kernel.Float8Kernel(self._codec)
            scratch = torch.zeros(
                self._buffered_bytes, dtype=torch.uint8, device=self._stream.device
            )
            stored, exact = self._divide(scratch, 1)
            self._float8_kernel.encode(exact, stored)
            self._float8_kernel.decode(stored, exact)

    def _divide(self, buffer: torch.Tensor, blocks: int) -> _Batch:
        stored = buffer[: blocks * self._slot_bytes].view(blocks, -1)
        return _Batch(stored, buffer[stored.numel() :].view(blocks, -1) if self._codec else stored)

    def _queue(
        self, ids: Offsets, slots: Offsets, memory: Bytes, buffer: _Batch, to_pages: bool
    ) -> None:
        # Once, and first: a copy from pageable memory may wait for all that is queued.
        index = torch.from_numpy(ids).to(self._stream.device, non_blocking=True)
        step = len(buffer.stored)
        if not to_pages:
            buffer.stored[:, self._block_bytes :] = 0  # Or the padding would carry stale memory.
        for at in range(0, len(ids), step):
            batch = slice(at, at + step)
            self._queue_batch(index[batch], slots[batch], memory, buffer, to_pages)

    def _queue_batch(
        self, ids: torch.Tensor, slots: Offsets, memory: Bytes, buffer: _Batch, to_pages: bool
    ) -> None:
        stored, exact = (rows[: len(slots)] for rows in buffer)
        if not to_pages:
            self._move(ids, exact, to_pages)
            self._convert(lambda codec: codec.encode(exact, stored))
        for run in contiguous_runs(slots, self._slot_bytes):
            rows = slot_rows(memory, slots[run], self._slot_bytes)
            if to_pages:
                self._stream.upload(stored[run], rows)
            else:
                self._stream.download(rows, stored[run])
        if to_pages:
            self._convert(lambda codec: codec.decode(stored, exact))
            self._move(ids, exact, to_pages)

    def _convert(self, by: "Callable[[Float8Codec | Float8Kernel], None]") -> None:
        if kernel := self._float8_kernel:
            with self._or_fall_back():
                by(kernel)
                return
        if self._codec:
            by(self._codec)

    def _move(self, ids: torch.Tensor, blocks: torch.Tensor, to_pages: bool) -> None:
        if kernel := self._kernel:
            with self._or_fall_back():
                kernel.move(ids, blocks, to_pages)
                return
        for page in self._pages:
            if to_pages:
                page.data[ids] = page.within(blocks)
            else:
                page.within(blocks)[:] = page.data[ids]

    @contextmanager
    def _or_fall_back(self) -> Iterator[None]:
        """Triton fails in many ways: it is absent, there is no C compiler, the GPU is too old."""
        try:
            yield
        except Exception as error:
            logger.warning("copying pages with torch, which is slower. Triton failed: %r", error)
            self._kernel = self._float8_kernel = None
