"""Settings, each defined once for Python arguments, flags, variables and TOML files."""

import re
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from radixkv.core.parsers import (
    one_of,
    parse_duration,
    parse_endpoint,
    parse_path,
    parse_share,
    parse_switch,
    parse_text,
)
from radixkv.core.shared_url import SharedUrl
from radixkv.core.sizes import parse_size

POLICIES = ("lru", "adaptive")

_LOCAL_ENDPOINT = r"ipc://|tcp://(127[.\d]+|\[::1\]):"


def setting(default: Any, parse: Callable[[Any, str], Any], metavar: str, summary: str) -> Any:
    """`parse` is like those of `parsers`."""
    return field(default=default, metadata={"parse": parse, "metavar": metavar, "summary": summary})


@dataclass(frozen=True)
class Settings:
    @classmethod
    def parse(cls, **given: Any) -> Self:
        """Settings that are None keep their defaults."""
        parsers = {each.name: each.metadata["parse"] for each in fields(cls)}
        return cls(**{k: parsers[k](value, k) for k, value in given.items() if value is not None})


@dataclass(frozen=True)
class Rules(Settings):
    """What a store keeps, whatever its sizes."""

    policy: str = setting(
        "adaptive", one_of(*POLICIES), "POLICY", "what to evict: adaptive or lru (adaptive)"
    )
    ttl: float | None = setting(
        None, parse_duration, "TIME", "drop blocks that have not been used for this long"
    )
    salt_quota: float | None = setting(
        None, parse_share, "SHARE", "the share of each tier that one salt may fill, such as 0.25"
    )
    disk_write_budget: int | None = setting(
        None, parse_size, "SIZE", "the most to write to the disk in a day (no limit)"
    )


@dataclass(frozen=True)
class StoreSettings(Rules):
    host_size: int = setting(1 << 30, parse_size, "SIZE", "RAM for the host tier (1GiB)")
    disk_path: Path | None = setting(None, parse_path, "PATH", "a folder for a disk tier")
    disk_size: int | None = setting(
        None, parse_size, "SIZE", "the disk tier's size (the size that it has, or 10GiB)"
    )
    shared: SharedUrl | None = setting(
        None, SharedUrl.parse, "URL", "a tier that machines share: valkey://HOST or s3://BUCKET"
    )
    shared_ttl: float | None = setting(
        None, parse_duration, "TIME", "how long that keeps unused blocks (the ttl, or 1d)"
    )
    shared_compression: bool = setting(False, parse_switch, "", "compress what is written there")

    def __post_init__(self) -> None:
        for name in ("disk_size", "disk_write_budget"):
            if getattr(self, name) and self.disk_path is None:
                raise ValueError(f"{name} needs a disk_path")
        if (self.shared_ttl or self.shared_compression) and self.shared is None:
            raise ValueError("shared_ttl and shared_compression need shared")


@dataclass(frozen=True)
class ServerSettings(StoreSettings):
    """What `radixkv serve` and `radixkv sidecar` have in common."""

    tls_cert: Path | None = setting(None, parse_path, "FILE", "a PEM certificate chain, for TCP")
    tls_key: Path | None = setting(None, parse_path, "FILE", "its PEM private key")
    insecure: bool = setting(False, parse_switch, "", "listen beyond loopback without protection")
    log_format: str = setting("text", one_of("text", "json"), "FORMAT", "text or json (text)")
    request_log: Path | None = setting(
        None, parse_path, "PATH", "a folder for a Parquet log of requests, without tokens or text"
    )
    request_log_size: int = setting(1 << 30, parse_size, "SIZE", "the most that it keeps (1GiB)")
    events: str | None = setting(
        None, parse_endpoint, "ENDPOINT", "publish KV events for routers; they reveal token ids"
    )
    events_replay: str | None = setting(None, parse_endpoint, "ENDPOINT", "replay them here")
    events_topic: str = setting("", parse_text, "TOPIC", "such as kv@POD@MODEL")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("tls_cert and tls_key must be given together")
        if (self.events_replay or self.events_topic) and self.events is None:
            raise ValueError("events_replay and events_topic need events")
        for endpoint in filter(None, (self.events, self.events_replay)):
            if not (self.insecure or re.match(_LOCAL_ENDPOINT, endpoint)):
                raise ValueError(
                    f"{endpoint} would show prompts beyond loopback, so it needs --insecure"
                )

    def read_tls(self) -> tuple[bytes, bytes] | None:
        """The certificate chain and its key, once they are found to match."""
        if self.tls_cert is None or self.tls_key is None:
            return None
        try:
            pair = self.tls_cert.read_bytes(), self.tls_key.read_bytes()
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self.tls_cert, self.tls_key, password="")
        except OSError as error:
            raise ValueError(f"tls_cert and tls_key must be a matching PEM pair: {error}") from None
        return pair
