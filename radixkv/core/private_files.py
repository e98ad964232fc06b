"""Makes files and sockets that only their owner can use, since prompts can be read from them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def open_private(path: str | Path, flags: int) -> int:
    """Create it if need be, and never through a link. It can be the `opener` of `open`."""
    return os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, 0o600)


@contextmanager
def private_sockets() -> Iterator[None]:
    """For Unix sockets bound in the body. A chmod afterwards would leave a moment to connect in."""
    umask = os.umask(0o177)
    try:
        yield
    finally:
        os.umask(umask)
