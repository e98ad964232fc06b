"""Converts blocks between an engine's floats and 8-bit ones. docs/formats.md has the format.

A code has a sign, 4 exponent bits and 3 mantissa bits. Each group of up to 64 values shares a
scale, a power of two that puts its largest finite value in the top binade. So the conversion is
integer arithmetic on the floats' bits, which NumPy and torch do alike. Their own casts would not
serve: NumPy has none, and torch's on a CPU is several times slower and wakes OpenMP's threads.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch

from radixkv.core.slots import Array

MAX_GROUP_VALUES, MIN_GROUP_VALUES = 64, 32
"""A scale takes one byte, so these add 1.6% and 3.1%."""

HOST_TILE_VALUES = 256 << 10
"""What is converted at once, so that the temporaries stay in the CPU's cache."""
DEVICE_TILE_VALUES = 2 << 20
"""Not measured. It bounds the temporaries on a GPU, wherever torch converts and not Triton."""

MANTISSA_BITS = 3
TOP_EXPONENT = 14
INFINITY, NAN, SIGN = 0x78, 0x7F, 0x80


class _Float(NamedTuple):
    """A dtype of the engine's. Its magnitudes are in the order of their bits."""

    integer: str
    sign_bit: int
    mantissa_bits: int

    @property
    def magnitude_mask(self) -> int:
        return (1 << self.sign_bit) - 1

    @property
    def infinity(self) -> int:
        return self.magnitude_mask >> self.mantissa_bits << self.mantissa_bits

    @property
    def dropped_bits(self) -> int:
        return self.mantissa_bits - MANTISSA_BITS


_FLOATS = {
    torch.bfloat16: _Float("int16", 15, 7),
    torch.float16: _Float("int16", 15, 10),
    torch.float32: _Float("int32", 31, 23),
}
CONVERTIBLE_DTYPES = frozenset(_FLOATS)


class _Tile(NamedTuple):
    """Consecutive groups of one dtype and size, and the bytes of a block that they take."""

    source: _Float
    group_values: int
    exact: slice
    codes: slice
    scales: slice

    def views(self, xp: ModuleType, exact: Array, stored: Array) -> tuple[Array, Array, Array]:
        """The floats' bits, their codes and their scales, each as [block, group, value]."""
        shape = (len(exact), -1, self.group_values)
        return (
            exact[:, self.exact].view(getattr(xp, self.source.integer)).reshape(shape),
            stored[:, self.codes].reshape(shape),
            stored[:, self.scales, None],
        )


class Float8Codec:
    """`exact` and `stored` have a row of bytes for each block: as its pages are, and as float8."""

    def __init__(self, pages: Sequence[torch.Tensor]) -> None:
        """The pages are in the order in which `exact` has them."""
        values = sum(math.prod(page.shape[1:]) for page in pages)
        tile_values = HOST_TILE_VALUES if pages[0].is_cpu else DEVICE_TILE_VALUES
        self._tiles = list(_tiles(pages, values, tile_values))
        self.runs = list(_tiles(pages, values, values))
        """The largest tiles there can be, for a kernel."""
        self.block_bytes = self._tiles[-1].scales.stop
        self.batch_blocks = max(1, tile_values // values)
        """The most blocks that one call should take."""

    def encode(self, exact: Array, stored: Array) -> None:
        xp = _library(exact)
        for tile in self._tiles:
            _encode(xp, tile.source, *tile.views(xp, exact, stored))

    def decode(self, stored: Array, exact: Array) -> None:
        xp = _library(exact)
        for tile in self._tiles:
            _decode(xp, tile.source, *tile.views(xp, exact, stored))


def check_convertible(pages: Sequence[torch.Tensor]) -> None:
    for at, page in enumerate(pages):
        if page.dtype not in CONVERTIBLE_DTYPES:
            raise ValueError(
                f"store_dtype float8 needs bfloat16, float16 or float32, but pages[{at}] is "
                f"{page.dtype}: leave store_dtype out for KV that is already quantized or packed"
            )


def _encode(xp: ModuleType, source: _Float, bits: Array, codes: Array, scales: Array) -> None:
    magnitudes = bits & source.magnitude_mask
    flags = (bits < 0).view(xp.uint8) * SIGN
    largest_finite = source.infinity - (1 << source.dropped_bits)
    if _may_exceed(magnitudes, largest_finite):
        flags |= (magnitudes == source.infinity).view(xp.uint8) * INFINITY
        flags |= (magnitudes > source.infinity).view(xp.uint8) * NAN
        magnitudes *= magnitudes < source.infinity  # So that they have no say in the scale.
        xp.clip(magnitudes, 0, largest_finite, out=magnitudes)

    # Round to nearest, and ties to even. A mantissa that overflows carries into its exponent.
    last_kept_bits = magnitudes >> source.dropped_bits
    last_kept_bits &= 1
    magnitudes += last_kept_bits
    magnitudes += (1 << (source.dropped_bits - 1)) - 1
    magnitudes >>= source.dropped_bits

    largest_exponents = xp.amax(magnitudes, axis=-1, keepdims=True) >> MANTISSA_BITS
    exponents = xp.clip(largest_exponents - TOP_EXPONENT, 0, 255)
    scales[...] = exponents
    magnitudes -= exponents << MANTISSA_BITS
    codes[...] = xp.clip(magnitudes, 0, INFINITY - 1, out=magnitudes)  # Underflows become zero.
    codes |= flags


def _decode(xp: ModuleType, source: _Float, bits: Array, codes: Array, scales: Array) -> None:
    bits[...] = codes.view(xp.int8)  # Widening it copies the sign into the float's sign bit.
    unsigned = bits & (SIGN - 1)
    bits &= ~source.magnitude_mask

    exponents = xp.empty_like(bits[..., :1])
    exponents[...] = scales
    magnitudes = xp.sign(unsigned)  # Zero stays zero at any scale.
    magnitudes *= exponents << MANTISSA_BITS
    magnitudes += unsigned
    magnitudes <<= source.dropped_bits
    if _may_exceed(unsigned, INFINITY - 1):
        magnitudes = xp.where(unsigned < INFINITY, magnitudes, magnitudes | source.infinity)
    bits |= magnitudes


def _may_exceed(values: Array, limit: int) -> bool:
    """On a GPU, waiting for the answer would cost more than the work that it could save."""
    return isinstance(values, torch.Tensor) or bool(values.max() > limit)


def _library(array: Array) -> ModuleType:
    return torch if isinstance(array, torch.Tensor) else np


def _tiles(pages: Sequence[torch.Tensor], values: int, tile_values: int) -> Iterator[_Tile]:
    """A stored block has the codes of all its `values`, and then all the scales."""
    exact, codes, scales = slice(0, 0), slice(0, 0), slice(0, values)
    runs = ((page.dtype, *run) for page in pages for run in _groups(page.shape[1:]))
    for (dtype, size), alike in groupby(runs, key=lambda run: run[:2]):
        groups, step = sum(count for *_, count in alike), -(-tile_values // size)
        for at in range(0, groups, step):
            count = min(step, groups - at)
            exact = _following(exact, count * size * dtype.itemsize)
            codes, scales = _following(codes, count * size), _following(scales, count)
            yield _Tile(_FLOATS[dtype], size, exact, codes, scales)


def _groups(page_shape: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The size and number of a page's groups, and then of the smaller one that may end it.

    Where it can, a group stays within the last dimension, which is one head of one token in most
    layouts. An outlier then costs no other head or token any range.
    """
    row = page_shape[-1] if page_shape else 1
    sizes = range(MAX_GROUP_VALUES, MIN_GROUP_VALUES - 1, -1)
    size = next((each for each in sizes if row % each == 0), MAX_GROUP_VALUES)
    count, rest = divmod(math.prod(page_shape), size)
    yield size, count
    if rest:
        yield rest, 1


def _following(before: slice, length: int) -> slice:
    return slice(before.stop, before.stop + length)
