"""Remembers blocks after they have gone, and what became of them."""

import numpy as np

from radixkv.core.events import Cleared
from radixkv.core.namespace import Namespace
from radixkv.core.outcome import REASONS
from radixkv.insight.hashing import Hashes

ENTRIES = 1 << 20

_ENTRY = np.dtype(
    [("hash", "u8"), ("used_at", "f8"), ("model", "u4"), ("salt", "u4"), ("fate", "u1")]
)


class History:
    """A fixed table in which a block overwrites whichever had its place.

    A hash stands for its whole prefix, so one surviving block vouches for all those before it.
    """

    def __init__(self, ttl_s: float | None) -> None:
        self._entries = np.zeros(ENTRIES, _ENTRY)
        self._ttl_s = ttl_s or np.inf

    def add(self, namespace: Namespace, hashes: Hashes, at: float, fate: str = "evicted") -> None:
        """`fate` is what it means if these blocks are found missing."""
        entry = (0, at, _tag(namespace.model), _tag(namespace.salt), REASONS.index(fate))
        places = _places(hashes)
        self._entries[places] = np.array(entry, _ENTRY)
        self._entries["hash"][places] = hashes

    def clear(self, cleared: Cleared) -> None:
        covered = self._entries["hash"] != 0
        for name, digest in cleared._asdict().items():
            if digest is not None:
                covered &= self._entries[name] == _tag(digest)
        self._entries["fate"][covered] = REASONS.index("cleared")

    def recall(self, hashes: Hashes, at: float) -> tuple[int, str]:
        """How many of these consecutive blocks were here once, and why the first is not."""
        entries = self._entries[_places(hashes)]
        known = np.flatnonzero(entries["hash"] == hashes)
        if not len(known):
            return 0, "new"
        first = entries[known[0]]
        fate = REASONS[first["fate"]]
        if fate == "evicted" and at - first["used_at"] > self._ttl_s:
            fate = "expired"  # Even if it was evicted sooner: more room would not have kept it.
        return int(known[-1]) + 1, fate


def _places(hashes: Hashes) -> Hashes:
    return hashes % np.uint64(ENTRIES)


def _tag(digest: bytes) -> int:
    return int.from_bytes(digest[:4], "little")
