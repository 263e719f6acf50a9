"""The Triton kernels that go with a link. Addresses and lengths are multiples of 16 bytes."""

import triton
import triton.language as tl

from bitpress._core.access import load_words, store_words
from bitpress._core.device import Words, pointer
from bitpress._core.kernel import Kernel

LANES, UNITS = tl.constexpr(256), tl.constexpr(8)  # UNITS are 16 bytes that a lane has in flight
STEP = tl.constexpr(16 * LANES.value * UNITS.value)


@triton.jit
def ship_kernel(job: Words, ARCH: tl.constexpr) -> None:
    """Copies the bytes from `start` to `stop` of a stream, as far as its head says that it reaches."""
    stream, target, start, stop = job
    stop = tl.minimum(stop, tl.load(pointer(stream, tl.int64)))
    first = start + tl.program_id(0).to(tl.int64) * STEP
    while first < stop:
        at = first + tl.arange(0, LANES) * 16
        units: Words = ()
        for k in tl.static_range(0, 16 * LANES * UNITS, 16 * LANES):
            units += (load_words(stream + at + k, at + k < stop, 4, ARCH),)
        for k in tl.static_range(UNITS):
            store_words(target - start + at + k * 16 * LANES, units[k], at + k * 16 * LANES < stop, ARCH)
        first += tl.num_programs(0).to(tl.int64) * STEP


@triton.jit
def checksum_kernel(job: Words, ARCH: tl.constexpr) -> None:
    """Adds `sign` times the checksum of a frame's later words to its first.

    Each word is mixed with its place by a bijection, so that a change of one always shows.
    """
    frame, size, sign = job
    place = tl.program_id(0).to(tl.int64) * (STEP // 8) + tl.arange(0, STEP // 8)
    inside = (place > 0) & (8 * place < size)
    word = tl.load(pointer(frame, tl.uint64) + place, inside, 0) + place.to(tl.uint64) * 0x1E3779B97F4A7C15
    word = (word ^ word >> 32) * 0x3F58476D1CE4E5B9
    word = (word ^ word >> 29) * 0x14D049BB133111EB
    total = tl.sum(tl.where(inside, word ^ word >> 32, 0).to(tl.int64))
    tl.atomic_add(pointer(frame, tl.int64), total * sign, sem="relaxed")


SHIP, CHECKSUM = Kernel(ship_kernel, LANES.value), Kernel(checksum_kernel, LANES.value)
