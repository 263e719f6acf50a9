"""The Numba kernels for LZ4 blocks.

The lz4 package is no use for decoding here: it accepts a distance of 0, and cannot write in place.
As on a GPU, a block's codes are decoded to the end of its own output, and expanded from the front.
"""

import numpy as np

from bitpress._core import kinds
from bitpress._core.host import Row, copy, inlined, kernel, load_64, part, pointer, stack_bytes, store_64
from bitpress._core.host_elements import narrow, widen
from bitpress.quant.host_groups import RUN, RUN_BYTES, groups_of, repeat
from bitpress.quant.lz4 import job
from bitpress.quant.lz4.job import Addresses, Variant

CAUSES = (
    "",
    "it ends inside a sequence",
    "a match has a distance of 0, or starts before the block",
    "it holds more bytes than its count of values takes, or a match too near its end",
    "it holds fewer bytes than its count of values takes",
)
_SOUND, _CUT, _DISTANCE, _LONG, _SHORT = range(len(CAUSES))


@inlined
def _read_length(at: int, end: int, length: int) -> tuple[int, int]:
    """The position after a length's extra bytes, which is past `end` if they are cut short."""
    byte = 255 if length == 15 else 0
    while byte == 255:
        byte = np.int64(pointer(at, np.uint8)[0]) if at < end else 0
        at, length = at + 1, length + byte
    return at, length


@inlined
def _copy_match(to: int, distance: int, count: int, room: int) -> None:
    if count + 8 > room:
        for i in range(count):
            pointer(to, np.uint8)[i] = pointer(to - distance, np.uint8)[i]
        return
    done = 0
    if distance < 8:  # after eight single bytes, a multiple of the distance reaches back a whole word
        for i in range(8):
            pointer(to, np.uint8)[i] = pointer(to - distance, np.uint8)[i]
        done, distance = 8, 0xECA89880 >> (4 * distance) & 15
    while done < count:
        store_64(to + done, load_64(to + done - distance))
        done += 8


@inlined
def _decode(at: int, end: int, target: int, size: int) -> int:
    """Returns the number of a cause. With `target` 0, only checks."""
    out = 0
    while at < end:
        token = np.int64(pointer(at, np.uint8)[0])
        at, count = _read_length(at + 1, end, token >> 4)
        if at + count > end:
            return _CUT
        if out + count > size:
            return _LONG
        if target and count <= 32 and at + 32 <= end and out + 32 <= size:
            copy(target + out, at, 32)
        elif target:
            copy(target + out, at, count)
        at, out = at + count, out + count
        if at == end:
            return _SOUND if out == size else _SHORT
        if at + 2 > end:
            return _CUT
        distance = np.int64(pointer(at, np.uint8)[0]) | np.int64(pointer(at, np.uint8)[1]) << 8
        at, count = _read_length(at + 2, end, token & 15)
        count += job.MIN_MATCH
        if not 0 < distance <= out:
            return _DISTANCE
        if out > size - job.LAST_MATCH or out + count > size - job.LAST_LITERALS:
            return _LONG if at <= end else _CUT
        if target:
            _copy_match(target + out, distance, count, size - out)
        out += count
    return _CUT


@kernel
def check(data: int, table: Row, bits: int, first: int, stop: int) -> tuple[int, int]:
    """The first malformed block from `first` to `stop` and the number of its cause, which is 0 for none."""
    for block in range(first, stop):
        start, size = data + table[block, job.OFFSET], (table[block, job.COUNT] * bits + 7) >> 3
        cause = _decode(start, start + table[block, job.LENGTH], 0, size)
        if cause:
            return block, cause
    return stop, _SOUND


@part
def _expand(at: Addresses, variant: Variant, block: int, codes: int, first: int, count: int) -> None:
    values, few, many = stack_bytes(RUN_BYTES), stack_bytes(RUN_BYTES), stack_bytes(RUN_BYTES)
    x, y = pointer(values, np.float32), pointer(many, np.float32)
    for done in range(0, count, RUN):
        length = min(RUN, count - done)
        widen(codes + done * (variant.element % kinds.WIDTHS) // 8, variant.element, length, values)
        group, groups = groups_of(first + done, length, variant.group) if variant.group else (block, 1)
        zero = np.float32(0 if variant.has_zero_points else at.zero_points)
        if variant.has_zero_points:
            widen(at.zero_points + 2 * group, kinds.INT16, groups, few)
            repeat(few, first + done, length, variant.group, many)
            for i in range(length):
                x[i] -= y[i]
        widen(at.scales + group * (variant.scale % kinds.WIDTHS // 8), variant.scale, groups, few)
        repeat(few, first + done, length, variant.group, many)
        for i in range(length):
            x[i] = (x[i] - zero) * y[i]
        narrow(values, variant.out, length, at.out + (first + done) * (variant.out % kinds.WIDTHS // 8))


@kernel
def expand(at: Addresses, variant: Variant, table: Row, first: int, stop: int) -> tuple[int, int]:
    """Decodes and dequantizes blocks `first` to `stop`. Returns what `check` does."""
    for block in range(first, stop):
        start, number, count = (
            at.data + table[block, job.OFFSET],
            table[block, job.FIRST],
            table[block, job.COUNT],
        )
        size = (count * (variant.element % kinds.WIDTHS) + 7) >> 3
        codes = at.out + (number + count) * (variant.out % kinds.WIDTHS // 8) - size
        cause = _decode(start, start + table[block, job.LENGTH], codes, size)
        if cause:
            return block, cause
        _expand(at, variant, block, codes, number, count)
    return stop, _SOUND


@kernel
def gather(table: Row, offsets: Row, target: int, first: int, stop: int) -> None:
    """Copies blocks from the addresses in `table` to `offsets` after `target`."""
    for block in range(first, stop):
        copy(target + offsets[block], table[block, job.OFFSET], table[block, job.LENGTH])
