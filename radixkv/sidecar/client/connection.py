"""A client's connection to its sidecar, through absences, pauses and restarts."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any

import grpc

from radixkv.config.address import UnixAddress
from radixkv.sidecar import control_messages, protocol
from radixkv.sidecar.client.arena_socket import MappedArena
from radixkv.sidecar.client.call_sockets import CallSockets
from radixkv.sidecar.client.endpoint import Endpoint
from radixkv.sidecar.generated import sidecar_pb2 as pb
from radixkv.sidecar.generated.sidecar_pb2_grpc import SidecarStub
from radixkv.sidecar.limits import ID_BYTES
from radixkv.store.catalogue import Catalogue
from radixkv.transfer.arena import Arena

if TYPE_CHECKING:
    from radixkv.sidecar.client.flight import FlightClient

POLL_S = 0.2
PING_S = 1.0

# After these the sidecar is there, and holds nothing for this client that the client is unaware of.
_PLAIN_REFUSALS = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
)

logger = logging.getLogger(__name__)


class Connection:
    """To one run of a sidecar. Its calls raise `grpc.RpcError` or `OSError`.

    After any doubt it is `broken`, and is replaced rather than repaired.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self.broken = False
        self.mapped: MappedArena | None = None
        self.flight: FlightClient | None = None
        self._sockets: CallSockets | None = None
        self._sent_revision = 0
        self._endpoint, address = endpoint, endpoint.address
        with ExitStack() as opened:
            self._stub = SidecarStub(opened.enter_context(endpoint.open_channel()))
            self.hello: pb.HelloReply = self.call("Hello", pb.HelloRequest())
            self.opened_at = self._pinged_at = time.monotonic()
            if isinstance(address, UnixAddress):
                self.mapped = MappedArena(address.arena_path, endpoint.timeout_s)
                self.client = opened.enter_context(closing(self.mapped)).client
                if self.hello.call_sockets:
                    self._sockets = CallSockets(self.mapped.hand_over)
                    opened.callback(self._sockets.close)
            else:
                from radixkv.sidecar.client import flight  # pyarrow is slow to import.

                self.client = secrets.token_bytes(ID_BYTES)
                flight_address = address._replace(port=self.hello.flight_port)
                self.flight = flight.FlightClient(flight_address, endpoint)
                opened.callback(self.flight.close)
            self.close = opened.pop_all().close

    def is_alive(self) -> bool:
        if self.mapped is not None:
            return not (self.broken or self.mapped.sidecar_is_gone())
        if not self.broken and time.monotonic() - self._pinged_at > PING_S:
            self._pinged_at = time.monotonic()
            with suppress(grpc.RpcError):  # After a restart, Flight may be on another port.
                if self.call("Hello", pb.HelloRequest()).flight_port != self.hello.flight_port:
                    self.broken = True
        return not self.broken

    def call(self, name: str, request: Any, wait_s: float = 0) -> Any:
        """`wait_s` is how long the request asks the sidecar to wait, on top of the timeout."""
        deadline = time.monotonic() + self._endpoint.timeout_s + wait_s
        with self._broken_by_doubt(may_be_slow=name == "Report"):
            reply = (
                self._sockets.call(self._call(name, request), deadline) if self._sockets else None
            )
            if reply is not None:
                return protocol.REPLIES[name].FromString(reply)
            timeout_s, headers = deadline - time.monotonic(), self._endpoint.headers
            return getattr(self._stub, name)(request, timeout=timeout_s, metadata=headers)

    def post(self, name: str, request: Any) -> None:
        """Make a call without waiting for it, where that can be done. Later calls come after it."""
        deadline = time.monotonic() + self._endpoint.timeout_s
        with self._broken_by_doubt():
            if self._sockets and self._sockets.post(self._call(name, request), deadline):
                return
        self.call(name, request)

    def send_names(self, catalogue: Catalogue) -> None:
        """Unless this run of the sidecar has them all, or would not know what to do with them."""
        if self.hello.control and (revision := catalogue.revision) > self._sent_revision:
            self.call("AddNames", control_messages.encode_names(catalogue.names()))
            self._sent_revision = revision

    def settle(self) -> None:
        """Wait for what was posted."""
        if self._sockets:
            with self._broken_by_doubt():
                self._sockets.settle(time.monotonic() + self._endpoint.timeout_s)

    def _call(self, name: str, request: Any) -> pb.Call:
        packed, authorization = request.SerializeToString(), self._endpoint.authorization
        return pb.Call(method=name, request=packed, authorization=authorization)

    @contextmanager
    def _broken_by_doubt(self, *, may_be_slow: bool = False) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            code = error.code() if isinstance(error, grpc.RpcError) else None
            is_only_slow = may_be_slow and code == grpc.StatusCode.DEADLINE_EXCEEDED
            if not (code in _PLAIN_REFUSALS or is_only_slow):
                self.broken = True
            raise


class Reconnector:
    """Calls never wait for a connection: while there is none, a thread keeps trying.

    That thread also sends the `catalogue` to each run of the sidecar, and again when it changes.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self.catalogue = endpoint, Catalogue()
        self._changed = threading.Condition()
        self._connection: Connection | None = None
        self._users = 0
        self._page_lock: Callable[[Arena], None] | None = None
        self._last_warning: str | None = None
        self._closed = threading.Event()
        self._connect()
        self._thread = threading.Thread(target=self._run, name="radixkv-reconnect", daemon=True)
        self._thread.start()

    @contextmanager
    def use(self) -> Iterator[Connection | None]:
        """Lend the connection, if there is one. A failure of the sidecar ends the body quietly."""
        with self._changed:
            lent = self._connection if self._connection and not self._connection.broken else None
            self._users += lent is not None
        try:
            yield lent
        except (grpc.RpcError, ConnectionError) as error:
            self._warn(error, outage=lent is None or lent.broken)
        finally:
            with self._changed:
                self._users -= lent is not None
                if lent is not None and lent.broken:
                    self._changed.notify_all()

    def send_names(self) -> None:
        with self.use() as connection:
            if connection:
                connection.send_names(self.catalogue)

    def page_lock(self, lock: Callable[[Arena], None]) -> None:
        self._page_lock = lock
        with self.use() as connection:
            if connection and connection.mapped:
                lock(connection.mapped.arena)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._closed.wait(POLL_S):
            if (connection := self._connection) and not connection.is_alive():
                if not connection.broken:
                    self._warn(ConnectionError("it has gone"), outage=True)
                self._disconnect(connection)
            if self._connection is None:
                self._connect()
            self.send_names()
        if self._connection is not None:
            self._disconnect(self._connection)

    def _connect(self) -> None:
        try:
            connection = Connection(self._endpoint)
        except (grpc.RpcError, OSError, ValueError) as error:
            self._warn(error, outage=True)
            return
        if self._last_warning is not None:
            logger.info("the sidecar at %s is back", self._endpoint.address)
        with self._changed:
            self._connection, self._last_warning = connection, None
        if self._page_lock is not None:
            self.page_lock(self._page_lock)

    def _disconnect(self, connection: Connection) -> None:
        """Closing frees this client's slots for reuse, so it waits for the copies that use them."""
        with self._changed:
            connection.broken = True
            self._changed.wait_for(lambda: not self._users)
            self._connection = None
        connection.close()

    def _warn(self, error: Exception, *, outage: bool) -> None:
        """Once for an outage, however it shows, and once for each other refusal in a row."""
        reason = self._endpoint.explain(error)
        code = error.code() if isinstance(error, grpc.RpcError) else None
        warning = "outage" if outage and code != grpc.StatusCode.UNAUTHENTICATED else reason
        with self._changed:
            if self._last_warning == warning:
                return
            self._last_warning = warning
        logger.warning("going on without the cache: %s", reason)
