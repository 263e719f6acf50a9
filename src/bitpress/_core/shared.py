"""Triton device functions on memory that a program's lanes share.

On CUDA an address is a 32-bit one in shared memory, which Triton's language does not expose.
Elsewhere it is an ordinary 64-bit one, and the caller points it at global memory.
"""

import triton
import triton.language as tl

from bitpress._core import access
from bitpress._core.device import Words, pointer


@triton.jit
def allocate(BYTES: tl.constexpr) -> tl.tensor:
    """The address of new shared memory, aligned to 256 bytes. CUDA only."""
    DECLARE: tl.constexpr = f"{{ .shared .align 256 .b8 pad[{BYTES}]; mov.u32 $0, pad; }}"
    return tl.inline_asm_elementwise(DECLARE, "=r", [], tl.int32, False, 1)


@triton.jit
def granted(BYTES: tl.constexpr) -> tl.tensor:
    """The address of the BYTES that `Kernel` adds to Triton's own, which may exceed 48 KiB. CUDA only.

    Triton must use some itself, as for a reduction across warps, or the name of that memory is missing.
    """
    FIND: tl.constexpr = f"""{{ .reg .u32 size;
        mov.u32 size, %dynamic_smem_size; mov.u32 $0, global_smem;
        add.u32 $0, $0, size; sub.u32 $0, $0, {BYTES}; }}"""
    return tl.inline_asm_elementwise(FIND, "=r", [], tl.int32, False, 1)


@triton.jit
def read(address: tl.tensor, BITS: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """An int32 or a uint64, also at a scalar address."""
    if ARCH == 0:
        x = tl.load(pointer(address, tl.int32 if BITS == 32 else tl.uint64), volatile=True)
    elif BITS == 32:
        x = load(address, 32).to(tl.int32)
    else:
        x = tl.inline_asm_elementwise("ld.shared.u64 $0, [$1];", "=l,r", [address], tl.uint64, False, 1)
    return x


@triton.jit
def read_short(address: tl.tensor, BYTES: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """1, 2 or 4 bytes as a uint32."""
    return load(address, 8 * BYTES) if ARCH > 0 else access.load(address, None, BYTES, ARCH)


@triton.jit
def read_if(address: tl.tensor, wanted: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """A uint64, which is undefined where it is not wanted."""
    if ARCH > 0:
        x = tl.inline_asm_elementwise(
            "@$2 ld.shared.u64 $0, [$1];", "=l,r,b", [address, wanted], tl.uint64, False, 1
        )
    else:
        x = tl.load(pointer(address, tl.uint64), wanted, 0, volatile=True)
    return x


@triton.jit
def load(address: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """BITS bits from shared memory. CUDA only."""
    return tl.inline_asm_elementwise(f"ld.shared.u{BITS} $0, [$1];", "=r,r", [address], tl.uint32, False, 1)


@triton.jit
def load_if(address: tl.tensor, wanted: tl.tensor, other: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    if ARCH > 0:
        word = tl.inline_asm_elementwise(
            "@$2 ld.shared.u32 $0, [$1];", "=r,r,b,0", [address, wanted, other], tl.uint32, False, 1
        )
    else:
        word = tl.load(pointer(address, tl.uint32), wanted, other)
    return word


@triton.jit
def write(OPERATION: tl.constexpr, address: tl.tensor, value: tl.tensor, wanted: tl.tensor) -> None:
    """Runs a PTX store or reduction. CUDA only."""
    tl.inline_asm_elementwise(
        f"@$3 {OPERATION} [$1], $2;", "=r,r,r,b", [address, value, wanted], tl.int32, False, 1
    )


@triton.jit
def add(address: tl.tensor, word: tl.tensor, wanted: tl.tensor, ARCH: tl.constexpr) -> None:
    """An atomic addition."""
    if ARCH > 0:
        write("red.shared.add.u32", address, word, wanted)
    else:
        tl.atomic_add(pointer(address, tl.uint32), word, wanted, sem="relaxed")


@triton.jit
def store(address: tl.tensor, x: tl.tensor, wanted: tl.tensor, ARCH: tl.constexpr) -> None:
    """Stores an integer of 32 or 64 bits."""
    if ARCH == 0:
        tl.store(pointer(address, x.dtype), x, wanted)
    elif x.dtype.primitive_bitwidth == 32:
        write("st.shared.u32", address, x, wanted)
    else:
        tl.inline_asm_elementwise(
            "@$3 st.shared.u64 [$1], $2;", "=r,r,l,b", [address, x, wanted], tl.int32, False, 1
        )


@triton.jit
def fetch_add(address: tl.tensor, amount: tl.tensor, wanted: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """Atomically adds to an int32, and returns what it held. Undefined where it is not wanted."""
    if ARCH > 0:
        held = tl.inline_asm_elementwise(
            "@$3 atom.shared.add.u32 $0, [$1], $2;", "=r,r,r,b", [address, amount, wanted], tl.int32, False, 1
        )
    else:
        held = tl.atomic_add(pointer(address, tl.int32), amount, wanted, sem="relaxed")
    return held


@triton.jit
def bound(
    address: tl.tensor, word: tl.tensor, wanted: tl.tensor, KEEP: tl.constexpr, ARCH: tl.constexpr
) -> None:
    """Atomically keeps the "min" or the "max" of a uint32."""
    if ARCH > 0:
        write("red.shared.min.u32" if KEEP == "min" else "red.shared.max.u32", address, word, wanted)
    elif KEEP == "min":
        tl.atomic_min(pointer(address, tl.uint32), word, wanted, sem="relaxed")
    else:
        tl.atomic_max(pointer(address, tl.uint32), word, wanted, sem="relaxed")


@triton.jit
def fill_16(address: tl.tensor, word: tl.tensor, wanted: tl.tensor) -> None:
    """Stores a word four times. CUDA only."""
    tl.inline_asm_elementwise(
        "@$3 st.shared.v4.u32 [$1], {$2, $2, $2, $2};",
        "=r,r,r,b",
        [address, word, wanted],
        tl.int32,
        False,
        1,
    )


@triton.jit
def fetch(
    address: tl.tensor, source: tl.tensor, wanted: tl.tensor, BYTES: tl.constexpr, ARCH: tl.constexpr
) -> None:
    """Starts to copy 4 or 16 bytes from global memory; `wait_for_fetches` ends it."""
    if ARCH > 0:
        CACHE: tl.constexpr = "cg" if BYTES == 16 else "ca"
        tl.inline_asm_elementwise(
            f"@$3 cp.async.{CACHE}.shared.global [$1], [$2], {BYTES};",
            "=r,r,l,b",
            [address, source, wanted],
            tl.int32,
            False,
            1,
        )
    elif BYTES == 16:
        access.store_words(address, access.load_words(source, wanted, 4, ARCH), wanted, ARCH)
    else:
        access.store(address, access.load(source, wanted, 4, ARCH), wanted, 4, ARCH)


@triton.jit
def fetch_or_clear(
    address: tl.tensor, source: tl.tensor, wanted: tl.tensor, BYTES: tl.constexpr, ARCH: tl.constexpr
) -> None:
    """A `fetch` that writes zeros where it is not wanted."""
    if ARCH > 0:
        CACHE: tl.constexpr = "cg" if BYTES == 16 else "ca"
        tl.inline_asm_elementwise(
            f"cp.async.{CACHE}.shared.global [$1], [$2], {BYTES}, $3;",
            "=r,r,l,b",
            [address, source, wanted == 0],
            tl.int32,
            False,
            1,
        )
    elif BYTES == 16:
        access.store_words(address, access.load_words(source, wanted, 4, ARCH), address == address, ARCH)
    else:
        access.store(address, access.load(source, wanted, 4, ARCH), address == address, 4, ARCH)


@triton.jit
def read_16(address: tl.tensor, ARCH: tl.constexpr) -> Words:
    if ARCH > 0:
        words = tl.inline_asm_elementwise(
            "ld.shared.v4.u32 {$0, $1, $2, $3}, [$4];",
            "=r,=r,=r,=r,r",
            [address],
            (tl.uint32, tl.uint32, tl.uint32, tl.uint32),
            False,
            1,
        )
    else:
        words = access.load_words(address, None, 4, ARCH)
    return words


@triton.jit
def wait_for_fetches(ARCH: tl.constexpr) -> None:
    if ARCH > 0:
        tl.inline_asm_elementwise("cp.async.wait_all;", "=r", [], tl.int32, False, 1)
    tl.debug_barrier()


@triton.jit
def wait_for_earlier_fetches(LATER: tl.constexpr, ARCH: tl.constexpr) -> None:
    """Ends all groups of fetches but the last LATER. `close_fetches` makes a group."""
    if ARCH > 0:
        tl.inline_asm_elementwise(f"cp.async.wait_group {LATER};", "=r", [], tl.int32, False, 1)
    tl.debug_barrier()


@triton.jit
def close_fetches(ARCH: tl.constexpr) -> None:
    if ARCH > 0:
        tl.inline_asm_elementwise("cp.async.commit_group;", "=r", [], tl.int32, False, 1)


@triton.jit
def send_16(address: tl.tensor, target: tl.tensor, wanted: tl.tensor) -> None:
    """Copies 16 bytes to global memory. CUDA only."""
    tl.inline_asm_elementwise(
        "{ .reg .b32 a, b, c, d; @$3 ld.shared.v4.u32 {a, b, c, d}, [$1];"
        " @$3 st.global.v4.u32 [$2], {a, b, c, d}; }",
        "=r,r,l,b",
        [address, target, wanted],
        tl.int32,
        False,
        1,
    )
