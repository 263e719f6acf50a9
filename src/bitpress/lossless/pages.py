"""Pages of an engine's KV cache, which the codec reads and writes where they lie."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch.autograd.graph import increment_version

from bitpress._core.checks import check_output, check_tensor, facts, resolved
from bitpress._core.graphs import outside_graphs, refuse_capture
from bitpress._core.walk import plan_walk

Index = tuple[int | slice, ...]


class PagedPool:
    """The layers of a paged cache. `pool[block_table]` is some of its `Pages`, across all layers.

    `layers` is a list of tensors of one dtype and layout, or a single tensor. Page p is the `page_size` rows
    from row `p * page_size` on along their dimension `page_dim`.
    """

    def __init__(
        self, layers: torch.Tensor | Sequence[torch.Tensor], page_dim: int = 0, page_size: int = 1
    ) -> None:
        self._stacked = not isinstance(layers, torch.Tensor)
        tensors = [layers] if isinstance(layers, torch.Tensor) else list(layers)
        if not tensors:
            raise ValueError("layers must have at least one tensor")
        if operator.index(page_size) < 1:
            raise ValueError(f"page_size must be positive, got {page_size}")
        for i, x in enumerate(tensors):
            check_tensor(x, f"layers[{i}]")
            check_output(x.detach(), f"layers[{i}]")
            if facts(x) != facts(tensors[0]):
                raise ValueError(
                    f"layers[{i}] has the device, dtype, shape and strides {facts(x)}, but layers[0] has "
                    f"{facts(tensors[0])}; make a pool for each kind of layer"
                )
        first = tensors[0]
        if not -first.dim() <= operator.index(page_dim) < first.dim():
            raise ValueError(f"page_dim is {page_dim}, but the layers have {first.dim()} dimensions")
        if plan_walk(first.shape, first.stride()).overlaps:
            raise ValueError(f"the layers have elements that may share memory (strides {first.stride()})")
        self._dim = dim = page_dim % first.dim()
        self._layers = [x.detach() for x in tensors]
        if page_size > 1:
            count = first.shape[dim] // page_size
            self._layers = [
                x.narrow(dim, 0, count * page_size).unflatten(dim, (count, page_size)) for x in self._layers
            ]
        if self._layers[0].shape[dim + 1 :].numel() < 2:
            raise ValueError(
                f"a page must have two values or more after dimension {dim}, got shape {tuple(first.shape)}"
            )

    def __len__(self) -> int:
        return self._layers[0].shape[self._dim]

    @outside_graphs
    def __getitem__(self, block_table: Sequence[int] | NDArray[np.integer] | torch.Tensor) -> "Pages":
        """A table on a GPU is read back to be checked, which waits for the device."""
        first, dim = self._layers[0], self._dim
        refuse_capture(first, "choosing pages", "choose them before the capture")
        table = np.asarray(block_table.cpu() if isinstance(block_table, torch.Tensor) else block_table)
        if table.ndim != 1 or (table.size and table.dtype.kind not in "iu"):
            raise TypeError(
                f"a block table must be a flat list of integers, got {table.dtype} of shape {table.shape}"
            )
        if (outside := table[(table < 0) | (table >= len(self))]).size:
            raise IndexError(
                f"the block table names page {outside[0]}, but the pool has pages 0 to {len(self) - 1}"
            )
        table, steps = table.astype(np.int64), [stride * first.element_size() for stride in first.stride()]
        addresses = np.array(bases := [x.data_ptr() for x in self._layers], np.int64)
        aligned = not np.bitwise_or.reduce([*addresses, *steps[: dim + 1]]) % 16
        for rows, step in zip([*map(np.arange, first.shape[:dim]), table], steps, strict=False):
            addresses = np.add.outer(addresses, rows * step)
        shape = torch.Size(addresses.shape[not self._stacked :] + first.shape[dim + 1 :])
        listed = torch.from_numpy(addresses.ravel()).to(first.device, non_blocking=True)
        return Pages(shape, first.dtype, first.device, self, table, addresses.ravel(), listed, aligned, bases)


@dataclass(frozen=True, eq=False, repr=False)
class Pages:
    """Stands for `torch.stack([layer.index_select(page_dim, block_table) for layer in layers])`, in place."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    _pool: PagedPool
    _table: NDArray[np.int64]
    _addresses: NDArray[np.int64]  # of each page of each layer, in order
    _listed: torch.Tensor  # the same on the device
    _is_aligned: bool
    _bases: list[int]

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    @property
    def is_cuda(self) -> bool:
        return self._listed.is_cuda

    def __repr__(self) -> str:
        return f"Pages(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __reduce__(self) -> tuple[object, ...]:
        return operator.getitem, (self._pool, self._table)

    def record_stream(self, stream: torch.cuda.Stream) -> None:
        """As `Tensor.record_stream`."""
        for x in (self._listed, *self._pool._layers):
            x.record_stream(stream)

    def data_ptr(self) -> int:
        """The address that a walk over pages starts from."""
        if self._bases != [x.data_ptr() for x in self._pool._layers]:
            raise ValueError("a layer's memory has moved since these pages were chosen; choose them again")
        return self._listed.data_ptr()

    @property
    def _page_strides(self) -> tuple[int, ...]:
        return self._pool._layers[0].stride()[self._pool._dim + 1 :]

    @cached_property
    def _share_memory(self) -> bool:
        starts = np.sort(self._addresses)
        return bool((starts[1:] == starts[:-1]).any())

    def _part(self, index: Index) -> "Values":
        """`index` is integers and then one slice, which is all that is asked of a whole choice of pages."""
        pool, depth = self._pool, len(self.shape) - len(self._page_strides)
        if len(index) > depth:  # within one page
            layer, *outer, page = index[:depth] if pool._stacked else (0, *index[:depth])
            return pool._layers[layer][(*outer, int(self._table[page]), *index[depth:])]  # type: ignore[call-overload]
        *outer, rows = index
        assert isinstance(rows, slice)
        start, stop, _ = rows.indices(self.shape[len(outer)])
        each = self.shape[len(index) : depth].numel()
        first = int(np.ravel_multi_index((*outer, start), self.shape[: len(index)])) * each  # type: ignore[arg-type]
        some, shape = (
            slice(first, first + (stop - start) * each),
            torch.Size((stop - start, *self.shape[len(index) :])),
        )
        return replace(self, shape=shape, _addresses=self._addresses[some], _listed=self._listed[some])


Values = torch.Tensor | Pages


def part(x: Values, index: Index) -> Values:
    return x if not index else x._part(index) if isinstance(x, Pages) else x[index]


def readable(x: Values, name: str) -> Values:
    return x if isinstance(x, Pages) else resolved(x, name)


def check_writable(out: Values, name: str) -> None:
    if not isinstance(out, Pages):
        check_output(out, name)
    elif out._share_memory:
        raise ValueError(f"{name} has a page twice: its block table or its pool's layers repeat one")


def check_like(
    out: Values, dtype: torch.dtype, shape: torch.Size, device: torch.device | None = None
) -> None:
    check_writable(out, "out")
    for what, got, wanted in [
        ("dtype", out.dtype, dtype),
        ("shape", out.shape, shape),
        ("device", out.device, device),
    ]:
        if wanted is not None and got != wanted:
            raise ValueError(f"out must have {what} {wanted}, got {got}")


def mark_written(out: Values) -> None:
    increment_version(out._pool._layers if isinstance(out, Pages) else out)
