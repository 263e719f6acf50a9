"""Decodes some rows of a compressed matrix, and leaves the rest alone.

Each row's blocks go to `span` blocks of scratch, from which the row is then picked.
"""

from math import gcd

import numpy as np
import torch

from bitpress._core import backend, launch
from bitpress._core.errors import CorruptDataError
from bitpress._core.memory import empty
from bitpress.lossless.compressed import Compressed
from bitpress.lossless.fast.layout import BLOCK, GRANULE
from bitpress.lossless.jobs import plan_layout
from bitpress.lossless.levels import find_level
from bitpress.lossless.ops import decompress

_MOST_SCRATCH = 1 << 24  # values, where scratch is not the result itself


def whole_job(matrix: Compressed, values: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A job's fields (see stream.py) and the level's constants."""
    level, dtype, shape, fixed, runs = matrix._parts
    layout = plan_layout(find_level(level), dtype, shape)
    return (values, fixed.data_ptr(), runs.data_ptr(), runs.numel(), 0, *layout.fields), layout.constants


def decompress_rows(matrix: Compressed, index: torch.Tensor) -> torch.Tensor:
    """`decompress(matrix).index_select(0, index)` for floats, without waiting for a GPU."""
    (rows, columns), device = matrix.shape, matrix.device
    span = -(-(columns + BLOCK - gcd(columns, BLOCK)) // BLOCK)
    if matrix.level != "fast" or len(index) * span * BLOCK >= 2 * rows * columns:
        return decompress(matrix).index_select(0, index)
    whole, most = columns % BLOCK == 0, max(_MOST_SCRATCH // (span * BLOCK), 1)
    if not whole and len(index) > most:
        return torch.cat([decompress_rows(matrix, some) for some in index.split(most)])
    index.new_empty(1).expand(rows).index_select(0, index)  # for torch's own error if one is out of range
    index, scratch = index.long().contiguous(), empty((len(index), span * BLOCK), matrix.dtype, device)
    if backend.uses_triton(device):
        _launch(matrix, scratch, index.data_ptr(), columns)
    else:
        job, constants = whole_job(matrix, scratch.data_ptr())
        if not find_level("fast").cpu.decode_rows(
            np.array((*job, 1)), index.numpy(), columns, span, *constants
        ):
            raise CorruptDataError("the stream is cut short or damaged")
    if whole:
        return scratch
    return scratch.unfold(1, columns, 1)[torch.arange(len(index), device=device), index * columns % BLOCK]


def decompress_last(matrix: Compressed, first_row: int) -> torch.Tensor:
    """`decompress(matrix)[first_row:]` in one launch, for floats at the fast level on a GPU."""
    rows, columns = matrix.shape
    skipped, count = first_row * columns % BLOCK, (rows - first_row) * columns
    scratch = empty((1, -(-(skipped + count) // BLOCK) * BLOCK), matrix.dtype, matrix.device)
    _launch(matrix, scratch, 0, count)
    return scratch[0, skipped : skipped + count].view(-1, columns)


def _launch(matrix: Compressed, scratch: torch.Tensor, index: int, columns: int) -> None:
    (job, constants), span = whole_job(matrix, scratch.data_ptr()), scratch.shape[1] // BLOCK
    programs = span + (matrix.shape.numel() % GRANULE > 0)  # the remainder has its own
    kernels, arguments = (find_level("fast").gpu.ROWS,), (job, (index, columns, span, programs))
    launch.launch(matrix.device.index, kernels, (len(scratch) * programs,), arguments, constants)
