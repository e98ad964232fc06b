"""A thread pool for work that may hang."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class Workers:
    """Unlike `ThreadPoolExecutor`'s, its threads cannot keep a process with a stuck disk alive."""

    def __init__(self, count: int, name: str) -> None:
        self.count = count
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._running: set[int] = set()
        self._threads = [
            threading.Thread(target=self._work, name=f"radixkv-{name}", daemon=True)
            for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def busy(self) -> int:
        return len(self._running)

    def is_current(self) -> bool:
        return threading.current_thread() in self._threads

    def submit(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._tasks.put((future, task))
        return future

    def close(self) -> None:
        """Let the threads end once the tasks submitted so far have."""
        for _ in range(self.count):
            self._tasks.put(None)

    def _work(self) -> None:
        while item := self._tasks.get():
            self._running.add(threading.get_ident())
            _run(*item)
            self._running.remove(threading.get_ident())
            del item  # An idle thread must not keep an engine's pages alive.


def _run(future: Future[T], task: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(task())
        except Exception as error:
            future.set_exception(error)
