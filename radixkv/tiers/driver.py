"""The backend that has the tiers in its own process. A sidecar serves one of these."""

import logging
import threading
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from radixkv.core.errors import DiskError
from radixkv.core.events import Cleared, Damaged, Listener, Request, Unheard
from radixkv.core.namespace import Prefix, Scope, model_digest, salt_digest
from radixkv.core.outcome import Miss
from radixkv.core.settings import StoreSettings
from radixkv.core.stats import Stats
from radixkv.radix.journal import Change, Holding
from radixkv.tiers.backend import Copy, Depths
from radixkv.tiers.disk.tier import DiskTier
from radixkv.tiers.lease import LocalLease, copy_windows
from radixkv.tiers.machine import Machine
from radixkv.tiers.state import keys as hash_keys
from radixkv.tiers.state.ledger import DISK, HOST, SHARED, Ledger
from radixkv.tiers.state.load import NOT_SHARED, Load
from radixkv.tiers.state.retention import Retention
from radixkv.tiers.state.save import Save
from radixkv.tiers.witness import Witness
from radixkv.transfer.arena import Arena

if TYPE_CHECKING:
    from radixkv.tiers.shared.sharing import Sharing

logger = logging.getLogger(__name__)


class Driver:
    """See `Backend`. It lends out slots of the arena, and knows nothing of pages."""

    def __init__(
        self, settings: StoreSettings, listener: Listener | None = None, *, mappable: bool = False
    ) -> None:
        self._listener = listener or Unheard()
        self.arena = Arena.allocate(settings.host_size, shared=mappable)
        try:
            disk = DiskTier(settings.disk_path, settings.disk_size) if settings.disk_path else None
        except BaseException:
            self.arena.close()
            raise
        disk_bytes = disk.size_bytes if disk else 0
        ledger = Ledger(settings.host_size, disk_bytes, settings)
        self.max_block_bytes = ledger.allowance(HOST)
        self._machine = Machine(ledger, self.arena, disk, self._listener)
        self._retention = Retention(ledger)
        self._sharing: Sharing | None = None
        if settings.shared is not None:
            from radixkv.tiers.shared import sharing  # It imports pyarrow, which is slow.

            try:
                self._sharing = sharing.Sharing(settings, self._machine, self._lend, self._listener)
            except BaseException:
                self._machine.close()
                raise

    def page_lock(self, lock: Callable[[Arena], None]) -> None:
        lock(self.arena)

    def match(self, prefixes: Sequence[Prefix], *, local: bool = False) -> list[Depths]:
        ranks = [(namespace, key) for scope, key, _ in prefixes for namespace in scope.namespaces]
        with self._machine.now() as ledger:
            in_tiers = [ledger.tree.match(*rank) for rank in ranks]
        stored = with_shared = list(map(max, in_tiers))
        if self._sharing and not local:
            with_shared = self._sharing.depths(ranks, stored)
        by_rank = zip((depths[HOST] for depths in in_tiers), stored, with_shared, strict=True)
        return [
            Depths(*map(min, zip(*islice(by_rank, len(prefix.scope.namespaces)), strict=True)))
            for prefix in prefixes
        ]

    def known(self, scope: Scope, keys: bytes) -> list[bool]:
        hashes = list(scope.namespaces[0].split(keys))
        with self._machine.now() as ledger:
            knows = ledger.tree.keys.knows
            lacking = {rank: [h for h in hashes if not knows(rank, h)] for rank in scope.namespaces}
        if self._sharing:
            lacking = self._sharing.lacks(lacking)
        absent = set().union(*lacking.values())
        return [key not in absent for key in hashes]

    def resolve(self, scope: Scope, rank: int, keys: bytes, parent: bytes) -> Prefix:
        with self._machine.now() as ledger:
            return Prefix(
                scope, *hash_keys.resolve(ledger.tree, scope.namespaces[rank], keys, parent)
            )

    def begin_load(
        self,
        prefix: Prefix,
        rank: int,
        prompt_tokens: int,
        *,
        is_use: bool = True,
        local: bool = False,
    ) -> LocalLease:
        def ended(blocks: list[int]) -> None:
            if is_use:
                witness.loaded(blocks)
            if load.damaged_at is not None:
                self._listener.note(Damaged(Prefix(scope, prefix.head(found), load.damaged_at)))
            if prompt_tokens:
                witness.served(blocks, prompt_tokens, found)
            if sharing and blocks[SHARED]:  # Which renews their time to live.
                sharing.uploads.add(Prefix(scope, prefix.head(start + sum(blocks))), rank, False)

        machine, (scope, key, start) = self._machine, prefix
        witness, namespace = Witness(self._listener, prefix, rank), scope.namespaces[rank]
        sharing = None if local else self._sharing
        whole = len(scope.namespaces) > 1 and not (scope.hash_bytes or local)
        ranks = scope.namespaces if whole else (namespace,)  # A hit needs every rank's slice.
        with machine.now() as ledger:
            stored = {each: max(ledger.tree.match(each, key)) for each in ranks}
        offer = sharing.offer(prefix, namespace, stored) if sharing else None
        found, fetch = (offer.part.stop, offer.fetch) if offer else (min(stored.values()), None)
        key = prefix.head(found) if whole else key
        with machine.now() as ledger:
            shared = offer.part if sharing and offer and sharing.stands(offer) else NOT_SHARED
            use_disk = not machine.reads_are_stuck()
            load = Load(
                ledger, namespace, key, start, use_disk=use_disk, is_use=is_use, shared=shared
            )
            return LocalLease(machine, load, partial(self._stored, prefix), ended, fetch)

    def begin_save(self, prefix: Prefix, rank: int) -> LocalLease:
        def ended(blocks: list[int]) -> None:
            witness.saved(blocks)
            if self._sharing and (stored := max(machine.ledger.tree.match(namespace, key))):
                head = Prefix(prefix.scope, prefix.head(stored))
                self._sharing.uploads.add(head, rank, any(blocks))

        machine, namespace = self._machine, prefix.scope.namespaces[rank]
        witness = Witness(self._listener, prefix, rank)
        with machine.now() as ledger:
            key = _share(prefix, max(map(ledger.allowance, (HOST, DISK))))
            use_disk = machine.disk_problem() is None
            save = Save(
                ledger,
                machine.writes,
                namespace,
                key,
                prefix.start,
                use_disk=use_disk,
                ranks=prefix.scope.namespaces,
            )
            return LocalLease(machine, save, partial(self._stored, prefix), ended)

    def load(
        self,
        prefix: Prefix,
        rank: int,
        copy: Copy,
        hurry: threading.Event | None,
        prompt_tokens: int,
    ) -> list[int]:
        lease = self.begin_load(prefix, rank, prompt_tokens)
        return copy_windows(lease, self.arena.bytes, copy, hurry)

    def save(self, prefix: Prefix, rank: int, copy: Copy, hurry: threading.Event | None) -> int:
        copy_windows(self.begin_save(prefix, rank), self.arena.bytes, copy, hurry)
        return self._stored(prefix)

    def report(self, request: Request) -> Miss | None:
        return self._listener.explain(request)

    def prefetch(self, prefix: Prefix) -> Depths:
        fitting = Prefix(prefix.scope, _share(prefix, self.max_block_bytes))
        for rank in range(len(prefix.scope.namespaces)):
            lease = self.begin_load(fitting, rank, 0, is_use=False)
            copy_windows(lease, self.arena.bytes, lambda *_: None, None)
        return self.match([prefix])[0]

    def retain(self, prefix: Prefix, seconds: float) -> int:
        with self._machine.now():
            key = prefix.head(self._stored(prefix))
            return self._retention.add(prefix.scope.namespaces, key, seconds)

    def clear(self, model: bytes | None, salt: bytes | None) -> int:
        cleared = Cleared(
            None if model is None else model_digest(model),
            None if salt is None else salt_digest(salt),
        )
        with self._machine.now():
            if self._sharing:
                self._sharing.begin_clear(cleared)
            self._retention.forget(cleared.covers)
            blocks = self._machine.clear(cleared.covers)
            self._listener.note(cleared)
        try:
            if self._sharing:
                self._sharing.finish_clear(cleared)
        finally:
            self._machine.flush()
        return blocks

    def flush(self) -> None:
        self._machine.flush()
        if self._sharing:
            self._sharing.uploads.flush()

    def stats(self) -> Stats:
        with self._machine.now() as ledger:
            problem = self._machine.disk_problem()
            host, disk = map(copy, ledger.tiers)
            pins = sum(map(len, ledger.tree.pins))
            shared_problem = self._sharing.uploads.problem if self._sharing else None
            return Stats(host, disk, pins, copy(ledger.faults), problem, shared_problem)

    def read_journal(self, with_holdings: bool) -> tuple[list[Change] | None, list[Holding]]:
        with self._machine.now() as ledger:
            return ledger.tree.journal.read(ledger.tree.nodes(), with_holdings)

    def close(self) -> None:
        try:
            self.flush()
        except DiskError as error:
            logger.warning("closing with blocks unwritten: %s", error)
        finally:
            (self._sharing or self._machine).close()

    def _stored(self, prefix: Prefix) -> int:
        return self.match([prefix], local=True)[0].stored

    def _lend(self, prefix: Prefix, rank: int, copy: Copy) -> None:
        lease = self.begin_load(prefix, rank, 0, is_use=False, local=True)
        copy_windows(lease, self.arena.bytes, copy, None)


def _share(prefix: Prefix, size_bytes: int) -> bytes:
    """The head that fits for all ranks. One that took more would only evict the others' slices."""
    ranks = prefix.scope.namespaces
    return prefix.head(size_bytes // (ranks[0].slot_bytes * len(ranks)))
