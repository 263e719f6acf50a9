"""Convolutions in one to three dimensions, transposed ones too.

On a GPU they run on our own kernel, because cuDNN's workspace cannot be known in advance: it can be
gigabytes for a band of a few rows.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from bitpress.tiling import launch
from bitpress.tiling.graph import Cut, Node, Read, Ref, Spec
from bitpress.tiling.nodes.gather import channels_last, gather, padded_shape
from bitpress.tiling.sizes import GIB, MIB, SAME, Window


class Convolution(Node):
    """The inputs are x, the weight and perhaps the bias. x may be several `parts` along `joined`."""

    name = "convolution"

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
        self.windows, self.dilation, self.groups = tuple(windows), tuple(dilation), groups
        self.source, self.weight_bytes, self.transposed = inputs[0].shape, inputs[1].nbytes, transposed
        self.parts, self.joined, self.preferred_axis = 1, 1, max(len(spec.shape) - 2, 2)
        self.depth = prod(inputs[1].shape) // spec.shape[1]  # products in each result
        self.work *= self.depth
        self.on_kernel = launch.serves(spec.device, spec.dtype)
        self.on_cpu = spec.device.type == "cpu"
        self.on_onednn = self.on_cpu and spec.dtype == torch.float32 and torch.backends.mkldnn.is_available()

    def reads(self, axis: int) -> Sequence[Read | None] | None:
        first = [Read(axis, self.windows[axis - 2] if axis else SAME)] * self.parts
        return None if axis in (1, self.joined) else [*first, *[None] * (len(self.inputs) - self.parts)]

    def _library_scratch(self, padded: int, result: int, unfolds: bool) -> int:
        """What torch takes for an input and a result of so many bytes. An estimate from above."""
        channels = self.source[1], self.spec.shape[1]
        if unfolds:  # the input, for one matrix product
            return result // channels[1] * self.depth * self.groups + padded + result + self.weight_bytes
        # Both in another layout with channels in whole vectors, and likewise the weights.
        vector = 16 if self.on_cpu else 8
        groups = 1 if self.groups == channels[0] else self.groups  # depthwise has kernels of its own
        wider = [-(-count // groups // vector) * vector * groups / count for count in channels]
        return int(padded * wider[0] + result * wider[1] + 2 * self.weight_bytes * wider[0] * wider[1])

    def scratch(self, axis: int | None, cut: Cut) -> tuple[int, int]:
        def of(shape: Sequence[int]) -> int:
            padded = prod(padded_shape(self.windows, self.source[1], shape)) * self.spec.dtype.itemsize
            own = padded + self.weight_bytes * (1 + self.transposed)
            if self.on_kernel:
                return own
            if self.on_onednn:  # which takes channels last as they are
                return own + self._library_scratch(0, 0, False) + MIB // 8 * torch.get_num_threads()
            own += self._library_scratch(padded, prod(shape) * self.spec.dtype.itemsize, self.on_cpu)
            return own if self.on_cpu else own + 8 * MIB

        if axis is None:
            return 0, of(self.extent)
        one, two = (of((*self.extent[:axis], rows, *self.extent[axis + 1 :])) for rows in (1, 2))
        return two - one, max(2 * one - two, 0)

    def untouched_scratch(self) -> int:
        x, result = self.inputs[0], self.spec.nbytes
        if self.on_cpu:
            return self._library_scratch(x.nbytes, result, not self.on_onednn or prod(x.shape[:4]) <= 20480)
        # In full fp32, or when it times them, cuDNN may pick an algorithm by Fourier transform.
        cudnn: Any = torch.backends.cudnn
        full = self.spec.dtype == torch.float32 and cudnn.conv.fp32_precision != "tf32"
        spare = 8 * GIB + 8 * result if full or cudnn.benchmark else 96 * MIB
        copy = x.nbytes * (not x.is_contiguous and x.strides[1] != 1)
        return self._library_scratch(x.nbytes, result, False) + copy + spare

    def run(self, inputs: list[Any], cut: Cut) -> torch.Tensor:
        weight, *rest = inputs[self.parts :]
        bias, shape, axis = rest[0].contiguous() if rest else None, self.extent, self.axis or 0
        if self.axis is not None:
            shape = (*shape[:axis], cut.stop - cut.start, *shape[axis + 1 :])
        x = gather(
            inputs[: self.parts], self.joined, self.windows, self.source, shape, axis, cut.start, weight
        )
        if self.transposed:
            weight = weight.flip([*range(2, len(shape))]).unflatten(0, (self.groups, -1))
            weight = weight.transpose(1, 2).flatten(0, 1)
        if weight.stride() != (wanted := channels_last(weight.shape)) or weight.data_ptr() % 16:
            weight = weight.new_empty_strided(weight.shape, wanted).copy_(weight)
        stride, none = tuple(window.stride for window in self.windows), [0] * len(self.windows)
        if self.on_kernel:
            out = x.new_empty_strided(shape, channels_last(shape))
            launch.convolve(x, weight, bias, out, stride, self.dilation, self.groups)
            return out
        if self.on_onednn:  # torch would unfold a band of few rows instead, at many times its size
            return torch.mkldnn_convolution(x, weight, bias, none, stride, self.dilation, self.groups)
        return torch.convolution(x, weight, bias, stride, none, self.dilation, False, none, self.groups)
