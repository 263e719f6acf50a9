"""The Triton kernel that appends tokens to a history's tail."""

import triton
import triton.language as tl

from bitpress._core.access import load_words, store_words
from bitpress._core.device import Words
from bitpress._core.launch import Kernel

RUN = tl.constexpr(256)  # units of 16 bytes that a program copies


@triton.jit
def append_kernel(
    addresses: Words, sizes: Words, old_steps: Words, new_steps: Words, ARCH: tl.constexpr
) -> None:
    """Joins the old tail and the new tokens, both as the next tail and at the end of what attention reads.

    Steps are the bytes between sequences, heads and tokens. The two results are contiguous.
    """
    old, new, tail, out = addresses
    heads, units = sizes[0].to(tl.int32), sizes[1].to(tl.int32)
    kept, tokens, sealed = sizes[2].to(tl.int32), sizes[3].to(tl.int32), sizes[4].to(tl.int64)
    runs = tl.cdiv(tokens * units, RUN)
    line, unit = tl.program_id(0) // runs, tl.program_id(0) % runs * RUN + tl.arange(0, RUN)
    row, head, token = (line // heads).to(tl.int64), (line % heads).to(tl.int64), (unit // units).to(tl.int64)
    old += row * old_steps[0] + head * old_steps[1] + token * old_steps[2]
    new += row * new_steps[0] + head * new_steps[1] + (token - kept) * new_steps[2]
    words = load_words(tl.where(token < kept, old, new) + unit % units * 16, token < tokens, 4, ARCH)
    place = line.to(tl.int64) * tokens * units + unit
    store_words(tail + place * 16, words, token < tokens, ARCH)
    store_words(out + (place + (line + 1) * sealed * units) * 16, words, token < tokens, ARCH)


APPEND = Kernel(append_kernel, 128)
