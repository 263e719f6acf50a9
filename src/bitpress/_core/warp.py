"""Triton device functions across neighbouring lanes. A warp is 32 of them, on any hardware."""

import triton
import triton.language as tl


@triton.jit
def shuffle(x: tl.tensor, lane: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """For each lane, the word that lane `lane % 32` of its warp holds."""
    if ARCH > 0:
        out = tl.inline_asm_elementwise(
            "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,r", [x, lane], x.dtype, False, 1
        )
    else:
        out = tl.gather(x, tl.arange(0, x.shape[0]) & -32 | lane & 31, 0)
    return out


@triton.jit
def synchronise(ARCH: tl.constexpr) -> None:
    """Orders one warp's accesses to memory before it and after it."""
    if ARCH > 0:
        tl.inline_asm_elementwise("bar.warp.sync -1;", "=r", [], tl.int32, False, 1)
    else:
        tl.debug_barrier()


@triton.jit
def _in_teams(x: tl.tensor, AMONG: tl.constexpr) -> tl.tensor:
    return tl.reshape(x, (x.shape[0] // AMONG, AMONG))


@triton.jit
def _to_all(x: tl.tensor, AMONG: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.broadcast_to(x[:, None], (x.shape[0], AMONG)), (x.shape[0] * AMONG,))


@triton.jit
def least_among(x: tl.tensor, AMONG: tl.constexpr) -> tl.tensor:
    """For each lane, the least value of its team of AMONG neighbours."""
    return _to_all(tl.min(_in_teams(x, AMONG), 1), AMONG)


@triton.jit
def most_among(x: tl.tensor, AMONG: tl.constexpr) -> tl.tensor:
    return _to_all(tl.max(_in_teams(x, AMONG), 1), AMONG)


@triton.jit
def sum_among(x: tl.tensor, AMONG: tl.constexpr) -> tl.tensor:
    return _to_all(tl.sum(_in_teams(x, AMONG), 1), AMONG)


@triton.jit
def running_sum(x: tl.tensor) -> tl.tensor:
    """Over a lane and those before it in its warp."""
    return tl.reshape(tl.cumsum(_in_teams(x, 32), 1), x.shape)
