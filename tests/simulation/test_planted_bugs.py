"""Each bug replaces one function of the store, and the simulator must say what is wrong."""

import math
from typing import NamedTuple
from unittest.mock import patch

import pytest

from radixkv.radix.node import Node
from radixkv.store import group_transfers, resume_search
from radixkv.tiers import forgetting
from radixkv.tiers.disk.drive import Drive
from radixkv.tiers.disk.tier import DiskTier
from radixkv.tiers.forgetting import Forgetting
from radixkv.tiers.lease import Lease
from radixkv.tiers.manager import TierManager
from radixkv.tiers.state.allocator import Allocator, DriveAllocator
from radixkv.tiers.state.disk_writes import DiskWriteQueue
from radixkv.tiers.state.ledger import HOST, Ledger
from radixkv.tiers.state.load import Load
from radixkv.tiers.state.orphans import Orphans
from radixkv.tiers.state.save import Save
from radixkv.tiers.state.uploads import UploadQueue
from radixkv.tiers.upload_feed import UploadFeed
from tests.simulation.simulation import simulate


class Bug(NamedTuple):
    owner: object
    name: str
    replacement: object
    complaint: str
    first_seed: int = 0
    """One that catches it, to keep this quick. If the store changes, the search goes on from it."""


def nothing(*_, **__):
    pass


def sync_without(part, name):
    def sync(drive, clears=(), real=Drive.sync):
        target = getattr(drive, part) if part else drive
        with patch.object(target, name, nothing):
            real(drive, clears)

    return sync


def sync_ahead_of_writes(writes, real=DiskWriteQueue.add_sync):
    sync = real(writes)
    sync.after_jobs = min(writes.popped + 1, writes.pushed)
    return sync


def read_unchecked(tier, blocks, filled, memory, places, outputs=(), real=DiskTier._count_intact):
    return real(tier, blocks, filled, memory, places, outputs) if outputs else filled


def drop_without_quarantine(ledger, removals, real=Ledger.take_back):
    real(ledger, [removal._replace(pins=()) for removal in removals])


def free_reads_in_flight(load, real=Load.close):
    while load._reads and load._reads[-1].good_blocks is None:
        load._ledger.release(HOST, load.namespace, load._reads.pop().targets)
    real(load)


def keep_the_extent(save):
    save.done = True
    save._forget_extent()


def keep_the_pin(save):
    save._extent = save._pin = None


def load_during_clear(tiers, *call, real=TierManager.new_load, **options):
    with tiers._lock, patch.object(tiers.removals, "unended", []):
        return real(tiers, *call, **options | {"earlier_clears": tiers.removals.ended})


def descend_apart(slices, depth, block_tokens, real=resume_search._descend):
    return min(real([each], depth, block_tokens) for each in slices)


def first_key(group, digest, real=resume_search.last_key):
    return real(group._replace(pieces=1), digest)


def uncut_chain(prefix, group, real=group_transfers.chains):
    yield [key for keys in real(prefix, group) for key in keys]


def overcount(lease, *call, real=Lease.run):
    copied = real(lease, *call)
    is_state = lease.prefix.scope.identity.pages == "recurrent"
    return [lease.prefix.stop, 0, 0] if is_state and any(copied) else copied


def cut_without_residue(allocator, hole, first, last):
    allocator._residue.pop(hole[0])
    Allocator._cut(allocator, hole, first, last)


def ignore_pins(node, tier):
    return len(node.slots[tier]) > 0 and not node.resident_children[tier]


DISK_BYTES, IS_BACK = "a block on disk has the wrong bytes", "a cleared block is back"
DAMAGED_INDEX = "takes the index for damaged"
IN_INDEX, IN_FILE = "a removed record is in the index", "bytes are in the slot file"
CANNOT_RESUME = "some group cannot resume"
FREED_EARLY = "a slot is free while a copy touches it"
BUGS = {
    "payloads unsynced": Bug(Drive, "sync", sync_without("file", "sync"), DISK_BYTES),
    "records unsynced": Bug(Drive, "sync", sync_without("index", "sync"), "a restart lost a block"),
    "clear not durable": Bug(Drive, "sync", sync_without(None, "_delete_stale"), IN_INDEX),
    "early flush": Bug(DiskWriteQueue, "add_sync", sync_ahead_of_writes, "block unwritten", 21),
    "late delete": Bug(Drive, "prepare_to_overwrite", nothing, DAMAGED_INDEX, 10),
    "records never deleted": Bug(Drive, "forget", nothing, DAMAGED_INDEX, 7),
    "no checksum": Bug(DiskTier, "_count_intact", read_unchecked, "a hit has the wrong bytes", 15),
    "save outlives clear": Bug(Save, "revoke", nothing, IS_BACK, 6),
    "load outlives clear": Bug(Load, "revoke", nothing, IS_BACK, 51),
    "write outlives clear": Bug(DiskWriteQueue, "revoke", nothing, IS_BACK, 6),
    "no quarantine": Bug(Ledger, "take_back", drop_without_quarantine, FREED_EARLY, 4),
    "timer frees memory": Bug(Load, "close", free_reads_in_flight, FREED_EARLY, 51),
    "leaked extent": Bug(Save, "close", keep_the_extent, "a slot has leaked", 5),
    "leaked pin": Bug(Save, "_forget_extent", keep_the_pin, "a pin has no owner"),
    "pins ignored": Bug(Node, "evictable", ignore_pins, "a pinned block was evicted", 10),
    "no quota": Bug(Ledger, "_fit_quota", lambda *call: call[-1], "over its quota", 1),
    "no deadline": Bug(TierManager, "_deadline", lambda *_: math.inf, "a load is overdue"),
    "flush skips uploads": Bug(UploadFeed, "wait", nothing, "out of the bucket", 56),
    "fetch outlives clear": Bug(TierManager, "new_load", load_during_clear, IS_BACK, 67),
    "upload keeps its pin": Bug(UploadQueue, "_release", nothing, "a pin has no owner", 3),
    "least of the deepest points": Bug(resume_search, "_descend", descend_apart, CANNOT_RESUME, 32),
    "state known by its first piece": Bug(resume_search, "last_key", first_key, CANNOT_RESUME, 1),
    "only the prompt's end tried": Bug(resume_search, "_descend", lambda *_: 0, "passed over", 5),
    "endless window": Bug(group_transfers, "chains", uncut_chain, "longer than a window", 90),
    "blocks misplaced": Bug(
        group_transfers, "_shifted", lambda copy, _: copy, "has the wrong bytes", 1
    ),
    "partial resume": Bug(Lease, "run", overcount, "a load resumes from a part", 11),
    "orphans outlive clear": Bug(Orphans, "revoke", nothing, IN_INDEX, 78),
    "free slots not zeroed": Bug(Drive, "_zero_residue", nothing, IN_FILE),
    "residue lost in a split": Bug(DriveAllocator, "_cut", cut_without_residue, IN_FILE, 25),
    "index not compacted": Bug(Drive, "_key_prefixes", lambda *_: [], IN_INDEX),
    "forks ignored": Bug(forgetting, "last_fork", lambda *_: 0, "misses the last fork", 10),
    "copies outlive forget": Bug(Forgetting, "covers", nothing, IS_BACK, 16),
    "no eviction": Bug(Ledger, "evict", nothing, "is unusable", 2),
}


def seed_that_catches(bug):
    for seed in range(bug.first_seed, bug.first_seed + 300):
        try:
            simulate(seed)
        except Exception as error:
            if bug.complaint in str(error):
                return seed
    return None


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name, monkeypatch):
    bug = BUGS[name]
    with monkeypatch.context() as planted:
        planted.setattr(bug.owner, bug.name, bug.replacement)
        seed = seed_that_catches(bug)
    assert seed is not None
    simulate(seed)  # Without the bug, the same seed passes.
