"""Keeps vLLM from reusing the blocks that saves are reading."""

from dataclasses import dataclass
from itertools import count

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock

from radixkv.engine_adapter.vllm.messages import Move

MAX_SAVES = 1024


@dataclass(slots=True)
class _Hold:
    blocks: list[KVCacheBlock]
    ranks_left: int


class Saves:
    """Each save has its own reference to its blocks in vLLM's pool, until every rank has ended it.

    So it is safe whether its request finishes, is preempted or slides its window past them.
    """

    def __init__(self, pool: BlockPool, ranks: int) -> None:
        self._pool, self._ranks = pool, ranks
        self._numbers = count()
        self._holds: dict[int, _Hold] = {}
        self._unsent: dict[int, Move] = {}

    @property
    def busy(self) -> bool:
        return bool(self._holds)

    @property
    def full(self) -> bool:
        return len(self._holds) >= MAX_SAVES

    @property
    def will_free_blocks(self) -> bool:
        """Whether a save is all that keeps some block from being free."""
        return any(hold.blocks[-1].ref_cnt == 1 for hold in self._holds.values())

    def add(self, move: Move, blocks: list[KVCacheBlock]) -> None:
        number = next(self._numbers)
        self._pool.touch(blocks)
        self._holds[number], self._unsent[number] = _Hold(blocks, self._ranks), move

    def take_unsent(self) -> dict[int, Move]:
        moves, self._unsent = self._unsent, {}
        return moves

    def end_on_one_rank(self, number: int) -> None:
        hold = self._holds[number]
        hold.ranks_left -= 1
        if not hold.ranks_left:
            del self._holds[number]
            self._pool.free_blocks(reversed(hold.blocks))  # So that tails are evicted first.
