"""Links the drives' records into prefixes, and finds the records that are of no use."""

import heapq
import struct
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import lru_cache
from operator import itemgetter

import numpy as np
from msgspec import Struct, field

from radixkv.core.namespace import MAX_BLOCK_BYTES, Namespace, block_digest
from radixkv.core.slots import DISK_SLOT, Offsets, stored_size
from radixkv.radix.node import Run
from radixkv.tiers.disk.database import DamagedIndex
from radixkv.tiers.disk.drive import Drive
from radixkv.tiers.disk.records import KEY, Record
from radixkv.tiers.state.allocator import gaps

RECORDS_PER_STEP = 64

_DISK_SLOT = struct.Struct("<qqQ32sHH")
_stored_size = lru_cache(1024)(stored_size)


class Chain(Struct, gc=False, eq=False):
    """Blocks that follow one another on one drive, branching off `parent` at depth `start`."""

    namespace: Namespace
    drive: int
    parent: "Chain | None"
    parent_digest: bytes
    is_orphan: bool
    """It, or a chain above it, follows a block that no drive has."""
    start: int
    stop: int
    taken: int
    """The depth up to which its slots have been handed over."""
    saved_at_ns: int = 0
    key: bytearray = field(default_factory=bytearray)
    slots: bytearray = field(default_factory=bytearray)

    def key_through(self, stop: int) -> bytes:
        """From the first block of the prefix, which an orphan does not know."""
        parts = [
            chain.key[: (end - chain.start) * chain.namespace.key_bytes]
            for chain, end in self.lineage(stop)
        ]
        return b"".join(parts)

    def lineage(self, stop: int) -> list[tuple["Chain", int]]:
        """The chains of its prefix to `stop`, parents first, each with how far it goes in it."""
        chains, chain = [(self, stop)], self
        while chain.parent is not None:
            chains.append((chain.parent, chain.start))
            chain = chain.parent
        return chains[::-1]

    def sizes(self) -> Offsets:
        """Of the slots from `taken` on."""
        return np.frombuffer(self.slots, DISK_SLOT)["size"].copy()

    def take(self, stop: int) -> Run:
        """Hand over the blocks from `taken` to `stop`, and their memory."""
        size = (stop - self.taken) * DISK_SLOT.itemsize
        run = Run(self.namespace, self.taken, np.frombuffer(self.slots[:size], DISK_SLOT))
        del self.slots[:size]
        self.taken = stop
        return run


class Recovery:
    """One pass over all drives' records, holding the digests of only two depths at a time."""

    def __init__(self, drives: Sequence[Drive]) -> None:
        self.useless_keys: list[list[bytes]] = [[] for _ in drives]
        """By drive: the records that are damaged, cleared, or on an earlier drive too."""
        self.damaged_records = 0
        """They are malformed, lack their parent, or have a slot past the end of the file."""
        self._drives = drives
        self._starts, self._stops = [array("q") for _ in drives], [array("q") for _ in drives]
        self._namespace: Namespace | None = None
        self._above: dict[bytes, Chain] = {}
        self._level: dict[bytes, Chain] = {}
        """The chains with a block at the depth before this one, and at this one, by its digest."""

    def chains(self) -> Iterator[Chain | None]:
        """Yield each chain when it is whole, and None now and then, so that no step is long."""
        with ExitStack() as scans:
            found = (scans.enter_context(closing(drive.scan())) for drive in self._drives)
            space, depth = b"", 0
            for count, (key, drive, record) in enumerate(heapq.merge(*found, key=itemgetter(0)), 1):
                next_space, next_depth, name = KEY.unpack(key)
                if next_depth != depth or next_space != space:
                    yield from self._end_level(depth)
                    if next_space != space or next_depth != depth + 1:
                        yield from self._end_level(depth + 1)
                    if next_space != space:
                        self._namespace = None
                    space, depth = next_space, next_depth
                if not self._link(drive, space, depth, name, record):
                    self.useless_keys[drive.number].append(key)
                if not count % RECORDS_PER_STEP:
                    yield None
            yield from self._end_level(depth)
            yield from self._end_level(depth + 1)

    def offsets(self, drive: Drive) -> Offsets:
        """Of the blocks that `chains` has found on it."""
        return np.frombuffer(self._starts[drive.number], np.int64)

    def holes(self, drive: Drive) -> tuple[Offsets, Offsets]:
        """The starts and stops of the space between those blocks."""
        stops = np.frombuffer(self._stops[drive.number], np.int64)
        try:
            return gaps(self.offsets(drive), stops, drive.file_bytes)
        except ValueError:
            raise DamagedIndex("two records claim the same slot", drive.number) from None

    def _end_level(self, depth: int) -> list[Chain]:
        """Return the chains that this depth did not extend."""
        above, self._above, self._level = self._above, self._level, {}
        return [chain for chain in above.values() if chain.stop == depth]

    def _link(
        self, drive: Drive, space: bytes, depth: int, name: bytes, record: Record | None
    ) -> bool:
        """Add a block to its chain, and return whether it is of use."""
        if record is None:
            return self._count_damage()
        if self._namespace is None and (named := record.namespace):
            if not (named.key_bytes and named.block_bytes):
                raise DamagedIndex("a namespace has empty blocks", drive.number)
            if named.block_bytes > MAX_BLOCK_BYTES:  # Compressed, they could still fit the file.
                return self._count_damage()
            self._namespace = named if drive.records.name(named.digest) == space else None
        namespace, digest = self._namespace, block_digest(record.parent, record.block_key)
        if digest in self._level or (namespace and drive.clears.cover(namespace)):
            return False

        chain = self._above.get(record.parent)
        if (
            namespace is None
            or record.namespace not in (None, namespace)
            or (chain is None and record.namespace is None)
            or (record.parent == namespace.digest) != (depth == 0)
            or len(record.block_key) != namespace.key_bytes
            or drive.records.name(digest) != name
        ):
            return self._count_damage()
        stored_bytes = record.stored_bytes or namespace.block_bytes
        size = _stored_size(namespace.block_bytes, stored_bytes)
        if not 0 <= record.offset <= drive.found_bytes - size:
            return self._count_damage()
        if chain is None or chain.stop > depth or chain.drive != drive.number:
            is_orphan = chain.is_orphan if chain else depth > 0
            chain = Chain(
                namespace, drive.number, chain, record.parent, is_orphan, depth, depth, depth
            )
        chain.stop += 1
        chain.saved_at_ns = record.saved_at_ns
        chain.key += record.block_key
        chain.slots += _DISK_SLOT.pack(
            record.offset, size, record.checksum, digest, size - stored_bytes, drive.number
        )
        self._level[digest] = chain
        self._starts[drive.number].append(record.offset)
        self._stops[drive.number].append(record.offset + size)
        return True

    def _count_damage(self) -> bool:
        self.damaged_records += 1
        return False
