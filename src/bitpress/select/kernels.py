"""The Triton kernels for long rows. job.py names their arguments.

One program selects from a row. It sieves the row itself or, where rows are few, takes the candidates
from several programs of a kernel before it, which all guess the same threshold.
"""

import triton
import triton.language as tl

from bitpress._core import shared
from bitpress._core.access import load, load_words, store
from bitpress._core.device import Words, let_next_start, pointer, wait_for_previous
from bitpress._core.launch import Constants, Kernel
from bitpress._core.warp import running_sum, shuffle
from bitpress.select import exact, job
from bitpress.select.order import (
    as_candidate,
    find_row,
    key_of,
    load_bits,
    load_score,
    order_of,
    store_results,
)
from bitpress.select.sieve import sieve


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
    CAPACITY: tl.constexpr,
    CHOSEN: tl.constexpr,
    SPLIT: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    program, lane = tl.program_id(0), tl.arange(0, LANES)
    k, splits = sizes[3].to(tl.int32), sizes[7].to(tl.int32)
    room = _find_room(addresses, sizes, job.BINS + 8 * CAPACITY, ARCH)
    let_next_start(ARCH)
    wait_for_previous(ARCH)
    scores, length = find_row(addresses, sizes, program // splits, KIND, LENGTH_BYTES)
    if length > CAPACITY:
        work = (scores, length, k, program % splits, splits)
        count = sieve(room, room + job.BINS, work, KIND, LARGEST, LANES, SAMPLES, CAPACITY, ARCH)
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
def _join_lists(
    addresses: Words,
    sizes: Words,
    candidates: tl.tensor,
    LANES: tl.constexpr,
    CAPACITY: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Copies the splits' candidates into one list, if they fit. Returns their number."""
    DEPTH: tl.constexpr = 4
    lane, splits, first = tl.arange(0, LANES), sizes[7].to(tl.int32), tl.program_id(0) * sizes[7]
    among = LANES // splits
    split, at = lane // among, lane % among
    source = addresses[5] + sizes[9] + (first + split) * (CAPACITY * 8)
    counts = load(addresses[5] + (first + lane % 32) * 4, lane % 32 < splits, 4, ARCH).to(tl.int32)
    pairs: Words = ()
    for d in tl.static_range(DEPTH):  # without waiting to learn how many there are
        pairs += (load_words(source + (at + d * among) * 8, at + d * among < CAPACITY, 2, ARCH),)
    stops = running_sum(counts)
    count, start = shuffle(counts, split, ARCH), shuffle(stops - counts, split, ARCH)
    few = tl.arange(0, 32)
    all_counts = load(addresses[5] + (first + few) * 4, few < splits, 4, ARCH).to(tl.int32)
    total = tl.sum(all_counts, 0)
    longest, done = tl.where(total <= CAPACITY, tl.max(all_counts, 0), 0), 0
    while done < longest:
        ahead: Words = ()
        for d in tl.static_range(DEPTH):
            later = done + at + (DEPTH + d) * among
            ahead += (load_words(source + later * 8, later < count, 2, ARCH),)
        for d in tl.static_range(DEPTH):
            slot = done + at + d * among
            shared.put(
                candidates + (start + slot) * 8, key_of(pairs[d][1], pairs[d][0], 32), slot < count, ARCH
            )
        done, pairs = done + DEPTH * among, ahead
    return total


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
            shared.put(candidates + index * 8, as_candidate(loaded[d], index, KIND), index < length, ARCH)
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
    CAPACITY: tl.constexpr,
    CHOSEN: tl.constexpr,
    SPLIT: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    CHOSEN_AT: tl.constexpr = job.BINS + 4 * LANES
    row, k, index_bits = tl.program_id(0), sizes[3].to(tl.int32), sizes[8].to(tl.uint32)
    room = _find_room(addresses, sizes, CHOSEN_AT + 4 * CHOSEN + 8 * CAPACITY, ARCH)
    chosen, candidates = room + CHOSEN_AT, room + CHOSEN_AT + 4 * CHOSEN
    exact.prepare(room, LANES, ARCH)
    wait_for_previous(ARCH)
    scores, length = find_row(addresses, sizes, row, KIND, LENGTH_BYTES)
    count, wanted = length, tl.minimum(k, length)
    if SAMPLES == 0:
        _list_all(candidates, scores, length, KIND, LANES, ARCH)
    elif length <= CAPACITY:
        _list_all(candidates, scores, length, KIND, LANES, ARCH)
    else:
        if SPLIT:
            count = _join_lists(addresses, sizes, candidates, LANES, CAPACITY, ARCH)
        else:
            count = sieve(
                room,
                candidates,
                (scores, length, k, 0, 1),
                KIND,
                LARGEST,
                LANES,
                SAMPLES,
                CAPACITY,
                ARCH,
            )
        if (count < k) | (count > CAPACITY):
            whole = (scores, length, index_bits)
            count = exact.list_without_guess(room, candidates, whole, k, KIND, LARGEST, LANES, CAPACITY, ARCH)
    tl.debug_barrier()
    exact.choose(room, chosen, (candidates, count, wanted, scores, index_bits), KIND, LARGEST, LANES, ARCH)
    tl.debug_barrier()

    slot = tl.arange(0, CHOSEN)
    index = tl.where(slot < wanted, shared.read(chosen + slot * 4, 32, ARCH), -1)
    if RESULT == job.SORTED:
        order = tl.where(
            index < 0, 0xFFFFFFFF, order_of(load_score(scores, index, index >= 0, KIND, ARCH), LARGEST, ARCH)
        )
        index = tl.sort(key_of(order, index, 31).to(tl.int64)).to(tl.int32) & 0x7FFFFFFF
    store_results(addresses, sizes, row, scores, slot, index, KIND, RESULT, PAGE_BYTES, ARCH)


def _lanes(constants: Constants) -> int:
    return job.Variant._make(constants).lanes


def _room(constants: Constants) -> int:
    variant = job.Variant._make(constants)
    return job.room_bytes(variant.lanes, variant.chosen, variant.capacity)


def _sieve_room(constants: Constants) -> int:
    return job.room_bytes(0, 0, job.Variant._make(constants).capacity)


SIEVE = Kernel(sieve_kernel, _lanes, overlaps=True, shared=_sieve_room)
SELECT = Kernel(select_kernel, _lanes, overlaps=True, shared=_room)
