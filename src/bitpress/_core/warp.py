"""Triton device functions for a program of 32 lanes, which on CUDA is one warp."""

import triton
import triton.language as tl


@triton.jit
def shuffle(x: tl.tensor, lane: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """For each lane, the int32 that lane `lane % 32` holds."""
    if ARCH > 0:
        out = tl.inline_asm_elementwise(
            "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,r", [x, lane], tl.int32, False, 1
        )
    else:
        out = tl.gather(x, lane & 31, 0)
    return out


@triton.jit
def synchronise(ARCH: tl.constexpr) -> None:
    """Orders the lanes' accesses to memory before it and after it."""
    if ARCH > 0:
        tl.inline_asm_elementwise("bar.warp.sync -1;", "=r", [], tl.int32, False, 1)
    else:
        tl.debug_barrier()
