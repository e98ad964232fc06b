import threading

import pytest
import trustme

import radixkv
from radixkv.tiers.shared.valkey import ValkeyBucket
from tests.helpers import Engine, prompt, wait_until
from tests.invariants import check_settled
from tests.shared.servers import Process, free_ports
from tests.shared.test_shared import TOKENS, saved
from tests.web import program


@pytest.mark.parametrize("mode", ["local"])
@pytest.mark.parametrize(("fail", "recover"), [("pause", "resume"), ("kill", "start")])
def test_an_outage_costs_one_timeout_and_hits_resume(machine, backend, fail, recover, caplog):
    """In a cluster it is one node that is lost."""
    saved(machine)
    engine, later = Engine(store := machine()), prompt(2, 20)
    getattr(backend.processes[-1], fail)()
    try:
        for _ in range(20):
            assert sum(engine.load(TOKENS).values()) < 40
        assert store.stats().shared_problem
        assert caplog.text.count("going on without the shared tier") == 1
        assert engine.save(later) == 20
        assert engine.load(later) == {"host": 20}
        for control in (store.flush, lambda: store.clear(salt="none")):
            with pytest.raises(radixkv.DiskError, match="shared tier"):
                control()
        check_settled(store)
    finally:
        getattr(backend.processes[-1], recover)()

    def hits_resume():
        with machine() as other:
            return Engine(other).load(later) == {"shared": 20}

    wait_until(lambda: store.stats().shared_problem is None and hits_resume(), 90)
    assert "hunter2" not in caplog.text


def test_after_a_flush_of_the_backend_the_next_save_fills_it(machine, backend):
    store = saved(machine)
    for name in backend.names():
        backend.delete(name)
    assert Engine(machine()).load(TOKENS) == {}
    Engine(store).save(TOKENS)
    store.flush()
    assert Engine(machine()).load(TOKENS) == {"shared": 40}


@pytest.mark.parametrize("kind", ["valkey"])
def test_a_full_backend_is_still_read(machine, backend):
    saved(machine)
    engine = Engine(store := machine())
    later = prompt(2, 9)
    backend.client.config_set("maxmemory", 1)
    try:
        assert engine.save(later) == 9
        with pytest.raises(radixkv.DiskError, match="maxmemory"):
            store.flush()
        assert engine.load(TOKENS) == {"shared": 40}
    finally:
        backend.client.config_set("maxmemory", 0)
    engine.save(later)
    store.flush()
    assert (store.stats().faults.dropped_uploads, store.stats().shared_problem) == (1, None)


@pytest.mark.parametrize("kind", ["valkey"])
def test_one_that_refuses_every_write_is_still_read(machine, backend, cleanup):
    saved(machine)
    backend.client.config_set("min-replicas-to-write", 1)
    cleanup.callback(backend.client.config_set, "min-replicas-to-write", 0)
    engine = Engine(store := machine())
    assert engine.load(TOKENS[:40]) == {"shared": 10}
    wait_until(lambda: store.stats().faults.dropped_uploads)
    assert engine.load(TOKENS) == {"host": 10, "shared": 30}


@pytest.mark.parametrize("kind", ["valkey"])
def test_one_that_trickles_costs_one_wait(machine, monkeypatch, cleanup):
    saved(machine)
    engine, released = Engine(store := machine()), threading.Event()
    cleanup.callback(released.set)
    monkeypatch.setattr("radixkv.tiers.machine.STALL_S", 0.4)
    monkeypatch.setattr("radixkv.tiers.shared.tier.READ_DEADLINE_S", 0.3)
    monkeypatch.setattr(
        ValkeyBucket, "get", lambda _, names: released.wait() and [None] * len(names)
    )
    assert [engine.load(TOKENS) for _ in range(5)] == [{}] * 5
    assert store.stats().faults.timeouts == 1
    assert "a read has taken" in store.stats().shared_problem


@pytest.mark.parametrize("kind", ["s3"])
def test_a_token_that_boto3_rejects_is_not_quoted(machine, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "hunter4\n")
    assert "hunter" not in machine().stats().shared_problem


def test_wrong_credentials_are_a_problem_that_does_not_show_them(
    machine, backend, monkeypatch, caplog
):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter3")
    engine = Engine(store := machine(shared=backend.url.replace("hunter2", "hunter3")))
    assert (engine.save(TOKENS), engine.load(TOKENS)) == (40, {"host": 40})
    assert store.stats().shared_problem
    store.close()
    assert "shared tier" in caplog.text
    assert "hunter" not in caplog.text


def test_tls(tmp_path, cleanup):
    (port,), authority = free_ports(1), trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    flags = ["--bind", "127.0.0.1", "--port", 0, "--tls-port", port, "--tls-auth-clients", "no"]
    command = [program("valkey-server"), *flags, "--tls-cert-file", "pem", "--tls-key-file", "pem"]
    cleanup.callback(
        Process(tmp_path, command, lambda: "Ready" in (tmp_path / "log").read_text()).kill
    )
    url = f"rediss://127.0.0.1:{port}"
    with radixkv.open("1MiB", shared=url) as store:
        assert "certificate" in store.stats().shared_problem
    for expected in ({}, {"shared": 40}):
        with radixkv.open("1MiB", shared=f"{url}?ssl_ca_certs={tmp_path / 'ca'}") as store:
            assert Engine(store).load(TOKENS) == expected
            Engine(store).save(TOKENS)
