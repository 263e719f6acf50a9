"""Starts the fused Numba kernels."""

from functools import partial
from math import gcd
from typing import Any

import numpy as np
import torch

from bitpress._core.checks import FLOATS
from bitpress._core.errors import CorruptDataError
from bitpress._core.threads import spread
from bitpress.lossless.compressed import Compressed
from bitpress.lossless.rows import whole_job
from bitpress.matmul import cpu
from bitpress.matmul.weights import Weight
from bitpress.quant.expand import ops
from bitpress.quant.expand.job import Addresses
from bitpress.quant.tensor import QuantizedTensor

Floats = np.ndarray[Any, np.dtype[np.float32]]

# The most rows of x. The kernel for quantized weights decodes for each anew, and floats take longer.
_ON_LOSSLESS, _ON_INTEGERS, _ON_FLOATS = 12, 8, 4
_GRAIN = 1 << 19  # weights that are worth a thread


def multiply(x: torch.Tensor, weight: Weight, bias: torch.Tensor | None) -> torch.Tensor | None:
    """The product, or None if expanding the weight is the faster or the only way."""
    rows, columns = weight.shape
    if x.numel() > _ON_LOSSLESS * columns:
        return None
    inputs = x.detach().reshape(-1, columns).float().contiguous().numpy()
    sums, grain = np.zeros((len(inputs), rows), np.float32), -(-_GRAIN // columns)
    if isinstance(weight, Compressed):
        if (weight.level, weight.dtype) != ("fast", x.dtype):
            return None
        _add_lossless(inputs, sums, weight, grain)
    else:
        format = weight.format
        slow = len(inputs) > (_ON_INTEGERS if "int" in format.element else _ON_FLOATS)
        if slow or weight.group_index is not None or format.transposed:
            return None
        if gcd(columns, format.block[1]) % 8 or (weight.codes.data_ptr() | weight.codes.shape[1]) % 4:
            return None
        _add_quantized(inputs, sums, weight, grain)
    out = torch.from_numpy(sums).view(*x.shape[:-1], rows)
    return (out if bias is None else out.add_(bias.detach())).to(x.dtype)


def _add_lossless(x: Floats, sums: Floats, weight: Compressed, grain: int) -> None:
    (job, constants), kind = whole_job(weight, 0), FLOATS[weight.dtype]

    def work(first: int, stop: int) -> Any:
        return cpu.add_lossless(x, sums, np.array((*job, 1)), kind, *constants, first, stop)

    if not all(spread(work, weight.shape[0], grain, weight)):
        raise CorruptDataError("the weight's stream is cut short or damaged")


def _add_quantized(x: Floats, sums: Floats, q: QuantizedTensor, grain: int) -> None:
    plan, at = ops.plan(q._layout, torch.float32, (q.shape[1], 1)), Addresses(0, *q._addresses())
    x = x if q.column_scales is None else x * q.column_scales.numpy()
    spread(partial(cpu.add_quantized, x, sums, at, plan.sizes, plan.variant), q.shape[0], grain, q)
    if q.global_scale is not None:
        (np.divide if q.format.global_divides else np.multiply)(sums, float(q.global_scale), out=sums)
