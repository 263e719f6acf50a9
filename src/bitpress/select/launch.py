"""Starts the top-k kernels on rows of scores."""

from collections.abc import Callable
from functools import lru_cache

import torch

from bitpress._core.checks import FLOATS
from bitpress._core.lazy import load
from bitpress.select import job, plan

# Takes the first five of `job.Addresses`.
Start = Callable[[int, int, int, int, int], None]


@lru_cache(4096)
def prepare(
    device: torch.device,
    dtype: torch.dtype,
    rows: int,
    columns: int,
    row_step: int,
    k: int,
    largest: bool = True,
    result: int = job.INDICES,
    inner: int = 1,
    length_bytes: int = 0,
    pages: tuple[int, int, int] = (0, 0, 0),
) -> Start | None:
    """None for sizes that are not served. `pages`: an entry's bytes, a page's size, a row's step."""
    machine = plan.hardware(device)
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
        module, constants = (
            load("bitpress.select.kernels"),
            (*common, lanes, samples, run, capacity, chosen, int(splits > 1)),
        )
        kernels, grids = [module.SELECT], [rows]
        if splits > 1:
            kernels, grids, lists_at = (
                [module.SIEVE, *kernels],
                [programs, *grids],
                4 * programs + -4 * programs % 256,
            )
            rooms_at = lists_at + 8 * capacity * programs
        rooms = 0 if machine.shared_bytes else programs * job.room_bytes(lanes, chosen, capacity)
        scratch_bytes = rooms_at + rooms
    sizes = tuple(
        job.Sizes(rows, columns, row_step, k, inner, *pages[1:], splits, index_bits, lists_at, rooms_at)
    )
    launcher, index = load("bitpress._core.launch"), device.index

    def start(*addresses: int) -> None:
        # Each call has scratch of its own, which needs no clearing, so streams cannot disturb each other.
        scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=device) if scratch_bytes else None
        last = 0 if scratch is None else scratch.data_ptr()
        launcher.launch(index, kernels, grids, ((*addresses, last), sizes), constants)

    return start
