"""Turns a list of engines' block hashes into prefixes that loads and saves understand."""

from collections.abc import Sequence
from typing import NamedTuple

from radixkv.core.namespace import Namespace
from radixkv.radix.tree import PrefixTree


class Prefix(NamedTuple):
    """A key whose blocks from `start` on are the ones asked for."""

    key: bytes
    start: int


def resolve(
    tree: PrefixTree, namespace: Namespace, keys: Sequence[bytes], parent: bytes | None
) -> Prefix:
    """Place as many leading `keys` as belong on one path, which is at least one.

    A known key stays where it is. An unknown one goes under the key before it, or under
    `parent`, or failing that becomes a root.
    """
    above = tree.keys.path_to(namespace, keys[0])[: -namespace.key_bytes]
    if parent is not None and not tree.keys.knows(namespace, keys[0]):
        above = tree.keys.path_to(namespace, parent)
    start = namespace.blocks(above)
    key = above + b"".join(keys)
    on_path = max(tree.match(namespace, key)) - start
    for at in range(max(on_path, 1), len(keys)):
        if tree.keys.knows(namespace, keys[at]):
            return Prefix(namespace.head(key, start + at), start)
    return Prefix(key, start)
