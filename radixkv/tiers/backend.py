"""What a `Store` stands on: the tiers in this process, or a sidecar."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from radixkv.core.events import Request
from radixkv.core.namespace import Prefix, Scope
from radixkv.core.outcome import Miss
from radixkv.core.slots import Bytes, Offsets
from radixkv.core.stats import Stats
from radixkv.transfer.arena import Arena

Copy = Callable[[int, Offsets, Bytes], None]
"""Copies blocks to or from pages. It takes the first one's depth, their slots, and the memory."""


class Depths(NamedTuple):
    """How many leading blocks every rank has."""

    in_host: int = 0
    stored: int = 0
    """On this machine."""
    with_shared: int = 0


class Backend(Protocol):
    """Safe across threads. Calls on the data path fail as misses; the others raise."""

    @property
    def max_block_bytes(self) -> int | None:
        """The most that one block may take in RAM, if that is known."""

    def page_lock(self, lock: Callable[[Arena], None]) -> None:
        """Apply `lock` to the arena, and to any that replaces it."""

    def match(self, prefixes: Sequence[Prefix], *, local: bool = False) -> list[Depths]: ...

    def known(self, scope: Scope, keys: bytes) -> list[bool]:
        """Which of the hashes packed in `keys` every rank has."""

    def resolve(self, scope: Scope, rank: int, keys: bytes, parent: bytes) -> Prefix:
        """Place as many leading hashes as belong on one path, which is at least one."""

    def load(
        self,
        prefix: Prefix,
        rank: int,
        copy: Copy,
        hurry: threading.Event | None,
        prompt_tokens: int,
    ) -> list[int]:
        """Return how many blocks were copied from each tier. With `hurry` set, never wait.

        Unless `prompt_tokens` is zero, the load counts as a request of that length.
        """

    def save(self, prefix: Prefix, rank: int, copy: Copy, hurry: threading.Event | None) -> int:
        """Return how many leading blocks are now stored."""

    def report(self, request: Request) -> Miss | None:
        """Return why it missed, if anyone is keeping track."""

    def prefetch(self, prefix: Prefix) -> Depths: ...

    def retain(self, prefix: Prefix, seconds: float) -> int: ...

    def clear(self, model: bytes | None, salt: bytes | None) -> int: ...

    def flush(self) -> None: ...

    def stats(self) -> Stats: ...

    def close(self) -> None:
        """Flush if that can be done, and free everything. No other call is in progress."""
