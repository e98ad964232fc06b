"""What the prefix tree is made of.

A store has millions of nodes, and a full garbage collection holds the GIL while it visits every
object that it tracks. So nodes and marks are of types that it does not track, and they hold only
what it soon stops tracking: tuples and dicts of such objects, bytes and arrays, but no list. In
return, a tree has to break its own cycles.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec import Struct
from numpy.typing import NDArray

from radixkv.core.namespace import Namespace
from radixkv.core.slots import DISK_SLOT
from radixkv.radix import sharded_dict
from radixkv.radix.sharded_dict import ShardedDict

Slots = NDArray[Any]
"""An entry for each block. The tier's owner chooses the dtype; the tree never looks inside."""


class Clock(Struct, gc=False):
    """Stamps each use. A tree shares it with its orders, which must not refer back to the tree."""

    now: int = 0

    def is_retained(self, node: "Node") -> bool:
        """A retention stamps its blocks with the time at which it ends."""
        return node.used > self.now


class Mark(Struct, frozen=True, gc=False):
    """What the adaptive policy knows of the last use of some blocks."""

    used_s: float = 0.0
    """On the policy's `AgeClock`."""
    signals: bytes = b""
    is_spare: bool = False
    """They are known to be of little or no use, and are the first to go."""


Marks = Sequence[tuple[int, Mark]]
"""The mark for the blocks up to each of some increasing depths."""


class Node(Struct, gc=False, eq=False):
    """A run of blocks without a fork, all of which were last used together.

    A root has no parent and no slots. Its key is empty, unless it is that of a detached subtree.
    """

    namespace: Namespace
    parent: "Node | None"
    start: int
    """The depth of its first block."""
    key: bytes
    slots: tuple[Slots, ...]
    """For each tier, the slots of as many of its leading blocks as that tier holds."""
    resident_children: tuple[int, ...]
    """For each tier, how many children have blocks in it."""
    pins: tuple[int, ...]
    """For each tier, how many pins end at it or below it."""
    used: int = 0
    """No child's stamp is later. A root's is that of its making."""
    mark: Mark = Mark()
    is_bookmarked: bool = False
    """It keeps its end, since it does not merge with what follows."""
    children: "dict[bytes, Node] | ShardedDict[bytes, Node]" = {}

    def __repr__(self) -> str:
        return f"<Node of blocks {self.start} to {self.stop}>"

    @property
    def blocks(self) -> int:
        return len(self.key) // self.namespace.key_bytes

    @property
    def stop(self) -> int:
        return self.start + len(self.key) // self.namespace.key_bytes

    @property
    def first_key(self) -> bytes:
        return self.key[: self.namespace.key_bytes]

    @property
    def residency(self) -> tuple[int, ...]:
        """What it adds to its parent's `resident_children`."""
        return tuple(int(len(slots) > 0) for slots in self.slots)

    def child_on(self, key: bytes) -> "Node | None":
        """The child that `key` enters, given that it passes through this node."""
        at = self.stop * self.namespace.key_bytes
        return self.children.get(key[at : at + self.namespace.key_bytes])

    def first_keys(self) -> Iterator[bytes]:
        """Those of its children, who may come and go meanwhile, as in a `ShardedDict`."""
        return iter(list(self.children) if isinstance(self.children, dict) else self.children)

    def ancestry(self) -> list["Node"]:
        """This node and its ancestors, deepest first."""
        nodes = [node := self]
        while node.parent is not None:
            nodes.append(node := node.parent)
        return nodes

    def lineage(self) -> list["Node"]:
        """The same, without the root."""
        return self.ancestry()[:-1]

    def followers(self, tier: int) -> Iterator["Node"]:
        """This node and those below it in `tier`, with their siblings. Parents come first."""
        yield self
        parents = [self]
        while parents:
            if (parent := parents.pop()).resident_children[tier]:
                for child in parent.children.values():
                    yield child
                    parents.append(child)

    def root(self) -> "Node":
        return self.ancestry()[-1]

    def prefix(self, blocks: int) -> bytes:
        """The key from the root through this node's first `blocks`."""
        above = [ancestor.key for ancestor in self.ancestry()[:0:-1]]
        return b"".join((*above, self.namespace.head(self.key, blocks)))

    def adopt(self, child: "Node") -> None:
        """It takes the place of any child that has the same first block."""
        children = self.children
        if isinstance(children, dict) and len(children) >= sharded_dict.SHARD_ENTRIES:
            children = self.children = ShardedDict([children], len(children))
        child.parent, children[child.first_key] = self, child

    def evictable(self, tier: int) -> bool:
        return len(self.slots[tier]) > 0 and not (self.resident_children[tier] or self.pins[tier])


@dataclass(slots=True, eq=False)
class Pin:
    """Keeps a prefix in one tier. Eviction starts from tails, so it names only the last node."""

    tier: int
    node: Node | None


class Run(NamedTuple):
    """Consecutive blocks of one prefix, from depth `start`."""

    namespace: Namespace
    start: int
    slots: Slots

    @property
    def stop(self) -> int:
        return self.start + len(self.slots)

    @property
    def size_bytes(self) -> int:
        if self.slots.dtype == DISK_SLOT:
            return int(self.slots["size"].sum())
        return len(self.slots) * self.namespace.slot_bytes
