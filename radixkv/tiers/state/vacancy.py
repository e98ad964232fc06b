"""Makes room for a large block in a tier whose free space is scattered among small ones.

Evicting in the policy's order until a large enough hole happened to appear could empty the tier.
"""

from collections.abc import Mapping
from itertools import count, islice
from operator import attrgetter
from typing import NamedTuple

from radixkv.core.slots import DISK_SLOT, round_up
from radixkv.radix.eviction import EvictionOrder
from radixkv.radix.node import Node, Run
from radixkv.radix.sweeping_tree import NODE_BLOCKS
from radixkv.radix.tree import PrefixTree
from radixkv.tiers.state.allocator import Allocator

PATIENCE_SLOTS, PATIENCE_LEAVES = 2, 32
"""With one slot, mixed workloads lost half a point of hit rate: the coldest are cheap to lose."""
RARE_SHARE = 1 / 8
PATIENCE_SEARCHES = 8
"""Then retained blocks may go too. If every slot has one, sparing them would empty the tier."""
MAX_HOLES = 16
MAX_SEEN_BLOCKS = 16_384
"""It looks beside so many of the largest holes, or until it has a choice and has read so many."""
MAX_FOLLOWERS = 64
"""A block that more nodes than this depend on stays where it is."""
LOSS_SLACK = 1.5
"""It takes the coldest of the choices that lose at most this many times the least."""


class Room(NamedTuple):
    """A slot that is wanted."""

    tier: int
    drive: int
    size_bytes: int
    alignment: int
    keeps_retained: bool


class Patience:
    """Tells when evicting in the policy's order has failed to give a slot.

    The order soon reaches a block of about the slot's size, if those are common. So it goes on
    until `PATIENCE_SLOTS` slots' worth of much smaller ones have gone for nothing. If they have
    under `RARE_SHARE` of the tier, it goes on only until enough bytes are free. In any case it
    gets `PATIENCE_LEAVES` leaves. The order spans all drives, so each adds to those limits.

    Within those leaves it never stops at a spare one, which costs nothing to lose. A search by
    address breaks resume points, and so makes more of them.
    """

    def __init__(
        self,
        slot_bytes: int,
        space: Allocator,
        drives: int,
        bytes_by_size: Mapping[int, int],
        order: EvictionOrder,
    ) -> None:
        self._slot_bytes, self._space, self._drives, self._order = slot_bytes, space, drives, order
        small_bytes = sum(held for size, held in bytes_by_size.items() if self._is_small(size))
        self._is_rare = small_bytes > (1 - RARE_SHARE) * sum(bytes_by_size.values())
        self._wasted_bytes = self._wasted_leaves = self._failed_searches = 0

    @property
    def spares_retained(self) -> bool:
        return self._failed_searches < PATIENCE_SEARCHES

    @property
    def has_run_out(self) -> bool:
        if self._wasted_leaves >= PATIENCE_LEAVES * self._drives:
            return True
        has_lost_enough = (
            self._is_rare and self._space.free_bytes >= self._slot_bytes
        ) or self._wasted_bytes >= PATIENCE_SLOTS * self._slot_bytes * self._drives
        return has_lost_enough and not ((leaf := self._order.first()) and leaf.mark.is_spare)

    def spend(self, evicted: list[Run]) -> None:
        """An eviction in the policy's order gave no slot."""
        small = [run for run in evicted if self._is_small(run.namespace.slot_bytes)]
        self._wasted_bytes += sum(run.size_bytes for run in small)
        self._wasted_leaves += 1

    def renew(self, *, has_slot: bool) -> None:
        """A slot was found, or else the search by address has failed too."""
        self._wasted_bytes = self._wasted_leaves = 0
        self._failed_searches = 0 if has_slot else self._failed_searches + 1
        self._is_rare &= has_slot

    def _is_small(self, size_bytes: int) -> bool:
        return 2 * size_bytes <= self._slot_bytes


class _Choice(NamedTuple):
    lost_bytes: int
    latest_use: int
    depths: dict[Node, int]
    """The nodes in the way, none below another, each with the depth from which it has to go."""


def blocks_in_the_way(tree: PrefixTree, space: Allocator, room: Room) -> dict[Node, int]:
    """Choose a slot beside one of the largest holes, where the least and the coldest is lost.

    Return the nodes to drop, each with the depth to drop from, or none if no such slot will do.
    """
    choices, seen_blocks = list[_Choice](), 0
    for start in _starts(space, room):
        near = tree.owners_near(room.tier, room.drive, start, start + room.size_bytes)
        depths = _occupants(near, space, room, start)
        is_kept = room.keeps_retained and any(map(tree.is_retained, depths))
        if depths and not is_kept and (choice := _choice(room.tier, depths)):
            choices.append(choice)
        seen_blocks += sum(NODE_BLOCKS + len(node.slots[room.tier]) for node in near)
        if choices and seen_blocks >= MAX_SEEN_BLOCKS:
            break
    if not choices:
        return {}
    most_bytes = LOSS_SLACK * min(choice.lost_bytes for choice in choices)
    cheap = (choice for choice in choices if choice.lost_bytes <= most_bytes)
    return min(cheap, key=attrgetter("latest_use")).depths


def _starts(space: Allocator, room: Room) -> list[int]:
    """Of the slots that have the first or the last byte of one of the largest holes."""
    size, alignment = room.size_bytes, room.alignment
    last = (space.capacity_bytes - size) // alignment * alignment
    starts = (
        min(max(at, 0), last)
        for start, stop in space.largest_holes(MAX_HOLES if last >= 0 else 0)
        for at in (start // alignment * alignment, round_up(stop - size, alignment))
    )
    return list(dict.fromkeys(starts))


def _occupants(near: list[Node], space: Allocator, room: Room, start: int) -> dict[Node, int]:
    """The depth of each node's first block in the slot, or nothing if any part of it is held."""
    stop, depths, spans = start + room.size_bytes, dict[Node, int](), []
    for node in near:
        for depth, first, last in _spans(node, room):
            if first < stop and last > start:
                if node.pins[room.tier]:
                    return {}
                depths.setdefault(node, depth)
                spans.append((first, last))
    for first, last in (*sorted(spans), (stop, stop)):
        if start < first and not space.is_free(start, first):
            return {}  # It is reserved.
        start = last
    return depths


def _spans(node: Node, room: Room) -> list[tuple[int, int, int]]:
    """The depth of each block that the node has on the drive, and its slot's start and stop."""
    slots, size = node.slots[room.tier], node.namespace.slot_bytes
    if slots.dtype != DISK_SLOT:
        return [(depth, at, at + size) for depth, at in enumerate(slots.tolist(), node.start)]
    places = zip(count(node.start), *(slots[name].tolist() for name in ("drive", "offset", "size")))
    return [(depth, at, at + size) for depth, drive, at, size in places if drive == room.drive]


def _choice(tier: int, depths: dict[Node, int]) -> _Choice | None:
    """What follows a block is lost with it."""
    followers: dict[Node, int] = {}
    for node in depths:
        below = list(islice(node.followers(tier), 1, MAX_FOLLOWERS + 2))
        if len(below) > MAX_FOLLOWERS:
            return None
        followers |= {each: each.start for each in below}
    lost_bytes = sum(
        (node.start + len(node.slots[tier]) - depth) * node.namespace.slot_bytes
        for node, depth in (depths | followers).items()
    )
    tops = {node: depth for node, depth in depths.items() if node not in followers}
    return _Choice(lost_bytes, max(node.used for node in tops), tops)
