"""The Triton kernel that appends tokens to a history's tail."""

import triton
import triton.language as tl

from bitpress._core.access import load_words, store_words
from bitpress._core.device import Words
from bitpress._core.kernel import Kernel

RUN = tl.constexpr(256)  # units of 16 bytes that a program copies


@triton.jit
def append_kernel(addresses: Words, sizes: Words, steps: Words, ARCH: tl.constexpr) -> None:
    """Joins the old tail and the new tokens, both as the next tail and at the end of what attention reads.

    The first `batch` rows go on with `first`, and any others with `second`. Each of the three inputs has the
    bytes between its rows, heads and tokens in `steps`. The two results are contiguous.
    """
    old, first, second, tail, out = addresses
    batch, heads, units = sizes[0].to(tl.int32), sizes[1].to(tl.int32), sizes[2].to(tl.int32)
    kept, tokens, sealed = sizes[3].to(tl.int32), sizes[4].to(tl.int32), sizes[5].to(tl.int64)
    runs = tl.cdiv(tokens * units, RUN)
    line, unit = tl.program_id(0) // runs, tl.program_id(0) % runs * RUN + tl.arange(0, RUN)
    row, head, token = (line // heads).to(tl.int64), (line % heads).to(tl.int64), (unit // units).to(tl.int64)
    old += row * steps[0] + head * steps[1] + token * steps[2]
    first += row * steps[3] + head * steps[4] + (token - kept) * steps[5]
    second += (row - batch) * steps[6] + head * steps[7] + (token - kept) * steps[8]
    source = tl.where(token < kept, old, tl.where(row < batch, first, second))
    words = load_words(source + unit % units * 16, token < tokens, 4, ARCH)
    place = line.to(tl.int64) * tokens * units + unit
    store_words(tail + place * 16, words, token < tokens, ARCH)
    store_words(out + (place + (line + 1) * sealed * units) * 16, words, token < tokens, ARCH)


APPEND = Kernel(append_kernel, 128)
