"""The conversions of `float8.py` in Triton, which give the same bytes.

As torch's operators, each is some 30 launches for every few megabytes, and needs temporaries.
"""

import torch
import triton
import triton.language as tl

from radixkv.transfer import float8

GROUPS = 32
"""How many one program converts."""

_LANES = tl.constexpr(float8.MAX_GROUP_VALUES)
_MANTISSA_BITS, _TOP_EXPONENT = map(tl.constexpr, (float8.MANTISSA_BITS, float8.TOP_EXPONENT))
_INFINITY, _NAN, _SIGN = map(tl.constexpr, (float8.INFINITY, float8.NAN, float8.SIGN))


class Float8Kernel:
    """Stands in for a codec. It has no temporaries, so it takes any number of blocks at once."""

    def __init__(self, codec: float8.Float8Codec) -> None:
        self._runs = codec.runs

    def encode(self, exact: torch.Tensor, stored: torch.Tensor) -> None:
        self._launch(exact, stored, encodes=True)

    def decode(self, stored: torch.Tensor, exact: torch.Tensor) -> None:
        self._launch(exact, stored, encodes=False)

    def _launch(self, exact: torch.Tensor, stored: torch.Tensor, encodes: bool) -> None:
        for run in self._runs:
            source, groups = run.source, run.scales.stop - run.scales.start
            bits = exact.view(getattr(torch, source.integer))
            convert_groups[(len(exact) * triton.cdiv(groups, GROUPS),)](
                *(bits, bits.stride(0), run.exact.start // bits.itemsize),
                *(stored, stored.stride(0), run.codes.start, run.scales.start, groups),
                GROUP_VALUES=run.group_values,
                SIGN_BIT=source.sign_bit,
                DROPPED_BITS=source.dropped_bits,
                FLOAT_INFINITY=source.infinity,
                GROUPS=GROUPS,
                ENCODES=encodes,
            )


@triton.jit  # type: ignore[untyped-decorator]
def convert_groups(
    exact: tl.tensor,
    exact_stride: tl.tensor,
    bits_start: tl.tensor,
    stored: tl.tensor,
    stored_stride: tl.tensor,
    codes_start: tl.tensor,
    scales_start: tl.tensor,
    groups: tl.tensor,
    GROUP_VALUES: tl.constexpr,
    SIGN_BIT: tl.constexpr,
    DROPPED_BITS: tl.constexpr,
    FLOAT_INFINITY: tl.constexpr,
    GROUPS: tl.constexpr,
    ENCODES: tl.constexpr,
) -> None:
    """Convert `GROUPS` groups of one block, a row for each."""
    tiles = (groups + GROUPS - 1) // GROUPS
    block = (tl.program_id(0) // tiles).to(tl.int64)
    group = tl.program_id(0) % tiles * GROUPS + tl.arange(0, GROUPS)[:, None]
    lane = tl.arange(0, _LANES)[None, :]
    value, is_group = group * GROUP_VALUES + lane, group < groups
    is_value = is_group & (lane < GROUP_VALUES)
    bits_at = exact + block * exact_stride + bits_start + value
    codes_at = stored + block * stored_stride + codes_start + value
    scales_at = stored + block * stored_stride + scales_start + group

    if ENCODES:
        bits = tl.load(bits_at, is_value, other=0).to(tl.int32)
        magnitudes = bits & ((1 << SIGN_BIT) - 1)
        flags = tl.where(bits < 0, _SIGN, 0) | tl.where(magnitudes > FLOAT_INFINITY, _NAN, 0)
        flags |= tl.where(magnitudes == FLOAT_INFINITY, _INFINITY, 0)
        magnitudes = tl.where(magnitudes < FLOAT_INFINITY, magnitudes, 0)
        magnitudes = tl.minimum(magnitudes, FLOAT_INFINITY - (1 << DROPPED_BITS))
        magnitudes += (magnitudes >> DROPPED_BITS & 1) + ((1 << (DROPPED_BITS - 1)) - 1)
        magnitudes >>= DROPPED_BITS
        scales = tl.maximum((tl.max(magnitudes, 1)[:, None] >> _MANTISSA_BITS) - _TOP_EXPONENT, 0)
        codes = tl.maximum(magnitudes - (scales << _MANTISSA_BITS), 0) | flags
        tl.store(scales_at, scales.to(tl.uint8), is_group)
        tl.store(codes_at, codes.to(tl.uint8), is_value)
    else:
        codes = tl.load(codes_at, is_value, other=0).to(tl.int32)
        scales = tl.load(scales_at, is_group, other=0).to(tl.int32)
        unsigned = codes & (_SIGN - 1)
        bits = tl.where(unsigned > 0, unsigned + (scales << _MANTISSA_BITS), 0) << DROPPED_BITS
        bits |= tl.where(unsigned < _INFINITY, 0, FLOAT_INFINITY) | (codes // _SIGN << SIGN_BIT)
        tl.store(bits_at, bits.to(exact.dtype.element_ty), is_value)
