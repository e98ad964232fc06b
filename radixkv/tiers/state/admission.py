"""Lets a save that may be declined in, for as long as it evicts only what is worth less."""

from radixkv.core.namespace import Namespace
from radixkv.radix.node import Mark, Marks, Pin
from radixkv.radix.signals import FRESH, Signals
from radixkv.tiers.state.disk_writes import DiskWriteQueue
from radixkv.tiers.state.ledger import DISK, HOST, MAX_EVICTIONS, Ledger

UNTRIED_SHARE = 0.5
"""Fresh blocks are *untried* if one request brings more of them than this share of the tier."""


def admit(
    ledger: Ledger,
    writes: DiskWriteQueue | None,
    namespace: Namespace,
    key: bytes,
    wanted: range,
    marks: Marks,
) -> int:
    """Make room for the `wanted` blocks of `key`, and return how many may enter.

    The larger tier decides, since it will hold all that the other does. `writes` is None if the
    disk is out of use. The first slice of a block to be offered makes room for all its `Slices`,
    and the others follow.
    """
    tier, owed_bytes, slices = HOST, 0, ledger.slices.of(namespace)
    if writes and ledger.allowance(DISK) >= ledger.allowance(HOST):
        tier, owed_bytes = DISK, writes.held_bytes
    depths = {each: max(ledger.tree.match(each, key)) for each in slices if each != namespace}
    if (admitted := max(depths.values(), default=0)) > wanted.start:
        return min(admitted - wanted.start, len(wanted))
    owed_bytes += sum((wanted.start - depth) * each.slot_bytes for each, depth in depths.items())
    block_bytes = sum(each.slot_bytes for each in slices)

    run, mark = _run_at(wanted.start, marks)
    if not mark.signals:
        return len(wanted)
    is_fresh = Signals._make(mark.signals).history == FRESH
    is_untried = is_fresh and len(run) * block_bytes > UNTRIED_SHARE * ledger.allowance(tier)

    order, count = ledger.tree.orders[tier], len(wanted)
    pins: list[Pin] = []
    evictions = 0
    while True:
        free_bytes, limiting_salt = ledger.room(tier, namespace.salt)
        if (lacking_bytes := count * block_bytes + owed_bytes - free_bytes) <= 0:
            break
        pins = pins or [ledger.tree.pin(each, key, tier) for each in slices]
        fitting = max((free_bytes - owed_bytes) // block_bytes, 0)
        if order.declines(mark, limiting_salt, is_untried=is_untried):
            count = fitting
            break
        if evictions >= MAX_EVICTIONS:
            count = max(fitting, 1)  # The next extent is judged afresh.
            break
        if not (runs := ledger.evict(tier, lacking_bytes, limiting_salt, keeps_retained=True)):
            break  # The rest is pinned or retained, which is for `reserve` to find.
        evictions += len(runs)
    for pin in pins:
        ledger.unpin(pin)
    if not count:
        ledger.tiers[tier].declined_blocks += namespace.blocks(key) - wanted.start
    return count


def _run_at(depth: int, marks: Marks) -> tuple[range, Mark]:
    """The blocks that share a mark with the one at `depth`, and that mark."""
    start = 0
    for stop, mark in marks:
        if depth < stop:
            return range(start, stop), mark
        start = stop
    return range(0), Mark()
