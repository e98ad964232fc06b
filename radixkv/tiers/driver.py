"""The backend that has the tiers in its own process. A sidecar serves one of these."""

import logging
import threading
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial

from radixkv.core.errors import DiskError
from radixkv.core.events import Cleared, Damaged, Listener, Request, Unheard
from radixkv.core.namespace import Prefix, Scope, model_digest, salt_digest
from radixkv.core.outcome import Miss
from radixkv.core.settings import StoreSettings
from radixkv.core.stats import Stats
from radixkv.tiers.backend import Copy, Depths
from radixkv.tiers.disk.tier import DiskTier
from radixkv.tiers.lease import LocalLease, copy_windows
from radixkv.tiers.machine import Machine
from radixkv.tiers.state import keys as hash_keys
from radixkv.tiers.state.ledger import DISK, HOST, Ledger
from radixkv.tiers.state.load import Load
from radixkv.tiers.state.retention import Retention
from radixkv.tiers.state.save import Save
from radixkv.tiers.witness import Witness
from radixkv.transfer.arena import Arena

logger = logging.getLogger(__name__)


class Driver:
    """See `Backend`. It lends out slots of the arena, and knows nothing of pages."""

    def __init__(
        self, settings: StoreSettings, listener: Listener | None = None, *, shared: bool = False
    ) -> None:
        self._listener = listener or Unheard()
        self.arena = Arena.allocate(settings.host_size, shared=shared)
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

    def page_lock(self, lock: Callable[[Arena], None]) -> None:
        lock(self.arena)

    def match(self, prefixes: Sequence[Prefix]) -> list[Depths]:
        found = []
        with self._machine.now() as ledger:
            for scope, key, _ in prefixes:
                depths = [ledger.tree.match(namespace, key) for namespace in scope.namespaces]
                found.append(Depths(min(depth[HOST] for depth in depths), min(map(max, depths))))
        return found

    def known(self, scope: Scope, keys: bytes) -> list[bool]:
        ranks = scope.namespaces
        with self._machine.now() as ledger:
            knows = ledger.tree.keys.knows
            return [all(knows(rank, key) for rank in ranks) for key in ranks[0].split(keys)]

    def resolve(self, scope: Scope, rank: int, keys: bytes, parent: bytes) -> Prefix:
        with self._machine.now() as ledger:
            return Prefix(
                scope, *hash_keys.resolve(ledger.tree, scope.namespaces[rank], keys, parent)
            )

    def begin_load(
        self, prefix: Prefix, rank: int, prompt_tokens: int, *, is_use: bool = True
    ) -> LocalLease:
        def ended(blocks: list[int]) -> None:
            if is_use:
                witness.loaded(blocks)
            if load.damaged_at is not None:
                self._listener.note(Damaged(Prefix(scope, prefix.head(found), load.damaged_at)))
            if prompt_tokens:
                witness.served(blocks, prompt_tokens, found)

        machine, (scope, key, start) = self._machine, prefix
        witness = Witness(self._listener, prefix, rank)
        with machine.now() as ledger:
            found = self._stored(prefix)
            if len(scope.namespaces) > 1 and not scope.hash_bytes:
                key = prefix.head(found)
            use_disk = not machine.reads_are_stuck()
            load = Load(
                ledger, scope.namespaces[rank], key, start, use_disk=use_disk, is_use=is_use
            )
            return LocalLease(machine, load, partial(self._stored, prefix), ended)

    def begin_save(self, prefix: Prefix, rank: int) -> LocalLease:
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
            return LocalLease(machine, save, partial(self._stored, prefix), witness.saved)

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
        machine, doomed = self._machine, cleared.covers
        with machine.now() as ledger:
            for lease in machine.leases:
                if doomed(lease.namespace):
                    lease.revoke()
            if machine.writes is not None:
                machine.writes.revoke(doomed)
            self._retention.forget(doomed)
            blocks = ledger.clear(doomed)
            self._listener.note(cleared)
            machine.changed.notify_all()
        self.flush()
        return blocks

    def flush(self) -> None:
        self._machine.flush()

    def stats(self) -> Stats:
        with self._machine.now() as ledger:
            problem = self._machine.disk_problem()
            host, disk = map(copy, ledger.tiers)
            return Stats(host, disk, sum(map(len, ledger.tree.pins)), copy(ledger.faults), problem)

    def close(self) -> None:
        try:
            self.flush()
        except DiskError as error:
            logger.warning("closing with blocks unwritten: %s", error)
        finally:
            self._machine.close()

    def _stored(self, prefix: Prefix) -> int:
        return self.match([prefix])[0].stored


def _share(prefix: Prefix, size_bytes: int) -> bytes:
    """The head that fits for all ranks. One that took more would only evict the others' slices."""
    ranks = prefix.scope.namespaces
    return prefix.head(size_bytes // (ranks[0].slot_bytes * len(ranks)))
