"""Models and tenants by name: in the stats, and in clears."""

import math

import pytest

import radixkv
from radixkv.config.sidecar import SidecarSettings
from radixkv.core.names import NO_SALT, OTHERS, KnownTenant, tenant_label
from radixkv.core.namespace import Scope, salt_digest
from radixkv.sidecar.client import connection
from radixkv.sidecar.generated import sidecar_pb2 as pb
from radixkv.sidecar.server.sidecar import Sidecar
from radixkv.store import catalogue, usage
from tests.helpers import BLOCK, Engine, prompt, wait_until
from tests.invariants import check_settled
from tests.modes import every_mode
from tests.store.hybrid import Hybrid

TOKENS = prompt(1, 4)

embedded = pytest.mark.parametrize("mode", ["embedded"])
on_one_machine = pytest.mark.parametrize("mode", ["embedded", "local"])


@every_mode
def test_stats_give_each_tenant_and_model_its_bytes_after_a_restart_too(open_store):
    with open_store() as store:
        store.name_model("f1", ["served", "org/hub"], "org/hub")
        store.name_tenant("acme")
        for blocks, salt in ((4, "acme"), (3, "bare"), (2, b"\xff\x00")):
            Engine(store, "f1").save(prompt(1, blocks), salt=salt)
        Engine(store, "f2").save(prompt(1, 1))
    store = open_store()
    wait_until(lambda: store.stats().disk.used_bytes == 10 * BLOCK)
    stats = store.stats()
    assert [(row.name, row.is_named, row.bytes // BLOCK) for row in stats.tenants] == [
        ("acme", True, 4),
        ("bare", False, 3),
        (tenant_label(salt_digest(b"\xff\x00")), False, 2),
        (NO_SALT, False, 1),
    ]
    assert "bare" not in stats.tenants[1].label
    assert [(row.name, row.label, row.bytes_by_tier) for row in stats.models] == [
        ("served", "f1", {"host": 0, "disk": 9 * BLOCK}),
        ("f2", "f2", {"host": 0, "disk": BLOCK}),
    ]
    assert store._backend.stats().tenants == []


@pytest.mark.parametrize("mode", ["local"])
def test_rows_are_bounded_and_add_up(open_store, monkeypatch):
    monkeypatch.setattr(usage, "MAX_ROWS", 2)
    engine = Engine(store := open_store(disk_size=None))
    for blocks in (1, 2, 3, 4):
        engine.load(tokens := prompt(1, blocks), salt=str(blocks))
        engine.save(tokens, salt=str(blocks))
        engine.load(tokens, salt=str(blocks))
    wait_until(lambda: store.stats().models[0].requests == 8)
    rows = store.stats().tenants
    assert [(row.name, row.bytes // BLOCK, row.requests, row.prompt_tokens) for row in rows] == [
        ("4", 4, 2, 32),
        ("3", 3, 2, 24),
        (OTHERS, 3, 4, 24),
    ]
    assert (rows[0].hit_tokens, rows[0].miss_tokens) == ({"host": 16}, {"new": 16})


def test_a_client_names_its_model_to_each_run_of_a_sidecar(socket_path):
    def knows_it(sidecar):
        models = sidecar.backend.names().models_called("org/hub")
        return [each.identities for each in models] == [(engine.cache.identity,)]

    settings = SidecarSettings.parse(listen=f"unix:{socket_path}", host_size="1MiB")
    with radixkv.connect(f"unix:{socket_path}", timeout_s=20) as store:
        store.name_model("hybrid", ["org/hub"])
        engine = Hybrid(store)
        for _ in range(2):
            with Sidecar(settings) as sidecar:
                wait_until(lambda sidecar=sidecar: knows_it(sidecar))


@pytest.mark.parametrize("mode", ["local", "remote"])
def test_a_sidecar_has_a_client_s_names_before_its_blocks(open_store, monkeypatch):
    monkeypatch.setattr(connection, "POLL_S", 3600)
    store = open_store(disk_size=None)
    store.name_model("weights", ["served"], "org/hub")
    store.name_tenant("acme")
    Engine(store, "weights").save(TOKENS, salt="acme", adapter="alice")
    names = store.sidecar.backend.names()
    assert [(each.name, each.tokenizer) for each in names.models] == [("served", "org/hub")]
    assert names.tenants == (KnownTenant(b"acme", is_named=True, users=(b"alice",)),)


@pytest.mark.parametrize("mode", ["local"])
def test_refused_names_do_not_cost_a_save(open_store, monkeypatch, caplog):
    def refuse(_):
        raise ValueError("too many names")

    engine = Engine(store := open_store(disk_size=None))
    monkeypatch.setattr(store.sidecar.backend.catalogue, "add", refuse)
    store.name_tenant("acme")
    engine.save(TOKENS, salt="acme")
    assert engine.load(TOKENS, salt="acme")
    wait_until(lambda: "too many names" in caplog.text)


@pytest.mark.parametrize("mode", ["local"])
def test_a_client_that_declares_nothing_is_learnt_from_its_traffic(open_store, monkeypatch):
    store = open_store(disk_size=None)
    monkeypatch.setattr(store._backend.catalogue, "add", lambda _: None)
    engine = Hybrid(store)
    engine.save(TOKENS, salt="bare")
    names = store._backend.names()
    assert [each.identities for each in names.models] == [(engine.cache.identity,)]
    assert [each.name for each in names.tenants] == ["bare"]


def test_strangers_do_not_push_named_models_and_tenants_out(monkeypatch):
    monkeypatch.setattr(catalogue, "MAX_TENANTS", 3)
    monkeypatch.setattr(catalogue, "MAX_MODELS", 3)
    with radixkv.open("1MiB") as store:
        store.name_model("weights", ["served"])
        store.name_tenant("acme")
        known = store._backend.catalogue
        for number in range(10):
            known.learn(Scope.of(radixkv.Identity(f"m{number}", "", "", 1, 1), f"s{number}"))
        names = known.names()
    assert [each.name for each in names.models] == ["served", "m8", "m9"]
    assert [each.name for each in names.tenants] == ["acme", "s7", "s8", "s9"]
    assert known.public_name(b"acme") == "acme"
    assert known.public_name(b"s9") == tenant_label(salt_digest("s9"))
    assert known.public_name(b"s9", show_salts=True) == "s9"


def test_attaching_again_changes_nothing():
    with radixkv.open("1MiB") as store:
        identities = [radixkv.Identity("m", layout, "", 1, 1) for layout in "ab"]
        for identity in identities * 3:
            store.index(identity)
        assert store._backend.catalogue.revision == 2


@on_one_machine
def test_a_model_s_name_clears_each_of_its_fingerprints(open_store):
    store = open_store()
    engines = [Engine(store, model) for model in ("f1", "f2", "f3")]
    for engine in engines:
        engine.save(TOKENS)
    store.name_model("f1", ["served", "org/hub"])
    store.name_model("f2", ["org/hub"])
    clear_named = store._backend.clear_named
    assert store.clear(model="org/hub") == 0
    assert clear_named("org/other", None).matched == clear_named("f3", b"nobody").matched == ()
    removed = clear_named("org/hub", None)
    assert (removed.blocks, removed.matched) == (8, ("model org/hub",))
    assert [bool(engine.load(TOKENS)) for engine in engines] == [False, False, True]
    removed = clear_named("served", None)
    assert (removed.blocks, removed.matched) == (0, ("model served",))


@on_one_machine
def test_a_salt_clears_that_tenant_salt_and_user_and_nobody_else(open_store):
    def present():
        plain, hybrid = Engine(store), Hybrid(store)
        loads = [(plain.load(TOKENS, **each), hybrid.load(TOKENS, **each)) for each in labels]
        assert all(bool(one) == bool(other) for one, other in loads)
        return [owner for owner, (hit, _) in zip(owners, loads, strict=True) if hit]

    hers = [("alice", None), ("acme", "alice"), ("other", "alice")]
    rest = [("acme", None), ("acme", "bob"), ("engine", "alice"), (None, "alice")]
    owners = hers + rest  # The last two have a LoRA adapter of her name.
    labels = [{"salt": salt, "adapter": adapter} for salt, adapter in owners]
    with open_store() as store:
        for tenant in ("acme", "other"):
            store.name_tenant(tenant)
        for each in labels:
            Hybrid(store).save(TOKENS, **each)
            (engine := Engine(store)).save(TOKENS, **each)
            engine.cache.put([b"hash"], [0], **each)
            engine.cache.retain(TOKENS, math.inf, **each)
    store = open_store()
    removed = store._backend.clear_named(None, b"alice", b"other")
    assert (removed.blocks, removed.matched) == (12 + 4 + 1, ("user alice of tenant other",))
    removed = store._backend.clear_named(None, b"alice")
    assert (removed.blocks, removed.pins) == (2 * 17, 2)
    assert removed.matched == ("salt alice", "user alice of tenant acme")
    assert present() == rest
    assert len(store.pins()) == len(rest)
    check_settled(store)


@embedded
def test_a_cleared_salt_leaves_the_catalogue(open_store, folder):
    with open_store() as store:
        Engine(store).save(TOKENS, salt="secret")
        label = store.stats().tenants[0].label
        store.flush()
        assert b"secret".hex() in (folder / "radixkv.names").read_text("latin-1")
        assert store._backend.clear_named(None, label.encode()).blocks == 4
        assert store._backend.clear_named(None, b"secret").matched == ()
    assert b"secret".hex() not in (folder / "radixkv.names").read_text("latin-1")


@pytest.mark.parametrize("mode", ["local"])
def test_an_older_client_hears_of_a_user_s_clear_as_one_of_her_tenants(open_store):
    store = open_store(disk_size=None)
    store.name_tenant("acme")
    store._backend.clear_named(None, b"alice")
    reply = store._backend._control.call("Clears", pb.ClearsRequest())
    assert list(reply.clears) == [pb.ClearRequest(salt=b"alice"), pb.ClearRequest(salt=b"acme")]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda store: store.name_model("m", "one name"), "names must be a list"),
        (lambda store: store.name_model("m", [""]), "name must be text that is not empty"),
        (lambda store: store.name_model(None, ["a"]), "model must be text"),
        (lambda store: store.name_model("m", list("abcdefghijklmnopq")), "at most 16 names"),
        (lambda store: store.name_tenant(None), "salt must be text or bytes"),
    ],
)
def test_bad_names(call, message):
    with radixkv.open("1MiB") as store, pytest.raises(ValueError, match=message):
        call(store)
