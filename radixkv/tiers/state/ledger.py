"""Who has each slot. A slot is free, reserved for a copy, or resident in the tree."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from radixkv.config.settings import PolicySettings
from radixkv.core.namespace import Namespace
from radixkv.core.slots import DISK_SLOT, Offsets, encoded_alignment
from radixkv.core.stats import Faults, TierStats
from radixkv.radix.adaptive import LeastPromising
from radixkv.radix.eviction import BySalt, EvictionOrder, LeastRecentlyUsed
from radixkv.radix.node import Clock, Pin, Run, Slots
from radixkv.radix.slices import Slices
from radixkv.radix.slot_owners import SlotOwners
from radixkv.radix.sweeping_tree import Removal, SweepingTree
from radixkv.radix.tree import Tier
from radixkv.radix.use_history import UseHistory
from radixkv.tiers.state.allocator import Allocator, DriveAllocator
from radixkv.tiers.state.policy import Policy
from radixkv.tiers.state.quarantine import Quarantine
from radixkv.tiers.state.usage import UsageCounter
from radixkv.tiers.state.vacancy import Patience, Room, blocks_in_the_way

HOST, DISK, SHARED = 0, 1, 2
"""The shared tier is a source of blocks, and has no slots."""
TIER_NAMES = ("host", "disk", "shared")

EXTENT_BYTES = 256 << 20
"""Each extent costs a sidecar's client a round trip, which at 64 MiB took a fifth of a save."""
EXTENT_BLOCKS = 1024
MAX_EVICTIONS = 32
"""A caller that has evicted so many leaves at once makes do with the room that it has, if any."""


class Extent(NamedTuple):
    """The host slots of consecutive blocks, lent to a caller until it asks for the next extent."""

    start: int
    slots: Offsets
    tier: int = HOST
    """Where the blocks of a load came from."""


def by_drive(run: Run) -> Iterator[tuple[int, Run]]:
    """Cut blocks on disk wherever the next lies on another drive."""
    namespace, start, slots = run
    if len(slots):
        drives = slots["drive"]
        cuts = (drives[1:] != drives[:-1]).nonzero()[0] + 1
        for first, stop in pairwise((0, *cuts.tolist(), len(slots))):
            yield int(drives[first]), Run(namespace, start + first, slots[first:stop])


class Ledger:
    """The tree and the free space of the host and disk tiers, and what is counted about them.

    A slot goes from `reserve` either to `commit`, which makes it visible to lookups, or back by
    `release` or `discard`. Eviction never takes a pinned block. Nothing here waits or
    fails: a caller that gets fewer slots than it asked for tries again once something has been
    given back. It is not safe across threads, so the store's lock is held around every call.
    """

    def __init__(
        self, host_bytes: int, disk_bytes: int | Sequence[int], settings: PolicySettings
    ) -> None:
        """A disk of several drives has a size for each."""

        def policy(tier: int) -> EvictionOrder:
            if self.uses is None or settings.policy == "lru":
                return LeastRecentlyUsed()
            return LeastPromising.of_tier(self.uses, tier, clock)

        def order(tier: int) -> EvictionOrder:
            return BySalt(lambda: policy(tier)) if settings.salt_quota else policy(tier)

        drive_bytes = [disk_bytes] if isinstance(disk_bytes, int) else disk_bytes
        disk_bytes = sum(drive_bytes)
        self.settings, clock = settings, Clock()
        learns = settings.policy == "adaptive" or settings.disk_write_budget
        self.uses = UseHistory((host_bytes, disk_bytes)) if learns else None
        self.tree = SweepingTree(
            [Tier(np.int64, order(HOST), SlotOwners()), Tier(DISK_SLOT, order(DISK), SlotOwners())],
            clock,
        )
        self.drive_allocators = [DriveAllocator(size) for size in drive_bytes]
        self.allocators: tuple[Sequence[Allocator], ...] = (
            [Allocator(host_bytes)],
            self.drive_allocators,
        )
        """By tier, and then by drive."""
        self.tiers = (TierStats(host_bytes), TierStats(disk_bytes))
        self.slices = Slices()
        self.policy = Policy(
            self.tree, self.tiers, self.uses, self.slices, is_adaptive=settings.policy == "adaptive"
        )
        self.faults = Faults()
        self.stale_records: list[list[Run]] = [[] for _ in drive_bytes]
        """Blocks that have left each drive. Their records go before a write reuses a slot."""
        self.freed_in_recovery: list[Run] | None = None
        """Disk slots that the allocators get back when recovery ends. None at other times."""
        self.usage, self.quarantine = UsageCounter(), Quarantine(self.tree.pins)
        self.reading_bytes = 0
        self.on_insert: Callable[[bytes, Run], None] | None = None
        """Is told of blocks that have entered the tree, with the key that leads to them."""
        self.on_over_quota: Callable[[Namespace, bytes, int], None] | None = None
        """Is told of a key whose blocks from some depth on were lost to their salt's quota."""
        self.ttl_ns = int(settings.ttl * 1e9) if settings.ttl else None
        self._salt_quota = settings.salt_quota
        self._bytes_by_size: tuple[dict[int, int], ...] = ({}, {})

    def tick(self, now_ns: int) -> None:
        """Tell the ledger the time, which stamps later uses and expires old blocks."""
        self.tree.clock = max(self.tree.clock, now_ns)
        if self.uses:
            self.uses.wall_ns = now_ns
        if self.ttl_ns is not None:
            self.tree.expire_before(now_ns - self.ttl_ns)

    def sweep(self) -> bool:
        """Free one slice of the blocks that are cleared or expired. Return whether more remain."""
        self.take_back(self.tree.sweep())
        return self.tree.has_dead_blocks

    def purge(self, namespace: Namespace, key: bytes) -> None:
        """Free those of one prefix, whose blocks are about to be stored again."""
        self.take_back(self.tree.purge(namespace, key))

    def allowance(self, tier: int) -> int:
        """The most that one salt may have in `tier`."""
        capacity = self.tiers[tier].capacity_bytes
        return int(capacity * self._salt_quota) if self._salt_quota else capacity

    def fits(self, tier: int, namespace: Namespace, blocks: int) -> bool:
        return blocks * namespace.slot_bytes <= self.allowance(tier)

    def room(self, tier: int, salt: bytes) -> tuple[int, bytes | None]:
        """The bytes that a salt can take without evicting, and the salt if its quota is why."""
        in_tier = self.tiers[tier].capacity_bytes - self.tiers[tier].used_bytes
        in_quota = self.allowance(tier) - self.usage.by_salt[salt][tier]
        return (in_quota, salt) if in_quota < in_tier else (in_tier, None)

    def busy(self, tier: int) -> bool:
        """Whether anything is held in `tier` that will be given back."""
        return bool(self.tree.pins[tier] or self.tiers[tier].reserved_bytes)

    def extent_blocks(self, namespace: Namespace) -> int:
        """The most that one load or save reserves at a time, which leaves room for others."""
        size = min(EXTENT_BYTES, self.allowance(HOST) // 4)
        return max(1, min(size // namespace.slot_bytes, EXTENT_BLOCKS))

    def reading_room(self, namespace: Namespace) -> int:
        """Reads in flight may take half of the host tier, so that stuck ones cannot take it all."""
        room = self.tiers[HOST].capacity_bytes // 2 - self.reading_bytes
        return max(room // namespace.slot_bytes, 0 if self.reading_bytes else 1)

    @contextmanager
    def sparing(self, tier: int, namespace: Namespace, key: bytes) -> Iterator[list[Pin]]:
        """Keep the slices of a prefix from evicting each other, if they all fit.

        To the adaptive policy, what has just been saved is often worth the least. It yields a pin
        for each of the `Slices`, or none.
        """
        pins = []
        if len(slices := self.slices.of(namespace)) > 1:
            size_bytes = namespace.blocks(key) * sum(each.slot_bytes for each in slices)
            if self.room(tier, namespace.salt)[0] < size_bytes <= self.allowance(tier):
                pins = [self.tree.pin(each, key, tier) for each in slices]
        try:
            yield pins
        finally:
            for pin in pins:
                self.unpin(pin)

    def reserve(
        self,
        tier: int,
        namespace: Namespace,
        count: int,
        drive: int = 0,
        sizes: Offsets | None = None,
        *,
        may_evict: bool = True,
        keeps_retained: bool = False,
    ) -> Offsets:
        """Return `count` slots, evicting as needed, or fewer: none only if the rest is pinned.

        Blocks that are encoded for the disk bring the `sizes` of their slots. Without `may_evict`,
        it takes only those that are free. `keeps_retained` treats retained blocks as pinned.
        """

        def take(first: int) -> Offsets:
            if sizes is None:
                return allocator.take(size, count - first)
            return allocator.take_packed(sizes[first:count], alignment)

        allocator = self.allocators[tier][drive]
        size = alignment = namespace.slot_bytes
        if sizes is not None:
            size, alignment = int(sizes.max()), encoded_alignment(namespace.block_bytes)
        wanted = Room(tier, drive, size, alignment, keeps_retained)
        if not may_evict:
            count = min(count, max(self.room(tier, namespace.salt)[0], 0) // size)
        elif self._salt_quota:
            count = self._fit_quota(wanted, namespace.salt, count)
        if len(slots := take(0)) < count and may_evict:
            slots = self._make_room(wanted, count, slots, take)
        taken_bytes = len(slots) * size if sizes is None else int(sizes[: len(slots)].sum())
        self.count_reserved(tier, namespace, taken_bytes)
        return slots

    def count_reserved(self, tier: int, namespace: Namespace, size_bytes: int) -> None:
        """Count slots that have gone from free to reserved, or back if the size is negative."""
        self.tiers[tier].used_bytes += size_bytes
        self.tiers[tier].reserved_bytes += size_bytes
        self.usage.add(namespace, tier, size_bytes)
        by_size, size = self._bytes_by_size[tier], namespace.block_bytes
        by_size[size] = by_size.get(size, 0) + size_bytes
        if not by_size[size]:
            del by_size[size]

    def evict(
        self, tier: int, size_bytes: int, salt: bytes | None = None, *, keeps_retained: bool = False
    ) -> list[Run]:
        """Free up to about `size_bytes` of one leaf, if any is not pinned, and return what went.

        The other slices of those blocks would be of no use, so they go too.
        """
        leaf = self.tree.orders[tier].first(salt)
        if leaf is None or (keeps_retained and self.tree.is_retained(leaf)):
            return []
        namespace, is_expired = leaf.namespace, self.tree.is_expired(leaf)
        # The same prefix in another slice may have been saved since this one was cleared.
        slices = self.slices.of(namespace) if self.tree.has(leaf) else (namespace,)
        others = [each for each in slices if each != namespace]
        is_over_quota = salt is not None and self.tree.has(leaf)
        key = leaf.prefix(len(leaf.slots[tier])) if others or is_over_quota else b""
        own_share = namespace.slot_bytes / sum(each.slot_bytes for each in slices)
        runs = [self.tree.evict_tail(leaf, tier, math.ceil(size_bytes * own_share))]
        for other in others:
            runs += self.tree.evict_from(other, key, tier, runs[0].start)
        self._free_evicted(tier, runs, is_expired=is_expired)
        if is_over_quota:
            for run in runs:
                self._tell_of_quota(run.namespace, key, run.start)
        return runs

    def note_left_out(self, namespace: Namespace, key: bytes, stored_blocks: int) -> None:
        """A save has ended without the blocks of `key` past `stored_blocks`."""
        free_bytes, limiting_salt = self.room(max(HOST, DISK, key=self.allowance), namespace.salt)
        lacking_bytes = (namespace.blocks(key) - stored_blocks) * namespace.slot_bytes
        if limiting_salt is not None and free_bytes < lacking_bytes:
            self._tell_of_quota(namespace, key, stored_blocks)

    def release(self, tier: int, namespace: Namespace, slots: Slots) -> None:
        """Free reserved slots, which no copy may touch any more."""
        run = Run(namespace, 0, slots)
        if tier == HOST:
            self.allocators[HOST][0].give(slots, namespace.slot_bytes)
        elif self.freed_in_recovery is None:
            self.give_to_drives(run)
        else:
            self.freed_in_recovery.append(run)
        self.count_reserved(tier, namespace, -run.size_bytes)

    def commit(self, tier: int, key: bytes, run: Run) -> None:
        """Make reserved slots resident. Any that the tree refuses are freed."""
        self.tiers[tier].stored_blocks += self.insert(tier, key, run)

    def insert(self, tier: int, key: bytes, run: Run, used: int | None = None) -> int:
        """Like `commit`, but not counted as stored. Return how many blocks the tree took."""
        self.purge(run.namespace, key)
        refused = self.tree.insert(key, tier, run, used)
        self.tiers[tier].reserved_bytes -= run.size_bytes - refused.size_bytes
        if len(refused.slots):
            self.discard(tier, refused)
        if self.on_insert and len(refused.slots) < len(run.slots):
            self.on_insert(key, run)
        return len(run.slots) - len(refused.slots)

    def give_to_drives(self, run: Run) -> None:
        for drive, part in by_drive(run):
            self.allocators[DISK][drive].give(part.slots["offset"], part.slots["size"])

    def discard(self, tier: int, run: Run) -> None:
        """Free reserved slots that were filled in vain."""
        if tier == DISK:
            self._mark_stale(run)
        self.release(tier, run.namespace, run.slots)

    def unpin(self, pin: Pin | None) -> None:
        self.tree.unpin(pin)
        for tier, run, *_ in self.quarantine.take_ended():
            self.release(tier, run.namespace, run.slots)

    def take_back(self, removals: Iterable[Removal]) -> None:
        """Free slots that have left the tree, or hold them until no copy can be touching them."""
        for removal in removals:
            tier, run, is_expired, _ = removal
            self.tiers[tier].reserved_bytes += run.size_bytes
            self.tiers[tier].expired_blocks += is_expired * len(run.slots)
            if tier == DISK:
                self._mark_stale(run)
            if self.quarantine.holds(removal):
                self.quarantine.add(removal)
            else:
                self.release(tier, run.namespace, run.slots)
        self.policy.note_removals()

    def drop_damaged(self, key: bytes, block: Run) -> None:
        """Remove a block that failed its check, with all that follows it, from the disk tier."""
        key = block.namespace.head(key, block.stop)
        present = self.tree.slots(block.namespace, key, DISK, block.start)
        if present.tobytes() != block.slots.tobytes():
            return  # Another load has found it already.
        self.faults.damaged_blocks += 1
        self.take_back(self.tree.remove(block.namespace, key, DISK))

    def _mark_stale(self, run: Run) -> None:
        for drive, part in by_drive(run):
            self.stale_records[drive].append(part)

    def _tell_of_quota(self, namespace: Namespace, key: bytes, start: int) -> None:
        """Blocks that the disk still has are not lost."""
        if self.on_over_quota is not None:
            start = max(start, self.tree.match(namespace, key)[DISK])
            if start < namespace.blocks(key):
                self.on_over_quota(namespace, key, start)

    def _fit_quota(self, wanted: Room, salt: bytes, count: int) -> int:
        """Evict the salt's own blocks to make room in its quota, and return how many then fit."""
        tier, size, evictions = wanted.tier, wanted.size_bytes, 0
        evict = partial(self.evict, tier, salt=salt, keeps_retained=wanted.keeps_retained)
        while (room := self.allowance(tier) - self.usage.by_salt[salt][tier]) < count * size:
            is_enough = evictions >= MAX_EVICTIONS and room >= size
            if is_enough or not (runs := evict(count * size - room)):
                return max(room // size, 0)
            evictions += len(runs)
        return count

    def _make_room(
        self, room: Room, count: int, slots: Offsets, take: Callable[[int], Offsets]
    ) -> Offsets:
        """Evict, and add what `take` then finds to `slots`, until they are `count`."""
        spaces, evictions = self.allocators[room.tier], 0
        sizes = self._bytes_by_size[room.tier]
        order = self.tree.orders[room.tier]
        patience = Patience(room.size_bytes, spaces[room.drive], len(spaces), sizes, order)
        evict = partial(self.evict, room.tier, keeps_retained=room.keeps_retained)
        while (missing := count - len(slots)) and (evictions < MAX_EVICTIONS or missing == count):
            if is_by_address := patience.has_run_out:
                keeps_retained = room.keeps_retained or patience.spares_retained
                runs = self._vacate(room._replace(keeps_retained=keeps_retained))
                evictions += MAX_EVICTIONS // 2  # The search costs about that much.
            elif not (runs := evict(missing * room.size_bytes)):
                break
            taken = take(len(slots))
            slots, evictions = np.append(slots, taken), evictions + len(runs)
            if len(taken) or is_by_address:
                patience.renew(has_slot=len(taken) > 0)
            else:
                patience.spend(runs)
        return slots

    def _vacate(self, room: Room) -> list[Run]:
        tier, runs = room.tier, list[Run]()
        in_the_way = blocks_in_the_way(self.tree, self.allocators[tier][room.drive], room)
        for node, depth in in_the_way.items():
            runs += self.tree.drop_from(node, depth - node.start, tier)[0]
        self._free_evicted(tier, runs)
        return runs

    def _free_evicted(self, tier: int, runs: list[Run], *, is_expired: bool = False) -> None:
        if not is_expired:
            self.tiers[tier].evicted_blocks += sum(len(run.slots) for run in runs)
        self.take_back(Removal(tier, run, is_expired) for run in runs)
