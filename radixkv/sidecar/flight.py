"""Moves a lease's current window between machines, as record batches of whole slots."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
from google.protobuf.message import DecodeError
from pyarrow import flight

from radixkv.core.forks import refuse_after_fork
from radixkv.core.slots import Bytes, Offsets, contiguous_runs
from radixkv.sidecar import auth
from radixkv.sidecar.address import TcpAddress
from radixkv.sidecar.generated import sidecar_pb2 as pb
from radixkv.sidecar.leases import Leases, Loan
from radixkv.sidecar.limits import MAX_WAIT_S
from radixkv.sidecar.wire import Refusal
from radixkv.tiers.backend import Copy
from radixkv.tiers.state.ledger import Window

BATCH_BYTES = 2 << 20
"""Larger batches fall out of the cache, and make malloc return and refault their memory."""
SLOWEST_BYTES_PER_S = 25e6
"""A call's deadline is the client's timeout plus the time that it would take at this speed."""

_SCHEMA = pa.schema([pa.field("slots", pa.uint8(), nullable=False)])


class FlightServer(flight.FlightServerBase):  # type: ignore[misc]
    def __init__(
        self,
        address: TcpAddress,
        arena: Bytes,
        leases: Leases,
        token: str | None,
        tls: tuple[bytes, bytes] | None,
    ) -> None:
        self._arena, self._leases = arena, leases
        super().__init__(
            _location(address, tls is not None),
            middleware={"token": _TokenCheck(token)} if token else None,
            tls_certificates=[tls] if tls else None,
        )

    def close(self) -> None:
        """`shutdown` has no deadline, and a paused client would hold it up."""
        stopping = threading.Thread(target=self.shutdown, daemon=True)
        stopping.start()
        stopping.join(MAX_WAIT_S)

    def list_actions(self, _context: Any) -> list[Any]:
        """Clients call this to see that the port can be reached."""
        return []

    def do_get(self, _context: Any, ticket: Any) -> Any:
        with self._use(ticket.ticket, save=False) as (loan, window):
            return flight.GeneratorStream(
                _SCHEMA, self._batches(ticket.ticket, window, loan.slot_bytes)
            )

    def do_put(self, _context: Any, descriptor: Any, reader: Any, _writer: Any) -> None:
        with self._use(descriptor.command, save=True) as (_, announced):
            if reader.schema != _SCHEMA:
                raise flight.FlightServerError(f"the schema must be: {_SCHEMA}")
        for chunk in reader:
            data = _bytes_of(chunk.data)
            with self._use(descriptor.command, save=True, announced=announced) as (loan, window):
                count, extra = divmod(len(data), loan.slot_bytes)
                slots = window.slots[loan.received_blocks :][:count]
                if extra or len(slots) < count:
                    raise flight.FlightServerError("a batch must be whole slots of the window")
                for run in contiguous_runs(slots, loan.slot_bytes):
                    part = data[run.start * loan.slot_bytes : run.stop * loan.slot_bytes]
                    self._arena[slots[run.start] :][: len(part)] = part
                loan.received_blocks += count

    def _batches(self, lease: bytes, announced: Window, slot_bytes: int) -> Iterator[Any]:
        for slots in _in_batches(announced.slots, slot_bytes):
            with self._use(lease, save=False, announced=announced) as (loan, _):
                parts = [
                    self._arena[slots[run.start] : slots[run.stop - 1] + slot_bytes]
                    for run in contiguous_runs(slots, slot_bytes)
                ]
                data = parts.pop() if len(parts) == 1 else np.concatenate(parts)
                loan.sending.append(weakref.ref(data))
            yield _batch_of(data)
            del data  # From here on, only gRPC keeps it alive.

    @contextmanager
    def _use(
        self, lease: bytes | None, *, save: bool, announced: Window | None = None
    ) -> Iterator[tuple[Loan, Window]]:
        try:
            with self._leases.use(pb.Lease.FromString(lease or b"")) as loan:
                moved_on = announced is not None and loan.window is not announced
                if loan.window is None or moved_on or loan.save != save or loan.mapped:
                    raise flight.FlightServerError("the lease has no window for this call")
                yield loan, loan.window
        except (Refusal, DecodeError) as error:
            raise flight.FlightServerError(str(error)) from None


class _TokenCheck(flight.ServerMiddlewareFactory):  # type: ignore[misc]
    def __init__(self, token: str) -> None:
        super().__init__()
        self._token = token

    def start_call(self, _info: Any, headers: dict[str, list[str]]) -> None:
        if not auth.admits(self._token, headers.get(auth.HEADER, ())):
            raise flight.FlightUnauthenticatedError(auth.WRONG_TOKEN)


class FlightClient:
    """Failures are ConnectionErrors."""

    def __init__(
        self,
        address: TcpAddress,
        token: str | None,
        tls_ca: bytes | None,
        options: Any,
        timeout_s: float,
    ) -> None:
        refuse_after_fork("Flight", ConnectionError)  # Its calls would outlast any deadline.
        self._headers = [(key.encode(), value.encode()) for key, value in auth.headers(token)]
        self._timeout_s = timeout_s
        # A deadline does not end a write that is stuck in the socket. An unanswered ping does.
        pings = (
            "grpc.keepalive_time_ms",
            "grpc.keepalive_timeout_ms",
            "grpc.http2.ping_timeout_ms",
        )
        options = [*options, *((name, int(max(timeout_s, 1) * 1000)) for name in pings)]
        try:
            with _as_connection_error():
                self._client = flight.FlightClient(
                    _location(address, tls_ca is not None),
                    tls_root_certs=tls_ca,
                    generic_options=options,
                )
                self._client.list_actions(self._options(0))
        except ConnectionError as error:
            raise ConnectionError(
                f"cannot reach its --flight-port, {address.port}: {error}"
            ) from None

    def get(self, lease: pb.Lease, window: Window, slot_bytes: int, copy: Copy) -> None:
        start, stop = window.start, window.start + len(window.slots)
        ticket = flight.Ticket(lease.SerializeToString())
        with _as_connection_error():
            for chunk in self._client.do_get(ticket, self._options(len(window.slots) * slot_bytes)):
                data = _bytes_of(chunk.data)
                if len(data) % slot_bytes or len(data) > (stop - start) * slot_bytes:
                    break
                copy(start, np.arange(0, len(data), slot_bytes), data)
                start += len(data) // slot_bytes
        if start < stop:
            raise ConnectionError("a window did not arrive whole")

    def put(self, lease: pb.Lease, window: Window, slot_bytes: int, copy: Copy) -> None:
        descriptor = flight.FlightDescriptor.for_command(lease.SerializeToString())
        start, options = window.start, self._options(len(window.slots) * slot_bytes)
        with _as_connection_error():
            writer, _ = self._client.do_put(descriptor, _SCHEMA, options)
            with writer:
                for slots in _in_batches(window.slots, slot_bytes):
                    # A new buffer each time, since gRPC may still be sending from the last.
                    data = np.zeros(len(slots) * slot_bytes, np.uint8)
                    copy(start, np.arange(0, len(data), slot_bytes), data)
                    writer.write_batch(_batch_of(data))
                    start += len(slots)

    def close(self) -> None:
        self._client.close()

    def _options(self, size_bytes: int) -> Any:
        timeout_s = self._timeout_s + size_bytes / SLOWEST_BYTES_PER_S
        return flight.FlightCallOptions(timeout=timeout_s, headers=self._headers)


@contextmanager
def _as_connection_error() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, flight.FlightError, OSError) as error:
        raise ConnectionError(str(error).split(". gRPC client debug")[0]) from None


def _location(address: TcpAddress, tls: bool) -> str:
    return f"grpc+{'tls' if tls else 'tcp'}://{address}"


def _in_batches(slots: Offsets, slot_bytes: int) -> Iterator[Offsets]:
    step = max(1, BATCH_BYTES // slot_bytes)
    return (slots[at : at + step] for at in range(0, len(slots), step))


def _batch_of(data: Bytes) -> Any:
    column = pa.Array.from_buffers(pa.uint8(), len(data), [None, pa.py_buffer(data)])
    return pa.RecordBatch.from_arrays([column], schema=_SCHEMA)


def _bytes_of(batch: Any) -> Bytes:
    if batch is None:
        return np.empty(0, np.uint8)
    batch.validate()  # Its length came over the network.
    data: Bytes = batch.column(0).to_numpy()
    return data
