"""The second Unix socket. It passes the arena's memfd, and its closing tells of a process's end."""

import logging
import os
import selectors
import socket
import threading
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

from radixkv.sidecar.leases import Leases
from radixkv.sidecar.limits import ID_BYTES, MAX_MAPPED_CLIENTS
from radixkv.transfer.arena import Arena

_POLL_S = 0.1

logger = logging.getLogger(__name__)

_connections: WeakSet[socket.socket] = WeakSet()


def _close_in_child() -> None:
    """A forked child's copy would keep its parent's leases alive after the parent was killed."""
    for connection in _connections:
        connection.close()


os.register_at_fork(after_in_child=_close_in_child)


class HandoverServer:
    def __init__(self, path: Path, arena_fd: int, leases: Leases) -> None:
        self._arena_fd, self._leases = arena_fd, leases
        self._listener = socket.create_server(str(path), family=socket.AF_UNIX)
        self._listener.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._connections: dict[bytes, socket.socket] = {}
        self._closing = False
        self._thread = threading.Thread(target=self._serve, name="radixkv-handover", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Leases are left as they are, since their clients may still be copying."""
        self._closing = True
        self._thread.join()
        self._selector.close()
        for each in (self._listener, *self._connections.values()):
            each.close()

    def _serve(self) -> None:
        while not self._closing:
            for key, _ in self._selector.select(_POLL_S):
                if key.data is None:
                    with suppress(OSError):  # The client has already gone.
                        self._welcome(self._listener.accept()[0])
                else:  # Clients send nothing, so a socket that can be read has been closed.
                    self._selector.unregister(key.fileobj)
                    self._connections.pop(key.data).close()
                    self._leases.remove_mapped_client(key.data)

    def _welcome(self, connection: socket.socket) -> None:
        if len(self._connections) >= MAX_MAPPED_CLIENTS:
            logger.warning("refusing a client: %d have the arena already", MAX_MAPPED_CLIENTS)
            connection.close()
            return
        client = self._leases.add_mapped_client()
        self._connections[client] = connection
        self._selector.register(connection, selectors.EVENT_READ, client)
        socket.send_fds(connection, [client], [self._arena_fd])


class Handover:
    """A client's end. Closing it frees the client's leases, so no copy may still be running."""

    def __init__(self, path: Path, timeout_s: float) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        _connections.add(self._socket)
        try:
            self._socket.settimeout(timeout_s)
            self._socket.connect(str(path))
            self.client, fds, _, _ = socket.recv_fds(self._socket, ID_BYTES, 1)
            if not fds:
                raise ConnectionError("the sidecar did not hand over its arena")
            self._socket.setblocking(False)
            self.arena = Arena(os.fstat(fds[0]).st_size, fds[0])
            self.arena.close_fd()
        except BaseException:
            self._socket.close()
            raise

    def sidecar_is_gone(self) -> bool:
        try:
            return not self._socket.recv(1)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def close(self) -> None:
        self._socket.close()
        self.arena.close()
