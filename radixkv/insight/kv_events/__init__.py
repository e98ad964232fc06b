"""Tells cache-aware routers what this machine holds, in the wire format of vLLM."""

from contextlib import AbstractContextManager, closing, nullcontext

from radixkv.core.errors import Error
from radixkv.core.settings import ServerSettings
from radixkv.tiers.driver import Driver


def publishing(settings: ServerSettings, driver: Driver) -> AbstractContextManager[object]:
    """Publishes the driver's events while it is open, if the settings ask for them."""
    if settings.events is None:
        return nullcontext()
    try:
        from radixkv.insight.kv_events.publisher import Publisher
    except ModuleNotFoundError as error:
        raise Error(f"events need {error.name}: install radixkv's `events` extra") from None
    return closing(Publisher(settings, driver.read_journal))
