"""Which leaf a tier gives up next."""

import heapq
from itertools import count
from typing import Protocol

from radixkv.radix.node import Node


class EvictionOrder(Protocol):
    """Ranks one tier's unpinned leaves. The tree offers no others, so none can orphan a block."""

    def offer(self, leaf: Node) -> None:
        """`leaf` may be evicted. Called again whenever it changes or is used."""

    def withdraw(self, node: Node) -> None:
        """`node` may not be evicted. It need not have been offered."""

    def first(self) -> Node | None:
        """The leaf to shorten next. It stays on offer."""


class LeastRecentlyUsed:
    """A heap by last use, whose outdated entries are skipped when they surface."""

    def __init__(self) -> None:
        self._heap: list[tuple[int, int, Node]] = []
        self._current: dict[Node, tuple[int, int, Node]] = {}
        self._arrivals = count()

    def offer(self, leaf: Node) -> None:
        entry = self._current.get(leaf)
        if entry is not None and entry[0] == leaf.used:
            return
        entry = self._current[leaf] = (leaf.used, next(self._arrivals), leaf)
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._current) + 16:
            self._heap = list(self._current.values())
            heapq.heapify(self._heap)

    def withdraw(self, node: Node) -> None:
        self._current.pop(node, None)

    def first(self) -> Node | None:
        while self._heap:
            entry = self._heap[0]
            if self._current.get(entry[2]) is entry:
                return entry[2]
            heapq.heappop(self._heap)
        return None
