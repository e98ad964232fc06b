"""Tells of a store's clears and forgets, so that what else holds users' text can go with them."""

import logging
import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterable
from hashlib import blake2b
from typing import NamedTuple

from radixkv.core.arguments import TOKEN_DTYPE
from radixkv.core.events import Cleared
from radixkv.core.namespace import Prefix, encode_text, model_digest, salt_digest

MAX_LOGGED_CLEARS = 512
MAX_LOGGED_DIGEST_BYTES = 16 << 20

_DIGEST_BYTES = 8

logger = logging.getLogger(__name__)


class Conversation(NamedTuple):
    """Recognises a forgotten conversation, without having its tokens.

    Its methods take packed tokens, as `pack_tokens` and the tree's keys have them.
    """

    block_tokens: int
    tokens: int
    kept_tokens: int
    """The whole blocks that the store kept. It is 0 if the store had none of the conversation."""
    nonce: bytes
    digests: bytes
    """One for each block, and a last one for a partial block."""

    @staticmethod
    def of(packed: bytes, block_tokens: int, kept_tokens: int = 0) -> "Conversation":
        nonce, width = secrets.token_bytes(16), block_tokens * TOKEN_DTYPE.itemsize
        digests = (_digest(nonce, packed[at : at + width]) for at in range(0, len(packed), width))
        tokens = len(packed) // TOKEN_DTYPE.itemsize
        return Conversation(block_tokens, tokens, kept_tokens, nonce, b"".join(digests))

    def has_block(self, depth: int, block: bytes) -> bool:
        """Whether `block` is its block at `depth`, or starts with its partial last one."""
        length = min(self.block_tokens, self.tokens - depth * self.block_tokens)
        expected = self.digests[depth * _DIGEST_BYTES : (depth + 1) * _DIGEST_BYTES]
        return (
            length > 0 and _digest(self.nonce, block[: length * TOKEN_DTYPE.itemsize]) == expected
        )

    def shared_tokens(self, packed: bytes) -> int:
        """How far `packed` follows it, in whole blocks, or `tokens` if it continues all of it."""
        width, depth = self.block_tokens * TOKEN_DTYPE.itemsize, 0
        while self.has_block(depth, packed[depth * width : (depth + 1) * width]):
            depth += 1
        return min(depth * self.block_tokens, self.tokens)


class Clear(NamedTuple):
    """A removal of one of three kinds. A `model` of None stands for all models.

    - With neither `adapter` nor `conversation`: all that a salt has, where None is every salt.
    - With `adapter` alone: one user's, under that tenant, or with None under every tenant.
    - With `conversation`: a forget. `salt` and `adapter` are then exact, and None is none.
    """

    model: bytes | None
    salt: bytes | None
    adapter: bytes | None = None
    conversation: Conversation | None = None

    @property
    def digests(self) -> Cleared:
        """The model and the salt alone."""
        return Cleared(
            None if self.model is None else model_digest(self.model),
            None if self.salt is None else salt_digest(self.salt),
        )

    def covers(self, salt: bytes | None, adapter: bytes | None) -> bool:
        """Whether it concerns requests with these labels, given that it concerns their model."""
        if self.conversation:
            return (salt, adapter) == (self.salt, self.adapter)
        if self.adapter is not None and (adapter != self.adapter or salt is None):
            return False
        return self.salt in (None, salt)

    def whole_salts(self, tenants: Iterable[bytes]) -> list["Clear"]:
        """For a client that knows no finer kind. It drops too much, rather than too little."""
        is_in_every_tenant = (
            self.salt is None and self.adapter is not None and not self.conversation
        )
        return [
            Clear(self.model, salt) for salt in (tenants if is_in_every_tenant else [self.salt])
        ]

    def savable_part(self, prefix: Prefix) -> Prefix:
        """What may be saved of a prefix by an engine that has yet to hear of this removal."""
        identity, salt, adapter, hash_bytes, _ = prefix.scope
        if self.model not in (None, encode_text(identity.model)) or not self.covers(salt, adapter):
            return prefix
        blocks, conversation = 0, self.conversation
        if conversation and not hash_bytes:  # Hashes do not show whose they are.
            if conversation.shared_tokens(prefix.key) <= conversation.kept_tokens:
                return prefix
            blocks = conversation.kept_tokens // identity.block_tokens
        return Prefix(prefix.scope, prefix.head(blocks), min(prefix.start, blocks))


ClearWatcher = Callable[[Clear], object]


class ClearWatchers:
    def __init__(self) -> None:
        self._watchers: list[ClearWatcher] = []

    def __bool__(self) -> bool:
        return bool(self._watchers)

    def add(self, watcher: ClearWatcher) -> Callable[[], None]:
        """Returns a function that removes it."""
        self._watchers.append(watcher)
        return lambda: self._watchers.remove(watcher)

    def tell(self, clear: Clear) -> None:
        for watcher in list(self._watchers):
            try:
                watcher(clear)
            except Exception:  # The others must still hear of this clear, and of later ones.
                logger.exception("a watcher of clears raised")


class ClearLog:
    """A sidecar's latest clears, for clients to catch up with. Safe across threads."""

    def __init__(self) -> None:
        self._lock, self._clears = threading.Lock(), deque[Clear](maxlen=MAX_LOGGED_CLEARS)
        self.adding = threading.Lock()
        """While it is held no clear is logged, and so none goes on to end its pins."""
        # At random, so that a position from before a restart is not taken for one of this run.
        self._first = self._position = secrets.randbits(63)

    def add(self, clear: Clear) -> None:
        with self.adding, self._lock:
            self._clears.append(clear)
            self._position += 1
            while self._digest_bytes() > MAX_LOGGED_DIGEST_BYTES:
                self._clears.popleft()

    def since(self, position: int) -> tuple[list[Clear], int]:
        """What followed `position`, and the next one to ask with. If some have gone, clear all.

        A restart does not count as that, since it must not cost a server its stored responses.
        """
        with self._lock:
            is_known = self._first <= position <= self._position
            count = self._position - (position if is_known else self._first)
            if count > len(self._clears):
                return [Clear(None, None)], self._position
            return [self._clears[at] for at in range(-count, 0)], self._position

    def _digest_bytes(self) -> int:
        return sum(len(each.conversation.digests) for each in self._clears if each.conversation)


def _digest(nonce: bytes, block: bytes) -> bytes:
    return blake2b(block, digest_size=_DIGEST_BYTES, salt=nonce).digest()
