"""The Triton kernel for rows of up to 1,024 scores and k up to 32: a warp picks them one by one."""

import triton
import triton.language as tl

from bitpress._core import kinds
from bitpress._core.device import Words, wait_for_previous
from bitpress._core.kernel import Kernel
from bitpress._core.warp import least_among, shuffle
from bitpress.select import job
from bitpress.select.order import find_row, key_of, load_score, order_of, store_results


@triton.jit
def _ascending(keys: Words, rounds: tl.tensor) -> Words:
    """For lane j of a warp, the j-th least of the warp's distinct keys; and the last that was found."""
    lane = tl.arange(0, job.SHORT_LANES) % 32
    floor = tl.zeros(lane.shape, keys[0].dtype)
    mine, done = floor, 0
    while done < rounds:
        gap = keys[0] - floor  # keys that are taken wrap round to the top
        for e in tl.static_range(1, len(keys)):
            gap = tl.minimum(gap, keys[e] - floor)
        floor += least_among(gap, 32) + 1
        mine = tl.where(lane == done, floor - 1, mine)
        done += 1
    return mine, floor - 1


@triton.jit
def short_kernel(
    addresses: Words,
    sizes: Words,
    KIND: tl.constexpr,
    LARGEST: tl.constexpr,
    RESULT: tl.constexpr,
    LENGTH_BYTES: tl.constexpr,
    PAGE_BYTES: tl.constexpr,
    INDEX_BITS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    INDEX: tl.constexpr = (1 << INDEX_BITS) - 1
    lane, k = tl.arange(0, job.SHORT_LANES) % 32, sizes[3].to(tl.int32)
    row = tl.program_id(0) * (job.SHORT_LANES // 32) + tl.arange(0, job.SHORT_LANES) // 32
    wait_for_previous(ARCH)
    scores, length = find_row(addresses, sizes, tl.minimum(row, sizes[0] - 1), KIND, LENGTH_BYTES)
    loaded: Words = ()
    for at in tl.static_range(0, INDEX + 1, 32):
        loaded += (load_score(scores, tl.minimum(lane + at, sizes[1].to(tl.int32) - 1), None, KIND, ARCH),)
    # The index takes the place of an order's low bits, which only float32 uses.
    orders: Words = ()
    keys: Words = ()
    for e in tl.static_range(len(loaded)):
        orders += (tl.where(lane + 32 * e < length, order_of(loaded[e], LARGEST, ARCH), 0xFFFFFFFF),)
        keys += (orders[e] >> INDEX_BITS << INDEX_BITS | (lane + 32 * e).to(tl.uint32),)
    mine, last = _ascending(keys, k + 1 if KIND == kinds.F32 else k)
    if KIND == kinds.F32:
        following = tl.where(lane == k - 1, last, shuffle(mine, lane + 1, ARCH))
        in_doubt = ((mine ^ following) <= INDEX) & (lane < tl.minimum(k, length - 1))
        if tl.max(in_doubt.to(tl.int32), 0) > 0:
            whole: Words = ()
            for e in tl.static_range(len(loaded)):
                whole += (key_of(orders[e], lane + 32 * e, INDEX_BITS),)
            mine = _ascending(whole, k)[0].to(tl.uint32)
    index = tl.where(lane < length, (mine & INDEX).to(tl.int32), -1)
    store_results(addresses, sizes, row, scores, lane, index, KIND, RESULT, PAGE_BYTES, ARCH)


SHORT = Kernel(short_kernel, job.SHORT_LANES, overlaps=True)
