#!/usr/bin/env bash
# Build an environment with PEFT and the oldest transformers that radixkv supports. `make test`
# covers the newest.
set -euo pipefail
venv=${1:?usage: transformers.sh DIR}

python3 -m venv "$venv"
"$venv/bin/pip" install --quiet torch==2.13.0 transformers==5.19.0 peft pytest pytest-timeout
