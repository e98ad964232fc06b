#!/usr/bin/env bash
# Build an environment in which SGLang's HiCache runs. Its server does not: that needs the CUDA
# packages, which are left out.
set -euo pipefail
venv=${1:?usage: sglang.sh DIR}

python3 -m venv "$venv"
"$venv/bin/pip" install --quiet torch==2.13.0 transformers==5.19.0 triton pytest pytest-timeout \
  aiohttp blake3 meteorjson msgspec numpy orjson packaging pillow psutil pybase64 pydantic pyzmq \
  requests sentencepiece tqdm
"$venv/bin/pip" install --quiet --no-deps sglang==1.0.1 apache-tvm-ffi==0.1.11
