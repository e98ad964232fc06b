"""Where a block lies in the host arena or the slot file, and how it is aligned there."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radixkv.core.sizes import round_up

Offsets = NDArray[np.int64]
Bytes = NDArray[np.uint8]

SECTOR_BYTES = 4096
"""Direct I/O needs addresses, offsets and lengths that are multiples of this."""

ELEMENT_BYTES = 16
"""The alignment that suits every dtype."""

DISK_SLOT = np.dtype([("offset", "<i8"), ("checksum", "<u8"), ("digest", "V32")])
"""What the tree keeps of a block on disk. Of a block in the host arena it keeps the offset."""


def slot_size(block_bytes: int) -> int:
    """The room that a block takes: whole sectors, unless that would waste over a sixteenth."""
    sectors = round_up(block_bytes, SECTOR_BYTES)
    return sectors if sectors * 16 <= block_bytes * 17 else round_up(block_bytes, ELEMENT_BYTES)


def offsets_of(slots: NDArray[Any]) -> Offsets:
    return slots["offset"] if slots.dtype == DISK_SLOT else slots


def contiguous_runs(offsets: Offsets, step: int) -> list[slice]:
    """Cut `offsets` into the longest slices in which each is `step` after the one before."""
    if len(offsets) < 2:
        return [slice(0, 1)] * len(offsets)
    breaks = np.flatnonzero(offsets[1:] - offsets[:-1] != step) + 1
    return [slice(*ends) for ends in pairwise((0, *breaks.tolist(), len(offsets)))]
