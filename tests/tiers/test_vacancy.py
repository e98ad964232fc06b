"""Room for a large block among small ones."""

from msgspec.structs import replace

from radixkv import Identity
from radixkv.config.settings import PolicySettings
from radixkv.core.namespace import Scope
from radixkv.radix.node import Run
from radixkv.tiers.state.ledger import HOST, Ledger
from radixkv.tiers.state.retention import FOREVER_NS, Retention
from tests.invariants import check_ledger

SMALL, LARGE = (
    Scope.of(Identity("model", "", "pages", size, 1)).namespaces[0] for size in (64, 256)
)


def full_ledger(namespaces):
    """With one block of each, in order of address and of use."""
    ledger = Ledger(sum(each.slot_bytes for each in namespaces), 0, PolicySettings())
    blocks = [(namespace, n.to_bytes(4)) for n, namespace in enumerate(namespaces)]
    for namespace, key in blocks:
        ledger.commit(HOST, key, Run(namespace, 0, ledger.reserve(HOST, namespace, 1)))
    return ledger, blocks


def lost_to_a_large_block(ledger, blocks):
    slots = ledger.reserve(HOST, LARGE, 1)
    assert len(slots) == 1
    ledger.release(HOST, LARGE, slots)
    check_ledger(ledger)
    return [block for block in blocks if not ledger.tree.match(*block)[HOST]]


def test_blocks_in_use_are_not_dropped_while_spare_ones_could_make_the_room():
    """Every other small block is spare, so the first to go leave only holes that are too small."""
    ledger, blocks = full_ledger([SMALL] * 32 + [LARGE] * 8)
    spare = blocks[:33:2]
    for block in spare:
        node = ledger.tree.bookmark(*block)
        ledger.tree.mark(node, replace(node.mark, is_spare=True))
    assert lost_to_a_large_block(ledger, blocks) == spare


def test_retained_blocks_are_not_dropped_while_others_could_make_the_room():
    """The oldest blocks alternate with retained ones, so the first holes lie beside those."""
    ledger, blocks = full_ledger([SMALL] * 32)
    retained = blocks[1:16:2]
    Retention(ledger).hold("owner", retained, FOREVER_NS)
    assert set(lost_to_a_large_block(ledger, blocks)).isdisjoint(retained)


def test_a_retained_block_goes_before_the_tier_is_emptied_if_every_slot_has_one():
    ledger, blocks = full_ledger([SMALL] * 1024)
    retained = blocks[::4]
    Retention(ledger).hold("owner", retained, FOREVER_NS)
    lost = set(lost_to_a_large_block(ledger, blocks))
    assert len(lost.intersection(retained)) == 1
    assert len(lost) < len(blocks) / 8
