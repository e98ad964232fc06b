"""Room for a large block among small ones."""

from msgspec.structs import replace

from radixkv import Identity
from radixkv.config.settings import PolicySettings
from radixkv.core.namespace import Scope
from radixkv.radix.node import Run
from radixkv.tiers.state.ledger import HOST, Ledger
from tests.invariants import check_ledger

SMALL, LARGE = (
    Scope.of(Identity("model", "", "pages", size, 1)).namespaces[0] for size in (64, 256)
)


def test_blocks_in_use_are_not_dropped_while_spare_ones_could_make_the_room():
    """Every other small block is spare, so the first to go leave only holes that are too small."""
    ledger = Ledger(32 * SMALL.slot_bytes + 8 * LARGE.slot_bytes, 0, PolicySettings())
    blocks = [(SMALL if n < 32 else LARGE, n.to_bytes(4)) for n in range(40)]
    for namespace, key in blocks:
        ledger.commit(HOST, key, Run(namespace, 0, ledger.reserve(HOST, namespace, 1)))
    spare = blocks[:33:2]
    for block in spare:
        node = ledger.tree.bookmark(*block)
        ledger.tree.mark(node, replace(node.mark, is_spare=True))

    ledger.release(HOST, LARGE, ledger.reserve(HOST, LARGE, 1))
    assert [block for block in blocks if not ledger.tree.match(*block)[HOST]] == spare
    check_ledger(ledger)
