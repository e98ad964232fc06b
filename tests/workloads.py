"""Synthetic traffic as lists of chained block ids, and the plainest caches to compare with."""

import heapq
import random
from collections import OrderedDict
from itertools import count, takewhile


def chats(requests, first_id=0, long_ones_return=False):
    """Chats after one system prompt. Those that open long end there, unless it is the reverse."""
    chance, ids, due, prompts = random.Random(0), count(first_id + 1), [], []
    for now in range(requests):
        if due and due[0][0] <= now:
            blocks = heapq.heappop(due)[1] + [next(ids) for _ in range(chance.randint(1, 3))]
            returns = chance.random() < 0.7
        else:
            is_long = chance.random() < 0.5
            length = chance.randint(20, 40) if is_long else chance.randint(2, 10)
            blocks = [first_id] + [next(ids) for _ in range(length)]
            returns = chance.random() < (0.8 if is_long == long_ones_return else 0.05)
        if returns:
            heapq.heappush(due, (now + chance.randint(10, 150), blocks))
        prompts.append(blocks)
    return prompts


def _leading(blocks, cache):
    return sum(1 for _ in takewhile(cache.__contains__, blocks))


def reference_lru(prompts, capacity):
    cache, hits = OrderedDict(), 0
    for blocks in prompts:
        hits += _leading(blocks, cache)
        for block in reversed(blocks):
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) > capacity:
            cache.popitem(last=False)
    return hits


def reference_optimum(prompts, capacity):
    cache, hits = set(), 0
    for now, blocks in enumerate(prompts):
        hits += _leading(blocks, cache)
        future = dict.fromkeys(block for later in prompts[now + 1 :] for block in later)
        cache.update(blocks)
        cache = set([block for block in future if block in cache][:capacity])
    return hits
