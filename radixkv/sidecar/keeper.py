"""Keeps a client linked to its sidecar, through absences, pauses and restarts."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import grpc

from radixkv.sidecar.endpoint import Endpoint
from radixkv.sidecar.link import Link
from radixkv.transfer.arena import Arena

POLL_S = 0.2

logger = logging.getLogger(__name__)


class Keeper:
    """Calls never wait for a connection: while there is none, a thread keeps trying."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._changed = threading.Condition()
        self._link: Link | None = None
        self._users = 0
        self._page_lock: Callable[[Arena], None] | None = None
        self._complaint: str | None = None
        self._closed = threading.Event()
        self._connect()
        self._thread = threading.Thread(target=self._keep, name="radixkv-keeper", daemon=True)
        self._thread.start()

    @contextmanager
    def use(self) -> Iterator[Link | None]:
        """Lend the link, if there is one. A failure of the sidecar ends the body quietly."""
        with self._changed:
            link = self._link if self._link and not self._link.broken else None
            self._users += link is not None
        try:
            yield link
        except (grpc.RpcError, ConnectionError) as error:
            self._complain(error, outage=link is None or link.broken)
        finally:
            with self._changed:
                self._users -= link is not None
                if link is not None and link.broken:
                    self._changed.notify_all()

    def page_lock(self, lock: Callable[[Arena], None]) -> None:
        self._page_lock = lock
        with self.use() as link:
            if link is not None and link.handover is not None:
                lock(link.handover.arena)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _keep(self) -> None:
        while not self._closed.wait(POLL_S):
            if (link := self._link) is not None and not link.is_alive():
                if not link.broken:
                    self._complain(ConnectionError("it has gone"), outage=True)
                self._disconnect(link)
            if self._link is None:
                self._connect()
        if self._link is not None:
            self._disconnect(self._link)

    def _connect(self) -> None:
        try:
            link = Link(self._endpoint)
        except (grpc.RpcError, OSError, ValueError) as error:
            self._complain(error, outage=True)
            return
        if self._complaint is not None:
            logger.info("the sidecar at %s is back", self._endpoint.address)
        with self._changed:
            self._link, self._complaint = link, None
        if self._page_lock is not None:
            self.page_lock(self._page_lock)

    def _disconnect(self, link: Link) -> None:
        """Closing frees this client's slots for reuse, so it waits for the copies that use them."""
        with self._changed:
            link.broken = True
            self._changed.wait_for(lambda: not self._users)
            self._link = None
        link.close()

    def _complain(self, error: Exception, *, outage: bool) -> None:
        """Warn once for an outage, however it shows, and once for each other refusal in a row."""
        reason = self._endpoint.explain(error)
        refused = (
            isinstance(error, grpc.RpcError) and error.code() == grpc.StatusCode.UNAUTHENTICATED
        )
        complaint = "outage" if outage and not refused else reason
        with self._changed:
            if self._complaint == complaint:
                return
            self._complaint = complaint
        logger.warning("going on without the cache: %s", reason)
