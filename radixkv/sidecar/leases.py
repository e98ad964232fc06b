"""The leases that a sidecar has lent out, and whose they are.

A client that maps the arena copies by itself, so its leases last until its socket closes, however
long it is paused. Over the network only the sidecar touches the slots, so a silent client's leases
end as soon as nothing is being sent from them.
"""

import secrets
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from grpc import StatusCode

from radixkv.core.namespace import Prefix
from radixkv.core.slots import Bytes
from radixkv.sidecar import limits, wire
from radixkv.sidecar.generated import sidecar_pb2 as pb
from radixkv.sidecar.wire import Refusal
from radixkv.tiers.driver import Driver
from radixkv.tiers.lease import LocalLease
from radixkv.tiers.state.ledger import Window


@dataclass(eq=False)
class Loan:
    client: bytes
    lease: LocalLease
    save: bool
    mapped: bool
    slot_bytes: int
    id: bytes = field(default_factory=lambda: secrets.token_bytes(limits.ID_BYTES))
    lock: threading.Lock = field(default_factory=threading.Lock)
    heard_at: float = field(default_factory=time.monotonic)
    window: Window | None = None
    """What the client has now. Over the network it may be only the head of the lease's window."""
    rest: Window | None = None
    received_blocks: int = 0
    sending: list[weakref.ref[Bytes]] = field(default_factory=list)
    """Views of the window that were given to gRPC, which drops each once it has been sent."""

    def is_abandoned(self) -> bool:
        silent = time.monotonic() - self.heard_at > limits.REMOTE_IDLE_S
        return silent and all(view() is None for view in self.sending)

    def advance(self, wait_s: float) -> pb.Window:
        if (
            self.save
            and not self.mapped
            and self.window
            and self.received_blocks < len(self.window.slots)
        ):
            raise Refusal(
                StatusCode.FAILED_PRECONDITION, "the window's blocks have not all arrived"
            )
        self.window = self.rest or self.lease.advance(min(wait_s, limits.MAX_WAIT_S))
        self.rest, self.received_blocks, self.sending = None, 0, []
        if self.window is None:
            stored = self.lease.stored() if self.lease.done else 0
            return pb.Window(lease_id=self.id, done=self.lease.done, stored=stored)
        start, slots, tier = self.window
        most = max(1, limits.REMOTE_WINDOW_BYTES // self.slot_bytes)
        if not self.mapped and len(slots) > most:
            self.window = Window(start, slots[:most], tier)
            self.rest = Window(start + most, slots[most:], tier)
        return wire.encode_window(self.id, self.window)


class Leases:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._lock = threading.Lock()
        self._loans: dict[bytes, Loan] = {}
        self._mapped_clients: set[bytes] = set()

    def add_mapped_client(self) -> bytes:
        with self._lock:
            self._mapped_clients.add(client := secrets.token_bytes(limits.ID_BYTES))
        return client

    def remove_mapped_client(self, client: bytes) -> None:
        with self._lock:
            self._mapped_clients.discard(client)
            loans = [loan for loan in self._loans.values() if loan.client == client]
        for loan in loans:
            with loan.lock:
                self._end(loan)

    def begin(
        self,
        client: bytes,
        prefix: Prefix,
        rank: int,
        prompt_tokens: int,
        *,
        save: bool,
        mapped: bool,
    ) -> pb.Lease:
        if len(client) != limits.ID_BYTES:
            raise ValueError(f"client must be {limits.ID_BYTES} bytes")
        with self._lock:
            self._check_room(client, save=save, mapped=mapped)
        # Outside the lock, since a load may first ask the shared tier.
        driver = self._driver
        lease = (
            driver.begin_save(prefix, rank)
            if save
            else driver.begin_load(prefix, rank, prompt_tokens)
        )
        loan = Loan(client, lease, save, mapped, prefix.scope.namespaces[0].slot_bytes)
        with self._lock:
            self._check_room(client, save=save, mapped=mapped)  # The lease holds nothing yet.
            self._loans[loan.id] = loan
        return pb.Lease(client=client, id=loan.id)

    @contextmanager
    def use(self, lease: pb.Lease) -> Iterator[Loan]:
        """The loan cannot end while the body runs."""
        loan = self._find(lease)
        with loan.lock:
            self._find(lease)
            try:
                yield loan
            finally:
                loan.heard_at = time.monotonic()
                if loan.lease.done:
                    self._end(loan)

    def end_silent(self) -> None:
        with self._lock:
            loans = [loan for loan in self._loans.values() if not loan.mapped]
        for loan in loans:
            if loan.lock.acquire(blocking=False):
                if loan.is_abandoned():
                    self._end(loan)
                loan.lock.release()

    def _check_room(self, client: bytes, *, save: bool, mapped: bool) -> None:
        if mapped != (client in self._mapped_clients):
            # Slots of this arena mean nothing to a client that maps an earlier one.
            raise Refusal(StatusCode.FAILED_PRECONDITION, "the client has not mapped this arena")
        if len(self._loans) >= limits.MAX_LEASES:
            raise Refusal(StatusCode.RESOURCE_EXHAUSTED, "the sidecar has no leases left")
        saves = [loan.save for loan in self._loans.values() if loan.client == client]
        if (
            len(saves) >= limits.MAX_LEASES_PER_CLIENT
            or sum(saves) + save > limits.MAX_SAVES_PER_CLIENT
        ):
            raise Refusal(
                StatusCode.RESOURCE_EXHAUSTED,
                f"a client may hold {limits.MAX_LEASES_PER_CLIENT} leases, "
                f"{limits.MAX_SAVES_PER_CLIENT} of them to save",
            )

    def _find(self, lease: pb.Lease) -> Loan:
        with self._lock:
            loan = self._loans.get(lease.id)
        if loan is None:
            raise Refusal(StatusCode.NOT_FOUND, "the lease has ended, or is from before a restart")
        if loan.client != lease.client:
            raise Refusal(StatusCode.PERMISSION_DENIED, "the lease is another client's")
        return loan

    def _end(self, loan: Loan) -> None:
        loan.lease.close()
        with self._lock:
            self._loans.pop(loan.id, None)
