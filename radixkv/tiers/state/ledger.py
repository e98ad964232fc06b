"""Who has each slot. A slot is free, reserved for a copy, or resident in the tree."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from radixkv.core.namespace import Namespace
from radixkv.core.slots import DISK_SLOT, Offsets
from radixkv.core.stats import Faults, TierStats
from radixkv.radix.eviction import LeastRecentlyUsed
from radixkv.radix.node import Pin, Run
from radixkv.radix.tree import PrefixTree, Tier
from radixkv.tiers.state.allocator import Allocator

HOST, DISK = 0, 1
TIER_NAMES = ("host", "disk")

WINDOW_BYTES = 64 << 20
WINDOW_BLOCKS = 1024


class Window(NamedTuple):
    """Host slots that a caller may copy to or from, until it asks for the next window."""

    start: int
    slots: Offsets
    tier: int = HOST
    """Where the blocks of a load came from."""


class Recovered(NamedTuple):
    """Blocks found on disk at start-up, with the key of the prefix that they end."""

    key: bytes
    run: Run
    saved_at_ns: int


class Ledger:
    def __init__(self, host_bytes: int, disk_bytes: int) -> None:
        self.tree = PrefixTree(
            [Tier(np.int64, LeastRecentlyUsed()), Tier(DISK_SLOT, LeastRecentlyUsed())]
        )
        self.allocators = (Allocator(host_bytes), Allocator(disk_bytes))
        self.tiers = (TierStats(host_bytes), TierStats(disk_bytes))
        self.faults = Faults()
        self.stale_records: list[Run] = []
        """Blocks that have left the disk. Their records go before the next write reuses a slot."""
        self._quarantine: list[tuple[list[Run], list[Pin]]] = []

    def restore(self, recovered: Iterable[Recovered]) -> None:
        """Take in the disk's blocks, parents first. Those written longest ago count as coldest."""
        starts, stops = [], []
        for key, run, saved_at_ns in recovered:
            self.tree.insert(key, DISK, run, used=saved_at_ns)
            self.tiers[DISK].used_bytes += run.size_bytes
            starts.append(run.slots["offset"].copy())
            stops.append(starts[-1] + run.namespace.slot_bytes)
        if starts:
            self.allocators[DISK].occupy(np.concatenate(starts), np.concatenate(stops))

    def fits(self, tier: int, namespace: Namespace, blocks: int) -> bool:
        return blocks * namespace.slot_bytes <= self.tiers[tier].capacity_bytes

    def busy(self, tier: int) -> bool:
        """Whether anything is held in `tier` that will be given back."""
        return bool(self.tree.pins[tier] or self.tiers[tier].reserved_bytes)

    def window_blocks(self, namespace: Namespace) -> int:
        """The most that one load or save reserves at a time, which leaves room for others."""
        size = min(WINDOW_BYTES, self.tiers[HOST].capacity_bytes // 4)
        return max(1, min(size // namespace.slot_bytes, WINDOW_BLOCKS))

    def reserve(self, tier: int, namespace: Namespace, count: int) -> Offsets:
        """Return `count` slots, evicting as needed, or fewer if the rest of the tier is pinned."""
        allocator, stats, size = self.allocators[tier], self.tiers[tier], namespace.slot_bytes
        slots = allocator.take(size, count)
        while len(slots) < count and (run := self.tree.evict(tier, (count - len(slots)) * size)):
            stats.evicted_blocks += len(run.slots)
            self._unlist(tier, run)
            self.release(tier, run.namespace, _offsets(tier, run))
            slots = np.append(slots, allocator.take(size, count - len(slots)))
        stats.used_bytes += len(slots) * size
        stats.reserved_bytes += len(slots) * size
        return slots

    def release(self, tier: int, namespace: Namespace, slots: Offsets) -> None:
        """Free reserved slots, which no copy may touch any more."""
        self.allocators[tier].give(slots, namespace.slot_bytes)
        self.tiers[tier].used_bytes -= len(slots) * namespace.slot_bytes
        self.tiers[tier].reserved_bytes -= len(slots) * namespace.slot_bytes

    def commit(self, tier: int, key: bytes, run: Run) -> None:
        """Make reserved slots resident. Any that the tree refuses are freed."""
        refused = self.tree.insert(key, tier, run)
        self.tiers[tier].stored_blocks += len(run.slots) - len(refused.slots)
        self.tiers[tier].reserved_bytes -= run.size_bytes - refused.size_bytes
        if len(refused.slots):
            self.discard(tier, refused)

    def discard(self, tier: int, run: Run) -> None:
        """Free reserved slots that were filled in vain."""
        if tier == DISK:
            self.stale_records.append(run)
        self.release(tier, run.namespace, _offsets(tier, run))

    def unpin(self, pin: Pin | None) -> None:
        self.tree.unpin(pin)
        if self._quarantine:
            self._end_quarantines()

    def drop_damaged(self, key: bytes, block: Run) -> None:
        """Remove a block that failed its check, with all that follows it, from the disk tier."""
        key = block.namespace.head(key, block.stop)
        present = self.tree.slots(block.namespace, key, DISK, block.start)
        if present.tobytes() != block.slots.tobytes():
            return  # Another load has found it already.
        self.faults.damaged_blocks += 1
        runs, pins = self.tree.drop(block.namespace, key, DISK)
        for run in runs:
            self._unlist(DISK, run)
        # Reads under those pins may still be touching the slots.
        self._quarantine.append((runs, pins))
        self._end_quarantines()

    def _unlist(self, tier: int, run: Run) -> None:
        """Account for slots that have left the tree and are not yet free."""
        self.tiers[tier].reserved_bytes += run.size_bytes
        if tier == DISK:
            self.stale_records.append(run)

    def _end_quarantines(self) -> None:
        waiting, self._quarantine = self._quarantine, []
        for runs, pins in waiting:
            if self.tree.pins[DISK].isdisjoint(pins):
                for run in runs:
                    self.release(DISK, run.namespace, _offsets(DISK, run))
            else:
                self._quarantine.append((runs, pins))


def _offsets(tier: int, run: Run) -> Offsets:
    return run.slots["offset"] if tier == DISK else run.slots
