"""Finds the rows of a paged cache, whose sizes begin with `Geometry.sizes`."""

import numpy as np

from bitpress._core.host import inlined, pointer

Sizes = tuple[int, ...]


@inlined
def int_at(address: int, index: int) -> int:
    return np.int64(pointer(address, np.int32)[index])


@inlined
def find_page(data: int, table: int, sizes: Sizes, sequence: int, row: int, rows: int) -> int:
    """The address of a row's page, or 0 if it has none."""
    pages, page_step, blocks, table_step = sizes[:4]
    if not 0 <= row < blocks * rows:
        return 0
    page = int_at(table, sequence * table_step + row // rows)
    return data + page * page_step if 0 <= page < pages else 0


@inlined
def find_entry(data: int, table: int, cache: Sizes, sequence: int, entry: int) -> tuple[int, int]:
    """The addresses of an entry's data, or 0, and of its scales. `cache` is `Geometry.cpu_sizes`."""
    rows, data_bytes, scale_bytes = cache[6:]
    page, place = find_page(data, table, cache, sequence, entry, rows), entry % rows
    return page + place * data_bytes if page else 0, page + rows * data_bytes + place * scale_bytes
