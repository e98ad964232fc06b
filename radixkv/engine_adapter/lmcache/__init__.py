"""An L2 adapter for `lmcache server`. Importing this imports LMCache."""

from radixkv.engine_adapter.lmcache.adapter import RadixKVL2Adapter

__all__ = ["RadixKVL2Adapter"]
