"""The backend whose tiers are in a sidecar."""

import logging
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import grpc

from radixkv.core.errors import Error, SidecarError
from radixkv.core.events import Explained, Listener, NullListener, ServedRequest
from radixkv.core.names import Names
from radixkv.core.namespace import MAX_KEY_BYTES, Prefix, Scope, salt_digest
from radixkv.core.outcome import Miss
from radixkv.core.pins import PinnedPrefix, Released, Removed, Retained
from radixkv.core.save_hints import NO_HINTS, SaveHints
from radixkv.core.stats import Stats
from radixkv.core.turns import NO_TURNS, Turns
from radixkv.sidecar import limits, protocol
from radixkv.sidecar.client.clears import ClearFollower
from radixkv.sidecar.client.connection import Connection, Reconnector
from radixkv.sidecar.client.control import ControlClient
from radixkv.sidecar.client.endpoint import DEFAULT_TIMEOUT_S, Endpoint
from radixkv.sidecar.generated import sidecar_pb2 as pb
from radixkv.store.backend import Depths
from radixkv.store.clears import Clear
from radixkv.store.store import Store
from radixkv.store.usage import TrafficCounter
from radixkv.tiers.lease import Copy, Lease
from radixkv.tiers.state.ledger import Extent
from radixkv.transfer.arena import Arena

_TOO_OLD = "it is from a release without page groups, so upgrade it"

logger = logging.getLogger(__name__)


def connect(
    address: str,
    *,
    token: str | None = None,
    tls_ca: str | os.PathLike[str] | None = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
) -> Store:
    """Return the store of the sidecar at `unix:PATH` or `HOST:PORT`, which need not be up yet.

    While it is out of reach, lookups and loads miss, saves are dropped, and other calls raise
    `SidecarError`. `token` and `tls_ca` default to RADIXKV_TOKEN and RADIXKV_TLS_CA.
    """
    return Store(SidecarBackend(Endpoint.parse(address, token, tls_ca, timeout_s)))


class SidecarBackend:
    """See `Backend`."""

    def __init__(self, endpoint: Endpoint, listener: Listener | None = None) -> None:
        self._endpoint, self._listener = endpoint, listener or NullListener()
        self._reconnector, self._control = Reconnector(endpoint), ControlClient(endpoint)
        self._clears = ClearFollower(self._reconnector)
        self.watch_clears, self.catalogue = self._clears.watch, self._reconnector.catalogue
        # Threads take turns here, rather than be refused by the sidecar.
        self._saves = threading.Semaphore(limits.MAX_SAVES_PER_CLIENT)
        self._loads = threading.Semaphore(
            limits.MAX_LEASES_PER_CLIENT - limits.MAX_SAVES_PER_CLIENT
        )
        if isinstance(listener, TrafficCounter):
            listener.use_names(self.catalogue)
            self.watch_clears(self._tell_listener)

    @property
    def max_block_bytes(self) -> int | None:
        with self._reconnector.use() as connection:
            return connection.hello.max_block_bytes if connection else None

    def page_lock(self, lock: Callable[[Arena], None]) -> None:
        self._reconnector.page_lock(lock)

    def match(self, prefixes: Sequence[Prefix], *, local: bool = False) -> list[Depths]:
        found: list[Depths] = []
        with self._reconnector.use() as connection:
            if _is_too_old(connection, prefixes):
                raise ConnectionError(_TOO_OLD)
            for request in _lookup_requests(prefixes):
                request.local = local
                replies = connection.call("Lookup", request).depths if connection else ()
                found += map(protocol.decode_depths, replies)
        return found + [Depths()] * (len(prefixes) - len(found))

    def exists(self, scope: Scope, keys: bytes) -> list[bool]:
        hashes = Prefix(scope, keys)
        with self._reconnector.use() as connection:
            if connection:
                return list(connection.call("Exists", protocol.encode_prefix(hashes)).stored)
        return [False] * hashes.stop

    def resolve(self, scope: Scope, rank: int, keys: bytes, parent: bytes) -> Prefix:
        hashes = Prefix(scope, keys)
        with self._reconnector.use() as connection:
            if connection:
                request = pb.ResolveRequest(
                    hashes=protocol.encode_prefix(hashes), rank=rank, parent=parent
                )
                reply = connection.call("Resolve", request)
                return Prefix(scope, reply.key, reply.start)
        return hashes

    def begin_load(self, prefix: Prefix, rank: int, prompt_tokens: int = 0) -> Lease:
        return SidecarLease(
            prefix, rank, False, self._reconnector, self._listener, self._loads, prompt_tokens
        )

    def begin_save(self, prefix: Prefix, rank: int, hints: SaveHints = NO_HINTS) -> Lease:
        return SidecarLease(
            prefix,
            rank,
            True,
            self._reconnector,
            self._listener,
            self._saves,
            hints=hints,
            clears_position=self._clears.position,
        )

    def report(self, request: ServedRequest) -> Miss:
        lost = max(request.keyed_tokens - request.outcome.hit.tokens, 0)
        without_sidecar = Counter(unavailable=lost, new=request.missed_tokens - lost)
        miss = Miss(dict(+without_sidecar))
        with self._reconnector.use() as connection:
            if connection:
                if connection.opened_at > request.outcome.looked_up_at:  # Its lookup met an outage.
                    outcome = replace(request.outcome, found_tokens=request.keyed_tokens)
                    request = replace(request, outcome=outcome)
                miss = protocol.decode_miss(
                    connection.call("Report", protocol.encode_request(request))
                )
        self._listener.note(Explained(request, miss))
        return miss

    def prefetch(self, prefix: Prefix) -> Depths:
        request = protocol.encode_prefix(prefix)
        return protocol.decode_depths(self._ready_control(prefix).call("Prefetch", request))

    def names(self) -> Names:
        return self._ready_control().names()

    def retain(
        self, prefix: Prefix, seconds: float, label: str | None = None, prompt_tokens: int = 0
    ) -> Retained:
        control = self._ready_control(prefix)
        return control.retain(prefix, seconds, label, prompt_tokens, self._clears.position)

    def release(self, prefix: Prefix) -> Released:
        return self._ready_control().release(prefix)

    def unpin(self, label: str, model: str | None = None, salt: bytes | None = None) -> Released:
        return self._ready_control().unpin(label, model, salt)

    def pins(self) -> list[PinnedPrefix]:
        return self._ready_control().pins()

    def forget(self, scope: Scope, tokens: bytes, turns: Turns = NO_TURNS) -> Removed:
        try:
            return self._ready_control().forget(scope, tokens, turns)
        finally:
            self._clears.note_own()

    def clear_named(
        self, model: str | None, salt: bytes | None, tenant: bytes | None = None
    ) -> Removed:
        try:
            return self._ready_control().clear_named(model, salt, tenant)
        finally:
            self._clears.note_own()

    def clear(self, model: bytes | None, salt: bytes | None) -> int:
        try:
            return self._ready_control().clear(model, salt)
        finally:
            self._clears.note_own(Clear(model, salt))

    def flush(self) -> None:
        self._ready_control().call("Flush", pb.FlushRequest())

    def stats(self, *, with_usage: bool = False) -> Stats:
        return self._ready_control().stats(with_usage=with_usage)

    def close(self) -> None:
        try:
            with self._reconnector.use() as connection:
                if connection and connection.is_alive():
                    self.flush()
        except Error as error:
            logger.warning("closing without a flush: %s", error)
        finally:
            self._clears.close()
            self._control.close()
            self._reconnector.close()

    def _ready_control(self, *prefixes: Prefix) -> ControlClient:
        """Once the sidecar has this client's names and ended loads, if it knows such prefixes."""
        with self._reconnector.use() as connection:
            if _is_too_old(connection, prefixes):
                raise SidecarError(self._endpoint.explain(ConnectionError(_TOO_OLD)))
            if connection:
                connection.settle()
                connection.send_names(self.catalogue)
        return self._control

    def _tell_listener(self, clear: Clear) -> None:
        """It keeps recent prompts only to show them, so it may as well drop the whole salt's."""
        cleared = clear.digests
        if clear.conversation:
            cleared = cleared._replace(salt=salt_digest(clear.salt))
        self._listener.note(cleared)


@dataclass(eq=False)
class SidecarLease(Lease):
    """A client's end of a lease. It only advances within `run`, which has the connection."""

    reconnector: Reconnector
    listener: Listener
    turns: threading.Semaphore
    prompt_tokens: int = 0
    clears_position: int | None = None
    _connection: Connection = field(init=False)
    _handle: pb.Lease = field(init=False)
    _has_loaded_all: bool = field(default=False, init=False)

    def run(self, copy: Copy, hurry: threading.Event | None = None) -> list[int]:
        """If the sidecar fails midway, the blocks that were copied until then still count."""
        if self.is_save:  # Commands find blocks by name, and only a named tenant has users.
            self.reconnector.send_names()
        with self.turns, self.reconnector.use() as connection:
            if connection:
                self._connection, self._handle = connection, pb.Lease(client=connection.client)
                super().run(copy, hurry)
        for event in self.events(self.copied):
            self.listener.note(event)
        return self.copied

    def advance(self, wait_s: float) -> Extent | None:
        wait_ms = int(wait_s * 1000)
        if self._handle.id:
            advance = pb.AdvanceRequest(
                lease=self._handle, wait_ms=wait_ms, without_stored=not self.is_save
            )
            # Only the unpinning is left. A load that counts as a request waits even for that, so
            # that the metrics have it once it returns.
            if self._has_loaded_all and not self.prompt_tokens:
                self._connection.post("Advance", advance)
                self.done = True
                return None
            reply = self._connection.call("Advance", advance, wait_s)
        else:
            begin = pb.BeginRequest(
                client=self._handle.client,
                prefix=protocol.encode_prefix(self.prefix),
                rank=self.rank,
                save=self.is_save,
                wait_ms=wait_ms,
                prompt_tokens=self.prompt_tokens,
                hints=self.hints._asdict(),
                clears_position=self.clears_position,
            )
            reply = self._connection.call("Begin", begin, wait_s)
        self._handle.id, self.done = reply.lease_id, reply.done
        self.stored = reply.stored if reply.done and self.is_save else None
        self.missing_from = protocol.optional(reply, "missing_from")
        if (extent := protocol.decode_extent(reply)) and not self.is_save:
            self._has_loaded_all = extent.start + len(extent.slots) == self.prefix.stop
        return extent

    def move(self, extent: Extent, copy: Copy) -> None:
        """Through the arena on one machine, and otherwise by Flight."""
        connection, slot_bytes = self._connection, self.prefix.scope.namespaces[0].slot_bytes
        if connection.mapped:
            copy(extent.start, extent.slots, connection.mapped.arena.bytes)
        elif flight := connection.flight:
            try:
                (flight.put if self.is_save else flight.get)(self._handle, extent, slot_bytes, copy)
            except ConnectionError:
                connection.broken = True
                raise

    def close(self) -> None:
        if self._handle.id and not (self.done or self._connection.broken):
            self.done = True
            try:
                self._connection.call("Release", self._handle)
            except grpc.RpcError:
                self._connection.broken = True  # Closing the connection frees the lease instead.


def _is_too_old(connection: Connection | None, prefixes: Sequence[Prefix]) -> bool:
    lacks_groups = connection is not None and not connection.hello.page_groups
    return lacks_groups and any(prefix.scope.identity.groups for prefix in prefixes)


def _lookup_requests(prefixes: Sequence[Prefix]) -> Iterator[pb.LookupRequest]:
    """As few requests as the limits allow."""
    request, size_bytes = pb.LookupRequest(), 0
    for prefix in prefixes:
        message = protocol.encode_prefix(prefix)
        message_bytes = len(prefix.key) + message.scope.ByteSize()
        is_too_large = size_bytes + message_bytes > MAX_KEY_BYTES
        if request.prefixes and (is_too_large or len(request.prefixes) == limits.MAX_LOOKUPS):
            yield request
            request, size_bytes = pb.LookupRequest(), 0
        request.prefixes.append(message)
        size_bytes += message_bytes
    if request.prefixes:
        yield request
