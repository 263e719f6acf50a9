"""Triton device functions that move a lane's numbers between memory and float32."""

import triton
import triton.language as tl

from bitpress._core import kinds
from bitpress._core.access import load, load_words, store, store_words
from bitpress._core.device import Words
from bitpress._core.elements import from_float, pack, to_float


@triton.jit
def load_number(
    base: tl.tensor, index: tl.tensor, inside: tl.tensor, KIND: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """Number `index` of an array, as float32."""
    BYTES: tl.constexpr = KIND % kinds.WIDTHS // 8
    return to_float(load(base + index.to(tl.int64) * BYTES, inside, BYTES, ARCH), 0, KIND)


@triton.jit
def load_run(address: tl.tensor, inside: tl.tensor, BYTES: tl.constexpr, ARCH: tl.constexpr) -> Words:
    """Bytes that are aligned to their number or to 16, as words."""
    if BYTES <= 4:
        words = (load(address, inside, BYTES, ARCH),)
    elif BYTES <= 32:
        words = load_words(address, inside, BYTES // 4, ARCH)
    else:
        words = load_words(address, inside, 8, ARCH) + load_words(address + 32, inside, 8, ARCH)
    return words


@triton.jit
def store_values(
    address: tl.tensor, values: Words, inside: tl.tensor, KIND: tl.constexpr, ARCH: tl.constexpr
) -> None:
    """Rounds and stores one value, or a run of them that is aligned to its 8 or 16 bytes."""
    if len(values) == 1:
        store(address, from_float(values[0], KIND), inside, KIND % kinds.WIDTHS // 8, ARCH)
    else:
        store_words(address, pack(values, KIND, ARCH), inside, ARCH)
