"""The adaptive policy treats a block's slices, of ranks or of full groups, as one."""

from unittest.mock import create_autospec

import pytest
import torch

from radixkv import Group
from radixkv.core.namespace import Identity, Scope
from radixkv.radix import rank_uses
from radixkv.tiers.state.ledger import Ledger
from tests.helpers import BLOCK, BLOCK_TOKENS, POISON, Engine, prompt

RANKS, BLOCKS = 3, 4


@pytest.mark.usefixtures("steady_clock")
@pytest.mark.parametrize("may_decline", [False, True])
@pytest.mark.parametrize("has_disk", [False, True])
def test_conversations_that_take_turns_lose_no_room_to_lone_slices(
    open_store, has_disk, may_decline
):
    size = (4 * BLOCKS + 2) * RANKS * BLOCK
    store = open_store(RANKS * BLOCKS * BLOCK, size) if has_disk else open_store(size, None)
    engines, hits = [Engine(store, rank=rank, ranks=RANKS) for rank in range(RANKS)], []
    for tokens in [prompt(seed, BLOCKS) for seed in range(6)] * 12:
        hits.append(min(sum(engine.load(tokens).values()) for engine in engines) / BLOCKS)
        for engine in engines:
            engine.cache.save(tokens, engine.fill(tokens), may_decline=may_decline)
            engine.memory[:] = POISON
        store.flush()
        assert may_decline or engines[0].cache.lookup(tokens).tokens == len(tokens)
    assert sum(hits[-30:]) / 30 > 0.65


@pytest.mark.usefixtures("steady_clock")
def test_a_plain_save_of_two_full_groups_keeps_both(open_store):
    sizes, ids = {"keys": BLOCK, "index": BLOCK // 2}, range(BLOCKS)
    groups = {
        name: Group([torch.zeros(BLOCKS, size, dtype=torch.uint8)]) for name, size in sizes.items()
    }
    cache = open_store(18 * sum(sizes.values()), None).attach(groups, "model", BLOCK_TOKENS)
    hits = []
    for tokens in [prompt(seed, BLOCKS) for seed in range(6)] * 12:
        hits.append(cache.lookup(tokens).tokens / len(tokens))
        cache.load(tokens, dict.fromkeys(sizes, ids))
        assert cache.save(tokens, dict.fromkeys(sizes, ids)) == len(tokens)
    assert sum(hits[-30:]) / 30 > 0.55  # LRU gets none, and no policy that admits all over 0.7.


def test_the_first_rank_evicts_for_all_and_no_more_than_they_need(open_store, monkeypatch):
    store = open_store(4 * BLOCKS * RANKS * BLOCK, None)
    engines = [Engine(store, rank=rank, ranks=RANKS) for rank in range(RANKS)]
    monkeypatch.setattr(
        Ledger, "evict", evict := create_autospec(Ledger.evict, side_effect=Ledger.evict)
    )
    for seed in range(10):
        assert [engine.save(prompt(seed, BLOCKS)) for engine in engines][-1] == BLOCKS
    host = store.stats().host
    assert (evict.call_count, host.evicted_blocks) == (6, 6 * BLOCKS * RANKS)
    assert host.used_bytes == host.capacity_bytes


def test_the_policy_hears_once_of_what_every_rank_does(open_store):
    store, tokens = open_store(disk_size=None), prompt(1, BLOCKS)
    engines = [Engine(store, rank=rank, ranks=RANKS) for rank in range(RANKS)]
    for call in (Engine.save, Engine.load, Engine.load):
        for engine in engines:
            call(engine, tokens)
        engines.reverse()
    ledger = store._backend.tiers._ledger
    assert ledger.uses.count == 3
    assert len({node.mark for node in ledger.tree.nodes() if node.parent}) == 1


def test_a_rank_that_comes_again_or_late_or_after_too_many_begins_a_new_use():
    ranks = Scope.of(Identity("model", "", "", BLOCK, 1, RANKS)).namespaces
    uses, recorded = rank_uses.RankUses(), []

    def is_new(rank, use="use", now_ns=0):
        recorded.clear()
        uses.marks(ranks, ranks[rank], use, now_ns, lambda: recorded.append(rank))
        return bool(recorded)

    assert [is_new(1), is_new(0), is_new(0), is_new(1)] == [True, False, True, False]
    assert is_new(2, now_ns=rank_uses.MAX_LAG_NS + 1)
    assert all(is_new(0, other) for other in range(rank_uses.MAX_OPEN_USES))
    assert is_new(1)
