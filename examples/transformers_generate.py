"""Reuse a long prompt in transformers' `generate`. Run it twice: the second run starts from disk.

Usage: python examples/transformers_generate.py [MODEL]
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

import radixkv
from radixkv.engine_adapter.transformers import CachedGenerate

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")

store = radixkv.open("256MiB", disk_path="kv-generate", disk_size="256MiB")
generate = CachedGenerate(model, store)

log = "".join(f"On night {night} the keeper counted {night * 3} ships. " for night in range(1, 21))
for question in ("On night 4 the keeper counted", "On night 17 the keeper counted"):
    inputs = tokenizer(log + question, return_tensors="pt")
    output = generate(**inputs, max_new_tokens=4)
    answer = tokenizer.decode(output[0, inputs.input_ids.shape[1] :])
    print(f"{question}{answer!r}: {generate.cached[0]}")
