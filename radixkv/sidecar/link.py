"""One connection to one run of a sidecar. After any doubt it is replaced, never repaired."""

import secrets
import time
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING, Any

import grpc

from radixkv.sidecar.address import UnixAddress
from radixkv.sidecar.endpoint import CHANNEL_OPTIONS, Endpoint
from radixkv.sidecar.generated import sidecar_pb2 as pb
from radixkv.sidecar.generated.sidecar_pb2_grpc import SidecarStub
from radixkv.sidecar.handover import Handover
from radixkv.sidecar.limits import ID_BYTES
from radixkv.tiers.backend import Copy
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
        self, lease: pb.Lease, window: Window, slot_bytes: int, copy: Copy, *, save: bool
    ) -> None:
        """Copy a window: through the arena on one machine, and otherwise by Flight."""
        if self.handover is not None:
            copy(window.start, window.slots, self.handover.arena.bytes)
            return
        assert self._flight is not None
        try:
            (self._flight.put if save else self._flight.get)(lease, window, slot_bytes, copy)
        except ConnectionError:
            self.broken = True
            raise
