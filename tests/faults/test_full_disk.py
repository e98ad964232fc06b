"""A file system that is really full, or really read-only."""

import time
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from pyarrow import parquet

import radixkv
from radixkv.metrics import request_log
from radixkv.tiers import deadlines
from tests.helpers import BLOCK, Engine, prompt, wait_until
from tests.invariants import check_settled
from tests.modes import every_mode
from tests.serving.calls import chat
from tests.web.client import fetch

pytestmark = pytest.mark.long

FULL = "No space left on device"
SIZES = (64 * BLOCK, "4MiB")
OLD = prompt(0, 16)


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(deadlines, "RETRY_S", 0.02)


@pytest.fixture
def cleanup(file_system):
    """Stores close before their file system goes."""
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def folder(file_system):
    return file_system.path / "kv"


@pytest.fixture
def saved(open_store):
    with open_store(*SIZES) as store:
        Engine(store).save(OLD)


def check_ram_serves(store):
    engine = Engine(store)
    for seed in range(1, 9):  # Twice the host tier.
        began = time.monotonic()
        assert engine.save(prompt(seed, 16)) == 16
        assert engine.load(prompt(seed, 16)) == {"host": 16}
        assert time.monotonic() - began < deadlines.STALL_S
    with pytest.raises(radixkv.DiskError, match=FULL):
        store.flush()
    assert FULL in store.stats().disk_problem
    assert store.stats().faults.timeouts == 0


def check_writes_resume(store, open_store):
    wait_until(lambda: store.stats().disk_problem is None)
    check_settled(store)
    store.close()
    engine = Engine(store := open_store(*SIZES))
    assert engine.load(OLD) == engine.load(prompt(8, 16)) == {"disk": 16}
    assert store.stats().faults.damaged_blocks == 0


@every_mode
def test_it_fills_under_a_running_store(saved, open_store, file_system):
    store = open_store(*SIZES)
    file_system.fill()
    check_ram_serves(store)
    assert Engine(store).load(OLD) == {"disk": 16}
    file_system.free()
    check_writes_resume(store, open_store)


def test_the_index_outgrows_the_room_that_its_log_had_claimed(open_store, file_system):
    store = open_store(*SIZES)
    Engine(store).save(OLD)
    store.flush()
    file_system.fill()
    # A record holds its block's tokens, so each of these saves logs 1 MiB.
    cache = store.attach([torch.ones(16, 8, dtype=torch.uint8)], "long blocks", 1 << 14)
    for seed in range(12):
        cache.save(np.random.default_rng(seed).integers(0, 1 << 30, 1 << 18), range(16))
    wait_until(lambda: store.stats().disk_problem)
    assert FULL in store.stats().disk_problem
    assert Engine(store).load(OLD) == {"host": 16}
    file_system.free()
    Engine(store).save(prompt(8, 16))
    check_writes_resume(store, open_store)


@every_mode
def test_a_restart_on_a_full_file_system_keeps_serving(saved, open_store, file_system, folder):
    file_system.fill()
    for _ in range(2):  # The second start meets whatever the first one half wrote.
        with open_store(*SIZES) as store:
            assert FULL in store.stats().disk_problem
            assert Engine(store).load(OLD) == {"disk": 16}
        file_system.fill()
    check_ram_serves(store := open_store(*SIZES))
    wait_until(lambda: store.stats().faults.write_errors > 30)
    assert len(list(folder.rglob("*"))) < 20  # Retries leave no files behind.
    file_system.free()
    check_writes_resume(store, open_store)


def test_a_clear_that_cannot_be_recorded_says_so_and_is_recorded_later(
    saved, open_store, file_system
):
    store = open_store(*SIZES)
    file_system.fill()
    with pytest.raises(radixkv.DiskError, match=FULL):
        store.clear()
    assert Engine(store).load(OLD) == {}
    file_system.free()
    wait_until(lambda: store.stats().disk_problem is None)
    store.close()
    assert Engine(open_store(*SIZES)).load(OLD) == {}


@pytest.mark.parametrize("scope", [{}, {"salt": "tenant"}, {"model": "model"}])
def test_a_restart_does_not_undo_a_clear_that_cannot_be_recorded(open_store, file_system, scope):
    def hits(store):
        return [Engine(store).load(OLD, salt="tenant"), Engine(store, "other").load(OLD)]

    with open_store(*SIZES) as store:
        Engine(store).save(OLD, salt="tenant")
        Engine(store, "other").save(OLD)
    kept = {"disk": 16} if scope else {}
    file_system.fill()
    with open_store(*SIZES) as store, pytest.raises(radixkv.DiskError, match=FULL):
        store.clear(**scope)
    with open_store(*SIZES) as store:
        assert hits(store) == [{}, kept]
    file_system.free()
    with open_store(*SIZES) as store:
        assert hits(store) == [{}, kept]
        assert store.stats().faults.damaged_blocks == 0
        Engine(store).save(OLD, salt="tenant")
    assert hits(open_store(*SIZES)) == [{"disk": 16}, kept]


def test_a_new_tier_without_room_is_refused_by_name(open_store, file_system):
    file_system.fill()
    with pytest.raises(radixkv.DiskError, match=FULL):
        open_store(*SIZES)
    file_system.free()
    with open_store(*SIZES) as store:
        Engine(store).save(OLD)
    assert Engine(open_store(*SIZES)).load(OLD) == {"disk": 16}


def test_a_read_only_mount_is_refused_by_name_and_loses_nothing(saved, open_store, file_system):
    file_system.remount("ro")
    with pytest.raises(radixkv.DiskError, match="Read-only file system"):
        open_store(*SIZES)
    file_system.remount("rw")
    assert Engine(open_store(*SIZES)).load(OLD) == {"disk": 16}


def test_a_server_answers_and_its_health_and_request_log_recover(
    serve,
    folder,
    file_system,
    monkeypatch,
    caplog,
):
    def health():
        return fetch(f"{server.url}/health").json()

    monkeypatch.setattr(request_log, "ROTATE_S", 0.05)
    log = file_system.path / "log"
    server = serve(disk_path=folder, disk_size="4MiB", request_log=log)
    file_system.fill()
    cold, warm = chat(server.client), chat(server.client)
    assert warm.choices[0].message.content == cold.choices[0].message.content
    assert warm.usage.radixkv["hit_tokens"] == {"device": 192}
    wait_until(lambda: health()["status"] == "degraded")
    assert FULL in health()["disk_problem"]
    wait_until(lambda: f"dropping rows of the request log: {FULL}" in caplog.text)

    file_system.free()
    wait_until(lambda: health()["status"] == "ok")
    assert server.store.stats().disk.used_bytes > 0
    tokens = chat(server.client, "Is there room now?").usage.prompt_tokens
    wait_until(lambda: any(log.glob("*.parquet")))
    wait_until(lambda: tokens in parquet.read_table(log)["prompt_tokens"].to_pylist())
