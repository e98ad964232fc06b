"""Copies between slots and blocks that an engine keeps in a buffer each."""

from collections.abc import Sequence

import numpy as np

from radixkv.core.slots import Bytes, Offsets


class Buffers:
    """Stands in for `Pages`: block `i` is all of `buffers[i]`, which is in host memory."""

    description = "buffers"
    stream = None

    def __init__(self, buffers: Sequence[memoryview]) -> None:
        self._buffers = [np.frombuffer(buffer, np.uint8) for buffer in buffers]
        sizes = sorted({len(buffer) for buffer in self._buffers})
        if len(sizes) != 1 or not sizes[0]:
            raise ValueError(f"buffers must all have one size above zero, not {sizes} bytes")
        self.blocks, self.block_bytes = len(buffers), sizes[0]

    def mark(self) -> None:
        """Host memory has no work in flight to wait for."""

    def read(self, block_ids: Offsets, slots: Offsets, memory: Bytes, after: object) -> None:
        for block, slot in zip(block_ids, slots.tolist(), strict=True):
            memory[slot : slot + self.block_bytes] = self._buffers[block]

    def write(self, block_ids: Offsets, slots: Offsets, memory: Bytes, after: object) -> None:
        for block, slot in zip(block_ids, slots.tolist(), strict=True):
            self._buffers[block][:] = memory[slot : slot + self.block_bytes]
