"""Triton device functions for a cluster: neighbouring programs that can read each other's shared memory.

They need sm_90 or later, and a `Kernel` with `cluster` set.
"""

import triton
import triton.language as tl


@triton.jit
def address_in(address: tl.tensor, member: tl.tensor) -> tl.tensor:
    """Where `read` finds what a member has at this address of its shared memory."""
    return tl.inline_asm_elementwise(
        "mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r", [address, member], tl.int32, True, 1
    )


@triton.jit
def read(address: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(
        f"ld.shared::cluster.u{BITS} $0, [$1];",
        "=r,r" if BITS == 32 else "=l,r",
        [address],
        tl.uint32 if BITS == 32 else tl.uint64,
        False,
        1,
    )


@triton.jit
def meet() -> None:
    """Waits for all members, and orders their reads and writes. None may end while another reads from it."""
    tl.inline_asm_elementwise("barrier.cluster.arrive; barrier.cluster.wait;", "=r", [], tl.int32, False, 1)


@triton.jit
def end_if(done: tl.tensor) -> None:
    tl.inline_asm_elementwise("@$1 exit;", "=r,b", [done], tl.int32, False, 1)
