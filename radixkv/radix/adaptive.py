"""The adaptive policy's order of eviction, and its choice of what to admit."""

import math
from operator import attrgetter

from msgspec import Struct, field

from radixkv.radix.leaf_table import Minima, Places
from radixkv.radix.leaf_worths import LeafWorths
from radixkv.radix.lru_comparison import LruComparison
from radixkv.radix.node import Clock, Mark, Node
from radixkv.radix.reuse import ReuseModel
from radixkv.radix.signals import Signals
from radixkv.radix.use_history import UseHistory

UNTRIED_MARGIN = 2.0
MIN_REUSES = 64
"""Fewer say little about which blocks come back, so until it has seen them the policy is LRU."""
MAX_RELEASED = 64
"""In one call, of the leaves whose retention has ended. After a clock is set back, that is all."""


class LeastPromising(Struct, gc=False, eq=False):
    """Takes the leaf with the fewest expected hits for the time that it would be held.

    The oldest goes instead unless that one is clearly worse, so without evidence this is LRU. Spare
    leaves go before all others, and retained ones, whose stamps are ahead of `clock`, after.
    """

    _model: ReuseModel
    _lru_comparison: LruComparison
    _clock: Clock
    _worths: LeafWorths
    """Of the ordinary leaves that have signals. Those found on disk at start-up have none."""
    _places: Places = field(default_factory=Places)
    _spare: Minima = field(default_factory=Minima.of_stamps)
    _ordinary: Minima = field(default_factory=Minima.of_stamps)
    _retained: Minima = field(default_factory=Minima.of_stamps)

    @classmethod
    def of_tier(cls, uses: UseHistory, tier: int, clock: Clock) -> "LeastPromising":
        return cls(uses.model, uses.lru_comparisons[tier], clock, LeafWorths(uses))

    def __len__(self) -> int:
        return len(self._places)

    def offer(self, leaf: Node) -> None:
        queue = self._spare if leaf.mark.is_spare else self._ordinary
        if self._clock.is_retained(leaf):
            queue = self._retained
        at = self._places.of(leaf)
        for each in self._queues:
            each[at] = leaf.used if each is queue else each.blank
        if queue is self._ordinary and leaf.mark.signals:
            self._worths.add(at, leaf.mark)
        else:
            self._worths.remove(at)

    def withdraw(self, node: Node) -> None:
        if (at := self._places.remove(node)) is not None:
            for queue in self._queues:
                queue.clear(at)
            self._worths.remove(at)

    def first(self, salt: bytes | None = None) -> Node | None:
        self._end_retentions()
        if spare := self._head(self._spare):
            return spare
        if (oldest := self._head(self._ordinary)) is None:
            return self._head(self._retained)
        least = self._least() if oldest.mark.signals else None
        if least and self._worth(least) < self._worth(oldest) / self._margin:
            return least
        return oldest

    def oldest(self) -> Node | None:
        heads = map(self._head, self._queues)
        return min(filter(None, heads), key=attrgetter("used"), default=None)

    def declines(self, newcomer: Mark, salt: bytes | None, *, is_untried: bool) -> bool:
        """The newcomer must be clearly worse than every leaf, to be declined.

        An untried one would take most of the tier, on no evidence of its own. It has to be clearly
        better than a leaf that has been seen to come back.
        """
        worth = self._worths.of_newcomer(newcomer)
        if (leaf := self.first()) is None:
            return False
        if self._clock.is_retained(leaf):
            return True
        mark = leaf.mark
        if mark.is_spare or not mark.signals or self._lru_comparison.is_behind:
            return False
        if is_untried and Signals._make(mark.signals).visits:
            return worth < self._worth(leaf) * UNTRIED_MARGIN
        return worth < self._worth(self._least() or leaf) / self._margin

    def _end_retentions(self) -> None:
        for _ in range(MAX_RELEASED):
            if (leaf := self._head(self._retained)) is None or self._clock.is_retained(leaf):
                return
            self.offer(leaf)

    def _head(self, queue: Minima) -> Node | None:
        return self._places.leaf(queue.least())

    def _least(self) -> Node | None:
        return self._places.leaf(self._worths.least())

    def _worth(self, leaf: Node) -> float:
        return self._worths.of(self._places.of(leaf))

    @property
    def _queues(self) -> tuple[Minima, ...]:
        return self._spare, self._ordinary, self._retained

    @property
    def _margin(self) -> float:
        return self._lru_comparison.margin if self._model.recent_reuses >= MIN_REUSES else math.inf
