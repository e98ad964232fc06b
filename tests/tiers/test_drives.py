"""A disk tier on several drives, which come and go between runs."""

import errno
import os
import random
import shutil
import threading

import pytest

import radixkv
from radixkv.cli import main
from radixkv.config.settings import PolicySettings
from radixkv.core.namespace import Identity, Scope
from radixkv.tiers import deadlines
from radixkv.tiers.disk import clears
from radixkv.tiers.disk.database import RecordDatabase
from radixkv.tiers.disk.folder import Folder
from radixkv.tiers.disk.tier import DiskTier
from radixkv.tiers.state import disk_writes
from radixkv.tiers.state.ledger import DISK, Ledger
from radixkv.tiers.state.save import Save
from tests.helpers import BLOCK, Engine, prompt, wait_until
from tests.invariants import check_settled

PROMPTS = [prompt(seed, 10) for seed in range(12)]
SYSTEM = prompt(99, 20)
WHOLE = {"disk": 10}


@pytest.fixture
def open_on(tmp_path, cleanup):
    def open_on(names, disk_size=400 * BLOCK, **settings):
        paths = [tmp_path / name for name in names]
        return cleanup.enter_context(
            radixkv.open("4MiB", paths, disk_size, policy="lru", **settings)
        )

    return open_on


def save(store, prompts, **labels):
    for tokens in prompts:
        Engine(store).save(tokens, **labels)
        store.flush()


def hits(store, prompts=PROMPTS, **labels):
    return [Engine(store).load(tokens, **labels) for tokens in prompts]


def fail_writes_to(monkeypatch, folder, act):
    def write(fd, *call, real=os.pwritev):
        if os.path.samestat(os.fstat(fd), (folder / "radixkv.slots").stat()):
            act()
        return real(fd, *call)

    monkeypatch.setattr(os, "pwritev", write)


def test_the_order_of_the_paths_does_not_matter(open_on, tmp_path):
    with open_on("abc") as store:
        assert store.stats().disk.capacity_bytes == 1200 * BLOCK
        save(store, PROMPTS)
    with open_on("cab") as store:
        assert hits(store) == [WHOLE] * 12
        check_settled(store)
    assert main(["verify", *(str(tmp_path / name) for name in "bca")]) == 0


def test_verify_draws_no_bar_into_a_pipe(open_on, tmp_path, capsys):
    with open_on("a") as store:
        save(store, PROMPTS[:1])
    assert main(["verify", str(tmp_path / "a")]) == 0
    assert "Verifying" not in "".join(capsys.readouterr())


@pytest.mark.parametrize("loss", ["left out", "emptied", "damaged index"])
def test_losing_a_drive_loses_its_share_of_whole_conversations(open_on, tmp_path, loss):
    with open_on("abc") as store:
        for stop in (8, 24, 40):  # Each turn also leaves a branch, as a rewritten answer does.
            save(store, [tokens[:stop] + [7] * 4 for tokens in PROMPTS])
        save(store, PROMPTS)
    if loss == "emptied":
        shutil.rmtree(tmp_path / "b")
    elif loss == "damaged index":
        (tmp_path / "b/radixkv.index/CURRENT").write_text("damaged")
    store = open_on("ac" if loss == "left out" else "abc")
    found = hits(store)
    assert (found.count(WHOLE), found.count({})) == (8, 4)
    check_settled(store)


def test_the_ranks_of_a_prefix_share_a_drive(open_on):
    with open_on("ab") as store:
        for tokens in PROMPTS:
            for rank in range(2):
                Engine(store, rank=rank, ranks=2).save(tokens)
    engine = Engine(open_on("a"), rank=0, ranks=2)
    assert [engine.load(tokens) for tokens in PROMPTS].count(WHOLE) == 6


def test_conversations_outlive_the_drive_that_had_their_system_prompt(open_on, tmp_path, capsys):
    prompts = [SYSTEM + tokens for tokens in PROMPTS]
    with open_on("ab") as store:
        save(store, prompts)
    assert main(["verify", str(tmp_path / "b")]) == 0
    assert "70 of them follow a block that is on none" in capsys.readouterr().out
    with open_on("b") as store:
        assert hits(store, prompts) == [{}] * 12
        check_settled(store)
    with open_on("b") as store:
        save(store, prompts[-1:])
        check_settled(store)
    store = open_on("b")
    assert [Engine(store).load(tokens, 20) for tokens in prompts].count(WHOLE) in (7, 8)
    assert store.stats().faults.damaged_blocks == store.stats().disk.reserved_bytes == 0


@pytest.mark.parametrize("end", ["clear", "room"])
def test_blocks_that_wait_for_their_parent_do_not_stay_for_ever(open_on, end):
    with open_on("ab", 100 * BLOCK) as store:
        save(store, [SYSTEM + tokens for tokens in PROMPTS])
    store = open_on("b", 100 * BLOCK)
    assert store.stats().disk.reserved_bytes > 0
    if end == "clear":
        store.clear()
    else:
        save(store, PROMPTS[:10])
    assert store.stats().disk.reserved_bytes == 0
    assert store.stats().disk.used_bytes == (0 if end == "clear" else 100 * BLOCK)


def test_a_write_leaves_alone_the_blocks_that_were_adopted_as_it_stalled(
    open_on, monkeypatch, cleanup
):
    def encode(disk, write, arena, real=DiskTier.encode):
        if not stalled:
            stalled.append(write)
            released.wait()
        real(disk, write, arena)

    prompts, stalled, released = [SYSTEM + tokens for tokens in PROMPTS], [], threading.Event()
    with open_on("ab") as store:
        save(store, prompts)
    with open_on("bc") as store:
        cleanup.callback(released.set)
        monkeypatch.setattr(DiskTier, "encode", encode)
        orphaned_bytes = store.stats().disk.reserved_bytes
        Engine(store).save(prompts[3])
        wait_until(lambda: stalled)
        with monkeypatch.context() as patch:
            patch.setattr(deadlines, "STALL_S", 0)
            assert "stuck" in store.stats().disk_problem
        Engine(store).save(SYSTEM + prompt(50, 1))
        wait_until(lambda: store.stats().disk.used_bytes == orphaned_bytes + 21 * BLOCK)
        wait_until(lambda: not store.stats().disk.reserved_bytes)
        released.set()
    assert hits(open_on("bc"), prompts[3:4]) == [{"disk": 30}]


def test_a_salt_at_its_quota_gives_up_those_blocks_first(open_on):
    with open_on("ab") as store:
        save(store, [SYSTEM + tokens for tokens in PROMPTS])
    with open_on("b", salt_quota=0.25) as store:
        assert store.stats().disk.reserved_bytes == 70 * BLOCK
        save(store, PROMPTS[:10])
    assert hits(open_on("b"), PROMPTS[:10]) == [WHOLE] * 10


@pytest.mark.long
def test_conversations_keep_to_one_drive_when_all_are_full():
    def save(namespace, key):
        state = Save(ledger, writes, namespace, key, 0, ranks=ranks)
        while not state.done:
            state.advance()
            while moves := list(filter(None, map(writes.next_move, range(3)))):
                for write in filter(writes.reserve, moves):
                    writes.complete(write.drive)

    def drives_of(key):
        slots = [ledger.tree.slots(rank, key, DISK) for rank in ranks]
        return {drive for each in slots for drive in each["drive"].tolist()}

    ledger = Ledger(4096 * 64, [16_000 * 64] * 3, PolicySettings(policy="lru"))
    writes, dice = disk_writes.DiskWriteQueue(ledger), random.Random(0)
    ranks, live, ended = Scope.of(Identity("m", "", "", 64, 1, ranks=2)).namespaces, [], []
    for _ in range(3000):  # Twice what fits.
        key = live.pop(dice.randrange(len(live))) if len(live) > 10 else b""
        key += dice.randbytes(4 * dice.randint(4, 28))
        for rank in ranks:
            save(rank, key)
        (ended if dice.random() < 0.25 else live).append(key)
    assert sum(len(drives_of(key)) == 1 for key in ended[-300:]) >= 250
    assert ledger.tiers[DISK].used_bytes >= 0.97 * ledger.tiers[DISK].capacity_bytes


def test_an_added_drive_fills_before_anything_is_evicted(open_on):
    with open_on("a", 60 * BLOCK) as store:
        save(store, PROMPTS[:6])
    with open_on("ba", 60 * BLOCK) as store:
        save(store, PROMPTS[6:11])
        assert store.stats().disk.evicted_blocks == 0
    assert hits(open_on("ab", 60 * BLOCK), PROMPTS[:11]) == [WHOLE] * 11


def test_full_drives_keep_the_newest_prefixes(open_on):
    prompts = [prompt(seed, 10) for seed in range(60)]
    with open_on("abc", 60 * BLOCK) as store:
        save(store, prompts)
        assert store.stats().disk.used_bytes >= 0.85 * 180 * BLOCK
        assert store.stats().faults.dropped_writes == 0
    assert hits(open_on("abc", 60 * BLOCK), prompts[-14:]) == [WHOLE] * 14


def test_a_block_that_two_drives_have_is_kept_once(open_on):
    for name in "ab":
        with open_on(name) as store:
            save(store, PROMPTS[:2])
    store = open_on("ab")
    assert hits(store, PROMPTS[:2]) == [WHOLE] * 2
    assert (store.stats().disk.used_bytes, store.stats().faults.damaged_blocks) == (20 * BLOCK, 0)


@pytest.mark.parametrize("other_clears", [0, 3])
def test_a_drive_that_was_away_catches_up_on_clears(open_on, monkeypatch, other_clears):
    monkeypatch.setattr(clears, "MAX_NOTES", 2)
    with open_on("ab") as store:
        save(store, PROMPTS[:4], salt="gone")
        save(store, PROMPTS[:4], salt="kept")
    with open_on("a") as store:
        for salt in (*map(str, range(other_clears)), "gone"):
            store.clear(salt=salt)
    with open_on("ba") as store:
        assert hits(store, PROMPTS[:4], salt="gone") == [{}] * 4
        assert hits(store, PROMPTS[:4], salt="kept").count(WHOLE) == (2 if other_clears else 4)
        save(store, PROMPTS[:4], salt="gone")
    assert hits(open_on("ab"), PROMPTS[:4], salt="gone") == [WHOLE] * 4


def test_a_copied_folder_is_a_drive_of_its_own(open_on, tmp_path):
    open_on("ab").close()
    shutil.copytree(tmp_path / "a", tmp_path / "c")
    with open_on("ac") as store:
        save(store, PROMPTS[:4])
    with open_on("a") as store:
        store.clear()
    assert hits(open_on("ac"), PROMPTS[:4]) == [{}] * 4


def refuse_changes_to(patch, folder, methods):
    def refusing(real):
        def call(owner, *arguments, **options):
            if (getattr(owner, "path", None) or owner._path.parent) == folder:
                raise OSError(errno.EROFS, "it is read-only")
            return real(owner, *arguments, **options)

        return call

    for owner, name in methods:
        patch.setattr(owner, name, refusing(getattr(owner, name)))


def test_the_others_remember_a_clear_for_a_drive_that_fails(open_on, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, open_on("ab") as store:
        save(store, PROMPTS[:4])
        refuse_changes_to(patch, tmp_path / "b", [(RecordDatabase, "update"), (Folder, "touch")])
        with pytest.raises(radixkv.DiskError, match="read-only"):
            store.clear()
    assert hits(open_on("ab"), PROMPTS[:4]) == [{}] * 4


def test_a_drive_that_fails_its_writes_still_tells_one_that_is_away(open_on, tmp_path, monkeypatch):
    monkeypatch.setattr(deadlines, "RETRY_S", 60)
    with open_on("ab") as store:
        save(store, PROMPTS[:4])
    with monkeypatch.context() as patch, open_on("a") as store:
        refuse_changes_to(patch, tmp_path / "a", [(RecordDatabase, "update")])
        Engine(store, "unwritten").save(PROMPTS[4])
        with pytest.raises(radixkv.DiskError, match="read-only"):
            store.clear(model="model")
        shutil.copytree(tmp_path / "a", tmp_path / "k")  # As a kill would leave it.
    assert hits(open_on("kb"), PROMPTS[:4]) == [{}] * 4


def test_the_other_drives_take_the_writes_of_one_that_fails(open_on, tmp_path, monkeypatch):
    def fail():
        raise OSError(errno.EIO, "it is broken")

    monkeypatch.setattr(deadlines, "RETRY_S", 60)
    store = open_on("ab")
    fail_writes_to(monkeypatch, tmp_path / "a", fail)
    for tokens in PROMPTS:
        Engine(store).save(tokens)
    wait_until(lambda: store.stats().disk.stored_blocks == 120)
    assert store.stats().disk_problem == f"{tmp_path / 'a'}: it is broken"
    store.close()
    assert hits(open_on("b")) == [WHOLE] * 12


def test_a_stuck_drive_does_not_hold_up_the_others(open_on, tmp_path, monkeypatch, cleanup):
    store, released = open_on("ab"), threading.Event()
    cleanup.callback(released.set)
    fail_writes_to(monkeypatch, tmp_path / "a", released.wait)
    for tokens in PROMPTS:
        Engine(store).save(tokens)
    wait_until(lambda: store.stats().disk.stored_blocks == 60)
    with monkeypatch.context() as patch:
        patch.setattr(deadlines, "STALL_S", 0)
        assert f"{tmp_path / 'a'}: a write has been stuck" in store.stats().disk_problem
    wait_until(lambda: store.stats().disk.stored_blocks == 110)
    released.set()
    store.close()
    assert hits(open_on("ab")) == [WHOLE] * 12


def test_a_conversation_waits_for_another_only_until_their_system_prompt_is_written(monkeypatch):
    monkeypatch.setattr(disk_writes, "WRITE_BYTES", 2 * BLOCK)
    (namespace,) = Scope.of(Identity("model", "", "", BLOCK, block_tokens=1)).namespaces
    ledger = Ledger(64 * BLOCK, [64 * BLOCK] * 2, PolicySettings())
    writes = disk_writes.DiskWriteQueue(ledger)
    for own in (b"this", b"that"):
        save = Save(ledger, writes, namespace, b"same" + own * 7, 0)
        while save.advance():
            pass
    assert writes.reserve(writes.next_move(0))
    assert writes.next_move(1) is None
    writes.complete(0)
    assert [writes.next_move(drive).key[4:8] for drive in (0, 1)] == [b"this", b"that"]


def test_a_failing_drive_that_gives_up_a_write_wakes_the_others():
    (namespace,) = Scope.of(Identity("model", "", "", BLOCK, block_tokens=1)).namespaces
    ledger, wakes = Ledger(64 * BLOCK, [64 * BLOCK] * 2, PolicySettings()), []
    writes = disk_writes.DiskWriteQueue(ledger, lambda: wakes.append(True))
    save = Save(ledger, writes, namespace, b"this" * 4, 0)
    while save.advance():
        pass
    write = writes.next_move(0)
    writes.suspend(0, "it is stuck")
    writes.revoke(lambda *_: True)
    assert writes.next_move(1) is None  # It leaves the job to the drive that has it in flight.
    wakes.clear()
    assert not writes.reserve(write)
    assert len(writes.jobs) == 1
    assert wakes
