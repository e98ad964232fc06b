"""Who may share a block with whom. Stored caches depend on every digest made here."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple

from radixkv.core.arguments import TOKEN_DTYPE
from radixkv.core.slots import slot_size

Label = str | bytes | None


class Namespace(NamedTuple):
    """The blocks that are interchangeable when their keys agree. It holds no names."""

    digest: bytes
    model: bytes
    salt: bytes
    key_bytes: int
    block_bytes: int
    by_key: bool = False
    """Blocks are keyed by an engine's own hashes, and can be found without their prefix."""

    @property
    def slot_bytes(self) -> int:
        return slot_size(self.block_bytes)

    def blocks(self, key: bytes) -> int:
        return len(key) // self.key_bytes

    def head(self, key: bytes, blocks: int) -> bytes:
        return key[: blocks * self.key_bytes]

    def split(self, key: bytes, start: int = 0) -> Iterator[bytes]:
        """Yield the key of each block from `start` on."""
        width = self.key_bytes
        return (key[at : at + width] for at in range(start * width, len(key), width))


@dataclass(frozen=True)
class Identity:
    """What an engine's KV depends on, apart from the request."""

    model: str
    layout: str
    pages: str
    block_bytes: int
    block_tokens: int
    ranks: int = 1

    def namespaces(self, salt: Label, adapter: Label, hash_bytes: int = 0) -> tuple[Namespace, ...]:
        """Return a namespace for each rank. Keys are tokens, or hashes of `hash_bytes` each."""
        for name, label in (("salt", salt), ("adapter", adapter)):
            if not isinstance(label, Label):
                raise ValueError(f"{name} must be text, bytes or None, not {type(label).__name__}")
        return _namespaces(self, salt, adapter, hash_bytes)


@lru_cache(maxsize=1024)
def _namespaces(
    identity: Identity, salt: Label, adapter: Label, hash_bytes: int
) -> tuple[Namespace, ...]:
    model, tenant = digest("model", identity.model), digest("salt", salt)
    fields = (model, tenant, adapter, identity.layout, identity.pages, identity.block_tokens)
    return tuple(
        Namespace(
            digest("namespace", *fields, hash_bytes, identity.ranks, rank),
            model,
            tenant,
            key_bytes=hash_bytes or identity.block_tokens * TOKEN_DTYPE.itemsize,
            block_bytes=identity.block_bytes,
            by_key=hash_bytes > 0,
        )
        for rank in range(identity.ranks)
    )


def digest(*fields: Label | int) -> bytes:
    """Hash fields behind their lengths, so that none can spill into its neighbour."""
    hasher = sha256()
    for field in fields:
        if field is None:
            hasher.update(b"\xff" * 8)
        else:
            data = (
                field if isinstance(field, bytes) else str(field).encode("utf-8", "surrogatepass")
            )
            hasher.update(len(data).to_bytes(8, "little") + data)
    return hasher.digest()


def block_digest(parent: bytes, block_key: bytes) -> bytes:
    """Name a block and all before it. A first block's parent is its namespace's digest."""
    return sha256(parent + block_key).digest()
