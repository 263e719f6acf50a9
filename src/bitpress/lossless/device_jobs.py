"""Triton device functions with which a program finds its job (see stream.py) and opens its stream."""

import triton
import triton.language as tl

from bitpress._core.access import load, load_64, load_words, store, store_words
from bitpress._core.device import Words, pointer, walk_addresses
from bitpress.lossless import stream

VALUES, STREAM, RUNS, ROOM, WORKSPACE, TAG, FIXED, COUNT = map(tl.constexpr, range(stream.COUNT + 1))
HEAD, LINE = tl.constexpr(stream.HEAD), tl.constexpr(stream.LINE)


@triton.jit
def _widen(numbers: Words) -> Words:
    wide: Words = ()
    for k in tl.static_range(len(numbers)):
        wide += (numbers[k].to(tl.int64),)
    return wide


@triton.jit
def _read_job(table: tl.tensor, number: tl.tensor, FIELDS: tl.constexpr, STEPS: tl.constexpr) -> Words:
    """Row `number` of a table of jobs: FIELDS integers, then the STEPS of a walk."""
    row = pointer(table, tl.int64) + number.to(tl.int64) * (FIELDS + STEPS)
    job: Words = ()
    walk: Words = ()
    for k in tl.static_range(FIELDS):
        job += (tl.load(row + k),)
    for k in tl.static_range(STEPS):
        walk += (tl.load(row + FIELDS + k),)
    return job, walk


@triton.jit
def find_work(
    job: Words, walk: Words, FIELDS: tl.constexpr, STEPS: tl.constexpr, BATCH: tl.constexpr
) -> Words:
    """This program's job, walk and number within the job.

    In a batch, `job` holds two addresses: of the table of jobs, and of a list that has
    `job's row << 32 | number within the job` for each program. If BATCH is MOVED, the numbers of a
    `backends.Move` follow.
    """
    if BATCH:
        entry = tl.load(pointer(job[1], tl.int64) + tl.program_id(0))
        own_job, own_walk = _read_job(job[0], entry >> 32, FIELDS, 1 if BATCH == stream.MOVED else STEPS)
        if BATCH == stream.MOVED:
            values = own_job[VALUES] + job[2] + own_job[WORKSPACE] * job[3]
            own_job, own_walk = (
                (values, own_job[STREAM] + job[4], own_job[RUNS] + job[4]) + own_job[3:],
                _widen(walk),
            )
        number = entry & 0x7FFFFFFF
    else:
        own_job, own_walk, number = _widen(job), _widen(walk), tl.program_id(0).to(tl.int64)
    return own_job, own_walk, number


@triton.jit
def has_tag(job: Words) -> tl.tensor:
    return tl.load(pointer(job[STREAM] + 8, tl.int64)) == job[TAG]


@triton.jit
def find_items(
    job: Words,
    walk: Words,
    first: tl.tensor,
    ahead: tl.tensor,
    ITEM: tl.constexpr,
    ADJACENT: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """`walk_addresses`, also for scattered pages."""
    if len(walk) % 2:
        found = walk_addresses(job[VALUES], walk, first, ahead, ITEM, ADJACENT)
    else:
        last, zero = walk[len(walk) - 1], job[VALUES] * 0
        listed = walk_addresses(zero, (zero, walk[len(walk) - 3], zero + 1), first, ahead, 8, False)
        page = load_64(job[VALUES] + tl.minimum(listed, 8 * last), ARCH).to(tl.int64)
        found = page + walk_addresses(zero, walk[: len(walk) - 1], first, ahead, ITEM, ADJACENT)
    return found


@triton.jit
def load_items(
    job: Words,
    walk: Words,
    first: tl.tensor,
    ahead: tl.tensor,
    inside: tl.tensor,
    ITEM: tl.constexpr,
    ITEMS: tl.constexpr,
    VECTORS: tl.constexpr,
    ARCH: tl.constexpr,
) -> Words:
    """Each lane's ITEMS items from number `first + ahead`, as words."""
    words: Words = ()
    if VECTORS:
        words = load_words(
            find_items(job, walk, first, ahead, ITEM, True, ARCH), inside, ITEM * ITEMS // 4, ARCH
        )
    else:
        for k in tl.static_range(0, ITEMS, 4 // ITEM):
            word = tl.zeros(ahead.shape, tl.uint32)
            for j in tl.static_range(4 // ITEM):
                address = find_items(job, walk, first, ahead + (k + j), ITEM, False, ARCH)
                word |= load(address, inside, ITEM, ARCH) << (8 * ITEM * j)
            words += (word,)
    return words


@triton.jit
def store_items(
    job: Words,
    walk: Words,
    first: tl.tensor,
    ahead: tl.tensor,
    words: Words,
    inside: tl.tensor,
    ITEM: tl.constexpr,
    VECTORS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    if VECTORS:
        store_words(find_items(job, walk, first, ahead, ITEM, True, ARCH), words, inside, ARCH)
    else:
        for k in tl.static_range(4 * len(words) // ITEM):
            address = find_items(job, walk, first, ahead + k, ITEM, False, ARCH)
            store(address, words[k * ITEM // 4] >> (k * ITEM % 4 * 8), inside, ITEM, ARCH)


@triton.jit
def copy_items(
    job: Words,
    walk: Words,
    first: tl.tensor,
    count: tl.tensor,
    flat: tl.tensor,
    ITEM: tl.constexpr,
    LIMIT: tl.constexpr,
    GROUP: tl.constexpr,
    ENCODE: tl.constexpr,
) -> None:
    """Copies up to LIMIT items between the tensor and address `flat`, GROUP neighbours at a time."""
    UNIT: tl.constexpr = tl.uint8 if ITEM * GROUP == 1 else tl.uint16 if ITEM * GROUP == 2 else tl.uint32
    UNITS: tl.constexpr = (ITEM * GROUP + 3) // 4
    ahead = tl.arange(0, LIMIT // GROUP) * GROUP
    units, inside = tl.arange(0, UNITS)[None, :], (ahead < count)[:, None]
    walked = pointer(find_items(job, walk, first, ahead, ITEM, GROUP > 1, 0), UNIT)
    walked = tl.multiple_of(walked[:, None] + units, (ITEM * GROUP, ITEM * GROUP))
    stored = pointer(flat + ahead * ITEM, UNIT)
    stored = tl.multiple_of(stored[:, None] + units, (ITEM * GROUP, ITEM * GROUP))
    if ENCODE:
        tl.store(stored, tl.load(walked, inside), inside)
    else:
        tl.store(
            walked,
            tl.where(has_tag(job), tl.load(stored, inside), tl.full((), -1, tl.int32).to(UNIT)),
            inside,
        )
