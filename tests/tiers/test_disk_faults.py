"""A disk that is full, read-only or stuck. The faults are put under the real system calls."""

import ctypes
import errno
import os
import resource
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import pytest

import radixkv
from radixkv.tiers import deadlines, manager
from radixkv.tiers.disk import drive, reader, writer
from radixkv.tiers.disk.database import RecordDatabase
from radixkv.tiers.disk.tier import DiskTier
from radixkv.tiers.state import load
from radixkv.transfer import slot_file
from tests.helpers import BLOCK, Engine, flip_a_stored_bit, prompt, wait_until
from tests.invariants import check_settled
from tests.modes import every_mode

STALL_S = 0.5


@pytest.fixture(autouse=True)
def short_deadlines(monkeypatch):
    monkeypatch.setattr(deadlines, "STALL_S", STALL_S)
    monkeypatch.setattr(deadlines, "RETRY_S", 0.02)


@pytest.fixture
def hang(monkeypatch, open_store):
    """Makes a system call block until the returned event is set."""
    released = threading.Event()

    def hang(name):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *arguments: released.wait() and real(*arguments))
        return released

    yield hang
    released.set()


def failing(code):
    def call(*_):
        raise OSError(code, os.strerror(code))

    return call


@every_mode
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EIO])
def test_ram_serves_while_writes_fail_and_they_resume(open_store, monkeypatch, caplog, code):
    store = open_store(16 * BLOCK)
    engine = Engine(store)
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwritev", failing(code))
        for seed in range(5):
            assert engine.save(prompt(seed, 16)) == 16
            assert engine.load(prompt(seed, 16)) == {"host": 16}
        with pytest.raises(radixkv.DiskError, match=os.strerror(code)):
            store.flush()
        assert store.stats().disk_problem == os.strerror(code)
        assert store.stats().faults.write_errors > 0
        assert caplog.text.count("until the disk recovers") == 1
    wait_until(lambda: store.stats().disk_problem is None)
    store.flush()
    check_settled(store)
    store.close()
    assert Engine(open_store()).load(prompt(4, 16)) == {"disk": 16}


def test_the_index_recovers_from_a_real_write_error(open_store):
    store, tokens = open_store(), prompt(1, 100)
    engine = Engine(store, block_bytes=16)  # So small that only the records pass the limit.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        assert engine.save(tokens) == 100
        with pytest.raises(radixkv.DiskError, match="File too large"):
            store.flush()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    wait_until(lambda: store.stats().disk_problem is None)
    store.close()
    assert Engine(open_store(), block_bytes=16).load(tokens) == {"disk": 100}


def test_a_start_that_can_write_nothing_leaves_the_index(open_store):
    with open_store() as store:
        Engine(store).save(tokens := prompt(1, 10))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        with pytest.raises(radixkv.DiskError, match="File too large"):
            open_store()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Engine(open_store()).load(tokens) == {"disk": 10}


@every_mode
def test_ram_serves_while_a_write_is_stuck(open_store, hang, monkeypatch):
    monkeypatch.setattr(deadlines, "FLUSH_STALL_S", STALL_S)
    store = open_store(32 * BLOCK)
    engine, released = Engine(store), hang("pwritev")
    for seed in range(6):
        assert engine.save(prompt(seed, 20)) == 20
        assert engine.load(prompt(seed, 20)) == {"host": 20}
    assert "stuck" in store.stats().disk_problem
    assert store.stats().faults.timeouts == 0  # Only the first save waited, and it went on.
    with pytest.raises(radixkv.DiskError, match="stuck"):
        store.flush()
    released.set()
    wait_until(lambda: store.stats().disk_problem is None)
    check_settled(store)
    store.close()
    assert Engine(open_store()).load(prompt(5, 20)) == {"disk": 20}


def test_a_save_goes_on_if_a_write_turns_stuck_just_after_it_looked(open_store, hang, monkeypatch):
    def look_too_early(disk_writer):
        has_suspended = real(disk_writer)
        if not (has_suspended or disk_writer.is_idle):
            time.sleep(STALL_S)
        return has_suspended

    engine, real = Engine(open_store(32 * BLOCK)), writer.DiskWriter.suspend_stuck_drives
    monkeypatch.setattr(writer.DiskWriter, "suspend_stuck_drives", look_too_early)
    hang("pwritev")
    assert engine.save(prompt(1, 20)) == 20


@pytest.mark.parametrize("policy", ["lru", "adaptive"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_save_waits_for_a_slow_disk_rather_than_evict_a_pin(
    open_store, hang, monkeypatch, policy, ranks
):
    """The chat's last block is unwritten, which keeps all of it in RAM beside the pin."""
    monkeypatch.setattr(deadlines, "STALL_S", 60)
    store = open_store(32 * ranks * BLOCK, policy=policy)
    engines = [Engine(store, rank=rank, ranks=ranks) for rank in range(ranks)]
    system, chat, tokens = prompt(1, 16), prompt(2, 16), prompt(3, 4)
    engines[0].cache.retain(system, 3600)
    for engine in engines:
        engine.save(system)
        engine.save(chat[:-1])
    store.flush()
    released = hang("pwritev")
    for engine in engines:
        engine.save(chat)
    with ThreadPoolExecutor() as pool:
        saves = [pool.submit(engine.save, tokens) for engine in engines]
        assert not wait(saves, 0.1).done
        released.set()
    for engine in engines:
        assert (engine.load(system), engine.load(tokens)) == ({"host": 16}, {"host": 4})
    check_settled(store)


def test_a_hurried_save_drops_its_tail_instead_of_waiting(open_store, hang, monkeypatch):
    monkeypatch.setattr(deadlines, "STALL_S", 60)
    store, tokens = open_store(32 * BLOCK), prompt(1, 30)
    engine, released = Engine(store), hang("pwritev")
    transfer = engine.cache.start_save(tokens, engine.fill(tokens))
    wait_until(lambda: engine.lookup(tokens) == {"host": 16})
    assert not transfer.future.done()
    transfer.hurry.set()
    assert transfer.future.result(10) == len(tokens) * 16 // 30
    assert store.stats().faults.dropped_saves == 1
    released.set()
    check_settled(store)


@every_mode
def test_a_stuck_read_ends_the_hit_and_never_reaches_the_pages(open_store, hang):
    tokens = prompt(1, 10)
    with open_store() as store:
        Engine(store).save(tokens)
    engine = Engine(store := open_store())
    engine.load(tokens[:16])
    released = hang("preadv")
    assert engine.load(tokens) == engine.load(tokens) == {"host": 4}
    stats = store.stats()
    assert stats.faults.timeouts == 1  # The second load did not wait again.
    assert "stuck" in stats.disk_problem
    assert stats.host.reserved_bytes == 6 * BLOCK  # No timer frees what a read may still touch.
    released.set()
    check_settled(store)
    assert engine.load(tokens) == {"host": 10}  # What was read late is kept.


def test_stuck_reads_leave_half_of_ram_serving(open_store, hang):
    with open_store() as store:
        for seed in range(4):
            Engine(store).save(prompt(seed, 16))
    store = open_store(32 * BLOCK)
    released = hang("preadv")
    with ThreadPoolExecutor(4) as threads:
        assert not any(threads.map(lambda seed: Engine(store).load(prompt(seed, 16)), range(4)))
    engine = Engine(store)
    assert engine.save(prompt(0, 16)) == 16  # The disk has it too, but cannot serve it.
    assert engine.load(prompt(0, 16)) == {"host": 16}
    released.set()
    check_settled(store)


def test_ram_takes_a_prefix_whose_head_is_on_a_failing_disk(open_store, monkeypatch):
    tokens = prompt(1, 20)
    with open_store() as store:
        Engine(store).save(tokens[:4])
    engine = Engine(store := open_store())
    monkeypatch.setattr(os, "pwritev", failing(errno.ENOSPC))
    engine.save(prompt(2, 1))
    wait_until(lambda: store.stats().disk_problem)
    assert engine.save(tokens) == 20
    assert engine.load(tokens) == {"host": 20}


def test_a_read_error_is_a_counted_miss(open_store, monkeypatch):
    with open_store() as store:
        Engine(store).save(prompt(1, 10))
    store = open_store()
    monkeypatch.setattr(os, "preadv", failing(errno.EIO))
    assert Engine(store).load(prompt(1, 10)) == {}
    assert store.stats().faults.damaged_blocks == 1


def test_close_returns_although_the_disk_is_stuck(open_store, hang, monkeypatch, caplog):
    monkeypatch.setattr(deadlines, "FLUSH_STALL_S", STALL_S)
    store = open_store()
    hang("pwritev")
    Engine(store).save(prompt(1, 4))
    store.close()
    assert "blocks unwritten" in caplog.text


def test_a_slow_disk_makes_saves_wait_not_drop(open_store, monkeypatch):
    write = os.pwritev
    monkeypatch.setattr(os, "pwritev", lambda *arguments: time.sleep(0.03) or write(*arguments))
    store = open_store(8 * BLOCK)
    assert Engine(store).save(prompt(1, 60)) == 60  # Longer in all than the deadline.


@pytest.mark.parametrize("fault", ["no direct I/O", "short transfers"])
def test_systems_that_behave_differently(open_store, monkeypatch, fault):
    def at_most_a_sector(call):
        return lambda fd, buffers, offset: call(fd, [memoryview(buffers[0])[:4096]], offset)

    if fault == "no direct I/O":
        monkeypatch.delattr(os, "O_DIRECT")
    else:
        monkeypatch.setattr(os, "preadv", at_most_a_sector(os.preadv))
        monkeypatch.setattr(os, "pwritev", at_most_a_sector(os.pwritev))
    with open_store() as store:
        Engine(store).save(prompt(1, 10))
    assert Engine(open_store()).load(prompt(1, 10)) == {"disk": 10}


@pytest.mark.parametrize("gone", ["", "radixkv.slots", "radixkv.index"])
def test_a_deleted_folder_is_reported(open_store, folder, gone):
    engine = Engine(store := open_store())
    (shutil.rmtree if (folder / gone).is_dir() else os.unlink)(folder / gone)
    assert engine.save(prompt(1, 10)) == 10
    with pytest.raises(radixkv.DiskError, match="deleted"):
        store.flush()
    assert "deleted" in store.stats().disk_problem
    assert engine.load(prompt(1, 10)) == {"host": 10}


def test_a_store_leaves_alone_the_folder_that_has_replaced_its_own(open_store, folder):
    Engine(old := open_store()).save(prompt(3, 10))
    old.flush()
    with radixkv.open("1MiB", other := folder.with_name("other"), "16MiB") as new:
        Engine(new).save(prompt(1, 10))
    shutil.rmtree(folder)
    other.rename(folder)
    Engine(old).save(prompt(2, 10))
    with pytest.raises(radixkv.DiskError, match="deleted"):
        old.flush()
    old.close()
    assert Engine(open_store()).load(prompt(1, 10)) == {"disk": 10}


def test_a_slow_disk_is_not_stuck_and_its_loads_take_turns(open_store, monkeypatch):
    """The clock moves only with the reads, and all of them take four times the deadline."""

    def slow(*arguments, real=os.preadv):
        everyone_waits.wait()
        clock.now += deadlines.STALL_S / 20
        problems.append(store.stats().disk_problem)
        return real(*arguments)

    with open_store() as store:
        for seed in range(4):
            Engine(store).save(prompt(seed, 20))
    clock, everyone_waits, problems = SimpleNamespace(now=0.0), threading.Event(), []
    clock.monotonic, clock.time_ns = lambda: clock.now, time.time_ns
    monkeypatch.setattr(deadlines, "SLOW_READS_S", 0)
    monkeypatch.setattr(reader, "time", clock)
    monkeypatch.setattr(manager, "time", SimpleNamespace(monotonic=float, time_ns=time.time_ns))
    monkeypatch.setattr(reader, "READERS_PER_DRIVE", 1)
    monkeypatch.setattr(load, "READ_BYTES", BLOCK)
    store, order, read = open_store(), [], DiskTier.read
    monkeypatch.setattr(os, "preadv", slow)
    monkeypatch.setattr(DiskTier, "read", lambda *call: order.append(call[1].start) or read(*call))
    with ThreadPoolExecutor(4) as threads:
        hits = threads.map(lambda seed: Engine(store).load(prompt(seed, 20)), range(4))
        try:
            wait_until(lambda: store.stats().host.reserved_bytes == 80 * BLOCK)
        finally:
            everyone_waits.set()
        assert list(hits) == [{"disk": 20}] * 4
    assert problems == [None] * 80
    assert all(abs(depth - turn // 4) <= 1 for turn, depth in enumerate(order))


def test_writes_go_on_beside_a_read(open_store, hang, monkeypatch):
    monkeypatch.setattr(deadlines, "STALL_S", 60)
    with open_store() as store:
        Engine(store).save(prompt(0, 4))
    store, released = open_store(), hang("preadv")
    with ThreadPoolExecutor(1) as thread:
        hit = thread.submit(Engine(store).load, prompt(0, 4))
        wait_until(lambda: store.stats().host.reserved_bytes)
        Engine(store).save(prompt(1, 100))
        store.flush()
        assert store.stats().disk.stored_blocks == 100
        released.set()
        assert hit.result() == {"disk": 4}


def test_a_file_system_without_fallocate_gets_a_sparse_file(open_store, folder, monkeypatch):
    def unsupported(*_):
        ctypes.set_errno(errno.EOPNOTSUPP)
        return -1

    library = SimpleNamespace(fallocate=unsupported)
    monkeypatch.setattr(slot_file.ctypes, "CDLL", lambda *_, **__: library)
    with open_store() as store:
        found = (folder / "radixkv.slots").stat()
        assert (found.st_size, found.st_blocks) == (16 << 20, 0)
        Engine(store).save(prompt(1, 10))
    assert Engine(open_store()).load(prompt(1, 10)) == {"disk": 10}


def test_saving_again_repairs_what_a_failed_fsync_lost(open_store, folder, monkeypatch):
    engine = Engine(store := open_store(8 * BLOCK, policy="lru"))
    engine.save(prompt(1, 4))
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", failing(errno.EIO))
        with pytest.raises(radixkv.DiskError):
            store.flush()
    flip_a_stored_bit(folder, 2 * BLOCK)
    wait_until(lambda: store.stats().disk_problem is None)
    engine.save(prompt(2, 8))
    store.flush()
    assert engine.lookup(prompt(1, 4)) == {"disk": 4}
    assert engine.save(prompt(1, 4)) == 4
    assert engine.load(prompt(1, 4)) == {"disk": 4}


def test_a_clear_that_takes_long_is_not_stuck(open_store, monkeypatch):
    """Each batch of deletes takes the writer's clock ten seconds, and there are twenty."""

    def update(index, real=RecordDatabase.update, **changes):
        problems.append(store.stats().disk_problem)
        real(index, **changes)
        clock.now += 10

    Engine(store := open_store()).save(prompt(1, 20))
    store.flush()
    clock, problems = SimpleNamespace(now=time.monotonic(), sleep=time.sleep), []
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(writer, "time", clock)
    monkeypatch.setattr(deadlines, "STALL_S", 15)
    monkeypatch.setattr(drive, "RECORDS_PER_BATCH", 1)
    monkeypatch.setattr(RecordDatabase, "update", update)
    assert store.clear() == 20
    assert problems == [None] * 20
