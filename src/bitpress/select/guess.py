"""Triton device functions that guess a threshold from samples at random places of a row.

The guess is a key, not a score, so it parts equal scores too and works alike on any data. Samples
fall into groups, and the number of groups with a sample among the k best is binomial; the threshold
is the best sample of a group that is ranked well beyond that number.

Memory comes in runs, so there are two guesses and the stricter counts. One takes a single score of
each run. The other takes all, which makes it closer, unless neighbouring scores are alike; then it is
looser, but never too strict. With RUN 1 there is only the first, which is enough where k is large.
"""

import triton
import triton.language as tl

from bitpress._core import kinds, shared
from bitpress._core.access import load_words
from bitpress._core.device import Words
from bitpress._core.elements import unpack
from bitpress._core.warp import least_among, sum_among
from bitpress.select import job
from bitpress.select.order import key_of, order_of


@triton.jit
def rank_in_table(table: tl.tensor, key: tl.tensor, AMONG: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """How many of a table's GROUPS keys are less. AMONG lanes hold one key, and share the work."""
    PARTS: tl.constexpr = job.GROUPS // AMONG
    first = table + tl.arange(0, key.shape[0]) % AMONG * 8
    rank = tl.zeros(key.shape, tl.int32)
    for part in tl.static_range(PARTS):
        rank += (shared.read(first + part * AMONG * 8, 64, ARCH) < key).to(tl.int32)
    return sum_among(rank, AMONG)


@triton.jit
def draw_samples(
    body: tl.tensor,
    vectors: tl.tensor,
    LANES: tl.constexpr,
    SAMPLES: tl.constexpr,
    RUN: tl.constexpr,
    ARCH: tl.constexpr,
) -> Words:
    """Vectors with their numbers. RUN lanes take neighbouring ones, from each equal stretch of the row.

    A group's turns are numbered so that any first few of them are spread over the whole row.
    """
    lane = tl.arange(0, LANES)
    AMONG: tl.constexpr = LANES // job.GROUPS
    TURNS: tl.constexpr = SAMPLES * AMONG // RUN
    stretch = (vectors // RUN).to(tl.float32) * (1.0 / (TURNS * job.GROUPS))
    samples: Words = ()
    for s in tl.static_range(SAMPLES):
        group, turn = lane // AMONG, (lane % AMONG + s * AMONG) // RUN
        number = ((turn + group * 5) % TURNS * job.GROUPS + group).to(tl.uint32)
        noise = (number * number + number) * 0x9E3779B1
        place = (number.to(tl.float32) + (noise >> 8).to(tl.float32) * 2.0**-24) * stretch
        vector = tl.minimum(place.to(tl.int32) * RUN + (lane + group) % RUN, vectors - 1)
        samples += ((load_words(body + vector.to(tl.uint32).to(tl.int64) * 16, None, 4, ARCH), vector),)
    return samples


@triton.jit
def _safe_rank(each: tl.tensor, share: tl.tensor) -> tl.tensor:
    """For groups of `each` samples; GROUPS or more if there is none. plan.py has the same rule."""
    mean = each.to(tl.float32) * share
    hit = tl.minimum(mean / (1 + (mean - share) * 0.5), 1.0)
    return (job.GROUPS * hit + job.SIGMAS * tl.sqrt(job.GROUPS * hit * (1 - hit)) + job.SKEW).to(tl.int32)


@triton.jit
def guess(
    room: tl.tensor,
    samples: Words,
    head: tl.tensor,
    share: tl.tensor,
    KIND: tl.constexpr,
    LARGEST: tl.constexpr,
    RUN: tl.constexpr,
    ARCH: tl.constexpr,
) -> Words:
    """The order and index of a threshold that all but surely lets the best `share` of the row pass."""
    lane = tl.arange(0, samples[0][1].shape[0])
    AMONG: tl.constexpr = lane.shape[0] // job.GROUPS
    EACH: tl.constexpr = 128 // (KIND % kinds.WIDTHS)
    # With more samples than this, most groups would hit.
    most = tl.maximum((0.5 / share).to(tl.int32), 1)
    singles = tl.minimum(most, len(samples) * AMONG // RUN)
    vectors = tl.minimum(tl.maximum(most // EACH, 1), len(samples) * AMONG)
    single_rank, whole_rank = (
        tl.minimum(_safe_rank(singles, share), job.GROUPS - 1),
        _safe_rank(vectors * EACH, share),
    )

    single = tl.full(lane.shape, 0xFFFFFFFFFFFFFFFF, tl.uint64)
    whole = single
    for s in tl.static_range(len(samples)):
        values, index = unpack(samples[s][0], EACH, KIND), head + samples[s][1] * EACH
        best, turn = values[0], lane % AMONG + s * AMONG
        one = best  # from any place in the run, for scores that have a period
        for e in tl.static_range(1, EACH):
            one = tl.where((lane // (AMONG * RUN) + turn) % EACH == e, values[e], one)
            if LARGEST:
                best = tl.maximum(best, values[e], propagate_nan=tl.PropagateNan.ALL)
            else:
                best = tl.minimum(best, values[e])
        key = key_of(order_of(one, LARGEST, ARCH), index, 32)
        single = tl.where((turn % RUN == 0) & (turn < singles * RUN), tl.minimum(single, key), single)
        key = key_of(order_of(best, LARGEST, ARCH), index, 32)
        whole = tl.where(turn < vectors, tl.minimum(whole, key), whole)

    # Half of a group's lanes go on with each guess.
    TEAM: tl.constexpr = AMONG // 2 if RUN > 1 else AMONG
    second, best, wanted = lane % AMONG >= TEAM, least_among(single, AMONG), single_rank + lane * 0
    if RUN > 1:
        best = tl.where(second, least_among(whole, AMONG), best)
        wanted = tl.where(second, tl.minimum(whole_rank, job.GROUPS - 1), wanted)
    best = best // job.GROUPS * job.GROUPS | (lane // AMONG).to(tl.uint64)  # so that no two groups tie
    table, leads = room + job.TABLE + second * (8 * job.GROUPS), lane % TEAM == 0
    shared.store(table + lane // AMONG * 8, best, leads, ARCH)
    tl.debug_barrier()
    shared.store(
        room + job.THRESHOLDS + second * 8,
        best,
        leads & (rank_in_table(table, best, TEAM, ARCH) == wanted),
        ARCH,
    )
    tl.debug_barrier()
    threshold = shared.read(room + job.THRESHOLDS, 64, ARCH)
    if RUN > 1:
        close = shared.read(room + job.THRESHOLDS + 8, 64, ARCH)
        threshold = tl.where(whole_rank < job.GROUPS, tl.minimum(threshold, close), threshold)
    return (threshold >> 32).to(tl.uint32), threshold.to(tl.int32)
