"""What the targets have in common.

Each is a module. Its `check(data)` returns whether the product accepted the bytes, and raises if
the product did wrong. Its `seeds()` are inputs that must be accepted. Where changing bytes
blindly would seldom get past the syntax, `mutate(data, random)` changes a value instead.
"""

import math

BYTE_TARGETS = (
    "disk_records",
    "shared_objects",
    "state_files",
    "traces",
    "sidecar_requests",
    "grpc_frames",
)

INTEGERS = [
    *range(5),
    61,
    129,
    *(2**bits - less for bits in (8, 20, 31, 32, 63, 64) for less in (0, 1)),
]
FLOATS = [
    sign * x for x in (5e-324, 1e-300, 0.5, 3600.0, 1e12, 1e308, math.inf) for sign in (1, -1)
]
FLOATS += [math.nan]


def join(parts):
    return b"".join(bytes([len(part)]) + part for part in parts)


def split(data):
    """The inverse of `join`, which takes any bytes."""
    while data:
        yield data[1 : 1 + data[0]]
        data = data[1 + data[0] :]
