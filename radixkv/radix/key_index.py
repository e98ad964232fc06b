"""Finds a block from its own key, for engines that give hashes and no prefix."""

from radixkv.core.namespace import Namespace
from radixkv.radix.node import Node


class KeyIndex:
    """Maps block keys to nodes. Namespaces that are keyed by tokens cost it nothing."""

    def __init__(self) -> None:
        self._nodes: dict[Namespace, dict[bytes, Node]] = {}

    def add(self, node: Node, key: bytes) -> None:
        """Note that the blocks of `key` now lie in `node`."""
        if node.namespace.by_key:
            nodes = self._nodes.setdefault(node.namespace, {})
            nodes.update(dict.fromkeys(node.namespace.split(key), node))

    def remove(self, node: Node, key: bytes) -> None:
        if nodes := self._nodes.get(node.namespace):
            for block_key in node.namespace.split(key):
                if nodes.get(block_key) is node:  # Racing puts can file one key in two places.
                    del nodes[block_key]
            if not nodes:
                del self._nodes[node.namespace]

    def knows(self, namespace: Namespace, block_key: bytes) -> bool:
        return block_key in self._nodes.get(namespace, ())

    def path_to(self, namespace: Namespace, block_key: bytes) -> bytes:
        """The key of the prefix that ends with this block, or nothing if it is unknown."""
        node = self._nodes.get(namespace, {}).get(block_key)
        if node is None:
            return b""
        at = node.key.index(block_key)
        while at % namespace.key_bytes:  # It matched across two blocks.
            at = node.key.index(block_key, at + 1)
        return node.prefix(at // namespace.key_bytes + 1)
