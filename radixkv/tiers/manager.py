"""Runs the state machine of `state/`: it adds the store's one lock, a clock, and the I/O."""

import logging
import os
import threading
import time
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, WeakSet

from radixkv.config.settings import StoreSettings
from radixkv.core.events import Cleared, Listener, OverQuota
from radixkv.core.namespace import Namespace
from radixkv.core.save_hints import SaveHints
from radixkv.core.stats import Stats
from radixkv.radix.holdings import Holding, holdings
from radixkv.radix.journal import Change
from radixkv.radix.resume_points import Path
from radixkv.tiers import deadlines
from radixkv.tiers.codecs import Cipher, Codec
from radixkv.tiers.disk.reader import Check, DiskReader
from radixkv.tiers.disk.tier import DiskTier
from radixkv.tiers.disk.writer import DiskWriter
from radixkv.tiers.forgetting import Dependents, Forgetting
from radixkv.tiers.lease import LocalLease
from radixkv.tiers.removals import Removals
from radixkv.tiers.state import keys
from radixkv.tiers.state.ledger import DISK, HOST, SHARED, Extent, Ledger
from radixkv.tiers.state.load import NOT_SHARED, Load, Read, SharedPart
from radixkv.tiers.state.retention import Retention
from radixkv.tiers.state.save import Save
from radixkv.tiers.state.usage import Usage
from radixkv.tiers.sweeper import Sweeper
from radixkv.tiers.upload_feed import UploadFeed
from radixkv.transfer.arena import Arena
from radixkv.transfer.workers import Workers

if TYPE_CHECKING:
    from radixkv.tiers.shared.tier import SharedTier

SHARED_READERS = max(2, min(8, os.cpu_count() or 1))
"""Each keeps a core busy, unlike a disk's. On two cores, eight were a quarter slower."""

logger = logging.getLogger(__name__)


class TierManager:
    """Owns the host, disk and shared tiers. Only its own threads share its lock and ledger.

    Each public method takes the lock itself, so any thread may call it. The lock is never held
    across I/O, a copy or a wait. A failing tier is counted in `stats` and ends a lease early:
    only the constructor, `flush`, `clear` and `forget` raise, with `DiskError`.
    """

    def __init__(self, settings: StoreSettings, listener: Listener, *, mappable: bool) -> None:
        """With `mappable`, other processes can map the arena."""
        self._lock, self._listener = threading.Condition(), listener
        self._disk: DiskTier | None = None
        self._reader: DiskReader | None = None
        self._writer: DiskWriter | None = None
        self.shared: SharedTier | None = None
        """It lies outside the ledger, so its lookups need no lock."""
        self.cipher = cipher = Cipher.from_file(settings.key_file) if settings.key_file else None
        self.folders = tuple(settings.disk_path or ())
        """Those of the drives, which are locked for this store until it is closed."""
        with ExitStack() as opened:
            self.arena = Arena.allocate(settings.host_size, mappable=mappable)
            opened.callback(self.arena.close)
            if settings.disk_path:
                codec = Codec(compresses=settings.disk_compression, cipher=cipher)
                self._disk = DiskTier(settings.disk_path, settings.disk_size, codec)
                opened.callback(self._disk.close)
            disk_bytes = self._disk.drive_bytes if self._disk else 0
            self._ledger = ledger = Ledger(settings.host_size, disk_bytes, settings)
            ledger.on_over_quota = lambda *lost: listener.note(OverQuota(*lost))
            if settings.shared:
                from radixkv.tiers.shared import tier  # It imports pyarrow, which is slow.

                self.shared = tier.SharedTier(settings.shared, settings, ledger.faults, cipher)
                opened.callback(self.shared.close)
            if self._disk:
                self._reader = DiskReader(self._disk, ledger, self._lock, self.arena.bytes)
                opened.callback(self._reader.close)
                self._writer = DiskWriter(
                    self._disk, ledger, self._lock, self.arena.bytes, listener
                )
                self._writer.start()
            opened.pop_all()
        self.allowances = ledger.allowance(HOST), ledger.allowance(DISK)
        """The most that one salt may have in each tier, in bytes."""
        self._retention = Retention(ledger)
        self.uploads = (
            UploadFeed(self.shared, ledger, self._lock, listener) if self.shared else None
        )
        self._writes = self._writer.queue if self._writer else None
        self._sweeper = Sweeper(ledger, self._writes, self._lock)
        self._states: WeakSet[Load | Save] = WeakSet()
        """Of closed leases too, for as long as a read may yet complete into them."""
        self.removals = Removals(
            ledger,
            self._lock,
            listener,
            states=self._states,
            sweeper=self._sweeper,
            writer=self._writer,
            uploads=self.uploads,
        )
        self._checks = WeakKeyDictionary[Save, Check]()
        """What a save waits for, before it trusts blocks that the disk has from an earlier run."""
        self._fetches: set[Read] = set()
        self._fetchers = Workers(SHARED_READERS if self.shared else 0, "fetcher")
        self._holders_at_timeout: object = None

    # Lookups and control calls

    @property
    def erasures(self) -> int:
        """How many clears and forgets there have been. It needs no lock."""
        return self.removals.begun

    def match(self, prefixes: Sequence[tuple[Namespace, bytes]]) -> list[list[int]]:
        """For each key, how many leading blocks RAM and the disk hold. It pins nothing."""
        with self._locked_ledger() as ledger:
            return [ledger.tree.match(namespace, key) for namespace, key in prefixes]

    def missing(self, ranks: Sequence[Namespace], hashes: Sequence[bytes]) -> list[list[bytes]]:
        """For each rank, the block hashes that neither RAM nor the disk has."""
        with self._locked_ledger() as ledger:
            return [keys.missing(ledger.tree, rank, hashes) for rank in ranks]

    def note_slices(self, namespaces: Sequence[Namespace]) -> None:
        with self._locked_ledger() as ledger:
            ledger.policy.note_slices(namespaces)

    def note_resume_point(self, kv: Sequence[Path], sparse: Sequence[Path]) -> None:
        with self._locked_ledger() as ledger:
            ledger.policy.note_resume_point(kv, sparse)

    def resolve(self, namespace: Namespace, hashes: bytes, parent: bytes) -> tuple[bytes, int]:
        with self._locked_ledger() as ledger:
            return keys.resolve(ledger.tree, namespace, hashes, parent)

    def now_ns(self) -> int:
        """The time by which uses are stamped. It never goes back."""
        with self._locked_ledger() as ledger:
            return ledger.tree.clock

    def hold(self, owner: Hashable, paths: Iterable[Path], until_ns: int) -> None:
        """See `Retention`."""
        with self._locked_ledger():
            self._retention.hold(owner, paths, until_ns)

    def end_hold(self, owner: Hashable, *, goes_first: bool) -> None:
        with self._locked_ledger():
            self._retention.end(owner, goes_first=goes_first)

    def stats(self) -> Stats:
        with self._locked_ledger() as ledger:
            disk_problem = self._disk_problem()  # First, since noticing one releases pins.
            shared_problem = self.uploads.problem if self.uploads else None
            host, disk = map(copy, ledger.tiers)
            pins = sum(map(len, ledger.tree.pins))
            return Stats(host, disk, pins, copy(ledger.faults), disk_problem, shared_problem)

    def usage(self, limit: int) -> Usage:
        """The bytes of the `limit` largest models, and of as many salts."""
        with self._locked_ledger() as ledger:
            host, disk = ledger.tiers
            return ledger.usage.report(limit, (host.used_bytes, disk.used_bytes))

    def holdings(self) -> Iterator[Holding]:
        """Only `read_journal` may advance it, since that takes the lock."""
        return holdings(self._ledger.tree)

    def read_journal(self, listing: Iterable[Holding]) -> tuple[list[Change] | None, list[Holding]]:
        """The changes since the last call, and a slice of `holdings` as they stand after those."""
        with self._locked_ledger() as ledger:
            return ledger.tree.journal.read(), list(listing)

    def clear(self, cleared: Cleared) -> int:
        """Remove namespaces, with all that is on its way in, and return how many blocks went.

        They stop hitting at once. Other calls go on while their slots are freed and scrubbed.
        """
        return self.removals.clear(cleared)

    def forget(
        self,
        namespaces: Sequence[Namespace],
        key: bytes,
        keep_blocks: int = 0,
        dependents: Dependents | None = None,
    ) -> Forgetting:
        """Like `clear`, for a conversation and all that continues it, back to its last fork.

        `namespaces` hold its slices, and `key` may end inside a block. The first `keep_blocks`
        stay in any case. The drives are scrubbed even if no tier has it, since one may have had.
        """
        return self.removals.forget(namespaces, key, keep_blocks, dependents)

    def flush(self, *, is_closing: bool = False) -> None:
        if self._writer and (self._writer.needs_flush or not is_closing):
            self._writer.flush()
        if self.uploads:
            self.uploads.flush()

    def close(self) -> None:
        """Free all that no stuck call is still using. It does not flush."""
        reader, writer, disk_is_idle = self._reader, self._writer, True
        with self._lock:
            self._sweeper.stop()
            if reader and writer:
                writer.stop()
                disk_is_idle = self._lock.wait_for(
                    lambda: reader.is_idle and writer.is_idle, deadlines.STALL_S
                )
                reader.close()
            has_fetched = self._lock.wait_for(lambda: not self._fetches, deadlines.STALL_S)
        self._fetchers.close()
        if self.shared:
            self.shared.close()
        if not disk_is_idle:
            # Closing descriptors under a stuck call would let it land in some other file.
            logger.warning("the disk is stuck, so it stays open until this process ends")
            return
        if self._disk and writer:
            writer.join()
            self._disk.close()
        if has_fetched:
            self.arena.close()

    # Leases

    def new_load(
        self,
        namespace: Namespace,
        key: bytes,
        start: int,
        *,
        counts_as_use: bool,
        shared: SharedPart = NOT_SHARED,
        earlier_clears: int = 0,
        ranks: Sequence[Namespace] = (),
    ) -> Load:
        """`earlier_clears` is `removals.ended` from before the shared tier was asked."""
        with self._locked_ledger() as ledger:
            is_clearing = any(covers(namespace) for covers in self.removals.unended)
            if is_clearing or earlier_clears != self.removals.ended:
                shared = NOT_SHARED  # It could bring back what is being cleared.
            load = Load(
                ledger,
                namespace,
                key,
                start,
                stuck_drives=self._reader.stuck_drives() if self._reader else (),
                counts_as_use=counts_as_use,
                shared=shared,
                ranks=ranks,
            )
            self._states.add(load)
            self.removals.revoke_if_forgetting(load)
            return load

    def new_save(
        self, ranks: Sequence[Namespace], rank: int, key: bytes, start: int, hints: SaveHints
    ) -> Save:
        with self._locked_ledger() as ledger:
            reader, writer, use_disk = self._reader, self._writer, True
            if reader and writer:
                writer.suspend_stuck_drives()
                use_disk = not (writer.queue.fault or reader.stuck_drives())
            save = Save(
                ledger,
                self._writes,
                ranks[rank],
                key,
                start,
                use_disk=use_disk,
                ranks=ranks,
                hints=hints,
            )
            self._states.add(save)
            self.removals.revoke_if_forgetting(save)
            if reader and use_disk and (check := reader.check(ranks[rank], key, start)):
                self._checks[save] = check
            return save

    def advance(self, lease: LocalLease, wait_s: float) -> Extent | None:
        """See `Lease.advance`. Every wait of a load or save, for room or for a read, is here."""
        with self._locked_ledger():
            began = time.monotonic()
            if lease.waiting_since is None:
                lease.waiting_since = began
            if not lease.is_retry:
                # Only a first try frees anything. Notifying on each would keep waiters spinning.
                self._lock.notify_all()
            while (extent := self._step(lease)) is None and not lease.state.done:
                now = time.monotonic()  # First: a drive turns stuck just as a save's time runs out.
                if self._writer and self._writer.suspend_stuck_drives():
                    continue
                deadline = self._deadline(lease.state, lease.waiting_since)
                if now >= deadline:
                    self._ledger.faults.timeouts += 1
                    is_pinned = any(self._ledger.tree.pins)
                    self._holders_at_timeout = self._holders() if is_pinned else None
                    break
                if now >= began + wait_s:
                    lease.is_retry = True
                    return None
                self._lock.wait(min(deadline, began + wait_s) - now)
            if extent is None:
                self.end(lease)
                return None
            lease.is_retry = False
            lease.lent[extent.tier] += len(extent.slots)
            # Copying blocks again is no progress: saves that evict each other's would never end.
            if (stop := extent.start + len(extent.slots)) > lease.deepest_lent:
                lease.deepest_lent, lease.waiting_since = stop, None
            return extent

    def end(self, lease: LocalLease) -> None:
        """See `Lease.close`."""
        state, prefix, faults = lease.state, lease.prefix, self._ledger.faults
        with self._lock:
            if lease.done:
                return
            if isinstance(state, Load):
                faults.dropped_loads += not state.done
            else:
                faults.dropped_saves += not (state.done or state.copied_all)
                if (stored := state.stored_blocks) < prefix.stop:
                    lease.missing_from = stored
            lease.done = True
            state.close()
            for event in lease.events(lease.lent):
                self._listener.note(event)
            if lease.missing_from is not None:  # After `Saved`, whose account it corrects.
                self._ledger.note_left_out(state.namespace, prefix.key, lease.missing_from)
            if self.uploads and isinstance(state, Save):
                self.uploads.add(
                    state.namespace, prefix, state.stored_blocks, is_new=any(lease.lent)
                )
            elif self.uploads and lease.lent[SHARED]:
                # The upload finds them there, and renews their time to live.
                self.uploads.add(
                    state.namespace, prefix, prefix.start + sum(lease.lent), is_new=False
                )
            self._lock.notify_all()

    def _step(self, lease: LocalLease) -> Extent | None:
        """Advance the lease's state once, and start the reads that it asks for."""
        state = lease.state
        if isinstance(state, Save):
            check = self._checks.get(state)
            return None if check and check.reads_left else state.advance()
        waited_s = time.monotonic() - (lease.waiting_since or 0)
        state.lends_at_once = waited_s >= deadlines.SLOW_READS_S
        extent = state.advance()
        while state.new_reads:
            read = state.new_reads.pop(0)
            if read.tier == DISK and self._reader:
                self._reader.start(state, read)
            else:
                self._fetches.add(read)
                self._fetchers.submit(partial(self._fetch, lease, state, read))
        return extent

    def _fetch(self, lease: LocalLease, load: Load, read: Read) -> None:
        good_blocks = 0
        try:
            if self.shared and lease.chain:
                good_blocks = self.shared.read(lease.chain, read, self.arena.bytes)
        finally:
            with self._lock:
                self._fetches.discard(read)
                load.complete(read, good_blocks)
                self._lock.notify_all()

    def _deadline(self, state: Load | Save, waiting_since: float) -> float:
        """A save waits for as long as the disk makes progress. A load does not."""
        if self._holders() == self._holders_at_timeout:
            return waiting_since  # They caused the last timeout, as a paused client can: fail now.
        reader, writer = self._reader, self._writer
        if isinstance(state, Save) and reader and writer and not writer.queue.fault:
            return max(waiting_since, writer.progressed_at, reader.checked_at) + deadlines.STALL_S
        return waiting_since + deadlines.STALL_S

    def _holders(self) -> object:
        """Who has the room that a lease may be waiting for."""
        return set().union(*self._ledger.tree.pins), self._ledger.tiers[HOST].reserved_bytes

    def _disk_problem(self) -> str | None:
        if not (self._disk and self._reader and self._writer):
            return None
        write_problem = self._writer.problem()
        stuck = f"a read has been stuck for over {deadlines.STALL_S:g} s"
        stuck_reads = [self._disk.naming(drive, stuck) for drive in self._reader.stuck_drives()]
        return "; ".join(stuck_reads) or write_problem

    @contextmanager
    def _locked_ledger(self) -> Iterator[Ledger]:
        """Take the lock, and bring the ledger up to the present."""
        with self._lock:
            self._ledger.tick(time.time_ns())
            self._sweeper.keep_up()
            yield self._ledger
