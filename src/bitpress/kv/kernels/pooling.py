"""Triton device functions that pool tokens, for prefill, decode and the Compressor alike.

A lane holds CHANNELS neighbouring channels. Its sums are, for each, the largest gate so far and, relative
to that, the sum of weights and of weighted values.
"""

import triton
import triton.language as tl

from bitpress._core import kinds
from bitpress._core.device import Words, pointer
from bitpress._core.elements import unpack
from bitpress._core.numbers import load_run
from bitpress.kv import job

LOG2_E = tl.constexpr(1.4426950408889634)
CHANNELS, FOLD = tl.constexpr(job.CHANNELS), tl.constexpr(job.FOLD)
SCAN = tl.constexpr(256)  # sequences that a program looks at side by side


@triton.jit
def load_channels(address: tl.tensor, inside: tl.tensor, KIND: tl.constexpr, ARCH: tl.constexpr) -> Words:
    return unpack(load_run(address, inside, CHANNELS * (KIND % kinds.WIDTHS) // 8, ARCH), CHANNELS, KIND)


@triton.jit
def add_bias(
    gates: Words,
    ape: tl.tensor,
    position: tl.tensor,
    inside: tl.tensor,
    RATIO: tl.constexpr,
    STATE: tl.constexpr,
    ARCH: tl.constexpr,
) -> Words:
    """`ape` is the address of the lane's channels in the table's first row, of STATE columns."""
    bias = load_channels(ape + (position & (RATIO - 1)) * (STATE * 4), inside, kinds.F32, ARCH)
    return gates[0] + bias[0], gates[1] + bias[1], gates[2] + bias[2], gates[3] + bias[3]


@triton.jit
def choose(mask: tl.tensor, a: Words, b: Words) -> Words:
    chosen: Words = ()
    for c in tl.static_range(CHANNELS):
        chosen += (tl.where(mask, a[c], b[c]),)
    return chosen


@triton.jit
def mask_absent(gates: Words, first: tl.tensor, RATIO: tl.constexpr) -> Words:
    """At ratio 4, the first entry has no window before it."""
    masked: Words = ()
    for i in tl.static_range(FOLD):
        masked += (
            choose(first >= 0, gates[i], no_sums(gates[i][0].shape[0])[0])
            if RATIO == 4 and i < 4
            else gates[i],
        )
    return masked


@triton.jit
def no_sums(LANES: tl.constexpr) -> Words:
    zero = tl.zeros((LANES,), tl.float32)
    low = zero + float("-inf")
    return (low, low, low, low), (zero, zero, zero, zero), (zero, zero, zero, zero)


@triton.jit
def finite(top: tl.tensor) -> tl.tensor:
    """What to subtract from gates of which `top` is the largest."""
    return tl.where(top == float("-inf"), 0.0, top)


@triton.jit
def fold(sums: Words, values: Words, gates: Words) -> Words:
    """Adds FOLD tokens. One that is absent has a value of 0 and a gate of minus infinity."""
    tops: Words = ()
    weights: Words = ()
    totals: Words = ()
    for c in tl.static_range(CHANNELS):
        top = sums[0][c]
        for i in tl.static_range(FOLD):
            top = tl.maximum(top, gates[i][c])
        base = finite(top)
        kept = tl.exp2((sums[0][c] - base) * LOG2_E)
        weight, total = sums[1][c] * kept, sums[2][c] * kept
        for i in tl.static_range(FOLD):
            share = tl.exp2((gates[i][c] - base) * LOG2_E)
            weight, total = weight + share, tl.fma(share, values[i][c], total)
        tops, weights, totals = tops + (top,), weights + (weight,), totals + (total,)
    return tops, weights, totals


@triton.jit
def mean(sums: Words) -> Words:
    _, weights, totals = sums
    return totals[0] / weights[0], totals[1] / weights[1], totals[2] / weights[2], totals[3] / weights[3]


@triton.jit
def _count_tokens(ends: tl.tensor, starts: tl.tensor, sequence: tl.tensor, limits: Words) -> tl.tensor:
    batch, tokens = limits
    end = tl.load(pointer(ends, tl.int32) + sequence, sequence < batch, 0)
    start = tl.load(pointer(starts, tl.int32) + sequence, (sequence < batch) & (starts != 0), 0)
    return tl.minimum(tl.maximum(end.to(tl.int64) - start, 0), tokens)


@triton.jit
def find_task(
    ends: tl.tensor, starts: tl.tensor, limits: Words, span_bits: tl.tensor, task: tl.tensor
) -> Words:
    """Shares out a ragged batch: a task for each sequence, and one more for every 2^span_bits tokens.

    A sequence has `ends - starts` tokens; `starts` may be absent. `limits` are the sequences and tokens
    that exist. Returns the task's sequence, which may be past the last, the task's number in it, that
    sequence's tasks, the tokens before it, and the tasks of the whole batch.
    """
    seen, before, sequence, at = tl.zeros((), tl.int64), tl.zeros((), tl.int64), 0, 0
    while at < limits[0]:
        some = at + tl.arange(0, SCAN)
        counts = _count_tokens(ends, starts, some, limits)
        after = seen + tl.cumsum(counts, 0)
        passed = (some < limits[0]) & (some + 1 + (after >> span_bits) <= task)
        both = tl.sum(tl.where(passed, counts << 9 | 1, 0), 0)
        before, sequence = before + (both >> 9), sequence + (both & 511).to(tl.int32)
        seen, at = tl.max(after, 0), at + SCAN
    first = before >> span_bits
    turns = 1 + ((before + _count_tokens(ends, starts, sequence, limits)) >> span_bits) - first
    turn = task - sequence - first
    return sequence, turn.to(tl.int32), turns.to(tl.int32), before, limits[0] + (seen >> span_bits)
