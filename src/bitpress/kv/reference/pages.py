"""Reads and writes the entries of a paged cache."""

import torch

from bitpress.kv import job
from bitpress.kv.geometry import Geometry
from bitpress.kv.reference import entries


def find(
    blocks: torch.Tensor, rows: torch.Tensor, page_rows: int, pages: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For rows of one sequence: the page, the place on it, and whether there is such a page."""
    block = rows.long() // page_rows
    listed = (block >= 0) & (block < len(blocks))
    page = torch.full_like(block, -1).masked_scatter(listed, blocks[block[listed]].long())
    return page, rows.long() % page_rows, (page >= 0) & (page < pages)


def _planes(cache: torch.Tensor, geometry: Geometry) -> tuple[torch.Tensor, torch.Tensor]:
    """The data and the scales, each of shape (pages, rows, bytes)."""
    layout, width, rows, pages, step = geometry
    data, scales = job.data_bytes(layout, width), job.scale_bytes(layout, width)
    whole = cache.new_empty(0, dtype=torch.uint8).set_(cache.untyped_storage())
    first = cache.storage_offset() * cache.itemsize
    return (
        whole.as_strided((pages, rows, data), (step, data, 1), first),
        whole.as_strided((pages, rows, scales), (step, scales, 1), first + rows * data),
    )


def write(
    cache: torch.Tensor, geometry: Geometry, page: torch.Tensor, place: torch.Tensor, x: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Encodes rows into their places, and returns their data and scales."""
    data, scales = _planes(cache, geometry)
    data[page, place], scales[page, place] = encoded = entries.encode(x, geometry.layout)
    return encoded


def read(
    cache: torch.Tensor, geometry: Geometry, blocks: torch.Tensor, rows: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Those entries of a sequence that have a page, and which they are."""
    page, place, exists = find(blocks, rows, geometry.rows, geometry.pages)
    page, place, (data, scales) = page[exists], place[exists], _planes(cache, geometry)
    return entries.decode(data[page, place], scales[page, place], geometry.layout), exists
