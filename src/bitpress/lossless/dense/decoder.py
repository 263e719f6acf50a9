"""The dense level's Triton decoder: a program for each block, and a thread for each lane."""

import triton
import triton.language as tl

from bitpress._core import shared
from bitpress._core.access import load, load_words
from bitpress._core.device import Words, pointer, transpose, wait_for_previous
from bitpress.lossless.dense import huffman
from bitpress.lossless.dense.blocks import (
    COLUMN_PLANES,
    COLUMNS,
    ENTRY,
    FIELDS,
    FOLD_AT,
    INDEX_AT,
    LANES,
    MAX_FOLD,
    copy_remainder,
    count_blocks,
    count_ones,
    locate,
    most_code_bytes,
)
from bitpress.lossless.dense.symbols import ONES, column_terms, from_symbols, next_row, regroup
from bitpress.lossless.device_jobs import ROOM, RUNS, STREAM, find_work, has_tag, store_items


@triton.jit
def _read_planes(
    at: tl.tensor, varying: tl.tensor, constant: tl.tensor, BYTE: tl.constexpr, ARCH: tl.constexpr
) -> Words:
    """One byte's planes, of the left columns and then the right."""
    left: Words = ()
    right: Words = ()
    for k in tl.static_range(8 * BYTE, 8 * BYTE + 8):
        stored = tl.broadcast_to((varying >> k) & 1 != 0, at.shape)
        other = (0 - ((constant >> k) & 1).to(tl.int32)).to(tl.uint32)
        a, b = load_words(at + count_ones(varying & ((1 << k) - 1), ARCH) * COLUMNS, stored, 2, ARCH, other)
        left += (a,)
        right += (b,)
    return left + right


@triton.jit
def _read_band_planes(
    planes: Words, band: tl.tensor, bands: tl.tensor, BYTES: tl.constexpr, ARCH: tl.constexpr
) -> Words:
    at, band_bytes, varying, constant = planes
    found: Words = ()
    for byte in tl.static_range(BYTES):
        found += (
            _read_planes(at + band * band_bytes, tl.where(band < bands, varying, 0), constant, byte, ARCH),
        )
    return found


@triton.jit
def _take_band(first: tl.tensor, pitch: tl.tensor, bands: tl.tensor, ARCH: tl.constexpr) -> Words:
    """The first item of the lowest band in a mask, and the mask without it."""
    others = bands & (bands - 1)
    return first + count_ones((bands ^ others) - 1, ARCH) * 8 * pitch, others


@triton.jit
def _fill_zeros(
    job: Words,
    walk: Words,
    first: tl.tensor,
    pitch: tl.tensor,
    bands: tl.tensor,
    ITEM: tl.constexpr,
    VECTORS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    lane = tl.arange(0, LANES)
    zeros: Words = ()
    for _ in tl.static_range(2 * ITEM):
        zeros += (tl.zeros((LANES,), tl.uint32),)
    while bands != 0:
        start, bands = _take_band(first, pitch, bands, ARCH)
        for r in tl.range(8):
            store_items(job, walk, start, r * pitch + lane * 8, zeros, lane >= 0, ITEM, VECTORS, ARCH)


@triton.jit
def _decode_bands(
    job: Words,
    walk: Words,
    rows: Words,
    planes: Words,
    terms: Words,
    codes: Words,
    ITEM: tl.constexpr,
    EXPONENT: tl.constexpr,
    VECTORS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Fills a block's kept bands from its planes and, unless `codes` is empty, its lanes."""
    IN_PLANES: tl.constexpr = ITEM - 1 if len(codes) > 0 else ITEM
    # Elsewhere the addresses of eight rows at once would not fit in registers.
    UNROLLED: tl.constexpr = ARCH > 0 and VECTORS and (ITEM < 4 or len(walk) == 1)
    first, pitch, kept = rows
    bands = count_ones(kept, ARCH)
    lane, band = tl.arange(0, LANES), tl.full((), 0, tl.int32)
    reader = codes[1] if len(codes) > 0 else band
    coming = _read_band_planes(planes, band, bands, IN_PLANES, ARCH)
    while band < bands:
        by_byte: Words = ()
        for byte in tl.static_range(IN_PLANES):
            by_byte += (transpose(coming[byte][:8], ARCH) + transpose(coming[byte][8:], ARCH),)
        coming = _read_band_planes(planes, band + 1, bands, IN_PLANES, ARCH)
        start, kept = _take_band(first, pitch, kept, ARCH)
        for r in tl.range(8, loop_unroll_factor=8 if UNROLLED else 1):
            row: Words = ()
            for half in tl.static_range(2):
                quad: Words = ()
                for byte in tl.static_range(IN_PLANES):
                    quad += (by_byte[byte][8 * half],)
                if len(codes) > 0:
                    symbols, reader = huffman.read_four(codes[0], reader, codes[2], ARCH)
                    quad += (symbols,)
                row += regroup(
                    from_symbols(quad, terms[half], EXPONENT, ARCH) if EXPONENT > 0 else quad, False, ARCH
                )
            store_items(job, walk, start, r * pitch + lane * 8, row, lane >= 0, ITEM, VECTORS, ARCH)
            later: Words = ()
            for byte in tl.static_range(IN_PLANES):
                later += (next_row(by_byte[byte]),)
            by_byte = later
        band += 1


@triton.jit
def _decode_block(
    job: Words,
    walk: Words,
    block: tl.tensor,
    ITEM: tl.constexpr,
    EXPONENT: tl.constexpr,
    VECTORS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    lane = tl.arange(0, LANES)
    entry = pointer(job[STREAM] + INDEX_AT + block * ENTRY, tl.uint64)
    place, masks, details = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    code = huffman.read_code(job[STREAM], ARCH)
    fold = tl.load(pointer(job[STREAM] + FOLD_AT, tl.uint8)).to(tl.int32)
    sound = has_tag(job) & (fold >= 1) & (fold <= MAX_FOLD)
    first, pitch, bands = locate(job, block, tl.where(sound, fold, 1), ITEM)

    offset, length = (place >> 16).to(tl.int64) * 16, (place & 0xFFFF).to(tl.int32) * 16
    varying, constant = masks.to(tl.uint32), (masks >> 32).to(tl.uint32)
    low, adjusted = details.to(tl.uint32) & 255, (details.to(tl.uint32) >> 8) & 255
    width, shortest = (details.to(tl.uint32) >> 16).to(tl.int32), ((details >> 32) & 0xFFFF).to(tl.int32)
    every_band = ((1 << bands) - 1).to(tl.uint32)
    kept = (details >> 48).to(tl.uint32) & every_band
    bands = count_ones(kept, ARCH)
    band_bytes = count_ones(varying, ARCH) * COLUMNS
    lengths_at = band_bytes * bands + count_ones(adjusted, ARCH) * LANES
    code_bytes = length - lengths_at - width * LANES
    sound &= (offset + length <= job[ROOM]) & (width <= 2)
    sound &= (code_bytes >= width) & (code_bytes <= most_code_bytes(ITEM))
    # What cannot be decoded comes out as all ones, which is NaN.
    varying, constant = tl.where(sound, varying, 0), tl.where(sound, constant, 0xFFFFFFFF)
    low, adjusted, width = tl.where(sound, low, 0), tl.where(sound, adjusted, 0), tl.where(sound, width, 0)
    kept = tl.where(sound, kept, every_band)
    run, coded = job[RUNS] + offset, width > 0

    words = run + lengths_at + width * LANES
    if ARCH > 0:
        codes, words = words, shared.allocate(most_code_bytes(ITEM))
        for part in tl.static_range(0, most_code_bytes(ITEM), 16 * LANES):
            target, source = words + part + 16 * lane, codes + part + 16 * lane
            shared.fetch(target, source, part + 16 * lane < tl.where(coded, code_bytes, 0), 16, ARCH)
    lane_bits = tl.broadcast_to(shortest, (LANES,))
    for k in tl.static_range(2):
        lane_bits += load(run + lengths_at + k * LANES + lane, k < width, 1, ARCH).to(tl.int32) << (8 * k)
    left, right = tl.zeros((LANES,), tl.uint32), tl.zeros((LANES,), tl.uint32)
    for k in tl.static_range(COLUMN_PLANES if EXPONENT > 0 else 0):
        plane_at = run + band_bytes * bands + count_ones(adjusted & ((1 << k) - 1), ARCH) * LANES + lane
        eight = load(plane_at, (adjusted >> k) & 1 != 0, 1, ARCH)
        left |= ((eight & 15) * 0x00204081 & ONES) << k
        right |= ((eight >> 4) * 0x00204081 & ONES) << k
    terms = (column_terms(low, left, EXPONENT), column_terms(low, right, EXPONENT))
    table = huffman.open_decoder_table(code, ARCH)
    _fill_zeros(job, walk, first, pitch, every_band ^ kept, ITEM, VECTORS, ARCH)
    if ARCH > 0:
        shared.wait_for_fetches(ARCH)
    last = words + (code_bytes - 4)
    reader = huffman.start_reading(words, last, tl.cumsum(lane_bits, 0) - lane_bits, coded, ARCH)

    planes, rows = (run + lane * 8, band_bytes, varying, constant), (first, pitch, kept)
    if coded:  # outside the loop, so that other work fills the waits of the table's lookups
        _decode_bands(job, walk, rows, planes, terms, (table, reader, last), ITEM, EXPONENT, VECTORS, ARCH)
    else:
        _decode_bands(job, walk, rows, planes, terms, (), ITEM, EXPONENT, VECTORS, ARCH)


@triton.jit
def decode_kernel(
    job: Words,
    walk: Words,
    ITEM: tl.constexpr,
    EXPONENT: tl.constexpr,
    VECTORS: tl.constexpr,
    STEPS: tl.constexpr,
    BATCH: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    wait_for_previous(ARCH)
    job, walk, block = find_work(job, walk, FIELDS, STEPS, BATCH)
    if block < count_blocks(job, ITEM):
        _decode_block(job, walk, block, ITEM, EXPONENT, VECTORS, ARCH)
    else:
        copy_remainder(job, walk, ITEM, False)
