"""Compute a prompt on one machine, and answer it on another.

python examples/prefill_then_decode.py prefill valkey://HOST:6379
python examples/prefill_then_decode.py decode valkey://HOST:6379

In place of a shared tier's URL, both may be given the HOST:PORT of one sidecar.
"""

import argparse

import radixkv

PROMPT = "The lighthouse keeper counted the ships that passed each night. " * 20 + "Then"

parser = argparse.ArgumentParser()
parser.add_argument("role", choices=["prefill", "decode"])
parser.add_argument("where")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
arguments = parser.parse_args()

if "://" in arguments.where:
    store = radixkv.open("256MiB", shared=arguments.where)
else:
    store = radixkv.connect(arguments.where)

with store, radixkv.Decoder.from_pretrained(arguments.model, store, "256MiB") as decoder:
    if arguments.role == "prefill":
        decoder.generate([PROMPT], max_tokens=1)
        store.flush()  # Once this returns, the other machine can find it.
    else:
        (result,) = decoder.generate([PROMPT], max_tokens=16)
        print(result.text, result.cached)
