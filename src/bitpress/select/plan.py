"""Chooses kernels and their sizes from the shape and the hardware alone."""

import math
from typing import NamedTuple

from bitpress._core.backend import Hardware
from bitpress._core.integers import power_of_two
from bitpress.select import job

MAX_K = 4096
_MAX_LENGTH = 1 << 30
_SHORT_COLUMNS, _SHORT_K = 1024, 32
_LEAST_SPLIT_BYTES = 256 << 10  # shorter rows are read sooner than a second kernel starts
_MOST_SINGLE_BYTES = 128 << 10  # in longer rows, the rest of a sample's memory leaves the cache unused
_SPARE_SHARED = 2048  # for Triton's own scans
# Vectors for each lane, and at each place.
_SAMPLINGS = [(1, 1), (1, 4), (1, 2), (2, 4), (2, 2), (4, 4), (4, 2), (8, 2)]
# Tuned on an H100: a program's lanes, and how many candidates are few enough, in multiples of k or at all.
_WIDE, _NARROW = 512, 256
_SINGLE_EXCESS, _RUN_EXCESS, _FEW = 3.2, 2.7, 400


class Shape(NamedTuple):
    """The sizes of `job.Variant`, or `lanes` 0 for the kernel for short rows."""

    lanes: int
    samples: int
    run: int
    capacity: int
    chosen: int
    splits: int


def _safe_rank(each: int, share: float) -> int:
    """The rank among the groups' best samples that becomes the threshold, as in `guess._safe_rank`."""
    hit = min(each * share / (1 + (each - 1) * share / 2), 1)
    return int(job.GROUPS * hit + job.SIGMAS * math.sqrt(job.GROUPS * hit * (1 - hit)) + job.SKEW)


def _passing(each: int, k: int, columns: int) -> tuple[float, float]:
    """How many independent scores pass a guess from up to `each` samples a group: usually, and rarely."""
    each = max(min(each, columns // (2 * k)), 1)
    hits = min(_safe_rank(each, k / columns) + 1, job.GROUPS)
    usual = columns * (1 - (1 - hits / (job.GROUPS + 1)) ** (1 / each))
    return usual, usual * (1 + 4.5 / math.sqrt(hits))


def choose(rows: int, columns: int, k: int, itemsize: int, machine: Hardware) -> Shape | None:
    """None if the kernels do not serve these sizes."""
    if k > MAX_K or not (columns and machine.processors) or max(rows, columns) > _MAX_LENGTH:
        return None
    if columns <= _SHORT_COLUMNS and k <= _SHORT_K:
        return Shape(0, 0, 0, 0, 0, 1)
    chosen, many = max(power_of_two(k), 32), rows > 2 * machine.processors
    lanes = 128 if columns <= 1024 and chosen <= 512 else _NARROW if many and k <= 1024 else _WIDE
    most = (machine.shared_bytes or 1 << 20) - job.room_bytes(lanes, chosen, 0) - _SPARE_SHARED
    most = min(most // 8 // 1024 * 1024, 16384 if k > 2048 else 12288)
    if most < chosen:
        return None
    if columns <= min(max(2048, 2 * chosen), most):
        return Shape(lanes, 0, 1, min(power_of_two(max(columns, 128)), most), chosen, 1)

    splits, row_bytes = 1, columns * itemsize
    if row_bytes >= _LEAST_SPLIT_BYTES and 2 * rows <= machine.processors:
        splits = min(power_of_two(machine.processors // rows + 1) // 2, 32)
        # Smaller tiles reach more processors.
        if row_bytes < splits * _WIDE * job.VECTORS * 16 and k <= _NARROW:
            lanes = _NARROW
        splits = min(splits, power_of_two(-(-row_bytes // (lanes * job.VECTORS * 16))))
    room = most if rows <= machine.processors else min(most, max(6 * chosen, 6144))
    # The cheapest samples whose close guess is close, and whose loose guess still tends to fit.
    for samples, run in _SAMPLINGS[row_bytes > _MOST_SINGLE_BYTES :]:
        vectors = samples * lanes // job.GROUPS
        loose = _passing(vectors // run, k, columns)
        close = _passing(vectors * 16 // itemsize, k, columns) if run > 1 else loose
        if (
            close[0] <= max((_RUN_EXCESS if run > 1 else _SINGLE_EXCESS) * k, _FEW)
            and (1.3 if k > 256 else 2) * loose[0] <= room
        ):
            break
    if 1.3 * close[0] > most:
        return None
    needed = math.ceil(max(close[1], min(loose[1], room), 3.5 * k, 1024))
    # Two programs on a processor hide each other's guessing and selecting.
    halved = (machine.shared_bytes // 2 - job.room_bytes(lanes, chosen, 0) - _SPARE_SHARED) // 4096 * 512
    most = min(most, halved) if rows > machine.processors and close[1] <= halved else most
    capacity = min(power_of_two(needed), 3 * power_of_two(-(-needed // 3)), most)
    return Shape(lanes, samples, run, capacity, chosen, splits)
