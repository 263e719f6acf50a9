"""The kernel of both pooling ops, which also keeps every token in the paged state.

Entry w pools the slots from (w + 1) * RATIO - SLOTS on: at ratio 4, the lower half of four tokens and the
upper half of the next four. So each half of a token is read and stored once, by the entry it feeds.
A program has GROUPS teams of lanes, each COLUMNS channels wide. At ratio 4 a team has an entry of its
own; at ratio 128 the teams share one.
"""

import triton
import triton.language as tl

from bitpress._core import kinds
from bitpress._core.access import load_over, store_words
from bitpress._core.device import Words, let_next_start, pointer, wait_for_previous
from bitpress._core.elements import as_bits, pack, unpack
from bitpress._core.kernel import Kernel
from bitpress._core.launch import Constants
from bitpress._core.numbers import store_values
from bitpress.kv import job
from bitpress.kv.kernels import pooling
from bitpress.kv.kernels.pages import find_page, open_cache
from bitpress.kv.kernels.pooling import CHANNELS, FOLD, LOG2_E, choose, load_channels


@triton.jit
def _over_groups(x: Words, GROUPS: tl.constexpr, LARGEST: tl.constexpr) -> Words:
    """For each lane, the largest or the sum over all teams. Joined, the channels share one exchange."""
    LANES: tl.constexpr = x[0].shape[0]
    joined = tl.reshape(tl.join(tl.join(x[0], x[2]), tl.join(x[1], x[3])), (GROUPS, LANES // GROUPS, 2, 2))
    reduced = tl.max(joined, 0, keep_dims=True) if LARGEST else tl.sum(joined, 0, keep_dims=True)
    even, odd = tl.split(tl.reshape(tl.broadcast_to(reduced, joined.shape), (LANES, 2, 2)))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    return a, b, c, d


@triton.jit
def _merge(sums: Words, GROUPS: tl.constexpr) -> Words:
    tops = _over_groups(sums[0], GROUPS, True)
    weights: Words = ()
    totals: Words = ()
    for c in tl.static_range(CHANNELS):
        kept = tl.exp2((sums[0][c] - pooling.finite(tops[c])) * LOG2_E)
        weights, totals = weights + (sums[1][c] * kept,), totals + (sums[2][c] * kept,)
    return tops, _over_groups(weights, GROUPS, False), _over_groups(totals, GROUPS, False)


@triton.jit
def _exchange(
    row: tl.tensor,
    x: Words,
    new: tl.tensor,
    old: tl.tensor,
    STATE: tl.constexpr,
    DECODE: tl.constexpr,
    ARCH: tl.constexpr,
) -> Words:
    """Stores a new token's numbers, or loads an old one's in their place. Decoding takes both as stored."""
    words = (
        (as_bits(x[0]), as_bits(x[1]), as_bits(x[2]), as_bits(x[3]))
        if STATE == kinds.F32
        else pack(x, STATE, ARCH)
    )
    store_words(row, words, new, ARCH)
    stored = unpack(load_over(row, old, words, ARCH), CHANNELS, STATE)
    return stored if DECODE or STATE == kinds.F32 else choose(old, stored, x)


@triton.jit
def _take_slots(
    sums: Words,
    first: tl.tensor,
    complete: tl.tensor,
    sequence: Words,
    pools: Words,
    INPUT: tl.constexpr,
    STATE: tl.constexpr,
    RATIO: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    DECODE: tl.constexpr,
    ARCH: tl.constexpr,
) -> Words:
    """Stores and folds FOLD slots. Returns the sums, and whether all slots have pages."""
    tokens, token_step, ape, column, start, length = sequence
    IN: tl.constexpr = INPUT % kinds.WIDTHS // 8
    ITEM: tl.constexpr = STATE % kinds.WIDTHS // 8
    HALF: tl.constexpr = WIDTH if RATIO == 4 else 0
    RUN: tl.constexpr = 4 if PAGE % 4 == 0 else 1  # slots that lie on one page

    fresh: Words = ()
    for i in tl.static_range(FOLD):
        row = tokens + (first + i - start) * token_step + (column + i // 4 * HALF) * IN
        new = (first + i >= start) & (first + i < length)
        value = load_channels(row, new, INPUT, ARCH)
        gate = load_channels(row + (WIDTH + HALF) * IN, new, INPUT, ARCH)
        fresh += ((value, gate, new),)
    found: Words = ()
    for i in tl.static_range(0, FOLD, RUN):
        value_page, place, has_value = find_page(pools[0], first + i, first + i < length, PAGE, ARCH)
        gate_page, _, has_gate = find_page(pools[1], first + i, first + i < length, PAGE, ARCH)
        found += ((value_page + place * pools[2], gate_page + place * pools[3], has_value & has_gate),)
    biased: Words = ()
    for i in tl.static_range(FOLD):
        bias = ape + (column + i // 4 * HALF) * 4
        biased += (pooling.add_bias(fresh[i][1], bias, first + i, fresh[i][2], RATIO, WIDTH + HALF, ARCH),)

    values: Words = ()
    gates: Words = ()
    paged = first == first
    for i in tl.static_range(FOLD):
        value_row, gate_row, has_page = found[i // RUN]
        value_row += i % RUN * pools[2] + (column + i // 4 * HALF) * ITEM
        gate_row += i % RUN * pools[3] + (column + i // 4 * HALF) * ITEM
        new, old = has_page & fresh[i][2], has_page & complete & (first + i < start)
        values += (_exchange(value_row, fresh[i][0], new, old, STATE, DECODE, ARCH),)
        gates += (_exchange(gate_row, biased[i], new, old, STATE, DECODE, ARCH),)
        paged &= has_page | (first + i < 0)
    return pooling.fold(sums, values, pooling.mask_absent(gates, first, RATIO)), paged


@triton.jit
def reduction_kernel(
    addresses: Words,
    sizes: Words,
    value_sizes: Words,
    gate_sizes: Words,
    INPUT: tl.constexpr,
    STATE: tl.constexpr,
    OUTPUT: tl.constexpr,
    RATIO: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    DECODE: tl.constexpr,
    RAGGED: tl.constexpr,
    GROUPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    kv_score, ape, paged_kv, paged_score, table_kv, table_score, output = addresses[:7]
    kv_lens, cu_seq_lens, cu_kv_comp, start_pos = addresses[7:]
    # `shares` is a sequence's tasks, or if RAGGED the `span_bits` of `find_task`.
    batch, tokens, token_step, output_rows, output_step, next_n, shares = sizes
    TEAM: tl.constexpr = COLUMNS // CHANNELS
    CHUNKS: tl.constexpr = WIDTH // COLUMNS
    ENTRIES: tl.constexpr = GROUPS if RATIO == 4 else 1
    lane, task = tl.arange(0, GROUPS * TEAM), tl.program_id(0) // CHUNKS
    group, column = lane // TEAM, tl.program_id(0) % CHUNKS * COLUMNS + lane % TEAM * CHANNELS
    wait_for_previous(ARCH)
    let_next_start(ARCH)

    tasks = task.to(tl.int64) + 1
    while task < tasks:  # more than once only if sequences share rows of kv_score
        if RAGGED:
            b, turn, turns, _, total = pooling.find_task(kv_lens, start_pos, (batch, tokens), shares, task)
            tasks = total
        else:
            turns = shares.to(tl.int32)
            b, turn = task // turns, task % turns
        length = tl.load(pointer(kv_lens, tl.int32) + b, b < batch, 0)
        start = (
            length - next_n.to(tl.int32)
            if DECODE
            else tl.load(pointer(start_pos, tl.int32) + b, b < batch, 0)
        )
        row = tl.load(pointer(cu_seq_lens, tl.int32) + b, b < batch, 0).to(tl.int64)
        out_row = tl.load(pointer(cu_kv_comp, tl.int32) + b, b < batch, 0).to(tl.int64) - start // RATIO
        real = (
            (start >= 0)
            & (start < length)
            & (length <= 1 << 30)
            & (row >= 0)
            & (row + length - start <= tokens)
        )
        sequence = (kv_score + row * token_step, token_step, ape, column, start, length)
        values_at = open_cache((paged_kv, table_kv), value_sizes, b)
        pools = (
            values_at,
            open_cache((paged_score, table_score), gate_sizes, b),
            value_sizes[4],
            gate_sizes[4],
        )

        entry = start // RATIO + turn * ENTRIES
        last = tl.where(real, (length - 1) // RATIO + (RATIO == 4), -1 << 31)
        while entry <= last:
            mine, sums = entry + group % ENTRIES, pooling.no_sums(GROUPS * TEAM)
            complete = (mine + 1) * RATIO <= length
            if RATIO == 4:
                first = mine * 4 - 4
                sums, paged = _take_slots(
                    sums, first, complete, sequence, pools, INPUT, STATE, RATIO, WIDTH, PAGE, DECODE, ARCH
                )
            else:
                at, stop = entry * RATIO, tl.minimum((entry + 1) * RATIO, length)
                closes, lacking = stop == at + RATIO, tl.zeros(lane.shape, tl.int32)
                at = tl.where(closes, at, tl.maximum(at, start & -(GROUPS * FOLD)))
                while at < stop:
                    first = at + group * FOLD
                    sums, paged = _take_slots(
                        sums, first, complete, sequence, pools, INPUT, STATE, RATIO, WIDTH, PAGE, DECODE, ARCH
                    )
                    lacking, at = tl.where(paged, lacking, 1), at + GROUPS * FOLD
                if closes:
                    sums, lacking = _merge(sums, GROUPS), lacking * 0 + tl.max(lacking, 0)
                paged = (lacking == 0) & (group == 0)
            target = out_row + mine
            inside = complete & paged & (target >= 0) & (target < output_rows)
            place = output + target * output_step + column * (OUTPUT % kinds.WIDTHS // 8)
            store_values(place, pooling.mean(sums), inside, OUTPUT, ARCH)
            entry += turns * ENTRIES
        task += tl.num_programs(0) // CHUNKS


def _lanes(constants: Constants) -> int:
    *_, groups, columns = constants
    return groups * columns // job.CHANNELS


def _registers(constants: Constants) -> int:
    """Decoding wide heads gains from a fourth program on each processor. Tuned on an H100."""
    *_, width, _, decode, _, _, _ = constants
    return 128 if decode and width == 512 else 168


REDUCTION = Kernel(reduction_kernel, _lanes, overlaps=True, registers={90: _registers})
