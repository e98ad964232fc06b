import pytest

import radixkv
from tests.engines.vllm.faults import flip_a_bit
from tests.engines.vllm.models import prompt, save_model, save_tokenizer
from tests.engines.vllm.server import Server

FLAGS = ("--tensor-parallel-size", "2", "--dtype", "float32", "--block-size", "32")
FLAGS += ("--kv-cache-memory-bytes", str(4 << 20))
SLICE_BYTES = 16 << 10


@pytest.mark.timeout(600)
def test_each_rank_keeps_its_slice_and_a_hit_needs_both(
    sidecar, run_engine, tmp_path, socket_path, folder
):
    def stats():
        with radixkv.connect(f"unix:{socket_path}") as store:
            return store.stats()

    def assert_reuses(cached_tokens):
        answer = server.complete(tokens)
        server.empty_device()
        assert answer.cached_tokens == cached_tokens
        answer.assert_same(cold)

    model, tokens = save_model(tmp_path / "model"), prompt(1, 40)
    save_tokenizer(model)
    with Server(model, socket_path.parent, *FLAGS) as server:
        cold = server.complete(tokens)
        server.empty_device()
        assert (stats().host.stored_blocks, stats().host.used_bytes) == (2, 2 * SLICE_BYTES)
        assert_reuses(32)
        assert server.cached_by_tier()["host"] == 32

        assert sidecar.terminate() == 0
        flip_a_bit(folder, 1, SLICE_BYTES)
        sidecar.start()
        server.wait_for_sidecar()
        assert_reuses(0)
        assert stats().faults.damaged_blocks == 1
        assert_reuses(32)

    alone = run_engine(model).generate(tokens, max_tokens=4)
    assert alone.cached_tokens == 0
    alone.assert_same(cold)
