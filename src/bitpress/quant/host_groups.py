"""Numba helpers for runs of values in groups."""

import numpy as np

from bitpress._core import kinds
from bitpress._core.host import fill_16, inlined, part, pointer
from bitpress._core.host_elements import widen

RUN = 1024  # values that a CPU kernel holds as float32 at a time
RUN_BYTES = 4 * RUN + 128


@inlined
def groups_of(first: int, count: int, length: int) -> tuple[int, int]:
    """The first group and the number of groups that a run touches. Length 0 means one group of all."""
    return (first // length, (first + count - 1) // length - first // length + 1) if length else (0, 1)


@part
def repeat(source: int, first: int, count: int, length: int, target: int) -> None:
    """From a float32 for each group of `groups_of`, to one for each value. Writes up to 15 more."""
    x = pointer(source, np.float32)
    if 0 < length <= 16 and first % length == 0:
        for group in range(-(-count // length)):
            fill_16(target + 4 * group * length, x[group])
        return
    group, at, stop = 0, 0, length - first % length if length else count
    while at < count:
        value, stop = x[group], min(stop, count)
        while at < stop:
            fill_16(target + 4 * at, value)
            at += 16
        group, at, stop = group + 1, stop, stop + length


@inlined
def first_scale(row: int, block_rows: int, across: int, tiled: bool) -> int:
    """The place of a row's first scale in a matrix that has `across` for each row."""
    down = row // block_rows if block_rows else 0
    return (down & -128) * across + (down & 31) * 16 + (down >> 5 & 3) * 4 if tiled else down * across


@part
def per_group(base: int, kind: int, tiled: bool, group: int, count: int, spare: int, target: int) -> None:
    """Scales or zero points as float32, from the address of their row's first."""
    size = kind % kinds.WIDTHS // 8
    if tiled:
        x, y = pointer(base, np.uint8), pointer(spare, np.uint8)
        for i in range(count):
            y[i] = x[((group + i) >> 2) * 512 + ((group + i) & 3)]
    widen(spare if tiled else base + group * size, kind, count, target)
