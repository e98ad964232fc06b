"""The backend whose tiers are in a sidecar."""

import logging
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from radixkv.core.errors import Error
from radixkv.core.events import Explained, Listener, Request, Unheard
from radixkv.core.namespace import MAX_KEY_BYTES, Prefix, Scope
from radixkv.core.outcome import Miss
from radixkv.core.stats import Stats
from radixkv.sidecar import limits, wire
from radixkv.sidecar.client_lease import SidecarLease
from radixkv.sidecar.endpoint import DEFAULT_TIMEOUT_S, Endpoint
from radixkv.sidecar.generated import sidecar_pb2 as pb
from radixkv.sidecar.keeper import Keeper
from radixkv.tiers.backend import Copy, Depths
from radixkv.tiers.state.ledger import TIER_NAMES
from radixkv.tiers.store import Store
from radixkv.tiers.witness import Witness
from radixkv.transfer.arena import Arena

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
    return Store(Client(Endpoint.parse(address, token, tls_ca, timeout_s)))


class Client:
    """See `Backend`."""

    def __init__(self, endpoint: Endpoint, listener: Listener | None = None) -> None:
        self._endpoint, self._listener = endpoint, listener or Unheard()
        self._keeper = Keeper(endpoint)
        # Threads take turns here, rather than be refused by the sidecar.
        self._saves = threading.Semaphore(limits.MAX_SAVES_PER_CLIENT)
        self._loads = threading.Semaphore(
            limits.MAX_LEASES_PER_CLIENT - limits.MAX_SAVES_PER_CLIENT
        )

    @property
    def max_block_bytes(self) -> int | None:
        with self._keeper.use() as link:
            return link.max_block_bytes if link else None

    def page_lock(self, lock: Callable[[Arena], None]) -> None:
        self._keeper.page_lock(lock)

    def match(self, prefixes: Sequence[Prefix], *, local: bool = False) -> list[Depths]:
        found: list[Depths] = []
        with self._keeper.use() as link:
            for request in _lookup_requests(prefixes):
                request.local = local
                replies = link.call("Lookup", request).depths if link else ()
                found += [
                    Depths(depths.in_host, depths.stored, depths.with_shared) for depths in replies
                ]
        return found + [Depths()] * (len(prefixes) - len(found))

    def known(self, scope: Scope, keys: bytes) -> list[bool]:
        hashes = Prefix(scope, keys)
        with self._keeper.use() as link:
            if link:
                return list(link.call("Exists", wire.encode_prefix(hashes)).stored)
        return [False] * hashes.stop

    def resolve(self, scope: Scope, rank: int, keys: bytes, parent: bytes) -> Prefix:
        hashes = Prefix(scope, keys)
        with self._keeper.use() as link:
            if link:
                request = pb.ResolveRequest(
                    hashes=wire.encode_prefix(hashes), rank=rank, parent=parent
                )
                reply = link.call("Resolve", request)
                return Prefix(scope, reply.key, reply.start)
        return hashes

    def load(
        self,
        prefix: Prefix,
        rank: int,
        copy: Copy,
        hurry: threading.Event | None,
        prompt_tokens: int,
    ) -> list[int]:
        blocks, witness = [0] * len(TIER_NAMES), Witness(self._listener, prefix, rank)
        with self._loads, self._keeper.use() as link:
            if link:
                SidecarLease(link, prefix, rank, prompt_tokens, save=False).run(copy, hurry, blocks)
        witness.loaded(blocks)
        return blocks

    def save(self, prefix: Prefix, rank: int, copy: Copy, hurry: threading.Event | None) -> int:
        blocks, witness = [0] * len(TIER_NAMES), Witness(self._listener, prefix, rank)
        stored = None
        with self._saves, self._keeper.use() as link:
            if link:
                lease = SidecarLease(link, prefix, rank, save=True)
                lease.run(copy, hurry, blocks)
                stored = lease.stored
        witness.saved(blocks)
        return self.match([prefix], local=True)[0].stored if stored is None else stored

    def report(self, request: Request) -> Miss:
        lost = max(request.keyed_tokens - request.outcome.hit.tokens, 0)
        miss = Miss(dict(+Counter(unavailable=lost, new=request.missed_tokens - lost)))
        with self._keeper.use() as link:
            if link:
                if link.opened_at > request.outcome.looked_up_at:  # Its lookup met an outage.
                    outcome = replace(request.outcome, found_tokens=request.keyed_tokens)
                    request = replace(request, outcome=outcome)
                miss = wire.decode_miss(link.call("Report", wire.encode_request(request)))
        self._listener.note(Explained(request, miss))
        return miss

    def prefetch(self, prefix: Prefix) -> Depths:
        reply = self._endpoint.control("Prefetch", wire.encode_prefix(prefix))
        return Depths(reply.in_host, reply.stored, reply.with_shared)

    def retain(self, prefix: Prefix, seconds: float) -> int:
        request = pb.RetainRequest(prefix=wire.encode_prefix(prefix), seconds=seconds)
        return int(self._endpoint.control("Retain", request).blocks)

    def clear(self, model: bytes | None, salt: bytes | None) -> int:
        return self._endpoint.clear(model, salt)

    def flush(self) -> None:
        self._endpoint.control("Flush", pb.FlushRequest())

    def stats(self) -> Stats:
        return self._endpoint.stats()

    def close(self) -> None:
        try:
            with self._keeper.use() as link:
                if link and link.is_alive():
                    self.flush()
        except Error as error:
            logger.warning("closing without a flush: %s", error)
        finally:
            self._keeper.close()


def _lookup_requests(prefixes: Sequence[Prefix]) -> Iterator[pb.LookupRequest]:
    """As few requests as the limits allow."""
    request, size_bytes = pb.LookupRequest(), 0
    for prefix in prefixes:
        message = wire.encode_prefix(prefix)
        message_bytes = len(prefix.key) + message.scope.ByteSize()
        full = (
            size_bytes + message_bytes > MAX_KEY_BYTES
            or len(request.prefixes) == limits.MAX_LOOKUPS
        )
        if full and request.prefixes:
            yield request
            request, size_bytes = pb.LookupRequest(), 0
        request.prefixes.append(message)
        size_bytes += message_bytes
    if request.prefixes:
        yield request
