"""Tiny random models of each family, and transformers' own answers to compare with."""

import copy

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 211
WINDOW = 11

# Large initial weights, so that a mistake in attention moves the logits.
COMMON = {"vocab_size": VOCABULARY, "initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 2}
DENSE = COMMON | {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
}
MIXED_LAYERS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {k: v for k, v in DENSE.items() if k != "head_dim"} | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 8,
    "v_head_dim": 6,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}

FAMILIES = {
    "llama": DENSE | {"rope_parameters": LLAMA3},
    "mistral": DENSE | {"sliding_window": WINDOW},
    "qwen2": DENSE | MIXED_LAYERS | {"use_sliding_window": True, "rope_parameters": YARN},
    "qwen3": DENSE | MIXED_LAYERS | {"use_sliding_window": True},
    "gpt2": COMMON
    | {"n_embd": 32, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True},
    "gemma": DENSE | {"rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    "gemma2": DENSE | MIXED_LAYERS | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 8},
    "gemma3_text": DENSE | MIXED_LAYERS | {"query_pre_attn_scalar": 8},
    "mixtral": DENSE | {"num_local_experts": 4, "sliding_window": WINDOW},
    "qwen3_moe": DENSE
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    | {"use_sliding_window": True, "sliding_window": WINDOW},
    "deepseek_v2": LATENT | {"q_lora_rank": None},
    "deepseek_v3": LATENT | {"q_lora_rank": 16, "rope_parameters": YARN | {"mscale_all_dim": 1.0}},
}


def save_model(folder, family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    settings = copy.deepcopy(FAMILIES[family] | changes)
    config = transformers.AutoConfig.for_model(family, **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def reference(name_or_folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        name_or_folder, dtype=torch.float32, attn_implementation="eager"
    )


def prompt(seed, length):
    return np.random.default_rng(seed).integers(3, VOCABULARY, length).tolist()


def assert_matches(model, tokens, result, tolerance=2e-4):
    """Each step's log-probabilities are those of one plain forward pass, and it chose greedily."""
    with torch.inference_mode():
        everything = torch.tensor([[*tokens, *result.token_ids[:-1]]])
        logits = model(everything, use_cache=False).logits[0, len(tokens) - 1 :]
    for token, expected in zip(result.tokens, logits.log_softmax(-1), strict=True):
        assert expected[token.id] >= expected.max() - tolerance
        if token.top_logprobs:
            found = torch.tensor(list(token.top_logprobs.values()))
            wanted = expected[list(token.top_logprobs)]
            torch.testing.assert_close(found, wanted, atol=tolerance, rtol=0)


TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('system goes first') }}"
    "{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
)


def save_byte_model(folder):
    """A random Llama whose tokens are single bytes, so that it keeps splitting characters."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=TEMPLATE
    ).save_pretrained(folder)
    return save_model(folder, vocab_size=256, max_position_embeddings=16_384)
