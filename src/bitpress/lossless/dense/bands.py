"""Triton device functions across a block's bands, for a program with a thread for each lane of each band.

On CUDA they go through shared memory by hand: Triton's own reductions over this axis put a whole
warp's words in one bank.
"""

import triton
import triton.language as tl

from bitpress._core import shared
from bitpress._core.device import Words
from bitpress.lossless.dense import layout

LANES = tl.constexpr(layout.LANES)


@triton.jit
def for_each_band(x: tl.tensor, BANDS: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.broadcast_to(x[None, :], (BANDS, LANES)), (BANDS * LANES,))


@triton.jit
def sum_bands(words: Words, ARCH: tl.constexpr) -> Words:
    """For each of up to eight words, its sum in each lane."""
    THREADS: tl.constexpr = words[0].shape[0]
    sums: Words = ()
    if ARCH > 0:
        thread, pad = tl.arange(0, THREADS), shared.allocate(4 * THREADS)
        shared.store(pad + 4 * thread, tl.zeros_like(words[0]), thread >= 0, ARCH)
        tl.debug_barrier()
        for k in tl.static_range(len(words)):
            shared.add(pad + 4 * (k * LANES + thread % LANES), words[k], thread >= 0, ARCH)
        tl.debug_barrier()
    for k in tl.static_range(len(words)):
        if ARCH > 0:
            sums += (shared.load(pad + 4 * (k * LANES + tl.arange(0, LANES)), 32),)
        else:
            sums += (tl.sum(tl.reshape(words[k], (THREADS // LANES, LANES)), 0),)
    return sums


@triton.jit
def scan_bands(x: tl.tensor, ARCH: tl.constexpr) -> Words:
    """For each thread the sum over its lane's earlier bands, and for each lane the sum over all."""
    BANDS: tl.constexpr = x.shape[0] // LANES
    if ARCH > 0:
        thread, pad = tl.arange(0, BANDS * LANES), shared.allocate(4 * BANDS * LANES)
        shared.store(pad + 4 * thread, x, thread >= 0, ARCH)
        tl.debug_barrier()
        earlier, total = tl.zeros_like(x), tl.zeros((LANES,), tl.int32)
        for band in tl.static_range(BANDS):
            earlier = tl.where(thread // LANES == band, for_each_band(total, BANDS), earlier)
            total += shared.load(pad + 4 * (band * LANES + tl.arange(0, LANES)), 32).to(tl.int32)
    else:
        by_band = tl.reshape(x, (BANDS, LANES))
        earlier, total = tl.reshape(tl.cumsum(by_band, 0), x.shape) - x, tl.sum(by_band, 0)
    return earlier, total
