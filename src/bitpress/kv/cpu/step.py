"""The kernels of the Compressor's step and rollback. state.py describes what they keep."""

import numpy as np

from bitpress._core import kinds
from bitpress._core.host import copy, kernel, part, pointer, stack_bytes
from bitpress._core.threads import spread
from bitpress.kv import job
from bitpress.kv.cpu import pooling
from bitpress.kv.cpu.entries import encode, transform
from bitpress.kv.cpu.pages import Sizes, find_entry, int_at
from bitpress.kv.cpu.pooling import SPACE
from bitpress.kv.job import FOLD


@part
def _find_fault(slots: int, batch: int, slot_count: int, slot: int, bad_count: bool) -> int:
    uses = np.int32(0)
    for b in range(batch):
        uses = np.int32(uses + (pointer(slots, np.int32)[b] == np.int32(slot)))
    twice = job.SLOT_TWICE if slot >= 0 and uses > 1 else 0
    return job.BAD_SLOT if slot >= slot_count else job.BAD_COUNT if bad_count else twice


@kernel
def _step(at: Sizes, sizes: Sizes, cache: Sizes, first: int, stop: int, commits: bool) -> None:
    """Takes the entries whose first new token lies in these rows of `kv_score`.

    Only a call that `commits` changes what others read: the rings, the marks and the faults.
    """
    kv_score, slots, counts, table, ape, gains, cos_sin, rings, all_sums, all_marks, faults, kv_cache = at
    batch, tokens, token_step, eps_bits, positions, slot_count, each, kind, ratio, rope, mix, ring_rows = (
        sizes
    )
    layout, width = cache[4:6]
    token_bytes, drafts = (4 if ratio == 4 else 2) * width * (kind % kinds.WIDTHS // 8), ring_rows - FOLD + 1
    space, next_row = stack_bytes(SPACE), 0
    for b in range(batch):
        slot, count, row = int_at(slots, b), int_at(counts, b) if counts else each, next_row
        next_row += max(count, 0)
        if not commits and (next_row <= first or row >= stop):
            continue
        fault = _find_fault(slots, batch, slot_count, slot, count < 0 or (count > 0 and next_row > tokens))
        if not fault and (slot < 0 or not count or int_at(faults, slot)):
            continue
        marks = pointer(all_marks + 8 * job.MARKS * slot, np.int64)
        start = 0 if fault else min(max(marks[job.LENGTH], 0), 1 << 62)  # a snapshot may hold any marks
        length = 0 if fault else start + count
        if start // ratio < length // ratio and (length // ratio - 1) * ratio >= positions:
            fault = job.NO_POSITION
        for entry in range(start // ratio, 0 if fault else length // ratio):
            if not find_entry(kv_cache, table, cache, b, entry)[0]:
                fault = job.NO_PAGE
        if fault:
            if commits:
                pointer(faults, np.int32)[slot if 0 <= slot < slot_count else slot_count] = fault
            continue

        floor, side = min(max(marks[job.FLOOR], start - drafts, 0), start), marks[job.SIDE] & 1
        new_floor = max(floor, length - drafts)
        folded, to_fold = floor & -FOLD, new_floor & -FOLD
        ring, new = rings + slot * ring_rows * token_bytes, kv_score + row * token_step
        for entry in range((start if ratio == 4 else floor) // ratio, length // ratio + (ratio != 4)):
            if not first <= row + min(max(entry * ratio, start), length - 1) - start < stop:
                continue
            end = (entry + 1) * ratio
            begin, closes = (
                max(end - FOLD, 0) if ratio == 4 else max(end - ratio, folded),
                start < end <= length,
            )
            pooling.clear(space, width)
            for k in range(3 if begin > end - ratio else 0):
                copy(space + k * pooling.PITCH, all_sums + 4 * width * (6 * slot + 3 * side + k), 4 * width)
            for position in range(begin, end if closes else to_fold if to_fold < end else 0):
                token, kept = (position - begin) % FOLD, ring + position % ring_rows * token_bytes
                source = kept if position < start else new + (position - start) * token_step
                values = pooling.token_rows(space, token)[0]
                pooling.load_token(source, kind, ape, position, ratio, width, position >= end - 4, values)
                if token == FOLD - 1 or position == end - 1:
                    pooling.fold(space, token + 1, width)
                for k in range(3 if ratio != 4 and position + 1 == to_fold < end else 0):
                    other = all_sums + 4 * width * (6 * slot + 3 * (1 - side) + k)
                    copy(other, space + k * pooling.PITCH, 4 * width)
            if closes:
                pooling.mean(space, width)
                transform(space, width, gains, eps_bits, cos_sin + 4 * rope * entry * ratio, rope, mix)
                data, scales = find_entry(kv_cache, table, cache, b, entry)
                if data:  # which it has, unless the table has changed since
                    encode(space, layout, width, data, scales)
        if commits:
            for position in range(max(start, length - ring_rows), length):
                copy(
                    ring + position % ring_rows * token_bytes,
                    new + (position - start) * token_step,
                    token_bytes,
                )
            marks[job.LENGTH], marks[job.FLOOR], marks[job.SIDE] = (
                length,
                new_floor,
                side ^ (folded != to_fold),
            )


def step(at: Sizes, sizes: tuple[Sizes, ...], owners: object) -> None:
    (batch, tokens, *_, ratio, _, _, _), width = sizes[0], sizes[1][5]

    def work(first: int, stop: int) -> None:
        _step(at, *sizes, first, stop, stop - first == tokens)

    if len(spread(work, tokens, pooling.grain(batch, tokens, ratio, width), owners)) > 1:
        _step(at, *sizes, 0, 0, True)


@kernel
def rollback(at: Sizes, batch: int, slot_count: int) -> None:
    """Without `counts`, it drops all tokens."""
    slots, counts, all_marks, faults = at
    for b in range(batch):
        slot, count = int_at(slots, b), int_at(counts, b) if counts else 0
        if slot < 0:
            continue
        fault = _find_fault(slots, batch if counts else 0, slot_count, slot, count < 0)
        if not fault and not (counts and int_at(faults, slot)):
            marks = pointer(all_marks + 8 * job.MARKS * slot, np.int64)
            length = marks[job.LENGTH] - count if counts else 0
            if length and length < marks[job.FLOOR]:
                fault = job.TOO_FAR_BACK
            else:
                marks[job.LENGTH] = length
                for mark in range(0 if length else job.MARKS):
                    marks[mark] = 0
        if fault:
            pointer(faults, np.int32)[min(slot, slot_count)] = fault
