"""Starts the top-k kernels on rows of scores."""

from math import prod

import torch

from bitpress._core import backend, launch
from bitpress._core.checks import FLOATS
from bitpress._core.lazy import load
from bitpress._core.memory import allocator
from bitpress._core.walk import plan_walk
from bitpress.select import job, plan


def find_rows(shape: torch.Size, strides: tuple[int, ...], dim: int) -> tuple[int, int | None]:
    """How many there are, and the step between them, or None if they are not evenly spaced runs."""
    others = [pair for d, pair in enumerate(zip(shape, strides, strict=True)) if d != dim]
    walk = plan_walk([size for size, _ in others], [stride for _, stride in others])
    even = len(walk.steps) == 1 and (strides[dim] == 1 or shape[dim] <= 1)
    return prod(size for size, _ in others), walk.steps[0] if even else None


def prepare(
    device: torch.device,
    dtype: torch.dtype,
    rows: int,
    columns: int,
    row_step: int,
    k: int,
    largest: bool,
    result: int,
    inner: int,
    length_bytes: int = 0,
    pages: tuple[int, int, int] = (0, 0, 0),
) -> launch.Start | None:
    """Takes `job.Addresses`, with 0 for the scratch. None for sizes that are not served.

    `pages`: an entry's bytes, a page's size, a row's step.
    """
    machine = backend.hardware(device)
    shape = plan.choose(rows, columns, k, dtype.itemsize, machine)
    if shape is None:
        return None
    lanes, samples, run, capacity, chosen, splits = shape
    index_bits, programs = max(columns - 1, 31).bit_length(), rows * splits
    common = FLOATS[dtype], int(largest), result, length_bytes, pages[0]
    lists_at = rooms_at = scratch_bytes = 0
    if not lanes:
        kernels, grids = [load("bitpress.select.short").SHORT], [-(-rows * 32 // job.SHORT_LANES)]
        constants: tuple[int, ...] = (*common, index_bits)
    else:
        module, split = load("bitpress.select.kernels"), splits > 1
        constants = (*common, lanes, samples, run, capacity, chosen, int(split))
        kernels, grids = [module.SELECT], [rows]
        if split:
            kernels, grids = [module.SIEVE, module.SELECT], [programs, rows]
            lists_at = 4 * programs + -4 * programs % 256
            rooms_at = lists_at + 8 * capacity * programs
        rooms = 0 if machine.shared_bytes else programs * job.room_bytes(lanes, chosen, capacity)
        scratch_bytes = rooms_at + rooms
    sizes = tuple(
        job.Sizes(rows, columns, row_step, k, inner, *pages[1:], splits, index_bits, lists_at, rooms_at)
    )
    bound = launch.bind(device.index, kernels, grids, (sizes,), constants)
    if not scratch_bytes:
        return bound
    new_scratch = allocator((scratch_bytes,), torch.uint8, device)

    def start(addresses: tuple[int, ...]) -> None:
        # Each call has scratch of its own, which needs no clearing, so streams cannot disturb each other.
        scratch = new_scratch()
        bound((*addresses[:-1], scratch.data_ptr()))

    return start
