"""The dense level's Triton encoder, in four kernels.

They start the stream, count the symbols of some blocks, build the code, and encode each block
with a thread for each lane of each band.
"""

import triton
import triton.language as tl

from bitpress._core import shared
from bitpress._core.access import store, store_words
from bitpress._core.device import Words, invert, let_next_start, pointer, transpose, wait_for_previous
from bitpress.lossless.dense import huffman
from bitpress.lossless.dense.bands import for_each_band, scan_bands
from bitpress.lossless.dense.blocks import (
    BAND,
    COLUMNS,
    ENTRY,
    FIELDS,
    FOLD,
    FOLD_AT,
    GOLDEN,
    INDEX_AT,
    LANES,
    LEVEL_AT,
    copy_remainder,
    count_blocks,
    count_ones,
    locate,
    most_bands,
    most_code_bytes,
)
from bitpress.lossless.dense.symbols import (
    ONES,
    choose_bases,
    column_terms,
    magnitude,
    next_row,
    regroup,
    to_symbols,
)
from bitpress.lossless.device_jobs import (
    COUNT,
    FIXED,
    HEAD,
    ROOM,
    RUNS,
    STREAM,
    TAG,
    WORKSPACE,
    find_work,
    load_items,
)


@triton.jit
def _is_kept(kept: tl.tensor, band: tl.tensor) -> tl.tensor:
    return (kept >> band.to(tl.uint32)) & 1 != 0


@triton.jit
def _read_block(
    job: Words,
    walk: Words,
    block: tl.tensor,
    ITEM: tl.constexpr,
    EXPONENT: tl.constexpr,
    VECTORS: tl.constexpr,
    ARCH: tl.constexpr,
) -> Words:
    """For each of an item's bytes the 16 words of symbols.py; then `kept`, lowest base and adjustments.

    `kept` has a bit for each band that is not all zeros.
    """
    BANDS: tl.constexpr = most_bands(ITEM)
    first, pitch, bands = locate(job, block, job[FOLD].to(tl.int32), ITEM)
    thread = tl.arange(0, BANDS * LANES)
    band = thread // LANES
    rows: Words = ()
    for r in tl.static_range(8):
        start, ahead = first + band * 8 * pitch, r * pitch + thread % LANES * 8
        rows += (load_items(job, walk, start, ahead, band < bands, ITEM, 8, VECTORS, ARCH),)
    some = tl.zeros(thread.shape, tl.uint32)
    for k in tl.static_range(16 * ITEM):
        some |= rows[k % 8][k // 8]
    kept = tl.reduce_or(tl.minimum(some, 1) << band.to(tl.uint32), 0)  # rows past the end load as zeros
    quads: Words = ()
    for k in tl.static_range(16):
        quads += (regroup(rows[k % 8][k // 8 * ITEM : (k // 8 + 1) * ITEM], True, ARCH),)

    low, left, right = tl.full((), 0, tl.uint32), tl.zeros((LANES,), tl.uint32), tl.zeros((LANES,), tl.uint32)
    if EXPONENT > 0:
        level = tl.load(pointer(job[STREAM] + LEVEL_AT, tl.int32))
        inside = _is_kept(kept, band)
        low, left, right = choose_bases(rows, quads, inside, count_ones(kept, ARCH), level, EXPONENT, ARCH)
        terms = (
            column_terms(low, for_each_band(left, BANDS), EXPONENT),
            column_terms(low, for_each_band(right, BANDS), EXPONENT),
        )
        plain, quads = quads, ()
        for k in tl.static_range(16):
            quads += (to_symbols(plain[k], terms[k // 8], EXPONENT, ARCH),)
    by_byte: Words = ()
    for byte in tl.static_range(ITEM):
        words: Words = ()
        for k in tl.static_range(16):
            words += (quads[k][byte],)
        by_byte += (words,)
    return by_byte, kept, low, left, right


@triton.jit
def _or_bytes(word: tl.tensor) -> tl.tensor:
    word |= word >> 16
    return (word | (word >> 8)) & 255


@triton.jit
def _find_varying(by_byte: Words, inside: tl.tensor) -> Words:
    """Which bits of an item vary within the block, and the values of the others."""
    ones, zeros = tl.zeros(inside.shape, tl.uint32), tl.zeros(inside.shape, tl.uint32)
    for byte in tl.static_range(len(by_byte)):
        some, every = by_byte[byte][0], by_byte[byte][0]
        for k in tl.static_range(1, 16):
            some, every = some | by_byte[byte][k], every & by_byte[byte][k]
        ones |= _or_bytes(some) << (8 * byte)
        zeros |= _or_bytes(invert(every)) << (8 * byte)
    some_one, some_zero = tl.split(tl.reduce_or(tl.where(inside[:, None], tl.join(ones, zeros), 0), 0))
    return some_one & some_zero, some_one & invert(some_zero)


@triton.jit
def _write_planes(
    by_byte: Words, varying: tl.tensor, at: tl.tensor, inside: tl.tensor, ARCH: tl.constexpr
) -> None:
    for byte in tl.static_range(len(by_byte)):
        if (varying >> (8 * byte)) & 255:
            left, right = transpose(by_byte[byte][:8], ARCH), transpose(by_byte[byte][8:], ARCH)
            for k in tl.static_range(8):
                stored = (varying >> (8 * byte + k)) & 1
                store_words(at, (left[k], right[k]), inside & (stored != 0), ARCH)
                at += stored.to(tl.int32) * COLUMNS


@triton.jit
def _encode_block(
    job: Words,
    walk: Words,
    block: tl.tensor,
    ITEM: tl.constexpr,
    EXPONENT: tl.constexpr,
    VECTORS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    BANDS: tl.constexpr = most_bands(ITEM)
    by_byte, kept, low, left, right = _read_block(job, walk, block, ITEM, EXPONENT, VECTORS, ARCH)
    thread = tl.arange(0, BANDS * LANES)
    band, lane = thread // LANES, thread % LANES
    inside, bands = _is_kept(kept, band), count_ones(kept, ARCH)
    table = huffman.open_encoder_table(job[WORKSPACE], ARCH)
    varying, constant = _find_varying(by_byte, inside)
    tl.debug_barrier()

    bits = tl.where(inside, huffman.count_bits(table, by_byte[ITEM - 1], ARCH), 0)
    earlier_bands, lane_bits = scan_bands(bits, ARCH)
    start = earlier_bands + for_each_band(tl.cumsum(lane_bits, 0) - lane_bits, BANDS)
    total, shortest = tl.sum(lane_bits), tl.min(lane_bits)
    width, code_bytes = tl.where(tl.max(lane_bits) - shortest < 256, 1, 2), (total + 127) // 128 * 16
    coded = width * LANES + code_bytes < count_ones(varying >> (8 * ITEM - 8), ARCH) * COLUMNS * bands
    coded &= code_bytes <= most_code_bytes(ITEM)
    if coded:
        varying &= (1 << (8 * ITEM - 8)) - 1
        constant &= (1 << (8 * ITEM - 8)) - 1
    else:
        width, code_bytes, shortest = width * 0, code_bytes * 0, shortest * 0
    adjusted = tl.reduce_or(_or_bytes(left | right), 0)
    band_bytes = count_ones(varying, ARCH) * COLUMNS
    lengths_at = band_bytes * bands + count_ones(adjusted, ARCH) * LANES
    length = (lengths_at + width * LANES + code_bytes).to(tl.int64)

    offset = tl.atomic_add(pointer(job[STREAM], tl.int64), length, sem="relaxed") - job[FIXED]
    if offset + length <= job[ROOM]:  # without room, a pass only finds the size
        entry, run = pointer(job[STREAM] + INDEX_AT + block * ENTRY, tl.int64), job[RUNS] + offset
        tl.store(entry, offset << 12 | length >> 4)
        tl.store(entry + 1, constant.to(tl.int64) << 32 | varying.to(tl.int64))
        upper = kept.to(tl.int64) << 48 | shortest.to(tl.int64) << 32
        tl.store(entry + 2, upper | (width << 16 | (adjusted << 8 | low).to(tl.int32)))
        earlier = count_ones(kept & ((1 << band) - 1).to(tl.uint32), ARCH)
        _write_planes(by_byte, varying, run + earlier * band_bytes + lane * 8, inside, ARCH)

        # Band k writes plane k of the adjustments, and byte k of the lanes' lengths.
        k = band.to(tl.uint32)
        eight = ((for_each_band(left, BANDS) >> k) & ONES) | ((for_each_band(right, BANDS) >> k) & ONES) << 4
        plane_at = run + band_bytes * bands + count_ones(adjusted & ((1 << k) - 1), ARCH) * LANES + lane
        store(plane_at, eight * 0x01020408 >> 24, (adjusted >> k) & 1 != 0, 1, ARCH)
        extra = for_each_band(lane_bits, BANDS) - shortest
        store(run + lengths_at + thread, extra >> (band % 2 * 8), band < width, 1, ARCH)

        if coded:
            codes = run + lengths_at + width * LANES
            # Scattered words are slow to store, so on CUDA they gather in shared memory first.
            words = shared.allocate(most_code_bytes(ITEM)) if ARCH > 0 else codes
            padding = 4 * (total // 32 + thread)
            shared.store(words + padding, tl.zeros(thread.shape, tl.uint32), padding < code_bytes, ARCH)
            huffman.write_band(table, by_byte[ITEM - 1], words, start, inside, ARCH)
            if ARCH > 0:
                tl.debug_barrier()
                for part in tl.static_range(0, most_code_bytes(ITEM), 16 * BANDS * LANES):
                    at = part + 16 * thread
                    shared.send_16(words + at, codes + at, at < code_bytes)


@triton.jit
def start_kernel(
    job: Words,
    walk: Words,
    ITEM: tl.constexpr,
    EXPONENT: tl.constexpr,
    VECTORS: tl.constexpr,
    STEPS: tl.constexpr,
    BATCH: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Writes the head and the tensor's level, and zeroes the padding, the code and the histogram."""
    let_next_start(ARCH)
    job, walk, _ = find_work(job, walk, FIELDS, STEPS, BATCH)
    thread = tl.arange(0, 256)
    tl.store(
        pointer(job[STREAM] + job[FIXED] - 16 + thread, tl.uint8), 0, (thread < 16) & (job[FIXED] > HEAD)
    )
    tl.store(pointer(job[STREAM], tl.int64), job[FIXED])
    tl.store(pointer(job[STREAM], tl.int64) + 1, job[TAG])
    eights = job[COUNT] // BAND * (BAND // 8)
    if eights > 0:
        level = tl.full((), 0, tl.uint32)
        if EXPONENT > 0:
            first = (((thread * GOLDEN & 0xFFFF) * eights >> 16) + thread) % eights * 8
            row = load_items(job, walk, first, thread * 0, thread >= 0, ITEM, 8, VECTORS, ARCH)
            peak = magnitude(row, 0)
            for column in tl.static_range(1, 8):
                peak = tl.maximum(peak, magnitude(row, column))
            peak >>= 29 - EXPONENT
            samples = tl.maximum(tl.sum((peak >= 8).to(tl.uint32)), 1)
            level = (tl.sum(tl.where(peak >= 8, peak, 0)) + samples // 2) // samples
        at = HEAD + 4 * thread
        word = tl.where(at == LEVEL_AT, level, tl.where(at + 3 == FOLD_AT, job[FOLD].to(tl.uint32) << 24, 0))
        store(job[STREAM] + at, word, at < INDEX_AT, 4, ARCH)
        tl.store(pointer(job[WORKSPACE], tl.uint32) + thread, 0)


@triton.jit
def sample_kernel(
    job: Words,
    walk: Words,
    ITEM: tl.constexpr,
    EXPONENT: tl.constexpr,
    VECTORS: tl.constexpr,
    STEPS: tl.constexpr,
    BATCH: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Adds one block's symbols to the histogram, unless they are all the same and need no code."""
    BANDS: tl.constexpr = most_bands(ITEM)
    let_next_start(ARCH)
    wait_for_previous(ARCH)
    job, walk, number = find_work(job, walk, FIELDS, STEPS, BATCH)
    block = (number * GOLDEN & 0xFFFF) * count_blocks(job, ITEM) >> 16
    by_byte, kept = _read_block(job, walk, block, ITEM, EXPONENT, VECTORS, ARCH)[:2]
    thread, one = tl.arange(0, BANDS * LANES), tl.full((BANDS * LANES,), 1, tl.uint32)
    inside = _is_kept(kept, thread // LANES)
    if _find_varying(by_byte[ITEM - 1 :], inside)[0]:
        counts = shared.allocate(4 * 256) if ARCH > 0 else job[WORKSPACE]
        if ARCH > 0:
            shared.store(counts + 4 * thread, one * 0, thread < 256, ARCH)
            tl.debug_barrier()
        symbols = by_byte[ITEM - 1]
        for _ in tl.range(8):
            for k in tl.static_range(8):
                shared.add(huffman.word_address(counts, symbols[k // 4 * 8], k % 4, ARCH), one, inside, ARCH)
            symbols = next_row(symbols)
        if ARCH > 0:
            tl.debug_barrier()
            found = shared.load(counts + 4 * (thread % 256), 32)
            tl.atomic_add(pointer(job[WORKSPACE], tl.uint32) + thread, found, thread < 256, sem="relaxed")


@triton.jit
def code_kernel(
    job: Words,
    walk: Words,
    ITEM: tl.constexpr,
    EXPONENT: tl.constexpr,
    VECTORS: tl.constexpr,
    STEPS: tl.constexpr,
    BATCH: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    let_next_start(ARCH)
    wait_for_previous(ARCH)
    own = find_work(job, walk, FIELDS, STEPS, BATCH)[0]
    counts = tl.load(pointer(own[WORKSPACE], tl.uint32) + tl.arange(0, 256))
    huffman.write_code(huffman.choose_lengths(counts), own[STREAM], own[WORKSPACE])


@triton.jit
def encode_kernel(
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
        _encode_block(job, walk, block, ITEM, EXPONENT, VECTORS, ARCH)
    else:
        copy_remainder(job, walk, ITEM, True)
