"""What objects are called. docs/formats.md describes it, and stored objects depend on it."""

from typing import NamedTuple

from radixkv.core.events import Cleared
from radixkv.core.namespace import Namespace, block_digest

ROOT = "radixkv-1/"
_LABEL_BYTES = 16
_HINT_BYTES = 4


class Stem(NamedTuple):
    """The start of the name of every object that has a given block."""

    text: str
    is_whole: bool
    """The block ends its group, so this is the name itself."""


class Chain:
    """A prefix's blocks, in groups. An object holds a group, or as much of it as was saved."""

    def __init__(self, namespace: Namespace, key: bytes, group_blocks: int) -> None:
        self.namespace = namespace
        # A hash says nothing of its depth, so such blocks cannot be grouped alike everywhere.
        self.group_blocks = 1 if namespace.by_key else group_blocks
        self.digests: list[bytes] = []
        self._folder, parent = _folder(namespace.model, namespace.salt), namespace.digest
        for block_key in namespace.split(key):
            self.digests.append(block_digest(parent, block_key))
            parent = parent if namespace.by_key else self.digests[-1]

    def stem(self, depth: int) -> Stem:
        first = depth - depth % self.group_blocks
        hints = b"".join(digest[:_HINT_BYTES] for digest in self.digests[first + 1 : depth + 1])
        text = self._folder + (self.digests[first] + hints).hex()
        return Stem(text, is_whole=depth + 1 == first + self.group_blocks)

    def groups(self, start: int, stop: int) -> list[range]:
        """The depths in each group that has any from `start` on, from its first, up to `stop`."""
        size = self.group_blocks
        return [range(at, min(at + size, stop)) for at in range(start - start % size, stop, size)]


def cleared_folder(cleared: Cleared) -> str:
    return ROOT if cleared.model is None else _folder(*filter(None, cleared))


def is_cleared(name: str, cleared: Cleared) -> bool:
    """For a name in the cleared folder."""
    return cleared.salt is None or f"/{cleared.salt[:_LABEL_BYTES].hex()}/" in name


def _folder(*digests: bytes) -> str:
    return ROOT + "".join(f"{digest[:_LABEL_BYTES].hex()}/" for digest in digests)
