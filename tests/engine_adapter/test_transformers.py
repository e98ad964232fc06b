"""`CachedGenerate` against the same model's own `generate`."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import radixkv
from radixkv.engine_adapter.cache_shape import cache_shape
from radixkv.engine_adapter.families import cache_argument
from radixkv.engine_adapter.transformers import CachedGenerate
from tests.engine_adapter.conftest import BLOCK_BYTES
from tests.engine_adapter.models import FAMILIES, WINDOW, prompt, reference, save_model
from tests.helpers import flip_a_stored_bit, wait_until
from tests.modes import every_mode
from tests.web.client import metric

PAD = 0
DEFAULTS = {"max_new_tokens": 6, "min_new_tokens": 6, "pad_token_id": PAD}
DEFAULTS |= {"return_dict_in_generate": True, "output_logits": True}
STORY = prompt(1, 2 * WINDOW + 1)


def padded(*prompts):
    width = max(map(len, prompts))
    ids = torch.tensor([[PAD] * (width - len(tokens)) + tokens for tokens in prompts])
    return {"input_ids": ids, "attention_mask": (ids != PAD).long()}


class Pair:
    """Generates with and without the store, and checks that the two agree."""

    def __init__(self, model, store):
        self.model, self.generate = model, CachedGenerate(model, store, block_tokens=4)

    def __call__(self, *prompts, salt=None, **options):
        """Return each prompt's hit, having seen that the model was spared those tokens."""
        inputs = padded(*prompts) if prompts else {}
        options = DEFAULTS | {n: t.to(self.model.device) for n, t in inputs.items()} | options
        torch.manual_seed(0)
        expected = self.model.generate(**options)
        embedding, widths = self.model.get_input_embeddings(), []
        forward = embedding.forward

        def spy(ids):
            if self.generate.cached:  # Before that, the adapter may try a token for its shapes.
                widths.append(ids.shape[1])
            return forward(ids)

        embedding.forward = spy
        torch.manual_seed(0)
        self.output = self.generate(salt=salt, **options)
        del embedding.forward

        assert torch.equal(self.output.sequences, expected.sequences)
        torch.testing.assert_close(self.output.logits, expected.logits, atol=2e-4, rtol=0)
        hits = self.generate.cached
        if hits and prompts:
            computed = max(len(p) - hit.tokens for p, hit in zip(prompts, hits, strict=True))
            self.prefill_passes = widths[: len(widths) - len(expected.logits) + 1]
            assert sum(self.prefill_passes) == computed
        return [hit.by_tier for hit in hits]


@pytest.fixture(autouse=True)
def one_thread(cleanup):
    """On a busy machine, these tiny models would spend their time waiting for other threads."""
    cleanup.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(1)


@pytest.fixture
def model(llama):
    return reference(llama)


@pytest.fixture
def pair(model, open_store):
    return Pair(model, open_store())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("family", "attention"),
    [(family, "eager") for family in FAMILIES]
    + [(family, "sdpa") for family in ("llama", "mistral", "gemma3_text", "deepseek_v3")],
)
def test_each_family_is_exact_past_its_window_and_in_a_padded_batch(
    family, attention, device, tmp_path, open_store
):
    unbiased = {"conv_bias": False} if family == "lfm2" else {}  # Or padding would be in its state.
    model = reference(save_model(tmp_path / "model", family, **unbiased)).to(device)
    model.set_attn_implementation(attention)
    pair = Pair(model, open_store(disk_size=None))
    assert pair(STORY) == [{}]
    longer, shorter = STORY + prompt(4, 3), STORY[:17] + prompt(3, 2)
    # The shorter leaves the story where a window can be pieced together, but no state was kept.
    spared = 19 if cache_shape(model.config).state else 20
    assert pair(longer, shorter) == [{"host": spared}, {"host": spared - 7}]


@every_mode
def test_another_process_reuses_the_prefix_from_disk(llama, open_store):
    with open_store() as store:
        assert Pair(reference(llama), store)(STORY) == [{}]
    assert Pair(reference(llama), open_store())(STORY) == [{"disk": 20}]


def test_a_loaded_prefix_has_the_bytes_that_were_computed(pair):
    pair(STORY)
    computed = pair.output
    assert pair(STORY) == [{"host": 20}]
    name = cache_argument(pair.model)
    for before, after in zip(computed[name].layers, pair.output[name].layers, strict=True):
        assert torch.equal(before.keys[:, :, :20], after.keys[:, :, :20])
        assert torch.equal(before.values[:, :, :20], after.values[:, :, :20])


def test_an_answer_is_reused_but_for_its_last_token(pair):
    pair(STORY[:10])
    assert pair(pair.output.sequences[0].tolist() + prompt(2, 5)) == [{"host": 12}]


@pytest.mark.parametrize(("length", "hit"), [(1, {}), (4, {"host": 3}), (20, {"host": 19})])
def test_a_prompt_that_hits_in_full_computes_its_last_token(pair, length, hit):
    pair(STORY)
    assert pair(STORY[:length]) == [hit]


def test_rows_are_saved_without_their_padding(pair):
    short = prompt(2, 9)
    assert pair(STORY, short) == [{}, {}]
    assert pair(short) == [{"host": 8}]


def test_a_batch_reuses_only_the_columns_that_every_row_has(pair):
    pair(STORY)
    assert pair(STORY, prompt(2, 9)) == [{"host": len(STORY) - 9}, {}]
    assert pair(STORY, prompt(3, len(STORY))) == [{}, {}]


def test_a_row_that_ends_early_leaves_true_kv(pair):
    pair(STORY)
    end = pair.output.sequences[0, len(STORY) + 1].item()
    pair(STORY, prompt(2, 9), eos_token_id=end, min_new_tokens=0, max_new_tokens=12)
    ended = pair.output.sequences[0]
    assert ended[-1] == PAD
    assert pair(input_ids=ended[None], attention_mask=torch.ones_like(ended)[None]) == [
        {"host": 32}
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"num_beams": 3, "num_return_sequences": 2},
        {"num_beams": 2, "do_sample": True},
        {"num_return_sequences": 3, "do_sample": True},
        {"repetition_penalty": 2.0, "no_repeat_ngram_size": 1},
    ],
    ids=str,
)
def test_beams_and_several_answers(pair, options):
    other = prompt(2, 19)
    assert pair(STORY, other, **options) == [{}, {}]
    answers = [row[row != PAD].tolist() for row in pair.output.sequences]
    assert all(pair(STORY, other, **options))
    for answer in answers:
        assert pair(answer)[0]["host"] >= 16


def test_the_plainest_call_and_a_streamer(pair):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(None)

    ids, streamed = torch.tensor([STORY]), Streamer()
    expected = pair.model.generate(ids, max_new_tokens=2)
    assert torch.equal(pair.generate(ids, max_new_tokens=2), expected)
    config = transformers.GenerationConfig(max_new_tokens=2)
    assert torch.equal(pair.generate(ids, generation_config=config, streamer=streamed), expected)
    assert pair.generate.cached[0].tokens == 20
    assert [part.flatten().tolist() for part in streamed[:-1]] == [
        STORY,
        *expected[0, -2:, None].tolist(),
    ]


def test_a_missing_mask_is_implied_as_transformers_implies_it(pair):
    pair(STORY)
    ids = torch.tensor([[PAD, PAD, *STORY]])
    assert pair(input_ids=ids) == [{"host": 20}]
    assert pair(input_ids=ids, eos_token_id=[2, PAD]) == [{}]


@pytest.mark.parametrize("mode", ["local"])
def test_each_prompt_counts_once_in_the_metrics(model, open_store):
    pair = Pair(model, store := open_store(http="127.0.0.1:0"))
    pair(STORY, num_beams=2)
    assert pair(STORY, STORY[:20]) == [{"host": 20}, {"host": 17}]
    wait_until(lambda: metric(store.sidecar.url, "requests_total") == 3)
    assert metric(store.sidecar.url, "hit_tokens_total") == {"host": 37}
    assert metric(store.sidecar.url, "prompt_tokens_total") == 2 * len(STORY) + 20


def test_another_salt_gets_nothing(pair):
    assert pair(STORY, salt="a") == pair(STORY, salt="b") == pair(STORY) == [{}]
    assert pair(STORY, salt="a") == [{"host": 20}]


def first_keys(model):
    return model.model.layers[0].self_attn.k_proj.weight


CHANGES = {
    "one weight": lambda model: first_keys(model).detach()[3, 4].add_(1),
    "through .data": lambda model: first_keys(model).data.mul_(2),
    "dtype": lambda model: model.double(),
    "rotary frequencies": lambda model: model.model.rotary_emb.inv_freq.mul_(2),
    "config": lambda model: setattr(model.config, "num_hidden_layers", 1),
    "attention": lambda model: model.set_attn_implementation("sdpa"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_changed_in_place_misses(change, llama, model, open_store):
    pair = Pair(model, store := open_store())
    pair(STORY)
    CHANGES[change](model)
    assert pair(STORY) == [{}]
    assert pair(STORY) == Pair(reference(llama), store)(STORY) == [{"host": 20}]


def test_nothing_is_saved_from_a_model_that_changed_during_the_call(model, open_store):
    def meddle(ids, scores):
        first_keys(model).mul_(2)
        return scores

    generate = CachedGenerate(model, store := open_store(), block_tokens=4)
    generate(**padded(STORY), **DEFAULTS, logits_processor=[meddle])
    assert generate.cached == [radixkv.Hit()]
    assert store.stats().host.used_bytes == 0


def test_threads_share_a_model_and_each_sees_its_own_hits(pair):
    pair(STORY)
    together = threading.Barrier(4)

    def call(length):
        output = pair.generate(**padded(STORY[:length]), **DEFAULTS)
        together.wait(30)
        expected = pair.model.generate(**padded(STORY[:length]), **DEFAULTS)
        assert torch.equal(output.sequences, expected.sequences)
        return pair.generate.cached[0].tokens

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(call, [5, 9, 13, 17])) == [4, 8, 12, 16]


def test_inference_mode(llama, open_store):
    with torch.inference_mode():
        pair = Pair(reference(llama).double(), open_store())
        assert pair(STORY) + pair(STORY) == [{}, {"host": 20}]


def mask_with_a_zero_at(column):
    return (torch.arange(len(STORY)) != column).long()[None]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"attention_mask": mask_with_a_zero_at(5)}, "padding on the left"),
        ({"attention_mask": mask_with_a_zero_at(len(STORY) - 1)}, "padding on the left"),
        ({"position_ids": torch.arange(len(STORY))[None] * 2}, "position_ids"),
        ({"inputs_embeds": torch.ones(1, len(STORY), 32)}, "inputs_embeds"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"cache_implementation": "static"}, "cache_implementation"),
        ({"prefill_chunk_size": 8}, "prefill_chunk_size"),
        ({"prompt_lookup_num_tokens": 2}, "assisted_generation"),
        ({"use_cache": False}, "use_cache"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_calls_bypass_the_store_and_say_why_once(model, open_store, options, cause, caplog):
    pair = Pair(model, store := open_store())
    assert pair(STORY, **options) == pair(STORY, **options) == []
    (warning,) = [r.getMessage() for r in caplog.records if r.name.startswith("radixkv")]
    assert cause in warning
    assert store.stats().host.used_bytes == 0
    assert pair(STORY) + pair(STORY) == [{}, {"host": 20}]


def test_a_callers_own_cache_is_the_one_that_is_used(pair):
    pair(STORY)
    own = transformers.DynamicCache()
    pair.generate(**padded(STORY), **DEFAULTS, **{cache_argument(pair.model): own})
    assert (pair.generate.cached, own.get_seq_length()) == ([], len(STORY) + 5)


def test_hooks_training_and_autocast_bypass_while_they_last(pair):
    pair(STORY)
    with pair.model.model.layers[0].mlp.register_forward_hook(lambda *call: call[-1] * 2):
        assert pair(STORY) == []
    with torch.autocast("cpu"):
        assert pair(STORY) == []
    pair.model.train()
    assert pair(STORY) == []
    pair.model.eval()
    assert pair(STORY) == [{"host": 20}]


def test_generating_goes_on_without_a_store(model, open_store, socket_path):
    with radixkv.connect(f"unix:{socket_path}") as absent:
        pair = Pair(model, absent)
        assert pair(STORY) == pair(STORY) == [{}]
    assert pair(STORY) == [{}]
    cramped = Pair(model, open_store(f"{BLOCK_BYTES // 2}B", None))
    assert cramped(STORY) == cramped(STORY) == [{}]


def test_a_damaged_block_ends_the_hit(llama, model, open_store, folder):
    with open_store() as store:
        Pair(model, store)(STORY)
    flip_a_stored_bit(folder, 2 * BLOCK_BYTES + 9)
    assert Pair(model, open_store())(STORY) == [{"disk": 8}]


def test_clearing_by_fingerprint(model, open_store):
    pair = Pair(model, store := open_store())
    pair(STORY)
    assert store.clear(model=pair.generate.fingerprint) == 7
    assert pair(STORY) == [{}]


class Steered(torch.nn.Identity):
    pass


def test_what_cannot_be_exact_is_refused_by_name(llama, model, open_store, tmp_path):
    store = open_store()
    dynamic = {"rope_type": "dynamic", "factor": 2.0}
    with pytest.raises(radixkv.ModelError, match="dynamic"):
        CachedGenerate(reference(save_model(tmp_path / "model", rope_parameters=dynamic)), store)
    with pytest.raises(radixkv.ModelError, match="on meta"):
        CachedGenerate(reference(llama).to("meta"), store)
    with pytest.raises(ValueError, match="LlamaModel"):
        CachedGenerate(model.model, store)
    with pytest.raises(ValueError, match="not str"):
        CachedGenerate("gpt2", store)
    with pytest.raises(ValueError, match="store must"):
        CachedGenerate(model, "unix:kv.sock")
    with pytest.raises(ValueError, match="salt"):
        CachedGenerate(model, store)(**padded(STORY), salt=1)
    model.model.norm = Steered()
    with pytest.raises(radixkv.ModelError, match="Steered"):
        CachedGenerate(model, store)
