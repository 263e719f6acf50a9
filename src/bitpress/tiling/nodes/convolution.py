"""Convolutions in one to three dimensions, transposed ones too.

A band's input is gathered, with its padding, in one buffer that has the channels last. On a GPU our own
kernel takes it from there, because cuDNN's workspace cannot be known in advance: it can be gigabytes for
a band of a few rows.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from bitpress._core import backend
from bitpress._core.checks import FLOATS
from bitpress._core.lazy import load
from bitpress.tiling.graph import Cut, Node, Read, Ref, Spec
from bitpress.tiling.sizes import GIB, MIB, SAME, Window


def _channels_last(like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return like.new_empty((shape[0], *shape[2:], shape[1])).movedim(-1, 1)


class Convolution(Node):
    """The inputs are x, the weight and perhaps the bias."""

    name, takes_pieces = "convolution", True

    def __init__(
        self,
        inputs: Sequence[Ref],
        spec: Spec,
        windows: Sequence[Window],
        dilation: Sequence[int],
        groups: int,
        transposed: bool,
    ) -> None:
        super().__init__(inputs, spec)
        self.windows, self.dilation, self.groups, self.transposed = (
            list(windows),
            dilation,
            groups,
            transposed,
        )
        self.preferred_axis = max(len(spec.shape) - 2, 2)
        self.depth = prod(inputs[1].shape) // spec.shape[1]  # products in each result
        self.work *= self.depth
        self.on_kernel = backend.uses_triton(spec.device) and spec.dtype in FLOATS

    def reads(self, axis: int) -> Sequence[Read | None] | None:
        first = Read(axis, self.windows[axis - 2] if axis else SAME)
        return None if axis == 1 else [first, *[None] * (len(self.inputs) - 1)]

    def _padded(self, shape: Sequence[int]) -> list[int]:
        spatial = (window.padded_rows(size) for window, size in zip(self.windows, shape[2:], strict=True))
        return [shape[0], self.inputs[0].shape[1], *spatial]

    def _library_scratch(self, padded: int, result: int, is_direct: bool) -> int:
        """What torch takes for an input and a result of so many bytes. An estimate from above."""
        weights, channels = self.inputs[1].nbytes, (self.inputs[0].shape[1], self.spec.shape[1])
        if self.spec.device.type == "cpu" and not is_direct:  # the input unfolded for one matrix product
            return result // channels[1] * self.depth * self.groups + padded + result + weights
        # Both in another layout with channels in whole vectors, and likewise the weights.
        vector = 16 if self.spec.device.type == "cpu" else 8
        wider = [-(-count // self.groups // vector) * vector * self.groups / count for count in channels]
        return int(padded * wider[0] + result * wider[1] + 2 * weights * wider[0] * wider[1])

    def scratch(self, axis: int | None, cut: Cut) -> tuple[int, int]:
        def of(shape: Sequence[int]) -> int:
            padded, result = (prod(x) * self.spec.dtype.itemsize for x in (self._padded(shape), shape))
            weights = self.inputs[1].nbytes * (2 if self.transposed else 1)
            if self.on_kernel:
                return padded + weights
            if self._uses_onednn():  # which takes channels last as they are
                return (
                    padded + weights + self._library_scratch(0, 0, True) + MIB // 8 * torch.get_num_threads()
                )
            return (
                padded
                + weights
                + self._library_scratch(padded, result, False)
                + 8 * MIB * (self.spec.device.type == "cuda")
            )

        if axis is None:
            return 0, of(self.extent)
        one, two = (of((*self.extent[:axis], rows, *self.extent[axis + 1 :])) for rows in (1, 2))
        return two - one, max(2 * one - two, 0)

    def untouched_scratch(self) -> int:
        x, result = self.inputs[0], self.spec.nbytes
        if self.spec.device.type == "cpu":
            return self._library_scratch(x.nbytes, result, self._uses_onednn() and prod(x.shape[:4]) > 20480)
        # In full fp32, or when it times them, cuDNN may pick an algorithm by Fourier transform.
        cudnn: Any = torch.backends.cudnn
        erratic = cudnn.benchmark or (
            self.spec.dtype == torch.float32 and cudnn.conv.fp32_precision != "tf32"
        )
        copy = x.nbytes * (not x.is_contiguous and x.strides[1] != 1)
        return (
            self._library_scratch(x.nbytes, result, True)
            + copy
            + (8 * GIB + 8 * result if erratic else 96 * MIB)
        )

    def _uses_onednn(self) -> bool:
        return (
            self.spec.device.type == "cpu"
            and self.spec.dtype == torch.float32
            and torch.backends.mkldnn.is_available()
        )

    def _gather(
        self, pieces: list[torch.Tensor], like: torch.Tensor, shape: list[int], start: int
    ) -> torch.Tensor:
        """The pieces are the rows that the band from `start` on reads, or the whole input."""
        buffer, axis = _channels_last(like, self._padded(shape)), self.axis or 0
        if any(window.spread > 1 for window in self.windows):
            buffer.zero_()
        inner, source = buffer, [slice(None)] * len(shape)
        for dim, window in enumerate(self.windows, 2):
            offset = start if dim == axis else 0
            low, high = window.reads(offset, offset + shape[dim], self.inputs[0].shape[dim])
            if low == high:
                return buffer.zero_()
            begin, end = window.place(low, offset), window.place(high - 1, offset) + 1
            for edge, size in ((0, begin), (end, inner.shape[dim] - end)):
                if size:
                    inner.narrow(dim, edge, size).zero_()
            if (begin, end, window.spread) != (0, inner.shape[dim], 1):
                inner = inner[(slice(None),) * dim + (slice(begin, end, window.spread),)]
            source[dim] = slice(None) if dim == axis else slice(low, high)
        at = 0
        for piece in pieces:
            inner.narrow(axis, at, piece.shape[axis]).copy_(piece[tuple(source)])
            at += piece.shape[axis]
        return buffer

    def run(self, inputs: list[Any], cut: Cut) -> torch.Tensor:
        pieces, weight, bias = inputs[0], inputs[1], inputs[2].contiguous() if inputs[2:] else None
        shape, dims = list(self.extent), len(self.windows)
        if self.axis is not None:
            shape[self.axis] = cut.stop - cut.start
        x = self._gather(pieces, weight, shape, cut.start)
        if self.transposed:
            weight = (
                weight.flip(list(range(2, 2 + dims)))
                .unflatten(0, (self.groups, -1))
                .transpose(1, 2)
                .flatten(0, 1)
            )
        weight, stride = (
            weight.movedim(1, -1).contiguous().movedim(-1, 1),
            [window.stride for window in self.windows],
        )
        if self.on_kernel:
            out = _channels_last(x, shape)
            load("bitpress.tiling.launch").convolve(x, weight, bias, out, stride, self.dilation, self.groups)
            return out
        none = [0] * dims
        if self._uses_onednn():  # torch would unfold a band of few rows instead, at many times its size
            return torch.mkldnn_convolution(x, weight, bias, none, stride, self.dilation, self.groups)
        return torch.convolution(x, weight, bias, stride, none, self.dilation, False, none, self.groups)
