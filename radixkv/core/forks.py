"""Guards libraries that start their threads once. A forked child would wait for them forever."""

import os

_first_users: dict[str, int] = {}


def refuse_after_fork(library: str, error: type[OSError] = OSError) -> None:
    """Call before each use of `library`."""
    if _first_users.setdefault(library, os.getpid()) != os.getpid():
        raise error(f"{library} was used before this process was forked: spawn it instead")
