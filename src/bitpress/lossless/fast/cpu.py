"""The fast level's Numba kernels: the Triton kernels' arithmetic on eight columns to an int64.

Each step is a plain loop over one block, which LLVM vectorises. The steps meet in a workspace of
strips, each a byte for every column, whose fixed distances tell LLVM that they do not overlap.
"""

from typing import Any

import numpy as np

from bitpress._core.host import (
    Row,
    copy,
    fetch_add,
    inlined,
    kernel,
    move_items,
    part,
    pointer,
    popcount,
    stack_bytes,
    trailing_zeros,
    transpose,
)
from bitpress.lossless.fast.layout import (
    BLOCK,
    COLUMNS,
    FIELDS,
    GRANULE,
    LENGTH_MASK,
    LENGTH_SHIFT,
    MASKS,
    MODE_SHIFT,
    OFFSET_SHIFT,
    RECORDS_AT,
    REMAINDER_AT,
    ROWS,
    VERBATIM,
    WINDOW_DROP,
    ZERO_SHARE,
)
from bitpress.lossless.stream import COUNT, FIXED, HEAD, LINE, ROOM, RUNS, STREAM, TAG, VALUES

GRAIN = 128  # the fewest programs that repay waking another thread

# The workspace's strips: 8 rows of fields, their 8 planes, 3 code planes, the plane of escapes,
# and the top 16 bits of one row's values.
PLANES, CODES, ESCAPED, TOPS, STRIPS = 8, 16, 19, 20, 22
WORDS = COLUMNS // 8
STRIP_BYTES = STRIPS * COLUMNS
BLOCK_BYTES = 4 * BLOCK
FOUND = 2 * (BLOCK + 4)
# Threads claim room for the runs of this many blocks at once, and so rarely meet at the cursor.
GROUP = 16
STAGING = GROUP * 5 * COLUMNS + 4  # padding is written a whole word at a time


@part
def _transpose(work: int, source: int, target: int, columns: int) -> None:
    """Eight strips of rows to planes, or back."""
    transpose(work + source * COLUMNS, work + target * COLUMNS, columns, COLUMNS)


@part
def _split(values: int, record: int, work: int, columns: int, item: int) -> None:
    """Sends the fields to the workspace, and the rest of each value to the record."""
    tops, top_pairs = pointer(work + TOPS * COLUMNS, np.uint16), pointer(work + TOPS * COLUMNS, np.uint32)
    for r in range(ROWS):
        words, lows = (
            pointer(values + r * columns * item, np.uint32),
            pointer(record + 2 * r * columns, np.uint16),
        )
        if item == 2:
            for i in range(columns >> 1):
                top_pairs[i] = (words[i] << 1) | (words[i] >> 31)
        else:
            for i in range(columns):
                word = words[i]
                lows[i], tops[i] = (word << 1) | (word >> 31), word >> 15
        fields = pointer(work + r * COLUMNS, np.uint8)
        rests = pointer(record + ((item - 2) * ROWS + r) * columns, np.uint8)
        for i in range(columns):
            rests[i], fields[i] = tops[i], tops[i] >> 8


@part
def _merge(values: int, record: int, work: int, columns: int, item: int) -> None:
    """The inverse of `_split`."""
    tops, top_pairs = pointer(work + TOPS * COLUMNS, np.uint16), pointer(work + TOPS * COLUMNS, np.uint32)
    for r in range(ROWS):
        fields = pointer(work + r * COLUMNS, np.uint8)
        rests = pointer(record + ((item - 2) * ROWS + r) * columns, np.uint8)
        for i in range(columns):
            tops[i] = rests[i] | fields[i] << 8
        words, lows = (
            pointer(values + r * columns * item, np.uint32),
            pointer(record + 2 * r * columns, np.uint16),
        )
        if item == 2:
            for i in range(columns >> 1):
                words[i] = (top_pairs[i] >> 1) | (top_pairs[i] << 31)
        else:
            for i in range(columns):
                words[i] = (lows[i] << 31) | (tops[i] << 15) | (lows[i] >> 1)


@inlined
def _exponent_plane(x: Any, j: int, k: int, bits: int) -> int:
    return x[(PLANES + 8 - bits + k) * WORDS + j] if k < bits else 0


@inlined
def _zeros(x: Any, j: int, bits: int) -> int:
    some = 0
    for k in range(8):
        some |= _exponent_plane(x, j, k, bits)
    return ~some


@inlined
def _add_bit(a: int, number: int, k: int, carry: int) -> tuple[int, int]:
    """Adds bit k of `number` and a plane of carries to a plane; returns the sum and the next carries."""
    b = -((number >> k) & 1)
    return a ^ b ^ carry, (a & b) | (carry & (a | b))


@inlined
def _sample(fields: int, bits: int) -> int:
    """The low byte's exponent plus MASKS, which wraps masks round to below zero's."""
    return ((fields >> 8 - bits) + MASKS) & ((1 << bits) - 1)


@inlined
def _pick_window(work: int, columns: int, bits: int) -> tuple[int, int]:
    """The window's low end, and whether zeros get a code (1 or 0)."""
    rows, x, lane = pointer(work, np.int32), pointer(work, np.int64), COLUMNS // 4
    total = lanes = zeros = 0
    for i in range(columns >> 2):
        a, b = _sample(rows[i], bits), _sample(rows[3 * lane + i] >> 8, bits)
        c, d = _sample(rows[5 * lane + i] >> 16, bits), _sample(rows[6 * lane + i] >> 24, bits)
        top = max(a, b, c, d, MASKS) - MASKS
        total += top
        lanes += top > 0
    for j in range(columns >> 3):
        zeros += popcount(_zeros(x, j, bits))
    zero_code, lanes = int(zeros * ZERO_SHARE > ROWS * columns), max(lanes, 1)
    return ((2 * total + lanes) // (2 * lanes) + zero_code - WINDOW_DROP) & ((1 << bits) - 1), zero_code


@inlined
def _to_codes(work: int, columns: int, bits: int) -> int:
    """Fills the code and escape planes. Returns the block's index entry, less its offset."""
    low, zero_code = _pick_window(work, columns, bits)
    x, escapes = pointer(work, np.int64), 0
    for j in range(columns >> 3):
        d0, carry = _add_bit(_exponent_plane(x, j, 0, bits), -low, 0, 0)
        d1, carry = _add_bit(_exponent_plane(x, j, 1, bits), -low, 1, carry)
        d2, carry = _add_bit(_exponent_plane(x, j, 2, bits), -low, 2, carry)
        outside = d2 & d1 & (d0 | -zero_code)
        for k in range(3, bits):
            high, carry = _add_bit(_exponent_plane(x, j, k, bits), -low, k, carry)
            outside |= high
        zeros = _zeros(x, j, bits) & -zero_code
        x[CODES * WORDS + j] = (d0 | outside) & ~zeros
        x[(CODES + 1) * WORDS + j] = d1 | outside | zeros
        x[(CODES + 2) * WORDS + j] = d2 | outside | zeros
        x[ESCAPED * WORDS + j] = outside & ~zeros
        escapes += popcount(outside & ~zeros)
    if escapes > (bits - 3) * columns:
        return VERBATIM << MODE_SHIFT | (bits - 3) * columns << LENGTH_SHIFT
    return low | zero_code << MODE_SHIFT | escapes << LENGTH_SHIFT


@inlined
def _from_codes(work: int, columns: int, low: int, zero_code: int, bits: int) -> int:
    """Fills the exponent and escape planes. Returns the number of escapes."""
    x, escapes, first = pointer(work, np.int64), 0, PLANES + 8 - bits
    for j in range(columns >> 3):
        c0, c1, c2 = x[CODES * WORDS + j], x[(CODES + 1) * WORDS + j], x[(CODES + 2) * WORDS + j]
        keep, carry = ~(c2 & c1 & -zero_code), 0
        for k in range(bits):
            total, carry = _add_bit(c0 if k == 0 else c1 if k == 1 else c2 if k == 2 else 0, low, k, carry)
            x[(first + k) * WORDS + j] = total & keep
        x[ESCAPED * WORDS + j] = c0 & c1 & c2
        escapes += popcount(c0 & c1 & c2)
    return escapes


@part
def _move_escapes(work: int, run: int, columns: int, encode: bool) -> None:
    x, found, count = pointer(work, np.int64), pointer(stack_bytes(FOUND), np.uint16), 0
    for j in range(columns >> 3):
        escaped, at = x[ESCAPED * WORDS + j], count
        count += popcount(escaped)
        while True:  # four at a time, needed or not, which keeps the branch predictable
            for k in range(4):
                found[at + k] = 64 * j + trailing_zeros(escaped)
                escaped &= escaped - 1
            if not escaped:
                break
            at += 4
    fields, stored = pointer(work, np.uint8), pointer(run, np.uint8)
    for i in range(count):
        place = (found[i] & 7) * COLUMNS + (found[i] >> 3)
        if encode:
            stored[i] = fields[place]
        else:
            fields[place] = stored[i]


@part
def _move_strips(work: int, first: int, count: int, packed: int, columns: int, encode: bool) -> None:
    for k in range(count):
        strip, stored = work + (first + k) * COLUMNS, packed + k * columns
        copy(stored if encode else strip, strip if encode else stored, columns)


@inlined
def _length(entry: int) -> int:
    return (entry >> LENGTH_SHIFT) & LENGTH_MASK


@inlined
def _padded_length(entry: int) -> int:
    return (_length(entry) + 3) & -4


@inlined
def _offset(entry: int) -> int:
    return 4 * ((entry >> OFFSET_SHIFT) & ((1 << 64 - OFFSET_SHIFT) - 1))


@inlined
def _mode(entry: int) -> int:
    return (entry >> MODE_SHIFT) & 3


@part
def _encode_block(values: int, record: int, run: int, columns: int, item: int, bits: int) -> int:
    """Returns the block's index entry, less its offset."""
    work, planes = stack_bytes(STRIP_BYTES), record + (item - 1) * ROWS * columns
    _split(values, record, work, columns, item)
    _transpose(work, 0, PLANES, columns)
    entry = _to_codes(work, columns, 8) if bits == 8 else _to_codes(work, columns, 5)
    _move_strips(work, PLANES, 8 - bits, planes + 3 * columns, columns, True)
    if _mode(entry) == VERBATIM:
        _move_strips(work, PLANES + 8 - bits, 3, planes, columns, True)
        _move_strips(work, PLANES + 11 - bits, bits - 3, run, columns, True)
    else:
        _move_strips(work, CODES, 3, planes, columns, True)
        pointer(run + (_length(entry) & -4), np.int32)[0] = 0
        _move_escapes(work, run, columns, True)
    return entry


@part
def _decode_block(values: int, record: int, run: int, entry: int, columns: int, item: int, bits: int) -> bool:
    """Returns whether the entry agrees with the record."""
    work, planes = stack_bytes(STRIP_BYTES), record + (item - 1) * ROWS * columns
    mode = _mode(entry)
    _move_strips(work, PLANES, 8 - bits, planes + 3 * columns, columns, False)
    if mode >= VERBATIM:
        if mode > VERBATIM or _length(entry) != (bits - 3) * columns:
            return False
        _move_strips(work, PLANES + 8 - bits, 3, planes, columns, False)
        _move_strips(work, PLANES + 11 - bits, bits - 3, run, columns, False)
    else:
        _move_strips(work, CODES, 3, planes, columns, False)
        if bits == 8:
            escapes = _from_codes(work, columns, entry, mode, 8)
        else:
            escapes = _from_codes(work, columns, entry, mode, 5)
        if escapes != _length(entry):
            return False
    _transpose(work, PLANES, 0, columns)
    if mode < VERBATIM:
        _move_escapes(work, run, columns, False)
    _merge(values, record, work, columns, item)
    return True


@inlined
def _blocks(job: Row) -> int:
    return ((job[COUNT] & -GRANULE) + BLOCK - 1) // BLOCK


@inlined
def _columns(job: Row, block: int) -> int:
    return min((job[COUNT] & -GRANULE) - block * BLOCK, BLOCK) // ROWS


@inlined
def _record(job: Row, block: int, item: int, bits: int) -> int:
    return job[STREAM] + job[RECORDS_AT] + block * COLUMNS * (8 * item - (bits - 3 if bits else 0))


@inlined
def _in_place(job: Row, block: int, item: int) -> int:
    """The address of a block's values if they can be read as aligned words, else 0."""
    usable = len(job) == FIELDS + 1 and job[FIELDS] == 1 and job[VALUES] % 4 == 0
    return job[VALUES] + block * BLOCK * item if usable else 0


@part
def _move_plain(job: Row, first: int, stop: int, item: int, bits: int, encode: bool) -> None:
    """Copies what programs `first` to `stop` store as it is."""
    walk, in_blocks = job[FIELDS:], job[COUNT] & -GRANULE
    if bits == 0:
        count = min(stop * BLOCK, in_blocks) - first * BLOCK
        move_items(job[VALUES], walk, item, first * BLOCK, count, _record(job, first, item, 0), encode)
    if stop > _blocks(job):
        flat = job[STREAM] + job[REMAINDER_AT]
        move_items(job[VALUES], walk, item, in_blocks, job[COUNT] - in_blocks, flat, encode)


@part
def _encode_part(job: Row, first: int, stop: int, item: int, bits: int) -> None:
    _move_plain(job, first, stop, item, bits, True)
    gathered, staging = stack_bytes(BLOCK_BYTES), stack_bytes(STAGING)
    index, stop = pointer(job[STREAM] + HEAD, np.int64), min(stop, _blocks(job)) if bits else 0
    for group in range(first, stop, GROUP):
        used = 0
        for block in range(group, min(group + GROUP, stop)):
            columns, values = _columns(job, block), _in_place(job, block, item)
            if not values:
                values = gathered
                move_items(job[VALUES], job[FIELDS:], item, block * BLOCK, ROWS * columns, values, True)
            entry = _encode_block(
                values, _record(job, block, item, bits), staging + used, columns, item, bits
            )
            index[block] = entry | used << OFFSET_SHIFT - 2
            used += _padded_length(entry)
        offset = fetch_add(job[STREAM], used) - job[FIXED]
        copy(job[RUNS] + offset, staging, used)
        for block in range(group, min(group + GROUP, stop)):
            index[block] += offset << OFFSET_SHIFT - 2


@part
def _decode_part(job: Row, first: int, stop: int, item: int, bits: int) -> bool:
    _move_plain(job, first, stop, item, bits, False)
    staging, index = stack_bytes(BLOCK_BYTES), pointer(job[STREAM] + HEAD, np.int64)
    for block in range(first, min(stop, _blocks(job)) if bits else 0):
        entry, columns, values = index[block], _columns(job, block), _in_place(job, block, item)
        if _offset(entry) + _length(entry) > job[ROOM]:
            return False
        record, run = _record(job, block, item, bits), job[RUNS] + _offset(entry)
        if not _decode_block(values or staging, record, run, entry, columns, item, bits):
            return False
        if not values:
            move_items(job[VALUES], job[FIELDS:], item, block * BLOCK, ROWS * columns, staging, False)
    return True


@part
def _start(job: Row) -> None:
    """Writes the stream's head, and zeroes its padding."""
    words = pointer(job[STREAM], np.int64)
    for k in range((job[RECORDS_AT] - LINE) // 8, job[RECORDS_AT] // 8):
        words[k] = 0
    words[0], words[1] = job[FIXED], job[TAG]


@kernel
def encode(jobs: Row, starts: Row, first: int, stop: int, step: int, item: int, bits: int) -> None:
    """Runs a step's programs `first` to `stop`, of which job k has those from starts[k] to starts[k + 1]."""
    for k in range(len(jobs)):
        a, b = max(first, starts[k]), min(stop, starts[k + 1])
        if a < b and step == 0:
            _start(jobs[k])
        elif a < b:
            _encode_part(jobs[k], a - starts[k], b - starts[k], item, bits)


@kernel
def decode(jobs: Row, starts: Row, first: int, stop: int, item: int, bits: int) -> int:
    """As `encode`. Returns the number of a job that is damaged, or -1."""
    for k in range(len(jobs)):
        a, b = max(first, starts[k]), min(stop, starts[k + 1])
        if a < b and not _decode_part(jobs[k], a - starts[k], b - starts[k], item, bits):
            return k
    return -1


@part
def decode_range(job: Row, start: int, count: int, target: int, item: int, bits: int) -> bool:
    """Decodes the blocks that some values lie in, with the first block at `target`. Changes `job`."""
    first, stop = start // BLOCK, (start + count - 1) // BLOCK + 1
    job[VALUES] = target - first * BLOCK * item
    return _decode_part(
        job, first, _blocks(job) + 1 if start + count > job[COUNT] & -GRANULE else stop, item, bits
    )


@kernel
def decode_rows(job: Row, named: Row, columns: int, span: int, item: int, bits: int) -> bool:
    """As the Triton kernel. Returns whether the stream was sound."""
    target = job[VALUES]
    for k in range(len(named)):
        if not decode_range(job, named[k] * columns, columns, target + k * span * BLOCK * item, item, bits):
            return False
    return True


@kernel
def order_runs(job: Row, target: int, item: int, bits: int) -> bool:
    """Copies the runs to `target` in block order and rewrites the index. Returns whether they add up."""
    index, used = pointer(job[STREAM] + HEAD, np.int64), 0
    for block in range(_blocks(job) if bits else 0):
        entry = index[block]
        length = _padded_length(entry)
        if max(_offset(entry), used) + length > job[ROOM]:
            return False
        copy(target + used, job[RUNS] + _offset(entry), length)
        index[block] = entry & (1 << OFFSET_SHIFT) - 1 | used << OFFSET_SHIFT - 2
        used += length
    return used == job[ROOM]


@kernel
def is_sound(job: Row, item: int, bits: int) -> bool:
    """Whether the runs lie in block order, fill their room, and each hold what their block needs."""
    index, used = pointer(job[STREAM] + HEAD, np.int64), 0
    for block in range(_blocks(job) if bits else 0):
        entry, columns = index[block], _columns(job, block)
        needed, words = (bits - 3) * columns, columns >> 3
        if _mode(entry) < VERBATIM:
            codes, needed = (
                pointer(_record(job, block, item, bits) + (item - 1) * ROWS * columns, np.int64),
                0,
            )
            for j in range(words):
                needed += popcount(codes[j] & codes[words + j] & codes[2 * words + j])
        if _mode(entry) > VERBATIM or _length(entry) != needed or _offset(entry) != used:
            return False
        used += _padded_length(entry)
    return used == job[ROOM]
