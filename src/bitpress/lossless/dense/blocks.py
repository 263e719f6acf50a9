"""Triton constants and device functions on the dense level's blocks, for its encoder and decoder."""

import triton
import triton.language as tl

from bitpress._core.device import Words, popcount
from bitpress.lossless.dense import layout
from bitpress.lossless.device_jobs import COUNT, STREAM, copy_items

LANES, COLUMNS, BAND = map(tl.constexpr, (layout.LANES, layout.COLUMNS, layout.BAND))
FOLD_AT, LEVEL_AT, INDEX_AT, ENTRY = map(
    tl.constexpr, (layout.FOLD_AT, layout.LEVEL_AT, layout.INDEX_AT, layout.ENTRY)
)
MAX_FOLD, COLUMN_PLANES, GOLDEN = map(tl.constexpr, (layout.MAX_FOLD, layout.COLUMN_PLANES, layout.GOLDEN))
REMAINDER_AT, FOLD, FIELDS = map(tl.constexpr, (layout.REMAINDER_AT, layout.FOLD, layout.FIELDS))


@triton.constexpr_function
def most_bands(item: int) -> int:
    return layout.BYTE_BANDS if item == 1 else layout.FLOAT_BANDS


@triton.constexpr_function
def most_code_bytes(item: int) -> int:
    return layout.BYTE_CODE_BYTES if item == 1 else layout.FLOAT_CODE_BYTES


@triton.jit
def count_blocks(job: Words, ITEM: tl.constexpr) -> tl.tensor:
    BANDS: tl.constexpr = most_bands(ITEM)
    return (job[COUNT] // BAND + BANDS - 1) // BANDS


@triton.jit
def locate(job: Words, block: tl.tensor, fold: tl.tensor, ITEM: tl.constexpr) -> Words:
    """A block's first item, the items from one of its rows to the next, and its bands."""
    BANDS: tl.constexpr = most_bands(ITEM)
    all_bands, turn = job[COUNT] // BAND, block.to(tl.int32) % fold
    folded = (block - turn + fold) * BANDS <= all_bands
    first = tl.where(folded, (block - turn) * (BANDS * BAND) + turn * COLUMNS, block * (BANDS * BAND))
    pitch = tl.where(folded, fold, 1) * COLUMNS
    return first, pitch, tl.minimum(all_bands - block * BANDS, BANDS).to(tl.int32)


@triton.jit
def copy_remainder(job: Words, walk: Words, ITEM: tl.constexpr, ENCODING: tl.constexpr) -> None:
    first, flat = job[COUNT] // BAND * BAND, job[STREAM] + job[REMAINDER_AT]
    while first < job[COUNT]:
        copy_items(job, walk, first, job[COUNT] - first, flat, ITEM, COLUMNS, 1, ENCODING)
        first += COLUMNS
        flat += COLUMNS * ITEM


@triton.jit
def count_ones(bits: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    return popcount(bits, ARCH).to(tl.int32)
