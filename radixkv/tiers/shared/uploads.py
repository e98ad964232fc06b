"""Brings saved prefixes to the shared tier, in the background."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from radixkv.core.errors import DiskError
from radixkv.core.events import Listener, Moved
from radixkv.core.namespace import Namespace, Prefix
from radixkv.core.slots import Bytes, Offsets
from radixkv.radix.node import Pin
from radixkv.tiers.backend import Copy
from radixkv.tiers.machine import FLUSH_STALL_S, Machine
from radixkv.tiers.shared.breaker import Unavailable
from radixkv.tiers.shared.bucket import Refused
from radixkv.tiers.shared.names import Chain
from radixkv.tiers.shared.tier import SharedTier
from radixkv.tiers.state.ledger import HOST

PINNED_SHARE = 0.25
"""How much of the host tier may be kept until it is uploaded."""
MAX_QUEUED_BYTES = 32 << 20
JOB_BYTES = 1024
BATCH_BYTES = 64 << 20
OUTAGE_POLL_S = 0.1
MAX_FAILED_WRITES = 3
"""For one job. A block that is too large for a backend, or its network, looks like an outage."""

Lend = Callable[[Prefix, int, Copy], object]
"""Copies the blocks that one rank has on this machine, from the prefix's start on."""

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Job:
    prefix: Prefix
    rank: int
    pin: Pin | None = None
    pinned_bytes: int = 0
    revoked: bool = False
    failed_writes: int = 0

    @property
    def namespace(self) -> Namespace:
        return self.prefix.scope.namespaces[self.rank]


class Uploads:
    """Saves never wait for it. During an outage its jobs wait, without their pins."""

    def __init__(
        self, shared: SharedTier, machine: Machine, lend: Lend, listener: Listener
    ) -> None:
        self._shared, self._machine, self._lend, self._listener = shared, machine, lend, listener
        self._changed, self._faults = machine.changed, machine.ledger.faults
        self._jobs: deque[_Job] = deque()
        self._queued_bytes = self._pinned_bytes = 0
        self._moved_at = time.monotonic()
        self._refusal: str | None = None
        self._loss: str | None = None
        """Why an upload has been given up since the last flush."""
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="radixkv-uploads", daemon=True)
        self._thread.start()

    @property
    def problem(self) -> str | None:
        return self._shared.problem or self._refusal

    def add(self, prefix: Prefix, rank: int, is_new: bool) -> None:
        """Call with the machine's lock held."""
        if self._queued_bytes >= MAX_QUEUED_BYTES:
            self._faults.dropped_uploads += 1
            self._loss = "its queue was full"
            return
        job, ledger = _Job(prefix._replace(start=0), rank), self._machine.ledger
        size = prefix.stop * job.namespace.slot_bytes
        fits = self._pinned_bytes + size <= PINNED_SHARE * ledger.allowance(HOST)
        if is_new and fits and not self.problem:
            job.pin, job.pinned_bytes = ledger.tree.pin(job.namespace, prefix.key, HOST), size
        self._jobs.append(job)
        self._queued_bytes += len(prefix.key) + JOB_BYTES
        self._pinned_bytes += job.pinned_bytes
        self._changed.notify_all()

    def revoke(self, doomed: Callable[[Namespace], bool]) -> None:
        """Call with the machine's lock held. A `wait` then sees the last of those uploads out."""
        for job in self._jobs:
            job.revoked |= doomed(job.namespace)

    def wait(self) -> None:
        """Until the jobs so far have ended, or the backend is out of reach."""
        with self._changed:
            asked_at, last = time.monotonic(), self._jobs[-1] if self._jobs else None
            while last in self._jobs and not self._shared.problem:
                if time.monotonic() > max(asked_at, self._moved_at) + FLUSH_STALL_S:
                    raise DiskError(f"the shared tier is stuck, for {FLUSH_STALL_S:g} s now")
                self._changed.wait(OUTAGE_POLL_S)

    def flush(self) -> None:
        self.wait()
        with self._changed:
            loss, self._loss = self._loss, None
            if problem := (self._jobs and self._shared.problem) or loss:
                raise DiskError(f"cannot flush to the shared tier: {problem}")

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self.revoke(lambda _: True)
            self._changed.notify_all()
        self._thread.join(FLUSH_STALL_S)

    def _run(self) -> None:
        while job := self._next_job():
            try:
                self._upload(job)
            except Unavailable:
                continue
            except Exception as error:
                if self._refusal is None:
                    logger.warning("dropping writes to the shared tier: %s", error)
                self._refusal = str(error) if isinstance(error, Refused) else type(error).__name__
                self._loss = self._refusal
                self._faults.dropped_uploads += 1
            with self._changed:
                self._unpin(self._jobs.popleft())
                self._queued_bytes -= len(job.prefix.key) + JOB_BYTES
                self._moved_at = time.monotonic()

    def _next_job(self) -> _Job | None:
        with self._changed:
            while not self._closed:
                if self._jobs and not self._shared.problem:
                    return self._jobs[0]
                if self._pinned_bytes:
                    for job in self._jobs:
                        self._unpin(job)
                self._changed.wait(OUTAGE_POLL_S if self._jobs else None)
        return None

    def _unpin(self, job: _Job) -> None:
        self._machine.ledger.unpin(job.pin)
        self._pinned_bytes -= job.pinned_bytes
        job.pin, job.pinned_bytes = None, 0
        self._changed.notify_all()

    def _upload(self, job: _Job) -> None:
        if job.revoked:
            return
        chain = self._shared.chain(job.namespace, job.prefix.key)
        missing = deque(self._shared.refresh(chain))
        most = max(1, BATCH_BYTES // job.namespace.block_bytes)
        while missing and not job.revoked:
            batch = [missing.popleft()]
            while missing and missing[0].stop - batch[0].start <= most:
                batch.append(missing.popleft())
            if not self._write(job, chain, batch):
                self._faults.dropped_uploads += not job.revoked
                return

    def _write(self, job: _Job, chain: Chain, groups: list[range]) -> bool:
        """False if this machine has lost some. It copies them, so no pin waits on a network."""

        def copy(_: int, slots: Offsets, memory: Bytes) -> None:
            blocks.extend(memory[at : at + job.namespace.block_bytes].copy() for at in slots)

        blocks: list[Bytes] = []
        began, first, stop = time.monotonic(), groups[0].start, groups[-1].stop
        self._lend(Prefix(job.prefix.scope, job.prefix.head(stop), first), job.rank, copy)
        held = [range(group.start, min(group.stop, first + len(blocks))) for group in groups]
        if parts := [
            (each, blocks[each.start - first : each.stop - first]) for each in held if each
        ]:
            try:
                size_bytes = self._shared.write(chain, parts)
            except Unavailable as error:
                job.failed_writes += 1
                if job.failed_writes < MAX_FAILED_WRITES:
                    raise
                raise Refused(str(error)) from None
            self._refusal, self._moved_at = None, time.monotonic()
            self._listener.note(Moved("write", {"shared": size_bytes}, self._moved_at - began))
        return first + len(blocks) == stop
