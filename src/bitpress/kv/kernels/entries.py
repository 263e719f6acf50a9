"""Triton device functions that turn a pooled row into a cache entry.

A team of WIDTH / CHANNELS neighbouring lanes holds a row; `column` is a lane's first channel.
"""

import triton
import triton.language as tl

from bitpress._core import kinds
from bitpress._core.access import store
from bitpress._core.device import Words
from bitpress._core.elements import as_bits, as_float, from_float, pack, rounded
from bitpress._core.numbers import load_number, store_values
from bitpress._core.warp import most_among, sum_among
from bitpress.kv import job
from bitpress.kv.kernels.pooling import CHANNELS


@triton.jit
def load_turns(
    table: tl.tensor,
    position: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    WIDTH: tl.constexpr,
    ROPE: tl.constexpr,
    ARCH: tl.constexpr,
) -> Words:
    """The cosine and sine for each of a lane's pairs, and whether that pair turns."""
    row = table + position.to(tl.int64) * (ROPE * 4)
    turns: Words = ()
    for c in tl.static_range(0, CHANNELS, 2):
        pair = (column + (c - WIDTH + ROPE)) >> 1
        cosine = load_number(row, pair, inside & (pair >= 0), kinds.F32, ARCH)
        turns += (
            (cosine, load_number(row + ROPE * 2, pair, inside & (pair >= 0), kinds.F32, ARCH), pair >= 0),
        )
    return turns


@triton.jit
def _partner(x: tl.tensor, APART: tl.constexpr) -> tl.tensor:
    """What lane `lane ^ APART` holds, in or across warps."""
    bits = tl.reshape(x.to(tl.int32, bitcast=True), (x.shape[0] // (2 * APART), 2, APART))
    return as_float(tl.reshape(tl.sum(bits, 1, keep_dims=True) - bits, x.shape))


@triton.jit
def mix(x: Words, column: tl.tensor, WIDTH: tl.constexpr) -> Words:
    a, b, c, d = x[0] + x[1], x[0] - x[1], x[2] + x[3], x[2] - x[3]
    x = (a + c, b + d, a - c, b - d)
    mixed: Words = ()
    for k in tl.static_range(CHANNELS):
        y = x[k]
        for stage in tl.static_range(5 if WIDTH == 128 else 7):
            y = tl.fma(y, tl.where(column & (CHANNELS << stage) == 0, 1.0, -1.0), _partner(y, 1 << stage))
        mixed += (y * WIDTH**-0.5,)
    return mixed


@triton.jit
def transform(
    x: Words,
    gains: Words,
    eps: tl.tensor,
    turns: Words,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    HADAMARD: tl.constexpr,
) -> Words:
    """RMSNorm, RoPE and the Hadamard transform."""
    squares = tl.fma(x[0], x[0], tl.fma(x[1], x[1], tl.fma(x[2], x[2], x[3] * x[3])))
    shrink = tl.rsqrt(sum_among(squares, WIDTH // CHANNELS) * (1.0 / WIDTH) + eps)
    turned: Words = ()
    for c in tl.static_range(0, CHANNELS, 2):
        a, b = x[c] * shrink * gains[c], x[c + 1] * shrink * gains[c + 1]
        cosine, sine, turning = turns[c // 2]
        turned += (
            tl.where(turning, tl.fma(a, cosine, b * sine * -1.0), a),
            tl.where(turning, tl.fma(b, cosine, a * sine), b),
        )
    return mix(turned, column, WIDTH) if HADAMARD else turned


@triton.jit
def _peak(x: Words, GROUP: tl.constexpr) -> tl.tensor:
    """The largest magnitude among GROUP channels, NaN aside."""
    peak = tl.zeros(x[0].shape, tl.int32)
    for c in tl.static_range(CHANNELS):
        peak = tl.maximum(peak, tl.where(x[c] == x[c], x[c].to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0))
    return as_float(most_among(peak, GROUP // CHANNELS))


@triton.jit
def _power_above(x: tl.tensor) -> Words:
    """The E8M0 code of the least power of two that is at least x, and that power's reciprocal."""
    code = (as_bits(x) + 0x7FFFFF) >> 23
    return code, as_float((254 - tl.minimum(code, 254)) << 23)


@triton.jit
def _times(x: Words, factor: tl.tensor) -> Words:
    return x[0] * factor, x[1] * factor, x[2] * factor, x[3] * factor


@triton.jit
def _e4m3_word(x: Words, ARCH: tl.constexpr) -> tl.tensor:
    """A NaN becomes 0x7F, as the hardware's conversion has it."""
    if ARCH >= 89:
        word = pack(x, kinds.E4M3, ARCH)[0]
    else:
        word = tl.zeros(x[0].shape, tl.uint32)
        for c in tl.static_range(CHANNELS):
            word |= tl.where(x[c] == x[c], from_float(x[c], kinds.E4M3), 0x7F) << (8 * c)
    return word


@triton.jit
def quantize(x: Words, LAYOUT: tl.constexpr, ARCH: tl.constexpr) -> Words:
    """A lane's codes in one word, and the bits of their scale. Plain layouts have no use for them."""
    scale = tl.zeros(x[0].shape, tl.uint32)
    codes = scale
    if LAYOUT == job.FP8:
        codes = _e4m3_word(x, ARCH)
    elif LAYOUT == job.FP8_SCALED:
        peak = _peak(x, 128)
        lift = tl.where(peak < 2.0**-64, 2.0**64, 1.0)  # exact, and keeps 448 / peak finite
        factor = tl.where(peak == 0, 1.0, tl.div_rn(448.0, peak * lift))
        codes, scale = _e4m3_word(_times(_times(x, lift), factor), ARCH), as_bits(tl.div_rn(peak, 448.0))
    elif LAYOUT == job.MXFP4:
        scale, factor = _power_above(tl.maximum(_peak(x, 32), 6 * 2.0**-126) * (1.0 / 6))
        for c in tl.static_range(CHANNELS):
            y = x[c] * factor
            codes |= from_float(tl.where(y == y, y, 6.0), kinds.E2M1) << (4 * c)
    elif LAYOUT == job.FLASHMLA:
        x = (
            rounded(x[0], kinds.BF16),
            rounded(x[1], kinds.BF16),
            rounded(x[2], kinds.BF16),
            rounded(x[3], kinds.BF16),
        )
        scale, factor = _power_above(tl.div_rn(tl.maximum(_peak(x, 64), 1e-4), 448.0))
        codes = _e4m3_word(_times(x, factor), ARCH)
    return codes, scale


@triton.jit
def store_data(
    data: tl.tensor,
    x: Words,
    codes: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    LAYOUT: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    if LAYOUT == job.FLASHMLA:
        plain = column < job.FLASHMLA_PLAIN
        store(data + column, codes, inside & plain, 4, ARCH)
        store_values(data + (2 * column - job.FLASHMLA_PLAIN), x, inside & ~plain, kinds.BF16, ARCH)
    elif LAYOUT == job.MXFP4:
        store(data + column // 2, codes, inside, 2, ARCH)
    elif LAYOUT == job.FP8 or LAYOUT == job.FP8_SCALED:
        store(data + column, codes, inside, 4, ARCH)
    else:
        store_values(data + column * (LAYOUT % kinds.WIDTHS // 8), x, inside, LAYOUT, ARCH)


@triton.jit
def store_scales(
    scales: tl.tensor,
    scale: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    LAYOUT: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    if LAYOUT == job.FLASHMLA:  # the eighth byte is padding
        scale = tl.where(column < job.FLASHMLA_PLAIN, scale, 0)
        store(scales + column // 64, scale, inside & (column % 64 == 0), 1, ARCH)
    elif LAYOUT == job.MXFP4:
        store(scales + column // 32, scale, inside & (column % 32 == 0), 1, ARCH)
    elif LAYOUT == job.FP8_SCALED:
        store(scales + column // 32, scale, inside & (column % 128 == 0), 4, ARCH)
