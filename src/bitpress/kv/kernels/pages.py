"""Triton device functions that find the rows of a paged cache.

A cache comes as (address, block table's row, pages, bytes from page to page, blocks in the table).
"""

import triton
import triton.language as tl

from bitpress._core.access import load
from bitpress._core.device import Words, pointer
from bitpress.kv import job

data_bytes, scale_bytes = map(triton.constexpr_function, (job.data_bytes, job.scale_bytes))


@triton.jit
def open_cache(addresses: Words, sizes: Words, sequence: tl.tensor) -> Words:
    """From the addresses of data and table, and from pages, page step, blocks and the table's step."""
    table = addresses[1] + sequence.to(tl.int64) * sizes[3] * 4
    return addresses[0], table, sizes[0].to(tl.uint32), sizes[1], sizes[2].to(tl.uint32)


@triton.jit
def find_page(
    cache: Words, row: tl.tensor, wanted: tl.tensor, ROWS: tl.constexpr, ARCH: tl.constexpr
) -> Words:
    """The address of a row's page, its place there, and whether there is such a page."""
    data, table, pages, page_step, blocks = cache
    block = row.to(tl.uint32) // ROWS
    listed = wanted & (row >= 0) & (block < blocks)
    page = load(table + block.to(tl.int64) * 4, listed, 4, ARCH)
    return data + page.to(tl.int64) * page_step, row.to(tl.uint32) % ROWS, listed & (page < pages)


@triton.jit
def find_entry(
    cache: Words,
    entry: tl.tensor,
    wanted: tl.tensor,
    LAYOUT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    ARCH: tl.constexpr,
) -> Words:
    """The addresses of an entry's data and scales, and whether it has a page."""
    page, place, exists = find_page(cache, entry, wanted, ROWS, ARCH)
    DATA: tl.constexpr = data_bytes(LAYOUT, WIDTH)
    return page + place * DATA, page + (ROWS * DATA + place * scale_bytes(LAYOUT, WIDTH)), exists


@triton.jit
def find_sequence(sequences: tl.tensor, token: tl.tensor, tokens: tl.tensor, batch: tl.tensor) -> Words:
    """A token's row of the block tables, and whether it has one. Without `sequences`, all share alike."""
    named = tl.load(pointer(sequences, tl.int32) + token, sequences != 0, 0)
    even = token.to(tl.int32) // tl.maximum(tokens.to(tl.int32) // batch.to(tl.int32), 1)
    sequence = tl.where(sequences != 0, named, even)
    return sequence, (sequence >= 0) & (sequence < batch)
