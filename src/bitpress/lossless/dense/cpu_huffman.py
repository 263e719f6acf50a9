"""The Numba counterpart of huffman.py.

Stored bits fill each 32-bit word from its top. With the words in reverse order they form one long
little-endian number, in which any bit position can be reached with a single 64-bit access.
"""

from typing import Any

import numpy as np

from bitpress._core.host import (
    inlined,
    load_64,
    part,
    pointer,
    shift_right,
    stack_bytes,
    store_64,
    trailing_zeros,
)
from bitpress.lossless.dense.layout import (
    BAND,
    BYTE_BANDS,
    CODE_SPACE,
    COLUMNS,
    COUNTS_AT,
    ESCAPED,
    LANES,
    LONGEST,
    SYMBOLS_AT,
)

SLOTS = 1 << LONGEST
MOST_SYMBOLS = BYTE_BANDS * BAND
# The decoder's table has 16 bits for each slot: `symbol << 8 | length`.
DECODER_TABLE = 2 * SLOTS
# Room for the reversed words, and below them for a lane that runs past their end.
REVERSED = MOST_SYMBOLS + 2 * MOST_SYMBOLS // LANES + 16
_EMPTIES_WINDOW = 63  # the length that the decoder's table gives for an escape
_BAND_ENTRIES, _WINDOWS = 2 * BAND, 8 * LANES


@inlined
def _next_gain(count: int, length: int) -> int:
    return count * ((ESCAPED - LONGEST) << LONGEST - 1) if length > LONGEST else count << length - 1


@part
def _lengths_above(counts: Any, gain: int, lengths: Any) -> int:
    """Returns the code space that the lengths take."""
    space = 0
    for symbol in range(256):
        length = LONGEST + 1
        for longer in range(LONGEST + 1, 1, -1):
            length -= _next_gain(np.int64(counts[symbol]), longer) > gain
        lengths[symbol] = length
        space += SLOTS >> length
    return space


@part
def build_code(stream: int, workspace: int) -> None:
    """Writes the code for the workspace's histogram to the stream, and the encoder's table over it.

    An entry of that table is `code << 8 | length`.
    """
    counts, lengths = pointer(workspace, np.uint32), pointer(stack_bytes(2048), np.int64)
    too_low, enough = -1, 1 << 34
    while enough - max(too_low, 0) > (enough >> 4) + 1:
        gain = (too_low + enough) >> 1 if too_low > 0 else enough >> 2
        too_low, enough = (
            (too_low, gain) if _lengths_above(counts, gain, lengths) <= CODE_SPACE else (gain, enough)
        )
    free = CODE_SPACE - _lengths_above(counts, enough, lengths)
    while free:
        best = 0
        for symbol in range(256):
            length = lengths[symbol]
            fits = (length > 1) & (SLOTS >> length <= free)
            best = max(best, _next_gain(np.int64(counts[symbol]), length) << 8 | 255 - symbol if fits else 0)
        if best < 256:
            break
        free -= max(SLOTS >> lengths[255 - (best & 255)], 1)
        lengths[255 - (best & 255)] -= 1

    stored, rank, code = pointer(stream, np.uint8), 0, 0
    for symbol in range(256):
        counts[symbol] = (0xFF00 | symbol) << 8 | ESCAPED
    for length in range(1, LONGEST + 1):
        for symbol in range(256):
            if lengths[symbol] == length:
                counts[symbol], stored[SYMBOLS_AT + rank] = code << 8 | length, symbol
                stored[COUNTS_AT + length - 1] += 1
                rank += 1
                code += 1
        code <<= 1


@inlined
def _reverse_words(target: int, source: int, count: int) -> None:
    to, start = pointer(target, np.uint32), pointer(source, np.uint32)
    for i in range(count):
        to[i] = start[count - 1 - i]


@inlined
def _two_codes(entries: Any, symbols: Any, at: int) -> tuple[int, int]:
    first, second = np.int64(entries[symbols[at]]), np.int64(entries[symbols[at + 1]])
    return (first >> 8) << (second & 63) | second >> 8, (first + second) & 255


@part
def write_lanes(table: int, sheet: int, rows: int, reversed_end: int, ends: Any) -> None:
    """Codes all lanes downwards from `reversed_end`, and notes the bit at which each ends.

    The symbols may take twice their own size, and 32 bytes more are overwritten.
    """
    entries, position, recent = pointer(table, np.uint32), 0, 0
    for lane in range(LANES):
        for row in range(rows):
            symbols = pointer(sheet + row * COLUMNS + 8 * lane, np.uint8)
            for at in range(0, 8, 4):
                a, a_length = _two_codes(entries, symbols, at)
                b, b_length = _two_codes(entries, symbols, at + 2)
                if a_length + b_length > 56:  # with a started byte, more than one store holds
                    recent = recent << a_length | a
                    store_64(reversed_end - 8 - (position >> 3), recent << (-(position & 7) - a_length & 63))
                    position += a_length
                else:
                    b, b_length = a << b_length | b, a_length + b_length
                recent = recent << (b_length & 63) | b
                store_64(reversed_end - 8 - (position >> 3), recent << (-(position & 7) - b_length & 63))
                position += b_length
        ends[lane] = position
    for k in range(3):
        store_64(reversed_end - 8 - ((position + 7) >> 3) - 8 * k, 0)


@part
def store_lanes(reversed_end: int, size: int, codes: int) -> None:
    _reverse_words(codes, reversed_end - size, size >> 2)


@part
def open_decoder_table(stream: int, table: int) -> None:
    """Any bytes describe some table."""
    stored, out, rank, start = pointer(stream, np.uint8), pointer(table, np.uint16), 0, 0
    for length in range(1, LONGEST + 1):
        for _ in range(stored[COUNTS_AT + length - 1]):
            stop, symbol = min(start + (SLOTS >> length), SLOTS), stored[SYMBOLS_AT + (rank & 255)]
            for slot in range(start, stop):
                out[slot] = symbol << 8 | length
            rank, start = rank + 1, stop
    for slot in range(start, SLOTS):
        out[slot] = _EMPTIES_WINDOW


@part
def load_lanes(codes: int, size: int, reversed_end: int) -> None:
    _reverse_words(reversed_end - size, codes, size >> 2)


@inlined
def _window(reversed_end: int, position: int) -> int:
    """At least 57 bits from `position`, at the top of an int64."""
    return load_64(reversed_end - 8 - (position >> 3)) << (position & 7)


@inlined
def _read_singly(table: Any, reversed_end: int, position: int, out: int, count: int) -> int:
    """Reads again from the first escape among a group's entries, or from its middle."""
    entries, k = pointer(out, np.uint16), 0
    while k < 4 and entries[k] != _EMPTIES_WINDOW:
        position, k = position + (entries[k] & 63), k + 1
    while k < count:
        window = _window(reversed_end, position)
        entry = np.int64(table[shift_right(window, 64 - LONGEST)])
        entries[k] = window >> 40 if entry == _EMPTIES_WINDOW else entry
        position, k = position + min(entry & 63, ESCAPED), k + 1
    return position


@inlined
def _marked_window(reversed_end: int, position: int) -> int:
    """57 bits and a set one, which counts the shifts. An escape or too many bits push it out."""
    return _window(reversed_end, position) & -128 | 64


@inlined
def _take(table: Any, window: int, out: Any, at: int) -> int:
    entry = table[shift_right(window, 64 - LONGEST)]
    out[at] = entry
    return window << (entry & 63)


@inlined
def _read_entries(table: Any, end: int, positions: int, entries: int, count: int) -> None:
    """Reads `count` symbols to a window. Eight lanes take turns, so that the processor overlaps them."""
    p, windows = pointer(positions, np.int64), pointer(stack_bytes(_WINDOWS), np.int64)
    for group in range(64 // count):
        row = entries + 2 * (group * count // 8 * COLUMNS + group * count % 8)
        for lane in range(LANES):
            windows[lane] = _marked_window(end, p[lane])
        for lane in range(0, LANES, 8):
            out = pointer(row + 16 * lane, np.uint16)
            a, b, c, d = windows[lane], windows[lane + 1], windows[lane + 2], windows[lane + 3]
            e, f, g, h = windows[lane + 4], windows[lane + 5], windows[lane + 6], windows[lane + 7]
            for k in range(count):
                a, b = _take(table, a, out, k), _take(table, b, out, 8 + k)
                c, d = _take(table, c, out, 16 + k), _take(table, d, out, 24 + k)
                e, f = _take(table, e, out, 32 + k), _take(table, f, out, 40 + k)
                g, h = _take(table, g, out, 48 + k), _take(table, h, out, 56 + k)
            windows[lane], windows[lane + 1], windows[lane + 2], windows[lane + 3] = a, b, c, d
            windows[lane + 4], windows[lane + 5], windows[lane + 6], windows[lane + 7] = e, f, g, h
        again = 0
        for lane in range(LANES):
            again |= np.int64(windows[lane] == 0) << lane
            p[lane] += (trailing_zeros(windows[lane]) - 6) * (windows[lane] != 0)
        while again:
            lane = trailing_zeros(again)
            p[lane] = _read_singly(table, end, p[lane], row + 16 * lane, count)
            again &= again - 1


@part
def read_band(table: int, reversed_end: int, positions: int, sheet: int, short_codes: bool) -> None:
    """Decodes eight rows. `short_codes` says that eight codes mostly fit in one window."""
    entries = stack_bytes(_BAND_ENTRIES)
    if short_codes:
        _read_entries(pointer(table, np.uint16), reversed_end, positions, entries, 8)
    else:
        _read_entries(pointer(table, np.uint16), reversed_end, positions, entries, 4)
    found, symbols = pointer(entries, np.uint16), pointer(sheet, np.uint8)
    for i in range(BAND):
        symbols[i] = found[i] >> 8
