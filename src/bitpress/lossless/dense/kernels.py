"""The dense level's Triton kernels.

Encoding takes four steps: start the stream, count the symbols of some blocks, build the code,
and encode each block with a thread for each lane of each band. Decoding takes one, with a thread
for each lane. The constants are those of the fast level's kernels.
"""

import triton
import triton.language as tl

from bitpress._core import shared
from bitpress._core.access import load, load_words, store, store_words
from bitpress._core.device import (
    Words,
    invert,
    let_next_start,
    pointer,
    popcount,
    transpose,
    wait_for_previous,
)
from bitpress._core.launch import Kernel
from bitpress.lossless.dense import huffman, layout
from bitpress.lossless.dense.bands import for_each_band, scan_bands
from bitpress.lossless.dense.symbols import (
    ONES,
    choose_bases,
    column_terms,
    from_symbols,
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
    copy_items,
    find_work,
    has_tag,
    load_items,
    store_items,
)

LANES, COLUMNS, BAND = map(tl.constexpr, (layout.LANES, layout.COLUMNS, layout.BAND))
FOLD_AT, LEVEL_AT, INDEX_AT, ENTRY = map(
    tl.constexpr, (layout.FOLD_AT, layout.LEVEL_AT, layout.INDEX_AT, layout.ENTRY)
)
MAX_FOLD, COLUMN_PLANES, GOLDEN = map(tl.constexpr, (layout.MAX_FOLD, layout.COLUMN_PLANES, layout.GOLDEN))
REMAINDER_AT, FOLD, FIELDS = map(tl.constexpr, (layout.REMAINDER_AT, layout.FOLD, layout.FIELDS))


@triton.constexpr_function
def _most_bands(item: int) -> int:
    return layout.BYTE_BANDS if item == 1 else layout.FLOAT_BANDS


@triton.jit
def _blocks(job: Words, ITEM: tl.constexpr) -> tl.tensor:
    BANDS: tl.constexpr = _most_bands(ITEM)
    return (job[COUNT] // BAND + BANDS - 1) // BANDS


@triton.jit
def _locate(job: Words, block: tl.tensor, fold: tl.tensor, ITEM: tl.constexpr) -> Words:
    """A block's first item, the items from one of its rows to the next, and its bands."""
    BANDS: tl.constexpr = _most_bands(ITEM)
    all_bands, turn = job[COUNT] // BAND, block.to(tl.int32) % fold
    folded = (block - turn + fold) * BANDS <= all_bands
    first = tl.where(folded, (block - turn) * (BANDS * BAND) + turn * COLUMNS, block * (BANDS * BAND))
    return (
        first,
        tl.where(folded, fold, 1) * COLUMNS,
        tl.minimum(all_bands - block * BANDS, BANDS).to(tl.int32),
    )


@triton.jit
def _copy_remainder(job: Words, walk: Words, ITEM: tl.constexpr, ENCODING: tl.constexpr) -> None:
    first, flat = job[COUNT] // BAND * BAND, job[STREAM] + job[REMAINDER_AT]
    while first < job[COUNT]:
        copy_items(job, walk, first, job[COUNT] - first, flat, ITEM, COLUMNS, 1, ENCODING)
        first += COLUMNS
        flat += COLUMNS * ITEM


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
    """For each of an item's bytes the 16 words of symbols.py; then the bands, lowest base and adjustments."""
    BANDS: tl.constexpr = _most_bands(ITEM)
    first, pitch, bands = _locate(job, block, job[FOLD].to(tl.int32), ITEM)
    thread = tl.arange(0, BANDS * LANES)
    band = thread // LANES
    rows: Words = ()
    for r in tl.static_range(8):
        rows += (
            load_items(
                job,
                walk,
                first + band * 8 * pitch,
                r * pitch + thread % LANES * 8,
                band < bands,
                ITEM,
                8,
                VECTORS,
                ARCH,
            ),
        )
    quads: Words = ()
    for k in tl.static_range(16):
        quads += (regroup(rows[k % 8][k // 8 * ITEM : (k // 8 + 1) * ITEM], True, ARCH),)

    low, left, right = tl.full((), 0, tl.uint32), tl.zeros((LANES,), tl.uint32), tl.zeros((LANES,), tl.uint32)
    if EXPONENT > 0:
        level = tl.load(pointer(job[STREAM] + LEVEL_AT, tl.int32))
        low, left, right = choose_bases(rows, quads, band < bands, bands, level, EXPONENT, ARCH)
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
    return by_byte, bands, low, left, right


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
def _count(bits: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    return popcount(bits, ARCH).to(tl.int32)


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
def _read_planes(
    at: tl.tensor, varying: tl.tensor, constant: tl.tensor, BYTE: tl.constexpr, ARCH: tl.constexpr
) -> Words:
    """One byte's planes, of the left columns and then the right."""
    left: Words = ()
    right: Words = ()
    for k in tl.static_range(8 * BYTE, 8 * BYTE + 8):
        stored = tl.broadcast_to((varying >> k) & 1 != 0, at.shape)
        other = (0 - ((constant >> k) & 1).to(tl.int32)).to(tl.uint32)
        a, b = load_words(at + _count(varying & ((1 << k) - 1), ARCH) * COLUMNS, stored, 2, ARCH, other)
        left += (a,)
        right += (b,)
    return left + right


@triton.jit
def _to_rows(planes: Words, ARCH: tl.constexpr) -> Words:
    return transpose(planes[:8], ARCH) + transpose(planes[8:], ARCH)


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
    BANDS: tl.constexpr = _most_bands(ITEM)
    by_byte, bands, low, left, right = _read_block(job, walk, block, ITEM, EXPONENT, VECTORS, ARCH)
    thread = tl.arange(0, BANDS * LANES)
    band, lane = thread // LANES, thread % LANES
    inside = band < bands
    table = huffman.open_encoder_table(job[WORKSPACE], ARCH)
    varying, constant = _find_varying(by_byte, inside)
    tl.debug_barrier()

    bits = tl.where(inside, huffman.count_bits(table, by_byte[ITEM - 1], ARCH), 0)
    earlier_bands, lane_bits = scan_bands(bits, ARCH)
    start = earlier_bands + for_each_band(tl.cumsum(lane_bits, 0) - lane_bits, BANDS)
    total, shortest = tl.sum(lane_bits), tl.min(lane_bits)
    width, code_bytes = tl.where(tl.max(lane_bits) - shortest < 256, 1, 2), (total + 127) // 128 * 16
    coded = width * LANES + code_bytes < _count(varying >> (8 * ITEM - 8), ARCH) * COLUMNS * bands
    if coded:
        varying &= (1 << (8 * ITEM - 8)) - 1
        constant &= (1 << (8 * ITEM - 8)) - 1
    else:
        width, code_bytes, shortest = width * 0, code_bytes * 0, shortest * 0
    adjusted = tl.reduce_or(_or_bytes(left | right), 0)
    band_bytes = _count(varying, ARCH) * COLUMNS
    lengths_at = band_bytes * bands + _count(adjusted, ARCH) * LANES
    length = (lengths_at + width * LANES + code_bytes).to(tl.int64)

    offset = tl.atomic_add(pointer(job[STREAM], tl.int64), length, sem="relaxed") - job[FIXED]
    if offset + length <= job[ROOM]:  # without room, a pass only finds the size
        entry, run = pointer(job[STREAM] + INDEX_AT + block * ENTRY, tl.int64), job[RUNS] + offset
        tl.store(entry, offset << 12 | length >> 4)
        tl.store(entry + 1, constant.to(tl.int64) << 32 | varying.to(tl.int64))
        tl.store(entry + 2, shortest.to(tl.int64) << 32 | (width << 16 | (adjusted << 8 | low).to(tl.int32)))
        _write_planes(by_byte, varying, run + band * band_bytes + lane * 8, inside, ARCH)

        # Band k writes plane k of the adjustments, and byte k of the lanes' lengths.
        k = band.to(tl.uint32)
        eight = ((for_each_band(left, BANDS) >> k) & ONES) | ((for_each_band(right, BANDS) >> k) & ONES) << 4
        plane_at = run + band_bytes * bands + _count(adjusted & ((1 << k) - 1), ARCH) * LANES + lane
        store(plane_at, eight * 0x01020408 >> 24, (adjusted >> k) & 1 != 0, 1, ARCH)
        extra = for_each_band(lane_bits, BANDS) - shortest
        store(run + lengths_at + thread, extra >> (band % 2 * 8), band < width, 1, ARCH)

        if coded:
            codes = run + lengths_at + width * LANES
            # Scattered words are slow to store, so on CUDA they gather in shared memory first.
            words = shared.allocate(BANDS * BAND) if ARCH > 0 else codes
            padding = 4 * (total // 32 + thread)
            shared.store(words + padding, tl.zeros(thread.shape, tl.uint32), padding < code_bytes, ARCH)
            huffman.write_band(table, by_byte[ITEM - 1], words, start, inside, ARCH)
            if ARCH > 0:
                tl.debug_barrier()
                for part in tl.static_range(0, (BANDS * BAND), 16 * BANDS * LANES):
                    at = part + 16 * thread
                    shared.send_16(words + at, codes + at, at < code_bytes)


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
    BANDS: tl.constexpr = _most_bands(ITEM)
    lane = tl.arange(0, LANES)
    entry = pointer(job[STREAM] + INDEX_AT + block * ENTRY, tl.uint64)
    place, masks, details = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    fold = tl.load(pointer(job[STREAM] + FOLD_AT, tl.uint8)).to(tl.int32)
    sound = has_tag(job) & (fold >= 1) & (fold <= MAX_FOLD)
    first, pitch, bands = _locate(job, block, tl.where(sound, fold, 1), ITEM)

    offset, length = (place >> 16).to(tl.int64) * 16, (place & 0xFFFF).to(tl.int32) * 16
    varying, constant = masks.to(tl.uint32), (masks >> 32).to(tl.uint32)
    low, adjusted = details.to(tl.uint32) & 255, (details.to(tl.uint32) >> 8) & 255
    width, shortest = (details.to(tl.uint32) >> 16).to(tl.int32), ((details >> 32) & 0xFFFF).to(tl.int32)
    band_bytes = _count(varying, ARCH) * COLUMNS
    lengths_at = band_bytes * bands + _count(adjusted, ARCH) * LANES
    code_bytes = length - lengths_at - width * LANES
    sound &= (
        (offset + length <= job[ROOM]) & (width <= 2) & (code_bytes <= (BANDS * BAND)) & (code_bytes >= width)
    )
    # What cannot be decoded comes out as all ones, which is NaN.
    varying, constant = tl.where(sound, varying, 0), tl.where(sound, constant, 0xFFFFFFFF)
    low, adjusted, width = tl.where(sound, low, 0), tl.where(sound, adjusted, 0), tl.where(sound, width, 0)
    run, coded = job[RUNS] + offset, width > 0

    words = run + lengths_at + width * LANES
    if ARCH > 0:
        codes, words = words, shared.allocate(BANDS * BAND)
        for part in tl.static_range(0, (BANDS * BAND), 16 * LANES):
            shared.fetch_16(
                words + part + 16 * lane,
                codes + part + 16 * lane,
                part + 16 * lane < tl.where(coded, code_bytes, 0),
            )
    lane_bits = tl.broadcast_to(shortest, (LANES,))
    for k in tl.static_range(2):
        lane_bits += load(run + lengths_at + k * LANES + lane, k < width, 1, ARCH).to(tl.int32) << (8 * k)
    left, right = tl.zeros((LANES,), tl.uint32), tl.zeros((LANES,), tl.uint32)
    for k in tl.static_range(COLUMN_PLANES if EXPONENT > 0 else 0):
        plane_at = run + band_bytes * bands + _count(adjusted & ((1 << k) - 1), ARCH) * LANES + lane
        eight = load(plane_at, (adjusted >> k) & 1 != 0, 1, ARCH)
        left |= ((eight & 15) * 0x00204081 & ONES) << k
        right |= ((eight >> 4) * 0x00204081 & ONES) << k
    terms = (column_terms(low, left, EXPONENT), column_terms(low, right, EXPONENT))
    table = huffman.open_decoder_table(job[STREAM], ARCH)
    if ARCH > 0:
        shared.wait_for_fetches()
    last = words + (code_bytes - 4)
    reader = huffman.start_reading(words, last, tl.cumsum(lane_bits, 0) - lane_bits, coded, ARCH)

    band = tl.full((), 0, tl.int32)
    while band < bands:
        at = run + band * band_bytes + lane * 8
        planes: Words = ()
        for byte in tl.static_range(ITEM - 1):  # asked for early, to arrive while the codes are read
            planes += (_read_planes(at, varying, constant, byte, ARCH),)
        if coded:
            symbols, reader = huffman.read_band(table, reader, last, ARCH)
        else:
            symbols = _to_rows(_read_planes(at, varying, constant, ITEM - 1, ARCH), ARCH)
        by_byte: Words = ()
        for byte in tl.static_range(ITEM - 1):
            by_byte += (_to_rows(planes[byte], ARCH),)
        by_byte += (symbols,)
        for r in tl.range(8, loop_unroll_factor=8 if VECTORS and ARCH > 0 else 1):
            row: Words = ()
            for half in tl.static_range(2):
                quad: Words = ()
                for byte in tl.static_range(ITEM):
                    quad += (by_byte[byte][8 * half],)
                row += regroup(
                    from_symbols(quad, terms[half], EXPONENT, ARCH) if EXPONENT > 0 else quad, False, ARCH
                )
            store_items(
                job, walk, first + band * 8 * pitch, r * pitch + lane * 8, row, lane >= 0, ITEM, VECTORS, ARCH
            )
            later: Words = ()
            for byte in tl.static_range(ITEM):
                later += (next_row(by_byte[byte], by_byte[byte][0], by_byte[byte][8]),)
            by_byte = later
        band += 1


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
    BANDS: tl.constexpr = _most_bands(ITEM)
    let_next_start(ARCH)
    wait_for_previous(ARCH)
    job, walk, number = find_work(job, walk, FIELDS, STEPS, BATCH)
    block = (number * GOLDEN & 0xFFFF) * _blocks(job, ITEM) >> 16
    by_byte, bands = _read_block(job, walk, block, ITEM, EXPONENT, VECTORS, ARCH)[:2]
    thread, one = tl.arange(0, BANDS * LANES), tl.full((BANDS * LANES,), 1, tl.uint32)
    inside = thread < bands * LANES
    if _find_varying(by_byte[ITEM - 1 :], inside)[0]:
        counts = shared.allocate(4 * 256) if ARCH > 0 else job[WORKSPACE]
        if ARCH > 0:
            shared.store(counts + 4 * thread, one * 0, thread < 256, ARCH)
            tl.debug_barrier()
        symbols = by_byte[ITEM - 1]
        for _ in tl.range(8):
            for k in tl.static_range(8):
                shared.add(huffman.word_address(counts, symbols[k // 4 * 8], k % 4, ARCH), one, inside, ARCH)
            symbols = next_row(symbols, symbols[0], symbols[8])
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
    if block < _blocks(job, ITEM):
        _encode_block(job, walk, block, ITEM, EXPONENT, VECTORS, ARCH)
    else:
        _copy_remainder(job, walk, ITEM, True)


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
    if block < _blocks(job, ITEM):
        _decode_block(job, walk, block, ITEM, EXPONENT, VECTORS, ARCH)
    else:
        _copy_remainder(job, walk, ITEM, False)


def _block_threads(constants: tuple[int, ...]) -> int:
    return int(_most_bands(constants[0])) * layout.LANES


def _encoder_registers(constants: tuple[int, ...]) -> int:
    item, _, vectors, *_ = constants
    return 64 if item < 4 and vectors else 128


def _decoder_registers(constants: tuple[int, ...]) -> int:
    _, _, vectors, *_ = constants
    return 168 if vectors else 255


ENCODE = (
    Kernel(start_kernel, 256),
    Kernel(sample_kernel, _block_threads, overlaps=True),
    Kernel(code_kernel, 256, overlaps=True),
    Kernel(encode_kernel, _block_threads, overlaps=True, registers=_encoder_registers),
)
DECODE = (Kernel(decode_kernel, LANES.value, overlaps=True, registers=_decoder_registers),)
