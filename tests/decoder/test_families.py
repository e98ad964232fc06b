"""Every served family gives transformers' own logits, cold and from each tier."""

import pytest
import transformers

import radixkv
from radixkv.decoder.attention import plan, spans
from radixkv.engine_adapter.families import MODEL_TYPES
from tests.engine_adapter.models import (
    DENSE,
    VOCABULARY,
    assert_matches,
    prompt,
    reference,
    save_model,
)

SMOLLM, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
STEPS = [
    pytest.param("cpu", "plain", marks=pytest.mark.long),
    ("cpu", "kernels"),
    pytest.param("cuda", "graphs", marks=pytest.mark.gpu),
]


def check_every_tier(open_store, open_decoder, model, prompts, hit_tokens, tolerance, **settings):
    plain = reference(model)

    def check(decoder, by_tier):
        results = decoder.generate(prompts, max_tokens=7, ignore_eos=True, logprobs=VOCABULARY)
        for tokens, result in zip(prompts, results, strict=True):
            assert_matches(plain, tokens, result, tolerance)
        assert decoder.step_status().problem is None
        assert results[0].cached.by_tier == by_tier

    with open_store("128MiB", "128MiB") as store:
        with open_decoder(store, model, **settings) as decoder:
            check(decoder, {})
            check(decoder, {"device": hit_tokens})
        with open_decoder(store, model, **settings) as decoder:
            check(decoder, {"host": hit_tokens})
    check(open_decoder(open_store("128MiB", "128MiB"), model, **settings), {"disk": hit_tokens})


@pytest.mark.parametrize(("device", "step_kind"), STEPS)
@pytest.mark.parametrize("family", MODEL_TYPES)
def test_tiny_models(open_store, open_decoder, tmp_path, monkeypatch, family, device):
    monkeypatch.setattr(spans, "MIN_SAVED_READS", 1)
    monkeypatch.setattr(plan, "MIN_SPLIT_KEYS", 8)
    # Longer than the window and than a step, and batched so that prefill and decode mix.
    prompts = [prompt(1, 71), prompt(1, 71)[:30] + prompt(2, 45), prompt(3, 1), prompt(4, 9)]
    model = save_model(tmp_path / "model", family)
    check_every_tier(open_store, open_decoder, model, prompts, 68, 2e-4, device=device)


@pytest.mark.long
@pytest.mark.parametrize("step_kind", ["compiled"])
@pytest.mark.parametrize("family", ["gemma4_text", "deepseek_v3", "qwen3_5_text"])
def test_tiny_models_compiled(open_store, open_decoder, tmp_path, monkeypatch, family):
    """Between them they have windows, two kinds of rotary angles, latents, experts and states."""
    test_tiny_models(open_store, open_decoder, tmp_path, monkeypatch, family, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("step_kind", ["compiled"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "olmo3", "qwen3_5_text", "mamba2"])
def test_tiny_models_in_fused_graphs(open_store, open_decoder, tmp_path, monkeypatch, family):
    """They have each kind of norm: before and after a layer, of each head, and gated."""
    test_tiny_models(open_store, open_decoder, tmp_path, monkeypatch, family, "cuda")


@pytest.mark.download
@pytest.mark.parametrize(
    ("name", "device", "step_kind"),
    [
        pytest.param(SMOLLM, "cpu", "kernels", marks=pytest.mark.long),
        pytest.param(SMOLLM, "cpu", "plain", marks=pytest.mark.long),
        pytest.param(GPT2, "cpu", "kernels", marks=pytest.mark.long),
        *(pytest.param(name, "cuda", "graphs", marks=pytest.mark.gpu) for name in (SMOLLM, GPT2)),
    ],
)
def test_real_models(open_store, open_decoder, name, device):
    encode = transformers.AutoTokenizer.from_pretrained(name).encode
    story = "The keeper of the lighthouse counted the ships that passed each night. " * 8
    prompts = [encode(story)[:90], encode(story[:300] + " Then")]
    settings = {"device": device, "device_size": "64MiB", "block_tokens": 16, "step_tokens": 64}
    check_every_tier(open_store, open_decoder, name, prompts, 80, 2e-3, **settings)


def test_latent_attention_caches_its_latents(open_store, open_decoder, tmp_path):
    store = open_store()
    with open_decoder(store, save_model(tmp_path / "model", "deepseek_v3")) as decoder:
        decoder.generate([prompt(1, 40)], max_tokens=1)
    layers, latent, rotary, float_bytes = 2, 12, 8, 4
    assert store.stats().host.used_bytes == 40 * layers * (latent + rotary) * float_bytes


@pytest.mark.parametrize(
    ("family", "device", "step_kind"),
    [
        ("llama", "cpu", "plain"),
        pytest.param("llama", "cuda", "graphs", marks=pytest.mark.gpu),
        pytest.param("mixtral", "cuda", "graphs", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_resumes_exactly(open_store, open_decoder, tmp_path, family, device, dtype):
    store, model, results = open_store(), save_model(tmp_path / "model", family), []
    for _ in range(2):
        with open_decoder(store, model, dtype=dtype, device=device) as decoder:
            results += decoder.generate([prompt(1, 35)], max_tokens=8, logprobs=5)
    assert results[1].cached.by_tier == {"host": 32}
    assert results[0].tokens == results[1].tokens


LONGROPE = {"rope_type": "longrope", "factor": 2.0, "original_max_position_embeddings": 256}
LONGROPE |= {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8}


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("mamba", {}, "recurrent state"),
        ("jamba", {}, "recurrent state"),
        ("falcon_h1", {}, "not on the tested list"),
        ("t5", {}, "encoder-decoder"),
        ("gpt2", {"add_cross_attention": True}, "encoder-decoder"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "on the length"),
        ("llama", DENSE | {"rope_parameters": LONGROPE}, "on the length"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantized"),
        ("bloom", {}, "not on the tested list"),
        ("qwen2_moe", {}, "not on the tested list"),
    ],
)
def test_other_models_are_refused_before_their_weights_load(tmp_path, family, settings, reason):
    transformers.AutoConfig.for_model(family, **settings).save_pretrained(tmp_path)
    with pytest.raises(radixkv.ModelError, match=f"{family} model: .*{reason}"):
        radixkv.Decoder.from_pretrained(tmp_path)
