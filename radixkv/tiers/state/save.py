"""One save's lease: reserve, copy, commit, an extent at a time."""

from collections.abc import Sequence

import numpy as np

from radixkv.core.namespace import Namespace
from radixkv.core.save_hints import NO_HINTS, SaveHints
from radixkv.core.slots import Offsets
from radixkv.radix.node import Pin, Run
from radixkv.tiers.state.admission import admit
from radixkv.tiers.state.disk_writes import DiskWriteQueue
from radixkv.tiers.state.ledger import DISK, HOST, MAX_EVICTIONS, Extent, Ledger
from radixkv.tiers.state.write_behind import Job


class Save:
    """Call `advance` until `done`, and `close` in any case.

    Only blocks that no tier has are copied. Those that cannot extend the host's part of the
    prefix, because it is full or the blocks before them are on disk alone, are staged: they pass
    through host slots to the disk. A save never waits while it holds a pin.

    Without `use_disk`, what the disk has does not count, so RAM can serve it while the disk cannot.
    """

    def __init__(
        self,
        ledger: Ledger,
        writes: DiskWriteQueue | None,
        namespace: Namespace,
        key: bytes,
        start: int,
        *,
        use_disk: bool = True,
        ranks: Sequence[Namespace] = (),
        hints: SaveHints = NO_HINTS,
    ) -> None:
        self.done = not ledger.fits(HOST, namespace, 1)
        self.declined_from: int | None = None
        """The depth from which the policy would not admit the blocks, if it had the choice."""
        self._may_decline = hints.may_decline
        self._ledger, self._writes = ledger, writes
        self.namespace, self.key, self._start = namespace, key, start
        self._use_disk, self._ranks = use_disk, ranks
        ledger.policy.note_slices(ranks)
        self._marks = ledger.policy.note_use(
            namespace, key, start, is_load=False, hints=hints, ranks=ranks
        )
        self._extent: Run | None = None
        self._pin: Pin | None = None
        """Set if the extent will stay in RAM. None if it is only staged for the disk."""
        self._last_job: Job | None = None

    def advance(self) -> Extent | None:
        """Commit the last extent and return the next. None means wait, unless `done` is set."""
        if self.done:
            return None
        self._commit()
        self._ledger.tree.touch(self.namespace, self.key, marks=self._marks)
        in_host, on_disk = self._depths()
        first = max(in_host, on_disk)
        job = self._last_job
        if job is not None and job.staged is not None:
            if job.ended and first < job.stop:
                self.done = True  # The disk did not take it, so what follows has no parent.
                return None
            first = max(first, job.stop)

        if first < self._start or first == self.namespace.blocks(self.key):
            if on_disk < in_host:
                self._write_again(in_host)
            # Staged blocks cannot be found until they are written.
            self.done = first == max(in_host, on_disk)
        elif count := self._admitted(range(first, first + self._room(first))):
            self._extent = self._reserve(first, count, in_host, on_disk)
        return Extent(first, self._extent.slots) if self._extent else None

    @property
    def copied_all(self) -> bool:
        """Whether stopping now would lose nothing, because only the disk is left to act."""
        job = self._last_job
        return job is not None and job.stop == self.namespace.blocks(self.key)

    @property
    def stored_blocks(self) -> int:
        return max(self._ledger.tree.match(self.namespace, self.key))

    def revoke(self) -> None:
        """Its prefix has been cleared or forgotten: commit nothing more."""
        self.done = True

    def close(self) -> None:
        """Give back an extent that was not committed. No copy may still be touching it."""
        self.done = True
        if self._extent is not None:
            self._ledger.discard(HOST, self._extent)
        self._forget_extent()

    def _depths(self) -> tuple[int, int]:
        in_host, on_disk = self._ledger.tree.match(self.namespace, self.key)
        return in_host, on_disk if self._use_disk else 0

    def _room(self, first: int) -> int:
        namespace = self.namespace
        count = min(namespace.blocks(self.key) - first, self._ledger.extent_blocks(namespace))
        return count if self._writes is None else min(count, self._writes.room(namespace))

    def _admitted(self, wanted: range) -> int:
        if not (self._may_decline and wanted):
            return len(wanted)
        writes = self._writes if self._use_disk else None
        count = admit(self._ledger, writes, self.namespace, self.key, wanted, self._marks)
        if not count:
            self.done, self.declined_from = True, wanted.start
        return count

    def _reserve(self, first: int, count: int, in_host: int, on_disk: int) -> Run | None:
        ledger, namespace = self._ledger, self.namespace
        if first == in_host and ledger.fits(HOST, namespace, first + 1):
            self._pin = ledger.tree.pin(namespace, self.key, HOST)
            if len(slots := self._reserve_in_host(range(first, first + count))):
                return Run(namespace, first, slots)
            self._forget_extent()
            if ledger.busy(HOST):
                return None

        can_stage = self._use_disk and ledger.fits(DISK, namespace, first + 1)
        if self._writes is None or self._writes.fault or not can_stage:
            self.done = True
        elif not self._writes.can_afford(namespace, self.key, first, self._ranks):
            ledger.faults.unaffordable_writes += 1
            self.done = True
        elif on_disk < in_host:
            # Staging takes its room from the host's tail, which must be safe on disk first.
            self._write_again(in_host)
            self.done = self._last_job is not None and self._last_job.ended
        elif len(slots := self._take(count)):
            return Run(namespace, first, slots)
        return None

    def _reserve_in_host(self, wanted: range) -> Offsets:
        ledger, namespace = self._ledger, self.namespace
        if len(ledger.slices.of(namespace)) == 1:
            return self._take(len(wanted))
        free = ledger.reserve(HOST, namespace, len(wanted), may_evict=False)
        if not (missing := len(wanted) - len(free)):
            return free
        with ledger.sparing(HOST, namespace, self.key) as pins:
            if pins:
                self._evict_for_all_ranks(wanted, pins)
            return np.append(free, self._take(missing))

    def _take(self, count: int) -> Offsets:
        """RAM that waits for the disk will soon be free, so no retained block goes meanwhile."""
        writes = self._writes
        is_writing = writes is not None and writes.held_bytes > 0 and not writes.fault
        return self._ledger.reserve(HOST, self.namespace, count, keeps_retained=is_writing)

    def _evict_for_all_ranks(self, wanted: range, pins: Sequence[Pin]) -> None:
        """An eviction shortens every rank's slice, so one for each rank would cost their square."""
        ledger, namespace = self._ledger, self.namespace
        lacking_blocks = sum(
            len(range(max(pin.node.stop if pin.node else 0, wanted.start), wanted.stop))
            for each, pin in zip(ledger.slices.of(namespace), pins, strict=True)
            if each in self._ranks
        )
        # Any of the slots that are reserved may be for these blocks already.
        needed_bytes = lacking_blocks * namespace.slot_bytes - ledger.tiers[HOST].reserved_bytes
        evictions = 0
        while evictions < MAX_EVICTIONS:
            free_bytes, limiting_salt = ledger.room(HOST, namespace.salt)
            if (lacking_bytes := needed_bytes - free_bytes) <= 0:
                break
            if not (runs := ledger.evict(HOST, lacking_bytes, limiting_salt, keeps_retained=True)):
                break
            evictions += len(runs)

    def _write_again(self, blocks: int) -> None:
        """Queue host blocks that the disk has lost or never took, unless this save already has."""
        job = self._last_job  # It stops short of any blocks that other saves have added since.
        if self._writes is not None and (job is None or job.stop < blocks):
            self._last_job = self._writes.add(self.namespace, self._head(blocks), 0, self._ranks)

    def _commit(self) -> None:
        extent, writes = self._extent, self._writes
        if extent is None:
            return
        key = self._head(extent.stop)
        if self._pin is None:
            assert writes is not None
            self._last_job = writes.add_staged(key, extent, self._ranks)
        elif self._depths()[DISK] > extent.start:
            self._ledger.discard(HOST, extent)  # A staged save won; its bytes must not change.
        else:
            self._ledger.commit(HOST, key, extent)
            if writes is not None:
                self._last_job = writes.add(self.namespace, key, len(extent.slots), self._ranks)
        self._forget_extent()

    def _forget_extent(self) -> None:
        self._ledger.unpin(self._pin)
        self._extent = self._pin = None

    def _head(self, blocks: int) -> bytes:
        return self.namespace.head(self.key, blocks)
