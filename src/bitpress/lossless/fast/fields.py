"""Triton device functions that decode a lane's 32 values: four columns of a block's eight rows.

`stored` are the lane's words of a record's planes, where bit 8c + r belongs to column c and row r. The
values' fields are eight words, in the order that table lookups give: that of bit b is byte `b // 4 % 4` of
word `b % 4 * 2 + b // 16`.
"""

import triton
import triton.language as tl

from bitpress._core.device import (
    Words,
    invert,
    look_up,
    pick_bytes,
    rotate_left,
    transpose,
    transpose_nibbles,
)
from bitpress.lossless.fast import layout


@triton.jit
def open_entry(entry: tl.tensor) -> Words:
    """From an index entry or its low word: the mode, and the run's bytes."""
    details = entry.to(tl.uint32)
    mode = (details >> layout.MODE_SHIFT) & 3
    return mode, ((details >> layout.LENGTH_SHIFT) & layout.LENGTH_MASK).to(tl.int32)


@triton.jit
def run_offset(entry: tl.tensor) -> tl.tensor:
    return (entry >> layout.OFFSET_SHIFT).to(tl.int64) * 4


@triton.jit
def escaped_plane(stored: Words) -> tl.tensor:
    return stored[0] & stored[1] & stored[2]


@triton.jit
def verbatim_fields(stored: Words, from_run: Words, ARCH: tl.constexpr) -> Words:
    """`from_run` are the lane's words of the planes in the run."""
    rows = transpose(stored[3:] + stored[:3] + from_run, ARCH)
    fields: Words = ()
    for k in tl.static_range(8):
        fields += (pick_bytes(rows[k // 2], rows[k // 2 + 4], 0x7362 if k % 2 else 0x5140, ARCH),)
    return fields


@triton.jit
def _look_up_planes(low: tl.tensor, high: tl.tensor, planes: Words, ARCH: tl.constexpr) -> Words:
    """For each value, the byte of a table of eight that its bits in three planes name."""
    digits = transpose_nibbles(planes + (planes[0] * 0,), ARCH)
    out: Words = ()
    for k in tl.static_range(8):
        out += (look_up(low, high, digits[k // 2] >> (k % 2 * 16), ARCH),)
    return out


@triton.jit
def coded_fields(stored: Words, details: tl.tensor, ARCH: tl.constexpr) -> Words:
    """With zero for escapes. `details` is the low word of the block's index entry."""
    SHIFT: tl.constexpr = len(stored) - 3  # bits of the mantissa in a field
    lows = (details << SHIFT & 255) * 0x01010101 | stored[0] * 0
    tops, others = lows & 0x80808080, lows & 0x7F7F7F7F  # apart, so that no byte carries into the next
    in_window = tl.where(open_entry(details)[0] == layout.WINDOW, 0xFFFFFF, 0xFFFF).to(tl.uint32)
    table = (others + (0x03020100 << SHIFT)) ^ tops, ((others + (0x07060504 << SHIFT)) ^ tops) & in_window
    fields = _look_up_planes(table[0], table[1], stored[:3], ARCH)
    if SHIFT > 0:
        kept = invert(escaped_plane(stored))
        planes = stored[3] & kept, stored[4] & kept, stored[5] & kept
        mantissas = _look_up_planes(lows * 0 + 0x03020100, lows * 0 + 0x07060504, planes, ARCH)
        exponents, fields = fields, ()
        for k in tl.static_range(8):
            fields += (exponents[k] | mantissas[k],)
    return fields


@triton.jit
def merge_row(fields: Words, ROW: tl.constexpr, rests: tl.tensor, lows: Words, ARCH: tl.constexpr) -> Words:
    """A row's four values as words, which inverts `planes.split_row`."""
    a = pick_bytes(rests, fields[ROW % 4 * 2], 0x6140 + ROW // 4 * 0x1010, ARCH)
    b = pick_bytes(rests, fields[ROW % 4 * 2 + 1], 0x6342 + ROW // 4 * 0x1010, ARCH)
    words: Words = ()
    if len(lows) == 2:
        for k in tl.static_range(4):
            word = pick_bytes(lows[k // 2], a if k < 2 else b, 0x7632 if k % 2 else 0x5410, ARCH)
            words += (rotate_left(word, 31),)
    else:
        words = (rotate_left(a, 31), rotate_left(b, 31))
    return words
