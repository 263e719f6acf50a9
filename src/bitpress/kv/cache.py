"""`PagedCache`, a tensor of pages with its format."""

import operator
from functools import lru_cache
from typing import Self

import numpy as np
import torch

from bitpress._core import backend, kinds
from bitpress._core.checks import Device, check_tensor, facts
from bitpress._core.graphs import outside_graphs
from bitpress._core.lazy import load
from bitpress._core.memory import empty
from bitpress.kv import job
from bitpress.kv.arguments import ANY, INT32, bind, dense, expect, written
from bitpress.kv.geometry import measure, page_bytes

LAYOUTS = {
    "bf16": kinds.BF16,
    "fp16": kinds.F16,
    "fp32": kinds.F32,
    "fp8": job.FP8,
    "fp8_scaled": job.FP8_SCALED,
    "mxfp4": job.MXFP4,
    "flashmla": job.FLASHMLA,
}

_TILE = 2048  # values that a program of `read` decodes
_measure = lru_cache(256)(measure)


def _layout(format: str) -> int:
    if format not in LAYOUTS:
        raise ValueError(f"format must be one of {', '.join(LAYOUTS)}, got {format!r}")
    return LAYOUTS[format]


class PagedCache:
    """Pages of `tokens_per_block` entries in `data`, which is used in place and counts as bytes.

    The first of several dimensions counts the pages; a flat tensor has them back to back. `format` is
    "bf16", "fp16" or "fp32" (the scatter op's type 0), "fp8", "fp8_scaled", "mxfp4" (types 1 to 3) or
    "flashmla".
    """

    def __init__(self, data: torch.Tensor, format: str, head_dim: int, tokens_per_block: int) -> None:
        self.data, self.format, self.layout = written(data, "data"), format, _layout(format)
        self.head_dim, self.tokens_per_block = operator.index(head_dim), operator.index(tokens_per_block)
        self._geometry = measure(facts(data), "data", self.layout, self.head_dim, self.tokens_per_block)
        used = page_bytes(self.layout, self.head_dim, self.tokens_per_block)[0]
        # The scatter op takes any contiguous tensor for pages without gaps, except in FlashMLA's layout.
        if (
            data.dim() > 1
            and data.is_contiguous()
            and data.nbytes != used * len(data)
            and format != "flashmla"
        ):
            raise ValueError(
                f"data must have pages of {used} bytes for this format and size, got {data.dtype} of shape"
                f" {tuple(data.shape)}; if they are padded, pass a view without the padding"
            )

    @classmethod
    def zeros(
        cls, pages: int, format: str, head_dim: int, tokens_per_block: int, device: Device = "cpu"
    ) -> Self:
        step = page_bytes(_layout(format), head_dim, tokens_per_block)[1]
        return cls(
            torch.zeros((pages, step), dtype=torch.uint8, device=device), format, head_dim, tokens_per_block
        )

    @property
    def pages(self) -> int:
        return self._geometry.pages

    @property
    def cache_scale_type(self) -> int:
        """What `compressor_postprocess_scatter` calls this format."""
        return 0 if self.format in ("bf16", "fp16", "fp32") else self.layout

    @outside_graphs
    def read(self, blocks: torch.Tensor, count: int) -> torch.Tensor:
        """The first `count` entries of the sequence with this row of a block table, in float32. Waits."""
        check_tensor(blocks, "blocks")
        expect(facts(blocks), "blocks", blocks.device, (ANY,), INT32)
        if count < 0:
            raise ValueError(f"count must not be negative, got {count}")
        data, rows, count = self.data, self.tokens_per_block, operator.index(count)
        written(data.detach(), "data")
        geometry = _measure(facts(data), "data", self.layout, self.head_dim, rows)
        table = dense(blocks[None, : -(-count // rows)], "blocks", 4)
        pages = np.append(table.numpy(force=True), -1)
        if (paged := int(((pages < 0) | (pages >= geometry.pages)).argmax())) * rows < count:
            raise ValueError(f"entry {paged * rows} has no page")
        table, out = table.to(data.device), empty((count, self.head_dim), torch.float32, data.device)
        at = data.data_ptr(), table.data_ptr()
        if backend.uses_triton(data.device):
            tile, sizes = _TILE // self.head_dim, ((count,), geometry.sizes(facts(table)))
            constants = self.layout, self.head_dim, rows, geometry.align, tile
            bind(data.device, "gather.GATHER", -(-count // tile), sizes, constants)((*at, out.data_ptr()))
        else:
            cache, owners = geometry.cpu_sizes(facts(table)), (data, table, out)
            load("bitpress.kv.cpu.gather").read((*at, 0), cache, 0, range(count), out.data_ptr(), 0, owners)
        return out

    def __repr__(self) -> str:
        sizes = f"{self.pages} pages of {self.tokens_per_block} x {self.head_dim}"
        return f"PagedCache({self.format}, {sizes}, {self.data.device})"


def check_cache(cache: PagedCache, name: str, width: int) -> None:
    if not isinstance(cache, PagedCache):
        raise TypeError(f"{name} must be a PagedCache, got {type(cache).__name__}")
    if cache.head_dim != width:
        raise ValueError(f"{name} must have a head size of {width}, got {cache.head_dim}")
