"""Triton device functions for a cluster: neighbouring programs that can read each other's shared memory.

They need sm_90 or later, and a `Kernel` with `cluster` set.
"""

import triton
import triton.language as tl


@triton.jit
def address_in(address: tl.tensor, member: tl.tensor) -> tl.tensor:
    """Where a read finds what a member has at this address of its shared memory."""
    return tl.inline_asm_elementwise(
        "mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r", [address, member], tl.int32, True, 1
    )


@triton.jit
def read_32(address: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(
        "ld.shared::cluster.u32 $0, [$1];", "=r,r", [address], tl.uint32, False, 1
    )


@triton.jit
def read_64_if(address: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Undefined where it is not wanted."""
    return tl.inline_asm_elementwise(
        "@$2 ld.shared::cluster.u64 $0, [$1];", "=l,r,b", [address, wanted], tl.uint64, False, 1
    )


@triton.jit
def meet() -> None:
    """Waits for all members, and orders their reads and writes. None may end while another reads from it."""
    tl.inline_asm_elementwise("barrier.cluster.arrive; barrier.cluster.wait;", "=r", [], tl.int32, False, 1)


@triton.jit
def end_if(done: tl.tensor) -> None:
    tl.inline_asm_elementwise("@$1 exit;", "=r,b", [done], tl.int32, False, 1)
