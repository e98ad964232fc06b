"""The second Unix socket. It passes the arena's memfd one way and call sockets the other, and its
closing tells of a process's end.
"""

import logging
import os
import selectors
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from radixkv.sidecar.limits import MAX_MAPPED_CLIENTS
from radixkv.sidecar.server.leases import LeaseTable

logger = logging.getLogger(__name__)


class ArenaServer:
    def __init__(
        self, path: Path, arena_fd: int, leases: LeaseTable, serve: Callable[[socket.socket], None]
    ) -> None:
        """`serve` takes over each call socket that a client sends."""
        self._arena_fd, self._leases, self._serve_calls = arena_fd, leases, serve
        self._listener = socket.create_server(str(path), family=socket.AF_UNIX)
        self._listener.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._connections: dict[bytes, socket.socket] = {}
        self._closing, self._closer = socket.socketpair()
        self._selector.register(self._closing, selectors.EVENT_READ)
        self._thread = threading.Thread(
            target=self._serve, name="radixkv-arena-socket", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        """Leases are left as they are, since their clients may still be copying."""
        self._closer.send(b"\0")
        self._thread.join()
        self._selector.close()
        for each in (self._listener, self._closing, self._closer, *self._connections.values()):
            each.close()

    def _serve(self) -> None:
        while True:
            for key, _ in self._selector.select():
                if key.fileobj is self._closing:
                    return
                if key.data is None:
                    with suppress(OSError):  # The client has already gone.
                        self._hand_over(self._listener.accept()[0])
                elif not self._receive(self._connections[key.data]):
                    self._selector.unregister(key.fileobj)
                    self._connections.pop(key.data).close()
                    self._leases.remove_mapped_client(key.data)

    def _receive(self, connection: socket.socket) -> bool:
        """Return whether the client is still there. Nothing but its end may free its leases."""
        try:
            data, fds, _, _ = socket.recv_fds(connection, 1, 1)
        except OSError as error:
            return not isinstance(error, ConnectionError)
        for fd in fds:
            try:
                self._serve_calls(socket.socket(fileno=fd))
            except OSError:  # It is not a socket.
                os.close(fd)
        return bool(data)

    def _hand_over(self, connection: socket.socket) -> None:
        if len(self._connections) >= MAX_MAPPED_CLIENTS:
            logger.warning("refusing a client: %d have the arena already", MAX_MAPPED_CLIENTS)
            connection.close()
            return
        client = self._leases.add_mapped_client()
        self._connections[client] = connection
        self._selector.register(connection, selectors.EVENT_READ, client)
        socket.send_fds(connection, [client], [self._arena_fd])
