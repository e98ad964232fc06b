"""Write-through: which saved blocks go to the disk next. One write is in flight at a time."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from radixkv.core.namespace import Namespace
from radixkv.core.slots import Offsets
from radixkv.radix.node import Pin, Run, Slots
from radixkv.tiers.state.ledger import DISK, HOST, WINDOW_BLOCKS, Ledger
from radixkv.tiers.state.write_budget import WriteBudget

UNWRITTEN_SHARE = 0.5
"""How much of the host tier may be new blocks waiting for the disk."""

WRITE_BYTES = 16 << 20
MAX_QUEUED_BYTES = 32 << 20
"""Bounds the queue's own memory. A job counts as its key plus `JOB_BYTES`."""
JOB_BYTES = 1024


@dataclass(eq=False)
class Job:
    """A prefix to bring to the disk: from the host tier, and past that from `staged`."""

    namespace: Namespace
    key: bytes
    unwritten_bytes: int
    pin: Pin | None = None
    staged: Run | None = None
    ranks: Sequence[Namespace] = ()
    ended: bool = False
    revoked: bool = False

    @property
    def stop(self) -> int:
        return self.namespace.blocks(self.key)


@dataclass(eq=False)
class Sync:
    """A move that makes all earlier writes durable."""

    ended: bool = False
    error: str | None = None


@dataclass(eq=False)
class Write:
    """A move from host slots into reserved disk slots. `key` ends with its last block."""

    namespace: Namespace
    key: bytes
    start: int
    parent_digest: bytes
    sources: Offsets
    targets: Offsets
    revoked: bool = False


class WriteQueue:
    """Evicting one unwritten block would orphan all after it, so jobs pin their prefixes.

    While the disk is at fault they do not, so that the host tier keeps serving. They stay in the
    queue, and whatever is still in RAM is written once the disk is back.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.fault: str | None = None
        self.in_flight: Write | Sync | None = None
        self._ledger = ledger
        self._budget = None
        if ledger.uses and (bytes_per_day := ledger.rules.disk_write_budget):
            self._budget = WriteBudget(bytes_per_day, ledger.tree, ledger.uses.model)
        self._queue: deque[Job | Sync] = deque()
        self._queued_bytes = 0
        self._unwritten_bytes = 0
        self._write_pins: list[Pin] = []
        self._source: Job | None = None
        """The job whose staged slots the write in flight is reading."""

    def room(self, namespace: Namespace) -> int:
        """How many more blocks may be saved before the disk has to catch up."""
        if self.fault:
            return WINDOW_BLOCKS
        if self._queued_bytes >= MAX_QUEUED_BYTES:
            return 0
        share = int(self._ledger.allowance(HOST) * UNWRITTEN_SHARE)
        blocks = (share - self._unwritten_bytes) // namespace.slot_bytes
        return max(blocks, 0 if self._unwritten_bytes else 1)

    def can_afford(
        self, namespace: Namespace, key: bytes, start: int, ranks: Sequence[Namespace]
    ) -> bool:
        return self._budget is None or self._budget.affordable(namespace, key, start, 1, ranks) > 0

    def add(
        self, namespace: Namespace, key: bytes, new_blocks: int, ranks: Sequence[Namespace]
    ) -> Job:
        """Queue a prefix that is in the host tier."""
        if self._queued_bytes >= MAX_QUEUED_BYTES and (self.fault or not new_blocks):
            self._ledger.faults.dropped_writes += 1
            return Job(namespace, key, 0, ended=True)
        if self.fault:
            return self._append(Job(namespace, key, 0, ranks=ranks))
        pin = self._ledger.tree.pin(namespace, key, HOST)
        return self._append(
            Job(namespace, key, new_blocks * namespace.slot_bytes, pin, ranks=ranks)
        )

    def add_staged(self, key: bytes, staged: Run, ranks: Sequence[Namespace]) -> Job:
        """Queue the last blocks of `key` from reserved slots, which now belong to the queue."""
        job = self._append(
            Job(staged.namespace, key, staged.size_bytes, staged=staged, ranks=ranks)
        )
        if self.fault:
            self._let_go(job)
        return job

    def add_sync(self) -> Sync:
        self._queue.append(sync := Sync())
        return sync

    def next_move(self) -> Write | Sync | None:
        """The move to make now, if any. Report its end to `complete` or `fail`."""
        while (self._queue or self.fault) and self.in_flight is None:
            job = self._queue[0] if self._queue else self.add_sync()  # To see if the disk is back.
            if isinstance(job, Sync):
                self.in_flight = job
            elif not self._start_write(job):
                self._queue.popleft()
                self._queued_bytes -= len(job.key) + JOB_BYTES
                self._let_go(job)
                job.ended = True
        return self.in_flight

    def complete(self, written: Slots | None = None) -> None:
        """The move in flight succeeded. A write gives the disk slots that it filled."""
        move, ledger = self.in_flight, self._ledger
        if isinstance(move, Write):
            assert written is not None
            run = Run(move.namespace, move.start, written)
            # If another save has won in the host since these were staged, its bytes must stand.
            in_host = ledger.tree.match(move.namespace, move.key)[HOST]
            if move.revoked or (self._source and in_host > move.start):
                ledger.discard(DISK, run)
            else:
                ledger.commit(DISK, move.key, run)
        elif move is not None:
            self._queue.popleft()
            move.ended = True
        self._end_move()
        if isinstance(move, Write) or not self._queue:  # A full disk can still sync.
            self.fault = None

    def fail(self, reason: str) -> None:
        """The move in flight failed. It is tried again by the next `next_move`."""
        if isinstance(move := self.in_flight, Write):
            self._ledger.release(DISK, move.namespace, move.targets)
        self._ledger.faults.write_errors += 1
        self._end_move()
        self.suspend(reason)
        for sync in self._queue:
            if isinstance(sync, Sync):
                sync.ended, sync.error = True, reason
        self._queue = deque(job for job in self._queue if isinstance(job, Job))

    def suspend(self, reason: str) -> None:
        """Stop holding RAM for the disk, until a move succeeds."""
        self.fault = reason
        for job in self._queue:
            if isinstance(job, Job) and job is not self._source:
                self._let_go(job)

    def revoke(self, doomed: Callable[[Namespace], bool]) -> None:
        """Namespaces are being cleared: nothing saved in them so far may reach the tree."""
        for item in (*self._queue, self.in_flight):
            if isinstance(item, Job | Write) and doomed(item.namespace):
                item.revoked = True
                if isinstance(item, Job) and item is not self._source:
                    self._let_go(item)

    def _append(self, job: Job) -> Job:
        self._queue.append(job)
        self._queued_bytes += len(job.key) + JOB_BYTES
        self._unwritten_bytes += job.unwritten_bytes
        return job

    def _let_go(self, job: Job) -> None:
        self._unwritten_bytes -= job.unwritten_bytes
        job.unwritten_bytes = 0
        self._ledger.unpin(job.pin)
        if job.staged is not None and not job.ended:
            self._ledger.discard(HOST, job.staged)
            job.ended = True

    def _start_write(self, job: Job) -> bool:
        """Put the job's next blocks in flight. False if there is nothing more to do for it."""
        ledger, tree, namespace = self._ledger, self._ledger.tree, job.namespace
        in_host, start = tree.match(namespace, job.key)
        if start == job.stop or job.revoked:
            return False
        staged = None if job.ended or start < in_host else job.staged
        if staged is not None and start >= staged.start:
            sources = staged.slots[start - staged.start :]
        else:
            sources = tree.slots(namespace, job.key, HOST, start)
        if not len(sources) or not ledger.fits(DISK, namespace, start + 1):
            ledger.faults.dropped_writes += 1
            return False

        count = min(len(sources), max(1, WRITE_BYTES // namespace.slot_bytes), WINDOW_BLOCKS)
        if self._budget and not (
            count := self._budget.affordable(namespace, job.key, start, count, job.ranks)
        ):
            ledger.faults.unaffordable_writes += 1
            return False
        self._write_pins = [tree.pin(namespace, job.key, DISK)]
        targets = ledger.reserve(DISK, namespace, count)
        if not len(targets):
            self._end_move()
            # Loads have the rest pinned. Waiting for a paused one would hold up every later job.
            ledger.faults.dropped_writes += 1
            return False

        key = namespace.head(job.key, start + len(targets))
        if self._budget:
            self._budget.spend(namespace, key, start, job.ranks)
        if staged is None:
            self._write_pins.append(tree.pin(namespace, key, HOST))
        else:
            self._source = job
        parent = namespace.digest
        if start:
            parent = tree.slots(namespace, key, DISK, start - 1)["digest"].tobytes()
        self.in_flight = Write(namespace, key, start, parent, sources[: len(targets)], targets)
        return True

    def _end_move(self) -> None:
        for pin in self._write_pins:
            self._ledger.unpin(pin)
        self._write_pins, self._source, self.in_flight = [], None, None
