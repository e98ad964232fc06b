"""A radix tree from prefixes to slots, in several tiers at once.

A key is a `bytes` run of whole blocks. Each tier holds only whole prefixes, so a match is one
depth per tier, and eviction shortens a leaf. Work grows with nodes, not with blocks.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from operator import itemgetter, sub
from typing import NamedTuple, TypeVar

import numpy as np
from msgspec.structs import replace
from numpy.typing import DTypeLike

from radixkv.core.namespace import Namespace
from radixkv.radix.eviction import EvictionOrder
from radixkv.radix.journal import Journal
from radixkv.radix.key_index import KeyIndex
from radixkv.radix.node import Clock, Mark, Marks, Node, Pin, Run, Slots
from radixkv.radix.roots import Roots
from radixkv.radix.slot_owners import SlotOwners

MAX_MERGED_BLOCKS = 1024
"""Splitting and merging copy a node, so merging stops here to keep both cheap."""
MAX_SEEN_CHILDREN = 1024
"""No step looks at more of a node's children. A system prompt may have millions."""

T = TypeVar("T")


class Tier(NamedTuple):
    slot_dtype: DTypeLike
    order: EvictionOrder
    owners: SlotOwners | None = None


class PrefixTree:
    """Tiers are numbered in the order given. Not safe across threads."""

    def __init__(self, tiers: Sequence[Tier], clock: Clock | None = None) -> None:
        self.keys = KeyIndex(self.has)
        self.journal = Journal()
        self.pins: list[set[Pin]] = [set() for _ in tiers]
        self.lost_bookmarks: list[Node] = []
        """Bookmarked nodes whose last block has left every tier, for their owner to take."""
        self.orders = [tier.order for tier in tiers]
        self._owners = [tier.owners for tier in tiers]
        self._no_slots = tuple(np.empty(0, tier.slot_dtype) for tier in tiers)
        self._zeros = (0,) * len(tiers)
        self._tiers = range(len(tiers))
        self._roots = Roots()
        self._expired_before = 0
        self._clock = clock or Clock()

    def __del__(self) -> None:
        for node in self.nodes():  # The garbage collector does not see these cycles.
            node.parent = None

    @property
    def clock(self) -> int:
        """The latest stamp. Its owner may move it forward, to make it a time."""
        return self._clock.now

    @clock.setter
    def clock(self, stamp: int) -> None:
        self._clock.now = stamp

    def match(self, namespace: Namespace, key: bytes) -> list[int]:
        """How many leading blocks of `key` each tier holds. Changes nothing."""
        return self._depths(*self._walk(namespace, key))

    def slots(self, namespace: Namespace, key: bytes, tier: int, start: int = 0) -> Slots:
        """A copy of the slots that `tier` has for `key`, from block `start` on."""
        path, matched = self._walk(namespace, key)
        parts = [
            node.slots[tier][max(start - node.start, 0) : matched - node.start]
            for node in path
            if node.stop > start
        ]
        return np.concatenate(parts) if parts else self._no_slots[tier]

    def touch(self, namespace: Namespace, key: bytes, until: int = 0, marks: Marks = ()) -> None:
        """Mark the known blocks of `key`, and no others, as used now or until a later stamp."""
        self.clock += 1
        path, pending = self._cut(namespace, key)[::-1], list(marks)[::-1]
        while path:
            node = path.pop()
            if pending:
                stop, mark = pending[-1]
                if stop < node.stop:
                    path.append(node)
                    node = self._split(node, stop - node.start)
                if stop == node.stop:
                    pending.pop()
                if mark.used_s >= node.mark.used_s:
                    node.mark = mark
            node.used = max(node.used, self.clock, until)
            self._review(node)
            self._absorb_parent(node)

    def end_retention(self, namespace: Namespace, key: bytes, coldest_from: int) -> None:
        """Bring the stamps of `key` that lie ahead back to now. The caller renews any that stand.

        From depth `coldest_from` on, blocks that nothing else continues become the first to go.
        """
        oldest = (leaf.used for order in self.orders if (leaf := order.oldest()))
        coldest = max(min([self.clock, *oldest]) - 1, self._expired_before)
        self._cut(namespace, namespace.head(key, coldest_from))
        path, is_tail = self._cut(namespace, key), True
        for node in reversed(path):
            own_children = 0 if node is path[-1] else 1
            is_tail = is_tail and node.start >= coldest_from and len(node.children) == own_children
            # Blocks that were saved before the clock was set back lie ahead too, with no hold.
            below = (child.used for child in islice(node.children.values(), MAX_SEEN_CHILDREN))
            node.used = max([min(node.used, coldest if is_tail else self.clock), *below])
            if is_tail:
                node.mark = replace(node.mark, is_spare=True)
            self._review(node)

    def bookmark(self, namespace: Namespace, key: bytes) -> Node:
        """Return a node that ends with the stored prefix `key`, for as long as it is bookmarked."""
        node = self._cut(namespace, key)[-1]
        node.is_bookmarked = True
        return node

    def mark(self, node: Node, mark: Mark) -> None:
        """Change a node's mark without using it."""
        node.mark = mark
        self._review(node)

    def has(self, node: Node) -> bool:
        """Whether a walk can reach the node."""
        is_linked = node.parent is not None and node.parent.children.get(node.first_key) is node
        return is_linked and not self.is_expired(node)

    def is_expired(self, node: Node) -> bool:
        return node.used < self._expired_before and not any(node.pins)

    def is_retained(self, node: Node) -> bool:
        return self._clock.is_retained(node)

    def root(self, namespace: Namespace) -> Node | None:
        return self._roots.get(namespace)

    def path(self, namespace: Namespace, key: bytes) -> list[tuple[int, Node]]:
        """The nodes that `key` enters, each with the depth at which it leaves them."""
        path, matched = self._walk(namespace, key)
        return [(min(node.stop, matched), node) for node in path]

    def insert(self, key: bytes, tier: int, run: Run, used: int | None = None) -> Run:
        """Make `run` resident under `key`, and return the leading part that was refused.

        Blocks that the tier already has are refused, since the first commit wins. The whole run
        is refused if the tier lacks a block before it.
        """
        namespace = run.namespace
        key = namespace.head(key, run.stop)
        path, matched = self._walk(namespace, key)
        depth = self._depths(path, matched)[tier]
        if not run.start <= depth < run.stop:
            return run
        path = self._cut_at(path, matched)
        if not path or path[-1].stop < run.stop:
            path.append(self._grow(namespace, path, key, self.clock if used is None else used))
        for node in path:
            if node.stop > depth:
                held = node.slots[tier]
                added = run.slots[node.start + len(held) - run.start : node.stop - run.start]
                self._set_slots(node, tier, np.concatenate((held, added)))
        self._absorb_parent(path[-1])
        return run._replace(slots=run.slots[: depth - run.start])

    def pin(self, namespace: Namespace, key: bytes, tier: int) -> Pin:
        """Keep what `tier` now has of `key` from being evicted."""
        path, matched = self._walk(namespace, key)
        path = self._cut_at(path, self._depths(path, matched)[tier])
        pin = Pin(tier, None)
        self.pins[tier].add(pin)
        self._place(pin, path[-1] if path else None)
        return pin

    def unpin(self, pin: Pin | None) -> None:
        """Release a pin. Releasing it again does nothing."""
        if pin is not None:
            self.pins[pin.tier].discard(pin)
            node = pin.node
            self._place(pin, None)
            if node is not None:
                self._tidy(node)

    def pinned_blocks(self, tier: int) -> int:
        pinned = {node for pin in self.pins[tier] if pin.node for node in pin.node.lineage()}
        return sum(node.blocks for node in pinned)

    def evict(self, tier: int, size_bytes: int, salt: bytes | None = None) -> Run | None:
        """Take blocks worth up to about `size_bytes` from the tail of the tier's coldest leaf."""
        leaf = self.orders[tier].first(salt)
        return None if leaf is None else self.evict_tail(leaf, tier, size_bytes)

    def evict_tail(self, leaf: Node, tier: int, size_bytes: int) -> Run:
        wanted = -(-size_bytes // leaf.namespace.slot_bytes)
        return self._shorten(leaf, tier, max(len(leaf.slots[tier]) - wanted, 0))

    def evict_from(self, namespace: Namespace, key: bytes, tier: int, start: int) -> list[Run]:
        """Take the blocks of `key` from depth `start` on, as far as nothing else needs them."""
        runs: list[Run] = []
        while True:
            path, matched = self._walk(namespace, key)
            if (depth := self._depths(path, matched)[tier]) <= start:
                return runs
            leaf = next(node for node in reversed(path) if node.start < depth)
            if not leaf.evictable(tier) or leaf.start + len(leaf.slots[tier]) > depth:
                return runs
            runs.append(self._shorten(leaf, tier, max(start - leaf.start, 0)))
            if runs[-1].start == start:
                return runs

    def drop(self, namespace: Namespace, key: bytes, tier: int) -> tuple[list[Run], list[Pin]]:
        """Remove the last block of `key`, and all that follows it, from `tier`, pinned or not.

        Return those blocks and the pins that covered some. The pins go on keeping what is left.
        """
        node = self._walk(namespace, key)[0][-1]
        return self.drop_from(node, namespace.blocks(key) - 1 - node.start, tier)

    def drop_from(self, node: Node, keep: int, tier: int) -> tuple[list[Run], list[Pin]]:
        """Like `drop`, from after the node's first `keep` blocks. It visits all its followers."""
        above = self._split(node, keep) if keep else node.parent
        assert above is not None
        dropped = [each for each in node.followers(tier) if len(each.slots[tier])]
        pins = [pin for _, pin in self._lift_pins(node, tier)]
        # Deepest first, and no tidying until the end, since that would merge dropped nodes.
        runs = [Run(node.namespace, each.start, each.slots[tier]) for each in dropped]
        for each in reversed(dropped):
            self._set_slots(each, tier, self._no_slots[tier])
            self._trim(each)
        self._tidy(above)
        return runs, pins

    def owners_near(self, tier: int, drive: int, start: int, stop: int) -> list[Node]:
        """See `SlotOwners.near`."""
        owners = self._owners[tier]
        return owners.near(drive, start, stop) if owners else []

    def namespaces(self) -> Iterator[Namespace]:
        return self._roots.namespaces()

    def roots(self) -> Iterator[Node]:
        return filter(None, map(self._roots.get, self._roots.namespaces()))

    def nodes(self) -> Iterator[Node]:
        """Every node, parents first. Roots, which hold no blocks, are included."""
        stack = list(self.roots())
        while stack:
            yield (node := stack.pop())
            stack.extend(node.children.values())

    def _walk(self, namespace: Namespace, key: bytes) -> tuple[list[Node], int]:
        """The nodes that `key` enters, and how many of its blocks they match."""
        path: list[Node] = []
        node, at, width = self.root(namespace), 0, namespace.key_bytes
        while node is not None and (node := node.children.get(key[at : at + width])):
            if node.used < self._expired_before and self.is_expired(node):
                break
            path.append(node)
            if not key.startswith(node.key, at):
                at += common_bytes(node.key, memoryview(key)[at:])
                break
            at += len(node.key)
        return path, at // width

    def _cut(self, namespace: Namespace, key: bytes) -> list[Node]:
        """Like `_walk`, but split the last node so that the path ends where the match does."""
        return self._cut_at(*self._walk(namespace, key))

    def _cut_at(self, path: list[Node], depth: int) -> list[Node]:
        while path and path[-1].start >= depth:
            path.pop()
        if path and path[-1].stop > depth:
            path[-1] = self._split(path[-1], depth - path[-1].start)
        return path

    def _depths(self, path: list[Node], matched: int) -> list[int]:
        """How many of the blocks that a walk matched each tier holds."""
        depths = [0] * len(self._tiers)
        for tier in self._tiers:
            if path and len(path[0].slots[tier]):
                for node in reversed(path):
                    if held := len(node.slots[tier]):
                        depths[tier] = min(node.start + held, matched)
                        break
        return depths

    def _new_node(self, namespace: Namespace, start: int, key: bytes, used: int) -> Node:
        return Node(namespace, None, start, key, self._no_slots, self._zeros, self._zeros, used)

    def _grow(self, namespace: Namespace, path: list[Node], key: bytes, used: int) -> Node:
        if (parent := path[-1] if path else self._roots.get(namespace)) is None:
            self._roots.add(parent := self._new_node(namespace, 0, b"", self.clock))
        assert parent.child_on(key) is None, "dead blocks were not purged"
        # The parent's namespace is equal, and to share it leaves the collector one for the tree.
        rest = key[parent.stop * namespace.key_bytes :]
        parent.adopt(leaf := self._new_node(parent.namespace, parent.stop, rest, used))
        leaf.mark = replace(parent.mark, is_spare=False) if parent.mark.is_spare else parent.mark
        self.keys.add(leaf)
        for node in path:
            if node.used < used:  # Or else it could expire before the blocks that need it.
                node.used = used
                self._review(node)
        return leaf

    def _split(self, tail: Node, blocks: int) -> Node:
        """Return a new parent with the first `blocks`. Pins and children stay with the tail."""
        namespace, parent = tail.namespace, tail.parent
        assert parent is not None
        head = self._new_node(namespace, tail.start, namespace.head(tail.key, blocks), tail.used)
        head.mark, head.pins = tail.mark, tail.pins
        for tier, slots in enumerate(tail.slots):
            self._assign(head, tier, slots[:blocks].copy())
            self._assign(tail, tier, slots[blocks:].copy())
        tail.start, tail.key = head.stop, tail.key[len(head.key) :]
        parent.adopt(head)
        head.adopt(tail)
        head.resident_children = tail.residency
        self.keys.move(head.key, tail, head)
        self._review(head)
        self._review(tail)
        return head

    def _absorb_parent(self, tail: Node) -> None:
        """Undo a split, if nothing tells the two nodes apart any more."""
        head = tail.parent
        if head is None or head.parent is None or len(head.children) > 1 or head.is_bookmarked:
            return
        if (head.used, head.mark, head.pins) != (tail.used, tail.mark, tail.pins):
            return
        if head.blocks + tail.blocks > MAX_MERGED_BLOCKS:
            return
        for tier, slots in enumerate(head.slots):
            if len(slots):
                self._assign(tail, tier, np.concatenate((slots, tail.slots[tier])))
                self._assign(head, tier, self._no_slots[tier])
        tail.start, tail.key = head.start, head.key + tail.key
        head.parent.adopt(tail)
        self.keys.move(head.key, head, tail)
        self._review(tail)

    def _shorten(self, leaf: Node, tier: int, keep: int) -> Run:
        slots = leaf.slots[tier]
        run = Run(leaf.namespace, leaf.start + keep, slots[keep:])
        self._set_slots(leaf, tier, slots[:keep].copy())
        self._tidy(self._trim(leaf))
        return run

    def _trim(self, node: Node) -> Node:
        """Forget the blocks that no tier holds. Return the node, or its parent if that was all."""
        kept = node.namespace.head(node.key, max(map(len, node.slots)))
        if len(kept) < len(node.key):
            self._forget(node, node.key[len(kept) :])
        if kept or (parent := node.parent) is None:
            node.key = kept
            return node
        del parent.children[node.first_key]
        return parent

    def _forget(self, node: Node, key: bytes) -> None:
        """The node's last blocks, which have this key, have left every tier."""
        self.keys.move(key, node, None)
        if node.is_bookmarked:
            node.is_bookmarked = False
            self.lost_bookmarks.append(node)

    def _unlink(self, node: Node) -> None:
        """Take an unpinned node from its parent, with all that lies below it."""
        parent = node.parent
        assert parent is not None
        del parent.children[node.first_key]
        parent.resident_children = tuple(map(sub, parent.resident_children, node.residency))
        self._review(parent)

    def _tidy(self, node: Node) -> None:
        if len(node.children) == 1:
            self._absorb_parent(*node.children.values())
        elif node.parent is None and not node.children:
            self._roots.discard(node)

    def _set_slots(self, node: Node, tier: int, slots: Slots) -> None:
        change = (len(slots) > 0) - (len(node.slots[tier]) > 0)
        self.journal.note(node, tier, len(slots))
        self._assign(node, tier, slots)
        self._review(node)
        if change and (parent := node.parent) is not None:
            counts = parent.resident_children
            parent.resident_children = _replaced(counts, tier, counts[tier] + change)
            self._review(parent)

    def _assign(self, node: Node, tier: int, slots: Slots) -> None:
        if owners := self._owners[tier]:
            owners.update(node, node.slots[tier], slots)
        if not len(slots):
            slots = self._no_slots[tier]
            self.orders[tier].withdraw(node)
        node.slots = _replaced(node.slots, tier, slots)

    def _lift_pins(self, top: Node, tier: int) -> list[tuple[bytes, Pin]]:
        """Move the pins at or below a node to its parent. Return each with the key that it had."""
        lifted = [
            (node.prefix(node.blocks), pin)
            for pin in (self.pins[tier] if top.pins[tier] else ())
            if (node := pin.node) and top in node.ancestry()
        ]
        lifted.sort(key=itemgetter(0))  # A set's order differs from run to run.
        for _, pin in lifted:
            self._place(pin, top.parent if top.start else None)
        return lifted

    def _place(self, pin: Pin, node: Node | None) -> None:
        for last, change in ((pin.node, -1), (node, 1)):
            if last is not None:
                for each in last.ancestry():
                    each.pins = _replaced(each.pins, pin.tier, each.pins[pin.tier] + change)
                self._review(last)
        pin.node = node

    def _review(self, node: Node) -> None:
        for tier, slots in enumerate(node.slots):
            if not len(slots):
                continue  # It was withdrawn as its last slot went.
            if node.evictable(tier):
                self.orders[tier].offer(node)
            else:
                self.orders[tier].withdraw(node)


def _replaced(values: tuple[T, ...], at: int, value: T) -> tuple[T, ...]:
    changed = list(values)
    changed[at] = value
    return tuple(changed)


def common_bytes(a: bytes, b: memoryview) -> int:
    size = min(len(a), len(b))
    differs = np.frombuffer(a, np.uint8, size) != np.frombuffer(b, np.uint8, size)
    first = int(differs.argmax())
    return first if differs[first] else size
