#!/usr/bin/env bash
# Build an environment in which SGLang's cache controller and host pools run without a GPU. Its
# server does not: that needs SGLang's CUDA kernels, which are left out.
set -euo pipefail
venv=${1:?usage: sglang.sh DIR}

python3 -m venv "$venv"
"$venv/bin/pip" install --quiet torch==2.14.1 torchvision==0.29.1 transformers==5.19.0 \
  aiohttp blake3 compressed-tensors==0.18.0 einops fastapi gguf grpcio grpcio-health-checking \
  grpcio-reflection meteorjson msgspec ninja numpy openai==2.8.0 orjson packaging \
  partial_json_parser pillow prometheus-client psutil pybase64 pydantic pyzmq requests scipy \
  sentencepiece setproctitle tqdm uvicorn xxhash pytest pytest-timeout
"$venv/bin/pip" install --quiet --no-deps sglang==1.0.1 apache-tvm-ffi==0.1.11
