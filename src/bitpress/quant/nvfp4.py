"""NVFP4 as FlashInfer lays it out, expanded straight from its three tensors."""

from functools import lru_cache

import torch

from bitpress._core.checks import check_tensor
from bitpress._core.graphs import needs_operator, register
from bitpress.quant.expand.ops import Layout
from bitpress.quant.format import Format
from bitpress.quant.tensor import QuantizedTensor, expand, output_for

FLASHINFER = Format("e2m1", (1, 16), tiled_scales=True, global_divides=True, rounding="value")
_BY_RECIPROCAL = Format("e2m1", (1, 16), tiled_scales=True, rounding="value")

# Checking a tensor against its format takes longer than a small kernel runs, so each kind is checked once.
_checked = lru_cache(1024)(lambda *_: list[Layout]())


def dequantize_nvfp4(
    packed: torch.Tensor,
    scales: torch.Tensor,
    global_scale: torch.Tensor | float,
    dtype: torch.dtype | None = None,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`(code * scale) * float32(1 / global_scale)`, rounded to `dtype`: that of `out`, or bf16.

    `packed` is uint8 of shape (..., rows, columns / 2), low nibble first. `scales` are E4M3 bytes, one
    for 16 columns, in 128 x 4 tiles with their padding, in any shape. Does not wait for a GPU.
    """
    compiling = torch.compiler.is_compiling()
    if not compiling:
        check_tensor(packed, "packed")
        check_tensor(scales, "scales")
    if packed.dim() < 2:
        raise ValueError(f"packed must have shape (..., rows, columns / 2), got {tuple(packed.shape)}")
    out = output_for((*packed.shape[:-1], 2 * packed.shape[-1]), packed.device, dtype, out, torch.bfloat16)
    run = _expand_op if needs_operator() else _expand_into
    if isinstance(global_scale, torch.Tensor):
        run(out, packed, scales, global_scale.detach() if compiling else global_scale, 0.0)
    else:
        run(out, packed, scales, None, float(global_scale))
    return out


def _expand_into(
    out: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor, divisor: torch.Tensor | None, number: float
) -> None:
    scale: torch.Tensor | float
    if divisor is not None and (divisor.dtype is not torch.float64 or divisor.numel() != 1):
        check_tensor(divisor, "global_scale")
        format, scale, kind = FLASHINFER, divisor, _kind(divisor)
    elif number := number if divisor is None else divisor.item():
        format, scale, kind = _BY_RECIPROCAL, 1 / number, None  # in float64, before any rounding
    else:
        raise ValueError("global_scale must not be 0")
    parts, layouts = (packed, scales, None, None, None, scale), _checked(_kind(packed), _kind(scales), kind)
    if layouts:
        return expand(layouts[0], parts, out)
    if scales.dtype not in (torch.uint8, torch.float8_e4m3fn):
        raise TypeError(f"scales must be torch.uint8 or torch.float8_e4m3fn, got {scales.dtype}")
    q = QuantizedTensor(format, packed, scales.view(torch.float8_e4m3fn), global_scale=scale)
    if list(map(_place, q._parts())) == list(map(_place, parts)):  # nothing had to be converted
        layouts.append(q._layout)
    return expand(q._layout, q._parts(), out)


def _kind(x: torch.Tensor) -> tuple[object, ...]:
    return x.shape, x.stride(), x.dtype, x.device, x.is_neg()


def _place(part: object) -> object:
    return (part.data_ptr(),) if isinstance(part, torch.Tensor) else part


_expand_op = register(
    "dequantize_nvfp4_into(Tensor(a!) out, Tensor packed, Tensor scales, Tensor? divisor,"
    " float number) -> ()",
    _expand_into,
)
