"""The Numba kernel of `topk_indices`.

Scores above a threshold join a list, in the order of their indices. When that is full, it is cut down to its
best k, whose least is the next threshold.
"""

from typing import Any

import numpy as np

from bitpress._core import kinds
from bitpress._core.host import inlined, kernel, part, pointer, stack_bytes
from bitpress._core.host_elements import widen
from bitpress._core.threads import spread

i32 = np.int32
_RUN, _GROUP = 512, 32  # scores that are widened at once, and that one test can pass over
_RUN_BYTES = 4 * _RUN
_GRAIN = 1 << 18  # scores that are worth a thread
_BELOW_ALL = -kinds.NAN


@inlined
def _count_from(keys: Any, count: int, least: int) -> int:
    total, edge = i32(0), i32(least)
    for i in range(count):
        total = i32(total + (keys[i] >= edge))
    return total


@part
def _keep_best(keys: Any, indices: Any, count: int, k: int) -> int:
    """Finds the threshold by halving, so that no order of the scores is slow, and returns it."""
    lowest, highest = keys[0], keys[0]
    for i in range(count):
        lowest, highest = min(lowest, keys[i]), max(highest, keys[i])
    low, high, above = (
        np.int64(lowest),
        highest + 1,
        0,
    )  # k or more keys reach `low`, and `above` reach `high`
    while high - low > 1:
        middle = (low + high) >> 1
        found = _count_from(keys, count, middle)
        low, high, above = (middle, high, above) if found >= k else (low, middle, found)
        if found == k:
            high, above = low, k
    kept, ties = 0, k - above
    for i in range(count):
        key = keys[i]
        keys[kept], indices[kept] = key, indices[i]
        is_tie = (key >= low) & (key < high) & (ties > 0)
        kept, ties = kept + ((key >= high) | is_tie), ties - is_tie
    return low


@part
def _select(scores: int, kind: int, length: int, k: int, keys: Any, indices: Any, room: int) -> int:
    """Leaves a row's best in `indices`, and returns their number."""
    widened = stack_bytes(_RUN_BYTES)
    run, count, threshold = pointer(widened, i32), 0, _BELOW_ALL
    for first in range(0, length, _RUN):
        size = min(_RUN, length - first)
        widen(scores + first * (kind % kinds.WIDTHS // 8), kind, size, widened)
        for i in range(size):  # to integers in the order of the scores
            magnitude = i32(run[i] & kinds.NAN)
            signed = i32(-magnitude) if run[i] < 0 else magnitude
            run[i] = i32(kinds.NAN) if magnitude > i32(kinds.INFINITY) else signed
        for group in range(0, size, _GROUP):
            some, stop = pointer(widened + 4 * group, i32), min(_GROUP, size - group)
            if threshold < kinds.NAN and (stop < _GROUP or _count_from(some, _GROUP, threshold + 1)):
                for i in range(stop):
                    keys[count], indices[count] = some[i], first + group + i
                    count += some[i] > threshold
                if count + _GROUP > room:
                    threshold, count = _keep_best(keys, indices, count, k), k
    if count > k:
        _keep_best(keys, indices, count, k)
    return min(count, k)


@inlined
def _integer(address: int, width: int, index: int) -> int:
    return pointer(address, np.int64)[index] if width == 8 else pointer(address, i32)[index]


@kernel
def _select_rows(at: tuple[int, ...], sizes: tuple[int, ...], scratch: Any, first: int, stop: int) -> None:
    scores, lengths, page_table, out = at
    kind, columns, row_step, k, length_bytes, page_bytes, page_size, page_step = sizes
    base, room = np.int64(scratch.ctypes.data), scratch.shape[1]
    keys, indices = pointer(base, i32), pointer(base + 4 * room, i32)
    for row in range(first, stop):
        length = min(_integer(lengths, length_bytes, row), columns) if length_bytes else columns
        start, chosen = scores + row * row_step * (kind % kinds.WIDTHS // 8), pointer(out + 4 * row * k, i32)
        count = _select(start, kind, length, k, keys, indices, room)
        for i in range(count):
            chosen[i] = indices[i]
        for i in range(count if page_bytes else 0):
            page = _integer(page_table, page_bytes, row * page_step + indices[i] // page_size)
            chosen[i] = -1 if page < 0 else page * page_size + indices[i] % page_size
        for i in range(count, k):
            chosen[i] = -1


def select(at: tuple[int, ...], rows: int, sizes: tuple[int, ...], owners: object) -> None:
    """`_select_rows` names the parts of `at` and of `sizes`."""
    columns, k = sizes[1], sizes[3]

    def work(first: int, stop: int) -> None:
        _select_rows(at, sizes, np.empty((2, 2 * min(k, columns) + 3 * _GROUP), i32), first, stop)

    spread(work, rows, _GRAIN // (columns + 1) + 1, owners)
