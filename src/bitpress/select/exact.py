"""Triton device functions that find the least keys exactly, by narrowing histograms of a bin a lane."""

import triton
import triton.language as tl

from bitpress._core import shared
from bitpress._core.device import Words
from bitpress._core.elements import as_bits, to_float
from bitpress._core.warp import least_among, most_among
from bitpress.select import job
from bitpress.select.guess import rank_in_table
from bitpress.select.order import candidate_score, key_of, load_bits, order_of, tight
from bitpress.select.sieve import append

# Keys that a lane asks for at once.
ROW_DEPTH = tl.constexpr(4)
LIST_DEPTH = tl.constexpr(3)


@triton.jit
def prepare(room: tl.tensor, LANES: tl.constexpr, ARCH: tl.constexpr) -> None:
    lane = tl.arange(0, LANES)
    counters = job.RECOUNT + lane * 4
    shared.store(room + counters, tl.where(counters == job.LOWEST, -1, 0), counters <= job.HIGHEST, ARCH)
    _clear_bins(room, LANES, ARCH)


@triton.jit
def _row_keys(
    row: Words, first: tl.tensor, KIND: tl.constexpr, LARGEST: tl.constexpr, ARCH: tl.constexpr
) -> Words:
    """Keys, and the bits of their scores. Those past the end are greater than any."""
    scores, length, index_bits = row
    loaded: Words = ()
    for d in tl.static_range(ROW_DEPTH):
        index = first + d * first.shape[0]
        loaded += (load_bits(scores, tl.minimum(index, length - 1), None, KIND, ARCH),)
    keys: Words = ()
    for d in tl.static_range(ROW_DEPTH):
        index = first + d * first.shape[0]
        key = key_of(tight(order_of(to_float(loaded[d], 0, KIND), LARGEST, ARCH), KIND), index, index_bits)
        keys += (tl.where(index < length, key, 0xFFFFFFFFFFFFFFFF),)
    return keys, loaded


@triton.jit
def _listed_keys(candidates: tl.tensor, first: tl.tensor, count: tl.tensor, ARCH: tl.constexpr) -> Words:
    keys: Words = ()
    for d in tl.static_range(LIST_DEPTH):
        at = first + d * first.shape[0]
        key = shared.read(candidates + tl.minimum(at, count - 1) * 8, 64, ARCH)
        keys += (tl.where(at < count, key, 0xFFFFFFFFFFFFFFFF),)
    return keys


@triton.jit
def _count(room: tl.tensor, keys: Words, low: tl.tensor, shift: tl.tensor, ARCH: tl.constexpr) -> None:
    for d in tl.static_range(len(keys)):
        bin = (keys[d] - low) >> shift  # a key below `low` wraps round to no bin
        one = tl.full(bin.shape, 1, tl.uint32)
        shared.add(room + job.BINS + bin.to(tl.int32) * 4, one, bin < bin.shape[0], ARCH)


@triton.jit
def _find_crossing(room: tl.tensor, wanted: tl.tensor, LANES: tl.constexpr, ARCH: tl.constexpr) -> Words:
    """The bin of the last key wanted, its size, and the count before it, which each bin now holds."""
    lane = tl.arange(0, LANES)
    tl.debug_barrier()
    size = shared.read(room + job.BINS + lane * 4, 32, ARCH)
    before = tl.cumsum(size, 0) - size
    shared.store(room + job.BINS + lane * 4, before, lane >= 0, ARCH)
    crosses, at = (before < wanted) & (wanted <= before + size), room + job.CROSSING + lane * 0
    shared.store(at, key_of(size, lane, 32), crosses, ARCH)
    shared.store(at + 8, before, crosses, ARCH)
    tl.debug_barrier()
    both = shared.read(room + job.CROSSING, 64, ARCH)
    return both.to(tl.int32), (both >> 32).to(tl.int32), shared.read(room + job.CROSSING + 8, 32, ARCH)


@triton.jit
def _clear_bins(room: tl.tensor, LANES: tl.constexpr, ARCH: tl.constexpr) -> None:
    lane = tl.arange(0, LANES)
    shared.store(room + job.BINS + lane * 4, lane * 0, lane >= 0, ARCH)
    tl.debug_barrier()


@triton.jit
def _finer(bits: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """The bits that a bin spans, if all bins together span `bits`."""
    return tl.maximum(bits.to(tl.int32) - (7 if LANES == 128 else 8 if LANES == 256 else 9), 0).to(tl.uint32)


@triton.jit
def list_without_guess(
    room: tl.tensor,
    candidates: tl.tensor,
    row: Words,
    wanted: tl.tensor,
    KIND: tl.constexpr,
    LARGEST: tl.constexpr,
    LANES: tl.constexpr,
    CAPACITY: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Lists a prefix of the row in key order, after as many passes as it takes to find one that fits."""
    lane, length = tl.arange(0, LANES), row[1]
    low, ahead, count = tl.full((), 0, tl.uint64), 0, length
    shift = row[2] + _bit_length(tight(tl.full((), 0x80000000, tl.uint32), KIND))
    while count > CAPACITY:
        shift, at = _finer(shift, LANES), 0
        while at < length:
            _count(room, _row_keys(row, lane + at, KIND, LARGEST, ARCH)[0], low, shift, ARCH)
            at += ROW_DEPTH * LANES
        bin, size, before = _find_crossing(room, wanted - ahead, LANES, ARCH)
        low, ahead = low + (bin.to(tl.uint64) << shift), ahead + before
        count = ahead + size
        _clear_bins(room, LANES, ARCH)
    stop, at = low + (tl.full((), 1, tl.uint64) << shift), 0
    while at < length:
        keys, loaded = _row_keys(row, lane + at, KIND, LARGEST, ARCH)
        for d in tl.static_range(ROW_DEPTH):
            index = lane + at + d * LANES
            append(room + job.RECOUNT, candidates, loaded[d], index, keys[d] < stop, KIND, CAPACITY, ARCH)
        at += ROW_DEPTH * LANES
    return count


@triton.jit
def _bit_length(x: tl.tensor) -> tl.tensor:
    """Or one more."""
    return tl.maximum(as_bits(x.to(tl.float32)) >> 23, 126) - 126


@triton.jit
def put_keys(
    candidates: tl.tensor,
    found: Words,
    row: Words,
    span: Words,
    KIND: tl.constexpr,
    LARGEST: tl.constexpr,
    ARCH: tl.constexpr,
) -> Words:
    """Stores candidates as keys. Each comes with its slot and whether it exists. Returns the widened span."""
    scores, index_bits = row
    lowest, highest = span
    for d in tl.static_range(len(found)):
        candidate, slot, exists = found[d]
        order = tight(order_of(candidate_score(candidate, scores, KIND), LARGEST, ARCH), KIND)
        shared.store(candidates + slot * 8, key_of(order, candidate >> 32, index_bits), exists, ARCH)
        lowest = tl.where(exists, tl.minimum(lowest, order), lowest)
        highest = tl.where(exists, tl.maximum(highest, order), highest)
    return lowest, highest


@triton.jit
def no_span(LANES: tl.constexpr) -> Words:
    """A lane's lowest and highest order, before it has seen any."""
    return tl.full((LANES,), 0xFFFFFFFF, tl.uint32), tl.zeros((LANES,), tl.uint32)


@triton.jit
def make_keys(
    candidates: tl.tensor,
    count: tl.tensor,
    row: Words,
    KIND: tl.constexpr,
    LARGEST: tl.constexpr,
    LANES: tl.constexpr,
    ARCH: tl.constexpr,
) -> Words:
    """Turns listed candidates into keys where they lie, and returns their span."""
    span, at = no_span(LANES), 0
    while at < count:
        found: Words = ()
        for d in tl.static_range(LIST_DEPTH):
            slot = tl.arange(0, LANES) + at + d * LANES
            found += ((shared.read_if(candidates + slot * 8, slot < count, ARCH), slot, slot < count),)
        span = put_keys(candidates, found, row, span, KIND, LARGEST, ARCH)
        at += LIST_DEPTH * LANES
    return span


@triton.jit
def _join_spans(room: tl.tensor, span: Words, index_bits: tl.tensor, ARCH: tl.constexpr) -> Words:
    """A lower bound of all keys, and the bits that they span."""
    lane = tl.arange(0, span[0].shape[0])
    shared.bound(room + job.LOWEST + lane * 0, least_among(span[0], 32), lane % 32 == 0, "min", ARCH)
    shared.bound(room + job.HIGHEST + lane * 0, most_among(span[1], 32), lane % 32 == 0, "max", ARCH)
    tl.debug_barrier()
    both = shared.read(room + job.LOWEST, 64, ARCH)
    least, most = both.to(tl.uint32), (both >> 32).to(tl.uint32)
    return least.to(tl.uint64) << index_bits, _bit_length(most - least) + index_bits


@triton.jit
def choose(
    room: tl.tensor, chosen: tl.tensor, listed: Words, LANES: tl.constexpr, ARCH: tl.constexpr
) -> None:
    """Puts the `wanted` least of `count` listed keys at `chosen`. A barrier must follow."""
    candidates, count, span, wanted, index_bits = listed
    AMONG: tl.constexpr = LANES // job.GROUPS
    lane = tl.arange(0, LANES)
    shared.store(
        room + job.TABLE + lane * 8,
        tl.full(lane.shape, 0xFFFFFFFFFFFFFFFF, tl.uint64),
        lane < job.GROUPS,
        ARCH,
    )
    low, shift = _join_spans(room, span, index_bits, ARCH)
    while wanted > 0:
        shift, at = _finer(shift, LANES), 0
        while at < count:
            _count(room, _listed_keys(candidates, lane + at, count, ARCH), low, shift, ARCH)
            at += LIST_DEPTH * LANES
        crossing, size, before = _find_crossing(room, wanted, LANES, ARCH)
        sure = crossing + (before + size == wanted).to(tl.int32)  # bins that are chosen whole
        few, at = (sure == crossing) & (size <= job.GROUPS), 0
        while at < count:
            keys = _listed_keys(candidates, lane + at, count, ARCH)
            for d in tl.static_range(LIST_DEPTH):
                bin = tl.minimum((keys[d] - low) >> shift, LANES).to(tl.int32)
                tied = (bin == crossing) & few
                slot = shared.fetch_add(room + job.BINS + bin * 4, lane * 0 + 1, (bin < sure) | tied, ARCH)
                shared.store(chosen + slot * 8, keys[d], bin < sure, ARCH)
                shared.store(room + job.TABLE + (slot - before) * 8, keys[d], tied, ARCH)
            at += LIST_DEPTH * LANES
        chosen, wanted, low = chosen + before * 8, wanted - before, low + (crossing.to(tl.uint64) << shift)
        tl.debug_barrier()
        if few:
            key = shared.read(room + job.TABLE + lane // AMONG * 8, 64, ARCH)
            rank = rank_in_table(room + job.TABLE, key, AMONG, ARCH)
            shared.store(chosen + rank * 8, key, (rank < wanted) & (lane % AMONG == 0), ARCH)
        if few | (sure > crossing):
            wanted = 0
        else:
            _clear_bins(room, LANES, ARCH)


@triton.jit
def sort(keys: tl.tensor, here: tl.tensor, spare: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """A merge sort of distinct keys, between two addresses. Each key finds its place by bisection."""
    slot, width = tl.arange(0, keys.shape[0]), 1
    shared.store(spare + slot * 8, keys, slot >= 0, ARCH)
    tl.debug_barrier()
    while width < keys.shape[0]:
        other = spare + ((slot ^ width) & -width) * 8
        at, step = other, width * 4
        while step >= 8:
            at = tl.where(shared.read(at + step - 8, 64, ARCH) < keys, at + step, at)
            step >>= 1
        less = at - other + tl.where(shared.read(at, 64, ARCH) < keys, 8, 0)
        shared.store(here + (slot & (width ^ -1)) * 8 + less, keys, slot >= 0, ARCH)
        tl.debug_barrier()
        keys = shared.read(here + slot * 8, 64, ARCH)
        here, spare, width = spare, here, width * 2
    return keys
