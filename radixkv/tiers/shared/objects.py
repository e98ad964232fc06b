"""The bytes of an object: a header, an entry for each block, and then the blocks."""

import struct
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from radixkv.core.slots import Bytes
from radixkv.transfer.slot_file import checksum

MAGIC, FORMAT_VERSION = b"RKVS", 1
_HEADER = struct.Struct("<4sHHQ")
_ENTRY = struct.Struct("<32sQQ")
_PLANES = 4
"""Bytes this far apart are compressed together, which sets exponents apart in any float type."""


def encode(digests: Sequence[bytes], blocks: Sequence[Bytes], *, compress: bool) -> bytes:
    payloads = [_compressed(block) if compress else block for block in blocks]
    entries = (
        _ENTRY.pack(digest, checksum(digest, block), len(payload))
        for digest, block, payload in zip(digests, blocks, payloads, strict=True)
    )
    header = _HEADER.pack(MAGIC, FORMAT_VERSION, len(blocks), len(blocks[0]))
    return b"".join((header, *entries, *(payload.data for payload in payloads)))


def decode(data: bytes, digests: Sequence[bytes], block_bytes: int) -> Iterator[Bytes]:
    """Yield the blocks with these digests, for as long as they are there and intact."""
    try:
        magic, version, count, size = _HEADER.unpack_from(data)
        if (magic, version, size) != (MAGIC, FORMAT_VERSION, block_bytes):
            return
        at = _HEADER.size + count * _ENTRY.size
        for index, wanted in enumerate(digests[:count]):
            digest, expected, length = _ENTRY.unpack_from(data, _HEADER.size + index * _ENTRY.size)
            payload = np.frombuffer(data, np.uint8, length, at)
            block = payload if length == size else _expanded(payload, size)
            if digest != wanted or checksum(wanted, block) != expected:
                return
            yield block
            at += length
    except (struct.error, ValueError, OverflowError, OSError):  # Arrow's errors are among these.
        return


def _compressed(block: Bytes) -> Bytes:
    """Or the block itself, if that is no larger."""
    planes = np.ascontiguousarray(block.reshape(-1, _planes(len(block))).T)
    packed = np.frombuffer(b"".join(map(pa.Codec("zstd", 1).compress, planes)), np.uint8)
    return packed if len(packed) < len(block) else block


def _expanded(payload: Bytes, size: int) -> Bytes:
    planes = np.frombuffer(pa.Codec("zstd").decompress(payload, size), np.uint8)
    block = np.empty((size // _planes(size), _planes(size)), np.uint8)
    for column, plane in zip(block.T, planes.reshape(len(block.T), -1), strict=True):
        column[:] = plane
    return block.ravel()


def _planes(size: int) -> int:
    return 1 if size % _PLANES else _PLANES
