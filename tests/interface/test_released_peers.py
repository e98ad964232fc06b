"""Engines and their sidecar are upgraded at different times, so each must work with the other's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import radixkv
from tests.declines import Judge, nothing
from tests.helpers import BLOCK, Engine, prompt
from tests.processes import ServerProcess
from tests.store.hybrid import Hybrid
from tests.transfer.rounding import kv, rounded

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]
FIRST_RELEASE = "8b636ca"

CLIENT = """
import sys, radixkv
from tests.helpers import Engine, prompt

assert radixkv.__file__.startswith(sys.argv[1]), radixkv.__file__
for address in sys.argv[2:]:
    with radixkv.connect(address, timeout_s=20) as store:
        engine, short, long = Engine(store), prompt(1, 4), prompt(2, 40)
        assert engine.save(short, salt="a") == 4
        assert engine.lookup(short, salt="a") == engine.load(short, salt="a") == {"host": 4}
        assert engine.cache.retain(short, 1, "a") == len(short)
        assert engine.load(short, salt="b") == {}
        assert engine.save(long) == 40  # It is larger than RAM.
        store.flush()
        loaded = engine.load(long)
        assert sum(loaded.values()) == 40 and loaded["disk"] >= 24, loaded
        assert engine.cache.prefetch(short, "a").by_tier == {"host": len(short)}
        miss = engine.cache.report(prompt(3, 2), radixkv.Outcome(radixkv.Hit())).result()
        assert miss.by_reason == {"new": 8}, miss

        keys, (saved, loaded) = [b"one", b"two"], (engine.fill(prompt(4, 2)), [0, 1])
        expected = engine.memory[:, saved].copy()
        assert engine.cache.put(keys, saved) == [True, True]
        engine.memory[:] = 0
        assert engine.cache.get([*keys, b"six"], [*loaded, 2]) == [True, True, False]
        assert (engine.memory[:, loaded] == expected).all()

        store.flush()
        assert store.stats().disk.used_bytes == 46 * engine.cache.identity.block_bytes
        assert [store.clear(salt="a"), store.clear()] == [4, 42]
"""

REPORTER = """
import sys, radixkv

with radixkv.connect(sys.argv[1], timeout_s=20) as store:
    index = store.index(radixkv.Identity("model", "", sys.argv[2], 8192, 4))
    print(index.report(range(9), radixkv.Outcome(radixkv.Hit())).result().reason)
    print(store.stats().host.used_bytes)
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    archive = subprocess.run(["git", "archive", FIRST_RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this copy has no git history")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "--extract"], input=archive.stdout, cwd=folder, check=True)
    return folder


def from_source(folder):
    return {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(folder)}}


@pytest.mark.parametrize("released", ["client", "sidecar"])
def test_the_first_release_works_with_this_one(release, released, socket_path, folder, tmp_path):
    client, server = (release, ROOT) if released == "client" else (ROOT, release)
    flags = ["--listen", f"unix:{socket_path},127.0.0.1:0", "--host-size", 16 * BLOCK]
    flags += ["--disk-path", folder, "--disk-size", 64 * BLOCK]
    with ServerProcess(tmp_path / "log", "sidecar", *flags, **from_source(server)) as sidecar:
        command = [sys.executable, "-c", CLIENT, client, *sidecar.addresses]
        subprocess.run(command, check=True, **from_source(client))


@pytest.mark.parametrize("mode", ["local"])
def test_the_first_client_takes_a_new_reason(release, open_store, socket_path, monkeypatch):
    Judge(monkeypatch, nothing)
    cache = Engine(open_store()).cache
    assert cache.save(range(8), [0, 1], may_decline=True) == 0
    command = [sys.executable, "-c", REPORTER, f"unix:{socket_path}", cache.identity.pages]
    output = subprocess.check_output(command, text=True, **from_source(release))
    assert output.split() == ["not_admitted", "0"]


def test_the_first_sidecar_saves_plainly_and_says_that_it_lacks_page_groups(
    release, socket_path, tmp_path, caplog
):
    flags = ["--listen", f"unix:{socket_path}", "--host-size", "4MiB"]
    with (
        ServerProcess(tmp_path / "log", "sidecar", *flags, **from_source(release)),
        radixkv.connect(f"unix:{socket_path}", timeout_s=20) as store,
    ):
        hints = {"may_decline": True, "answer_tokens": 3, "finish_reason": "stop"}
        save = Engine(store).cache.start_save(range(8), [0, 1], **hints)
        assert (save.future.result(), save.missing_from) == (8, None)
        assert store.stats().host.declined_blocks == 0

        engine, tokens = Hybrid(store), prompt(1, 8)
        assert engine.save(tokens, resume=False) == 0
        assert engine.lookup(tokens) == (0, 0)
        assert "from a release without page groups, so upgrade it" in caplog.text
        for call in (engine.cache.prefetch, lambda tokens: engine.cache.retain(tokens, 1)):
            with pytest.raises(radixkv.SidecarError, match="upgrade it"):
                call(tokens)


def test_the_first_sidecar_stores_float8(release, socket_path, tmp_path):
    flags = ["--listen", f"unix:{socket_path},127.0.0.1:0", "--host-size", "4MiB"]
    with ServerProcess(tmp_path / "log", "sidecar", *flags, **from_source(release)) as sidecar:
        for seed, address in enumerate(sidecar.addresses):
            torch.manual_seed(seed)
            pages, tokens = kv(4, 4, 64), prompt(seed, 2)
            with radixkv.connect(address, timeout_s=20) as store:
                cache = store.attach([pages], "model", 4, store_dtype="float8")
                assert cache.save(tokens, [0, 1]) == cache.load(tokens, [2, 3]).tokens == 8
                assert store.attach([pages], "model", 4).lookup(tokens).tokens == 0
            assert torch.equal(pages[2:], rounded(pages[:2]))
