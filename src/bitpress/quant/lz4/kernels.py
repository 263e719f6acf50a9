"""The Triton kernel that decodes an LZ4 block a program and dequantizes it. job.py names its arguments.

Matches copy codes, never weights, so they may cross groups. The codes lie in WINDOW bytes of shared
memory or, if that is 0, at the end of the block's own output, whose weights then overwrite them from
the front.
"""

import triton
import triton.language as tl

from bitpress._core import kinds, shared
from bitpress._core.device import Words, funnel_right, pointer
from bitpress._core.elements import unpack
from bitpress._core.kernel import Kernel
from bitpress._core.numbers import load_number, store_values
from bitpress._core.warp import synchronise
from bitpress.quant.lz4 import job
from bitpress.quant.lz4.decoder import decode, read


@triton.jit
def _read_codes(
    memory: Words, first: tl.tensor, COUNT: tl.constexpr, BITS: tl.constexpr, ARCH: tl.constexpr
) -> Words:
    BYTES: tl.constexpr = (COUNT * BITS + 7) // 8
    at = first if BITS == 8 else first >> 1
    words: Words = ()
    for start in tl.static_range(0, BYTES, 4):
        word = read(memory, at + start, ARCH)
        for k in tl.static_range(1, min(BYTES - start, 4)):
            word |= read(memory, at + start + k, ARCH) << (8 * k)
        words += (word.to(tl.uint32),)
    if BITS == 4:  # a block that starts at an odd value has its units start in high nibbles
        last, by = read(memory, at + COUNT // 2, ARCH).to(tl.uint32), ((first & 1) * 4).to(tl.uint32)
        words = (
            funnel_right(last, words[0] if COUNT == 8 else words[0] | last << (COUNT // 2 * 8), by, ARCH),
        )
    return words


@triton.jit
def _expand(
    memory: Words,
    places: Words,
    first: tl.tensor,
    stop: tl.tensor,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    OUT: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_ZERO_POINTS: tl.constexpr,
    UNIT: tl.constexpr,
    DEPTH: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A block's values from `first` to `stop`, whole units of them."""
    out, scales, zero_points, into_group = places
    while first < stop:
        units: Words = ()
        for d in tl.static_range(DEPTH):
            at = first + (32 * d + tl.arange(0, 32)) * UNIT
            group = (into_group + at).to(tl.uint32) // GROUP if GROUP else at * 0
            scale = load_number(scales, group, at < stop, SCALE, ARCH)
            if HAS_ZERO_POINTS:
                zero = load_number(zero_points, group, at < stop, kinds.INT16, ARCH)
            else:
                zero = zero_points.to(tl.float32)
            codes = _read_codes(memory, tl.minimum(at, stop - UNIT), UNIT, ELEMENT % kinds.WIDTHS, ARCH)
            units += ((at, scale, zero, codes),)
        synchronise(ARCH)
        for d in tl.static_range(DEPTH):
            numbers = unpack(units[d][3], UNIT, ELEMENT)
            values: Words = ()
            for k in tl.static_range(UNIT):
                values += ((numbers[k] - units[d][2]) * units[d][1],)
            at = units[d][0]
            store_values(out + at.to(tl.int64) * (OUT % kinds.WIDTHS // 8), values, at < stop, OUT, ARCH)
        first += 32 * DEPTH * UNIT


@triton.jit
def lz4_kernel(
    addresses: Words,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    OUT: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_ZERO_POINTS: tl.constexpr,
    UNIT: tl.constexpr,
    WINDOW: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    out, data, table, scales, zero_points, damaged = addresses
    OUT_BYTES: tl.constexpr = OUT % kinds.WIDTHS // 8
    DEPTH: tl.constexpr = 8 if ARCH > 0 else 1
    block = tl.program_id(0)
    row = pointer(table, tl.int64) + block.to(tl.int64) * job.FIELDS
    length, count = tl.load(row + job.LENGTH).to(tl.int32), tl.load(row + job.COUNT).to(tl.int32)
    first = tl.load(row + job.FIRST)
    data += tl.load(row + job.OFFSET)
    out += first * OUT_BYTES
    size = count if ELEMENT == kinds.INT8 else (count + 1) >> 1

    if WINDOW > 0 and ARCH > 0:
        window = shared.allocate(WINDOW + WINDOW // 255 + 160)
        start = (size + size // 255 + job.SLACK + 32 - length + 15) & -16
        fetched = 0
        while fetched < length:
            at = fetched + tl.arange(0, 32) * 16
            shared.fetch(window + start + at, data + at, at < length, 16, ARCH)
            fetched += 32 * 16
        shared.wait_for_fetches(ARCH)
        memory: Words = (window,)
    else:
        start = size + 32
        memory = (out + count.to(tl.int64) * OUT_BYTES - size, data, size, start, start + length)

    if decode(memory, start, start + length, size, ARCH):
        group = first // GROUP if GROUP else block.to(tl.int64)
        scales += group * (SCALE % kinds.WIDTHS // 8)
        if HAS_ZERO_POINTS:
            zero_points += group * 2
        places = (out, scales, zero_points, (first - group * GROUP).to(tl.int32))
        head = tl.minimum((-first & (UNIT - 1)).to(tl.int32), count)
        tail = head + ((count - head) & -UNIT)
        if UNIT > 1:
            _expand(memory, places, head * 0, head, ELEMENT, SCALE, OUT, GROUP, HAS_ZERO_POINTS, 1, 1, ARCH)
        _expand(memory, places, head, tail, ELEMENT, SCALE, OUT, GROUP, HAS_ZERO_POINTS, UNIT, DEPTH, ARCH)
        if UNIT > 1:
            _expand(memory, places, tail, count, ELEMENT, SCALE, OUT, GROUP, HAS_ZERO_POINTS, 1, 1, ARCH)
    elif damaged != 0:
        tl.atomic_min(pointer(damaged, tl.int32), block, sem="relaxed")


LZ4 = Kernel(lz4_kernel, 32)
