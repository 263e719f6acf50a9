"""Triton device functions for the order of scores, and for a row's input and results.

A score's order is a uint32 that is smaller for a better score. All NaNs are equal and above infinity,
and -0 equals 0. With the index below it, it makes a key, and no two keys of a row are equal.
"""

import triton
import triton.language as tl

from bitpress._core import kinds
from bitpress._core.access import load, store
from bitpress._core.device import Words, pointer
from bitpress._core.elements import as_float, to_float
from bitpress.select import job


@triton.jit
def order_of(x: tl.tensor, LARGEST: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    if ARCH > 0:  # where any arithmetic makes every NaN the greatest positive one
        bits = tl.inline_asm_elementwise("add.f32 $0, $1, 0f00000000;", "=r,r", [x], tl.int32, True, 1)
    else:
        bits = tl.where(x == x, x.to(tl.int32, bitcast=True), kinds.NAN)
    signed = tl.minimum((bits ^ (bits >> 31 & 0x7FFFFFFF)) - (bits >> 31), 0x7FC00000)
    return (-signed if LARGEST else signed).to(tl.uint32, bitcast=True) + 0x80000000


@triton.jit
def score_of(order: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    signed = (order ^ 0x80000000).to(tl.int32, bitcast=True)
    signed = -signed if LARGEST else signed
    return as_float(tl.abs(signed) | (signed & -0x80000000))


@triton.jit
def key_of(order: tl.tensor, index: tl.tensor, index_bits: tl.tensor) -> tl.tensor:
    return order.to(tl.uint64) << index_bits | index.to(tl.uint32).to(tl.uint64)


@triton.jit
def tight(order: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Without the low bits that are 0 for every score of a kind."""
    return order >> (16 if KIND == kinds.BF16 else 13 if KIND == kinds.F16 else 0)


@triton.jit
def load_bits(
    scores: tl.tensor, index: tl.tensor, inside: tl.tensor, KIND: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """Where many are loaded, `inside` should be None: short of predicates, ptxas would load one by one."""
    BYTES: tl.constexpr = KIND % kinds.WIDTHS // 8
    return load(scores + index.to(tl.uint32).to(tl.int64) * BYTES, inside, BYTES, ARCH)


@triton.jit
def load_score(
    scores: tl.tensor, index: tl.tensor, inside: tl.tensor, KIND: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    return to_float(load_bits(scores, index, inside, KIND, ARCH), 0, KIND)


@triton.jit
def as_candidate(bits: tl.tensor, index: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """An index above the aligned word that holds its score. Here a 16-bit score fills both halves."""
    return key_of(index, bits if KIND == kinds.F32 else bits * 0x10001, 32)


@triton.jit
def candidate_score(candidate: tl.tensor, scores: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    word = candidate.to(tl.uint32)
    if KIND != kinds.F32:
        word >>= ((candidate >> 32).to(tl.uint32) + (scores >> 1).to(tl.uint32) & 1) * 16
    return to_float(word, 0, KIND)


@triton.jit
def _load_integer(base: tl.tensor, index: tl.tensor, inside: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    return tl.load(pointer(base, tl.int32 if BYTES == 4 else tl.int64) + index, inside, 0)


@triton.jit
def find_row(
    addresses: Words, sizes: Words, row: tl.tensor, KIND: tl.constexpr, LENGTH_BYTES: tl.constexpr
) -> Words:
    """The address of a row's scores, and how many of them count."""
    length, row_step = sizes[1:3]
    if LENGTH_BYTES:
        length = tl.maximum(tl.minimum(_load_integer(addresses[1], row, row >= 0, LENGTH_BYTES), length), 0)
    return addresses[0] + row.to(tl.int64) * row_step * (KIND % kinds.WIDTHS // 8), length.to(tl.int32)


@triton.jit
def store_results(
    addresses: Words,
    sizes: Words,
    row: tl.tensor,
    scores: tl.tensor,
    slot: tl.tensor,
    index: tl.tensor,
    KIND: tl.constexpr,
    RESULT: tl.constexpr,
    PAGE_BYTES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Fills slots of a row's results. An index of -1 stays so."""
    page_table, indices, values = addresses[2:5]
    k, inner, page_size, page_step = sizes[3:7]
    inside = (slot < k.to(tl.int32)) & (row < sizes[0])
    if RESULT == job.INDICES:
        if PAGE_BYTES:
            size = page_size.to(tl.int32)
            place = row.to(tl.int64) * page_step + index // size
            page = _load_integer(page_table, place, inside & (index >= 0), PAGE_BYTES).to(tl.int32)
            index = tl.where((index < 0) | (page < 0), -1, page * size + index % size)
        store(indices + (row.to(tl.int64) * k + slot) * 4, index, inside, 4, ARCH)
    else:
        BYTES: tl.constexpr = KIND % kinds.WIDTHS // 8
        outer = row // inner.to(tl.int32)
        place = (outer.to(tl.int64) * k + slot) * inner + (row - outer * inner)
        store(values + place * BYTES, load_bits(scores, index, inside, KIND, ARCH), inside, BYTES, ARCH)
        tl.store(pointer(indices, tl.int64) + place, index.to(tl.int64), inside)
