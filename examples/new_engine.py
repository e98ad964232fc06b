"""How to adapt an engine that has paged KV. Run it twice: the second run starts from disk.

`ToyEngine` stands for yours. `prefill` is the whole adapter.
"""

import time
from collections.abc import Sequence

import torch

import radixkv

BLOCK_TOKENS = 16


class ToyEngine:
    """Its KV, like a real model's, depends on every earlier token."""

    def __init__(self, blocks: int = 64, layers: int = 2, width: int = 8) -> None:
        self.pages = [torch.zeros(blocks, BLOCK_TOKENS, width) for _ in range(layers)]
        self._weights = torch.randn(256, width, generator=torch.manual_seed(0))

    def allocate(self, tokens: int) -> list[int]:
        return torch.randperm(len(self.pages[0]))[: -(-tokens // BLOCK_TOKENS)].tolist()

    def compute(self, tokens: Sequence[int], block_ids: list[int], first: int) -> torch.Tensor:
        """Fill in the KV from token `first` on, and return the last token's output."""
        slots = [(block_ids[at // BLOCK_TOKENS], at % BLOCK_TOKENS) for at in range(len(tokens))]
        for at in range(first, len(tokens)):
            state = self._weights[tokens[at]]
            for page in self.pages:
                state = torch.tanh(state + sum(page[slot] for slot in slots[:at]) / (at + 1))
                page[slots[at]] = state
        return state


def prefill(
    engine: ToyEngine, cache: radixkv.Cache, tokens: Sequence[int], tenant: str
) -> tuple[torch.Tensor, radixkv.Hit]:
    block_ids, began = engine.allocate(len(tokens)), time.monotonic()

    # Leave out the last token: the engine must compute one to have an output. Trust only what
    # `load` returns, which is less than a lookup found if a block is evicted or damaged meanwhile.
    hit = cache.load(tokens[:-1], block_ids, salt=tenant)
    output = engine.compute(tokens, block_ids, first=hit.tokens)

    # Save only tokens whose KV is complete. An engine that cannot wait uses `start_save` and
    # `start_load`, and keeps those blocks out of use until their futures are done.
    cache.save(tokens, block_ids, salt=tenant)

    # Once for each request, however often it was retried. This feeds the metrics.
    outcome = radixkv.Outcome(hit, looked_up_at=began, first_token_s=time.monotonic() - began)
    cache.report(tokens, outcome, salt=tenant)
    return output, hit


def main() -> None:
    engine = ToyEngine()
    # Or radixkv.connect("unix:kv.sock"), to share a sidecar with other processes.
    with radixkv.open("16MiB", disk_path="kv-toy", disk_size="16MiB") as store:
        # The store sees the pages' shapes and dtypes. `model` and `layout` must name everything
        # else that the KV depends on, or another model's blocks would be served as this one's.
        cache = store.attach(
            engine.pages, "toy@seed0", BLOCK_TOKENS, layout="token, width", count_loads=False
        )
        for question in (b"How many ships?", b"Who keeps the light?"):
            tokens = list(b"The keeper counted the ships that passed each night. " * 2 + question)
            output, hit = prefill(engine, cache, tokens, tenant="harbour")
            cold = engine.compute(tokens, engine.allocate(len(tokens)), first=0)
            print(f"{hit}; exact: {torch.equal(output, cold)}")


if __name__ == "__main__":
    main()
