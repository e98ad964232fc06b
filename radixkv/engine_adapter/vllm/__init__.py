"""A KV connector that gives vLLM a sidecar's tiers. Importing this imports vLLM."""

from radixkv.engine_adapter.vllm.connector import RadixKVConnector

__all__ = ["RadixKVConnector"]
