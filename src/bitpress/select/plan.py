"""Chooses kernels and their sizes from the shape and the hardware alone."""

import math
from functools import cache
from typing import NamedTuple

import torch

from bitpress.select import job

MAX_K = 4096
_MAX_LENGTH = 1 << 30
_SHORT_COLUMNS, _SHORT_K = 1024, 32
_LEAST_SPLIT_BYTES = 256 << 10  # shorter rows are read sooner than a second kernel starts
_SPARE_SHARED = 2048  # for Triton's own scans
WAVES = 1
WIDE, NARROW = 512, 256
SLACK, FLOOR = 2.7, 700


class Hardware(NamedTuple):
    processors: int
    shared_bytes: int  # 0 where a program's room lies in global memory


@cache
def hardware(device: torch.device) -> Hardware:
    if device.type != "cuda":  # Triton's interpreter
        return Hardware(8, 0)
    facts = torch.cuda.get_device_properties(device)
    return Hardware(
        facts.multi_processor_count, 0 if torch.version.hip else facts.shared_memory_per_block_optin
    )


class Shape(NamedTuple):
    """The sizes of `job.Variant`, or `lanes` 0 for the kernel for short rows."""

    lanes: int
    samples: int
    capacity: int
    chosen: int
    splits: int


def power_of_two(least: float) -> int:
    return 1 << max(math.ceil(least) - 1, 0).bit_length()


def guessed_rank(each: int, share: float) -> int:
    """The rank among the groups' best samples that becomes the threshold, as in `sieve._guess`."""
    hit = each * share / (1 + (each - 1) * share / 2)
    return min(
        int(job.GROUPS * hit + job.SIGMAS * math.sqrt(job.GROUPS * hit * (1 - hit)) + job.SKEW),
        job.GROUPS - 1,
    )


def choose(rows: int, columns: int, k: int, itemsize: int, sorts: bool, machine: Hardware) -> Shape | None:
    """None if the kernels do not serve these sizes."""
    if k > MAX_K or not columns or max(rows, columns) > _MAX_LENGTH:
        return None
    if columns <= _SHORT_COLUMNS and k <= _SHORT_K:
        return Shape(0, 0, 0, 0, 1)
    chosen, many = max(power_of_two(k), 32), rows > 2 * machine.processors
    lanes = 128 if columns <= 1024 and chosen <= 512 else NARROW if many and k <= 1024 else WIDE
    most = (
        (machine.shared_bytes or 1 << 20)
        - job.room_bytes(lanes, chosen, 0)
        - _SPARE_SHARED
        - 8 * chosen * sorts
    )
    most = min(most // 8 // 1024 * 1024, 16384)
    if columns <= min(max(2048, 2 * chosen), most):
        return Shape(lanes, 0, power_of_two(max(columns, 128)) if columns <= 4096 else most, chosen, 1)

    for samples in (1, 2, 4, 8, 16):
        each = max(min(samples * lanes // job.GROUPS, columns // (2 * k), columns // job.GROUPS), 1)
        hits = guessed_rank(each, k / columns) + 1
        expected = columns * (1 - (1 - hits / (job.GROUPS + 1)) ** (1 / each))
        if expected <= max(SLACK * k, FLOOR):
            break
    if 1.5 * expected > most:
        return None
    room = max(expected * (1 + 4.5 / math.sqrt(hits)), 3.5 * k, 1024)
    capacity = min(power_of_two(room), 3 * power_of_two(room / 3), most)
    tiles = -(-columns * itemsize // (lanes * job.VECTORS * 16))
    splits = 1
    while columns * itemsize >= _LEAST_SPLIT_BYTES and 2 * splits <= min(
        32, tiles, WAVES * machine.processors // rows
    ):
        splits *= 2
    return Shape(lanes, samples, capacity, chosen, splits)
