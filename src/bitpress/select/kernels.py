"""The Triton kernels for long rows. job.py names their arguments.

One program selects from a row. It sieves the row itself or, where rows are few, takes the candidates
from the programs of a kernel before it, which all guess the same threshold.
"""

import triton
import triton.language as tl

from bitpress._core import shared
from bitpress._core.access import load, load_64, store
from bitpress._core.device import Words, let_next_start, pointer, wait_for_previous
from bitpress._core.kernel import Kernel
from bitpress._core.launch import Constants
from bitpress._core.warp import running_sum, shuffle
from bitpress.select import exact, job
from bitpress.select.order import (
    as_candidate,
    find_row,
    load_bits,
    store_results,
)
from bitpress.select.sieve import sieve

JOIN_DEPTH = tl.constexpr(4)  # candidates that a lane asks for at once


@triton.jit
def _find_room(addresses: Words, sizes: Words, BYTES: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    if ARCH > 0:
        room = shared.granted(BYTES)
    else:
        room = addresses[5] + sizes[10] + tl.program_id(0).to(tl.int64) * BYTES
    return room


@triton.jit
def sieve_kernel(
    addresses: Words,
    sizes: Words,
    KIND: tl.constexpr,
    LARGEST: tl.constexpr,
    RESULT: tl.constexpr,
    LENGTH_BYTES: tl.constexpr,
    PAGE_BYTES: tl.constexpr,
    LANES: tl.constexpr,
    SAMPLES: tl.constexpr,
    RUN: tl.constexpr,
    CAPACITY: tl.constexpr,
    CHOSEN: tl.constexpr,
    SPLIT: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    program, lane = tl.program_id(0), tl.arange(0, LANES)
    k, splits = sizes[3].to(tl.int32), sizes[7].to(tl.int32)
    room = _find_room(addresses, sizes, job.BINS + 8 * CAPACITY, ARCH)
    wait_for_previous(ARCH)
    let_next_start(ARCH)
    scores, length = find_row(addresses, sizes, program // splits, KIND, LENGTH_BYTES)
    if length > CAPACITY:
        work = (scores, length, k, program % splits, splits)
        count = sieve(room, room + job.BINS, work, KIND, LARGEST, LANES, SAMPLES, RUN, CAPACITY, False, ARCH)
        store(addresses[5] + program * 4 + lane * 0, count + lane * 0, lane == 0, 4, ARCH)
        target, at = pointer(addresses[5] + sizes[9], tl.uint64) + program.to(tl.int64) * CAPACITY, 0
        while at < tl.minimum(count, CAPACITY):
            inside = lane + at < tl.minimum(count, CAPACITY)
            tl.store(
                target + lane + at, shared.read_if(room + job.BINS + (lane + at) * 8, inside, ARCH), inside
            )
            at += LANES
    else:  # nobody reads this count; the reduction is for `shared.granted`
        tl.store(pointer(addresses[5], tl.int32) + program, tl.min(lane, 0))


@triton.jit
def _load_listed(
    source: tl.tensor, at: tl.tensor, among: tl.tensor, CAPACITY: tl.constexpr, ARCH: tl.constexpr
) -> Words:
    loaded: Words = ()
    for d in tl.static_range(JOIN_DEPTH):
        loaded += (load_64(source + tl.minimum(at + d * among, CAPACITY - 1) * 8, ARCH),)
    return loaded


@triton.jit
def _join_lists(
    lists: Words,
    candidates: tl.tensor,
    row: Words,
    KIND: tl.constexpr,
    LARGEST: tl.constexpr,
    CAPACITY: tl.constexpr,
    ARCH: tl.constexpr,
) -> Words:
    """Lists the splits' candidates as keys, if they fit. Returns their number and span."""
    counts_at, splits, source, split, at, among = lists
    lane, few = tl.arange(0, split.shape[0]), tl.arange(0, 32)
    # The counts, for each warp and for the program, and the first candidates before their number is known.
    counts = load(counts_at + tl.minimum(lane % 32, splits - 1) * 4, None, 4, ARCH).to(tl.int32)
    all_counts = load(counts_at + tl.minimum(few, splits - 1) * 4, None, 4, ARCH).to(tl.int32)
    loaded = _load_listed(source, at, among, CAPACITY, ARCH)
    count, start = shuffle(counts, split, ARCH), shuffle(running_sum(counts) - counts, split, ARCH)
    total = tl.sum(tl.where(few < splits, all_counts, 0), 0)
    left, span = tl.where(total <= CAPACITY, tl.max(all_counts, 0), 0), exact.no_span(lane.shape[0])
    while left > 0:
        found: Words = ()
        for d in tl.static_range(JOIN_DEPTH):
            found += ((loaded[d], start + at + d * among, at + d * among < count),)
        span = exact.put_keys(candidates, found, row, span, KIND, LARGEST, ARCH)
        at, left = at + JOIN_DEPTH * among, left - JOIN_DEPTH * among
        if left > 0:
            loaded = _load_listed(source, at, among, CAPACITY, ARCH)
    return total, span


@triton.jit
def _list_all(
    candidates: tl.tensor,
    scores: tl.tensor,
    length: tl.tensor,
    KIND: tl.constexpr,
    LANES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    at = 0
    while at < length:
        loaded: Words = ()
        for d in tl.static_range(8):
            index = tl.arange(0, LANES) + at + d * LANES
            loaded += (load_bits(scores, tl.minimum(index, length - 1), None, KIND, ARCH),)
        for d in tl.static_range(8):
            index = tl.arange(0, LANES) + at + d * LANES
            shared.store(candidates + index * 8, as_candidate(loaded[d], index, KIND), index < length, ARCH)
        at += 8 * LANES


@triton.jit
def select_kernel(
    addresses: Words,
    sizes: Words,
    KIND: tl.constexpr,
    LARGEST: tl.constexpr,
    RESULT: tl.constexpr,
    LENGTH_BYTES: tl.constexpr,
    PAGE_BYTES: tl.constexpr,
    LANES: tl.constexpr,
    SAMPLES: tl.constexpr,
    RUN: tl.constexpr,
    CAPACITY: tl.constexpr,
    CHOSEN: tl.constexpr,
    SPLIT: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    CHOSEN_AT: tl.constexpr = job.BINS + 4 * LANES
    row, k, index_bits = tl.program_id(0), sizes[3].to(tl.int32), sizes[8].to(tl.uint32)
    room = _find_room(addresses, sizes, CHOSEN_AT + 8 * CHOSEN + 8 * CAPACITY, ARCH)
    chosen, candidates = room + CHOSEN_AT, room + CHOSEN_AT + 8 * CHOSEN
    exact.prepare(room, LANES, ARCH)
    lane, splits = tl.arange(0, LANES), sizes[7].to(tl.int32)
    among, counts = LANES // splits, addresses[5] + row * sizes[7] * 4
    source = addresses[5] + sizes[9] + (row * sizes[7] + lane // among) * (CAPACITY * 8)
    lists = (counts, splits, source, lane // among, lane % among, among)
    wait_for_previous(ARCH)
    scores, length = find_row(addresses, sizes, row, KIND, LENGTH_BYTES)
    count, span, has_keys = length, exact.no_span(LANES), False
    if SAMPLES == 0 or length <= CAPACITY:
        _list_all(candidates, scores, length, KIND, LANES, ARCH)
    else:
        if SPLIT:
            count, span = _join_lists(lists, candidates, (scores, index_bits), KIND, LARGEST, CAPACITY, ARCH)
            has_keys = (count >= k) & (count <= CAPACITY)
        else:
            work = (scores, length, k, 0, 1)
            count = sieve(
                room, candidates, work, KIND, LARGEST, LANES, SAMPLES, RUN, CAPACITY, LANES == 512, ARCH
            )
        if (count < k) | (count > CAPACITY):
            whole = (scores, length, index_bits)
            count = exact.list_without_guess(room, candidates, whole, k, KIND, LARGEST, LANES, CAPACITY, ARCH)
            tl.debug_barrier()
    if not has_keys:
        span = exact.make_keys(candidates, count, (scores, index_bits), KIND, LARGEST, LANES, ARCH)
    wanted = tl.minimum(k, length)
    exact.choose(room, chosen, (candidates, count, span, wanted, index_bits), LANES, ARCH)
    tl.debug_barrier()

    slot = tl.arange(0, CHOSEN)
    keys = shared.read(chosen + slot * 8, 64, ARCH)
    if RESULT == job.SORTED:
        keys = exact.sort(
            tl.where(slot < wanted, keys, slot.to(tl.uint64) | 1 << 63), chosen, candidates, ARCH
        )
    index = tl.where(slot < wanted, keys.to(tl.int32) & ((1 << index_bits) - 1).to(tl.int32), -1)
    store_results(addresses, sizes, row, scores, slot, index, KIND, RESULT, PAGE_BYTES, ARCH)


def _lanes(constants: Constants) -> int:
    return job.Variant._make(constants).lanes


def _registers(constants: Constants) -> int:
    """Left to itself, ptxas spills a little to fit one more program on a processor."""
    variant = job.Variant._make(constants)
    return 64 if variant.samples <= 2 and variant.chosen <= 4 * variant.lanes else 128


def _room(constants: Constants) -> int:
    variant = job.Variant._make(constants)
    return job.room_bytes(variant.lanes, variant.chosen, variant.capacity)


def _sieve_room(constants: Constants) -> int:
    return job.room_bytes(0, 0, job.Variant._make(constants).capacity)


SIEVE = Kernel(sieve_kernel, _lanes, overlaps=True, registers=_registers, shared=_sieve_room)
SELECT = Kernel(select_kernel, _lanes, overlaps=True, registers=_registers, shared=_room)
