"""Triton device functions that gather the warps' sums in shared memory. job.py has their layout."""

import triton
import triton.language as tl

from bitpress._core import kinds, shared
from bitpress._core.device import Words, pointer
from bitpress._core.elements import as_bits, as_float
from bitpress._core.numbers import load_number, store_values
from bitpress.matmul import job


@triton.jit
def find_room(scratch: tl.tensor, lane: tl.tensor, BYTES: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    if ARCH > 0:
        if scratch != 0:  # never; the reduction is for `shared.granted`
            tl.store(pointer(scratch, tl.int32), tl.min(lane, 0))
        room = shared.granted(BYTES)
    else:
        room = scratch.to(tl.int64)
    return room


@triton.jit
def zeros(lane: tl.tensor, COUNT: tl.constexpr) -> Words:
    sums: Words = ()
    for _ in tl.static_range(COUNT):
        sums += (tl.zeros(lane.shape, tl.float32),)
    return sums


@triton.jit
def _own(wanted: tl.tensor, X_ROWS: tl.constexpr, PARTS: tl.constexpr) -> Words:
    """Where a lane's first two sums lie in a slot that PARTS neighbouring warps share, if it has any."""
    lane = tl.arange(0, wanted.shape[0])
    if X_ROWS < 8:
        place = lane // 32 % PARTS * (X_ROWS * job.ROW) + lane % 32 * 8
        wanted &= lane % 32 < 4 * X_ROWS
    else:
        place = lane % (32 * PARTS) * 8
    return place, wanted


@triton.jit
def put(
    slot: tl.tensor,
    sums: Words,
    wanted: tl.tensor,
    X_ROWS: tl.constexpr,
    PARTS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    own, wanted = _own(wanted, X_ROWS, PARTS)
    for k in tl.static_range((X_ROWS + 7) // 8):
        both = as_bits(sums[2 * k]).to(tl.uint64) | as_bits(sums[2 * k + 1]).to(tl.uint64) << 32
        shared.store(slot + (k * PARTS * 8 * job.ROW + own), both, wanted, ARCH)


@triton.jit
def take(
    slot: tl.tensor,
    others: Words,
    wanted: tl.tensor,
    X_ROWS: tl.constexpr,
    PARTS: tl.constexpr,
    ARCH: tl.constexpr,
) -> Words:
    """What a lane has `put` in a slot, or else `others`."""
    own, wanted = _own(wanted, X_ROWS, PARTS)
    sums: Words = ()
    for k in tl.static_range((X_ROWS + 7) // 8 * 2):
        place = slot + (k // 2 * PARTS * 8 * job.ROW + k % 2 * 4 + own)
        sums += (as_float(shared.load_if(place, wanted, as_bits(others[k]), ARCH)),)
    return sums + others[len(sums) :]


@triton.jit
def fold(full: tl.tensor, slot: tl.tensor, lane: tl.tensor, ARCH: tl.constexpr) -> None:
    """Adds the sums in a `full` slot to one with a word for each lane, four warps to one."""
    total = as_float(shared.read(slot + lane * 4, 32, ARCH))
    for warp in tl.static_range(4):
        total += as_float(shared.read(full + (lane // 64 * 1024 + lane % 64 * 4) + warp * 256, 32, ARCH))
    shared.store(slot + lane * 4, as_bits(total), lane >= 0, ARCH)


@triton.jit
def finish(
    addresses: Words,
    sizes: Words,
    first_slot: tl.tensor,
    slots: tl.tensor,
    places: Words,
    factor: tl.tensor,
    KIND: tl.constexpr,
    TURNED: tl.constexpr,
    X_ROWS: tl.constexpr,
    PARTS: tl.constexpr,
    WARPS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Adds the warps' sums in order, and writes them times `factor` plus the bias.

    Row n of a slot's tile is the weight's row `first + (slot // span * 8 + n) * period + slot % span`. Rows
    before `own` are another program's. With TURNED, a quad's sums are of one row of the weight, not of x.
    """
    EACH: tl.constexpr = 8 * min(X_ROWS, 8)  # sums that a warp has side by side
    out, bias, count, rows, out_step = addresses[1], addresses[2], sizes[0], sizes[2], sizes[4]
    first_x, first, own, span, period = places
    tl.debug_barrier()
    for start in tl.range(0, slots * (X_ROWS * 8), 32 * WARPS, num_stages=1):
        item = start + tl.arange(0, 32 * WARPS)
        slot, x_row = item // (X_ROWS * 8), first_x + item // 8 % X_ROWS
        row = first + (slot // span * 8 + item % 8) * period + slot % span
        inside = (slot < slots) & (x_row < count) & (row >= own) & (row < rows)
        within = item % 8 * 8 + item // 8 % 8 if TURNED else item % EACH
        part = first_slot + tl.where(inside, item // EACH * (PARTS * EACH * 4) + within * 4, 0)
        total = as_float(shared.read(part, 32, ARCH))
        for warp in tl.static_range(1, PARTS):
            total += as_float(shared.read(part + warp * EACH * 4, 32, ARCH))
        total = total * factor + load_number(bias, row, inside & (bias != 0), KIND, ARCH)
        store_values(
            out + (x_row * out_step + row) * (KIND % kinds.WIDTHS // 8), (total,), inside, KIND, ARCH
        )
