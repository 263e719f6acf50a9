"""LZ4 blocks of integer weights, expanded from host memory or from where they stay resident."""

from collections.abc import Sequence
from copy import copy
from functools import partial
from itertools import pairwise
from typing import Any, Self

import torch

from bitpress._core import backend, kinds, launch
from bitpress._core.checks import FLOATS, Device, usable_device
from bitpress._core.graphs import needs_operator, outside_graphs, refuse_capture, register
from bitpress._core.lazy import load
from bitpress._core.memory import CPU, empty
from bitpress._core.threads import spread
from bitpress.quant.lz4 import job
from bitpress.quant.lz4.blocks import CPU_KERNELS, Blocks, Scaling, checked_scaling, raise_first
from bitpress.quant.lz4.job import Addresses, Variant
from bitpress.quant.tensor import output_for

_WINDOWS = (4 << 10, 8 << 10, 16 << 10, 32 << 10)  # larger blocks are decoded in global memory
_LEAST_UPLOAD = 2 << 20


@outside_graphs
def dequantize_lz4(
    blocks: Sequence[Any],
    counts: Any,
    scales: Any,
    zero_points: Any = None,
    *,
    bits: int = 4,
    group_size: int | None = None,
    dtype: torch.dtype = torch.float16,
    device: Device = "cpu",
) -> torch.Tensor:
    """`(code - zero_point) * scale` for all values of raw LZ4 blocks, as one flat tensor.

    `blocks` are bytes-like, and `counts` their numbers of values. 4-bit codes are unsigned and low
    nibble first, and each block starts on a byte; 8-bit codes are signed. There is a scale and a zero
    point for each block or, with `group_size`, for each group of the result. `zero_points` may also be
    one number for all, and defaults to 0. Raises `CorruptDataError` naming the first malformed block,
    and waits for a GPU to learn that.
    """
    source = Blocks(blocks, counts, bits)
    scaling, device = checked_scaling(source, scales, zero_points, group_size), usable_device(device)
    out = output_for((source.count,), device, dtype, None, torch.float16)
    refuse_capture(out, "dequantize_lz4()", "use Lz4Tensor.dequantize()")
    scaling = scaling.to(device)
    if backend.uses_triton(device):
        _upload_and_expand(source, scaling, out)
    else:
        work = partial(load(CPU_KERNELS).expand, *_job(scaling, out, 0, 0), source.table)
        raise_first(source.spread(work, owners=(scaling, out)))
    return out


class Lz4Tensor:
    """LZ4 blocks that stay on a device. Takes the arguments of `dequantize_lz4`, and the result's shape.

    The blocks are copied and checked once, here.
    """

    def __init__(
        self,
        blocks: Sequence[Any],
        counts: Any,
        scales: Any,
        zero_points: Any = None,
        *,
        bits: int = 4,
        group_size: int | None = None,
        shape: Sequence[int] | None = None,
        device: Device = "cpu",
    ) -> None:
        source = Blocks(blocks, counts, bits)
        self._scaling = checked_scaling(source, scales, zero_points, group_size)
        self.shape = torch.Size((source.count,) if shape is None else shape)
        if self.shape.numel() != source.count or min(self.shape, default=0) < 0:
            raise ValueError(
                f"the blocks hold {source.count} values, which shape {tuple(self.shape)} does not"
            )
        source.check()
        offsets, self._largest = source.offsets(), source.largest
        self._data = empty(int(offsets[-1]), torch.uint8, CPU)
        source.gather(offsets, 0, len(source.table), self._data)
        self._table = _table_at(source, offsets)
        self._move(usable_device(device))

    @property
    def device(self) -> torch.device:
        return self._data.device

    @property
    def nbytes(self) -> int:
        parts = (self._data, self._table, *self._scaling)
        return sum(part.nbytes for part in parts if isinstance(part, torch.Tensor))

    def to(self, device: Device) -> Self:
        return copy(self)._move(usable_device(device))

    def dequantize(
        self, dtype: torch.dtype | None = None, *, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The weights in `dtype`, that of a contiguous `out`, or fp16. Does not wait for a GPU."""
        out = output_for(self.shape, self.device, dtype, out, torch.float16)
        bits, group, scales, zeros = self._scaling
        many, one = (None, zeros) if isinstance(zeros, int) else (zeros, 0)
        run = _expand_op if needs_operator() else _expand_into
        run(out, self._data, self._table, scales, many, one, bits, group, self._largest)
        return out

    def __repr__(self) -> str:
        return f"Lz4Tensor(shape={tuple(self.shape)}, device='{self.device}', nbytes={self.nbytes})"

    def _move(self, device: torch.device) -> Self:
        self._data, self._table = self._data.to(device), self._table.to(device)
        self._scaling = self._scaling.to(device)
        return self


def _table_at(source: Blocks, offsets: Any) -> torch.Tensor:
    table = source.table.copy()
    table[:, job.OFFSET] = offsets[:-1]
    return torch.from_numpy(table)


def _job(
    scaling: Scaling, out: torch.Tensor, data: int, table: int, damaged: int = 0
) -> tuple[Addresses, Variant]:
    bits, group, scales, zeros = scaling
    many, zero = (False, zeros) if isinstance(zeros, int) else (True, zeros.data_ptr())
    element = kinds.UINT4 if bits == 4 else kinds.INT8
    addresses = Addresses(out.data_ptr(), data, table, scales.data_ptr(), zero, damaged)
    return addresses, Variant(element, FLOATS[scales.dtype], FLOATS[out.dtype], group, many)


def _launch(out: torch.Tensor, blocks: int, largest: int, at: Addresses, variant: Variant) -> None:
    unit = 16 // out.itemsize
    window = next((window for window in _WINDOWS if largest <= window), 0)
    constants = (*variant, 1 if at.out % 16 or variant.group % unit else unit, window)
    kernel = load("bitpress.quant.lz4.kernels").LZ4
    launch.launch(out.device.index, (kernel,), (blocks,), (tuple(at),), constants)


def _upload_and_expand(source: Blocks, scaling: Scaling, out: torch.Tensor) -> None:
    """The blocks pass through the GPU in slabs, so that they add little to the output's memory."""
    offsets, total, device = source.offsets(), len(source.table), out.device
    table, slab = _table_at(source, offsets).to(device), max(_LEAST_UPLOAD, min(out.nbytes // 32, 16 << 20))
    firsts = sorted({*offsets[:-1].searchsorted(range(0, offsets[-1], slab)).tolist(), total})
    damaged = torch.full((len(firsts),), total, dtype=torch.int32, device=device)
    for number, (first, stop) in enumerate(pairwise(firsts)):
        size = int(offsets[stop] - offsets[first])
        staged = torch.empty(size, dtype=torch.uint8, device=CPU, pin_memory=out.is_cuda)
        source.gather(offsets, first, stop, staged)
        data, part = staged.to(device, non_blocking=True), scaling
        if not scaling.group:
            zeros = scaling.zero_points
            part = scaling._replace(
                scales=scaling.scales[first:], zero_points=zeros if isinstance(zeros, int) else zeros[first:]
            )
        places = data.data_ptr() - int(offsets[first]), table[first].data_ptr(), damaged[number].data_ptr()
        _launch(out, stop - first, source.largest, *_job(part, out, *places))
        del data
    for first, block in zip(firsts, damaged.tolist(), strict=True):
        if block < total:
            source.refuse(first + block)


def _expand_into(
    out: torch.Tensor,
    data: torch.Tensor,
    table: torch.Tensor,
    scales: torch.Tensor,
    zero_points: torch.Tensor | None,
    zero_point: int,
    bits: int,
    group: int,
    largest: int,
) -> None:
    if not out.is_contiguous():
        raise ValueError(f"out must be contiguous, got strides {out.stride()}")
    if -scales.nbytes < scales.data_ptr() - out.data_ptr() < out.nbytes:
        raise ValueError("out overlaps the scales")
    scaling = Scaling(bits, group, scales, zero_point if zero_points is None else zero_points)
    at, variant = _job(scaling, out, data.data_ptr(), table.data_ptr())
    if backend.uses_triton(out.device):
        _launch(out, len(table), largest, at, variant)
    else:
        work = partial(load(CPU_KERNELS).expand, at, variant, table.numpy())
        spread(work, len(table), (1 << 18) * len(table) // max(out.numel(), 1) + 1, (out, data, scaling))


_expand_op = register(
    "dequantize_lz4_into(Tensor(a!) out, Tensor data, Tensor table, Tensor scales, Tensor? zero_points,"
    " int zero_point, int bits, int group, int largest) -> ()",
    _expand_into,
)
