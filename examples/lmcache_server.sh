#!/usr/bin/env bash
# Run `lmcache server` with a radixkv sidecar as its L2 tier. Ctrl-C stops both, and the next run
# finds what was saved. Usage: examples/lmcache_server.sh FOLDER [more flags for lmcache server]
set -euo pipefail
folder=$(realpath -m "${1:?usage: lmcache_server.sh FOLDER [FLAG...]}")
trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT

# LMCache has a RAM tier of its own, so the sidecar's needs only to buffer the disk.
radixkv sidecar --listen "unix:$folder/kv.sock" --host-size 512MiB \
  --disk-path "$folder" --disk-size "${DISK_SIZE:-10GiB}" &

lmcache server --host 127.0.0.1 --http-host 127.0.0.1 --l1-size-gb 2 --eviction-policy LRU \
  --l2-adapter '{
    "type": "plugin",
    "module_path": "radixkv.engine_adapter.lmcache",
    "class_name": "RadixKVL2Adapter",
    "adapter_params": {"store": "unix:'"$folder"'/kv.sock"}
  }' "${@:2}" &
wait $!
