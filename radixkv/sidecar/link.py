"""One connection to one run of a sidecar. After any doubt it is replaced, never repaired."""

import secrets
import threading
import time
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING, Any

import grpc

from radixkv.core.namespace import Prefix
from radixkv.core.slots import Bytes, Offsets
from radixkv.sidecar import wire
from radixkv.sidecar.address import UnixAddress
from radixkv.sidecar.endpoint import CHANNEL_OPTIONS, Endpoint
from radixkv.sidecar.generated import sidecar_pb2 as pb
from radixkv.sidecar.generated.sidecar_pb2_grpc import SidecarStub
from radixkv.sidecar.handover import Handover
from radixkv.sidecar.limits import ID_BYTES
from radixkv.tiers.backend import Copy
from radixkv.tiers.lease import windows
from radixkv.tiers.state.ledger import Window

if TYPE_CHECKING:
    from radixkv.sidecar.flight import FlightClient

PING_S = 1.0

# After these the sidecar is there, and holds nothing for this client that the client is unaware of.
_PLAIN_REFUSALS = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
)


class Link:
    """Its calls raise `grpc.RpcError` or `OSError`."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.broken = False
        self.handover: Handover | None = None
        self._flight: FlightClient | None = None
        self._endpoint, address = endpoint, endpoint.address
        with ExitStack() as opened:
            self._stub = SidecarStub(opened.enter_context(endpoint.open_channel()))
            hello = self.call("Hello", pb.HelloRequest())
            self.max_block_bytes: int = hello.max_block_bytes
            self._flight_port = hello.flight_port
            self.opened_at = self._pinged_at = time.monotonic()
            if isinstance(address, UnixAddress):
                self.handover = Handover(address.arena_path, endpoint.timeout_s)
                self.client = opened.enter_context(closing(self.handover)).client
            else:
                from radixkv.sidecar import flight  # pyarrow is slow to import.

                self.client = secrets.token_bytes(ID_BYTES)
                self._flight = flight.FlightClient(
                    address._replace(port=hello.flight_port),
                    endpoint.token,
                    endpoint.tls_ca,
                    CHANNEL_OPTIONS,
                    endpoint.timeout_s,
                )
                opened.callback(self._flight.close)
            self.close = opened.pop_all().close

    def is_alive(self) -> bool:
        if self.handover is not None:
            return not (self.broken or self.handover.sidecar_is_gone())
        if not self.broken and time.monotonic() - self._pinged_at > PING_S:
            self._pinged_at = time.monotonic()
            with suppress(grpc.RpcError):  # After a restart, Flight may be on another port.
                if self.call("Hello", pb.HelloRequest()).flight_port != self._flight_port:
                    self.broken = True
        return not self.broken

    def call(self, name: str, request: Any, wait_s: float = 0) -> Any:
        try:
            return self._endpoint.call(getattr(self._stub, name), request, wait_s)
        except BaseException as error:
            code = error.code() if isinstance(error, grpc.RpcError) else None
            is_slow_report = name == "Report" and code == grpc.StatusCode.DEADLINE_EXCEEDED
            if not (code in _PLAIN_REFUSALS or is_slow_report):
                self.broken = True
            raise

    def move(
        self, lease: "SidecarLease", copy: Copy, hurry: threading.Event | None, blocks: list[int]
    ) -> None:
        """Run a lease. `blocks` counts by tier as it goes, so that it stands if this fails."""

        def copy_and_count(start: int, slots: Offsets, memory: Bytes) -> None:
            copy(start, slots, memory)
            blocks[window.tier] += len(slots)

        with closing(lease):
            for window in windows(lease, hurry):
                if self.handover is not None:
                    copy_and_count(window.start, window.slots, self.handover.arena.bytes)
                    continue
                assert self._flight is not None
                transfer = self._flight.put if lease.save else self._flight.get
                try:
                    transfer(lease.name, window, lease.slot_bytes, copy_and_count)
                except ConnectionError:
                    self.broken = True
                    raise


class SidecarLease:
    """See `Lease`."""

    def __init__(
        self, link: Link, prefix: Prefix, rank: int, prompt_tokens: int = 0, *, save: bool
    ) -> None:
        self.done = False
        self.stored: int | None = None
        self.save, self.slot_bytes = save, prefix.scope.namespaces[0].slot_bytes
        self.name = pb.Lease(client=link.client)
        self._link = link
        self._begin = pb.BeginRequest(
            client=link.client,
            prefix=wire.encode_prefix(prefix),
            rank=rank,
            save=save,
            prompt_tokens=prompt_tokens,
        )

    def advance(self, wait_s: float) -> Window | None:
        self._begin.wait_ms = wait_ms = int(wait_s * 1000)
        if self.name.id:
            reply = self._link.call(
                "Advance", pb.AdvanceRequest(lease=self.name, wait_ms=wait_ms), wait_s
            )
        else:
            reply = self._link.call("Begin", self._begin, wait_s)
        self.name.id, self.done = reply.lease_id, reply.done
        self.stored = reply.stored if reply.done else None
        return wire.decode_window(reply)

    def close(self) -> None:
        if self.name.id and not (self.done or self._link.broken):
            try:
                self._link.call("Release", self.name)
            except grpc.RpcError:
                self._link.broken = True  # Closing the link frees the lease instead.
