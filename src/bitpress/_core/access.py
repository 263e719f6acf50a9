"""Triton device functions that load and store at each lane's own address, where `inside` is true.

On CUDA they are inline PTX, because Triton's coalescing pass takes a third of a second for each
`tl.load` in a large kernel and has nothing to decide here.
"""

import triton
import triton.language as tl

from bitpress._core.device import Words, pointer


@triton.jit
def _unit_pointer(address: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    return pointer(address, tl.uint8 if BYTES == 1 else tl.uint16 if BYTES == 2 else tl.uint32)


@triton.jit
def load(address: tl.tensor, inside: tl.tensor, BYTES: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """1, 2 or 4 bytes as a uint32, or 0. With `inside` None, every lane loads."""
    if ARCH > 0 and inside is None:
        x = tl.inline_asm_elementwise(
            f"ld.global.u{8 * BYTES} $0, [$1];", "=r,l", [address], tl.uint32, False, 1
        )
    elif inside is None:
        x = tl.load(_unit_pointer(address, BYTES)).to(tl.uint32)
    elif ARCH > 0:
        operands = [address, tl.broadcast_to(inside, address.shape), tl.zeros(address.shape, tl.uint32)]
        x = tl.inline_asm_elementwise(
            f"@$2 ld.global.u{8 * BYTES} $0, [$1];", "=r,l,b,0", operands, tl.uint32, False, 1
        )
    else:
        x = tl.load(_unit_pointer(address, BYTES), tl.broadcast_to(inside, address.shape), 0).to(tl.uint32)
    return x


@triton.jit
def load_64(address: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    if ARCH > 0:
        x = tl.inline_asm_elementwise("ld.global.u64 $0, [$1];", "=l,l", [address], tl.uint64, False, 1)
    else:
        x = tl.load(pointer(address, tl.uint64))
    return x


@triton.jit
def store(
    address: tl.tensor, x: tl.tensor, inside: tl.tensor, BYTES: tl.constexpr, ARCH: tl.constexpr
) -> None:
    """The low 1, 2 or 4 bytes of a 32-bit integer."""
    if ARCH > 0:
        tl.inline_asm_elementwise(
            f"@$3 st.global.u{8 * BYTES} [$1], $2;", "=r,l,r,b", [address, x, inside], tl.int32, False, 1
        )
    else:
        tl.store(_unit_pointer(address, BYTES), x, inside)


@triton.jit
def _word_pointers(address: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    words = pointer(address, tl.uint32)[:, None] + tl.arange(0, WORDS)[None, :]
    return tl.multiple_of(words, (4 * WORDS, 4 * WORDS))


@triton.jit
def load_words(
    address: tl.tensor, inside: tl.tensor, WORDS: tl.constexpr, ARCH: tl.constexpr, other: tl.tensor = 0
) -> Words:
    """2, 4 or 8 words from an address aligned to them or to 16 bytes; or, of up to 4, `other` for each.

    For 2 or 4, `inside` may be None.
    """
    other = tl.full(address.shape, other, tl.uint32)
    if WORDS == 8:
        words = load_words(address, inside, 4, ARCH) + load_words(address + 16, inside, 4, ARCH)
    elif ARCH > 0 and WORDS == 4 and inside is None:
        words = tl.inline_asm_elementwise(
            "ld.global.v4.u32 {$0, $1, $2, $3}, [$4];",
            "=r,=r,=r,=r,l",
            [address],
            (tl.uint32, tl.uint32, tl.uint32, tl.uint32),
            False,
            1,
        )
    elif ARCH > 0 and inside is None:
        words = tl.inline_asm_elementwise(
            "ld.global.v2.u32 {$0, $1}, [$2];", "=r,=r,l", [address], (tl.uint32, tl.uint32), False, 1
        )
    elif ARCH > 0:
        words = load_over(address, inside, (other, other, other, other)[:WORDS], ARCH)
    else:
        if inside is None:
            x = tl.load(_word_pointers(address, WORDS))
        else:
            x = tl.load(_word_pointers(address, WORDS), inside[:, None], other[:, None])
        if WORDS == 4:
            even, odd = tl.split(tl.reshape(x, (address.shape[0], 2, 2)))
            a, c = tl.split(even)
            b, d = tl.split(odd)
            words = (a, b, c, d)
        else:
            words = tl.split(x)
    return words


@triton.jit
def load_over(address: tl.tensor, inside: tl.tensor, words: Words, ARCH: tl.constexpr) -> Words:
    """2 or 4 words from memory where `inside`, and else those given, which takes no more registers."""
    if ARCH > 0 and len(words) == 4:
        out = tl.inline_asm_elementwise(
            "@$5 ld.global.v4.u32 {$0, $1, $2, $3}, [$4];",
            "=r,=r,=r,=r,l,b,0,1,2,3",
            (address, inside) + words,
            (tl.uint32, tl.uint32, tl.uint32, tl.uint32),
            False,
            1,
        )
    elif ARCH > 0:
        out = tl.inline_asm_elementwise(
            "@$3 ld.global.v2.u32 {$0, $1}, [$2];",
            "=r,=r,l,b,0,1",
            (address, inside) + words,
            (tl.uint32, tl.uint32),
            False,
            1,
        )
    else:
        loaded, out = load_words(address, inside, len(words), ARCH), ()
        for k in tl.static_range(len(words)):
            out += (tl.where(inside, loaded[k], words[k]),)
    return out


@triton.jit
def load_ragged(
    address: tl.tensor, left: tl.tensor, wanted: tl.tensor, UNIT: tl.constexpr, ARCH: tl.constexpr
) -> Words:
    """16 bytes, UNIT at a time, with zeros after the first `left`. `wanted` may be None if some are left."""
    if UNIT == 16:
        words = load_words(address, None if wanted is None else wanted & (left > 0), 4, ARCH)
    else:
        words = ()
        for first in tl.static_range(0, 16, 4):
            word = tl.zeros(left.shape, tl.uint32)
            for k in tl.static_range(first, first + 4, UNIT):
                inside = left > k if wanted is None else wanted & (left > k)
                word |= load(address + k, inside, UNIT, ARCH) << (k % 4 * 8)
            words += (word,)
    return words


@triton.jit
def store_words(address: tl.tensor, words: Words, inside: tl.tensor, ARCH: tl.constexpr) -> None:
    if len(words) == 8:
        store_words(address, words[:4], inside, ARCH)
        store_words(address + 16, words[4:], inside, ARCH)
    elif ARCH > 0:
        WRITE: tl.constexpr = "v4.u32 [$1], {$3, $4, $5, $6}" if len(words) == 4 else "v2.u32 [$1], {$3, $4}"
        tl.inline_asm_elementwise(
            f"@$2 st.global.{WRITE};",
            "=r,l,b,r,r,r,r" if len(words) == 4 else "=r,l,b,r,r",
            (address, inside) + words,
            tl.int32,
            False,
            1,
        )
    else:
        if len(words) == 4:
            x = tl.join(tl.join(words[0], words[2]), tl.join(words[1], words[3]))
            x = tl.reshape(x, (address.shape[0], 4))
        else:
            x = tl.join(words[0], words[1])
        tl.store(_word_pointers(address, len(words)), x, inside[:, None])


@triton.jit
def prefetch(address: tl.tensor, inside: tl.tensor, ARCH: tl.constexpr) -> None:
    """Starts to bring 128 aligned bytes into the L2 cache."""
    if ARCH > 0:
        tl.inline_asm_elementwise(
            "@$2 prefetch.global.L2 [$1];", "=r,l,b", [address, inside], tl.int32, False, 1
        )
