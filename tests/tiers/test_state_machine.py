"""Loads, saves and the disk's moves, interleaved at random over simulated memory and disk."""

import random
from functools import partial
from itertools import count

import numpy as np
import pytest

from radixkv.core.namespace import Namespace, block_digest
from radixkv.core.settings import POLICIES, Rules
from radixkv.core.slots import DISK_SLOT
from radixkv.tiers.state import ledger as ledger_module
from radixkv.tiers.state import load as load_module
from radixkv.tiers.state import write_queue
from radixkv.tiers.state.ledger import DISK, HOST, Ledger
from radixkv.tiers.state.load import Load
from radixkv.tiers.state.save import Save
from radixkv.tiers.state.write_queue import Write, WriteQueue
from tests.invariants import check_ledger

UNIT = 16
SPACES = [Namespace(bytes([n]) * 32, b"", bytes([n % 2]), 1, n * UNIT) for n in (1, 2, 3)]


class Medium:
    """Remembers which block was last written to each unit, and which units a copy is touching."""

    def __init__(self):
        self.units = {}
        self.touched = {}

    def span(self, space, offset):
        return range(offset, offset + space.slot_bytes, UNIT)

    def begin(self, owner, space, offsets, *, writing):
        units = {unit for at in offsets.tolist() for unit in self.span(space, at)}
        for others, other_is_writing in self.touched.values():
            assert not (units & others and (writing or other_is_writing)), "a slot was reused"
        self.touched[owner] = (units, writing)

    def write(self, space, offset, value):
        self.units.update(dict.fromkeys(self.span(space, offset), value))

    def read(self, space, offset):
        values = {self.units.get(unit) for unit in self.span(space, offset)}
        return values.pop() if len(values) == 1 else None


class Simulation:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.ledger = Ledger(
            self.random.choice([3, 8, 30]) * UNIT,
            self.random.choice([8, 90]) * UNIT,
            Rules(
                policy=self.random.choice(POLICIES),
                ttl=self.random.choice([None, 1e-7]),
                salt_quota=self.random.choice([None, None, 0.7]),
                disk_write_budget=self.random.choice([None, None, 10**14]),
            ),
        )
        self.writes = WriteQueue(self.ledger)
        self.host, self.disk = Medium(), Medium()
        self.leases = {}
        self.reads = []
        self.versions = count()
        self.seen = {}
        self.cleared_at = {}
        self.loaded = [0, 0]
        self.faulty = seed % 2

    def start_lease(self):
        if len(self.leases) < 4:
            space, length = self.random.choice(SPACES), self.random.randint(0, 12)
            key = bytes(self.random.choices(b"ab", weights=(8, 1), k=length))
            start = min(self.random.choice([0, 0, 0, 2]), length)
            if self.random.random() < 0.5:
                lease = Load(self.ledger, space, key, start)
            else:
                lease = Save(self.ledger, self.writes, space, key, start)
            self.leases[lease] = (space, key, None, start)

    def advance(self, lease=None):
        """Finish copying the lease's window, and ask for the next."""
        if not self.leases:
            return
        lease = lease or self.random.choice(list(self.leases))
        space, key, window, position = self.leases[lease]
        for depth, at in enumerate(window.slots.tolist(), window.start) if window else ():
            if isinstance(lease, Save):
                self.host.write(space, at, (space, key[: depth + 1], next(self.versions)))
            else:
                assert depth == position
                assert self.host.read(space, at)[:2] == (space, key[: depth + 1])
                self.loaded[window.tier] += 1
                position += 1
        self.host.touched.pop(lease, None)
        window = lease.advance()
        self.leases[lease] = (space, key, window, position)
        if window:
            self.host.begin(lease, space, window.slots, writing=isinstance(lease, Save))
        while isinstance(lease, Load) and lease.new_reads:
            read = lease.new_reads.pop()
            self.disk.begin(read, space, read.blocks.slots["offset"], writing=False)
            self.host.begin(read, space, read.targets, writing=True)
            self.reads.append((lease, read))
        if lease.done and not window:
            self.close(lease)

    def close(self, lease=None):
        if self.leases:
            lease = lease or self.random.choice(list(self.leases))
            self.host.touched.pop(lease, None)
            del self.leases[lease]
            lease.close()

    def end_read(self):
        if self.reads:
            load, read = self.reads.pop(self.random.randrange(len(self.reads)))
            space, good = read.blocks.namespace, len(read.targets)
            for offset, at in zip(read.blocks.slots["offset"], read.targets.tolist(), strict=True):
                self.host.write(space, at, self.disk.read(space, int(offset)))
            if self.faulty and self.random.random() < 0.15:
                good = self.random.randrange(good)
                self.host.write(space, int(read.targets[good]), None)
            del self.host.touched[read], self.disk.touched[read]
            load.complete(read, good)

    def step_writer(self):
        if (move := self.writes.in_flight) is None:
            if isinstance(move := self.writes.next_move(), Write):
                self.host.begin(move, move.namespace, move.sources, writing=False)
                self.disk.begin(move, move.namespace, move.targets, writing=True)
            return
        self.host.touched.pop(move, None)
        self.disk.touched.pop(move, None)
        if self.faulty and self.random.random() < 0.1:
            self.writes.fail("simulated")
        else:
            self.writes.complete(self.write(move) if isinstance(move, Write) else None)

    def write(self, move):
        space, digest, rows = move.namespace, move.parent_digest, []
        for depth, (at, offset) in enumerate(
            zip(move.sources, move.targets, strict=True), move.start
        ):
            self.disk.write(space, int(offset), self.host.read(space, int(at)))
            digest = block_digest(digest, move.key[depth : depth + 1])
            rows.append((offset, 0, digest))
        return np.array(rows, DISK_SLOT)

    def clear(self):
        space = self.random.choice(SPACES)
        for lease in (*self.leases, *(load for load, _ in self.reads)):
            if lease.namespace == space:
                lease.revoke()
        self.writes.revoke(space.__eq__)
        self.ledger.clear(space.__eq__)
        self.cleared_at[space] = next(self.versions)

    def tick(self):
        self.ledger.tick(self.ledger.tree.clock + 5)

    def stall(self):
        if self.faulty and self.writes.in_flight:
            self.writes.suspend("simulated")

    def check(self):
        """Every resident block holds its own bytes, the same in both tiers and over time."""
        check_ledger(self.ledger)
        present = {}
        for node in self.ledger.tree.nodes():
            space, key = node.namespace, b"".join(n.key for n in reversed(node.lineage()))
            tiers = ((self.host, node.slots[HOST]), (self.disk, node.slots[DISK]["offset"]))
            for medium, offsets in tiers:
                for depth, at in enumerate(offsets.tolist(), node.start + 1):
                    *block, version = medium.read(space, at)
                    assert block == [space, key[:depth]]
                    assert version > self.cleared_at.get(space, -1), "a cleared block is back"
                    assert present.setdefault(tuple(block), version) == version
        assert all(self.seen.get(block, version) == version for block, version in present.items())
        self.seen = present

    def drain(self):
        """With a healthy disk every lease must end by itself, and leave nothing behind."""
        self.faulty = False
        for _ in range(500):
            advances = [partial(self.advance, lease) for lease in self.leases]
            for step in (*advances, self.end_read, self.step_writer):
                step()
                self.check()
            if not (self.leases or self.reads or self.writes.in_flight or self.writes._queue):
                break
        assert not self.leases
        assert self.ledger.reading_bytes == 0
        assert not self.ledger.busy(HOST)
        assert not self.ledger.busy(DISK)
        assert self.writes._unwritten_bytes == self.writes._queued_bytes == 0


def simulate(seed):
    run = Simulation(seed)
    steps = {run.start_lease: 4, run.advance: 12, run.end_read: 5, run.step_writer: 8}
    steps |= {run.close: 0.5, run.stall: 0.2, run.clear: 0.2, run.tick: 1}
    for step in run.random.choices(list(steps), list(steps.values()), k=400):
        step()
        run.check()
    run.drain()
    return run


@pytest.mark.parametrize("first_seed", range(0, 150, 50))
def test_no_interleaving_breaks_an_invariant(first_seed, monkeypatch):
    monkeypatch.setattr(load_module, "READ_BYTES", 2 * UNIT)
    monkeypatch.setattr(write_queue, "WRITE_BYTES", 4 * UNIT)
    monkeypatch.setattr(ledger_module, "EVICTION_SLACK", first_seed // 50)
    runs = []
    for seed in range(first_seed, first_seed + 50):
        print("seed", seed)
        runs.append(simulate(seed))
    assert sum(run.loaded[HOST] for run in runs) > 100
    assert sum(run.loaded[DISK] for run in runs) > 100
    assert sum(run.ledger.faults.damaged_blocks for run in runs) > 0
