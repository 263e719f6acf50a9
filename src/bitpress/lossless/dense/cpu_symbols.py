"""The Numba counterpart of symbols.py.

A block's workspace has a sheet for each byte of an item, with a byte for each of the block's
values in row order. The highest sheet holds the symbols. A block's terms are a byte for each column:
its base, and after those its flip of the sign.
"""

import numpy as np

from bitpress._core.host import inlined, part, pointer, stack_bytes
from bitpress.lossless.dense.layout import BAND, COLUMNS, DROP, FLOAT_BANDS, SPREAD

SHEET = FLOAT_BANDS * BAND + 64  # sheets a power of two apart would share cache sets
TERMS = 2 * COLUMNS
_ROW_BYTES = 2 * COLUMNS


@inlined
def peak_shift(bits: int) -> int:
    """From the top 16 bits of a magnitude to eighths of an octave."""
    return 12 - bits


@part
def split_row(values: int, tops: int, sheets: int) -> None:
    """Sends a row of fp32 values' top halves to `tops`, and their other bytes to two sheets."""
    words, halves = pointer(values, np.uint32), pointer(tops, np.uint16)
    lows = pointer(sheets, np.uint8)
    for c in range(COLUMNS):
        word = words[c]
        halves[c], lows[c], lows[SHEET + c] = word >> 16, word, word >> 8


@part
def choose_bases(tops: int, bands: int, level: int, bits: int, adjustments: int) -> int:
    """Returns a block's lowest base, and writes `flip << 4 | base - lowest` for each column."""
    levels, negatives = (
        pointer(stack_bytes(_ROW_BYTES), np.int16),
        pointer(stack_bytes(_ROW_BYTES), np.uint16),
    )
    for c in range(COLUMNS):
        levels[c], negatives[c] = (FLOAT_BANDS - bands) * level, 0
    shift = np.int16(peak_shift(bits) & 7)
    for band in range(bands):
        x = pointer(tops + 2 * BAND * band, np.uint16)
        for c in range(COLUMNS):
            peak, signs = np.int16(0), np.uint16(0)
            for r in range(8):
                peak = max(peak, np.int16(x[r * COLUMNS + c] & 0x7FFF))
                signs = np.uint16(signs + (x[r * COLUMNS + c] >> 15))
            peak = np.int16(peak >> shift)
            levels[c] += peak if peak >= 8 else np.int16(level)
            negatives[c] += signs

    total = strays = 0
    least = levels[0]
    for c in range(COLUMNS):
        total += levels[c]
        least = min(least, levels[c])
    mean = total >> 8
    for c in range(COLUMNS):
        strays += abs(levels[c] - mean)
    rounding = 32 - (level & 7) * 8
    lowest, apart = (mean + rounding) >> 6, strays > SPREAD * COLUMNS
    if apart:
        lowest = max((least + rounding) >> 6, lowest - 7)
    out = pointer(adjustments, np.uint8)
    for c in range(COLUMNS):
        rise = min(max(((levels[c] + rounding) >> 6) - lowest, 0), 15)
        out[c] = rise | (negatives[c] > 4 * bands) << 4 if apart else 0
    return (lowest - DROP) & 255


@part
def column_terms(low: int, adjustments: int, bits: int, terms: int) -> None:
    source, out = pointer(adjustments, np.uint8), pointer(terms, np.uint8)
    for c in range(COLUMNS):
        base, flip = low + (source[c] & 15), (source[c] << 3) & 0x80
        out[c], out[COLUMNS + c] = (base << 2) & 0x7C | flip if bits == 5 else base, flip


@part
def to_symbols(tops: int, terms: int, bits: int, sheets: int) -> None:
    """Turns a row's top 16 bits into the two highest sheets' bytes."""
    x, t, out = pointer(tops, np.uint16), pointer(terms, np.uint8), pointer(sheets, np.uint8)
    if bits == 5:
        for c in range(COLUMNS):
            out[c], out[SHEET + c] = x[c], (x[c] >> 8) - t[c]
        return
    for c in range(COLUMNS):
        out[c], out[SHEET + c] = x[c], x[c] >> 8
    for c in range(COLUMNS):
        below, top, base = out[c], out[SHEET + c], t[c]
        exponent, others = (
            np.uint8(top << 1 | below >> 7),
            np.uint8((top ^ t[COLUMNS + c]) & 0x80 | below & 0x7F),
        )
        swapped = np.uint8(exponent ^ base) if (exponent == 0) | (exponent == base) else exponent
        d = np.uint8(swapped - base)
        out[c], out[SHEET + c] = d & 0xE0 | others & 0x1F, others & 0xE0 | d & 0x1F


@part
def from_symbols(sheets: int, terms: int, item: int, bits: int, values: int) -> None:
    """Turns a row of all sheets, which it overwrites, into floats."""
    x, t = pointer(sheets + (item - 2) * SHEET, np.uint8), pointer(terms, np.uint8)
    if bits == 5:
        for c in range(COLUMNS):
            x[SHEET + c] += t[c]
    else:
        for c in range(COLUMNS):
            below, top, base = x[c], x[SHEET + c], t[c]
            d, others = np.uint8(below & 0xE0 | top & 0x1F), np.uint8(top & 0xE0 | below & 0x1F)
            swapped = np.uint8(d + base)
            exponent = np.uint8(swapped ^ base) if (swapped == 0) | (d == 0) else swapped
            x[c], x[SHEET + c] = (
                exponent << 7 | others & 0x7F,
                (others ^ t[COLUMNS + c]) & 0x80 | exponent >> 1,
            )
    if item == 2:
        halves = pointer(values, np.uint16)
        for c in range(COLUMNS):
            halves[c] = x[c] | x[SHEET + c] << 8
    else:
        words, lows = pointer(values, np.uint32), pointer(sheets, np.uint8)
        for c in range(COLUMNS):
            words[c] = lows[c] | lows[SHEET + c] << 8 | lows[2 * SHEET + c] << 16 | lows[3 * SHEET + c] << 24
