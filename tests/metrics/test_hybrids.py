"""Miss reasons and the capacity curve, for models that need resume points."""

import pytest

from radixkv import Outcome
from radixkv.config.settings import PolicySettings
from radixkv.core.groups import GroupSize
from radixkv.engine_adapter.policy.resume_points import prompt_resume_points
from radixkv.metrics import curve
from radixkv.replay.hybrid_store import HybridModel, ReplayedHybridStore
from radixkv.replay.trace import Prompt
from tests.helpers import BLOCK_TOKENS, wait_until
from tests.metrics.test_curve import chats, rate_at
from tests.metrics.test_reasons import fetch, misses
from tests.metrics.traffic import prefix_of
from tests.store.hybrid import KV_BYTES, Hybrid
from tests.web.client import metric

WITHOUT_KV = pytest.mark.parametrize(
    "kinds", [{"recurrent": "state"}, {"local": "window"}], ids=str
)


def path(name, blocks):
    return list(range(1000 * name, 1000 * name + blocks * BLOCK_TOKENS))


def serve(engine, tokens):
    """Return the prompt's miss, and leave a resume point at its end."""
    hit = engine.cache.lookup(prompt := [*tokens, 0])
    miss = engine.cache.report(prompt, Outcome(hit, matched_tokens=hit.matched_tokens)).result()
    engine.save(tokens)
    return miss.by_reason


@WITHOUT_KV
def test_without_kv_a_fork_from_a_known_path_has_no_resume_point(watched, kinds):
    engine = Hybrid(store := watched(), kinds, count_loads=False)
    assert serve(engine, path(1, 10)) == {"new": 41}
    assert serve(engine, path(1, 5) + path(2, 2)) == {"no_resume_point": 20, "new": 9}
    assert misses(store) == {"new": 50, "no_resume_point": 20}
    shown = fetch(f"{store.url}/dashboard/data").json()
    assert shown["miss_tokens"]["no_resume_point"] == 20


@WITHOUT_KV
def test_without_kv_a_lost_point_was_evicted_or_cleared(watched, kinds):
    engine = Hybrid(store := watched(20 * KV_BYTES, None, policy="lru"), kinds, count_loads=False)
    serve(engine, path(1, 6))
    engine.save(path(1, 10))  # After its answer, which no request has shown.
    for other in range(2, 12):
        serve(engine, path(other, 6))
    assert serve(engine, path(1, 12)) == {"evicted": 40, "new": 9}
    store.clear()
    assert serve(engine, path(1, 13)) == {"cleared": 48, "new": 5}


def test_a_counted_load_that_finds_only_kv_has_no_resume_point(watched):
    engine = Hybrid(store := watched())
    engine.save(path(1, 5), resume=False)
    assert not engine.load(path(1, 5))
    wait_until(lambda: metric(store.url, "requests_total"))
    assert misses(store) == {"no_resume_point": 20}


FULL, WINDOW = GroupSize("full", 256), GroupSize("window", 256, 64)
STATE = GroupSize("state", 12 * 4096)


@pytest.mark.parametrize(
    "groups",
    [(FULL, STATE), (FULL, WINDOW), (STATE,), (WINDOW,)],
    ids=lambda groups: "+".join(group.kind for group in groups),
)
@pytest.mark.parametrize(("sampled", "tolerance"), [(1 << 15, 0.03), (1000, 0.05)])
@pytest.mark.long
def test_the_curve_of_one_store_gives_the_hits_of_others(monkeypatch, groups, sampled, tolerance):
    monkeypatch.setattr(curve, "SAMPLED_BLOCKS", sampled)
    model = HybridModel(groups, prompt_resume_points)
    prompts = [Prompt(at, len(each), prefix_of(each)) for at, each in enumerate(chats(300))]

    def replayed(size_bytes, *, explains=False):
        store = ReplayedHybridStore(
            size_bytes, 0, PolicySettings(policy="lru"), model, explains=explains
        )
        for prompt in prompts:
            store.serve(prompt)
        return store, store.hit_tokens / sum(prompt.tokens for prompt in prompts)

    found = replayed(4 << 20, explains=True)[0].curve
    assert found.ceiling == pytest.approx(replayed(1 << 40)[1], abs=tolerance)
    for size in (1 << 20, 3 << 20, 8 << 20):
        assert rate_at(found.points(), size) == pytest.approx(replayed(size)[1], abs=tolerance)


def test_the_dashboards_curve_counts_states_and_ends_hits_at_them(watched):
    kinds = {"attention": "full", "recurrent": "state"}
    engine = Hybrid(store := watched(), kinds, count_loads=False)
    for tokens in (path(1, 4), path(2, 4), path(1, 4), path(1, 3)):
        serve(engine, tokens)
    shown = fetch(f"{store.url}/dashboard/data").json()
    assert shown["ceiling"] == pytest.approx(16 / 64)  # The last has KV, and no state.
    size_bytes, rate = shown["curve"][-1]
    assert rate == pytest.approx(16 / 64)
    assert 2 * (4 + 5) * KV_BYTES <= size_bytes < 20 * KV_BYTES
