"""Who may share a block with whom. Stored caches depend on every digest made here."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple

from msgspec import Struct

from radixkv.core.arguments import TOKEN_DTYPE, Integers, index_array, whole_number
from radixkv.core.groups import GroupIdentity, checked_groups
from radixkv.core.slots import slot_size

Label = str | bytes | None

MAX_LABEL_BYTES = 16 << 10
MAX_KEY_BYTES = 16 << 20
"""Bounds a prefix to 4,194,304 tokens."""
MAX_BLOCK_BYTES = 1 << 40
MAX_RANKS = 256


class Namespace(Struct, frozen=True, gc=False, cache_hash=True):
    """The blocks that are interchangeable when their keys agree. It holds no names.

    A store has one for each salt and rank, so the garbage collector is not to track them.
    """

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
    """What an engine's KV depends on, apart from the request. Its fields are plain data."""

    model: str
    layout: str
    pages: str
    """Stands for the dtype and shape of each page."""
    block_bytes: int
    block_tokens: int
    ranks: int = 1
    groups: tuple[GroupIdentity, ...] = ()
    """With these, `pages` and `block_bytes` are those of the first full group, if there is one."""

    def __post_init__(self) -> None:
        for name in ("model", "layout", "pages"):
            if not isinstance(text := getattr(self, name), str):
                raise ValueError(f"{name} must be text, not {text!r}")
            label_bytes(text, name)
        if not self.model:
            raise ValueError("model must name the weights, and is empty")
        limits = {"block_bytes": MAX_BLOCK_BYTES, "block_tokens": 1 << 20, "ranks": MAX_RANKS}
        for name, limit in limits.items():
            if whole_number(getattr(self, name), name, minimum=1) > limit:
                raise ValueError(f"{name} must be at most {limit}, not {getattr(self, name)}")
        if self.groups != ():
            object.__setattr__(self, "groups", checked_groups(self.groups))
            for group in self.groups:
                identity_of_group(self, group)  # Which checks the rest of its fields.


def identity_of_group(identity: Identity, group: GroupIdentity) -> Identity:
    return replace(identity, pages=group.pages, block_bytes=group.block_bytes, groups=())


class Scope(NamedTuple):
    """An identity as one request uses it."""

    identity: Identity
    salt: bytes | None
    adapter: bytes | None
    hash_bytes: int
    namespaces: tuple[Namespace, ...]
    """One for each rank. They differ only in their digests."""

    @staticmethod
    def of(
        identity: Identity, salt: Label = None, adapter: Label = None, hash_bytes: int = 0
    ) -> "Scope":
        """Keys in the scope are tokens, or else hashes of `hash_bytes` each."""
        labels = label_bytes(salt, "salt"), label_bytes(adapter, "adapter")
        return _scope(identity, *labels, hash_bytes)


class Prefix(NamedTuple):
    """The keys of whole blocks, of which those from `start` on are to be moved."""

    scope: Scope
    key: bytes
    start: int = 0

    @staticmethod
    def of_tokens(identity: Identity, tokens: Integers, salt: Label, adapter: Label) -> "Prefix":
        packed, width = pack_tokens(tokens), identity.block_tokens * TOKEN_DTYPE.itemsize
        return Prefix(Scope.of(identity, salt, adapter), packed[: len(packed) // width * width])

    @property
    def stop(self) -> int:
        return len(self.key) // self.scope.namespaces[0].key_bytes

    def head(self, blocks: int) -> bytes:
        return self.scope.namespaces[0].head(self.key, blocks)


@lru_cache(maxsize=512)
def _scope(identity: Identity, salt: bytes | None, adapter: bytes | None, hash_bytes: int) -> Scope:
    model, tenant = model_digest(identity.model), salt_digest(salt)
    namespaces = tuple(
        Namespace(
            namespace_digest(identity, tenant, adapter, hash_bytes, rank),
            model,
            tenant,
            key_bytes=hash_bytes or int(identity.block_tokens) * TOKEN_DTYPE.itemsize,
            block_bytes=identity.block_bytes,
            by_key=hash_bytes > 0,
        )
        for rank in range(identity.ranks)
    )
    return Scope(identity, salt, adapter, hash_bytes, namespaces)


def pack_tokens(tokens: Integers) -> bytes:
    """All of them, as a key has them."""
    array = index_array(tokens, "tokens")
    if len(array) > (limit := MAX_KEY_BYTES // TOKEN_DTYPE.itemsize):
        raise ValueError(f"there are {len(array)} tokens, past the limit of {limit}")
    return array.tobytes()


def label_bytes(label: Label, name: str) -> bytes | None:
    if not isinstance(label, Label):
        raise ValueError(f"{name} must be text, bytes or None, not {type(label).__name__}")
    data = encode_text(label) if isinstance(label, str) else label
    if data is not None and len(data) > MAX_LABEL_BYTES:
        raise ValueError(f"{name} has {len(data)} bytes, past the limit of {MAX_LABEL_BYTES}")
    return data


def encode_text(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")  # JSON can carry half a surrogate pair.


def decode_text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def digest(*fields: Label | int) -> bytes:
    """Hash fields behind their lengths, so that none can spill into its neighbour."""
    hasher = sha256()
    for field in fields:
        if field is None:
            hasher.update(b"\xff" * 8)
        else:
            data = field if isinstance(field, bytes) else encode_text(str(field))
            hasher.update(len(data).to_bytes(8, "little") + data)
    return hasher.digest()


def lossy_name(name: str, store_dtype: str | None) -> str:
    """Keeps all that an engine with a `store_dtype` saves apart from what exact engines save.

    That includes what it stores bit for bit, such as recurrent state, since it may have computed
    that from rounded KV.
    """
    return name if store_dtype is None else digest("store_dtype", store_dtype, name).hex()


def namespace_digest(
    identity: Identity,
    tenant: bytes,
    adapter: bytes | None = None,
    hash_bytes: int = 0,
    rank: int = 0,
) -> bytes:
    """`tenant` is the salt's digest."""
    model = model_digest(identity.model)
    shape = (identity.layout, identity.pages, identity.block_bytes, identity.block_tokens)
    return digest("namespace", model, tenant, adapter, *shape, hash_bytes, identity.ranks, rank)


def model_digest(model: Label) -> bytes:
    return digest("model", model)


def salt_digest(salt: Label) -> bytes:
    return digest("salt", salt)


def block_digest(parent: bytes, block_key: bytes) -> bytes:
    """Name a block and all before it. A first block's parent is its namespace's digest."""
    return sha256(parent + block_key).digest()
