"""Triton device functions that read a row once, and list the scores that pass a guessed threshold.

Whatever passes is a prefix of the row in key order. If that has at least k scores and fits the list,
it holds the answer.
"""

import triton
import triton.language as tl

from bitpress._core import kinds, shared
from bitpress._core.access import load_words, prefetch
from bitpress._core.device import Words, popcount
from bitpress._core.elements import to_float, unpack
from bitpress.select import job
from bitpress.select.guess import draw_samples, guess
from bitpress.select.order import as_candidate, load_bits, score_of


@triton.jit
def _bound(order: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """What `_mark` compares with, for scores of up to this order to pass."""
    return score_of(tl.maximum(order + 1, 0x00800000) if LARGEST else tl.minimum(order, 0xFF800000), LARGEST)


@triton.jit
def _mark(
    marks: tl.tensor,
    x: tl.tensor,
    bound: tl.tensor,
    BIT: tl.constexpr,
    LARGEST: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Sets a bit if x passes. A NaN always passes for the largest, and never for the smallest."""
    if ARCH > 0:
        TEST: tl.constexpr = "gtu" if LARGEST else "le"
        MARK: tl.constexpr = f"{{ .reg .pred p; setp.{TEST}.f32 p, $2, $3; @p or.b32 $0, $0, {1 << BIT}; }}"
        marks = tl.inline_asm_elementwise(MARK, "=r,0,r,r", [marks, x, bound], tl.uint32, True, 1)
    else:
        marks |= ((x <= bound) != LARGEST).to(tl.uint32) << BIT
    return marks


@triton.jit
def _keep(
    room: tl.tensor,
    candidates: tl.tensor,
    scores: tl.tensor,
    first: tl.tensor,
    gap: tl.tensor,
    marks: tl.tensor,
    KIND: tl.constexpr,
    CAPACITY: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Lists marked scores, out of the cache. A lane's vectors start at `first`, `gap` scores apart."""
    BYTES: tl.constexpr = KIND % kinds.WIDTHS // 8
    EACH: tl.constexpr = 16 // BYTES
    if ARCH > 0:  # each lane loops over its own marks, which Triton cannot say
        KEEP: tl.constexpr = f"""{{ .reg .pred p; .reg .b32 left, at, bit, index, t; .reg .b64 from;
            setp.ne.u32 p, $1, 0; vote.sync.any.pred p, p, -1; @!p bra DONE;
            popc.b32 t, $1; atom.shared.add.u32 at, [$2], t; add.u32 t, t, at;
            setp.le.and.u32 p, t, {CAPACITY}, p; selp.b32 left, $1, 0, p; mad.lo.u32 at, at, 8, $3;
            setp.eq.u32 p, left, 0; @p bra DONE;
            NEXT: bfind.u32 bit, left; shl.b32 t, 1, bit; xor.b32 left, left, t;
            shr.u32 t, bit, {2 if EACH == 4 else 3};
            add.u32 index, $4, bit; mad.lo.u32 index, t, $6, index;
            mad.wide.u32 from, index, {BYTES}, $5; and.b64 from, from, {-4 if BYTES == 2 else -1};
            cp.async.ca.shared.global [at], [from], 4; st.shared.u32 [at + 4], index;
            add.u32 at, at, 8; setp.ne.u32 p, left, 0; @p bra NEXT;
            DONE: bar.warp.sync -1; }}"""
        operands = [marks, room + job.COUNT, candidates, first, scores, gap]
        tl.inline_asm_elementwise(KEEP, "=r,r,r,r,r,l,r", operands, tl.int32, False, 1)
    else:
        while tl.max(marks, 0) != 0:
            rest = marks & (marks - 1)
            bit = popcount((marks ^ rest) - 1, ARCH).to(tl.int32)
            index = first + bit + bit // EACH * gap
            bits = load_bits(scores, index, marks != 0, KIND, ARCH)
            append(room + job.COUNT, candidates, bits, index, marks != 0, KIND, CAPACITY, ARCH)
            marks = rest


@triton.jit
def append(
    counter: tl.tensor,
    candidates: tl.tensor,
    bits: tl.tensor,
    index: tl.tensor,
    wanted: tl.tensor,
    KIND: tl.constexpr,
    CAPACITY: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    slot = shared.fetch_add(counter + index * 0, index * 0 + 1, wanted, ARCH)
    shared.store(candidates + slot * 8, as_candidate(bits, index, KIND), wanted & (slot < CAPACITY), ARCH)


@triton.jit
def _load_tile(
    body: tl.tensor, first: tl.tensor, step: tl.tensor, vectors: tl.tensor, ARCH: tl.constexpr
) -> Words:
    """Past the row's end, its last vector again."""
    VECTORS: tl.constexpr = job.VECTORS
    tile: Words = ()
    for v in tl.static_range(VECTORS):
        vector = tl.minimum(first + v * step, vectors - 1)
        tile += (load_words(body + vector.to(tl.uint32).to(tl.int64) * 16, None, 4, ARCH),)
    return tile


@triton.jit
def sieve(
    room: tl.tensor,
    candidates: tl.tensor,
    work: Words,
    KIND: tl.constexpr,
    LARGEST: tl.constexpr,
    LANES: tl.constexpr,
    SAMPLES: tl.constexpr,
    RUN: tl.constexpr,
    CAPACITY: tl.constexpr,
    AHEAD: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Goes over one split's tiles of a row that is longer than CAPACITY. Returns how many passed.

    With AHEAD, a row that is not split has two more tiles fetched during the guess.
    """
    scores, length, k, split, splits = work
    BYTES: tl.constexpr = KIND % kinds.WIDTHS // 8
    EACH: tl.constexpr = 16 // BYTES
    lane = tl.arange(0, LANES)
    head = (-scores.to(tl.int32) & 15) // BYTES
    vectors, body = (length - head) // EACH, scores + head * BYTES

    samples = draw_samples(body, vectors, LANES, SAMPLES, RUN, ARCH)
    # Splits take turns by warps, so that a run of good scores is shared among them.
    mine, step, at = (lane // 32 * splits + split) * 32 + lane % 32, length * 0 + splits * LANES, 0
    tile = _load_tile(body, mine, step, vectors, ARCH)
    if AHEAD:
        line = LANES * job.VECTORS + lane * 8
        prefetch(body + line.to(tl.int64) * 16, line < vectors, ARCH)
    shared.store(room + job.COUNT + lane * 0, lane * 0, lane == 0, ARCH)
    share = k.to(tl.float32) / length.to(tl.float32)
    order, last_tie = guess(room, samples, head, share, KIND, LARGEST, RUN, ARCH)
    with_ties, without_ties = _bound(order, LARGEST), _bound(order - 1, LARGEST)

    while at < vectors:
        first, marks = head + (mine + at) * EACH, tl.zeros(lane.shape, tl.uint32)
        for v in tl.static_range(len(tile)):
            # All scores of a vector take the same bound, which may let a few more ties pass.
            bound = tl.where(first <= last_tie - v * step * EACH, with_ties, without_ties)
            values, found = unpack(tile[v], EACH, KIND), marks
            for e in tl.static_range(EACH):
                found = _mark(found, values[e], bound, v * EACH + e, LARGEST, ARCH)
            marks = tl.where(mine < vectors - at - v * step, found, marks)
        at += step * job.VECTORS
        tile = _load_tile(body, mine + at, step, vectors, ARCH)
        _keep(room, candidates, scores, first, (step - 1) * EACH, marks, KIND, CAPACITY, ARCH)

    if (split == 0) & (vectors * EACH < length):  # what lies before and after the aligned vectors
        index = tl.where(lane < head, lane, lane + vectors * EACH)
        bits, bound = (
            load_bits(scores, index, index < length, KIND, ARCH),
            tl.where(index <= last_tie, with_ties, without_ties),
        )
        passes = _mark(bits * 0, to_float(bits, 0, KIND), bound, 0, LARGEST, ARCH) != 0
        append(room + job.COUNT, candidates, bits, index, passes & (index < length), KIND, CAPACITY, ARCH)
    shared.wait_for_fetches(ARCH)
    return shared.read(room + job.COUNT, 32, ARCH)
