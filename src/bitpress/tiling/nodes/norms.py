"""Norms as statistics and one pass that applies them, with the activation that follows.

Coefficients have shape (2, batch or 1, channels): a scale, and a shift that is added after it.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from bitpress.tiling import launch
from bitpress.tiling.graph import Cut, Node, Read, Ref, Spec, dense
from bitpress.tiling.sizes import SAME

ACTIVATIONS = ("", "silu", "relu")
MOST_UNIT_CHANNELS = 2048  # that a program holds
_PROGRAMS, _PIXELS = 528, 256  # that add up moments: at most in all, and the least for each


def _pixels(x: torch.Tensor) -> torch.Tensor:
    """As (batch, pixels, channels), aligned for the kernels."""
    x = x.movedim(1, -1)
    x = x if x.is_contiguous() and not x.data_ptr() % 16 else x.clone(memory_format=torch.contiguous_format)
    return x.view(len(x), -1, x.shape[-1])


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _small(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Spec:
    return Spec(shape, dense(shape), dtype, device)


class Pixelwise(Node):
    copies = True  # its input, to get the channels last
    on_kernel: bool

    def reads(self, axis: int) -> Sequence[Read | None] | None:
        return [Read(axis, SAME), *[None] * (len(self.inputs) - 1)] if axis > 1 else None

    def scratch(self, axis: int | None, cut: Cut) -> tuple[int, int]:
        """A copy with the channels last and, without the kernel, one in float32."""
        x = self.inputs[0]
        wide = 0 if self.on_kernel else prod(x.shape) * _wide(x.node.spec.dtype).itemsize
        is_result = not self.accumulates and wide == self.spec.nbytes
        return self.in_proportion(
            x.nbytes * self.copies + wide * (not is_result) + 2 * wide // x.shape[1], axis
        )


class Moments(Pixelwise):
    """Each channel's sum and sum of squares in float64, as (batch, parts, 2, channels)."""

    name, accumulates = "moments", True

    def __init__(self, x: Ref) -> None:
        (batch, channels), spec = x.shape[:2], x.node.spec
        on_kernel = launch.serves(spec.device, spec.dtype)
        parts = min(_PROGRAMS // batch, prod(x.shape[2:]) // _PIXELS) if on_kernel else 1
        super().__init__([x], _small((batch, max(parts, 1), 2, channels), torch.float64, spec.device))
        self.extent, self.work, self.on_kernel = x.shape, prod(x.shape), on_kernel

    def run(self, inputs: list[Any], cut: Cut) -> torch.Tensor:
        x, sums = _pixels(inputs[0]), inputs[1]
        if self.on_kernel:
            launch.add_moments(x, sums)
        else:  # around the band's mean, so that float32 is enough
            mean = x.mean(1, keepdim=True, dtype=_wide(x.dtype))
            rest, count = x.to(mean.dtype, copy=True).sub_(mean), x.shape[1]
            first, second, mean = rest.sum(1).double(), rest.square_().sum(1).double(), mean[:, 0].double()
            sums[:, 0] += torch.stack([first + count * mean, second + mean * (2 * first + count * mean)], 1)
        result: torch.Tensor = sums
        return result


class GroupScales(Node):
    """GroupNorm's coefficients from the moments, and then its weight and bias if it has them."""

    name = "group statistics"

    def __init__(
        self, moments: Moments, groups: int, weight: Ref | None, bias: Ref | None, eps: float
    ) -> None:
        x = moments.inputs[0]
        spec = _small((2, *x.shape[:2]), _wide(x.node.spec.dtype), x.node.spec.device)
        super().__init__([moments.ref, *filter(None, (weight, bias))], spec)
        self.groups, self.count, self.eps = groups, prod(x.shape[1:]) // groups, eps
        self.has_weight, self.has_bias = weight is not None, bias is not None

    def scratch(self, axis: int | None, cut: Cut) -> tuple[int, int]:
        return 0, 8 * self.spec.nbytes

    def run(self, inputs: list[Any], cut: Cut) -> torch.Tensor:
        sums = inputs[0].sum(1).unflatten(2, (self.groups, -1))
        mean, squares = (sums.sum(3, keepdim=True) / self.count).expand_as(sums).flatten(2).unbind(1)
        scale = ((squares - mean * mean).clamp(min=0) + self.eps).rsqrt()
        scale = scale * inputs[1] if self.has_weight else scale
        return torch.stack([scale, (inputs[-1] if self.has_bias else 0) - mean * scale]).to(self.spec.dtype)


class Coefficients(Node):
    """Those before, or 1 and 0, after one more product or sum with a number or with one for each channel."""

    name = "coefficients"

    def __init__(
        self, spec: Spec, before: Ref | None = None, multiplies: bool = True, operand: Any = 1
    ) -> None:
        super().__init__([x for x in (before, operand) if isinstance(x, Ref)], spec)
        self.multiplies, self.operand = multiplies, operand

    def scratch(self, axis: int | None, cut: Cut) -> tuple[int, int]:
        return 0, 2 * self.spec.nbytes

    def run(self, inputs: list[Any], cut: Cut) -> torch.Tensor:
        result: torch.Tensor = inputs[0].clone() if inputs else self.spec.empty().zero_()
        operand = inputs[1].flatten() if inputs[1:] else self.operand
        if not inputs:
            result[0].fill_(1)
        elif self.multiplies:
            result.mul_(operand)
        else:
            result[1].add_(operand)
        return result


class Affine(Pixelwise):
    """x * scale + shift, and an activation. With `floor`, each pixel of x is first scaled to length 1."""

    name = "norm"

    def __init__(
        self, x: Ref, coefficients: Ref, spec: Spec, activation: str = "", floor: float | None = None
    ) -> None:
        super().__init__([x, coefficients], spec)
        self.activation, self.floor = activation, floor
        self.on_kernel = launch.serves(x.node.spec.device, x.node.spec.dtype)

    def untouched_scratch(self) -> int:
        x = self.inputs[0]
        return x.nbytes * (not x.is_contiguous) + 8 * self.inputs[1].nbytes

    def run(self, inputs: list[Any], cut: Cut) -> torch.Tensor:
        x, coefficients, shape = _pixels(inputs[0]), inputs[1], inputs[0].shape
        if self.on_kernel:
            out = torch.empty_like(x, dtype=self.spec.dtype)
            activation = ACTIVATIONS.index(self.activation)
            launch.apply_affine(x, coefficients, out, activation, self.floor)
        else:
            out = x.to(coefficients.dtype, copy=True)
            if self.floor is not None:
                out /= torch.linalg.vector_norm(out, dim=2, keepdim=True).clamp_min_(self.floor)
            torch.addcmul(coefficients[1, :, None], out, coefficients[0, :, None], out=out)
            if self.activation:
                getattr(torch.nn.functional, self.activation)(out, inplace=True)
        return out.to(self.spec.dtype).view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
