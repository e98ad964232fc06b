"""Runs the state machine for real: one lock, a clock, and the disk's threads."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from weakref import WeakSet

from radixkv.core.errors import DiskError, describe
from radixkv.core.events import Listener, Moved
from radixkv.core.namespace import Namespace
from radixkv.tiers.disk.tier import DiskTier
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
READERS = 8
FETCHERS = max(2, min(READERS, os.cpu_count() or 1))
"""Unlike a disk read, a fetch keeps a core busy. On two cores, eight were a quarter slower."""

Fetch = Callable[[Read], int]
"""Reads from the shared tier, and returns how many leading blocks are good."""

logger = logging.getLogger(__name__)


class Machine:
    """Hold `changed` to use any of it, except `flush` and `close`."""

    def __init__(
        self, ledger: Ledger, arena: Arena, disk: DiskTier | None, listener: Listener
    ) -> None:
        self.changed = threading.Condition()
        self.ledger, self.arena = ledger, arena
        self.writes = WriteQueue(ledger) if disk else None
        self.leases: WeakSet[Load | Save] = WeakSet()
        """Closed ones too, for as long as a read may yet complete into them."""
        self._disk, self._listener = disk, listener
        self._reads: dict[Read, float] = {}
        """When each read in flight was started."""
        self._fetches: set[Read] = set()
        self._fetchers: Workers | None = None
        self._moved_at = time.monotonic()
        """When the writer last started or ended a move."""
        self._retry_at = 0.0
        self._holders_at_timeout: object = None
        self._closed = False
        if disk is not None:
            ledger.restore(disk.recovery.prefixes())
            ledger.faults.damaged_blocks += disk.recovery.useless_records
            if self.writes and (problem := disk.problem_at_start):
                logger.warning("serving from RAM until the disk recovers: %s", problem)
                self.writes.suspend(problem)
            self._readers = Workers(READERS, "reader")
            self._writer = threading.Thread(
                target=self._write_forever, args=(disk, self.writes), name="radixkv-writer"
            )
            self._writer.daemon = True
            self._writer.start()

    @contextmanager
    def now(self) -> Iterator[Ledger]:
        """Take the lock, and bring the ledger up to the present."""
        with self.changed:
            self.ledger.tick(time.time_ns())
            yield self.ledger

    def advance(self, state: Load | Save, fetch: Fetch | None) -> Window | None:
        window = state.advance()
        while isinstance(state, Load) and state.new_reads:
            read = state.new_reads.pop(0)
            if read.tier == DISK:
                self._reads[read] = time.monotonic()
                self._readers.submit(partial(self._read, state, read, self._read_disk))
            else:
                assert fetch is not None
                self._fetches.add(read)
                self._fetchers = self._fetchers or Workers(FETCHERS, "fetcher")
                self._fetchers.submit(partial(self._read, state, read, fetch))
        return window

    def deadline(self, state: Load | Save, waiting_since: float) -> float:
        """A save waits for as long as the disk makes progress. A load does not."""
        if self._holders() == self._holders_at_timeout:
            return waiting_since  # Those who outlasted the last wait, such as a paused client.
        if isinstance(state, Save) and not (self.writes and self.writes.fault):
            return max(waiting_since, self._moved_at) + STALL_S
        return waiting_since + STALL_S

    def time_out(self) -> None:
        self.ledger.faults.timeouts += 1
        self._holders_at_timeout = self._holders() if any(self.ledger.tree.pins) else None

    def reads_are_stuck(self) -> bool:
        return any(time.monotonic() - at >= STALL_S for at in self._reads.values())

    def suspend_stuck_writes(self) -> bool:
        """Return whether this freed the RAM that was being held for the disk."""
        writes = self.writes
        if not writes or not writes.in_flight or writes.fault:
            return False
        if time.monotonic() - self._moved_at < STALL_S:
            return False
        writes.suspend(f"a write has been stuck for over {STALL_S:g} s")
        logger.warning("serving from RAM alone: %s", writes.fault)
        self.changed.notify_all()
        return True

    def disk_problem(self) -> str | None:
        self.suspend_stuck_writes()
        if self.reads_are_stuck():
            return f"a read has been stuck for over {STALL_S:g} s"
        return self.writes.fault if self.writes else None

    def clear(self, doomed: Callable[[Namespace], bool]) -> int:
        """Remove namespaces, with all that is on its way in, and return how many blocks went."""
        for lease in self.leases:
            if doomed(lease.namespace):
                lease.revoke()
        if self.writes is not None:
            self.writes.revoke(doomed)
        self.changed.notify_all()
        return self.ledger.clear(doomed)

    def flush(self) -> None:
        if self.writes is None:
            return
        with self.changed:
            sync, asked_at = self.writes.add_sync(), time.monotonic()
            self._retry_at = 0.0
            self.changed.notify_all()
            while not sync.ended:
                left = max(asked_at, self._moved_at) + FLUSH_STALL_S - time.monotonic()
                if left <= 0:
                    self.ledger.faults.timeouts += 1
                    raise DiskError(f"cannot flush: the disk is stuck, for {FLUSH_STALL_S:g} s now")
                self.changed.wait(left)
        if sync.error:
            raise DiskError(f"cannot flush: {sync.error}")

    def close(self) -> None:
        with self.changed:
            self._closed = True
            self.changed.notify_all()
            idle = self.changed.wait_for(
                lambda: not (self._reads or (self.writes and self.writes.in_flight)), STALL_S
            )
            fetched = self.changed.wait_for(lambda: not self._fetches, STALL_S)
        if self._fetchers is not None:
            self._fetchers.close()
        if self._disk is not None:
            self._readers.close()
            if not idle:
                # Closing descriptors under a stuck call would let it land in some other file.
                logger.warning("the disk is stuck, so it stays open until this process ends")
                return
            self._writer.join()
            self._disk.close()
        if fetched:
            self.arena.close()

    def _holders(self) -> object:
        return set().union(*self.ledger.tree.pins), self.ledger.tiers[HOST].reserved_bytes

    def _read_disk(self, read: Read) -> int:
        assert self._disk is not None
        return self._disk.read(read, self.arena.bytes)

    def _read(self, load: Load, read: Read, fill: Fetch) -> None:
        good_blocks = 0
        try:
            good_blocks = fill(read)
        finally:
            with self.changed:
                self._reads.pop(read, None)
                self._fetches.discard(read)
                load.complete(read, good_blocks)
                self.changed.notify_all()

    def _write_forever(self, disk: DiskTier, writes: WriteQueue) -> None:
        while move := self._next_move(writes):
            with self.changed:
                stale, self.ledger.stale_records = self.ledger.stale_records, []
            written = problem = None
            try:
                disk.forget(stale)
                if isinstance(move, Write):
                    began, written = time.monotonic(), disk.write(move, self.arena.bytes)
                    moved = {"disk": len(written) * move.namespace.block_bytes}
                    self._listener.note(Moved("write", moved, time.monotonic() - began))
                else:
                    disk.sync()
            except Exception as error:
                problem = describe(error)
            with self.changed:
                self._moved_at = time.monotonic()
                if problem is None:
                    writes.complete(written)
                else:
                    if not writes.fault:
                        logger.warning("serving from RAM until the disk recovers: %s", problem)
                    writes.fail(problem)
                    self._retry_at = self._moved_at + RETRY_S
                self.changed.notify_all()

    def _next_move(self, writes: WriteQueue) -> Write | Sync | None:
        with self.changed:
            while not self._closed:
                pause = self._retry_at - time.monotonic()
                move = writes.next_move() if pause <= 0 else None
                self.changed.notify_all()
                if move is not None:
                    self._moved_at = time.monotonic()
                    self.changed.wait_for(lambda: not self._reads, READS_FIRST_S)
                    return move
                self.changed.wait(pause if pause > 0 else None)
        return None
