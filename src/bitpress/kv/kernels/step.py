"""The Compressor's kernels. state.py describes what they keep.

A sequence's tasks take turns at its entries, and change nothing that another one reads: new sums go to
the other side. The last to finish copies the newest tokens to the ring and moves the marks, unless one
of them found a fault or the slot has one that is yet to be raised.
"""

import triton
import triton.language as tl

from bitpress._core import kinds
from bitpress._core.access import load_words, prefetch, store_words
from bitpress._core.device import Words, let_next_start, pointer, wait_for_previous
from bitpress._core.elements import as_float
from bitpress._core.kernel import Kernel
from bitpress._core.numbers import store_values
from bitpress.kv import job
from bitpress.kv.kernels import entries, pooling
from bitpress.kv.kernels.pages import find_entry, open_cache
from bitpress.kv.kernels.pooling import CHANNELS, FOLD, SCAN, load_channels

COPY_DEPTH = tl.constexpr(4)  # vectors that a lane asks for at once


@triton.jit
def _report(
    faults: tl.tensor, alarm: tl.tensor, fault: tl.tensor, slot: tl.tensor, slot_count: tl.tensor
) -> None:
    place = tl.where((slot < 0) | (slot > slot_count), slot_count, slot)
    tl.store(pointer(faults, tl.int32) + place, fault, fault != 0)
    tl.store(pointer(alarm + fault * 0, tl.int32), 1, fault != 0)


@triton.jit
def _is_twice(slots: tl.tensor, batch: tl.tensor, slot: tl.tensor) -> tl.tensor:
    found, at = tl.zeros((SCAN,), tl.int32), 0
    while at < batch:
        some = at + tl.arange(0, SCAN)
        found += (tl.load(pointer(slots, tl.int32) + some, some < batch, -1) == slot).to(tl.int32)
        at += SCAN
    return tl.sum(found, 0) > 1


@triton.jit
def _fold_slots(
    sums: Words,
    first: tl.tensor,
    sequence: Words,
    INPUT: tl.constexpr,
    RATIO: tl.constexpr,
    WIDTH: tl.constexpr,
    RING: tl.constexpr,
    ARCH: tl.constexpr,
) -> Words:
    tokens, token_step, ring, start, ape, column = sequence
    IN: tl.constexpr = INPUT % kinds.WIDTHS // 8
    HALF: tl.constexpr = WIDTH if RATIO == 4 else 0
    STATE: tl.constexpr = WIDTH + HALF
    values: Words = ()
    raw: Words = ()
    for i in tl.static_range(FOLD):
        kept = ring + (first + i).to(tl.uint32) % RING * (2 * STATE * IN)
        row = tl.where(first + i < start, kept, tokens + (first + i - start) * token_step)
        row += (column + i // 4 * HALF) * IN
        values += (load_channels(row, first >= 0 if RATIO == 4 and i < 4 else None, INPUT, ARCH),)
        raw += (load_channels(row + STATE * IN, None, INPUT, ARCH),)
    gates: Words = ()
    for i in tl.static_range(FOLD):
        gates += (
            pooling.add_bias(raw[i], ape + (column + i // 4 * HALF) * 4, first + i, None, RATIO, STATE, ARCH),
        )
    return pooling.fold(sums, values, pooling.mask_absent(gates, first, RATIO))


@triton.jit
def _fetch_early(
    first: tl.tensor, stop: tl.tensor, sequence: Words, ITEM: tl.constexpr, ARCH: tl.constexpr
) -> None:
    tokens, token_step, _, start, _, column = sequence
    LANES: tl.constexpr = column.shape[0]
    LINES: tl.constexpr = LANES * ITEM // 16  # of a token
    for k in tl.static_range(ITEM // 2):
        line = tl.arange(0, LANES) + k * LANES
        position = first + line // LINES
        address = tokens + (position - start) * token_step + line % LINES * 128
        prefetch(address, (position >= start) & (position < stop), ARCH)


@triton.jit
def _fold_window(
    entry: tl.tensor,
    closes: tl.tensor,
    running: Words,
    sequence: Words,
    INPUT: tl.constexpr,
    RATIO: tl.constexpr,
    WIDTH: tl.constexpr,
    RING: tl.constexpr,
    AHEAD: tl.constexpr,
    ARCH: tl.constexpr,
) -> Words:
    """Goes on from the kept sums, to the window's end if it closes now, and keeps those at the new floor.

    AHEAD folds are fetched into the cache early.
    """
    old_sums, new_sums, folded, to_fold = running
    ITEM: tl.constexpr = INPUT % kinds.WIDTHS // 8
    at, end = tl.maximum(entry * RATIO, folded), (entry + 1) * RATIO
    stop = tl.where(closes, end, tl.where(to_fold < end, to_fold, at))
    sums = pooling.no_sums(WIDTH // CHANNELS)
    if (at % RATIO != 0) & (at < stop):
        sums = (
            load_channels(old_sums, None, kinds.F32, ARCH),
            load_channels(old_sums + WIDTH * 4, None, kinds.F32, ARCH),
            load_channels(old_sums + WIDTH * 8, None, kinds.F32, ARCH),
        )
    for k in tl.static_range(1, AHEAD):
        _fetch_early(at + k * FOLD, stop, sequence, ITEM, ARCH)
    while at < stop:
        if AHEAD:
            _fetch_early(at + AHEAD * FOLD, stop, sequence, ITEM, ARCH)
        sums = _fold_slots(sums, at, sequence, INPUT, RATIO, WIDTH, RING, ARCH)
        at += FOLD
        if (at == to_fold) & (at < end):
            for k in tl.static_range(3):
                store_values(new_sums + k * WIDTH * 4, sums[k], new_sums != 0, kinds.F32, ARCH)
    return sums


@triton.jit
def _copy_to_ring(
    sequence: Words, length: tl.tensor, BYTES: tl.constexpr, RING: tl.constexpr, ARCH: tl.constexpr
) -> None:
    """The newest tokens, of BYTES each."""
    tokens, token_step, ring, start, _, column = sequence
    LANES: tl.constexpr = column.shape[0]
    first, at = tl.maximum(start, length - RING), 0
    while at < (length - first) * BYTES:
        loaded: Words = ()
        for d in tl.static_range(COPY_DEPTH):
            offset = at + (tl.arange(0, LANES) + d * LANES) * 16
            position = first + offset // BYTES
            words = load_words(
                tokens + (position - start) * token_step + offset % BYTES, position < length, 4, ARCH
            )
            loaded += ((words, ring + (position % RING * BYTES + offset % BYTES), position < length),)
        for d in tl.static_range(COPY_DEPTH):
            store_words(loaded[d][1], loaded[d][0], loaded[d][2], ARCH)
        at += COPY_DEPTH * LANES * 16


@triton.jit
def step_kernel(
    addresses: Words,
    sizes: Words,
    cache_sizes: Words,
    INPUT: tl.constexpr,
    LAYOUT: tl.constexpr,
    RATIO: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    ROPE: tl.constexpr,
    HADAMARD: tl.constexpr,
    RING: tl.constexpr,
    RAGGED: tl.constexpr,
    AHEAD: tl.constexpr,
    LANES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    kv_score, slots, counts, block_table, ape, rms_weight, cos_sin = addresses[:7]
    rings, all_sums, all_marks, faults, kv_cache, alarm = addresses[7:]
    batch, tokens, token_step, eps_bits, positions, slot_count, shares, each = sizes
    TEAM: tl.constexpr = WIDTH // CHANNELS
    ENTRIES: tl.constexpr = LANES // TEAM
    TOKEN_BYTES: tl.constexpr = (4 if RATIO == 4 else 2) * WIDTH * (INPUT % kinds.WIDTHS // 8)
    lane = tl.arange(0, LANES)
    column = lane % TEAM * CHANNELS
    wait_for_previous(ARCH)
    let_next_start(ARCH)

    if RAGGED:
        b, turn, turns, row, _ = pooling.find_task(
            counts, counts * 0, (batch, tokens), shares, tl.program_id(0)
        )
        count = tl.load(pointer(counts, tl.int32) + b, b < batch, 0)
    else:
        turns, count = shares.to(tl.int32), each.to(tl.int32)
        b, turn = tl.program_id(0) // turns, tl.program_id(0) % turns
        row = b * each
    slot = tl.load(pointer(slots, tl.int32) + b, b < batch, -1)
    newest = count - 1 - lane // (TOKEN_BYTES // 128)  # on their way while the marks are read
    line = kv_score + (row + newest) * token_step + lane % (TOKEN_BYTES // 128) * 128
    prefetch(line, (newest >= 0) & (row + count <= tokens) & (turn == 0), ARCH)
    fault = tl.where(_is_twice(slots, batch, slot) & (slot >= 0), job.SLOT_TWICE, 0)
    fault = tl.where((count < 0) | ((count > 0) & (row + count > tokens)), job.BAD_COUNT, fault)
    fault = tl.where(slot >= slot_count, job.BAD_SLOT, fault)
    if (slot >= 0) & (fault == 0) & (count > 0):
        marks = pointer(all_marks, tl.int64) + slot.to(tl.int64) * job.MARKS
        start, floor = tl.load(marks + job.LENGTH).to(tl.int32), tl.load(marks + job.FLOOR).to(tl.int32)
        side, stuck = tl.load(marks + job.SIDE), tl.load(pointer(faults, tl.int32) + slot)
        gains = load_channels(rms_weight + column * 4, None, kinds.F32, ARCH)
        length = start + count
        new_floor = tl.maximum(floor, length - (RING - FOLD + 1))
        ring = rings + slot.to(tl.int64) * (RING * TOKEN_BYTES)
        sequence = (kv_score + row * token_step, token_step, ring, start, ape, column)
        cache = open_cache((kv_cache, block_table), cache_sizes, b)
        sums_at = all_sums + slot.to(tl.int64) * (24 * WIDTH) + column * 4
        running = (
            sums_at + side * (12 * WIDTH),
            sums_at + (1 - side) * (12 * WIDTH),
            floor & -FOLD,
            new_floor & -FOLD,
        )

        entry, stop, failed = start // RATIO, length // RATIO, lane * 0 + stuck
        if RATIO != 4:
            entry, stop = floor // RATIO, tl.maximum(stop, tl.cdiv(running[3], RATIO))
        entry += turn * ENTRIES
        while entry < stop:
            mine = entry + lane // TEAM
            due = (mine >= start // RATIO) & (mine < length // RATIO)
            known = due & (mine * RATIO < positions)
            rotation = entries.load_turns(cos_sin, mine * RATIO, column, known, WIDTH, ROPE, ARCH)
            data, scales, inside = find_entry(cache, mine, known & (stuck == 0), LAYOUT, WIDTH, ROWS, ARCH)
            closes = (entry >= start // RATIO) & (entry < length // RATIO)
            if RATIO == 4:
                first = tl.minimum(mine, stop - 1) * 4 - 4
                sums = _fold_slots(pooling.no_sums(LANES), first, sequence, INPUT, RATIO, WIDTH, RING, ARCH)
            else:
                sums = _fold_window(entry, closes, running, sequence, INPUT, RATIO, WIDTH, RING, AHEAD, ARCH)
            if closes:
                eps = as_float(eps_bits.to(tl.uint32))
                x = entries.transform(pooling.mean(sums), gains, eps, rotation, column, WIDTH, HADAMARD)
                codes, scale = entries.quantize(x, LAYOUT, ARCH)
                entries.store_data(data, x, codes, column, inside, LAYOUT, ARCH)
                entries.store_scales(scales, scale, column, inside, LAYOUT, ARCH)
            failed = tl.where(
                due & ~inside & (stuck == 0), tl.where(known, job.NO_PAGE, job.NO_POSITION), failed
            )
            entry += turns * ENTRIES

        fault = tl.max(failed, 0)
        tl.debug_barrier()
        tickets = 1 + (fault.to(tl.int64) << 32)
        if turns > 1:
            tickets += tl.atomic_add(marks + job.TICKETS, tickets, sem="relaxed")
        if tickets.to(tl.int32) == turns:
            tl.store(marks + job.TICKETS, 0)
        if tickets == turns:
            tl.store(marks + job.LENGTH, length)
            tl.store(marks + job.FLOOR, new_floor)
            tl.store(marks + job.SIDE, tl.where(running[2] == running[3], side, 1 - side))
            _copy_to_ring(sequence, length, TOKEN_BYTES, RING, ARCH)
    _report(faults, alarm, fault, slot, slot_count)


@triton.jit
def rollback_kernel(addresses: Words, sizes: Words, ARCH: tl.constexpr) -> None:
    """A program for each sequence. Without `counts`, it drops all tokens."""
    slots, counts, all_marks, faults, alarm = addresses
    batch, slot_count = sizes
    wait_for_previous(ARCH)
    slot = tl.load(pointer(slots, tl.int32) + tl.program_id(0))
    if slot >= 0:
        marks = pointer(all_marks, tl.int64) + tl.minimum(slot, slot_count - 1) * job.MARKS
        count = tl.load(pointer(counts, tl.int32) + tl.program_id(0), counts != 0, 0)
        length = tl.where(counts != 0, tl.load(marks + job.LENGTH) - count, 0)
        floor = tl.where(length == 0, 0, tl.load(marks + job.FLOOR))
        fault = tl.where(count < 0, job.BAD_COUNT, tl.where(length < floor, job.TOO_FAR_BACK, 0))
        fault = tl.where((counts != 0) & _is_twice(slots, batch, slot), job.SLOT_TWICE, fault)
        stuck = tl.load(pointer(faults, tl.int32) + slot, (counts != 0) & (slot < slot_count), 0)
        fault = tl.where(slot >= slot_count, job.BAD_SLOT, tl.where(stuck != 0, stuck, fault))
        tl.debug_barrier()
        tl.store(marks + job.LENGTH, length, fault == 0)
        tl.store(marks + job.FLOOR, floor, fault == 0)
        tl.store(marks + job.TICKETS, 0, fault == 0)
        _report(faults, alarm, fault, slot, slot_count)


STEP = Kernel(
    step_kernel,
    lambda constants: constants[-1],
    overlaps=True,
    registers={90: lambda constants: 168 if constants[-2] else 128},
)
ROLLBACK = Kernel(rollback_kernel, 32, overlaps=True)
