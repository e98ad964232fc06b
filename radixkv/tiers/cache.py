"""One engine's pages, attached to a store."""

import threading
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from radixkv.core.arguments import Integers, index_array, whole_number
from radixkv.core.hit import Hit
from radixkv.core.namespace import Identity, Label, Namespace
from radixkv.core.slots import Offsets
from radixkv.tiers.calls import Calls, Transfer
from radixkv.tiers.driver import Driver
from radixkv.tiers.state.ledger import TIER_NAMES

if TYPE_CHECKING:
    from radixkv.transfer.pages import Pages
    from radixkv.transfer.streams import Marker


class _Copy(NamedTuple):
    """The checked arguments of a load or save."""

    ranks: tuple[Namespace, ...]
    key: bytes
    start: int
    block_ids: Offsets
    after: "Marker"


class Cache:
    """Saves and loads prefixes. `Store.attach` makes one. Safe across threads.

    Only whole blocks count. `block_ids[i]` is the page of block `start + i`, and no other page is
    touched. Requests share blocks only if their `salt` and `adapter` agree. With several ranks
    each saves and loads its own slice, and a block counts once all of them have saved it.
    """

    def __init__(
        self, driver: Driver, calls: Calls, pages: "Pages", identity: Identity, rank: int
    ) -> None:
        self.block_tokens = identity.block_tokens
        self._driver, self._calls, self._pages = driver, calls, pages
        self._identity, self._rank = identity, rank

    def lookup(self, tokens: Integers, salt: Label = None, *, adapter: Label = None) -> Hit:
        """Return the longest stored prefix of `tokens`. Moves no bytes and pins nothing."""
        ranks, key = self._identity.namespaces(salt, adapter), self._key(tokens)
        with self._calls.blocking():
            in_host, stored = self._driver.match(ranks, key)
        return Hit.of_blocks({"host": in_host, "disk": stored - in_host}, self.block_tokens)

    def load(
        self,
        tokens: Integers,
        block_ids: Integers,
        salt: Label = None,
        *,
        adapter: Label = None,
        start: int = 0,
    ) -> Hit:
        """Fill the first of `block_ids` with stored blocks, and return what was filled.

        It can be less than `lookup` found. Nothing is written after this returns.
        """
        copy = self._prepare(tokens, block_ids, salt, adapter, start, writes=True)
        with self._calls.blocking():
            return self._load(copy)

    def save(
        self,
        tokens: Integers,
        block_ids: Integers,
        salt: Label = None,
        *,
        adapter: Label = None,
        start: int = 0,
    ) -> int:
        """Copy the blocks that the store lacks, and return how many leading tokens it now has.

        The pages may be reused as soon as this returns.
        """
        copy = self._prepare(tokens, block_ids, salt, adapter, start, writes=False)
        with self._calls.blocking():
            return self._save(copy)

    def start_load(
        self,
        tokens: Integers,
        block_ids: Integers,
        salt: Label = None,
        *,
        adapter: Label = None,
        start: int = 0,
    ) -> Transfer[Hit]:
        """`load`, in the background."""
        copy = self._prepare(tokens, block_ids, salt, adapter, start, writes=True)
        return self._calls.start(self._calls.loads, partial(self._load, copy))

    def start_save(
        self,
        tokens: Integers,
        block_ids: Integers,
        salt: Label = None,
        *,
        adapter: Label = None,
        start: int = 0,
    ) -> Transfer[int]:
        """`save`, in the background. The store's `flush` and `close` wait for it."""
        copy = self._prepare(tokens, block_ids, salt, adapter, start, writes=False)
        return self._calls.start(self._calls.saves, partial(self._save, copy))

    def exists(
        self, keys: Sequence[bytes], salt: Label = None, *, adapter: Label = None
    ) -> list[bool]:
        """Say which blocks are stored. `keys` are an engine's own chained hashes, of one width."""
        ranks = self._identity.namespaces(salt, adapter, _key_width(keys))
        with self._calls.blocking():
            return self._driver.known(ranks, keys)

    def get(
        self,
        keys: Sequence[bytes],
        block_ids: Integers,
        salt: Label = None,
        *,
        adapter: Label = None,
    ) -> list[bool]:
        """Fill `block_ids[i]` with the block of `keys[i]`, and say which were filled."""
        ranks = self._identity.namespaces(salt, adapter, _key_width(keys))
        ids, after = self._block_ids(block_ids, len(keys), writes=True), self._pages.mark()
        filled: list[bool] = []
        with self._calls.blocking():
            for known, group in groupby(self._driver.known(ranks, keys)):
                stop = len(filled) + len(list(group))
                while known and (at := len(filled)) < stop:
                    copy = self._place(ranks, keys[at:stop], None, ids[at:], after)
                    blocks = self._fill(copy).tokens // self.block_tokens
                    filled += [i < blocks for i in range(len(copy.block_ids))]
                filled += [False] * (stop - len(filled))
        return filled

    def put(
        self,
        keys: Sequence[bytes],
        block_ids: Integers,
        salt: Label = None,
        *,
        adapter: Label = None,
        parent: bytes | None = None,
    ) -> list[bool]:
        """Save consecutive blocks by their hashes, and say which are now stored.

        `parent` is the hash of the block before the first. It lets tails be evicted first.
        """
        width = _key_width(keys if parent is None else [*keys, parent])
        if len({*keys, parent}) <= len(keys):
            raise ValueError(
                "keys repeat, so they are not the chained hashes of consecutive blocks"
            )
        ranks = self._identity.namespaces(salt, adapter, width)
        ids, after = self._block_ids(block_ids, len(keys), writes=False), self._pages.mark()
        with self._calls.blocking():
            at = 0
            while at < len(keys):
                copy = self._place(
                    ranks, keys[at:], keys[at - 1] if at else parent, ids[at:], after
                )
                self._save(copy)
                at += len(copy.block_ids)
            return self._driver.known(ranks, keys)

    def _load(self, copy: _Copy, hurry: threading.Event | None = None) -> Hit:
        if len(copy.ranks) > 1:
            _, in_all = self._driver.match(copy.ranks, copy.key)
            copy = copy._replace(key=copy.ranks[0].head(copy.key, in_all))
        return self._fill(copy, hurry)

    def _fill(self, copy: _Copy, hurry: threading.Event | None = None) -> Hit:
        blocks = dict.fromkeys(TIER_NAMES, 0)
        windows = self._driver.load(copy.ranks[self._rank], copy.key, copy.start, hurry)
        with closing(windows):
            for start, slots, tier in windows:
                ids = copy.block_ids[start - copy.start :][: len(slots)]
                self._pages.write(ids, slots, copy.after)
                blocks[TIER_NAMES[tier]] += len(slots)
        return Hit.of_blocks(blocks, self.block_tokens)

    def _save(self, copy: _Copy, hurry: threading.Event | None = None) -> int:
        namespace = copy.ranks[self._rank]
        # A rank that took more than its share would only evict the slices that its own need.
        share = self._driver.capacity_bytes // (namespace.slot_bytes * len(copy.ranks))
        windows = self._driver.save(namespace, namespace.head(copy.key, share), copy.start, hurry)
        with closing(windows):
            for start, slots, _ in windows:
                ids = copy.block_ids[start - copy.start :][: len(slots)]
                self._pages.read(ids, slots, copy.after)
        return self._driver.match(copy.ranks, copy.key)[1] * self.block_tokens

    def _key(self, tokens: Integers) -> bytes:
        packed = index_array(tokens, "tokens")
        return packed[: len(packed) - len(packed) % self.block_tokens].tobytes()

    def _prepare(
        self,
        tokens: Integers,
        block_ids: Integers,
        salt: Label,
        adapter: Label,
        start: int,
        *,
        writes: bool,
    ) -> _Copy:
        ranks, key = self._identity.namespaces(salt, adapter), self._key(tokens)
        start, blocks = whole_number(start, "start"), ranks[0].blocks(key)
        if start > blocks:
            raise ValueError(f"start is block {start}, but tokens has only {blocks} whole blocks")
        ids = self._block_ids(block_ids, blocks - start, writes=writes)
        return _Copy(ranks, key, start, ids, self._pages.mark())

    def _place(
        self,
        ranks: tuple[Namespace, ...],
        keys: Sequence[bytes],
        parent: bytes | None,
        ids: Offsets,
        after: "Marker",
    ) -> _Copy:
        key, start = self._driver.resolve(ranks[self._rank], keys, parent)
        return _Copy(ranks, key, start, ids[: ranks[0].blocks(key) - start], after)

    def _block_ids(self, block_ids: Integers, needed: int, *, writes: bool) -> Offsets:
        ids = index_array(block_ids, "block_ids", self._pages.blocks)
        if len(ids) < needed:
            raise ValueError(
                f"too few block_ids: {needed} blocks need one each, but got {len(ids)}"
            )
        if writes and len(np.unique(ids[:needed])) < needed:
            raise ValueError("block_ids repeat, so one block would be loaded over another")
        return ids[:needed].astype(np.int64)


def _key_width(keys: Sequence[bytes]) -> int:
    if isinstance(keys, bytes | str) or not all(isinstance(key, bytes) and key for key in keys):
        raise ValueError("keys must be a list of block hashes, each as bytes")
    widths = set(map(len, keys))
    if len(widths) > 1:
        raise ValueError(f"keys must all have one width, not {sorted(widths)} bytes")
    return max(widths, default=0)
