"""What the tests of both servers' limits share."""

import socket
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

from tests.processes import PATIENCE_S

MIB = 1 << 20
HEADROOM = 256 * MIB
"""A server's memory is capped at this much more than it started with."""
PROMPT_S = 5


@contextmanager
def promptly(after_s=0):
    start = time.monotonic()
    yield
    assert after_s - 1 < time.monotonic() - start < after_s + PROMPT_S


def open_socket(url):
    address = urlsplit(url)
    return socket.create_connection((address.hostname, address.port), PATIENCE_S)


def assert_unfinished_headers_are_cut_off(url):
    with promptly(after_s=75), open_socket(url) as silent, open_socket(url) as halting:
        halting.sendall(b"GET /health HTTP/1.1\r\n")
        assert silent.recv(1) == halting.recv(1) == b""
