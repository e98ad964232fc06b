"""A drop-in for `model.generate` that reuses prefixes across calls and processes."""

from radixkv.engine_adapter.transformers.generate import CachedGenerate

__all__ = ["CachedGenerate"]
