"""Passes requests' hints on to the store, which can only retain what has been saved."""

import threading
from concurrent.futures import Future
from functools import partial
from typing import Any

from radixkv.core.arguments import Integers
from radixkv.core.errors import Error
from radixkv.decoder.request import Request
from radixkv.engine_adapter.policy.lookups import Warn
from radixkv.store.cache import Cache
from radixkv.transfer.workers import Workers

MAX_WAITING_HINTS = 1024


class Retainer:
    def __init__(self, cache: Cache, warn: Warn) -> None:
        self._cache, self._warn = cache, warn
        self._worker = Workers(1, "retain")
        self._places = threading.Semaphore(MAX_WAITING_HINTS)
        self._retaining = threading.Lock()
        """Held from the check that a request is not deleted until the store has its hint."""

    def retain_after(self, save: Future[Any], request: Request, depth: int) -> None:
        """Act on the request's hints as far as `depth`, once the save of that much has ended."""
        for hinted in sorted(each for each in request.retention_s if each <= depth):
            tokens, seconds = request.table.head(hinted), request.retention_s.pop(hinted)
            if not self._places.acquire(blocking=False):
                self._warn(Error("hints come faster than the store takes them"))
                return
            retain = partial(self._retain, request, tokens, seconds)
            save.add_done_callback(partial(self._start, retain))

    def wait(self) -> None:
        """Until the store has the hint that is on its way. Later ones know of earlier deletions."""
        with self._retaining:
            pass

    def close(self) -> None:
        self._worker.close()

    def _retain(self, request: Request, tokens: Integers, seconds: float) -> int:
        with self._retaining:
            if request.is_deleted:
                return 0
            return self._cache.retain(tokens, seconds, **request.options.labels)

    def _start(self, retain: "partial[int]", _save: object) -> None:
        self._worker.submit(retain).add_done_callback(self._end)

    def _end(self, retained: Future[int]) -> None:
        self._places.release()
        if error := retained.exception():
            self._warn(error)
