"""Runs the state machine for real: one lock, the disk's threads, and a deadline on every wait."""

import logging
import threading
import time
from collections.abc import Generator, Sequence
from copy import copy
from functools import partial

from radixkv.core.errors import DiskError
from radixkv.core.namespace import Namespace
from radixkv.core.stats import Stats
from radixkv.tiers.disk.tier import DiskTier, describe
from radixkv.tiers.state import keys
from radixkv.tiers.state.ledger import DISK, HOST, Ledger, Window
from radixkv.tiers.state.load import Load, Read
from radixkv.tiers.state.save import Save
from radixkv.tiers.state.write_queue import Sync, Write, WriteQueue
from radixkv.transfer.arena import Arena
from radixkv.transfer.workers import Workers

STALL_S = 5.0
"""How long a load or save waits without progress."""
FLUSH_STALL_S = 30.0
"""The same for a flush, whose one fsync may have gigabytes of buffered writes behind it."""
RETRY_S = 1.0
READS_FIRST_S = 0.05
"""How long each write holds back for reads in flight."""
HURRY_POLL_S = 0.01
READERS = 8

logger = logging.getLogger(__name__)

Windows = Generator[Window, None, None]


class Driver:
    """Safe across threads. It lends out slots of the arena, and knows nothing of pages."""

    def __init__(self, arena: Arena, disk: DiskTier | None) -> None:
        self.arena = arena
        self._disk = disk
        self._changed = threading.Condition()
        self._ledger = Ledger(len(arena.bytes), disk.size_bytes if disk else 0)
        self.capacity_bytes = max(tier.capacity_bytes for tier in self._ledger.tiers)
        self._writes = WriteQueue(self._ledger) if disk else None
        self._reads: dict[Read, float] = {}
        """When each read in flight was started, oldest first."""
        self._moved_at = time.monotonic()
        """When the writer last started or ended a move."""
        self._retry_at = 0.0
        self._closed = False
        if disk is not None:
            self._ledger.restore(disk.recovery.prefixes())
            self._ledger.faults.damaged_blocks += len(disk.recovery.useless_keys)
            self._readers = Workers(READERS, "reader")
            self._writer = threading.Thread(
                target=self._write_forever,
                args=(disk, self._writes),
                name="radixkv-writer",
                daemon=True,
            )
            self._writer.start()

    def match(self, namespaces: Sequence[Namespace], key: bytes) -> tuple[int, int]:
        """How many leading blocks every one of `namespaces` has: in the host, and in any tier."""
        with self._changed:
            depths = [self._ledger.tree.match(namespace, key) for namespace in namespaces]
        return min(depth[HOST] for depth in depths), min(map(max, depths))

    def known(self, namespaces: Sequence[Namespace], block_keys: Sequence[bytes]) -> list[bool]:
        with self._changed:
            knows = self._ledger.tree.keys.knows
            return [all(knows(namespace, key) for namespace in namespaces) for key in block_keys]

    def resolve(
        self, namespace: Namespace, block_keys: Sequence[bytes], parent: bytes | None
    ) -> keys.Prefix:
        with self._changed:
            return keys.resolve(self._ledger.tree, namespace, block_keys, parent)

    def load(
        self, namespace: Namespace, key: bytes, start: int, hurry: threading.Event | None
    ) -> Windows:
        """Yield the stored blocks of `key` from `start` on. With `hurry` set, never wait."""
        with self._changed:
            use_disk = not self._reads_are_stuck()
        return self._windows(Load(self._ledger, namespace, key, start, use_disk=use_disk), hurry)

    def save(
        self, namespace: Namespace, key: bytes, start: int, hurry: threading.Event | None
    ) -> Windows:
        """Yield slots for the missing blocks of `key`. Asking for more commits the last ones."""
        return self._windows(Save(self._ledger, self._writes, namespace, key, start), hurry)

    def flush(self) -> None:
        if self._writes is None:
            return
        with self._changed:
            sync, asked_at = self._writes.add_sync(), time.monotonic()
            self._retry_at = 0.0
            self._changed.notify_all()
            while not sync.ended:
                left = max(asked_at, self._moved_at) + FLUSH_STALL_S - time.monotonic()
                if left <= 0:
                    self._ledger.faults.timeouts += 1
                    raise DiskError(
                        f"cannot flush: the disk has been stuck for {FLUSH_STALL_S:g} s"
                    )
                self._changed.wait(left)
        if sync.error:
            raise DiskError(f"cannot flush: {sync.error}")

    def stats(self) -> Stats:
        with self._changed:
            ledger = self._ledger
            self._suspend_stuck_writes()
            problem = self._writes.fault if self._writes else None
            if self._reads_are_stuck():
                problem = f"a read has been stuck for over {STALL_S:g} s"
            host, disk = (copy(ledger.tiers[tier]) for tier in (HOST, DISK))
            return Stats(host, disk, sum(map(len, ledger.tree.pins)), copy(ledger.faults), problem)

    def close(self) -> None:
        """Stop the threads and free the tiers. No lease may be open."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            idle = self._changed.wait_for(
                lambda: not (self._reads or (self._writes and self._writes.in_flight)), STALL_S
            )
        if self._disk is not None:
            self._readers.close()
            if not idle:
                # Closing descriptors under a stuck call would let it land in some other file.
                logger.warning("the disk is stuck, so it stays open until this process ends")
                return
            self._writer.join()
            self._disk.close()
        self.arena.close()

    def _windows(self, lease: Load | Save, hurry: threading.Event | None) -> Windows:
        try:
            while window := self._next_window(lease, hurry):
                yield window
        finally:
            with self._changed:
                lease.close()
                self._changed.notify_all()

    def _next_window(self, lease: Load | Save, hurry: threading.Event | None) -> Window | None:
        with self._changed:
            asked_at = time.monotonic()
            # Only the first try frees anything. Notifying on each would keep two waiters spinning.
            self._changed.notify_all()
            while (window := self._advance(lease)) is None and not lease.done:
                if self._suspend_stuck_writes():
                    continue
                # A save waits for as long as the disk makes progress. A load does not.
                since = max(asked_at, self._moved_at) if isinstance(lease, Save) else asked_at
                left = since + STALL_S - time.monotonic()
                if left <= 0 or (hurry and hurry.is_set()):
                    self._ledger.faults.timeouts += left <= 0
                    if isinstance(lease, Save) and not lease.copied_all:
                        self._ledger.faults.dropped_saves += 1
                    break
                self._changed.wait(min(left, HURRY_POLL_S) if hurry else left)
            return window

    def _advance(self, lease: Load | Save) -> Window | None:
        window = lease.advance()
        while isinstance(lease, Load) and lease.new_reads:
            read = lease.new_reads.pop(0)
            self._reads[read] = time.monotonic()
            self._readers.submit(partial(self._read, lease, read))
        return window

    def _read(self, load: Load, read: Read) -> None:
        assert self._disk is not None
        good_blocks = 0
        try:
            good_blocks = self._disk.read(read, self.arena.bytes)
        finally:
            with self._changed:
                del self._reads[read]
                load.complete(read, good_blocks)
                self._changed.notify_all()

    def _reads_are_stuck(self) -> bool:
        return any(time.monotonic() - at >= STALL_S for at in self._reads.values())

    def _suspend_stuck_writes(self) -> bool:
        """Return whether this freed the RAM that was being held for the disk."""
        writes = self._writes
        if not writes or not writes.in_flight or writes.fault:
            return False
        if time.monotonic() - self._moved_at < STALL_S:
            return False
        writes.suspend(f"a write has been stuck for over {STALL_S:g} s")
        logger.warning("serving from RAM alone: %s", writes.fault)
        self._changed.notify_all()
        return True

    def _write_forever(self, disk: DiskTier, writes: WriteQueue) -> None:
        while move := self._next_move(writes):
            with self._changed:
                stale, self._ledger.stale_records = self._ledger.stale_records, []
            written = problem = None
            try:
                disk.forget(stale)
                if isinstance(move, Write):
                    written = disk.write(move, self.arena.bytes)
                else:
                    disk.sync()
            except Exception as error:
                problem = describe(error)
            with self._changed:
                self._moved_at = time.monotonic()
                if problem is None:
                    writes.complete(written)
                else:
                    if not writes.fault:
                        logger.warning("serving from RAM until the disk recovers: %s", problem)
                    writes.fail(problem)
                    self._retry_at = self._moved_at + RETRY_S
                self._changed.notify_all()

    def _next_move(self, writes: WriteQueue) -> Write | Sync | None:
        with self._changed:
            while not self._closed:
                pause = self._retry_at - time.monotonic()
                move = writes.next_move() if pause <= 0 else None
                self._changed.notify_all()
                if move is not None:
                    self._moved_at = time.monotonic()
                    self._changed.wait_for(lambda: not self._reads, READS_FIRST_S)
                    return move
                self._changed.wait(pause if pause > 0 else None)
        return None
