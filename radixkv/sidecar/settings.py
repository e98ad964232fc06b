"""The settings of `radixkv sidecar`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from radixkv.core.settings import StoreSettings, parse_path, parse_switch, setting
from radixkv.sidecar.address import (
    DEFAULT_ADDRESS,
    Address,
    TcpAddress,
    parse_address,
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


def _parse_port(port: Any, name: str) -> int:
    if not (re.fullmatch(r"[0-9]{1,5}", str(port)) and int(port) < 2**16):
        raise ValueError(f"{name} must be a port number, not {port!r}")
    return int(port)


def _parse_log_format(text: Any, name: str) -> str:
    if text not in ("text", "json"):
        raise ValueError(f"{name} must be text or json, not {text!r}")
    return str(text)


@dataclass(frozen=True)
class SidecarSettings(StoreSettings):
    listen: tuple[Address, ...] = setting(
        (), _parse_listen, "ADDRESS", f"unix:PATH or HOST:PORT, or several ({DEFAULT_ADDRESS})"
    )
    flight_port: int = setting(0, _parse_port, "PORT", "for blocks sent over TCP (any free port)")
    http: TcpAddress | None = setting(None, parse_tcp_address, "HOST:PORT", "serve /health here")
    token: str | None = setting(
        None, parse_token, "TOKEN", "a secret that clients must present; flags show in ps"
    )
    tls_cert: Path | None = setting(None, parse_path, "FILE", "a PEM certificate chain, for TCP")
    tls_key: Path | None = setting(None, parse_path, "FILE", "its PEM private key")
    insecure: bool = setting(
        False, parse_switch, "", "listen beyond loopback without a token and TLS"
    )
    log_format: str = setting("text", _parse_log_format, "FORMAT", "text (the default) or json")

    @property
    def addresses(self) -> tuple[Address, ...]:
        return self.listen or (parse_address(DEFAULT_ADDRESS, "listen"),)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("tls_cert and tls_key must be given together")
        for address in (*self.listen, self.http):
            exposed = isinstance(address, TcpAddress) and not address.is_loopback
            if exposed and not (self.insecure or (self.token and self.tls_cert)):
                raise ValueError(
                    f"{address} is beyond loopback, so it needs a token and TLS "
                    "(--token, --tls-cert, --tls-key), or else --insecure"
                )
