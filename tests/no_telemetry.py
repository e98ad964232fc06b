"""Import it before any engine: no usage reports, and nothing beyond loopback."""

import os

for name in [name for name in os.environ if name.startswith("LMCACHE_")]:
    del os.environ[name]  # The caller's shell may name a coordinator.
os.environ.update(
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    LMCACHE_TRACK_USAGE="false",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)
