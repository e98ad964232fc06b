"""A clear or a forget reaches the device tier, and the requests that are running."""

import threading

import pytest

import radixkv
from radixkv.decoder.runner import Runner
from tests.decoder.pool_checks import close_and_check_blocks
from tests.engine_adapter.models import assert_matches, prompt, reference, save_model
from tests.helpers import wait_until

SYSTEM = prompt(0, 18)
ANN, BOB = SYSTEM + prompt(1, 23), SYSTEM + prompt(2, 23)
FAMILIES = ["llama", "qwen3_5_text", pytest.param("gemma3_text", marks=pytest.mark.long)]


def hit(decoder, tokens, **labels):
    return decoder.generate([tokens], max_tokens=1, **labels)[0].cached.by_tier


@pytest.fixture
def pause(monkeypatch):
    """Stops the decoder before the next step of one token, until `go` is set."""
    reached, go, real = threading.Event(), threading.Event(), Runner.step

    def step(runner, spans, token_ids):
        if len(token_ids) == len(spans):
            reached.set()
            go.wait()
        return real(runner, spans, token_ids)

    yield lambda: (monkeypatch.setattr(Runner, "step", step), reached, go)[1:]
    go.set()


@pytest.mark.parametrize("mode", ["embedded", "local"])
def test_a_clear_takes_only_its_owners_blocks(open_store, open_decoder, mode):
    decoder = open_decoder(store := open_store())
    store.name_tenant("acme")
    owners = [{"salt": "acme", "subsalt": user} for user in ("ann", "bob", None)] + [{}]

    def hits():
        return [hit(decoder, ANN, **owner) for owner in owners]

    whole = {"device": 40}
    assert (hits(), hits()) == ([{}] * 4, [whole] * 4)
    store.clear(model="another")
    store.flush()
    store._backend.clear_named(None, b"ann")
    assert hits() == [{}, whole, whole, whole]
    store.clear(salt="acme")
    assert hits() == [{}, {}, {}, whole]
    store.clear(model=decoder.fingerprint)
    assert hits() == [{}] * 4
    close_and_check_blocks(decoder)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_forget_takes_a_conversation_back_to_its_fork(open_store, open_decoder, tmp_path, family):
    decoder = open_decoder(open_store(), save_model(tmp_path / "model", family))
    later = ANN + prompt(3, 20)
    for tokens in (ANN, BOB, later):
        hit(decoder, tokens)
    hit(decoder, ANN, salt="another")
    assert decoder._index.forget(ANN) > 0
    assert hit(decoder, later) == {"device": 16}
    assert hit(decoder, BOB) == hit(decoder, ANN, salt="another") == {"device": 40}
    close_and_check_blocks(decoder)


def test_a_forget_tells_apart_conversations_that_differ_within_a_block(open_store, open_decoder):
    decoder = open_decoder(open_store())
    hit(decoder, ANN), hit(decoder, BOB)
    decoder._index.forget(ANN[:19])
    assert (hit(decoder, ANN), hit(decoder, BOB)) == ({"device": 16}, {"device": 40})


def test_the_device_has_forks_that_the_store_lacks(open_store, open_decoder, monkeypatch):
    decoder = open_decoder(open_store())
    monkeypatch.setattr(decoder._loop._transfers, "_save", lambda *_: None)
    hit(decoder, ANN), hit(decoder, BOB)
    assert decoder._index.forget(ANN) == 0
    assert (hit(decoder, ANN), hit(decoder, BOB)) == ({"device": 16}, {"device": 40})


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("how", [pytest.param("clear", marks=pytest.mark.long), "forget"])
def test_a_running_request_ends_well_and_leaves_nothing(
    open_store, open_decoder, pause, tmp_path, family, how
):
    model = save_model(tmp_path / "model", family)
    decoder = open_decoder(store := open_store(), model)
    options = {"max_tokens": 30, "ignore_eos": True, "logprobs": 5}
    reached, go = pause()
    ann = decoder.submit(ANN, salt="a", retain={40: 600}, **options)
    bob = decoder.submit(BOB, salt="b", **options)
    reached.wait()
    store.clear(salt="a") if how == "clear" else decoder._index.forget(ANN, "a")
    go.set()
    assert_matches(reference(model), ANN, ann.result())
    bobs = BOB + bob.result().token_ids
    store.flush()
    assert not decoder._index.lookup(ANN + ann.result().token_ids, "a").matched_tokens
    assert not decoder._index.lookup(ANN, "a")
    assert store.pins() == []
    (again,) = decoder.generate([ANN], salt="a", **options)
    assert again.cached.by_tier == {}
    assert again.accepted_tokens <= ann.result().accepted_tokens
    assert hit(decoder, bobs, salt="b") == {"device": 68}
    close_and_check_blocks(decoder)


@pytest.mark.parametrize("mode", ["embedded", "local"])
@pytest.mark.parametrize("how", ["clear", "forget"])
def test_a_hint_that_is_on_its_way_goes_too(open_store, open_decoder, monkeypatch, mode, how):
    def retain(*arguments):
        """It has been found not deleted, and reaches the store only once the decoder knows."""
        on_its_way.set()
        wait_until(lambda: began.is_deleted_since("a", None, ANN))
        try:
            return real(*arguments)
        finally:
            ended.set()

    decoder = open_decoder(store := open_store())
    on_its_way, ended = threading.Event(), threading.Event()
    began, real = decoder._deletions.now, store._backend.retain
    monkeypatch.setattr(store._backend, "retain", retain)
    hit(decoder, ANN, salt="a", retain={40: 600})
    wait_until(on_its_way.is_set)
    store.clear(salt="a") if how == "clear" else decoder._index.forget(ANN, "a")
    wait_until(ended.is_set)
    assert store.pins() == []


@pytest.mark.parametrize("mode", ["local"])
def test_only_hints_are_refused_until_the_news_of_a_clear_arrives(
    open_store, open_decoder, mode, socket_path
):
    def pinned():
        return sorted((pin.tenant, pin.tokens) for pin in store.pins())

    index = open_decoder(store := open_store())._index
    with radixkv.connect(f"unix:{socket_path}") as operator, store._backend._clears._lock:
        operator.clear(salt="a")
        index.retain(ANN, 600, "a"), index.retain(ANN, 600, "b")
        index.retain(SYSTEM, 600, "a", label="rules")
        assert pinned() == [("a", 16), ("b", 40)]
    store._backend._clears._catch_up()
    index.retain(ANN, 600, "a")
    assert pinned() == [("a", 16), ("a", 40), ("b", 40)]


@pytest.mark.parametrize("mode", ["local"])
def test_what_is_saved_before_the_news_of_a_forget_arrives_is_discarded(
    open_store, open_decoder, mode, socket_path
):
    decoder = open_decoder(store := open_store())
    hit(decoder, ANN)
    store.flush()
    with radixkv.connect(f"unix:{socket_path}") as operator:
        with store._backend._clears._lock:  # Its poll waits for this.
            assert operator.index(decoder._index.identity).forget(ANN) == 10
            assert hit(decoder, ANN) == {"device": 40}
            decoder._loop.wait_for_writes()
        wait_until(lambda: decoder._loop.deleted_blocks().result())
    assert hit(decoder, ANN) == {}
