"""Triton device functions that turn values into the bytes that the dense level stores, and back.

A lane owns eight columns of a band's eight rows. It holds one byte of each of these 64 values as
16 words: the left four columns of rows 0 to 7, then the right four. A float's highest byte
becomes its symbol:

    bf16 and fp32   symbol = sign, 2 mantissa bits, d bits 4..0   below it = d bits 7..5, 5 mantissa bits
    fp16            symbol = sign, d, 2 mantissa bits

where d is the exponent less its column's base.
"""

import triton
import triton.language as tl

from bitpress._core.device import Words, invert, pick_bits, pick_bytes, spread_signs
from bitpress.lossless.dense import layout
from bitpress.lossless.dense.bands import sum_bands

LANES, DROP, SPREAD = map(tl.constexpr, (layout.LANES, layout.DROP, layout.SPREAD))
ONES, LOWS, TOPS = tl.constexpr(0x01010101), tl.constexpr(0x7F7F7F7F), tl.constexpr(0x80808080)


@triton.jit
def next_row(words: Words) -> Words:
    """Moves the first row of 16 words to the end, which lets a loop over rows stay a loop."""
    return words[1:8] + words[:1] + words[9:] + words[8:9]


@triton.jit
def regroup(words: Words, SPLIT: tl.constexpr, ARCH: tl.constexpr) -> Words:
    """Four values to one word for each of their bytes, or back."""
    if len(words) == 4:
        a, b = pick_bytes(words[0], words[1], 0x5140, ARCH), pick_bytes(words[2], words[3], 0x5140, ARCH)
        c, d = pick_bytes(words[0], words[1], 0x7362, ARCH), pick_bytes(words[2], words[3], 0x7362, ARCH)
        words = (
            pick_bytes(a, b, 0x5410, ARCH),
            pick_bytes(a, b, 0x7632, ARCH),
            pick_bytes(c, d, 0x5410, ARCH),
            pick_bytes(c, d, 0x7632, ARCH),
        )
    elif len(words) == 2:
        words = (
            pick_bytes(words[0], words[1], 0x6420 if SPLIT else 0x5140, ARCH),
            pick_bytes(words[0], words[1], 0x7531 if SPLIT else 0x7362, ARCH),
        )
    return words


@triton.jit
def _add_bytes(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return ((a & LOWS) + (b & LOWS)) ^ ((a ^ b) & TOPS)


@triton.jit
def _negate_bytes(a: tl.tensor) -> tl.tensor:
    return _add_bytes(invert(a), tl.full(a.shape, ONES, tl.uint32))


@triton.jit
def _either_zero(a: tl.tensor, b: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """All ones in each byte where a or b is zero."""
    return invert(spread_signs((((a & LOWS) + LOWS) | a) & (((b & LOWS) + LOWS) | b), ARCH))


@triton.jit
def column_terms(low: tl.tensor, adjustments: tl.tensor, EXPONENT: tl.constexpr) -> Words:
    """For four columns: their bases, the bases negated, and their flips of the sign."""
    bases, flips = _add_bytes(adjustments & 0x0F0F0F0F, low * ONES), (adjustments << 3) & TOPS
    if EXPONENT == 5:  # in place in the value's highest byte
        bases = ((bases << 2) & 0x7C7C7C7C) | flips
    return bases, _negate_bytes(bases), flips


@triton.jit
def to_symbols(plain: Words, terms: Words, EXPONENT: tl.constexpr, ARCH: tl.constexpr) -> Words:
    """Rewrites the two highest of four floats' regrouped bytes."""
    _, negated, flips = terms
    below, top = plain[len(plain) - 2], plain[len(plain) - 1]
    if EXPONENT == 5:
        top = _add_bytes(top, negated)
    else:
        exponents = pick_bits(below >> 7, top << 1, ONES, ARCH)
        others = pick_bits(top, below, TOPS, ARCH) ^ flips
        d = _add_bytes(exponents, negated)
        # Zero and the base change places, so that zeros never leave the symbols' range.
        d ^= negated & _either_zero(d, exponents, ARCH)
        below, top = pick_bits(others, d, 0x1F1F1F1F, ARCH), pick_bits(d, others, 0x1F1F1F1F, ARCH)
    return plain[: len(plain) - 2] + (below, top)


@triton.jit
def from_symbols(coded: Words, terms: Words, EXPONENT: tl.constexpr, ARCH: tl.constexpr) -> Words:
    bases, _, flips = terms
    below, top = coded[len(coded) - 2], coded[len(coded) - 1]
    if EXPONENT == 5:
        top = _add_bytes(top, bases)
    else:
        d, others = pick_bits(top, below, 0x1F1F1F1F, ARCH), pick_bits(below, top, 0x1F1F1F1F, ARCH)
        exponents = _add_bytes(d, bases)
        exponents ^= bases & _either_zero(d, exponents, ARCH)
        below = pick_bits(exponents << 7, others, TOPS, ARCH)
        top = pick_bits(others ^ flips, exponents >> 1, TOPS, ARCH)
    return coded[: len(coded) - 2] + (below, top)


@triton.jit
def magnitude(row: Words, COLUMN: tl.constexpr) -> tl.tensor:
    """One of a row's eight floats without its sign, in the highest bits of a word."""
    return row[COLUMN] << 1 if len(row) == 8 else row[COLUMN // 2] << (1 if COLUMN % 2 else 17)


@triton.jit
def choose_bases(
    rows: Words,
    quads: Words,
    inside: tl.tensor,
    bands: tl.tensor,
    level: tl.tensor,
    EXPONENT: tl.constexpr,
    ARCH: tl.constexpr,
) -> Words:
    """A block's lowest base, and for the left and right columns bytes of `flip << 4 | base - lowest`."""
    peaks: Words = ()
    for column in tl.static_range(8):
        peak = magnitude(rows[0], column)
        for r in tl.static_range(1, 8):
            peak = tl.maximum(peak, magnitude(rows[r], column))
        peak >>= 29 - EXPONENT
        peaks += (tl.where(inside & (peak >= 8), peak, level.to(tl.uint32)),)
    negatives: Words = ()
    for half in tl.static_range(2):
        count = tl.zeros(inside.shape, tl.uint32)
        for r in tl.static_range(8):
            count += (quads[8 * half + r][len(quads[0]) - 1] >> 7) & ONES
        negatives += (tl.where(inside, count, 0),)
    pairs: Words = ()
    for k in tl.static_range(4):
        pairs += (peaks[2 * k] + (peaks[2 * k + 1] << 16),)
    sums = sum_bands(pairs + negatives, ARCH)
    pairs, negatives = sums[:4], sums[4:]

    levels: Words = ()  # in 64ths of an octave
    total = tl.zeros((LANES,), tl.int32)
    for column in tl.static_range(8):
        levels += (((pairs[column // 2] >> (column % 2 * 16)) & 0xFFFF).to(tl.int32),)
        total += levels[column]
    mean = tl.sum(total) >> 8
    strays, least = tl.zeros((LANES,), tl.int32), levels[0]
    for column in tl.static_range(8):
        strays += tl.abs(levels[column] - mean)
        least = tl.minimum(least, levels[column])

    # Rounding is centred on the tensor's level, so that blocks that are alike get the same base.
    rounding = 32 - (level & 7) * 8
    middle = (mean + rounding) >> 6
    lowest = middle
    left, right = tl.zeros((LANES,), tl.uint32), tl.zeros((LANES,), tl.uint32)
    if tl.sum(strays) > SPREAD * 8 * LANES:
        lowest = tl.maximum((tl.min(least) + rounding) >> 6, middle - 7)
        more_than_half = (127 - 4 * bands).to(tl.uint32) * ONES
        left = ((negatives[0] + more_than_half) & TOPS) >> 3
        right = ((negatives[1] + more_than_half) & TOPS) >> 3
        for k in tl.static_range(8):
            rise = tl.minimum(tl.maximum(((levels[k] + rounding) >> 6) - lowest, 0), 15).to(tl.uint32)
            if k < 4:
                left += rise << (8 * k)
            else:
                right += rise << (8 * k - 32)
    return ((lowest - DROP) & 255).to(tl.uint32), left, right
