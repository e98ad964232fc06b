"""The settings of `radixkv sidecar`."""

import re
from dataclasses import dataclass
from typing import Any

from radixkv.core.settings import ServerSettings, setting
from radixkv.sidecar.address import (
    DEFAULT_ADDRESS,
    Address,
    TcpAddress,
    parse_address,
    parse_port,
    parse_tcp_address,
)


def parse_token(token: Any, name: str) -> str:
    if not (isinstance(token, str) and re.fullmatch(r"[!-~]{1,1024}", token.strip())):
        raise ValueError(f"{name} must be up to 1024 printable ASCII characters, without spaces")
    return token.strip()


def _parse_listen(given: Any, name: str) -> tuple[Address, ...]:
    texts = given if isinstance(given, list) and given else [given]
    parts = [part.strip() for text in texts for part in str(text).split(",")]
    return tuple(parse_address(part, name) for part in parts)


@dataclass(frozen=True)
class SidecarSettings(ServerSettings):
    listen: tuple[Address, ...] = setting(
        (), _parse_listen, "ADDRESS", f"unix:PATH or HOST:PORT, or several ({DEFAULT_ADDRESS})"
    )
    flight_port: int = setting(0, parse_port, "PORT", "for blocks sent over TCP (any free port)")
    http: TcpAddress | None = setting(
        None, parse_tcp_address, "HOST:PORT", "serve the dashboard, /metrics and /health here"
    )
    token: str | None = setting(
        None, parse_token, "TOKEN", "a secret that clients must present; flags show in ps"
    )

    @property
    def addresses(self) -> tuple[Address, ...]:
        return self.listen or (parse_address(DEFAULT_ADDRESS, "listen"),)

    def __post_init__(self) -> None:
        super().__post_init__()
        for address in (*self.listen, self.http):
            exposed = isinstance(address, TcpAddress) and not address.is_loopback
            if exposed and not (self.insecure or (self.token and self.tls_cert)):
                raise ValueError(
                    f"{address} is beyond loopback, so it needs a token and TLS "
                    "(--token, --tls-cert, --tls-key), or else --insecure"
                )
