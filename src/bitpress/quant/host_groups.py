"""Numba helpers for runs of values in groups."""

import numpy as np

from bitpress._core.host import inlined, part, pointer

RUN = 1024  # values that a CPU kernel holds as float32 at a time
RUN_BYTES = 4 * RUN + 128


@inlined
def groups_of(first: int, count: int, length: int) -> tuple[int, int]:
    """The first group and the number of groups that a run touches. Length 0 means one group of all."""
    return (first // length, (first + count - 1) // length - first // length + 1) if length else (0, 1)


@part
def repeat(source: int, first: int, count: int, length: int, target: int) -> None:
    """From a float32 for each group of `groups_of`, to one for each value. Writes up to 15 more."""
    x, y = pointer(source, np.float32), pointer(target, np.float32)
    group, at, stop = 0, 0, length - first % length if length else count
    while at < count:
        value, stop = x[group], min(stop, count)
        while at < stop:
            for k in range(16):
                y[at + k] = value
            at += 16
        group, at, stop = group + 1, stop, stop + length
