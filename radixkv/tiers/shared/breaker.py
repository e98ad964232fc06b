"""Keeps calls away from a backend that has failed, until a thread finds it answering again."""

import logging
import threading
from collections.abc import Callable
from typing import TypeVar

from radixkv.core.settings import SharedUrl
from radixkv.core.stats import Faults
from radixkv.tiers.shared.bucket import Refused

T = TypeVar("T")

FIRST_CONNECTION_S = 3.0
RETRY_S, MAX_RETRY_S = 0.5, 30.0

logger = logging.getLogger(__name__)


class Unavailable(Exception):
    """Its text is the breaker's `problem`."""


class Breaker:
    def __init__(self, url: SharedUrl, connect: Callable[[], None], faults: Faults) -> None:
        self.problem: str | None = f"{url} has not answered yet"
        self._url, self._connect, self._faults = url, connect, faults
        self._changed = threading.Condition()
        self._retry_s, self._tried, self._closed = RETRY_S, False, False
        threading.Thread(target=self._reconnect, name="radixkv-breaker", daemon=True).start()
        with self._changed:
            self._changed.wait_for(lambda: self._tried, FIRST_CONNECTION_S)

    def call(self, task: Callable[[], T]) -> T:
        """Raises `Unavailable`, or `Refused`, in place of anything that `task` does."""
        if self.problem is not None:
            raise Unavailable(self.problem)
        try:
            result = task()
        except Refused as refusal:
            self._faults.shared_errors += 1
            raise Refused(self._describe(refusal)) from None
        except Exception as error:
            self._trip(error)
            raise Unavailable(self._describe(error)) from None
        self._retry_s = RETRY_S
        return result

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _trip(self, error: Exception) -> None:
        with self._changed:
            self._faults.shared_errors += 1
            if self.problem is None or not self._tried:
                logger.warning("going on without the shared tier: %s", self._describe(error))
            if self.problem is None:  # One that connects and then fails is tried ever less often.
                self._retry_s = min(2 * self._retry_s, MAX_RETRY_S)
            self.problem, self._tried = self._describe(error), True
            self._changed.notify_all()

    def _reconnect(self) -> None:
        while True:
            try:
                self._connect()
            except Exception as error:
                self._trip(error)
            else:
                with self._changed:
                    if self._tried:
                        logger.info("the shared tier is back")
                    self.problem, self._tried = None, True
                    self._changed.notify_all()
            with self._changed:
                self._changed.wait_for(lambda: self.problem or self._closed)
                if self._changed.wait_for(lambda: self._closed, self._retry_s):
                    return

    def _describe(self, error: Exception) -> str:
        return f"{self._url}: {self._url.redact(str(error) or type(error).__name__)[:300]}"
