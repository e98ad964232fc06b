#!/usr/bin/env bash
# Build an environment with LMCache as its users install it, on a torch that needs no GPU.
set -euo pipefail
venv=${1:?usage: lmcache.sh DIR}

python3 -m venv "$venv"
"$venv/bin/pip" install --quiet torch==2.13.0
"$venv/bin/pip" install --quiet lmcache==0.5.7.post1 pytest pytest-timeout
