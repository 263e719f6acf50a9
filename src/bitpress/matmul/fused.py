"""Starts the fused Triton kernels."""

from collections.abc import Callable
from functools import lru_cache
from math import gcd
from typing import Any

import torch
from torch.nn import functional

from bitpress._core import backend, launch
from bitpress._core.lazy import load
from bitpress._core.memory import allocator
from bitpress.lossless.rows import decompress_last
from bitpress.lossless.stream import HEAD
from bitpress.matmul import plan
from bitpress.matmul.weights import Weight
from bitpress.quant.tensor import QuantizedTensor


@lru_cache(4096)
def _prepare(
    choose: Callable[..., plan.Launch | None],
    weight: Any,
    shape: torch.Size,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[plan.Launch, Any, Callable[[], torch.Tensor]] | None:
    chosen = choose(*weight, dtype, shape[:-1].numel(), backend.hardware(device))
    if chosen is None:
        return None
    kernel = load(f"bitpress.matmul.kernels.{chosen.kernel}").KERNEL
    return chosen, kernel, allocator((*shape[:-1], chosen.sizes[4]), dtype, device)


def multiply(x: torch.Tensor, weight: Weight, bias: torch.Tensor | None) -> torch.Tensor | None:
    """The product, or None if expanding the weight is the faster or the only way."""
    if isinstance(weight, QuantizedTensor):
        at = weight._addresses()
        found = plan.for_quantized, (weight._layout, 0 if at[0] % 16 else gcd(at[1], 4))
        addresses: tuple[int, ...] = at[0], at[1], at[2], at[5], at[6]
    else:
        level, dtype, shape, fixed, runs = weight._parts
        found = plan.for_lossless, (level, dtype, shape)  # type: ignore[assignment]
        addresses = fixed.data_ptr() + HEAD, runs.data_ptr(), runs.numel()
    device = x.device
    if (prepared := _prepare(*found, x.shape, x.dtype, device)) is None:
        return None
    chosen, kernel, allocate = prepared
    if isinstance(weight, QuantizedTensor) and weight.column_scales is not None:
        x = (x * weight.column_scales).to(x.dtype)
    if not x.is_contiguous() or x.data_ptr() % 16:
        x = x.clone(memory_format=torch.contiguous_format)
    out, scratch = allocate(), None if x.is_cuda else torch.empty(chosen.room, dtype=torch.uint8)
    optional = 0 if bias is None else bias.data_ptr(), 0 if scratch is None else scratch.data_ptr()
    arguments = (x.data_ptr(), out.data_ptr(), *optional), chosen.sizes, addresses + chosen.numbers
    launch.launch(device.index, (kernel,), (chosen.programs,), arguments, chosen.constants)
    if (done := chosen.sizes[2]) < chosen.sizes[4] and not isinstance(weight, QuantizedTensor):
        # The kernel leaves the rows that reach into a last, short block.
        out[..., done:] = functional.linear(
            x, decompress_last(weight, done), None if bias is None else bias[done:]
        )
    return out
