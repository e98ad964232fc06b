#!/usr/bin/env bash
# `vllm serve` with a sidecar beside it. Stop it and run it again: prompts are reused from ./kv.
# Usage: examples/vllm_serve.sh MODEL [VLLM FLAGS]
set -euo pipefail
: "${1:?usage: vllm_serve.sh MODEL [VLLM FLAGS]}"

radixkv sidecar --listen unix:kv.sock --http 127.0.0.1:9400 \
  --host-size 2GiB --disk-path kv --disk-size 4GiB &
sidecar=$!
trap 'kill "$sidecar"; wait' EXIT

vllm serve "$@" --host 127.0.0.1 --enable-prompt-tokens-details --kv-transfer-config '{
  "kv_connector": "RadixKVConnector",
  "kv_connector_module_path": "radixkv.engine_adapter.vllm",
  "kv_role": "kv_both",
  "kv_load_failure_policy": "recompute",
  "kv_connector_extra_config": {"store": "unix:kv.sock"}
}'
