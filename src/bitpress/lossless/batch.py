"""The serving path for many tensors at once."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.autograd.graph import increment_version

from bitpress._core.checks import check_output, check_tensor
from bitpress._core.graphs import refuse_capture, register
from bitpress.lossless.backends import CpuTable, GpuTable, make_tables
from bitpress.lossless.buffers import check_holds, check_pair, check_room
from bitpress.lossless.jobs import Job, make_job, plan_for, plan_output

_LAYOUT = attrgetter("shape", "dtype")


class Batch:
    """Tensors paired with buffers, prepared once and then coded in one launch as often as needed.

    Each pair behaves as in `compress_into` and `decompress_into`. Tensors that differ in dtype,
    device or kind of strides take one launch for each kind. Preparing waits for the device;
    `compress` and `decompress` neither wait nor allocate, and can be captured in a CUDA graph,
    which is valid while the batch lives. If a tensor has moved or changed its shape, the next call
    prepares anew.
    """

    _jobs: list[Job]
    _tables: list[CpuTable | GpuTable]
    _fit_to_compress: bool
    _fit_to_decompress: bool

    def __init__(
        self, tensors: Sequence[torch.Tensor], buffers: Sequence[torch.Tensor], level: str = "fast"
    ) -> None:
        if len(tensors) != len(buffers):
            raise ValueError(f"got {len(tensors)} tensors but {len(buffers)} buffers")
        self._tensors, self._buffers, self._level = list(tensors), list(buffers), level
        if not torch.compiler.is_compiling():
            self._prepare()

    def compress(self) -> None:
        """Compresses each tensor into its buffer, on the current stream."""
        if torch.compiler.is_compiling():
            _compress_op([x.detach() for x in self._tensors], self._buffers, self._level)
            return
        self._follow_moves()
        if not self._fit_to_compress:
            for i, (job, buffer) in enumerate(zip(self._jobs, self._buffers, strict=True)):
                check_room(job.plan, buffer, f"buffers[{i}]")
            self._fit_to_compress = True
        for table in self._tables:
            table.encode()

    def decompress(self) -> None:
        """Fills each tensor from its buffer, on the current stream."""
        if torch.compiler.is_compiling():
            _decompress_op(self._buffers, self._tensors, self._level)
            return
        self._follow_moves()
        if not self._fit_to_decompress:
            starts = [x.data_ptr() for x in self._tensors if x.numel()]
            if len(set(starts)) < len(starts):
                raise ValueError("two of the tensors to be filled share memory")
            for i, (out, buffer) in enumerate(zip(self._tensors, self._buffers, strict=True)):
                check_output(out, f"tensors[{i}]")
                check_holds(
                    plan_output(out, self._level, f"tensors[{i}]").layout.fixed, buffer, f"buffers[{i}]"
                )
            self._fit_to_decompress = True
        for table in self._tables:
            table.decode()
        increment_version(self._tensors)

    def _views(self) -> list[Any]:
        both = self._tensors + self._buffers
        return [
            *map(torch.Tensor.data_ptr, both),
            *map(_LAYOUT, both),
            *map(torch.Tensor.stride, self._tensors),
        ]

    def _follow_moves(self) -> None:
        # `share_memory_`, `resize_`, `t_` and assigning to `.data` all change what a tensor views.
        if self._views() != self._prepared_for:
            self._prepare()

    def _prepare(self) -> None:
        self._fit_to_compress = self._fit_to_decompress = False
        self._prepared_for: list[Any] = []
        self._jobs = []
        spans = []  # device, start, stop, number of the buffer or -1
        for i, (x, buffer) in enumerate(zip(self._tensors, self._buffers, strict=True)):
            check_tensor(x, f"tensors[{i}]")
            if x.is_conj() or x.is_neg():
                raise ValueError(f"tensors[{i}] is a lazily conjugated or negated view; resolve it first")
            refuse_capture(x, "Batch()", "prepare it before the capture")
            plan = plan_for(x, self._level)
            check_pair(plan, x, buffer, f"buffers[{i}]")
            self._jobs.append(make_job(plan, x, buffer))
            spans.append((x.get_device(), x.data_ptr(), x.data_ptr() + plan.extent, -1))
            spans.append((x.get_device(), buffer.data_ptr(), buffer.data_ptr() + buffer.numel(), i))
        _check_apart(spans)
        self._tables = make_tables(self._jobs, blocking=True)
        self._prepared_for = self._views()


def _check_apart(spans: list[tuple[int, int, int, int]]) -> None:
    """Requires that no buffer overlaps another buffer or a tensor."""
    furthest = (-2, 0, -1)  # device, stop and number of the span that reaches furthest so far
    for device, start, stop, number in sorted(span for span in spans if span[1] < span[2]):
        if (device, start) < furthest[:2] and max(number, furthest[2]) >= 0:
            raise ValueError(f"buffers[{max(number, furthest[2])}] overlaps another buffer or a tensor")
        furthest = max(furthest, (device, stop, number))


# A compiled graph moves tensors between calls, so these prepare the batch every time.
_compress_op = register(
    "compress_batch_into(Tensor[] tensors, Tensor(a!)[] buffers, str level) -> ()",
    lambda tensors, buffers, level: Batch(tensors, buffers, level).compress(),
    capturable=False,
)
_decompress_op = register(
    "decompress_batch_into(Tensor[] buffers, Tensor(a!)[] tensors, str level) -> ()",
    lambda buffers, tensors, level: Batch(tensors, buffers, level).decompress(),
    capturable=False,
)
