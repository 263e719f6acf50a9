"""Quantized weights, and their expansion."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import increment_version

from bitpress._core import checks, kinds
from bitpress._core.checks import FLOATS, float_kind
from bitpress._core.graphs import needs_operator, register
from bitpress._core.memory import empty
from bitpress.quant.expand import ops
from bitpress.quant.format import ELEMENTS, MAX_LENGTH, ROUNDINGS, SCALES, Format

PARTS = ("codes", "scales", "zero_points", "group_index", "column_scales", "global_scale")
_CODE_DTYPES = {
    "e2m1": torch.float4_e2m1fn_x2,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "int8": torch.int8,
}


class QuantizedTensor:
    """Matrices of shape (..., rows, columns) as codes and scales; `Format` says how they combine.

    - `codes`: uint8, (..., rows, bytes). With `shape`, rows and bytes may be padded.
    - `scales`: bf16, fp16, fp32, e4m3 or e8m0, (..., blocks down, blocks across), or any shape if tiled.
    - `zero_points`: like the scales; uint8, or int8 for int8 codes. Default: the middle of the range.
    - `group_index`: each column's block across, where blocks are not runs of columns.
    - `column_scales`: a last factor for each column.
    - `global_scale`: a number, or float32: one value, or one for each matrix.

    These describe the stored matrices; only `shape` is that of a `transposed` format's result.
    Contiguous parts are shared with the caller, not copied.
    """

    format: Format
    shape: torch.Size
    codes: torch.Tensor
    scales: torch.Tensor
    zero_points: torch.Tensor | None
    group_index: torch.Tensor | None
    column_scales: torch.Tensor | None
    global_scale: torch.Tensor | float | None
    _layout: ops.Layout
    _raw_scales: torch.Tensor
    _global_bits: int  # of a global scale that is a number, or -1

    def __init__(
        self,
        format: Format,
        codes: torch.Tensor,
        scales: torch.Tensor,
        *,
        shape: Sequence[int] | None = None,
        zero_points: torch.Tensor | None = None,
        group_index: torch.Tensor | None = None,
        column_scales: torch.Tensor | None = None,
        global_scale: torch.Tensor | float | None = None,
    ) -> None:
        if not isinstance(format, Format):
            raise TypeError(f"format must be a bitpress.quant.Format, got {type(format).__name__}")
        code_dtypes = torch.uint8, _CODE_DTYPES.get(format.element)
        codes = _part(codes, "codes", codes, code_dtypes).view(torch.uint8)
        shape = _shape(format, codes.shape, shape)
        stack, (rows, columns) = shape[:-2], shape[-2:][:: -1 if format.transposed else 1]
        grid = (*stack, *format.grid(rows, columns))
        scales = _grid_part(scales, "scales", codes, tuple(SCALES), grid, format.tiled_scales)
        if zero_points is not None:
            if "int" not in format.element:
                raise ValueError(f"zero_points are for integer codes, not {format.element}")
            dtype = torch.int8 if format.element == "int8" else torch.uint8
            zero_points = _grid_part(zero_points, "zero_points", codes, (dtype,), grid, format.tiled_scales)
        if group_index is not None:
            group_index = _part(group_index, "group_index", codes, (torch.int32, torch.int64), (columns,))
            if ((group_index < 0) | (group_index >= grid[-1])).any():
                raise ValueError(f"group_index must name groups from 0 to {grid[-1] - 1}")
            group_index = group_index.int()
        if column_scales is not None:
            column_scales = _part(column_scales, "column_scales", codes, tuple(FLOATS), (columns,)).float()
        global_scale = _global_scale(global_scale, codes, stack)
        parts = codes, scales, zero_points, group_index, column_scales, global_scale
        self._adopt(_layout(format, shape, parts), parts)

    def __setattr__(self, name: str, _: object) -> None:
        raise AttributeError(
            f"{name} cannot be replaced, as kernels rely on its checks; make a new QuantizedTensor"
        )

    @classmethod
    def _of(cls, layout: ops.Layout, parts: Sequence[Any]) -> "QuantizedTensor":
        """From parts that are known to fit."""
        q = cls.__new__(cls)
        q._adopt(layout, parts)
        return q

    def _adopt(self, layout: ops.Layout, parts: Sequence[Any]) -> None:
        # Inductor cannot pass every 8-bit float to an operator.
        raw = parts[1].view(torch.uint8) if layout.scale_dtype.itemsize == 1 else parts[1]
        bits = kinds.float_bits(parts[-1]) if type(parts[-1]) is float else -1
        vars(self).update(zip(PARTS, parts, strict=True), _global_bits=bits)
        vars(self).update(format=layout.format, shape=layout.shape, _layout=layout, _raw_scales=raw)

    def _with_rows(self, parts: Sequence[Any]) -> "QuantizedTensor":
        """A matrix of some of this one's rows, from their codes, scales and zero points."""
        rows, row_bytes = parts[0].shape
        layout = self._layout._replace(shape=torch.Size((rows, self.shape[1])), stored=(rows, row_bytes))
        return self._of(layout, (*parts, self.group_index, self.column_scales, self.global_scale))

    def _transposed(self) -> "QuantizedTensor":
        format = replace(self.format, transposed=not self.format.transposed)
        shape = torch.Size((*self.shape[:-2], self.shape[-1], self.shape[-2]))
        return self._of(self._layout._replace(format=format, shape=shape), self._parts())

    def _flatten(self) -> tuple[list[torch.Tensor | None], list[int]]:
        """As an operator's arguments. The numbers open with the element's kind and end with the shape."""
        format, (codes, _, *optional, scale) = self.format, self._parts()
        flags = format.high_first, format.tiled_scales, format.global_divides, format.transposed
        element, scale_kind = ELEMENTS[format.element], SCALES[self._layout.scale_dtype]
        numbers = [element, scale_kind, ROUNDINGS.index(format.rounding), self._global_bits, *format.block]
        numbers += [*[int(flag) for flag in flags], *self.shape]
        return [codes, self._raw_scales, *optional, scale if self._global_bits < 0 else None], numbers

    @classmethod
    def _unflatten(cls, tensors: Sequence[Any], numbers: Sequence[int]) -> "QuantizedTensor":
        (format, scale_dtype, number), shape = _read_numbers(*numbers[:10]), numbers[10:]
        parts = [None if part is None else part.contiguous() for part in tensors]
        parts[1] = tensors[1].contiguous().view(scale_dtype)
        if number is not None:
            parts[-1] = number
        return cls._of(_layout(format, shape, parts), parts)

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts() if isinstance(part, torch.Tensor))

    def to(self, device: checks.Device) -> "QuantizedTensor":
        device = checks.usable_device(device)
        if device == self.device:
            return self
        return self._of(
            self._layout, [p.to(device) if isinstance(p, torch.Tensor) else p for p in self._parts()]
        )

    def dequantize(
        self, dtype: torch.dtype | None = None, *, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The weights as bf16, fp16 or fp32, rounded once to nearest even. Does not wait for a GPU.

        `dtype` defaults to that of `out`, or to bf16. The CPU and every GPU give the same bits.
        """
        out = output_for(self.shape, self.device, dtype, out, torch.bfloat16)
        if needs_operator():
            _expand_op(out, *self._flatten())
        else:
            expand(self._layout, self._parts(), out)
        return out

    def __getitem__(self, index: int) -> "QuantizedTensor":
        """One entry of the first dimension of stacked matrices, such as an expert. Shares memory."""
        if len(self.shape) < 3:
            raise IndexError("only stacked matrices can be indexed; index the result of dequantize()")
        parts, index = list(self._parts()), operator.index(index)
        parts[:3] = [None if part is None else part[index] for part in parts[:3]]
        if self._layout.global_scales > 1:
            parts[-1] = parts[-1].view(self.shape[:-2])[index]
        return self._of(_layout(self.format, self.shape[1:], parts), parts)

    def __repr__(self) -> str:
        facts = f"shape={tuple(self.shape)}, device='{self.device}', nbytes={self.nbytes}"
        return f"QuantizedTensor({self.format.element} in blocks of {self.format.block}, {facts})"

    def _addresses(self) -> list[int]:
        """Those of `expand.job.Addresses`, after `out`."""
        found = [part.data_ptr() if isinstance(part, torch.Tensor) else 0 for part in self._parts()]
        return [*found, max(self._global_bits, 0)]

    def _parts(self) -> tuple[Any, ...]:
        return (
            self.codes,
            self.scales,
            self.zero_points,
            self.group_index,
            self.column_scales,
            self.global_scale,
        )


@lru_cache(1024)
def _read_numbers(element: int, scale: int, rounding: int, bits: int, *rest: int) -> tuple[Format, Any, Any]:
    names: dict[int, Any] = {kind: name for name, kind in ELEMENTS.items()}
    high_first, tiled, divides, transposed = map(bool, rest[2:])
    format = Format(
        names[element], (rest[0], rest[1]), high_first, tiled, divides, ROUNDINGS[rounding], transposed
    )
    number = None if bits < 0 else float(np.uint32(bits).view(np.float32))
    return format, {kind: dtype for dtype, kind in SCALES.items()}[scale], number


def _part(
    x: torch.Tensor, name: str, codes: torch.Tensor, dtypes: Sequence[Any], shape: Sequence[int] | None = None
) -> torch.Tensor:
    x = checks.resolved(x, name)
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(str(d) for d in dtypes if d)}, got {x.dtype}")
    if x.device != codes.device:
        raise ValueError(f"{name} is on {x.device}, but the codes are on {codes.device}")
    if shape is not None and x.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(x.shape)}")
    return x.detach().contiguous()


def _grid_part(
    x: torch.Tensor, name: str, codes: torch.Tensor, dtypes: Sequence[Any], grid: tuple[int, ...], tiled: bool
) -> torch.Tensor:
    if not tiled:
        return _part(x, name, codes, dtypes, grid)
    x = _part(x, name, codes, [dtype for dtype in dtypes if dtype.itemsize == 1])
    if x.numel() != prod(grid):
        raise ValueError(
            f"tiled {name} for codes of shape {tuple(codes.shape)} take {prod(grid)} bytes, got {x.numel()}"
        )
    return x.view(grid)


def _shape(format: Format, stored: torch.Size, wanted: Sequence[int] | None) -> torch.Size:
    if len(stored) < 2:
        raise ValueError(f"codes must have shape (..., rows, bytes), got {tuple(stored)}")
    most = (stored[-2], stored[-1] * 8 // format.bits)[:: -1 if format.transposed else 1]
    shape = torch.Size((*stored[:-2], *most) if wanted is None else wanted)
    fits = len(shape) == len(stored) and shape[:-2] == stored[:-2]
    if not (fits and 0 <= shape[-2] <= most[0] and 0 <= shape[-1] <= most[1]):
        raise ValueError(f"{format.bits}-bit codes of shape {tuple(stored)} cannot hold shape {tuple(shape)}")
    if max(shape[-2:]) > MAX_LENGTH:
        raise ValueError(f"rows and columns are limited to {MAX_LENGTH:,} each, got shape {tuple(shape)}")
    return shape


def _global_scale(
    scale: torch.Tensor | float | None, codes: torch.Tensor, stack: torch.Size
) -> torch.Tensor | float | None:
    if not isinstance(scale, torch.Tensor):
        return None if scale is None else float(scale)
    if scale.is_cpu and codes.is_cuda and scale.numel() == 1:
        return float(scale.detach())
    scale = _part(scale, "global_scale", codes, tuple(FLOATS))
    if scale.numel() not in (1, stack.numel()):
        counts = f"one value, or one for each of {stack.numel()} matrices"
        raise ValueError(f"global_scale must hold {counts}, got shape {tuple(scale.shape)}")
    return scale.float()


def _layout(format: Format, shape: Sequence[int], parts: Sequence[Any]) -> ops.Layout:
    codes, scales, *optional, scale = parts
    count = scale.numel() if isinstance(scale, torch.Tensor) else int(scale is not None)
    present = [part is not None for part in optional]
    return ops.Layout(
        format, torch.Size(shape), (codes.shape[-2], codes.shape[-1]), scales.dtype, count, *present
    )


def output_for(
    shape: Sequence[int],
    device: torch.device,
    dtype: torch.dtype | None,
    out: torch.Tensor | None,
    default: torch.dtype,
) -> torch.Tensor:
    """`out` once it has been checked, or a new tensor."""
    compiling = torch.compiler.is_compiling()
    if out is None:
        float_kind(dtype := default if dtype is None else dtype, "dtype")
        return torch.empty(shape, dtype=dtype, device=device) if compiling else empty(shape, dtype, device)
    if not compiling:
        checks.check_output(out, "out")
    float_kind(out.dtype, "out")
    if out.shape != shape or out.device != device or dtype not in (None, out.dtype):
        wanted = f"{dtype or 'a float tensor'} of shape {tuple(shape)} on {device}"
        raise ValueError(f"out must be {wanted}, got {out.dtype} of shape {tuple(out.shape)} on {out.device}")
    if not compiling:
        increment_version(out)
    return out


def expand(layout: ops.Layout, parts: Sequence[Any], out: torch.Tensor) -> None:
    plan, start, bits = ops.plan(layout, out.dtype, out.stride()), out.data_ptr(), 0
    addresses = [start]
    for part in parts:
        if part is None:
            addresses.append(0)
        elif type(part) is float:
            addresses.append(0)
            bits = kinds.float_bits(part)
        else:
            addresses.append(address := part.data_ptr())
            if -part.nbytes < address - start < plan.extent and plan.extent:
                raise ValueError("out overlaps the quantized tensor")
    ops.run(plan, out.device, (*addresses, bits), (parts, out))


def _expand_into(out: torch.Tensor, tensors: Sequence[torch.Tensor | None], numbers: Sequence[int]) -> None:
    q = QuantizedTensor._unflatten(tensors, numbers)
    expand(q._layout, q._parts(), out)


_expand_op = register(
    "dequantize_into(Tensor(a!) out, Tensor?[] tensors, SymInt[] numbers) -> ()", _expand_into
)
