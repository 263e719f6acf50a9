"""The kernel of `PagedCache.read`. A program decodes a tile of entries."""

import triton
import triton.language as tl

from bitpress._core import kinds
from bitpress._core.device import Words
from bitpress._core.kernel import Kernel
from bitpress.kv.kernels import tiles
from bitpress.kv.kernels.pages import find_entry, open_cache


@triton.jit
def gather_kernel(
    addresses: Words,
    sizes: Words,
    cache_sizes: Words,
    LAYOUT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    ALIGN: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`addresses` are those of the data, one row of a block table, and the result."""
    cache = open_cache(addresses, cache_sizes, tl.full((), 0, tl.int32))
    entry = tl.program_id(0) * TILE + tl.arange(0, TILE)
    found = find_entry(cache, entry, entry < sizes[0], LAYOUT, WIDTH, ROWS, ARCH)
    x = tiles.read_entries(found, WIDTH, LAYOUT, kinds.F32, ALIGN, ARCH)
    tiles.store_rows(addresses[2] + entry.to(tl.int64) * (4 * WIDTH), x, found[2], kinds.F32, ARCH)


GATHER = Kernel(gather_kernel, 128)
