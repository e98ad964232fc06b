"""Checkpoints load as they are published: wrapped, quantized, or with an older config."""

import json
import logging
import math

import pytest
import torch
import transformers

import radixkv
from radixkv.config.sizes import format_size
from radixkv.decoder import quantization
from radixkv.decoder.attention.interface import ATTENTION_NAME
from radixkv.decoder.checkpoint import load_checkpoint, load_config
from radixkv.decoder.wrappers import WRAPPERS
from radixkv.engine_adapter.cache_shape import cache_shape
from radixkv.engine_adapter.fingerprint import describe_config, fingerprint
from radixkv.engine_adapter.transformers.model import check_model
from tests.decoder.published import (
    QUANTIZERS,
    WRAPPED,
    edit_config,
    edit_weights,
    quantize,
    save_wrapper,
    wrapper_config,
    wrapper_reference,
)
from tests.engine_adapter.models import VOCABULARY, assert_matches, prompt, reference, save_model

IS_OLD = not hasattr(quantization.CompressedTensorsHfQuantizer, "get_load_operations")
needs_newer = pytest.mark.skipif(IS_OLD, reason="needs a newer transformers")


def load(folder, dtype="auto"):
    return load_checkpoint(str(folder), dtype, "cpu")


@torch.inference_mode()
def assert_same_logits(model, expected):
    assert model.config._attn_implementation == ATTENTION_NAME
    model.set_attn_implementation("eager")
    tokens = torch.tensor([prompt(1, 30)])
    found, wanted = (each(tokens, use_cache=False).logits for each in (model, expected))
    torch.testing.assert_close(found, wanted)


def without(suffix):
    return lambda weights: {k: v for k, v in weights.items() if not k.endswith(suffix)}


def save_plain(folder, family):
    if family in WRAPPERS:
        return save_wrapper(folder, family)
    # mxfp4 takes 32 inputs at a time.
    return save_model(folder, family, intermediate_size=64)


@pytest.fixture
def transformers_log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    return caplog


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapper_gives_its_text_model(tmp_path, transformers_log, wrapper):
    if IS_OLD and wrapper == "llava_next":
        pytest.skip("this transformers forgets to scale Granite's logits")
    model = load(save_wrapper(tmp_path, wrapper)).model
    assert "LOAD REPORT" not in transformers_log.text
    assert model.config.model_type == WRAPPED[wrapper][0]
    assert type(model).__name__.endswith("ForCausalLM")
    assert_same_logits(model, wrapper_reference(tmp_path))


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("is_claimed", [False, True])
def test_the_head_is_tied_as_the_wrapper_ties_it(tmp_path, is_tied, is_claimed):
    save_wrapper(tmp_path, "mistral3", tie_word_embeddings=is_tied)
    edit_config(tmp_path, tie_word_embeddings=is_claimed)
    if is_tied and not is_claimed:
        with pytest.raises(radixkv.ModelError, match=r"lacks 1 .* lm_head\.weight"):
            load(tmp_path)
        return
    model = load(tmp_path).model
    assert model.config.tie_word_embeddings == is_tied
    assert_same_logits(model, wrapper_reference(tmp_path))


def test_the_wrapper_says_what_ends_an_answer(tmp_path):
    save_wrapper(tmp_path, "gemma3")
    transformers.GenerationConfig(eos_token_id=[5, 6]).save_pretrained(tmp_path)
    assert load(tmp_path).eos_token_ids == {5, 6}
    (tmp_path / "generation_config.json").unlink()
    assert load(tmp_path).eos_token_ids == {2}
    edit_config(tmp_path, eos_token_id=[2, 106])
    assert load(tmp_path).eos_token_ids == {2, 106}


def test_only_the_text_weights_are_needed_and_hashed(tmp_path):
    whole = load(save_wrapper(tmp_path, "llava")).fingerprint
    edit_weights(tmp_path, lambda weights: {k: v for k, v in weights.items() if "vision" not in k})
    assert load(tmp_path).fingerprint == whole
    edit_weights(tmp_path, without("model.norm.weight"))
    with pytest.raises(radixkv.ModelError, match=r"lacks 1 .* model\.norm\.weight"):
        load(tmp_path)


def test_a_plain_checkpoint_keeps_the_fingerprint_that_stored_caches_have(tmp_path):
    folder = save_model(tmp_path)
    assert load(folder).fingerprint == fingerprint(reference(folder), None, 0)


def test_a_model_loads_the_same_in_a_callers_inference_mode(tmp_path):
    with torch.inference_mode():
        inside = load(save_model(tmp_path / "one", "deepseek_v2"))
    assert inside.fingerprint == load(save_model(tmp_path / "two", "deepseek_v2")).fingerprint


def test_qwen_is_published_with_fused_experts_and_a_draft_layer(tmp_path):
    expected = wrapper_reference(save_wrapper(tmp_path, "qwen3_5_moe"))
    draft = {"mtp.layers.0.self_attn.q_proj.weight": torch.ones(2, 2)}
    edit_weights(
        tmp_path, lambda _: {k: v.clone() for k, v in expected.state_dict().items()} | draft
    )
    assert_same_logits(load(tmp_path).model, expected)


@pytest.mark.parametrize(
    ("wrapper", "settings", "reason"),
    [
        ("gemma3", {"text": {"final_logit_softcapping": 30.0}}, "final_logit_softcapping"),
        ("llava", {"family": "granite"}, "logits_scaling"),
        ("gemma4", {"text": {"use_bidirectional_attention": "all"}}, "bidirectional"),
        ("mistral3", {"text": {"model_type": "ministral3"}}, "ministral3 .* tested list"),
        ("gemma3", {"quantization_config": {"quant_method": "awq"}}, "gemma3 .* with awq"),
        ("llava", {"text": {"quantization_config": {"quant_method": "gptq"}}}, "with gptq"),
    ],
)
def test_a_wrapper_is_refused_for_its_text_model(tmp_path, wrapper, settings, reason):
    wrapper_config(wrapper, **settings).save_pretrained(tmp_path)
    with pytest.raises(radixkv.ModelError, match=f"cannot serve .*{reason}"):
        load(tmp_path)


@pytest.mark.parametrize("wrapper", ["paligemma", "qwen2_5_vl", "gemma3n"])
def test_other_wrappers_are_refused_by_name(tmp_path, wrapper):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": wrapper}))
    with pytest.raises(radixkv.ModelError, match=f"{wrapper} model: .* list of wrappers"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("method", "family"),
    [
        ("mxfp4", "gpt_oss"),
        ("fp8", "qwen3"),
        ("fp8", "deepseek_v3"),
        ("fp8", "qwen3_next"),
        ("fp8", "nemotron_h"),
        ("fp8", "qwen3_5_moe"),
        ("fp8 by tensor", "mistral3"),
        pytest.param("compressed fp8", "glm4_moe", marks=needs_newer),
        pytest.param("compressed int8", "gemma3", marks=needs_newer),
        pytest.param("compressed int4", "qwen3_5_moe", marks=needs_newer),
    ],
)
def test_quantized_weights_load_as_plain_ones(tmp_path, caplog, method, family):
    plain = save_plain(tmp_path / "plain", family)
    folder = quantize(plain, tmp_path / "quantized", method)
    model = load(folder).model
    check_model(model)
    linears = {type(each) for each in model.modules() if isinstance(each, torch.nn.Linear)}
    assert linears == {torch.nn.Linear}
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    size = format_size(sum(weight.nbytes for weight in model.parameters()))
    name = QUANTIZERS[method][0]["quant_method"]
    assert [record.message for record in caplog.records if "radixkv" in record.name] == [
        f"dequantizing {folder} from {name} to float32, in which its weights take {size}"
    ]
    assert_same_logits(model, (wrapper_reference if family in WRAPPERS else reference)(plain))


@pytest.mark.parametrize(("method", "family"), [("mxfp4", "gpt_oss"), ("fp8", "deepseek_v3")])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_quantized_weights_take_the_requested_dtype(tmp_path, method, family, dtype):
    plain = save_plain(tmp_path / "plain", family)
    found = load(quantize(plain, tmp_path / "quantized", method), dtype).model.state_dict()
    torch.testing.assert_close(found, load(plain, dtype).model.state_dict())


@pytest.mark.parametrize(
    ("method", "family", "scale"),
    [
        ("fp8", "llama", "0.mlp.up_proj.weight_scale_inv"),
        ("fp8", "qwen3_moe", "0.mlp.experts.1.up_proj.weight_scale_inv"),
        ("mxfp4", "gpt_oss", "0.mlp.experts.down_proj_scales"),
        pytest.param("compressed int8", "llama", "0.mlp.up_proj.weight_scale", marks=needs_newer),
    ],
)
def test_a_missing_scale_is_an_error(tmp_path, method, family, scale):
    folder = quantize(save_plain(tmp_path / "plain", family), tmp_path / "quantized", method)
    edit_weights(folder, without(scale))
    with pytest.raises(radixkv.ModelError, match=r"such as the scale of|conversion of the weights"):
        load(folder)


def test_quantization_that_the_config_does_not_mention_is_refused(tmp_path):
    """As by TensorRT Model Optimizer, which can describe it in a file of its own."""
    folder = quantize(save_model(tmp_path / "plain"), tmp_path / "quantized", "compressed fp8")
    edit_config(folder, drop=["quantization_config"])
    with pytest.raises(radixkv.ModelError, match=r"is quantized .* it has .*weight_scale"):
        load(folder)


INT8 = QUANTIZERS["compressed int8"][0]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"quant_method": "gptq"}, "gptq"),
        ({"quant_method": "modelopt"}, "modelopt"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"group_size": 64, "bits": 4}, "a method that its config does not name"),
        (INT8 | {"format": "nvfp4-pack-quantized"}, "nvfp4-pack-quantized format"),
        (INT8 | {"transform_config": {"config_groups": {}}}, "transforms"),
        (INT8 | {"config_groups": {"a": {}, "b": {}}}, "one scheme"),
        (INT8, "mixture of experts"),
        pytest.param(QUANTIZERS["compressed fp8"][0], "pip install compressed-", marks=needs_newer),
    ],
)
def test_other_quantization_is_refused_by_name(tmp_path, monkeypatch, settings, reason):
    monkeypatch.setattr(quantization, "is_compressed_tensors_available", lambda: False)
    config = {"model_type": "mixtral", "num_hidden_layers": 1, "quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(radixkv.ModelError, match=f"mixtral model: it is quantized .*{reason}"):
        load(tmp_path)


def test_a_loaded_model_that_is_still_quantized_is_refused(tmp_path):
    model = reference(save_model(tmp_path))
    model.config.quantization_config = transformers.FineGrainedFP8Config()
    with pytest.raises(radixkv.ModelError, match="quantized"):
        check_model(model)


NO_LIMIT = {"time_step_limit": [0.0, math.inf]}
REMOTE_CODE = {"auto_map": {"AutoConfig": "configuration_nemotron_h.NemotronHConfig"}}


@pytest.mark.parametrize(
    ("family", "settings", "full", "window", "state"),
    [
        ("nemotron_h", {"hybrid_override_pattern": "M-*E"} | NO_LIMIT | REMOTE_CODE, 1, 0, 1),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention", "mamba", "mamba"]}, 1, 0, 3),
        ("qwen3_next", {"full_attention_interval": 2, "rope_scaling": None}, 2, 0, 2),
        ("lfm2", {"full_attn_idxs": [2]}, 1, 0, 3),
        ("mamba2", NO_LIMIT, 0, 0, 4),
        ("gemma3_text", {"sliding_window_pattern": 4, "rope_local_base_freq": 10_000}, 1, 3, 0),
    ],
)
def test_configs_that_older_libraries_saved(tmp_path, family, settings, full, window, state):
    saved = {"model_type": family, "num_hidden_layers": 4, "torch_dtype": "bfloat16"} | settings
    (tmp_path / "config.json").write_text(json.dumps(saved))
    config = load_config(str(tmp_path))
    layers = [len(group.layers) if group else 0 for group in cache_shape(config)]
    assert layers == [full, window, state]
    # The compile job gets its config in this way.
    described = describe_config(config)
    assert describe_config(type(config).from_dict(json.loads(described))) == described


@pytest.mark.parametrize(
    ("method", "family"), [("mxfp4", "gpt_oss"), ("fp8", "gemma4"), ("fp8", "qwen3_5_moe")]
)
def test_the_decoder_serves_them(open_store, open_decoder, tmp_path, method, family):
    plain = save_plain(tmp_path / "plain", family)
    folder, store = quantize(plain, tmp_path / "quantized", method), open_store()
    expected = (wrapper_reference if family in WRAPPERS else reference)(plain)
    for is_cached in (False, True):
        with open_decoder(store, folder) as decoder:
            [result] = decoder.generate(
                [prompt(1, 35)], max_tokens=4, ignore_eos=True, logprobs=VOCABULARY
            )
        assert_matches(expected, prompt(1, 35), result)
        assert ("host" in result.cached.by_tier) == is_cached
