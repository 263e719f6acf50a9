"""Triton device functions for the dense level's Huffman code.

Bits fill each 32-bit word from its top. An entry of the encoder's table is a code in the top
bits and its length in the low byte; of the decoder's, `symbol << 8 | length`. Funnel shifts read
only five bits of their count, so entries serve as counts unmasked.
"""

import triton
import triton.language as tl

from bitpress._core import shared
from bitpress._core.access import load_words
from bitpress._core.device import (
    Words,
    funnel_left,
    funnel_right,
    isolate_bit,
    pick_bytes,
    pointer,
    spread_signs,
)
from bitpress.lossless.dense import layout
from bitpress.lossless.dense.symbols import next_row

LANES, LONGEST, ESCAPED, CODE_SPACE = map(
    tl.constexpr, (layout.LANES, layout.LONGEST, layout.ESCAPED, layout.CODE_SPACE)
)
COUNTS_AT, SYMBOLS_AT = tl.constexpr(layout.COUNTS_AT), tl.constexpr(layout.SYMBOLS_AT)
SLOTS = tl.constexpr(1 << layout.LONGEST)
ESCAPE_ENTRY = tl.constexpr(0x80 | layout.ESCAPED)


@triton.jit
def _next_gain(counts: tl.tensor, lengths: tl.tensor) -> tl.tensor:
    """The bits saved for each unit of code space, scaled, by the next shorter length."""
    return tl.where(
        lengths > LONGEST, counts * ((ESCAPED - LONGEST) << (LONGEST - 1)), counts << (lengths - 1)
    )


@triton.jit
def _space(lengths: tl.tensor) -> tl.tensor:
    return tl.full(lengths.shape, SLOTS, tl.int32) >> lengths


@triton.jit
def _lengths_above(counts: tl.tensor, gain: tl.tensor) -> tl.tensor:
    """The lengths after every shortening that gains more than `gain`. LONGEST + 1 is no code."""
    lengths = tl.full(counts.shape, LONGEST + 1, tl.int32)
    for length in tl.static_range(LONGEST + 1, 1, -1):
        lengths -= (_next_gain(counts, tl.full((), length, tl.int32)) > gain).to(tl.int32)
    return lengths


@triton.jit
def choose_lengths(counts: tl.tensor) -> tl.tensor:
    """Shortens codes, best gain first, while they fit. Bisection does most of it at once."""
    counts, symbols = counts.to(tl.int64), tl.arange(0, 256)
    too_low, enough = tl.full((), -1, tl.int64), tl.max(counts) << LONGEST + 2
    while enough - tl.maximum(too_low, 0) > (enough >> 6) + 1:
        gain = (too_low + enough) >> 1
        fits = tl.sum(_space(_lengths_above(counts, gain))) <= CODE_SPACE
        too_low, enough = tl.where(fits, too_low, gain), tl.where(fits, gain, enough)
    lengths = _lengths_above(counts, enough)
    free = -tl.sum(_space(lengths)) + CODE_SPACE
    best = tl.full((), 1, tl.int64)
    while best > 0:
        cost = tl.maximum(_space(lengths), 1)
        offers = (_next_gain(counts, lengths) << 20) | ((255 - symbols) << 12) | cost
        offers = tl.where((counts > 0) & (lengths > 1) & (cost <= free), offers, 0)
        best = tl.max(offers)
        lengths -= ((offers == best) & (best > 0)).to(tl.int32)
        free -= (best & 0xFFF).to(tl.int32)
    return lengths


@triton.jit
def write_code(lengths: tl.tensor, stream: tl.tensor, table: tl.tensor) -> None:
    """Gives the symbols their canonical codes, in the stream's form and in the encoder's table."""
    symbols = tl.arange(0, 256)
    entries = (0xFF00 | symbols).to(tl.uint32) << 16 | ESCAPED
    # No length has more than 255 codes, so one scan counts eight lengths, a byte each.
    mark = tl.full((256,), 1, tl.uint64) << ((lengths - 1) % 8 * 8).to(tl.uint64)
    marks = (tl.where(lengths <= 8, mark, 0), tl.where((lengths > 8) & (lengths <= LONGEST), mark, 0))
    totals = tl.sum(marks[0]), tl.sum(marks[1])
    earlier = tl.cumsum(marks[0], 0) - mark, tl.cumsum(marks[1], 0) - mark
    rank, slot = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    for k in tl.static_range(LONGEST):
        count = (totals[k // 8] >> (k % 8 * 8)).to(tl.int32) & 255
        before = (earlier[k // 8] >> (k % 8 * 8)).to(tl.int32) & 255
        tl.store(pointer(stream + (COUNTS_AT + k), tl.uint8), count.to(tl.uint8))
        tl.store(
            pointer(stream + SYMBOLS_AT + rank + before, tl.uint8), symbols.to(tl.uint8), lengths == k + 1
        )
        code = (slot + (before << (LONGEST - k - 1))).to(tl.uint32)
        entries = tl.where(lengths == k + 1, code << (32 - LONGEST) | (k + 1), entries)
        rank += count
        slot += count << (LONGEST - k - 1)
    tl.store(pointer(table, tl.uint32) + symbols, entries)


@triton.jit
def open_encoder_table(table: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """The entries: on CUDA in shared memory, after 256 lengths, and a barrier must follow."""
    symbols = tl.arange(0, 256)
    entries = tl.load(pointer(table, tl.uint32) + symbols)
    if ARCH > 0:
        pad = shared.allocate(256 + 4 * 256)
        shared.write("st.shared.u8", pad + symbols, entries, symbols >= 0)
        shared.store(pad + 256 + 4 * _across_banks(symbols), entries, symbols >= 0, ARCH)
        entries = pad
    return entries


@triton.jit
def _across_banks(symbols: tl.tensor) -> tl.tensor:
    """Common symbols differ in their high bits, which must not all meet in one bank."""
    return symbols ^ ((symbols >> 3) & 0x1C1C1C1C)


@triton.jit
def word_address(table: tl.tensor, symbols: tl.tensor, BYTE: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """Where the word for one of four symbols lies in a table of 256."""
    if ARCH > 0:
        scale = tl.full(symbols.shape, 4 << (8 * BYTE), tl.uint32)
        address = tl.inline_asm_elementwise(
            "dp4a.u32.u32 $0, $1, $2, $3;", "=r,r,r,r", [symbols, scale, table], tl.int32, True, 1
        )
    else:
        address = table + 4 * ((symbols >> (8 * BYTE)) & 255).to(tl.int32)
    return address


@triton.jit
def _entry(table: tl.tensor, symbols: tl.tensor, BYTE: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    if ARCH > 0:
        entry = shared.load(word_address(table + 256, _across_banks(symbols), BYTE, ARCH), 32)
    else:
        entry = tl.gather(table, ((symbols >> (8 * BYTE)) & 255).to(tl.int32), 0)
    return entry


@triton.jit
def count_bits(table: tl.tensor, symbols: Words, ARCH: tl.constexpr) -> tl.tensor:
    bits = tl.zeros(symbols[0].shape, tl.uint32)
    for k in tl.static_range(4 * len(symbols)):
        if ARCH > 0:  # the table is aligned, so a symbol is its address's low byte
            bits += shared.load(pick_bytes(symbols[k // 4], table, 0x7650 + k % 4, ARCH), 8)
        else:
            bits += _entry(table, symbols[k // 4], k % 4, ARCH) & 255
    return bits.to(tl.int32)


@triton.jit
def write_band(
    table: tl.tensor,
    symbols: Words,
    words: tl.tensor,
    start: tl.tensor,
    inside: tl.tensor,
    ARCH: tl.constexpr,
) -> None:
    """Writes each lane's 64 codes from bit `start` of `words`, whose last word must be zero.

    A lane stores the words that it completes, and then adds its last bits to the next lane's first.
    """
    at, position = words + 4 * (start >> 5), start.to(tl.uint32)
    high, low = tl.zeros(start.shape, tl.uint32), tl.zeros(start.shape, tl.uint32)
    for _ in tl.range(8, loop_unroll_factor=8 if ARCH > 0 else 1):
        for pair in tl.static_range(4):
            before = position
            for k in tl.static_range(2):
                entry = _entry(table, symbols[pair // 2 * 8], pair % 2 * 2 + k, ARCH)
                high, low = funnel_left(high, low, entry, ARCH), funnel_left(low, entry, entry, ARCH)
                position += entry
            full = isolate_bit(position ^ before, 5, ARCH)
            shared.store(at, funnel_right(high, low, position, ARCH), inside & (full != 0), ARCH)
            at += (full >> 3).to(tl.int32)
        symbols = next_row(symbols)
    tl.debug_barrier()
    shared.add(
        at, funnel_right(low, tl.zeros_like(low), position, ARCH), inside & ((position & 31) != 0), ARCH
    )


@triton.jit
def read_code(stream: tl.tensor, ARCH: tl.constexpr) -> Words:
    """The counts of lengths as two int64, and for each lane eight of the listed symbols."""
    counts, lane = pointer(stream + COUNTS_AT, tl.int64), tl.arange(0, LANES)
    both = tl.load(counts), tl.load(counts + 1)
    return both, load_words(stream + SYMBOLS_AT + 8 * lane, lane >= 0, 2, ARCH)


@triton.jit
def open_decoder_table(code: Words, ARCH: tl.constexpr) -> tl.tensor:
    """The entry for each value of the next LONGEST bits. Any bytes describe some table.

    On CUDA it lies in shared memory, and a barrier must follow. Elsewhere it is a tensor.
    """
    table = shared.allocate(2 * SLOTS) if ARCH > 0 else tl.full((SLOTS,), ESCAPE_ENTRY, tl.uint32)
    counts, listed = code
    rank, start = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    for length in tl.static_range(1, LONGEST + 1):
        count = (counts[(length - 1) // 8] >> ((length - 1) % 8 * 8)).to(tl.int32) & 255
        stop = tl.minimum(start + (count << (LONGEST - length)), SLOTS)
        if ARCH > 0:
            _fill_slots(table, listed, rank, start, stop, length)
        else:
            slots = tl.arange(0, SLOTS)
            ranks = (rank + ((slots - start) >> (LONGEST - length))) & 255
            table = tl.where((slots >= start) & (slots < stop), (ranks << 8 | length).to(tl.uint32), table)
        rank, start = rank + count, stop
    if ARCH > 0:
        while start < SLOTS:
            rest = start + tl.arange(0, LANES)
            shared.write(
                "st.shared.u16", table + 2 * rest, tl.full((LANES,), ESCAPE_ENTRY, tl.uint32), rest < SLOTS
            )
            start += LANES
    else:  # from ranks to symbols, in one gather
        table = _listed_symbols(listed, (table >> 8).to(tl.int32)) << 8 | table & 255
    return table


@triton.jit
def _fill_slots(
    table: tl.tensor, listed: Words, rank: tl.tensor, start: tl.tensor, stop: tl.tensor, LENGTH: tl.constexpr
) -> None:
    WIDTH: tl.constexpr = 8 if LONGEST - LENGTH >= 3 else 1  # slots that a lane fills at once
    at = start
    while at < stop:
        slots = at + WIDTH * tl.arange(0, LANES)
        entries = (
            _listed_symbols(listed, (rank + ((slots - start) >> (LONGEST - LENGTH))) & 255) << 8 | LENGTH
        )
        if WIDTH == 8:
            shared.fill_16(table + 2 * slots, entries * 0x10001, slots < stop)
        else:
            shared.write("st.shared.u16", table + 2 * slots, entries, slots < stop)
        at += WIDTH * LANES


@triton.jit
def _listed_symbols(listed: Words, ranks: tl.tensor) -> tl.tensor:
    four = tl.where(ranks & 4 == 0, tl.gather(listed[0], ranks >> 3, 0), tl.gather(listed[1], ranks >> 3, 0))
    return (four >> (ranks % 4 * 8).to(tl.uint32)) & 255


@triton.jit
def _look_up(table: tl.tensor, window: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    slot = (window >> (32 - LONGEST)).to(tl.int32)
    if ARCH > 0:  # a multiply-add, which leaves the busier integer unit alone
        at = tl.inline_asm_elementwise(
            "mad.lo.s32 $0, $1, 2, $2;", "=r,r,r", [slot, table], tl.int32, True, 1
        )
        entry = shared.load(at, 16)
    else:
        entry = tl.gather(table, slot, 0)
    return entry


@triton.jit
def start_reading(
    words: tl.tensor, last: tl.tensor, start: tl.tensor, coded: tl.tensor, ARCH: tl.constexpr
) -> Words:
    """A reader at bit `start`: three words, the address of the third, and the position in the first.

    It never passes address `last`, whatever the bits say.
    """
    wanted, zero = tl.broadcast_to(coded, start.shape), tl.zeros(start.shape, tl.uint32)
    reader: Words = ()
    for k in tl.static_range(3):
        at = tl.minimum(words + 4 * ((start >> 5) + k), last)
        reader += (shared.load_if(at, wanted, zero, ARCH),)
    return reader + (at, start.to(tl.uint32))


@triton.jit
def read_four(table: tl.tensor, reader: Words, last: tl.tensor, ARCH: tl.constexpr) -> Words:
    """Each lane's next four symbols, and the reader after them."""
    current, following, spare, at, position = reader
    entries: Words = ()
    literals: Words = ()
    for _ in tl.static_range(2):
        window = funnel_left(current, following, position, ARCH)
        first = _look_up(table, window, ARCH)
        rest = funnel_left(window, window, first, ARCH)
        second = _look_up(table, rest, ARCH)
        entries += (pick_bytes(first, second, 0x5140, ARCH),)
        literals += (pick_bytes(window, rest, 0x0062, ARCH),)
        used_up = isolate_bit(position ^ (position + first + second), 5, ARCH)
        position += first + second
        current = tl.where(used_up != 0, following, current)
        following = tl.where(used_up != 0, spare, following)
        at = tl.minimum(at + (used_up >> 3).to(tl.int32), last)
        spare = shared.load_if(at, used_up != 0, spare, ARCH)
    escaped = spread_signs(pick_bytes(entries[0], entries[1], 0x5410, ARCH), ARCH)
    four = pick_bytes(entries[0], entries[1], 0x7632, ARCH)
    four ^= (four ^ pick_bytes(literals[0], literals[1], 0x5410, ARCH)) & escaped
    return four, (current, following, spare, at, position)
