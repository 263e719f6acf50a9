"""The fast level's Triton kernels. A program codes one block, or copies the remainder.

Constants: ITEM is the bytes a value, EXPONENT its exponent bits (0: stored as it is), QUADS says
that four neighbouring values can be moved at once, and STEPS is the length of the walk.
"""

import triton
import triton.language as tl

from bitpress._core.access import load, load_words, store, store_words
from bitpress._core.device import (
    Words,
    isolate_bit,
    let_next_start,
    pointer,
    popcount,
    transpose,
    wait_for_previous,
)
from bitpress._core.kernel import Kernel
from bitpress.lossless.device_jobs import (
    COUNT,
    FIXED,
    HEAD,
    LINE,
    ROOM,
    RUNS,
    STREAM,
    TAG,
    VALUES,
    copy_items,
    find_work,
    has_tag,
    load_items,
    store_items,
)
from bitpress.lossless.fast import layout
from bitpress.lossless.fast.fields import (
    coded_fields,
    escaped_plane,
    merge_row,
    open_entry,
    run_offset,
    verbatim_fields,
)
from bitpress.lossless.fast.planes import pick_window, split_row, to_codes

BLOCK, GRANULE, LANES = map(tl.constexpr, (layout.BLOCK, layout.GRANULE, layout.COLUMNS // 4))
MODE_SHIFT, LENGTH_SHIFT = tl.constexpr(layout.MODE_SHIFT), tl.constexpr(layout.LENGTH_SHIFT)
OFFSET_SHIFT = tl.constexpr(layout.OFFSET_SHIFT)
VERBATIM = tl.constexpr(layout.VERBATIM)
REMAINDER_AT, RECORDS_AT, FIELDS = map(tl.constexpr, (layout.REMAINDER_AT, layout.RECORDS_AT, layout.FIELDS))


@triton.jit
def _record(job: Words, block: tl.tensor, ITEM: tl.constexpr, EXPONENT: tl.constexpr) -> tl.tensor:
    return job[STREAM] + job[RECORDS_AT] + block * (BLOCK // 8 * (8 * ITEM - EXPONENT + 3))


@triton.jit
def _encode_block(
    job: Words,
    walk: Words,
    block: tl.tensor,
    columns: tl.tensor,
    ITEM: tl.constexpr,
    EXPONENT: tl.constexpr,
    QUADS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    column = tl.arange(0, LANES) * 4
    inside = column < columns
    record = _record(job, block, ITEM, EXPONENT)
    rests = record + column + 8 * (ITEM - 2) * columns

    loaded: Words = ()
    for r in tl.static_range(8):
        loaded += (load_items(job, walk, block * BLOCK, r * columns + column, inside, ITEM, 4, QUADS, ARCH),)
    rows: Words = ()
    for r in tl.static_range(8):
        fields, rest, lows = split_row(loaded[r], ARCH)
        rows += (fields,)
        store(rests + r * columns, rest, inside, 4, ARCH)
        if ITEM == 4:
            store_words(record + 2 * column + 2 * r * columns, lows, inside, ARCH)

    planes = transpose(rows, ARCH)
    exponents = planes[8 - EXPONENT :]
    low, mode, zeros = pick_window(rows, exponents, inside, 8 * columns, ARCH)
    codes = to_codes(exponents, low, mode, zeros)
    escaped = tl.where(inside, escaped_plane(codes), 0)
    escapes = popcount(escaped, ARCH).to(tl.int32)
    length = tl.sum(escapes)
    verbatim = length > (EXPONENT - 3) * columns
    length = tl.minimum(length, (EXPONENT - 3) * columns)

    wait_for_previous(ARCH)
    padded = (length + 3) & -4
    offset = tl.atomic_add(pointer(job[STREAM], tl.int64), padded.to(tl.int64), sem="relaxed") - job[FIXED]
    for k in tl.static_range(11 - EXPONENT):
        plane = tl.where(verbatim, exponents[k], codes[k]) if k < 3 else planes[k - 3]
        store(rests + (8 + k) * columns, plane, inside, 4, ARCH)
    entry = tl.where(verbatim, VERBATIM << MODE_SHIFT, (low | (mode << MODE_SHIFT)).to(tl.int32))
    entry = (entry | (length << LENGTH_SHIFT)).to(tl.int64) | (offset << (OFFSET_SHIFT - 2))
    tl.store(pointer(job[STREAM] + HEAD + 8 * block, tl.int64), entry)

    run = job[RUNS] + offset
    if verbatim:
        for k in tl.static_range(EXPONENT - 3):
            store(run + column + k * columns, exponents[3 + k], inside, 4, ARCH)
    else:
        lane = tl.arange(0, LANES)
        tl.store(pointer(run + length + lane, tl.uint8), 0, length + lane < padded)
        at = run + (tl.cumsum(escapes, 0) - escapes)
        for bit in tl.static_range(32):
            hit = isolate_bit(escaped, bit, ARCH)
            store(at, rows[bit % 8] >> (bit // 8 * 8), hit != 0, 1, ARCH)
            at += (hit >> bit).to(tl.int64)


@triton.jit
def _decode_block(
    job: Words,
    walk: Words,
    block: tl.tensor,
    columns: tl.tensor,
    ITEM: tl.constexpr,
    EXPONENT: tl.constexpr,
    QUADS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    column = tl.arange(0, LANES) * 4
    inside = column < columns
    record = _record(job, block, ITEM, EXPONENT)
    rests = record + column + 8 * (ITEM - 2) * columns

    entry = tl.load(pointer(job[STREAM] + HEAD + 8 * block, tl.uint64))
    tagged = has_tag(job)
    stored: Words = ()
    for k in tl.static_range(11 - EXPONENT):
        stored += (load(rests + (8 + k) * columns, inside, 4, ARCH),)
    others: Words = ()
    for r in tl.static_range(8):
        lows = load_words(record + 2 * column + 2 * r * columns, inside, 2, ARCH) if ITEM == 4 else ()
        others += ((load(rests + r * columns, inside, 4, ARCH), lows),)

    mode, length = open_entry(entry)
    offset = run_offset(entry)
    run = job[RUNS] + offset
    sound = tl.broadcast_to(tagged & (offset + length <= job[ROOM]), (LANES,))
    if mode >= VERBATIM:
        sound &= (mode == VERBATIM) & (length == (EXPONENT - 3) * columns)
        from_run: Words = ()
        for k in tl.static_range(EXPONENT - 3):
            from_run += (load(run + column + k * columns, inside & sound, 4, ARCH),)
        fields = verbatim_fields(stored, from_run, ARCH)
    else:
        escaped = tl.where(inside, escaped_plane(stored), 0)
        escapes = popcount(escaped, ARCH).to(tl.int32)
        end = tl.cumsum(escapes, 0)
        sound &= end <= length
        escaped = tl.where(sound, escaped, 0)
        at = run + (end - escapes)
        found: Words = ()
        for bit in tl.static_range(32):
            hit = isolate_bit(escaped, bit, ARCH)
            found += (load(at, hit != 0, 1, ARCH),)
            at += (hit >> bit).to(tl.int64)
        coded, fields = coded_fields(stored, entry.to(tl.uint32), ARCH), ()
        for k in tl.static_range(8):
            word = coded[k]
            for byte in tl.static_range(4):
                word += found[k % 2 * 16 + byte * 4 + k // 2] << (8 * byte)
            fields += (word,)

    # What cannot be decoded comes out as all ones, which is NaN.
    poison = tl.where(sound, 0, -1).to(tl.uint32)
    marked: Words = ()
    for k in tl.static_range(8):
        marked += (fields[k] | poison,)
    for r in tl.static_range(8):
        rest, lows = others[r]
        if ITEM == 4:
            lows = (lows[0] | poison, lows[1] | poison)
        words = merge_row(marked, r, rest | poison, lows, ARCH)
        store_items(job, walk, block * BLOCK, r * columns + column, words, inside, ITEM, QUADS, ARCH)


@triton.jit
def _code(
    job: Words,
    walk: Words,
    block: tl.tensor,
    ITEM: tl.constexpr,
    EXPONENT: tl.constexpr,
    QUADS: tl.constexpr,
    ARCH: tl.constexpr,
    ENCODING: tl.constexpr,
) -> None:
    in_blocks = job[COUNT] & -GRANULE
    left = in_blocks - block * BLOCK
    if left <= 0:
        if ENCODING:
            wait_for_previous(ARCH)
        flat = job[STREAM] + job[REMAINDER_AT]
        copy_items(job, walk, in_blocks, job[COUNT] - in_blocks, flat, ITEM, GRANULE, 1, ENCODING)
    elif EXPONENT == 0:
        flat = job[STREAM] + job[RECORDS_AT] + block * (BLOCK * ITEM)
        copy_items(job, walk, block * BLOCK, left, flat, ITEM, BLOCK, 4 if QUADS else 1, ENCODING)
        if ENCODING:
            wait_for_previous(ARCH)
    else:
        step: tl.constexpr = _encode_block if ENCODING else _decode_block
        # A constant width folds into the addresses. Triton 3.6 for AMD hangs on the two like branches.
        if ARCH > 0 and QUADS and len(walk) == 1 and left >= BLOCK:
            step(job, walk, block, tl.full((), BLOCK // 8, tl.int32), ITEM, EXPONENT, QUADS, ARCH)
        elif ARCH > 0 and QUADS and len(walk) == 4 and walk[1] % BLOCK == 0:
            # A block of a contiguous page of whole blocks is like one of a plain tensor.
            page, whole = block * BLOCK // walk[1], tl.full((), BLOCK // 8, tl.int32)
            values = tl.load(pointer(job[VALUES], tl.int64) + page) - page * walk[1] * ITEM
            step((values,) + job[1:], walk[:1], block, whole, ITEM, EXPONENT, QUADS, ARCH)
        else:
            step(job, walk, block, tl.minimum(left, BLOCK).to(tl.int32) >> 3, ITEM, EXPONENT, QUADS, ARCH)


@triton.jit
def start_kernel(
    job: Words,
    walk: Words,
    ITEM: tl.constexpr,
    EXPONENT: tl.constexpr,
    QUADS: tl.constexpr,
    STEPS: tl.constexpr,
    BATCH: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Writes one stream's head, whose size then serves to hand out runs, and zeroes its padding."""
    let_next_start(ARCH)
    own = find_work(job, walk, FIELDS, STEPS, BATCH)[0]
    word = tl.arange(0, LINE // 8)
    last_line = own[RECORDS_AT] - LINE + 8 * word
    tl.store(pointer(own[STREAM] + last_line, tl.int64), 0, last_line >= HEAD)
    tl.store(pointer(own[STREAM], tl.int64), own[FIXED])
    tl.store(pointer(own[STREAM], tl.int64) + 1, own[TAG])


@triton.jit
def encode_kernel(
    job: Words,
    walk: Words,
    ITEM: tl.constexpr,
    EXPONENT: tl.constexpr,
    QUADS: tl.constexpr,
    STEPS: tl.constexpr,
    BATCH: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    work = find_work(job, walk, FIELDS, STEPS, BATCH)
    _code(work[0], work[1], work[2], ITEM, EXPONENT, QUADS, ARCH, True)


@triton.jit
def decode_kernel(
    job: Words,
    walk: Words,
    ITEM: tl.constexpr,
    EXPONENT: tl.constexpr,
    QUADS: tl.constexpr,
    STEPS: tl.constexpr,
    BATCH: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    wait_for_previous(ARCH)
    work = find_work(job, walk, FIELDS, STEPS, BATCH)
    _code(work[0], work[1], work[2], ITEM, EXPONENT, QUADS, ARCH, False)


@triton.jit
def rows_kernel(
    job: Words, rows: Words, ITEM: tl.constexpr, EXPONENT: tl.constexpr, ARCH: tl.constexpr
) -> None:
    """Decodes the blocks of each row in an int64 list or, without one, of the last `columns` values."""
    wait_for_previous(ARCH)
    named, columns, span, programs = rows
    job, walk, program = find_work(job, (tl.full((), 1, tl.int64),), FIELDS, 1, False)
    start = tl.load(pointer(named, tl.int64) + program // programs, named != 0, 0) * columns
    start = tl.where(named != 0, start, job[COUNT] - columns)
    first, last, blocks = start // BLOCK, start + columns - 1, tl.cdiv(job[COUNT] & -GRANULE, BLOCK)
    block = first + program % programs
    job = (job[0] + (program // programs * span - first) * (BLOCK * ITEM),) + job[1:]
    if (
        (start >= 0)
        & (block <= tl.where(last >= job[COUNT] & -GRANULE, blocks, last // BLOCK))
        & (last < job[COUNT])
    ):
        _code(job, walk, block, ITEM, EXPONENT, True, ARCH, False)


ENCODE = (Kernel(start_kernel, 32), Kernel(encode_kernel, LANES.value, overlaps=True))
# With 56 registers for bf16, nine programs fit a processor.
DECODE = (
    Kernel(decode_kernel, LANES.value, overlaps=True, registers={90: lambda c: 56 if c[:2] == (2, 8) else 0}),
)
ROWS = Kernel(rows_kernel, LANES.value, overlaps=True)
