"""Starts the fused Numba kernels."""

from functools import partial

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

_MOST_ROWS = 32  # of x
_GRAIN = 1 << 18  # weights that are worth a thread


def multiply(x: torch.Tensor, weight: Weight, bias: torch.Tensor | None) -> torch.Tensor | None:
    """The product, or None if expanding the weight is the faster or the only way."""
    rows, columns = weight.shape
    unfit = (weight.level, weight.dtype) != ("fast", x.dtype) if isinstance(weight, Compressed) else weight.format.transposed
    if unfit or x.numel() > _MOST_ROWS * columns:
        return None
    inputs = x.detach().reshape(-1, columns).float().contiguous().numpy()
    sums, grain = np.zeros((len(inputs), rows), np.float32), -(-_GRAIN // columns)
    if isinstance(weight, Compressed):
        job, constants = whole_job(weight, 0)

        def work(first: int, stop: int) -> bool:
            return cpu.add_lossless(inputs, sums, np.array((*job, 1)), FLOATS[x.dtype], *constants, first, stop)

        if not all(spread(work, rows, grain, weight)):
            raise CorruptDataError("the weight's stream is cut short or damaged")
    else:
        plan, at = ops.plan(weight._layout, torch.float32, (columns, 1)), Addresses(0, *weight._addresses())
        spread(partial(cpu.add_quantized, inputs, sums, at, plan.sizes, plan.variant), rows, grain, weight)
    out = torch.from_numpy(sums).view(*x.shape[:-1], rows)
    return (out if bias is None else out.add_(bias.detach())).to(x.dtype)
