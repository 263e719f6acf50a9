"""The dense level's Numba kernels, in the steps of encoder.py and decoder.py."""

import numpy as np

from bitpress._core.host import (
    Row,
    add_32,
    copy,
    fetch_add,
    fill,
    inlined,
    kernel,
    move_items,
    part,
    pointer,
    popcount,
    stack_bytes,
    transpose,
)
from bitpress.lossless.dense import cpu_huffman as huffman
from bitpress.lossless.dense.cpu_huffman import DECODER_TABLE, MOST_SYMBOLS, REVERSED
from bitpress.lossless.dense.cpu_symbols import (
    SHEET,
    TERMS,
    choose_bases,
    column_terms,
    from_symbols,
    peak_shift,
    split_row,
    to_symbols,
)
from bitpress.lossless.dense.layout import (
    BAND,
    BYTE_BANDS,
    BYTE_CODE_BYTES,
    COLUMN_PLANES,
    COLUMNS,
    ENTRY,
    FIELDS,
    FLOAT_BANDS,
    FLOAT_CODE_BYTES,
    FOLD,
    FOLD_AT,
    GOLDEN,
    INDEX_AT,
    LANES,
    LEVEL_AT,
    MAX_FOLD,
    REMAINDER_AT,
)
from bitpress.lossless.stream import COUNT, FIXED, HEAD, ROOM, RUNS, STREAM, TAG, VALUES, WORKSPACE

GRAIN = 8  # the fewest programs that repay waking another thread

_SHEETS, _TOPS, _ROW_BYTES, _POSITIONS = 4 * SHEET, 2 * SHEET, 4 * COLUMNS, 8 * LANES
_BAND_BYTES = 4 * BAND
_STARTS, _WRITTEN = _POSITIONS + 8, 2 * MOST_SYMBOLS + 64


@inlined
def _most_bands(item: int) -> int:
    return BYTE_BANDS if item == 1 else FLOAT_BANDS


@inlined
def _most_code_bytes(item: int) -> int:
    return BYTE_CODE_BYTES if item == 1 else FLOAT_CODE_BYTES


@inlined
def _blocks(job: Row, item: int) -> int:
    return (job[COUNT] // BAND + _most_bands(item) - 1) // _most_bands(item)


@inlined
def _bands(job: Row, block: int, item: int) -> int:
    return min(job[COUNT] // BAND - block * _most_bands(item), _most_bands(item))


@inlined
def _locate(job: Row, block: int, fold: int, item: int) -> tuple[int, int]:
    """A block's first item, and the items from one of its rows to the next."""
    turn = block % fold
    if (block - turn + fold) * _most_bands(item) <= job[COUNT] // BAND:
        return (block - turn) * _most_bands(item) * BAND + turn * COLUMNS, fold * COLUMNS
    return block * _most_bands(item) * BAND, COLUMNS


@inlined
def _in_place(job: Row, item: int) -> bool:
    return len(job) == FIELDS + 1 and job[FIELDS] == 1 and job[VALUES] % item == 0


@part
def _move_remainder(job: Row, item: int, encode: bool) -> None:
    left = job[COUNT] % BAND
    move_items(
        job[VALUES], job[FIELDS:], item, job[COUNT] - left, left, job[STREAM] + job[REMAINDER_AT], encode
    )


@part
def _start(job: Row, item: int, bits: int) -> None:
    fill(job[STREAM] + job[FIXED] - 16, 0, 16)
    head, eights = pointer(job[STREAM], np.int64), job[COUNT] // BAND * (BAND // 8)
    head[0], head[1] = job[FIXED], job[TAG]
    if not eights:
        return
    eight, total, samples = stack_bytes(32), 0, 0
    halves = pointer(eight, np.uint16)
    for k in range(256 if bits else 0):
        first = (((k * GOLDEN & 0xFFFF) * eights >> 16) + k) % eights * 8
        move_items(job[VALUES], job[FIELDS:], item, first, 8, eight, True)
        peak = 0
        for column in range(8):
            peak = max(peak, (halves[(column + 1) * item // 2 - 1] & 0x7FFF) >> peak_shift(bits))
        total += peak if peak >= 8 else 0
        samples += peak >= 8
    fill(job[STREAM] + HEAD, 0, INDEX_AT - HEAD)
    fill(job[WORKSPACE], 0, 4 * 256)
    pointer(job[STREAM], np.uint8)[FOLD_AT] = job[FOLD]
    pointer(job[STREAM] + LEVEL_AT, np.int32)[0] = (total + samples // 2) // max(samples, 1)


@part
def _read_block(job: Row, block: int, item: int, bits: int, sheets: int, adjustments: int) -> tuple[int, int]:
    """Fills the sheets with the bands that are not all zeros, and the columns' adjustments.

    Returns the lowest base, and a bit for each such band.
    """
    (first, pitch), walk, rows, kept = _locate(job, block, job[FOLD], item), job[FIELDS:], 0, 0
    tops, gathered, terms = stack_bytes(_TOPS), stack_bytes(_BAND_BYTES), stack_bytes(TERMS)
    for band in range(_bands(job, block, item)):
        target = (
            sheets + rows * COLUMNS if item == 1 else tops + 2 * rows * COLUMNS if item == 2 else gathered
        )
        for r in range(8):
            number = first + (8 * band + r) * pitch
            move_items(job[VALUES], walk, item, number, COLUMNS, target + r * COLUMNS * item, True)
        if pointer(target, np.int64)[0] or _find_varying(target, BAND * item) != (0, 0):
            for r in range(8 if item == 4 else 0):
                split_row(
                    gathered + 4 * r * COLUMNS, tops + 2 * (rows + r) * COLUMNS, sheets + (rows + r) * COLUMNS
                )
            rows, kept = rows + 8, kept | 1 << band
    if item == 1:
        fill(adjustments, 0, COLUMNS)
        return 0, kept
    low = choose_bases(tops, rows // 8, pointer(job[STREAM] + LEVEL_AT, np.int32)[0], bits, adjustments)
    column_terms(low, adjustments, bits, terms)
    for r in range(rows):
        to_symbols(tops + 2 * r * COLUMNS, terms, bits, sheets + (item - 2) * SHEET + r * COLUMNS)
    return low, kept


@part
def _find_varying(sheet: int, size: int) -> tuple[int, int]:
    """Which bits vary among `size` bytes, and the values of the others."""
    words, some, every = pointer(sheet, np.int64), 0, -1
    for i in range(size >> 3):
        some, every = some | words[i], every & words[i]
    for shift in (32, 16, 8):
        some, every = some | some >> shift, every & every >> shift
    return some & ~every & 255, some & every & 255


@part
def _sample(job: Row, number: int, item: int, bits: int) -> None:
    block, sheets = (number * GOLDEN & 0xFFFF) * _blocks(job, item) >> 16, stack_bytes(_SHEETS)
    _, kept = _read_block(job, block, item, bits, sheets, stack_bytes(COLUMNS))
    sheet, size, tallies = sheets + (item - 1) * SHEET, popcount(kept) * BAND, stack_bytes(2048)
    if _find_varying(sheet, size)[0]:
        fill(tallies, 0, 2048)
        symbols, counts = pointer(sheet, np.uint8), pointer(tallies, np.uint16)
        for i in range(0, size, 4):
            for k in range(4):  # four tables, so that equal neighbours do not wait for each other
                counts[256 * k + symbols[i + k]] += 1
        for s in range(256):
            add_32(job[WORKSPACE] + 4 * s, counts[s] + counts[256 + s] + counts[512 + s] + counts[768 + s])


@part
def _move_planes(sheets: int, item: int, varying: int, constant: int, at: int, encode: bool) -> None:
    """Moves one band's bytes between `item` sheets and the planes stored from `at`."""
    planes = stack_bytes(BAND)
    for byte in range(item):
        if encode and (varying >> 8 * byte) & 255:
            transpose(sheets + byte * SHEET, planes, COLUMNS, COLUMNS)
        for k in range(8):
            plane = planes + k * COLUMNS
            if (varying >> 8 * byte + k) & 1:
                copy(at if encode else plane, plane if encode else at, COLUMNS)
                at += COLUMNS
            elif not encode:
                fill(plane, -((constant >> 8 * byte + k) & 1), COLUMNS)
        if not encode:
            transpose(planes, sheets + byte * SHEET, COLUMNS, COLUMNS)


@part
def _move_adjustments(adjustments: int, adjusted: int, at: int, encode: bool) -> None:
    eights = pointer(adjustments, np.int64)
    for k in range(COLUMN_PLANES):
        if (adjusted >> k) & 1:
            plane = pointer(at, np.uint8)
            for lane in range(LANES):  # the multiplications gather a bit of each byte, or spread them
                if encode:
                    plane[lane] = ((eights[lane] >> k) & 0x0101010101010101) * 0x0102040810204080 >> 56
                else:
                    spread = (plane[lane] & 127) * 0x0002040810204081 | (plane[lane] & 128) << 49
                    eights[lane] |= (spread & 0x0101010101010101) << k
            at += LANES


@part
def _encode_block(job: Row, block: int, item: int, bits: int) -> None:
    sheets, adjustments = stack_bytes(_SHEETS), stack_bytes(COLUMNS)
    low, kept = _read_block(job, block, item, bits, sheets, adjustments)
    bands = popcount(kept)
    varying = constant = 0
    for byte in range(item):
        some, others = _find_varying(sheets + byte * SHEET, bands * BAND)
        varying, constant = varying | some << 8 * byte, constant | others << 8 * byte
    some, others = _find_varying(adjustments, COLUMNS)
    adjusted, top = some | others, 8 * item - 8

    written, ends = stack_bytes(_WRITTEN) + _WRITTEN, pointer(stack_bytes(_POSITIONS), np.int64)
    width = code_bytes = shortest = 0
    if varying >> top:
        huffman.write_lanes(job[WORKSPACE], sheets + (item - 1) * SHEET, 8 * bands, written, ends)
        code_bytes, shortest, longest = (ends[LANES - 1] + 127) // 128 * 16, ends[0], ends[0]
        for lane in range(LANES - 1, 0, -1):
            ends[lane] -= ends[lane - 1]
            shortest, longest = min(shortest, ends[lane]), max(longest, ends[lane])
        width = 1 if longest - shortest < 256 else 2
        pays = width * LANES + code_bytes < popcount(varying >> top) * COLUMNS * bands
        if pays and code_bytes <= _most_code_bytes(item):
            varying, constant = varying & (1 << top) - 1, constant & (1 << top) - 1
        else:
            width = code_bytes = shortest = 0
    band_bytes = popcount(varying) * COLUMNS
    lengths_at = band_bytes * bands + popcount(adjusted) * LANES
    length = lengths_at + width * LANES + code_bytes

    offset = fetch_add(job[STREAM], length) - job[FIXED]
    entry, run = pointer(job[STREAM] + INDEX_AT + block * ENTRY, np.int64), job[RUNS] + offset
    entry[0], entry[1] = offset << 12 | length >> 4, constant << 32 | varying
    entry[2] = kept << 48 | shortest << 32 | width << 16 | adjusted << 8 | low
    for band in range(bands):
        _move_planes(sheets + band * BAND, item, varying, constant, run + band * band_bytes, True)
    _move_adjustments(adjustments, adjusted, run + band_bytes * bands, True)
    lengths = pointer(run + lengths_at, np.uint8)
    for k in range(width * LANES):
        lengths[k] = (ends[k % LANES] - shortest) >> k // LANES * 8
    huffman.store_lanes(written, code_bytes, run + lengths_at + width * LANES)


@inlined
def _place(entry: int) -> tuple[int, int]:
    """A run's offset and length."""
    return 16 * ((entry >> 16) & (1 << 48) - 1), 16 * (entry & 0xFFFF)


@inlined
def _kept(entry: tuple[int, int, int]) -> int:
    return (entry[2] >> 48) & 0xFFFF


@part
def _check_block(job: Row, block: int, item: int, entry: tuple[int, int, int], starts: int) -> int:
    """The bytes of a block's codes, or -1 if its parts do not add up. Notes where lanes start and end."""
    (offset, length), varying = _place(entry[0]), entry[1] & 0xFFFFFFFF
    adjusted, width, shortest = (entry[2] >> 8) & 255, (entry[2] >> 16) & 0xFFFF, (entry[2] >> 32) & 0xFFFF
    lengths_at = popcount(varying) * COLUMNS * popcount(_kept(entry)) + popcount(adjusted) * LANES
    code_bytes = length - lengths_at - width * LANES
    if offset + length > job[ROOM] or width > 2 or not 0 <= code_bytes <= _most_code_bytes(item):
        return -1
    if varying >> 8 * (item - (width > 0)) or adjusted >> (COLUMN_PLANES if item > 1 else 0):
        return -1
    if _kept(entry) >> _bands(job, block, item):
        return -1
    lengths, positions = pointer(job[RUNS] + offset + lengths_at, np.uint8), pointer(starts, np.int64)
    positions[0] = 0
    for lane in range(LANES):
        extra = (lengths[lane] if width else 0) + (lengths[LANES + lane] << 8 if width == 2 else 0)
        positions[lane + 1] = positions[lane] + shortest + extra
    return (
        code_bytes
        if code_bytes == (positions[LANES] + 127) // 128 * 16 and (code_bytes > 0) == (width > 0)
        else -1
    )


@inlined
def _entry(job: Row, block: int) -> tuple[int, int, int]:
    words = pointer(job[STREAM] + INDEX_AT + block * ENTRY, np.int64)
    return words[0], words[1], words[2]


@part
def _decode_block(
    job: Row, block: int, fold: int, item: int, bits: int, table: int, reversed_end: int
) -> bool:
    entry, starts = _entry(job, block), stack_bytes(_STARTS)
    bands = popcount(_kept(entry))
    code_bytes = _check_block(job, block, item, entry, starts)
    if code_bytes < 0:
        return False
    (offset, length), varying, adjusted = _place(entry[0]), entry[1] & 0xFFFFFFFF, (entry[2] >> 8) & 255
    run, band_bytes, positions = job[RUNS] + offset, popcount(varying) * COLUMNS, stack_bytes(_POSITIONS)
    huffman.load_lanes(run + length - code_bytes, code_bytes, reversed_end)
    copy(positions, starts, _POSITIONS)
    adjustments, terms, sheets, staged = (
        stack_bytes(COLUMNS),
        stack_bytes(TERMS),
        stack_bytes(_SHEETS),
        stack_bytes(_ROW_BYTES),
    )
    fill(adjustments, 0, COLUMNS)
    _move_adjustments(adjustments, adjusted, run + band_bytes * bands, False)
    column_terms(entry[2] & 255, adjustments, bits, terms)

    (first, pitch), in_place, walk = _locate(job, block, fold, item), _in_place(job, item), job[FIELDS:]
    short_codes = 8 * code_bytes < 6 * bands * BAND
    for band in range(_bands(job, block, item)):
        if not (_kept(entry) >> band) & 1:
            fill(staged, 0, _ROW_BYTES)
            for r in range(8):
                move_items(job[VALUES], walk, item, first + (8 * band + r) * pitch, COLUMNS, staged, False)
            continue
        _move_planes(sheets, item - (code_bytes > 0), varying, entry[1] >> 32, run, False)
        run += band_bytes
        if code_bytes:
            huffman.read_band(table, reversed_end, positions, sheets + (item - 1) * SHEET, short_codes)
        for r in range(8):
            number, row = first + (8 * band + r) * pitch, sheets + r * COLUMNS
            if bits:
                from_symbols(row, terms, item, bits, job[VALUES] + number * item if in_place else staged)
            if not (bits and in_place):
                move_items(job[VALUES], walk, item, number, COLUMNS, staged if bits else row, False)
    for lane in range(LANES):
        if pointer(positions, np.int64)[lane] != pointer(starts, np.int64)[lane + 1]:
            return False
    return True


@inlined
def _stored_fold(job: Row, item: int) -> int:
    """The stream's fold, or 0 if that is out of range."""
    fold = np.int64(pointer(job[STREAM], np.uint8)[FOLD_AT]) if _blocks(job, item) else 1
    return fold if fold <= MAX_FOLD else 0


@part
def _decode_part(job: Row, first: int, stop: int, item: int, bits: int) -> bool:
    table, words, fold = stack_bytes(DECODER_TABLE), stack_bytes(REVERSED), _stored_fold(job, item)
    if stop > _blocks(job, item):
        _move_remainder(job, item, False)
    if first < _blocks(job, item):
        fill(words, 0, REVERSED)
        huffman.open_decoder_table(job[STREAM], table)
    for block in range(first, min(stop, _blocks(job, item))):
        if not fold or not _decode_block(job, block, fold, item, bits, table, words + REVERSED):
            return False
    return True


@kernel
def encode(jobs: Row, starts: Row, first: int, stop: int, step: int, item: int, bits: int) -> None:
    for k in range(len(jobs)):
        job = jobs[k]
        for number in range(max(first, starts[k]) - starts[k], min(stop, starts[k + 1]) - starts[k]):
            if step == 0:
                _start(job, item, bits)
            elif step == 1:
                _sample(job, number, item, bits)
            elif step == 2:
                huffman.build_code(job[STREAM], job[WORKSPACE])
            elif number < _blocks(job, item):
                _encode_block(job, number, item, bits)
            else:
                _move_remainder(job, item, True)


@kernel
def decode(jobs: Row, starts: Row, first: int, stop: int, item: int, bits: int) -> int:
    for k in range(len(jobs)):
        a, b = max(first, starts[k]), min(stop, starts[k + 1])
        if a < b and not _decode_part(jobs[k], a - starts[k], b - starts[k], item, bits):
            return k
    return -1


@kernel
def order_runs(job: Row, target: int, item: int, bits: int) -> bool:
    used = 0
    for block in range(_blocks(job, item)):
        entry = pointer(job[STREAM] + INDEX_AT + block * ENTRY, np.int64)
        offset, length = _place(entry[0])
        if max(offset, used) + length > job[ROOM]:
            return False
        copy(target + used, job[RUNS] + offset, length)
        entry[0] = used << 12 | length >> 4
        used += length
    return used == job[ROOM]


@kernel
def is_sound(job: Row, item: int, bits: int) -> bool:
    used, starts = 0, stack_bytes(_STARTS)
    for block in range(_blocks(job, item)):
        entry = _entry(job, block)
        offset, length = _place(entry[0])
        if offset != used or _check_block(job, block, item, entry, starts) < 0:
            return False
        used += length
    return used == job[ROOM] and _stored_fold(job, item) > 0
