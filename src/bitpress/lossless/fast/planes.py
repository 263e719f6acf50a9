"""Triton device functions for the fast level's encoder.

A lane owns four columns of a block's eight rows. It holds their fields as eight words, one a row
with a byte a column, or transposed as eight planes, one a bit of the field, where bit 8c + r
belongs to column c and row r. On planes, one instruction works on all 32 values.
"""

import triton
import triton.language as tl

from bitpress._core.device import Words, invert, pick_bytes, popcount, rotate_left
from bitpress.lossless.fast import layout

WINDOW_DROP, MASKS, ZERO_SHARE = map(tl.constexpr, (layout.WINDOW_DROP, layout.MASKS, layout.ZERO_SHARE))


@triton.jit
def split_row(words: Words, ARCH: tl.constexpr) -> Words:
    """Four values, as two or four words, to their fields, their rests and any low halves."""
    a, b = rotate_left(words[0], 1), rotate_left(words[1], 1)
    lows: Words = ()
    if len(words) == 4:
        c, d = rotate_left(words[2], 1), rotate_left(words[3], 1)
        lows = (pick_bytes(a, b, 0x5410, ARCH), pick_bytes(c, d, 0x5410, ARCH))
        a, b = pick_bytes(a, b, 0x7632, ARCH), pick_bytes(c, d, 0x7632, ARCH)
    return pick_bytes(a, b, 0x7531, ARCH), pick_bytes(a, b, 0x6420, ARCH), lows


@triton.jit
def _spread(number: tl.tensor, BIT: tl.constexpr) -> tl.tensor:
    """All ones if bit BIT of `number` is set."""
    return ((number.to(tl.int32) << (31 - BIT)) >> 31).to(tl.uint32)


@triton.jit
def _add(planes: Words, number: tl.tensor, BITS: tl.constexpr) -> Words:
    """Adds a scalar to each value, modulo 2^BITS. Missing high planes count as zero."""
    total: Words = ()
    carry = tl.zeros_like(planes[0])
    for k in tl.static_range(BITS):
        a = planes[k] if k < len(planes) else tl.zeros_like(carry)
        b = _spread(number, k)
        total += (a ^ b ^ carry,)
        carry = (a & b) | (carry & (a | b))
    return total


@triton.jit
def _any(planes: Words, FIRST: tl.constexpr) -> tl.tensor:
    out = planes[FIRST]
    for k in tl.static_range(FIRST + 1, len(planes)):
        out |= planes[k]
    return out


@triton.jit
def pick_window(
    rows: Words, exponents: Words, inside: tl.tensor, count: tl.tensor, ARCH: tl.constexpr
) -> Words:
    """The window's low end, whether zeros get a code (1 or 0), and the plane of zero exponents."""
    BITS: tl.constexpr = len(exponents)
    top = tl.full(inside.shape, MASKS, tl.uint32)
    for k in tl.static_range(4):  # adding MASKS wraps masks round to below zero's exponent
        field = rows[(0x6530 >> (4 * k)) & 15] >> (8 * k + 8 - BITS)
        top = tl.maximum(top, (field + MASKS) & ((1 << BITS) - 1))
    top = tl.where(inside, top - MASKS, 0)
    zeros = tl.where(inside, invert(_any(exponents, 0)), 0)
    totals = tl.sum(tl.join(top + (tl.minimum(top, 1) << 16), popcount(zeros, ARCH)), 0)
    tops, zero_count = tl.split(totals)
    lanes = tl.maximum(tops >> 16, 1)
    zero_code = (zero_count * ZERO_SHARE > count.to(tl.uint32)).to(tl.uint32)
    low = (2 * (tops & 0xFFFF) + lanes) // (2 * lanes) + zero_code + (256 - WINDOW_DROP)
    return low & ((1 << len(exponents)) - 1), zero_code, zeros


@triton.jit
def to_codes(exponents: Words, low: tl.tensor, zero_code: tl.tensor, zeros: tl.tensor) -> Words:
    """The three code planes: exponent - low; 7 outside the window; 6 for zero if it has a code."""
    d = _add(exponents, 256 - low, len(exponents))
    reserved = _spread(zero_code, 0)
    outside = _any(d, 3) | (d[2] & d[1] & (d[0] | reserved))
    zeros &= reserved
    return (d[0] | outside) & invert(zeros), d[1] | outside | zeros, d[2] | outside | zeros
