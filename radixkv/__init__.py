"""A prefix cache and tiered KV store for LLM inference."""

from importlib import import_module
from typing import TYPE_CHECKING

from radixkv.core.errors import DiskError, Error, ModelError
from radixkv.core.hit import Hit
from radixkv.core.namespace import Identity
from radixkv.tiers.cache import Cache
from radixkv.tiers.index import Index
from radixkv.tiers.store import Store, open

if TYPE_CHECKING:
    from radixkv.engine_adapter.decoder.decoder import Decoder

__all__ = [
    "Cache",
    "Decoder",
    "DiskError",
    "Error",
    "Hit",
    "Identity",
    "Index",
    "ModelError",
    "Store",
    "open",
]


def __getattr__(name: str) -> object:
    if name == "Decoder":  # Imported on first use, since it brings in torch and transformers.
        return import_module("radixkv.engine_adapter.decoder.decoder").Decoder
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
